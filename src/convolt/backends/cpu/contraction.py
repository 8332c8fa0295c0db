"""One kernel for GEMM and for every dense pass of convolution: c = the sum over some indices of a * b.

A task is a box of c. For each box of the summed indices, a's window is staged once and b's one panel at a time; a panel
stays in L2 while all the rows pass it. Padding and stride phases are zones of the box, each a dense product.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...problem import Epilogue
from .boxes import Box, Tasks
from .exponents import SAFE, least_exponent
from .jit.language import Int, Rows, Variable, either, load, loop, maximum, minimum, store, when
from .moves import Mover
from .nests import DEEPEST
from .product import ROW, RUN, SUM, Multiplier
from .staging import Operand, Source, Target


class Zone(NamedTuple):
    """Along one spatial axis: these values of an index of c sum over those of a summed index, and no others do.

    Within the zone, the coordinates of a, b and c are moved by `shifts`.
    """

    kept: tuple[Int, Int]
    summed: tuple[Int, Int]
    shifts: tuple[Int, Int, Int]


class Zoning(NamedTuple):
    """The two indices of one spatial axis, and zones that hold each position of c once."""

    kept: Int
    summed: Int
    zones: Any


class Contraction(NamedTuple):
    """A problem for the kernel. Indices come outermost first, and each has one of the product's roles.

    Vectors run along index `lane`: a column, or for dot products a summed index. The zonings are of the last three
    axes of each operand. `channel`, if any, is an index to take a cache line of before widening those inside it.
    """

    sizes: Sequence[int]
    roles: Sequence[int]
    lane: int
    a: Operand
    b: Operand
    c: Operand
    epilogue: Epilogue
    zonings: Sequence[Zoning] = ()
    channel: int | None = None
    across_pixels: bool = False  # b is the image and a the filter, so b is staged whole and not in panels
    paired: tuple[int, int] | None = None  # a summed index that counts pairs of terms, and how many terms there are
    spread: tuple[int, int] | None = None  # a summed index that counts runs of terms in a vector, and their length

    @property
    def operands(self) -> tuple[Operand, Operand, Operand]:
        return self.a, self.b, self.c

    @property
    def dot(self) -> bool:
        return self.roles[self.lane] == SUM

    @property
    def paneled(self) -> bool:
        return not (self.dot or self.across_pixels)

    @property
    def rows_are_taps(self) -> bool:
        """Whether this is the gradient of a filter of several taps, whose rows go over all of a's pixels in turn."""
        return self.channel in self.having(ROW) and any(self.sizes[zoning.kept] > 1 for zoning in self.zonings)

    @property
    def rows_are_one_tap(self) -> bool:
        """Whether this is the gradient of a filter of one tap, so that no other rows use a's lines again."""
        return self.channel in self.having(ROW) and not self.rows_are_taps

    @property
    def inner_axis_of_c(self) -> int:
        """The axis along which the kernel needs the sums to be contiguous."""
        return self.c.order()[-1] if self.dot else self.c.axis(self.lane)

    def having(self, *roles: int) -> list[int]:
        return [i for role in roles for i, own in enumerate(self.roles) if own == role]


class Index(NamedTuple):
    role: Int
    steps: tuple[Int, Int, Int]  # in a, b and c


class Pairs(NamedTuple):
    """What a product of bfloat16 pairs needs for the boxes on which the processor's instruction is not exact."""

    index: Int  # type: ignore[assignment]
    terms: Int  # in each lane
    scan: Mover
    by_halves: Multiplier
    exponent_at: Int  # where a staged panel of b keeps its least exponent


class Job(NamedTuple):
    a: Source
    b: Source
    c: Target
    multiply: Multiplier
    indices: Any
    zonings: tuple[Zoning, Zoning, Zoning]
    work: Tasks  # the rows vary fastest
    lane: Int
    panel: Int
    stages: tuple[Int, Int, Int]  # where in scratch
    kept_panel_bytes: Int  # if not zero, b's panels stay staged for the tasks that differ only in their rows
    row_boxes: Int
    pairs: Any  # `Pairs`, or nothing

    def tasks(self, numbers: Iterator[Int], scratch: Int) -> None:
        box, held = Box(), Variable(-1)
        stage_a, stage_b, stage_c = (scratch + offset for offset in self.stages)
        for number in numbers:
            result, shift, sums = self.work.start(box, number)
            target = self.c.moved(shift)
            c, slot = target.origin(box, stage_c), Variable(stage_b)
            stale = (self.kept_panel_bytes == 0) | (held.value != result // self.row_boxes)
            for done in sums:
                a = self.a.fetch(box, stage_a)
                in_a = self.pairs and least_exponent(self.pairs.scan, *self.a.window(box, a))
                for _ in box.panels(self.lane, self.panel):
                    b = self.b.fetch(box, slot.value, stale)
                    exact = self.pairs and in_a + self._exponent_of_b(box, b, slot.value, stale) >= SAFE
                    self._multiply(box, [a, b, c], done, scratch, exact)
                    slot.value += self.kept_panel_bytes
            target.finish(box, c)
            held.value = result // self.row_boxes

    def _exponent_of_b(self, box: Box, origin: Int, slot: Int, stale: Int) -> Int:
        with when(stale):
            store(slot + self.pairs.exponent_at, least_exponent(self.pairs.scan, *self.b.window(box, origin)))
        return load(slot + self.pairs.exponent_at)

    def _multiply(self, box: Box, origins: list[Int], accumulate: Int, scratch: Int, exact: Int) -> None:
        table, corner = Rows.local(DEEPEST, 5), [Variable(origin) for origin in origins]
        for i in loop(self.indices.count):
            (first, count), index = box[i], self.indices[i]
            table[i] = index.role, count, *index.steps
            for at, step in zip(corner, index.steps):
                at.value += first * step
        for a, b, c in self._zones(self.zonings, box, table, [at.value for at in corner]):
            for quick in either(exact) if self.pairs else [True]:
                if not quick:
                    first, count = box[self.pairs.index]
                    table[self.pairs.index] = RUN, minimum(2 * count, self.pairs.terms - 2 * first)
                multiply = self.multiply if quick else self.pairs.by_halves
                multiply(a, b, c, table, self.indices.count, accumulate, scratch)

    def _zones(self, zonings: Sequence[Zoning], box: Box, table: Rows, corner: list[Int]) -> Iterator[list[Int]]:
        """For each zone that meets the box: narrow the table's counts to both, and yield where that starts."""
        if not zonings:
            yield corner
            return
        zoning = zonings[0]
        for zone in zoning.zones:
            moved = [at + shift for at, shift in zip(corner, zone.shifts)]
            for i, (low, high) in (zoning.summed, zone.summed), (zoning.kept, zone.kept):
                first, count = box[i]
                skipped = maximum(low - first, 0)
                count = minimum(high - first, count) - skipped
                store(table.at(i, 1), count)
                moved = [at + skipped * step for at, step in zip(moved, self.indices[i].steps)]
            with when(count > 0):
                yield from self._zones(zonings[1:], box, table, moved)
