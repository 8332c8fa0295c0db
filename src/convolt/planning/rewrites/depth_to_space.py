"""Depth to space: blocks of a filter's taps become channels of one dense convolution, and col2im puts them in place.

In a data gradient, tap a * block + b adds to x at stride * (o + a * step) + b * dilation - before. For each b, the sum
over a is therefore a stride-1 data gradient into columns[b]. A block of one stride holds the stride phases, however
many they are; a block of all the taps leaves a GEMM; and between the two, blocks give a long filter into few channels
the width that a tile needs. No product has a zero that the problem lacks.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

from ...problem import Axis, Conv, Epilogue, Gather, Index, View, accumulator, cdiv, temporary
from ...problem.phases import spacings
from ...problem.views import FLOAT8S, Shape
from ..planner import Algorithm, Planner, Schedule, chain
from .explicit import MANY_CHUNKS
from .phases import MOST_PHASES, phase_count
from .pieces import count, cut, fitted, halvings, layout, writing

WIDTHS = (32, 128)  # channels that blocks should make: a tile's width, or less where the columns would cost more
LONG = 256  # taps along w, from which writing and reading the columns can pay
WIDE = 256  # channels summed, from which a row of any length pays: each tap would read them all again
FEW, DEEP = 16, 8  # channels: fewer written leave most of a tile idle, and as many summed fill an MMA's depth


def _as_dgrad(problem: Conv) -> Conv:
    """A stride-1 forward pass is the data gradient of its flipped filter."""
    w = problem.w.swap(1, 2)
    for i, a in enumerate(problem.axes):
        w = w.narrow(3 + i, a.taps - 1, a.taps, -1)
    before = tuple(a.span - 1 - a.before for a in problem.axes)
    return problem._replace(role="dgrad", x=problem.y, w=w, y=problem.x, before=before)


def _blockings(problem: Conv) -> list[Shape]:
    """A block is a whole filter, or whole strides. Only along w may it leave taps over, and only of a long filter."""
    (*outer, last), (*steps, period) = problem.axes, (spacings(a)[0] for a in problem.axes)
    blocks = [a.taps if a.taps % step else step for a, step in zip(outer, steps)]
    if problem.c < FEW and last.taps < LONG and max(problem.stride) == 1:
        return [(1, 1, last.taps)]
    found = []
    for width in WIDTHS:
        block = period * max(width // (problem.c * math.prod(blocks) * period), 1)
        found.append((*blocks, last.taps if last.taps % block and last.taps < 4 * block else block))
    return list(dict.fromkeys(found))


def _runs(a: Axis) -> list[tuple[int, int, int]]:
    """The positions of x as whole strides, and those left over: the first of each, and its rows and columns."""
    rows, rest = divmod(a.size, a.stride)
    return [(0, rows, a.stride)] * (rows > 0) + [(rows * a.stride, 1, rest)] * (rest > 0)


def col2im(columns: View, image: View, axes: Sequence[Axis], epilogue: Epilogue) -> Iterator[Gather]:
    """Adds `columns` (batch, groups, c, taps..., outputs...) up. Each position visits only the taps of its own phase.

    The loop axes are (batch, groups, c), then a row and a column of each spatial axis, then the three that are summed.
    """

    def index(steps: dict[int, int], start: int = 0, divisor: int = 1) -> Index:
        return Index(tuple(steps.get(axis, 0) for axis in range(12)), start, divisor)

    def spread(view: View, runs: Sequence[tuple[int, int, int]]) -> View:
        view = view.split(1, *columns.shape[1:3])
        for i, (first, rows, width) in enumerate(runs):
            view = view.narrow(3 + 2 * i, first, rows * width).split(3 + 2 * i, rows, width)
        return view

    for runs in itertools.product(*map(_runs, axes)):
        taps, outs, over = [], [], []
        for i, (a, (first, _, width)) in enumerate(zip(axes, runs)):
            row, column, back = 3 + 2 * i, 4 + 2 * i, 9 + i
            if a.dilation > 1:  # a phase's taps do not follow from its number linearly, so all are tried
                taps.append(index({back: 1}))
                outs.append(index({row: a.stride, column: 1, back: -a.dilation}, first + a.before, a.stride))
                over.append(a.taps)
                continue
            latest = (first + a.before + width - 1) // a.stride  # the last window that begins in row 0
            start = first + a.before - latest * a.stride
            taps.append(index({column: 1, back: a.stride}, start))
            outs.append(index({row: 1, back: -1}, latest))
            over.append(max(cdiv(a.taps - start, a.stride), 1))
        indices = (*(index({axis: 1}) for axis in range(3)), *taps, *outs)
        each = epilogue.map(lambda view: spread(view, runs))  # noqa: B023
        yield Gather(columns, spread(image, runs), indices, tuple(over), epilogue=each)


def _filter(problem: Conv, blocks: Shape, order: Shape) -> tuple[View, list[Gather]]:
    """The filter with its channels and the taps within a block, in `order`, as one axis; and any copy that makes it."""
    w = problem.w
    for i in reversed(range(3)):
        w = w.split(3 + i, w.shape[3 + i] // blocks[i], blocks[i])
    w = w.permute(0, 1, *((2, 4, 6, 8)[axis] for axis in order), 3, 5, 7)
    if (merged := w.merge(2, 6)) and min(merged.strides) >= 0:
        return merged, []
    packed = temporary("blocked filter", w.shape, w.dtype, (0, 2, 3, 4, 5, 6, 7, 8, 1))
    return packed.merge(2, 6) or packed, [Gather.copy(w, packed)]


def _blocked(problem: Conv, blocks: Shape, planner: Planner) -> Schedule:
    """For blocks that divide the filter."""
    x, dilations, kept, axes = problem.x, [], [], []
    for a, block in zip(problem.axes, blocks):
        dilations.append(a.dilation * block // a.stride if block < a.taps else 1)
        reached = a.out + (a.taps // block - 1) * dilations[-1]
        first = max(cdiv(a.before - (block - 1) * a.dilation, a.stride), 0)
        outs = min((a.size - 1 + a.before) // a.stride + 1, reached) - first
        if outs < 1:
            return planner.unforced.best(Gather(None, x, epilogue=problem.epilogue))
        kept.append(first)
        axes.append(a._replace(out=outs, taps=block, before=a.before - first * a.stride))

    order = (1, 2, 3, 0) if layout(x)[-1] == 1 else (0, 1, 2, 3)  # of (c, taps...), so that col2im reads in runs
    w, packing = _filter(problem, blocks, order)
    only_moved = problem.epilogue == Epilogue() and all(
        block <= spacings(a)[0] for a, block in zip(problem.axes, blocks)
    )
    shape = (problem.batch, problem.groups * w.shape[2], *(a.out for a in axes))
    last = layout(x)[-1] == 1 or problem.stride[2] >= DEEP
    flat = temporary(
        "columns", shape, x.dtype if only_moved else accumulator(x.dtype), (0, 2, 3, 4, 1) if last else None
    )
    columns = flat.split(1, problem.groups, *((problem.c, *blocks)[axis] for axis in order))
    columns = columns.permute(0, 1, *(2 + order.index(axis) for axis in range(4)), 6, 7, 8)

    dense = Conv(
        "dgrad", flat, w, problem.y, dilation=tuple(dilations), before=tuple(kept), precision=problem.precision
    )
    dense = cut(dense, [range(problem.batch), *(range(a.out) for a in axes)])
    room = planner.beside(flat, *(copy.result for copy in packing))
    before, after = (
        [room.unforced.best(part) for part in parts] for parts in (packing, col2im(columns, x, axes, problem.epilogue))
    )
    why = f"blocks of {math.prod(blocks)} taps become channels, then col2im"
    main = room.without(DEPTH_TO_SPACE.name, "relayout").best(dense)
    return chain(*before, main, *after, main=main, why=why)


def _solve(blocks: Shape, problem: Conv, planner: Planner) -> Schedule:
    """Taps that fill no block go first, and their sums wait in the accumulator's type."""
    x, w, epilogue, a = problem.x, problem.w, problem.epilogue, problem.axes[2]
    if not (rest := a.taps % blocks[2]):
        return _blocked(problem, blocks, planner)
    sums = temporary("first taps", x.shape, accumulator(x.dtype), layout(x))
    room = planner.beside(sums)
    others = problem._replace(
        w=w.narrow(5, rest, a.taps - rest),
        before=(*problem.before[:2], a.before - rest * a.dilation),
        epilogue=epilogue._replace(bias=None, residual=sums, beta=1.0),
    )
    main = _blocked(others, blocks, room)
    first = writing(problem._replace(w=w.narrow(5, 0, rest)), sums, epilogue._replace(activation=None))
    return chain(_blocked(first, (*blocks[:2], rest), room), main, main=main)


def suits(problem: Conv) -> bool:
    """Whether a forward pass or a data gradient has a long or wide filter into few channels, or many stride phases.

    Float8 has no data gradient to be turned into.
    """
    dgrad = problem.role == "dgrad"
    written, summed = (problem.c, problem.k) if dgrad else (problem.k, problem.c)
    long, wide = problem.w.shape[5] >= LONG, not dgrad and summed >= WIDE and problem.w.shape[5] > 1
    thin = written < FEW and summed >= DEEP and (long or wide)
    return (thin and problem.dtype not in FLOAT8S) or (dgrad and phase_count(problem) > MOST_PHASES)


def propose(problem: Conv, planner: Planner) -> Iterator[Schedule]:
    """A data gradient with no stride comes here as the forward pass that `phases` makes of it."""
    strided = max(problem.stride) > 1
    if problem.padding_mode != "zeros" or problem.role != ("dgrad" if strided else "forward") or not suits(problem):
        return
    if not strided and any(max(a.before, a.after) >= a.span for a in problem.axes):  # a window of padding alone
        return
    yield from in_blocks(problem if strided else _as_dgrad(problem), planner)


def in_blocks(problem: Conv, planner: Planner) -> Iterator[Schedule]:
    """Of a data gradient with zero padding."""
    planner = planner.without("chunks")
    for blocks in filter(planner.allows, _blockings(problem)):
        shapes = itertools.takewhile(lambda shape: count(problem, shape) <= MANY_CHUNKS, halvings(problem))
        yield planner.marked(fitted(problem, planner, partial(_solve, blocks), shapes), blocks)


DEPTH_TO_SPACE = Algorithm("depth_to_space", Conv, propose, wraps=True)
