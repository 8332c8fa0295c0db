"""The loops of a Winograd pass: two operands go into points, each point is one matrix product, and the result comes
back. The image is always a; b is the filter and c the outputs, or, for a weight gradient, the other way round."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .boxes import Box, Tasks
from .indices import FILTER
from .jit.language import Int, Rows, Variable, loop, when
from .nests import DEEPEST, Nest
from .product import BATCH, Multiplier
from .staging import Source, Target
from .transforms import Edge


class Transform(NamedTuple):
    """Between an operand, staged or where it lies, and its points."""

    kernel: Int
    lane: Int  # the index that vectors run along
    loops: Any  # its indices, with their steps among the points, in the operand, and along its D, H and W
    point_step: Int
    start: Int  # of the first tile, from the operand's origin
    edges: tuple[Edge, Edge, Edge]  # of that tile
    ahead: Int  # from a tile to the next

    def __call__(self, box: Box, origin: Int, points: Int) -> None:
        nest, where = Nest(5), Rows.local(3, len(Edge._fields))
        corner = [Variable(at) for at in (origin + self.start, *(edge.first for edge in self.edges))]
        for index, among_points, *steps in self.loops:
            first, count = box[index]
            with when((count > 1) & (index != self.lane)):
                nest.append(count, among_points, *steps)
            for at, step in zip(corner, steps):
                at.value += first * step
        for i, edge in enumerate(self.edges):
            where[i] = edge
        for there, *offsets in nest.offsets():
            here, *firsts = (at.value + offset for at, offset in zip(corner, offsets))
            for i, first in enumerate(firsts):
                where[i] = [first]
            self.kernel(here, points + there, box[self.lane][1], self.point_step, where.address, self.ahead)


class Job(NamedTuple):
    a: Source
    b: Source
    c: Target
    transforms: tuple[Transform, Transform, Transform]
    multiply: Multiplier
    indices: Any  # each one's role, and its steps among the points of a, b and c
    points: Int
    work: Tasks
    panel: Int
    stages: tuple[Int, ...]  # in scratch: the boxes of a, b and c, and their points
    kept_panel_bytes: Int  # if not zero, b's points stay for the tasks that differ only in their rows
    row_boxes: Int

    def tasks(self, numbers: Iterator[Int], scratch: Int) -> None:
        box, held, table = Box(), Variable(-1), Rows.local(DEEPEST, 5)
        a, b, c, a_points, b_points, c_points = (scratch + offset for offset in self.stages)
        rank = self.indices.count
        table[rank] = BATCH, self.points, *(transform.point_step for transform in self.transforms)
        for number in numbers:
            result, shift, sums = self.work.start(box, number)
            slot, stale = Variable(b_points), (self.kept_panel_bytes == 0) | (held.value != result // self.row_boxes)
            for done in sums:
                self.transforms[0](box, self.a.fetch(box, a), a_points)
                for column in box.panels(FILTER, self.panel):
                    with when(stale):
                        self.transforms[1](box, self.b.fetch(box, b), slot.value)
                    for i in loop(rank):
                        role, *steps = self.indices[i]
                        table[i] = role, box[i][1], *steps
                    self.multiply(a_points, slot.value, c_points + column * 4, table, rank + 1, done, scratch)
                    slot.value += self.kept_panel_bytes
            target = self.c.moved(shift)
            origin = target.origin(box, c)
            self.transforms[2](box, origin, c_points)
            target.finish(box, origin)
            held.value = result // self.row_boxes
