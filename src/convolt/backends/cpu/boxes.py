"""Every algorithm cuts its loop indices into boxes that fit in cache. This is how they are sized and numbered."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...problem import cdiv, round_up
from .jit.language import Int, Rows, Variable, loop, minimum
from .jit.records import Many
from .nests import DEEPEST


class Cut(NamedTuple):
    loop: Int  # which index
    size: Int
    extent: Int
    boxes: Int


class Box(Rows):
    """While tracing: `box[i]` is the first value of index i and how many follow from it."""

    def __init__(self) -> None:
        super().__init__(Rows.local(DEEPEST, 2).address, 2)

    def place(self, grid: Any, number: Int) -> None:
        """Move to that box of the grid. Other indices stay as they are."""
        left = Variable(number)
        for cut in grid:
            first = left.value % cut.boxes * cut.extent
            self[cut.loop] = first, minimum(cut.size - first, cut.extent)
            left.value //= cut.boxes

    def panels(self, index: Int, width: Int) -> Iterator[Int]:
        """Narrow the box to each `width` of an index in turn, yielding how far in that starts."""
        first, count = self[index]
        for done in loop(count, step=width):
            self[index] = first + done, minimum(count - done, width)
            yield done
        self[index] = first, count


class Blocking:
    """While planning: the extent of a box along each index. Lists of indices put the outermost first."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes, self.extents, self.grains = sizes, [1] * len(sizes), [1] * len(sizes)

    def volume(self, indices: Iterable[int]) -> int:
        return math.prod([self.extents[i] for i in indices])

    def boxes(self, indices: Iterable[int]) -> int:
        return math.prod([cdiv(self.sizes[i], self.extents[i]) for i in indices])

    def grid(self, indices: Sequence[int]) -> Many:
        cuts = [Cut(i, self.sizes[i], self.extents[i], self.boxes([i])) for i in reversed(indices)]
        return Many(cuts, like=Cut(0, 0, 0, 0))

    def limit(self, i: int, most: int) -> None:
        """Cut index i into even parts of at most `most`, or of one grain."""
        size, grain = self.sizes[i], self.grains[i]
        most = size if most >= size else max(most // grain, 1) * grain
        self.extents[i] = min(round_up(cdiv(size, cdiv(size, most)), grain), size)

    def grow(self, indices: Sequence[int], volume: int) -> None:
        """Widen these indices, from the innermost, until the box holds about `volume` of their points."""
        for i in reversed(indices):
            self.limit(i, max(self.extents[i], volume * self.extents[i] // self.volume(indices)))

    def halve(self, indices: Iterable[int]) -> bool:
        """Narrow the first of these indices that is wider than its grain, if any is."""
        i = next((i for i in indices if self.extents[i] > self.grains[i]), None)
        if i is not None:
            self.limit(i, min(round_up(cdiv(self.extents[i], 2), self.grains[i]), self.extents[i] - 1))
        return i is not None

    def share(self, indices: Sequence[int], threads: int) -> None:
        """Narrow these indices, in order, until the boxes keep that many threads evenly busy."""
        while True:
            whole = math.prod([self.sizes[i] / self.extents[i] for i in indices])
            if whole >= 0.93 * round_up(self.boxes(indices), threads) or threads == 1 or whole > 8 * threads:
                return
            if not self.halve(indices):
                return


class Tasks(NamedTuple):
    """A task is one box of the result, with one of `parts` shares of the boxes that it sums over."""

    results: Any
    sums: Any
    count: Int  # type: ignore[assignment]
    sum_boxes: Int
    parts: Int
    part_bytes: Int  # between the parts' copies of the result

    @classmethod
    def of(
        cls, box: Blocking, kept: Sequence[int], summed: Sequence[int], parts: int = 1, part_bytes: int = 0
    ) -> "Tasks":
        return cls(box.grid(kept), box.grid(summed), box.boxes(kept) * parts, box.boxes(summed), parts, part_bytes)

    def start(self, box: Box, number: Int) -> tuple[Int, Int, Iterator[Int]]:
        """Move `box` to a task. Returns the number of its box of the result, how far off its copy of the result is,
        and a loop that moves `box` through its sum, counting from zero."""
        result, part = number // self.parts, number % self.parts
        first, last = (p * self.sum_boxes // self.parts for p in (part, part + 1))
        box.place(self.results, result)

        def sums() -> Iterator[Int]:
            for done in loop(last - first):
                box.place(self.sums, first + done)
                yield done

        return result, part * self.part_bytes, sums()
