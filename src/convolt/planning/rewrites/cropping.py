"""Negative padding: the same pass over the part of x that the windows reach."""

from collections.abc import Iterator

from ...problem import Conv, Gather
from ..planner import Algorithm, Planner, Schedule, chain
from .pieces import cut, extents, shell, within


def crops(problem: Conv) -> bool:
    """Every kernel copes with what a stride or `output_padding` leaves over at the end."""
    return any(a.before < 0 or -a.after >= max(a.stride, a.dilation) for a in problem.axes)


def propose(problem: Conv, planner: Planner) -> Iterator[Schedule]:
    axes = problem.axes
    if problem.padding_mode != "zeros" or not crops(problem):
        return
    kept, fills = [*map(range, extents(problem))], []
    if problem.role == "dgrad":
        kept[1:] = [range(max(-a.before, 0), a.size + min(a.after, 0)) for a in axes]
        for box in shell(extents(problem), kept):
            epilogue = problem.epilogue.map(lambda view: within(view, box))  # noqa: B023 (called at once)
            fills.append(planner.unforced.best(Gather(None, within(problem.x, box), epilogue=epilogue)))
    if not all(kept):
        yield chain(*fills, main=fills[0], why="no window meets the input")
        return
    for main in planner.variants(cut(problem, kept)):
        yield chain(*fills, main, main=main)


CROPPING = Algorithm(
    "cropping", Conv, propose, wraps=True, when="instead", takes_expressions=True, takes_channel_sums=True
)
