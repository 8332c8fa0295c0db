"""An `Expression`'s elementwise steps as Triton source. They work alike on a tile and on one thread's scalar."""

from collections.abc import Sequence

import triton
import triton.language as tl

from ....problem.expression import Op
from .epilogue import activate

IMPORTS = f"""import triton
import triton.language as tl
from {__name__} import expm1, log1p, sigmoid, tanh
"""

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "and": "&", "or": "|"}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_TEMPLATES = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "floor", "exp", "log", "sqrt", "rsqrt", "sin", "cos", "erf")},
    **{name: f"{name}({{0}})" for name in ("expm1", "log1p", "sigmoid", "tanh")},
    **{name: f"tl.{name}({{0}}, {{1}}, propagate_nan=tl.PropagateNan.ALL)" for name in ("minimum", "maximum")},
    "neg": "{0} * -1",  # Triton's minus subtracts from zero, which loses the sign of a zero
    "not": "{0} == 0",
    "where": "tl.where({0}, {1}, {2})",
    "copy": "{0}",
    "round": "{0}.to(tl.{detail}).to(tl.float32)",
    "to_int": "{0}.to(tl.int32)",
    "to_float": "{0}.to(tl.float32)",
}


def literal(text: str) -> str:
    """The `repr` of a number as source."""
    return f'float("{text}")' if text.lstrip("-").isalpha() else text


def source_of(op: Op, inputs: Sequence[str]) -> str:
    """A constant or an elementwise step, given the names of its inputs."""
    if op.name == "constant":
        return f"tl.cast({literal(op.detail)}, tl.{'int32' if op.detail.lstrip('-').isdigit() else 'float32'})"
    return _TEMPLATES[op.name].format(*inputs, detail=op.detail)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return activate(x, "sigmoid", None)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return activate(x, "tanh", None)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """Near zero, where the subtraction would cancel, Taylor's series: its first term left out is under 2^-26 of it."""
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040)))))))
    return tl.where(tl.abs(x) < 0.3, series, tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of 1 + x."""
    rounded = 1 + x
    corrected = tl.log(rounded) * tl.where(x < 1, x / (rounded - 1), 1.0)
    return tl.where(rounded == 1, x, corrected)
