"""Cuts one gather into the boxes that the `gathers` kernel moves, and writes down the walks over them."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from ....problem import Epilogue, Gather, cdiv
from ....problem.iteration_space import extremes
from ....problem.views import Shape, dense_strides
from ..common.integers import NARROW
from ..common.iteration_space import Bound, Operand, indexed
from .gathers_kernel import TILE, Pattern

DTYPES = ("float16", "bfloat16", "float32")
MOST_STEPS = 8  # a block waits for memory once in each; longer sums take more slices and smaller boxes
MOST_PARTS = 512  # of a sum, which leaves a box 36 results
MOST_TILES = 1 << 15  # up to which a walk's division is exact
SMALL = 1 << 18  # terms of a gather whose launch would cost more than any waste in its boxes
SECTOR = 32  # bytes


class Loop(NamedTuple):
    """An axis, and what a step along it adds to each offset."""

    size: int
    source: int
    guard: int
    result: int


class Boxes(NamedTuple):
    pattern: Pattern
    walks: tuple[int, ...]


def _guards(bounds: Iterable[Bound], sizes: Shape) -> tuple[int, list[int], int]:
    """The guard's first value, its step along each loop, and its mask. A field holds 2**bits + how far outside."""
    first, strides, mask = 0, [0] * len(sizes), 0
    for bound in bounds:
        for start, steps in ((bound.start - bound.size, bound.steps), (-1 - bound.start, [-s for s in bound.steps])):
            low, high = extremes(tuple(steps), sizes)
            if start + high >= 0:
                bits, shift = max(start + high, -1 - start - low).bit_length(), mask.bit_length()
                first += start + 2**bits << shift
                strides = [stride + (step << shift) for stride, step in zip(strides, steps)]
                mask |= 2**bits << shift
    return first, strides, mask


def _merged(loops: Iterable[Loop]) -> list[Loop]:
    """In the result's order, innermost first."""
    merged: list[Loop] = []
    for loop in sorted((loop for loop in loops if loop.size > 1), key=lambda loop: abs(loop.result)):
        if merged and loop[1:] == tuple(merged[-1].size * step for step in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * loop.size)
        else:
            merged.append(loop)
    return merged


def _run(loops: Sequence[Loop], box: Sequence[int], order: Iterable[int]) -> int:
    """The elements of the box that follow each other in this order of the axes."""
    run = 1
    for axis in order:
        run *= box[axis]
        if box[axis] < loops[axis].size:
            break
    return run


def _box(loops: Sequence[Loop], sides: Sequence[tuple[Sequence[int], int]], room: int) -> list[int]:
    """Extents that divide the axes. Of the `sides`, each an order and an item size, that with the shorter run grows."""
    box = [1] * len(loops)
    while True:
        most = room // math.prod(box)
        ranked = sorted(sides, key=lambda side: _run(loops, box, side[0]) * side[1])
        lefts = ((axis, loops[axis].size // box[axis]) for axis in ranked[0][0])
        growths = ((axis, n) for axis, left in lefts for n in range(2, min(left, most) + 1) if left % n == 0)
        axis, factor = next(growths, (0, 0))
        if not factor:
            return box
        box[axis] *= factor


def _walk(axes: Iterable[tuple[int, ...]]) -> list[int]:
    """Axes are a size and its steps, innermost first. An axis' term also takes back the run of the one before."""
    terms, divisor, run = [], 1, [0, 0, 0]
    for size, *steps in axes:
        if size > 1:
            if any(carries := [step - before for step, before in zip(steps, run)]):
                terms.append((cdiv(2**31, divisor), *carries))
            divisor, run = divisor * size, [size * step for step in steps]
    return [len(terms), *(word for term in terms for word in term)]


def _served(problem: Gather, source: Operand) -> bool:
    views = source.view, problem.result
    return (
        (problem.epilogue, problem.factor) == (Epilogue(), None)
        and all(view.dtype in DTYPES and view.size and max(map(abs, view.reach)) < NARROW for view in views)
        and all((bound.divisor, bound.mode) == (1, "zeros") for bound in source.bounds)
        and sum(n != 1 for n in problem.over) <= 1
        and 0 < math.prod(problem.over) <= MOST_PARTS
    )


@lru_cache(4096)
def boxes_of(problem: Gather) -> Boxes | None:
    """None for a gather that is better off with a launch of its own."""
    result, rank = problem.result, len(problem.result.shape)
    sizes = (*result.shape, *problem.over)
    nothing = Operand(result, (*result.strides, *problem.over), 0, (Bound((0,) * len(sizes), 0, 1, 0, 0, "zeros"),))
    source = indexed(problem.source, problem.indices, sizes) if problem.source else nothing
    if not _served(problem, source):
        return None
    parts, summed = max(zip(problem.over, range(rank, len(sizes))), default=(1, None))
    plain = map(Loop, result.shape, source.strides, _guards(source.bounds, sizes)[1], result.strides)
    loops = _merged(plain)
    written = range(len(loops))
    read = sorted(written, key=lambda axis: abs(loops[axis].source) or math.inf)
    sides = (read, source.view.itemsize), (written, result.itemsize)
    box = _box(loops, sides, TILE // cdiv(parts, MOST_STEPS))
    volume = math.prod(box)
    steps = cdiv(parts, TILE // volume)
    slices, tiles = cdiv(parts, steps), result.size // volume

    bounds = source.bounds
    if summed is not None:  # the last step may have fewer slices
        bounds += (Bound(tuple(int(axis == summed) for axis in range(len(sizes))), 0, 1, parts, 0, "zeros"),)
        if slices * steps > parts and any(bound.steps[summed] for bound in source.bounds):
            return None  # its overhang would widen those bounds' fields
        sizes = (*sizes[:summed], slices * steps, *sizes[summed + 1 :])
    guard_start, guards, guard_mask = _guards(bounds, sizes)
    part = (0, 0) if summed is None else (source.strides[summed], guards[summed])

    coalesced = all(_run(loops, box, order) * itemsize >= SECTOR for order, itemsize in sides)
    strided = bool(loops) and abs(loops[read[0]].source) != 1
    wasteful = not coalesced or strided or 3 * volume * slices < TILE
    if guard_mask >> 32 or tiles > MOST_TILES or (wasteful and result.size * parts > SMALL):
        return None

    places = dense_strides(box, read[::-1])
    column = next((place for place, extent in zip(places, box) if extent > 1), 1)
    skew = 31 if column % 2 else max((column & -column).bit_length() - 1, 5)
    loads = _walk([*((box[a], loops[a].source, loops[a].guard) for a in read), (slices, *part)])
    stores = _walk((box[a], loops[a].result, places[a]) for a in written)
    origins = _walk((loops[a].size // box[a], *(box[a] * step for step in loops[a][1:])) for a in read)
    source_step, guard_step = (slices * step for step in part)
    pattern = Pattern(
        tiles, 1, volume, slices, steps, source.shift, source_step, guard_start, guard_step, guard_mask, skew
    )
    return Boxes(pattern, (*loads, *stores, *origins))
