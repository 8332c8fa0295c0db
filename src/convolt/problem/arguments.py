"""Users' arguments in their many spellings, checked and brought to one form."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError
from .records import Activation, Modes
from .views import Shape

LARGEST = 2**31 - 1  # of any size, stride, dilation or padding
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "leaky_relu")
PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
Pairs = tuple[tuple[int, int], ...]


def choice(op: str, name: str, value: Any, allowed: Sequence[str]) -> str:
    word = value.strip().lower() if isinstance(value, str) else None
    if word is None or word not in allowed:
        raise ArgumentError(f"{op}: {name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")
    return word


def traced(value: Any) -> bool:
    """Whether PyTorch is tracing this size. A test of it would constrain the graph, so limits wait for its value."""
    return type(value).__name__ == "SymInt"


def exceeds(size: int, limit: int = LARGEST) -> bool:
    return not traced(size) and size > limit


def integer(op: str, name: str, value: Any, least: int = 1, most: int = LARGEST) -> int:
    try:  # `index` would fix a size that PyTorch traces, which Dynamo shows as an int
        number = value if type(value) is int or traced(value) else operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{op}: {name} must be an integer, got {value!r}") from None
    if exceeds(-number, -least) or exceeds(number, most):
        raise ArgumentError(f"{op}: {name} must be at least {least} and at most {most}, got {number}")
    return number


def real(op: str, name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{op}: {name} must be a real number, got {value!r}")
    return float(value)


def _listed(value: Any) -> bool:
    """Dynamo cannot ask a traced int for `ndim`, and FX would record a comparison with a proxy's."""
    ndim = 0 if isinstance(value, int) else 1 if isinstance(value, list | tuple) else getattr(value, "ndim", 0)
    return isinstance(ndim, int) and ndim > 0


def flag(op: str, name: str, value: Any) -> bool:
    """`bool` would take "false" and "N" for True."""
    if isinstance(value, str) or _listed(value) or value not in (False, True, None):
        raise ArgumentTypeError(f"{op}: {name} must be True or False, got {value!r}")
    return bool(value)


def _per_axis(op: str, name: str, value: Any, rank: int) -> list[Any]:
    values = list(value) if _listed(value) else [value]
    if len(values) not in (1, rank):
        raise ArgumentError(f"{op}: {name} must be one value or one for each of {rank} spatial axes, got {value!r}")
    return values * (rank // len(values))


def integers(op: str, name: str, value: Any, rank: int, least: int = 1) -> Shape:
    return tuple(integer(op, name, v, least) for v in _per_axis(op, name, value, rank))


def shape(op: str, name: str, value: Any) -> Shape:
    if not _listed(value):
        raise ArgumentTypeError(f"{op}: {name} must be a sequence of sizes, got {value!r}")
    return tuple(integer(op, name, v, 0) for v in value)


def padding(op: str, value: Any, rank: int) -> str | Pairs:
    """ "same", "causal", or a (before, after) pair for each axis. A negative number crops."""
    if isinstance(value, str):
        word = choice(op, "padding", value, ("valid", "same", "causal"))
        return ((0, 0),) * rank if word == "valid" else word
    pairs = [tuple(v) if _listed(v) else (v, v) for v in _per_axis(op, "padding", value, rank)]
    if any(len(pair) != 2 for pair in pairs):
        raise ArgumentError(f"{op}: padding must hold integers or (before, after) pairs, got {value!r}")
    return tuple((integer(op, "padding", a, -LARGEST), integer(op, "padding", b, -LARGEST)) for a, b in pairs)


def padding_mode(op: str, value: Any, rank: int, padding: str | Pairs) -> Modes:
    """One word if it serves all axes."""
    modes = [choice(op, "padding_mode", v, PADDING_MODES) for v in _per_axis(op, "padding_mode", value, rank)]
    for mode, pair in zip(modes, () if isinstance(padding, str) else padding):
        if mode == "circular" and pair[0] * pair[1] < 0:  # libraries disagree on which elements wrap around
            raise ArgumentError(
                f"{op}: circular padding cannot crop one end and pad the other, got {pair}; slice first"
            )
    return modes[0] if len(set(modes)) == 1 else tuple(modes)


def activation(op: str, value: Any) -> Activation | None:
    if value is None:
        return None
    if isinstance(value, list | tuple) and len(value) == 2:
        name = choice(op, "an activation with a slope", value[0], ("leaky_relu",))
        slope = real(op, "the slope of leaky_relu", value[1])
        if not math.isfinite(slope):
            raise ArgumentError(f"{op}: the slope of leaky_relu must be finite, got {slope}")
        return Activation(name, slope)
    name = choice(op, "activation", value, ACTIVATIONS)
    return Activation(name, 0.01 if name == "leaky_relu" else 0.0)
