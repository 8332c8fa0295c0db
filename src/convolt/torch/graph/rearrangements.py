"""Translations of the functions that only move, repeat or convert elements."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...graph.autodiff import Variable
from ...graph.operators import elementwise, shapes
from ...problem import cdiv
from .preparation import DROPOUTS
from .translation import Result, by_formula, each, require, translates


def _listed(sizes: tuple[Any, ...], named: dict[str, Any]) -> list[int]:
    """Sizes or axes that were given one by one, or as one sequence."""
    given = (*sizes, *named.values())
    found = list(given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given)
    require(all(isinstance(n, int) for n in found), "it does not take sizes")
    return found


@translates("to", "float", "half", "bfloat16", "type_as", "contiguous", "clone")
def _convert(result: Result, input: Variable, *args: Any, **kwargs: Any) -> Variable:
    """Layout is the graph's own affair, and a change of device is refused before this."""
    require(input.dtype != "bool", "its input is boolean")
    return elementwise.cast(input, result.dtype)


@translates(*DROPOUTS)
def _dropout(result: Result, input: Variable, p: float = 0.5, training: bool = True, inplace: bool = False) -> Variable:
    require(not (p and training), "it draws random numbers")
    return input


@translates("zeros_like")
def _zeros_like(result: Result, input: Variable) -> Variable:
    return Variable(input.value.graph.zeros(input.shape, result.dtype))


@translates("view", "reshape")
def _reshape(result: Result, input: Variable, *sizes: Any, **named: Any) -> Variable:
    shape = _listed(sizes, named)
    return shapes.reshape(input, [input.value.size // -math.prod(shape) if n < 0 else n for n in shape])


@translates("flatten")
def _flatten(result: Result, input: Variable, start_dim: int = 0, end_dim: int = -1) -> Variable:
    start, end = start_dim % len(input.shape), end_dim % len(input.shape) + 1
    return _reshape(result, input, *input.shape[:start], -1, *input.shape[end:])


@translates("unsqueeze")
def _unsqueeze(result: Result, input: Variable, dim: int) -> Variable:
    axis = dim % (len(input.shape) + 1)
    return shapes.reshape(input, (*input.shape[:axis], 1, *input.shape[axis:]))


@translates("squeeze")
def _squeeze(result: Result, input: Variable, dim: int | Sequence[int]) -> Variable:
    axes = {axis % len(input.shape) for axis in each(dim, 1)}
    return shapes.reshape(input, [n for i, n in enumerate(input.shape) if n > 1 or i not in axes])


@translates("unflatten")
def _unflatten(result: Result, input: Variable, dim: int, sizes: Sequence[int]) -> Variable:
    axis = dim % len(input.shape)
    return _reshape(result, input, *input.shape[:axis], *sizes, *input.shape[axis + 1 :])


@translates("view_as", "reshape_as")
def _reshape_as(result: Result, input: Variable, other: Variable) -> Variable:
    return shapes.reshape(input, other.shape)


@translates("movedim", "moveaxis")
def _movedim(result: Result, input: Variable, source: int, destination: int) -> Variable:
    order = list(range(len(input.shape)))
    order.insert(destination % len(order), order.pop(source))
    return shapes.permute(input, order)


@translates("permute")
def _permute(result: Result, input: Variable, *axes: Any, **named: Any) -> Variable:
    return shapes.permute(input, [axis % len(input.shape) for axis in _listed(axes, named)])


@translates("transpose", "swapaxes", "swapdims")
def _transpose(result: Result, input: Variable, dim0: int, dim1: int) -> Variable:
    order = list(range(len(input.shape)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return shapes.permute(input, order)


@translates("expand")
def _expand(result: Result, input: Variable, *sizes: Any) -> Variable:
    shape = _listed(sizes, {})
    return shapes.broadcast(input, [input.shape[i] if n < 0 else n for i, n in enumerate(shape, -len(shape))])


@translates("expand_as")
def _expand_as(result: Result, input: Variable, other: Variable) -> Variable:
    return shapes.broadcast(input, other.shape)


def _picked(index: int | slice, size: int) -> tuple[int, int, int]:
    """The start, count and step. A `range` would tie a recording to this size."""
    if not isinstance(index, slice):
        return range(size)[index], 1, 1
    start, stop = (
        default if end is None else max(end + size, 0) if end < 0 else min(end, size)
        for end, default in ((index.start, 0), (index.stop, size))
    )
    return start, max(cdiv(stop - start, index.step or 1), 0), index.step or 1


@translates(operator.getitem)
def _index(result: Result, input: Variable | Sequence[Variable], index: Any) -> Variable:
    if not isinstance(input, Variable):
        return input[index]
    parts = list(index) if isinstance(index, tuple) else [index]
    takers = [part for part in parts if part is not None and part is not ...]
    require(all(isinstance(part, int | slice) and type(part) is not bool for part in takers), "it indexes by tensors")
    at = parts.index(...) if ... in parts else len(parts)
    parts[at : at + 1] = [slice(None)] * (len(input.shape) - len(takers))
    shape, axis = [], 0
    for part in parts:
        if part is None:
            shape.append(1)
            continue
        input, axis = shapes.narrow(input, axis, *_picked(part, input.shape[axis])), axis + 1
        shape += [input.shape[axis - 1]] * isinstance(part, slice)
    return shapes.reshape(input, shape)


@translates("narrow")
def _narrow(result: Result, input: Variable, dim: int, start: int, length: int) -> Variable:
    return shapes.narrow(input, dim % len(input.shape), start % input.shape[dim], length)


@translates("split")
def _split(result: Result, input: Variable, sizes: int | Sequence[int], dim: int = 0) -> list[Variable]:
    axis = dim % len(input.shape)
    if isinstance(sizes, int):
        sizes = [min(sizes, input.shape[axis] - start) for start in range(0, input.shape[axis], sizes)]
    return [shapes.narrow(input, axis, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


@translates("chunk")
def _chunk(result: Result, input: Variable, chunks: int, dim: int = 0) -> list[Variable]:
    return _split(result, input, cdiv(input.shape[dim], chunks), dim)


@translates(F.glu)
def _glu(result: Result, input: Variable, dim: int = -1) -> Variable:
    return by_formula(_gated, result, *_chunk(result, input, 2, dim))


def _gated(values: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    return values * gates.sigmoid()


@translates(torch.cat, torch.concat, torch.concatenate)
def _cat(result: Result, tensors: Sequence[Variable], dim: int = 0, axis: int | None = None) -> Variable:
    return shapes.cat(tensors, (dim if axis is None else axis) % len(tensors[0].shape), result.dtype)


@translates(torch.stack)
def _stack(result: Result, tensors: Sequence[Variable], dim: int = 0) -> Variable:
    return _cat(result, [_unsqueeze(result, tensor, dim) for tensor in tensors], dim)


@translates("repeat_interleave")
def _repeat_interleave(result: Result, input: Variable, repeats: int, dim: int, output_size: Any = None) -> Variable:
    require(isinstance(repeats, int), "its repeats differ")
    return shapes.repeat_interleave(input, dim % len(input.shape), repeats)


@translates("repeat")
def _repeat(result: Result, input: Variable, *counts: Any) -> Variable:
    repeats = _listed(counts, {})
    require(len(repeats) == len(input.shape), "it adds axes")
    require(all(1 in pair for pair in zip(input.shape, repeats)), "it tiles")
    return shapes.broadcast(input, list(map(operator.mul, input.shape, repeats)))


@translates(F.pixel_shuffle)
def _pixel_shuffle(result: Result, input: Variable, upscale_factor: int) -> Variable:
    require(len(input.shape) == 4, "the input has no batch axis")
    return shapes.depth_to_space(input, upscale_factor)


@translates(F.pixel_unshuffle)
def _pixel_unshuffle(result: Result, input: Variable, downscale_factor: int) -> Variable:
    require(len(input.shape) == 4, "the input has no batch axis")
    return shapes.space_to_depth(input, downscale_factor)
