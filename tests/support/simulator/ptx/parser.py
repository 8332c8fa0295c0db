"""PTX text to a list of instructions. Every name and number becomes a row of the register file."""

import re
import struct
from typing import NamedTuple

import ml_dtypes
import numpy as np

SCALARS = {
    "pred": np.bool_,
    **{f"{kind}{bits}": f"{'i' if kind == 's' else 'u'}{bits // 8}" for kind in "bus" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"f{bits // 8}" for bits in (16, 32, 64)},
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
PAIRS = {f"{name}x2": SCALARS[name] for name in ("f16", "bf16", "e4m3", "e5m2", "s16", "u16", "f32")}
DTYPES = {name: np.dtype(dtype) for name, dtype in (SCALARS | PAIRS).items()}

STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|\.loc\b[^\n]*|(?P<label>[\w$]+)\s*:(?!:)|(?P<text>[^;]*);)")
INSTRUCTION = re.compile(r"(?:@(!?)\s*(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")


class Address(NamedTuple):
    base: int
    offset: int
    coordinates: tuple[int, ...]


class Not(int):
    """A predicate operand that is read inverted."""


class Instruction:
    """`parts` is the opcode split at its dots. An operand is a row, a tuple of rows or an `Address`."""

    def __init__(self, line, text, opcode):
        self.line, self.text, self.parts = line, " ".join(text.split()), opcode.split(".")
        self.types = [part for part in self.parts if part in DTYPES]
        self.guard, self.negated, self.target = None, False, None
        self.operands, self.rows = [], set()
        self.execute, self.patience = None, 0

    def has(self, *modifiers):
        """The first of these modifiers that the opcode carries, or None."""
        return next((modifier for modifier in modifiers if modifier in self.parts), None)

    def __str__(self):
        brief = self.text if len(self.text) < 200 else f"{self.text[:110]} ... {self.text[-80:]}"
        return f"PTX line {self.line}: {brief}"


def _number(text, wide):
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    if "." in text:
        return int.from_bytes(struct.pack("d" if wide else "f", float(text)), "little")
    return int(text.rstrip("U"), 0) % 2**64


class Kernel:
    """`rows` maps a number, or a name with the scope that declares it (0 for none), to its row."""

    def __init__(self, ptx):
        ptx = re.sub(r"//[^\n]*", "", ptx)
        entry = re.search(r"\.entry\s+\S+?\s*\((.*?)\)[^{]*", ptx, re.DOTALL)
        self.parameters = re.findall(r"\.param[^,]*?([\w$]+)(?:\[\d+\])?\s*(?:,|$)", entry[1])
        self.shared_names = re.findall(r"\.extern\s+\.shared[^;]*?([\w$]+)\[\]", ptx)
        self.local_arrays = {name: int(size) for name, size in re.findall(r"\.local[^;\[]*?(\w+)\[(\d+)\];", ptx)}
        self.rows, self.code, self.labels, self.declared = {}, [], {}, set()
        statements = list(self._statements(ptx, entry.end()))
        self.code = [self._instruction(*statement) for statement in statements]

    def _statements(self, ptx, position):
        """Each instruction's line, text and enclosing scopes, innermost first. Notes the labels and declarations."""
        scopes, count, counted, line = (), 0, 0, 1
        while True:
            match = STATEMENT.match(ptx, position)
            position, text = match.end(), match["text"]
            if match["brace"]:
                scopes = (position, *scopes) if match["brace"] == "{" else scopes[1:]
                if not scopes:
                    return
            elif match["label"]:
                self.labels[scopes[0], match["label"]] = count
            elif text and text.startswith(".reg"):
                for name, many in re.findall(r"([%\w$]+)(?:<(\d+)>)?", re.sub(r"\.\w+", "", text)):
                    names = [f"{name}{i}" for i in range(int(many))] if many else [name]
                    self.declared.update((scopes[0], name) for name in names)
            elif text and not text.startswith("."):
                line, counted = line + ptx.count("\n", counted, match.start("text")), match.start("text")
                count += 1
                yield line, text, scopes

    def _instruction(self, line, text, scopes):
        negated, guard, opcode, operands = INSTRUCTION.match(text).groups()
        made = Instruction(line, text, opcode)

        def row(name):
            name = name.strip()
            if name[0] == "!":
                return Not(row(name[1:]))
            if name[0] in "-0123456789":
                key = _number(name, "f64" in made.types)
            else:
                key = next(((scope, name) for scope in scopes if (scope, name) in self.declared), (0, name))
            made.rows.add(index := self.rows.setdefault(key, len(self.rows)))
            return index

        def operand(text):
            if text[0] == "[":
                place, _, coordinates = text[1:-1].partition(",")
                base, *offsets = place.split("+")
                offset = sum(int(offset.replace(" ", ""), 0) for offset in offsets)
                return Address(row(base), offset, operand(coordinates.strip()) if coordinates else ())
            if text[0] == "{" or "|" in text:
                return tuple(map(row, re.split("[,|]", text.strip("{} "))))
            return row(text)

        if guard:
            made.guard, made.negated = row(guard), bool(negated)
        if made.parts[0] == "bra":
            made.target = next(self.labels[key] for s in scopes if (key := (s, operands.strip())) in self.labels)
        else:
            made.operands = [operand(text) for text in OPERAND.findall(operands)]
        return made
