"""Every problem as one loop nest: result = epilogue(the sum, over some axes, of a product of operands)."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ....problem import Conv, Epilogue, Gather, Gemm, Index, View, accumulator, temporary
from ....problem.views import Shape

# The loop axes of a convolution.
GROUP, POSITIONS, FILTERS, CHANNELS, TAPS = (0,), (1, 2, 3, 4), (5,), (6,), (7, 8, 9)


class Bound(NamedTuple):
    """A coordinate, (start + steps . loop indices) / divisor, that may miss its `size` elements.

    `stride` is what it adds to the address, or 0 where the operand's strides already hold that.
    """

    steps: Shape
    start: int
    divisor: int
    size: int
    stride: int
    mode: str


class Operand(NamedTuple):
    """The element of `view` at `shift` + `strides` . loop indices, and zero where it is outside a bound."""

    view: View
    strides: Shape
    shift: int = 0
    bounds: tuple[Bound, ...] = ()

    @property
    def folds(self) -> bool:
        """Whether a padding mode brings some coordinate back inside."""
        return any(bound.mode != "zeros" for bound in self.bounds)

    def distance(self, axis: int) -> float:
        """About how far apart in memory the neighbours along a loop axis are."""
        return abs(self.strides[axis] + sum(b.steps[axis] * b.stride / b.divisor for b in self.bounds))


def extremes(steps: Shape, sizes: Shape) -> tuple[int, int]:
    """The least and the greatest value of steps . loop indices."""
    ends = [step * (size - 1) for step, size in zip(steps, sizes)]
    return sum(e for e in ends if e < 0), sum(e for e in ends if e > 0)


def indexed(view: View, indices: Sequence[Index], sizes: Shape) -> Operand:
    """`view` read at these coordinates. Only those that can miss become bounds."""
    strides, shift, bounds = [0] * len(sizes), 0, []
    for (steps, start, divisor, mode), size, stride in zip(indices, view.shape, view.strides):
        low, high = extremes(steps, sizes)
        misses = divisor != 1 or start + low < 0 or start + high >= size
        linear = not misses or (divisor == 1 and mode == "zeros")
        if linear:
            strides = [total + step * stride for total, step in zip(strides, steps)]
            shift += start * stride
        if misses:
            bounds.append(Bound(steps, start, divisor, size, 0 if linear else stride, mode))
    return Operand(view, tuple(strides), shift, tuple(bounds))


class Nest(NamedTuple):
    """The axes of `result`, and of the epilogue's views, are the loop axes `kept`; the others are summed."""

    sizes: Shape
    kept: Shape
    operands: tuple[Operand, ...]
    result: View
    epilogue: Epilogue

    @property
    def summed(self) -> Shape:
        return tuple(axis for axis in range(len(self.sizes)) if axis not in self.kept)

    @property
    def dtype(self) -> str:
        """The type of the sums."""
        views = (self.result, *(operand.view for operand in self.operands))
        return max(accumulator(view.dtype) for view in views)

    def count(self, axes: Iterable[int]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def placed(self, view: View) -> Operand:
        """A view of the result's shape, over the loop axes."""
        strides = dict(zip(self.kept, view.strides))
        return Operand(view, tuple(strides.get(axis, 0) for axis in range(len(self.sizes))))

    def ordered(self, axes: Iterable[int], operand: Operand) -> Shape:
        """Those of `axes` that are longer than 1, from the outermost in `operand` to the innermost."""
        longer = (axis for axis in axes if self.sizes[axis] > 1)
        return tuple(sorted(longer, key=lambda a: (-(operand.distance(a) or math.inf), self.sizes[a])))

    def split(self, parts: int, order: Sequence[int]) -> tuple["Nest", Gather]:
        """This nest writing the first of `parts` partial sums, dense in `order`, and the gather that adds them."""
        rank, axes = len(self.kept), [axis for axis in self.kept if axis not in order] + list(order)
        layout = (rank, *map(self.kept.index, axes))
        partials = temporary("partials", (*self.result.shape, parts), self.dtype, layout)
        first = partials.restrided(self.result.shape, partials.strides[:-1])
        return self._replace(result=first, epilogue=Epilogue()), Gather.copy(partials, self.result, self.epilogue)


def _index(rank: int, steps: dict[int, int], start: int = 0, divisor: int = 1) -> Index:
    return Index(tuple(steps.get(axis, 0) for axis in range(rank)), start, divisor)


def _over(view: View, axes: Sequence[int], rank: int) -> Operand:
    strides = dict(zip(axes, view.strides))
    return Operand(view, tuple(strides.get(axis, 0) for axis in range(rank)))


def _convolution(problem: Conv) -> Nest:
    """The positions are those of y, except in the data gradient, where they are those of x."""

    def grouped(view: View) -> View:
        return view.split(1, problem.groups, view.shape[1] // problem.groups)

    x, y, w, data = grouped(problem.x), grouped(problem.y), problem.w, problem.role == "dgrad"
    sizes = (problem.groups, problem.batch, *(x if data else y).shape[3:], *w.shape[1:])
    (batch, *space), rank = POSITIONS, len(sizes)
    met = [_index(rank, {axis: 1}) for axis in (batch, *GROUP, *(FILTERS if data else CHANNELS))]
    for a, position, tap in zip(problem.axes, space, TAPS):
        if data:
            met.append(_index(rank, {position: 1, tap: -a.dilation}, a.before, a.stride))
        else:
            met.append(_index(rank, {position: a.stride, tap: a.dilation}, -a.before)._replace(mode=a.mode))
    windows = indexed(y if data else x, met, sizes)
    w_axes, own_axes = GROUP + FILTERS + CHANNELS + TAPS, (batch, *GROUP, *(CHANNELS if data else FILTERS), *space)
    if problem.role == "wgrad":
        return Nest(sizes, w_axes, (windows, _over(y, own_axes, rank)), w, problem.epilogue)
    return Nest(sizes, own_axes, (windows, _over(w, w_axes, rank)), x if data else y, problem.epilogue.map(grouped))


def nest_of(problem: Conv | Gemm | Gather) -> Nest:
    """A GEMM's loop axes are (*batch, m, n, k). A data gradient must be that of zero padding."""
    if isinstance(problem, Conv):
        assert problem.role != "dgrad" or problem.padding_mode == "zeros"
        return _convolution(problem)
    kept = tuple(range(len(problem.result.shape)))
    operands: tuple[Operand, ...] = ()
    if isinstance(problem, Gemm):
        sizes = (*problem.result.shape, problem.k)
        *batch, m, n, k = range(len(sizes))
        operands = _over(problem.a, (*batch, m, k), k + 1), _over(problem.b, (*batch, k, n), k + 1)
    elif problem.source:
        sizes = (*problem.result.shape, *problem.over)
        operands = (indexed(problem.source, problem.indices, sizes),)
        operands += (Operand(problem.factor, problem.factor.strides),) if problem.factor else ()
    else:
        sizes = problem.result.shape
    return Nest(sizes, kept, operands, problem.result, problem.epilogue)
