"""An iteration space of two factors seen as batched matrices, and the best way to fetch each factor's tiles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...problem.iteration_space import Access, IterationSpace

Loops = Sequence[int]


class Tile(NamedTuple):
    """A workgroup's part of the result, the terms summed in one step, and one thread's part."""

    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.thread_rows * self.thread_columns)

    @property
    def table(self) -> int:
        """The terms whose offsets are worked out at once."""
        return min(self.threads, 128)

    @property
    def shared_bytes(self) -> int:
        return 4 * self.depth * (self.rows + self.columns) + 64 * self.depth + 32 * self.table


class Fetch(NamedTuple):
    """A factor is fetched in quads: four elements along the sum if `deep`, else along the factor's own side.

    `kind` is "vector" for one load, "run" for four loads that share an offset and a range check, or "apart".
    Neighbouring threads fetch along the sum if `deep_lanes`. `lines` is the cache lines that 32 of them touch.
    """

    deep: bool
    kind: str
    deep_lanes: bool
    lines: float

    @property
    def instructions(self) -> float:
        """For one quad: its offsets, range checks and loads, counted roughly, and the cache's time for its lines."""
        if self.kind == "vector":
            return 12 + 2 * max(self.lines, 4)
        return (24 if self.kind == "run" else 44) + 8 * self.lines


class Matrices(NamedTuple):
    """The loops, outermost first, that make up each index of result[batch, row, column] = Σ a[row, k] b[k, column]."""

    space: IterationSpace
    batch: Loops
    rows: Loops
    columns: Loops
    depth: Loops

    @property
    def sides(self) -> tuple[Loops, Loops]:
        return self.rows, self.columns

    def fetch(self, factor: int) -> Fetch:
        space, access, own = self.space, self.space.factors[factor], self.sides[factor]
        lines = _lines(space, access, own, 32), _lines(space, access, self.depth, 16)
        deep_lanes = lines[1] < lines[0]
        for deep in deep_lanes, not deep_lanes:
            if vectorised(space, access, self.depth if deep else own, padded=not deep):
                return Fetch(deep, "vector", deep_lanes, lines[deep_lanes])
        across = own if deep_lanes else self.depth
        run = bool(across) and across[-1] in _runs(space, access, across)
        return Fetch(not deep_lanes, "run" if run else "apart", deep_lanes, lines[deep_lanes])


def _lines(space: IterationSpace, access: Access, loops: Loops, most: int) -> float:
    """The cache lines under 32 threads, `most` of which walk along these loops."""
    if not loops:
        return 33  # more than any real walk, so that threads never run along nothing
    stride, run = abs(access.stride(loops[-1])), 1
    for loop in loops[::-1]:
        if abs(access.stride(loop)) > 2 * stride * run or abs(access.stride(loop)) < stride * run:
            break
        run *= space.sizes[loop]
    return min(32, max(stride, 32 / min(run, most)))


def _runs(space: IterationSpace, access: Access, loops: Loops) -> list[int]:
    """The loops along which any four steps share one range check."""
    checked = access.checked(space.sizes)
    return [loop for loop in loops if space.sizes[loop] % 4 == 0 and loop not in checked]


def vectorised(space: IterationSpace, access: Access, loops: Loops, padded: bool = False) -> bool:
    """Whether four steps of these loops are one aligned vector. With `padded`, the last may pass the loops' end."""
    axis = access.vector_axis()
    if axis is None or not loops:
        return False
    steps, start, *_ = access.indices[axis]
    others = (step for loop, step in enumerate(steps) if loop != loops[-1] and space.sizes[loop] > 1)
    whole = space.sizes[loops[-1]] % 4 == 0 or (padded and len(loops) == 1)
    return whole and steps[loops[-1]] == 1 and math.gcd(start, 4, *others) == 4


def in_memory_order(access: Access, loops: Loops) -> list[int]:
    return sorted(loops, key=lambda loop: -abs(access.stride(loop)))


def _with_runs(space: IterationSpace, access: Access, loops: Loops) -> tuple[IterationSpace, Loops]:
    """Make a few channels the innermost loop and the rest the outermost, with the taps between.

    A quad then needs one range check, and the taps come back to the same memory while it is still in the cache.
    """
    runs = _runs(space, access, loops)
    if not runs or len(loops) == 1:
        return space, loops
    loop, others = runs[-1], [other for other in loops if other != runs[-1]]
    inner = math.gcd(space.sizes[loop], 32 if access.stride(loop) == 1 else 4)
    if inner == space.sizes[loop] or (loop == loops[-1] and not access.checked(space.sizes)):
        return space, [*others, loop]
    return space.split(loop, inner), [loop, *others, len(space.sizes)]


def as_matrices(space: IterationSpace) -> Matrices:
    """The longer side becomes the rows, and its factor decides the order of the sum."""
    a, b = space.factors
    in_a, in_b = ({i for i in space.free if f.stride(i)} | f.checked(space.sizes) for f in space.factors)
    batch = [loop for loop in space.free if loop in in_a & in_b]
    rows, columns = [i for i in space.free if i not in in_b], [i for i in space.free if i in in_b - in_a]
    if space.count(columns) > space.count(rows):
        a, b, rows, columns, space = b, a, columns, rows, space._replace(factors=(b, a))
    sides: list[Loops] = [in_memory_order(a, rows), in_memory_order(b, columns)]
    depth: Loops = in_memory_order(a, space.depth)
    first = Matrices(space, batch, sides[0], sides[1], depth).fetch(0)
    if first.deep:
        space, depth = _with_runs(space, space.factors[0], depth)
    for factor in 0, 1:
        fetch = Matrices(space, batch, sides[0], sides[1], depth).fetch(factor)
        if fetch.kind == "apart" and not fetch.deep:
            space, sides[factor] = _with_runs(space, space.factors[factor], sides[factor])
    return Matrices(space, batch, sides[0], sides[1], depth)
