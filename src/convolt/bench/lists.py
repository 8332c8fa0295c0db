"""Reads lists of layers and of matrix products: the ones that come with convolt, and users' files."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import ArgumentError, Error
from ..problem import ConvCall, arguments
from ..problem.calls import check_size
from ..problem.views import FLOAT8S, FLOATS
from .cases import Layer, Product
from .drawn import COUNT, drawn

BUILT_IN = {path.stem: path for path in sorted((Path(__file__).parent / "data").glob("*.jsonl"))}
TYPE_NAMES = {name: name for name in FLOATS + FLOAT8S} | {
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "float": "float32",
    "fp64": "float64",
    "double": "float64",
    "fp8": "float8_e4m3fn",
    "float8": "float8_e4m3fn",
}
MOST_DRAWN = 10_000
_DRAWN = re.compile(r"\s*drawn\s*(?::(.*))?", re.IGNORECASE | re.DOTALL)
_BETWEEN = re.compile(r"(?:[\s,\[\]]|(?:#|//).*)*")  # what may stand between objects, comments included


def type_name(text: Any) -> str:
    word = str(text).strip().lower().removeprefix("torch.")
    if word not in TYPE_NAMES:
        raise ArgumentError(f"dtype must be one of {', '.join(FLOATS + FLOAT8S)}, got {text!r}")
    return TYPE_NAMES[word]


def sizes(value: Any) -> Any:
    """Text such as "8,64,56,56", "8x64x56x56" or "2" as numbers; anything else as it is."""
    if isinstance(value, list):
        return list(map(sizes, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str) or not re.fullmatch(r"[\s(\[]*-?\d+([\s,;xX*]+-?\d+)*[\s,)\]]*", value):
        return value
    numbers = [int(number) for number in re.findall(r"-?\d+", value)]
    return numbers if len(numbers) > 1 else numbers[0]


def _flag(name: str, value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "1", "0", "yes", "no"):
        raise ArgumentError(f"{name} must be true or false, got {value!r}")
    return word in ("true", "1", "yes")


def _layer(family: str, name: str, fields: dict[str, Any]) -> Layer:
    input, weight = (arguments.shape("layer", key, sizes(fields.pop(key))) for key in ("input", "weight"))
    if len(input) not in (3, 4, 5) or len(weight) != len(input) or 0 in input:
        raise ArgumentError(
            f"input must be [batch, channels, 1 to 3 sizes] and weight as long, got {list(input)} and {list(weight)}"
        )
    rank, transposed = len(input) - 2, _flag("transposed", fields.pop("transposed", False))
    call = ConvCall.parse("layer", rank, transposed, **{key: sizes(value) for key, value in fields.items()})
    axes, groups, output = call.geometry(input, weight)
    for key, shape in ("input", input), ("weight", weight), ("the output", output):
        check_size("layer", key, shape)
    padding = tuple(axis.before for axis in axes)
    layer = Layer(
        family, name, input, weight, call.stride, padding, call.dilation, call.output_padding, groups, transposed
    )
    uneven = not isinstance(call.padding, str) and any(before != after for before, after in call.padding)
    if uneven or layer.output != output or call.padding == "causal":
        raise ArgumentError(f"padding {fields['padding']!r} differs between the two sides, which PyTorch cannot run")
    return layer


def _product(family: str, name: str, fields: dict[str, Any]) -> Product:
    m, n, k = (arguments.integer("product", key, sizes(fields[key])) for key in "mnk")
    trans_a, trans_b = (_flag(key, fields.get(key, False)) for key in ("trans_a", "trans_b"))
    return Product(family, name, m, n, k, trans_a, trans_b, type_name(fields["dtype"]) if "dtype" in fields else None)


def _objects(path: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON object of a file with the line on which it starts, whether they are one a line or in an array."""
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise ArgumentError(
            f"cannot read {path}: {error.strerror}; expected a file or one of {', '.join(BUILT_IN)}, drawn"
        ) from None
    except UnicodeDecodeError:
        raise ArgumentError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    text, position = text.replace("\r\n", "\n").replace("\r", "\n"), 0
    while (position := _BETWEEN.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line = text.count("\n", 0, position) + 1
        try:
            value, position = json.JSONDecoder().raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise ArgumentError(
                f"{path}, line {error.lineno}, column {error.colno}: {error.msg}; expected JSON objects, one a line"
            ) from None
        yield line, value


def _subject(value: Any, line: int, gemm: bool) -> Layer | Product:
    if not isinstance(value, dict):
        raise ArgumentError(f"expected a JSON object, got {value!r}")
    fields = {re.sub(r"[\s-]+", "_", key.strip().lower()): item for key, item in value.items() if item is not None}
    known, required = (Product._fields, ["m", "n", "k"]) if gemm else (Layer._fields, ["input", "weight"])
    if missing := [key for key in required if key not in fields]:
        hint = "; matrix products need --gemm" if not gemm and "m" in fields else ""
        raise ArgumentError(f"{' and '.join(missing)} must be given, got only {', '.join(fields) or 'nothing'}{hint}")
    if unknown := [key for key in fields if key not in known]:
        raise ArgumentError(f"unknown key {unknown[0]!r}; expected some of {', '.join(known)}")
    family, name = (" ".join(str(fields.pop(key, "")).split()) for key in ("family", "name"))
    return (_product if gemm else _layer)(family or "custom", name or f"line.{line}", fields)


def _drawn(source: str, words: str) -> list[Layer]:
    numbers = re.fullmatch(r"\s*(\d{1,18})\s*(?::\s*(\d{1,18})\s*)?", words)
    if not numbers or not 0 < (count := int(numbers[2] or COUNT)) <= MOST_DRAWN:
        raise ArgumentError(f"expected drawn:SEED or drawn:SEED:COUNT with 1 to {MOST_DRAWN} layers, got {source!r}")
    return drawn(int(numbers[1]), count)


def is_built_in(source: str) -> bool:
    return source.strip().lower() in BUILT_IN or bool(_DRAWN.fullmatch(source))


def read(source: str, gemm: bool = False) -> list[Layer | Product]:
    """The entries of a built-in list, by name, or of a file."""
    if draw := _DRAWN.fullmatch(source):
        if gemm:
            raise ArgumentError(f"{source!r} holds layers, not matrix products")
        return list(_drawn(source, draw[1] or "0"))
    path = BUILT_IN.get(source.strip().lower()) or Path(source).expanduser()
    found: dict[tuple[str, str], Layer | Product] = {}
    for line, value in _objects(path):
        try:
            subject = _subject(value, line, gemm)
        except Error as error:
            raise ArgumentError(f"{path}, line {line}: {error}") from None
        if found.setdefault((subject.name, subject.shape), subject) != subject:
            raise ArgumentError(f"{path}, line {line}: {subject.name!r} is there already; give it another name")
    if not found:
        raise ArgumentError(f"{path} holds no {'products' if gemm else 'layers'}")
    return list(found.values())
