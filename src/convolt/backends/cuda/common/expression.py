"""An `Expression`'s elementwise steps as Triton source. They work alike on a tile and on one thread's scalar."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

from ....problem.expression import Expression, Op
from ..jit.generated import kernel_from_source
from . import ptx
from .epilogue import activate

IMPORTS = f"""import triton
import triton.language as tl
from {__name__} import expm1, flushed_sigmoid, log1p, sigmoid, tanh
"""

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "and": "&", "or": "|"}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_TEMPLATES = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "floor", "exp", "log", "sqrt", "rsqrt", "sin", "cos", "erf")},
    **{name: f"{name}({{0}})" for name in ("expm1", "log1p", "sigmoid", "tanh", "flushed_sigmoid")},
    **{name: f"tl.{name}({{0}}, {{1}}, propagate_nan=tl.PropagateNan.ALL)" for name in ("minimum", "maximum")},
    "neg": "{0} * -1",  # Triton's minus subtracts from zero, which loses the sign of a zero
    "not": "{0} == 0",
    "where": "tl.where({0}, {1}, {2})",
    "copy": "{0}",
    "round": "{0}.to(tl.{detail}).to(tl.float32)",
    "to_bfloat16": "{0}.to(tl.bfloat16).to(tl.float32)",
    "to_int": "{0}.to(tl.int32)",
    "to_float": "{0}.to(tl.float32)",
}
# A plan may put "flushed_sigmoid" in place of "sigmoid", and "to_bfloat16" in place of a "round" to that type.
_FAST_TEMPLATES = {"sin": "fast_sin({0})", "cos": "fast_cos({0})", "to_bfloat16": "to_bfloat16({0})"}
# Issue slots for one element, where a step takes more than one. The special-function unit's instructions count four.
_INSTRUCTIONS = {"operand": 0, "constant": 0, "copy": 0, "round": 2, "floor": 4, "div": 5, "sqrt": 4, "rsqrt": 4}
_INSTRUCTIONS |= {
    "exp": 5,
    "sigmoid": 10,
    "flushed_sigmoid": 8,
    "tanh": 12,
    "sin": 10,
    "cos": 8,
    "expm1": 14,
    "log": 20,
    "log1p": 30,
    "erf": 25,
}
MAX_FUNCTIONS = 1024  # that are remembered


def literal(text: str) -> str:
    """The `repr` of a number as source."""
    return f'float("{text}")' if text.lstrip("-").isalpha() else text


def source_of(op: Op, inputs: Sequence[str]) -> str:
    """A constant or an elementwise step, given the names of its inputs."""
    if op.name == "constant":
        return f"tl.cast({literal(op.detail)}, tl.{'int32' if op.detail.lstrip('-').isdigit() else 'float32'})"
    return _TEMPLATES[op.name].format(*inputs, detail=op.detail)


def instructions(expression: Expression | None) -> int:
    return sum(_INSTRUCTIONS.get(op.name, 1) for op in expression.ops) if expression else 0


@lru_cache(MAX_FUNCTIONS)
def function_of(expression: Expression, fast: bool = False) -> Any:
    """For `ExpressionParams`. A `fast` function is for one thread's scalars, and for results of 16 bits."""
    lines = []
    for i, op in enumerate(expression.ops):
        inputs = [f"v{j}" for j in op.inputs]
        if op.name == "operand":
            lines.append(f"v{i} = operands[{op.detail:d}]")
        elif fast and op.name in _FAST_TEMPLATES:
            lines.append(f"v{i} = {_FAST_TEMPLATES[op.name].format(*inputs)}")
        else:
            lines.append(f"v{i} = {source_of(op, inputs)}")
    lines.append(f"return ({''.join(f'v{i}, ' for i in expression.results)})")
    body = "".join(f"    {line}\n" for line in lines)
    name = f"expression_{hashlib.sha256(body.encode()).hexdigest()[:32]}"  # a kernel's name holds its constants' names
    imports = f"{IMPORTS}from {__name__} import fast_cos, fast_sin, to_bfloat16\n"
    header = f"{imports}\n\n@triton.jit\ndef {name}(operands):\n"
    return kernel_from_source(header + body, name)


# 0.15915 is 1 / (2 pi); 6.28319 is 2 pi in float32, and 1.748e-7 is by how much that is too large.
@triton.jit
def _reduced(x: tl.tensor) -> tl.tensor:
    """Less the nearest multiple of 2 pi, which is taken in two parts. Adding 1.5 * 2^23 rounds to a whole number."""
    turns = tl.fma(x, 0.15915494309189535, 12582912.0) - 12582912.0
    return tl.fma(turns, 1.7484555314695172e-07, tl.fma(turns, -6.2831854820251465, x))


@triton.jit
def fast_sin(x: tl.tensor) -> tl.tensor:
    """The special-function unit's, within 2^-20. Under 2^-6, x itself is nearer: both are then within 2^-14 of it."""
    return tl.where(tl.abs(x) < 2**-6, x, ptx.instruction("sin.approx.ftz.f32 {0}, {1};", tl.float32, _reduced(x)))


@triton.jit
def fast_cos(x: tl.tensor) -> tl.tensor:
    return ptx.instruction("cos.approx.ftz.f32 {0}, {1};", tl.float32, _reduced(x))


# 1.4427 is log2(e).
@triton.jit
def flushed_sigmoid(x: tl.tensor) -> tl.tensor:
    """Results under 2^-126 are zero, which saves the six instructions that would scale around them."""
    return libdevice.fast_dividef(1.0, 1 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    """Packed above a zero, the rounded value is a float32 already."""
    return ptx.packed((tl.cast(0, tl.float32), x), tl.bfloat16)[0].to(tl.float32, bitcast=True)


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
