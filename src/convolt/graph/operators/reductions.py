"""Sums along any axes, by the cheapest means that those axes allow."""

from collections.abc import Collection

from ...problem import Index
from ...problem.views import Shape
from ..autodiff import Variable, derived
from ..values import MOST_AXES, Value, inverse, resized

MOST_CHANNELS = 4096  # that a pass sums in registers


def per_channel(shape: Shape, pooled: bool) -> Shape:
    """The shape of one number for each channel: in each sample, or `pooled` over the batch."""
    return (1 if pooled else shape[0], shape[1], *[1] * (len(shape) - 2))


def pixel_sums(x: Value, pooled: bool, width: int = 1, weight: Value | None = None) -> Value:
    """See `Sums`."""
    return x.graph.add("sums", filter(None, (x, weight)), width, per_channel(x.shape, pooled), "float32")


def summed(x: Value, axes: Collection[int]) -> Value:
    """The summed axes stay, with size 1."""
    rank, axes = len(x.shape), {axis for axis in axes if x.shape[axis] > 1}
    if not axes:
        return x
    if back := x.turned:
        return summed(x.permute(back), [back.index(axis) for axis in axes]).permute(inverse(back))
    if 2 <= rank <= MOST_AXES:
        if axes == {1} and x.shape[1] <= MOST_CHANNELS:
            return x.graph.add("channel_sum", (x,), None, resized(x.shape, 1, 1), "float32")
        if axes != {1} and all(axis in axes or x.shape[axis] == 1 for axis in range(2, rank)):
            return summed(pixel_sums(x, pooled=0 in axes), axes & {1})
    # A gather's loops are the result's axes, and then those that it sums.
    loops = [rank + sorted(axes).index(axis) if axis in axes else axis for axis in range(rank)]
    indices = tuple(Index(tuple(int(i == loop) for i in range(rank + len(axes)))) for loop in loops)
    over = tuple(x.shape[axis] for axis in sorted(axes))
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    return x.graph.add("gather", (x,), (indices, over), shape, "float32")


def summed_to(x: Value, shape: Shape) -> Value:
    """The gradient of broadcasting from `shape`."""
    aligned = (1,) * (len(x.shape) - len(shape)) + shape
    return summed(x, [axis for axis, n in enumerate(aligned) if n == 1]).reshape(shape)


def total(x: Variable, axes: Collection[int], dtype: str, mean: bool = False) -> Variable:
    result = summed(x.value, axes)
    scale = result.graph.number(result.size / x.value.size) if mean else 1.0
    scaled = result.graph.elementwise("mul", result, scale, dtype=dtype)
    return derived(scaled, [x], lambda dy: [(dy * scale).to(x.dtype).broadcast(x.shape)])
