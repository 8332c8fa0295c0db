"""A problem's `IterationSpace` lowered to addresses: a stride for each loop, and the bounds that must be checked."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ....problem import Conv, Epilogue, Gather, Gemm, Index, View, accumulator, temporary
from ....problem.iteration_space import extremes, iteration_space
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


def indexed(view: View, indices: Sequence[Index], sizes: Shape) -> Operand:
    """`view` read at these coordinates. Only those that can miss become bounds."""
    strides, shift, bounds = [0] * len(sizes), 0, []
    for (steps, start, divisor, mode), size, stride in zip(indices, view.shape, view.strides):
        low, high = extremes(steps, sizes)
        misses = divisor != 1 or start + low < 0 or start + high >= size
        linear = not misses or (divisor == 1 and mode == "zeros")
        if linear:
            strides = [total + step * stride if step else total for total, step in zip(strides, steps)]
            shift += start * stride if start else 0
        if misses:
            bounds.append(Bound(steps, start, divisor, size, 0 if linear else stride, mode))
    return Operand(view, tuple(strides), shift, tuple(bounds))


class StridedSpace(NamedTuple):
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

    def split(self, parts: int, order: Sequence[int]) -> tuple["StridedSpace", Gather]:
        """This space writing the first of `parts` partial sums, dense in `order`, and their split-K reduction."""
        rank, axes = len(self.kept), [axis for axis in self.kept if axis not in order] + list(order)
        layout = (rank, *map(self.kept.index, axes))
        partials = temporary("partials", (*self.result.shape, parts), self.dtype, layout)
        first = partials.restrided(self.result.shape, partials.strides[:-1])
        return self._replace(result=first, epilogue=Epilogue()), Gather.copy(partials, self.result, self.epilogue)


def strided_space(problem: Conv | Gemm | Gather) -> StridedSpace:
    space = iteration_space(problem)
    kept = tuple(index.steps.index(1) for index in space.result.indices)
    operands = tuple(indexed(*factor, space.sizes) for factor in space.factors)
    return StridedSpace(space.sizes, kept, operands, space.result.view, space.epilogue)
