"""Operators that only rearrange elements. Most of them end as views, and move nothing."""

from collections.abc import Sequence
from itertools import accumulate

from ...problem import Index
from ...problem.views import Shape
from ..autodiff import Variable, derived
from ..values import Value, inverse, resized
from .convolution import Convolved, convolve
from .reductions import summed_to

FEWEST_PHASE_CHANNELS = 32  # with fewer, reading the input once for each phase costs more than a copy of the result


def reshape(x: Variable, shape: Sequence[int]) -> Variable:
    return x if x.shape == tuple(shape) else derived(x.value.reshape(shape), [x], lambda dy: [dy.reshape(x.shape)])


def permute(x: Variable, order: Sequence[int]) -> Variable:
    return derived(x.value.permute(order), [x], lambda dy: [dy.permute(inverse(order))])


def broadcast(x: Variable, shape: Sequence[int]) -> Variable:
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return derived(x.value.broadcast(shape), [x], lambda dy: [summed_to(dy, x.shape)])


def between_zeros(x: Value, axis: int, before: int, after: int) -> Value:
    ends = [n and x.graph.zeros(resized(x.shape, axis, n), x.dtype) for n in (before, after)]
    return x.graph.cat([part for part in (ends[0], x, ends[1]) if part], axis)


def narrow(x: Variable, axis: int, start: int, count: int, step: int = 1) -> Variable:
    def rule(dy: Value) -> list[Value]:
        if step == 1:
            return [between_zeros(dy, axis, start, x.shape[axis] - start - count)]
        units = [tuple(int(i == j) for j in range(len(x.shape))) for i in range(len(x.shape))]
        indices = tuple(Index(unit, -start, step) if i == axis else Index(unit) for i, unit in enumerate(units))
        return [dy.graph.add("gather", (dy,), (indices, ()), x.shape, dy.dtype)]

    return x if count == x.shape[axis] else derived(x.value.narrow(axis, start, count, step), [x], rule)


def cat(parts: Sequence[Variable], axis: int, dtype: str) -> Variable:
    sizes = [part.shape[axis] for part in parts]
    joined = parts[0].value.graph.cat([part.value.to(dtype) for part in parts], axis)
    return derived(joined, parts, lambda dy: [dy.narrow(axis, *cut) for cut in zip(accumulate([0, *sizes]), sizes)])


def repeat_interleave(x: Variable, axis: int, repeats: int) -> Variable:
    split = (*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
    source = x.value.reshape(resized(split, axis + 1, 1))
    repeated = source.graph.add("expand", (source,), None, split, x.dtype)
    merged = repeated.reshape(resized(x.shape, axis, x.shape[axis] * repeats))
    return derived(merged, [x], lambda dy: [summed_to(dy.reshape(split), source.shape).reshape(x.shape)])


def _by_phases(layer: Convolved, factor: int, shape: Shape) -> Variable:
    """Each phase is a convolution of its own, which stores its pixels where they belong in the result."""
    n, c, h, w = shape

    def phase(i: int) -> Variable:
        weight, bias = narrow(layer.weight, 0, i, c, factor**2), layer.bias and narrow(layer.bias, 0, i, c, factor**2)
        return reshape(convolve(*layer._replace(weight=weight, bias=bias)), (n, c, h, 1, w, 1))

    rows = [cat([phase(i * factor + j) for j in range(factor)], 5, layer.dtype) for i in range(factor)]
    return cat(rows, 3, layer.dtype)


def depth_to_space(x: Variable, factor: int) -> Variable:
    n, c, h, w = resized(x.shape, 1, x.shape[1] // factor**2)
    layer = x.origin if isinstance(x.origin, Convolved) and not x.needs_gradient else None
    if layer and layer.call.groups == 1 and not layer.call.transposed and c >= FEWEST_PHASE_CHANNELS:
        split = _by_phases(layer, factor, (n, c, h, w))
    else:
        split = permute(reshape(x, (n, c, factor, factor, h, w)), (0, 1, 4, 2, 5, 3))
    return reshape(split, (n, c, h * factor, w * factor))


def space_to_depth(x: Variable, factor: int) -> Variable:
    n, c, h, w = x.shape
    split = permute(reshape(x, (n, c, h // factor, factor, w // factor, factor)), (0, 1, 3, 5, 2, 4))
    return reshape(split, (n, c * factor**2, h // factor, w // factor))
