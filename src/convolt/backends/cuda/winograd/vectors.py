"""Views that kernels access a vector of channels at a time, and expressions over them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ....problem import View
from ..common.integers import integer
from ..jit.launch import Const, Written


class Vectors(NamedTuple):
    """A view (n, c, ...). All strides but the channels' count `unit`s of elements, which
    tells the compiler how accesses are aligned."""

    pointer: Any
    strides: tuple[Any, ...]
    unit: Any


class PrologueParams(NamedTuple):
    """A kernel argument: a `Prologue`, with these two fields as in `ExpressionParams`."""

    operands: tuple[Vectors, ...]
    function: Const


def vectors(view: View, vector: int, written: bool = False) -> Vectors:
    (low, high), unit = view.reach, min(view.vector(1), vector) or 1
    strides = [
        Const(0) if n == 1 or s == 0 else integer(s // unit, high - low) for n, s in zip(view.shape, view.strides)
    ]
    if view.strides[1] == 1:
        strides[1] = Const(1)
    return Vectors(Written(view) if written else view, tuple(strides), Const(unit))


@triton.jit
def vector_address(view: tl.tuple, index: tl.tuple) -> tl.tensor:
    offset = index[0] * view.strides[0]
    for i in tl.static_range(2, len(index)):
        offset = offset + index[i] * view.strides[i]
    return view.pointer + (offset * view.unit + index[1] * view.strides[1])


@triton.jit
def operand(view: tl.tuple, index: tl.tuple, mask: tl.tensor = None) -> tl.tensor:
    """What does not vary from pixel to pixel is loaded once: its addresses are the same expression."""
    return tl.load(vector_address(view, index), mask).to(tl.float32)


@triton.jit
def evaluate(expression: tl.tuple, value: tl.tensor, index: tl.tuple, mask: tl.tensor, shared: tl.tuple) -> tl.tensor:
    """An `ExpressionParams` at these coordinates, or `value` if it is empty. `shared` are its last operands."""
    if expression.function is not None:
        operands = (value.to(tl.float32),)
        for i in tl.static_range(len(expression.operands)):
            operands += (operand(expression.operands[i], index, mask),)
        value = expression.function(operands + shared)[0]
    return value
