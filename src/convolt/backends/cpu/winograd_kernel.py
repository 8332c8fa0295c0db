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


class Transform(NamedTuple):
    """Between an operand's staged box and its points."""

    kernel: Int
    lane: Int  # the index that vectors run along
    loops: Any  # the operand's other indices, with their steps in the box and among the points
    steps: tuple[Int, Int, Int, Int]  # between points, and between a tile's elements along D, H and W

    def __call__(self, box: Box, staged: Int, points: Int) -> None:
        nest = Nest()
        for index, *steps in self.loops:
            nest.insert(box[index][1], *steps)
        for here, there in nest.offsets():
            self.kernel(staged + here, points + there, box[self.lane][1], *self.steps)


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
        table[rank] = BATCH, self.points, *(transform.steps[0] for transform in self.transforms)
        for number in numbers:
            result, shift, sums = self.work.start(box, number)
            slot, stale = Variable(b_points), (self.kept_panel_bytes == 0) | (held.value != result // self.row_boxes)
            for done in sums:
                self.a.fetch(box, a)
                self.transforms[0](box, a, a_points)
                for column in box.panels(FILTER, self.panel):
                    with when(stale):
                        self.b.fetch(box, b)
                        self.transforms[1](box, b, slot.value)
                    for i in loop(rank):
                        role, *steps = self.indices[i]
                        table[i] = role, box[i][1], *steps
                    self.multiply(a_points, slot.value, c_points + column * 4, table, rank + 1, done, scratch)
                    slot.value += self.kept_panel_bytes
            self.transforms[2](box, c, c_points)
            target = self.c.moved(shift)
            target.finish(box, target.origin(box, c))
            held.value = result // self.row_boxes
