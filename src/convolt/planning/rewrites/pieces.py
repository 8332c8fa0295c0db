"""Cuts a convolution or a GEMM into smaller ones over views, and joins their schedules."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ...problem import Conv, Epilogue, Gather, Gemm, View, accumulator, cdiv, round_up, temporary
from ...problem.views import Shape
from ..planner import NoFit, Planner, Route, Schedule, chain

MOST_STEPS = 4096  # of a problem solved in pieces; this bounds the time to plan it too
FEW = 4  # pieces, each of which is worth a search of its own
HALO_SHARE = 4  # an axis is cut while its pieces stay this many times longer than what they share
Box = Sequence[range]
Whole = TypeVar("Whole", Conv, Gemm)
Solver = Callable[[Any, Planner], Schedule]


def extents(problem: Conv | Gemm) -> Shape:
    """What a `Box` indexes: a GEMM's (*batch, m, n, k), or the batch and positions of y (for data, of x)."""
    if isinstance(problem, Gemm):
        return (*problem.result.shape, problem.k)
    return (problem.batch, *(problem.x if problem.role == "dgrad" else problem.y).shape[2:])


def _narrowed(view: View, axes: Iterable[int], box: Box) -> View:
    for axis, kept in zip(axes, box):
        view = view.narrow(axis, kept.start, len(kept))
    return view


def within(view: View, box: Box) -> View:
    """These items and positions of an x or a y."""
    return _narrowed(view, (0, 2, 3, 4), box)


def layout(view: View) -> Shape:
    """The axes from outermost to innermost, for a temporary laid out alike."""
    return tuple(sorted(range(len(view.shape)), key=lambda i: (view.shape[i] > 1, -abs(view.strides[i]))))


def _outputs(problem: Conv, box: Box) -> Conv:
    """With zero padding, x shrinks to what the windows meet. Other modes fold at its ends, so it stays whole."""
    reads, before = [box[0]], []
    for a, outs in zip(problem.axes, box[1:]):
        first, last = (o * a.stride - a.before for o in (outs[0], outs[-1]))
        zeros = a.mode == "zeros"
        reads.append(range(max(first, 0), min(last + a.span, a.size)) if zeros else range(a.size))
        before.append(reads[-1].start - first)
    return problem._replace(x=within(problem.x, reads), y=within(problem.y, box), before=tuple(before))


def _inputs(problem: Conv, box: Box) -> Conv:
    """The box may reach into zero padding, for a caller that replaces x. With other modes it holds whole images."""
    if problem.padding_mode != "zeros":
        return problem._replace(x=within(problem.x, box[:1]), y=within(problem.y, box[:1]))
    reads, before = [box[0]], []
    for a, positions in zip(problem.axes, box[1:]):
        first, last = positions[0] + a.before, positions[-1] + a.before
        start = max(min(cdiv(first - a.span + 1, a.stride), first // a.stride, a.out - 1), 0)
        reads.append(range(start, min(last // a.stride + 1, a.out)))
        before.append(first - start * a.stride)
    return problem._replace(x=within(problem.x, box), y=within(problem.y, reads), before=tuple(before))


def cut(problem: Whole, box: Box) -> Whole:
    """The part of the problem inside `box`. Parts that differ only along summed axes share their result."""
    if isinstance(problem, Gemm):
        *batch, m, n, k = box
        axes = range(len(box) - 1)
        a, b = _narrowed(problem.a, axes, (*batch, m, k)), _narrowed(problem.b, axes, (*batch, k, n))
        result = _narrowed(problem.result, axes, box)
        return Gemm(a, b, result, problem.epilogue.map(lambda view: _narrowed(view, axes, box)), problem.precision)
    part = (_inputs if problem.role == "dgrad" else _outputs)(problem, box)
    if problem.role == "wgrad":
        return part
    if problem.prologue:
        part = part._replace(prologue=problem.prologue.of_samples(box[0].start, len(box[0])))
    return part._replace(epilogue=problem.epilogue.map(lambda view: within(view, box)))


def halvings(problem: Conv | Gemm) -> Iterator[Shape]:
    """Ever smaller shapes for a piece: the batch goes first, then the outermost spatial axis, or a GEMM's longest."""
    shape = list(extents(problem))
    if isinstance(problem, Gemm):
        halos = [0.0] * (len(shape) - 3) + [math.inf] * 3
    else:
        halos = [0, *((a.span - 1) / (1 if problem.role == "dgrad" else a.stride) for a in problem.axes)]
    while True:
        yield tuple(shape)
        longer = [i for i, n in enumerate(shape) if n > 1]
        if not longer:
            return
        axis = next((i for i in longer if shape[i] >= 2 * HALO_SHARE * halos[i]), max(longer, key=shape.__getitem__))
        half = cdiv(shape[axis], 2)
        shape[axis] = round_up(half, 16) if half > 64 else half  # pieces keep the alignment of the whole


def count(problem: Conv | Gemm, shape: Shape) -> int:
    return math.prod(map(cdiv, extents(problem), shape))


def sample(problem: Whole, shape: Shape) -> Whole:
    """A piece of full size from the middle, where it has all its neighbours."""
    starts = [total // n // 2 * n for total, n in zip(extents(problem), shape)]
    return cut(problem, [range(start, start + n) for start, n in zip(starts, shape)])


def pieces(problem: Whole, shape: Shape) -> list[Whole]:
    ranges = [[range(i, min(i + n, total)) for i in range(0, total, n)] for total, n in zip(extents(problem), shape)]
    return [cut(problem, box) for box in itertools.product(*ranges)]


def writing(problem: Whole, result: View, epilogue: Epilogue) -> Whole:
    changes: dict[str, Any] = {"result" if isinstance(problem, Gemm) else problem.written: result}
    return problem._replace(epilogue=epilogue, **changes)


def joined(parts: Sequence[Whole], planner: Planner, solve: Solver, why: str = "") -> Schedule:
    """Neighbours that share a result add to a running total in the accumulator's type, which is rounded once."""
    solved: list[Schedule] = []
    sums: list[Schedule] = []
    for result, group in itertools.groupby(parts, lambda part: part.result):
        first, *others = group
        if not others:
            sums.append(solve(first, planner))
            solved.append(sums[-1])
            continue
        totals: list[View] = []
        for part in first, *others:
            total = temporary("total", result.shape, accumulator(part.dtype), layout(result))
            adding = writing(part, total, Epilogue(residual=totals[-1] if totals else None))
            sums.append(solve(adding, planner.beside(total, *totals[-1:])))
            solved.append(sums[-1])
            totals.append(total)
        solved.append(planner.unforced.beside(total).best(Gather.copy(total, result, first.epilogue)))
    return chain(*solved, main=max(sums, key=lambda schedule: schedule.cost), why=why)


def _alike(solve: Solver) -> Solver:
    """`solve`, which repeats for each piece what it chose for those before, where that applies."""
    route: Route = frozenset()

    def guided(part: Any, planner: Planner) -> Schedule:
        nonlocal route
        schedule = solve(part, replace(planner, guide=route) if route and not planner.guide else planner)
        route |= schedule.route
        return schedule

    return guided


def fitted(problem: Whole, planner: Planner, solve: Solver, shapes: Iterable[Shape]) -> Schedule:
    """`solve` on pieces of the first of these shapes that fits the workspace."""
    for shape in shapes:
        number = count(problem, shape)
        if number > MOST_STEPS:
            break
        try:
            trial = solve(sample(problem, shape), planner)
            if number == 1:
                return trial
            if number * len(trial.steps) > MOST_STEPS:
                break
            return joined(
                pieces(problem, shape), planner, _alike(solve) if number > FEW else solve, f"in {number} chunks"
            )
        except NoFit as failure:
            if not failure.over_workspace:
                raise
    raise NoFit(over_workspace=True)


def shell(sizes: Shape, inner: Box) -> list[Box]:
    """Disjoint slabs that cover all but `inner`: two for each axis, and inside `inner` along the axes before it."""
    slabs: list[Box] = []
    for i, (size, kept) in enumerate(zip(sizes, inner)):
        ends = (range(kept.start), range(kept.stop, size)) if kept else (range(size),)
        slabs += [(*inner[:i], end, *map(range, sizes[i + 1 :])) for end in ends if end]
        if not kept:
            break
    return slabs
