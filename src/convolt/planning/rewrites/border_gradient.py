"""The data gradient under reflect, replicate and circular padding: what falls on the padding is folded back.

The zero-padded pass is right wherever nothing lands. Each slab where something does is computed again with its
strips of padding, in the accumulator's type, and the strips are added to it one at a time.
"""

import itertools
from collections.abc import Iterator

from ...problem import Axis, Conv, Epilogue, Gather, Index, View, accumulator, temporary
from ..planner import Planner, Schedule, chain
from .pieces import Box, cut, extents, fitted, halvings, layout, shell, within, writing
from .strips import Strip, strips


def _untouched(a: Axis) -> range:
    """The positions between those on which the strips land."""
    start, stop = 0, a.size
    for strip in strips(a):
        if (strip.positions.start < 0) != (a.mode == "circular"):
            start = strip.lands.stop
        else:
            stop = strip.lands.start
    return range(start, stop)


def _merged(ranges: list[range]) -> Iterator[tuple[int, range]]:
    """The ranges laid end to end, with neighbours joined: where each starts, and what it holds."""
    offset, run = 0, ranges[0]
    for following in ranges[1:]:
        if following.start == run.stop:
            run = range(run.start, following.stop)
        else:
            yield offset, run
            offset, run = offset + len(run), following
    yield offset, run


def _added(strip: Strip, values: View, axis: int, start: int, total: View, result: View) -> Gather:
    """result = total + the strip's `values` where they land. Along `axis`, the result begins at position `start`."""
    length, first = len(strip.positions), strip.first - start
    indices = [Index(tuple(int(i == j) for j in range(5 + (not strip.step)))) for i in range(5)]
    step = strip.step or length
    steps = [step * s for s in indices[axis].steps[:5]] + [1] * (not strip.step)
    indices[axis] = Index(tuple(steps), -first * step)
    return Gather(values, result, tuple(indices), () if strip.step else (length,), epilogue=Epilogue(residual=total))


def _slab(problem: Conv, box: Box, planner: Planner) -> list[Schedule]:
    landing = [[strip for strip in strips(a) if strip.lands.start in kept] for a, kept in zip(problem.axes, box[1:])]
    rows = [
        sorted([kept, *(strip.positions for strip in ends)], key=lambda r: r.start)
        for kept, ends in zip(box[1:], landing)
    ]
    dtype, order = accumulator(problem.dtype), layout(problem.x)
    padded = temporary("border", (*problem.x.shape[:2], *(sum(map(len, row)) for row in rows)), dtype, order)
    solved, zeros = [], problem._replace(padding_mode="zeros")
    for picks in itertools.product(*map(_merged, rows)):
        place = within(padded, [box[0], *(range(offset, offset + len(run)) for offset, run in picks)])
        part = cut(zeros, [box[0], *(run for _, run in picks)])
        solved.append(planner.beside(padded).best(writing(part, place, Epilogue())))

    last = max(i for i, ends in enumerate(landing) if ends)
    for i, (kept, ends, row) in enumerate(zip(box[1:], landing, rows)):
        offsets = dict(zip(row, itertools.accumulate(map(len, row), initial=0)))
        total = padded.narrow(2 + i, offsets[kept], len(kept))
        for strip in ends:
            final = i == last and strip is ends[-1]
            result = within(problem.x, box) if final else temporary("folded", total.shape, dtype, order)
            values = padded.narrow(2 + i, offsets[strip.positions], len(strip.positions))
            room = planner.unforced.beside(padded, total, result)
            solved.append(room.best(_added(strip, values, 2 + i, kept.start, total, result)))
            total = result
        padded = total
    return solved


def _in_slabs(problem: Conv, planner: Planner) -> Schedule:
    inner = [range(problem.batch), *(_untouched(a) for a in problem.axes)]
    solved = [planner.best(problem._replace(padding_mode="zeros"))] if all(inner) else []
    for box in shell(extents(problem), inner):
        solved += _slab(problem, box, planner.without("relayout"))
    return chain(*solved, main=solved[0], why=f"{problem.padding_mode} padding is folded back in slabs")


def data_gradient(problem: Conv, planner: Planner) -> Schedule:
    assert problem.epilogue == Epilogue(), "transposed convolution has no padding modes"
    whole_images = (shape for shape in halvings(problem) if shape[1:] == problem.x.shape[2:])
    return fitted(problem, planner, _in_slabs, whole_images)
