"""For each operand of a contraction: whether it is used where it lies, and if not, how it is staged."""

from collections.abc import Sequence
from typing import NamedTuple

from ...problem import Epilogue
from .contraction import Contraction
from .product import BATCH, SUM
from .staging import LINE, Layout, Operand, sums_in_place

WIDE_PIXEL = 2 * LINE  # bytes; the prefetcher keeps up with narrower ones
CLASHING = 16 * LINE  # bytes; addresses a multiple of this apart share 4 of L1's 64 sets


class Placement(NamedTuple):
    problem: Contraction
    dtype: str
    lanes: int
    extents: Sequence[int]

    def _staged(self, operand: Operand, *inner: int, pitch: int = 1) -> Layout:
        return Layout.staged(operand, self.extents, operand.order(*inner), self.dtype, self.lanes, pitch)

    def _gives_vectors(self, operand: Operand) -> bool:
        """Whether the lanes' index, and no other, runs along memory."""
        axis = operand.axis(self.problem.lane)
        usable = operand.lies_as(self.dtype) and not operand.partner
        return usable and operand.dense_along(axis) and min(operand.other_strides(axis), default=2) > 1

    def _interleaved(self, operand: Operand) -> bool:
        """Whether the members of a batch alternate in memory, so that each is a few bytes here and there."""
        axes = [operand.axis(i) for i in self.problem.having(BATCH) if self.problem.sizes[i] > 1]
        return any(0 < abs(operand.view.strides[axis]) * operand.view.itemsize <= 2 * LINE for axis in axes)

    def _clashes(self, operand: Operand) -> bool:
        """Whether the steps of the sum fall on so few of the cache's sets that they evict each other."""
        innermost = self.problem.having(SUM)[-1]
        step = Layout.in_place(operand.view).steps(operand, len(self.extents))[innermost]
        return self.extents[innermost] > 1 and step % CLASHING == 0

    def a(self) -> Layout:
        """Its elements are broadcast from where they lie, unless each step of the sum would fall on a new line."""
        problem, a = self.problem, self.problem.a
        inner, direct = a.order()[-1], a.lies_as(self.dtype)
        if problem.spread:
            inner = a.axis(problem.spread[0])
            direct = direct and a.dense_along(inner)
        elif problem.dot:
            inner, direct = a.axis(problem.lane), self._gives_vectors(a)
        elif problem.paneled:
            along = a.axis(problem.having(SUM)[-1] if problem.channel is None else problem.channel)
            few = a.view.shape[along] <= 4
            scattered = problem.rows_are_taps and (self._interleaved(a) or self._clashes(a))
            scattered |= problem.rows_are_one_tap and a.view.shape[along] * a.view.itemsize >= WIDE_PIXEL
            direct = direct and (a.dense_along(along) or few) and not scattered
            inner = inner if problem.channel is None or few else along
        return Layout.in_place(a.view) if direct else self._staged(a, inner)

    def b(self, briefly: bool) -> Layout:
        """One panel. Whole vectors are loaded, so b is read where it lies only if none can pass its end, and then
        only if it is already a panel or is used too `briefly` to repay a copy."""
        problem, b, lane = self.problem, self.problem.b, self.problem.lane
        inner, channel = b.axis(lane), problem.channel
        if problem.spread:
            summed = b.axis(problem.spread[0])
            return self._staged(b, summed, inner, summed + 1)
        whole = problem.sizes[lane] % self.lanes == self.extents[lane] % self.lanes == 0
        is_panel = min(b.other_strides(inner), default=0) == self.extents[lane]
        if self._gives_vectors(b) and (problem.dot or (whole and (briefly or is_panel))):
            return Layout.in_place(b.view)
        if not problem.paneled:
            return self._staged(b, inner)
        if channel is not None and problem.roles[channel] == SUM and self.extents[channel] >= 8:
            return self._staged(b, b.axis(channel), inner, pitch=self.lanes)
        return self._staged(b, inner, pitch=self.lanes)

    def c(self) -> Layout:
        """Sums that are finished in registers are rounded from there."""
        problem, c = self.problem, self.problem.c
        finished = all(self.extents[i] == problem.sizes[i] for i in problem.having(SUM))
        rounded = finished and problem.epilogue == Epilogue() and c.view.dtype == "bfloat16"
        if (rounded or sums_in_place(c.view, problem.epilogue, self.dtype)) and c.dense_along(problem.inner_axis_of_c):
            return Layout.in_place(c.view)
        return self._staged(c, problem.inner_axis_of_c)
