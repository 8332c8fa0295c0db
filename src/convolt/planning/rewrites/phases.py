"""The data gradient, and so transposed convolution, as one dense convolution for each stride phase."""

import itertools
from collections.abc import Iterator

from ...problem import Conv, Gather, View
from ...problem.phases import Phase, phases
from ..planner import Algorithm, Planner, Schedule, chain


def as_forward(problem: Conv, picks: tuple[Phase, ...]) -> Conv:
    """One phase on each axis, as a forward pass over views."""

    def cut(view: View) -> View:
        for i, (phase, stride) in enumerate(zip(picks, problem.stride)):
            view = view.narrow(2 + i, phase.first, phase.positions, stride)
        return view

    w = problem.w.swap(1, 2)
    for i, phase in enumerate(picks):
        w = w.narrow(3 + i, phase.last_tap, phase.taps, -phase.tap_step)
    dilation, before = tuple(p.dilation for p in picks), tuple(p.before for p in picks)
    forward = Conv("forward", problem.y, w, cut(problem.x), dilation=dilation, before=before)
    return forward._replace(epilogue=problem.epilogue.map(cut), precision=problem.precision)


def propose(problem: Conv, planner: Planner) -> Iterator[Schedule]:
    if problem.role != "dgrad" or problem.padding_mode != "zeros":
        return
    parts = [as_forward(problem, picks) for picks in itertools.product(*map(phases, problem.axes))]
    planner = planner.without("relayout")  # a copy made once serves all the phases
    if len(parts) == 1 and parts[0].y.size == problem.x.size:
        for inner in planner.variants(parts[0]):
            yield chain(inner, main=inner, why="a forward pass with the filter flipped")
        return
    solved: list[Schedule] = []
    for part in parts:
        solved.append(planner.best(part))
        if min(schedule.cost for schedule in solved) * len(parts) > 2 * planner.ceiling:
            return
    if sum(part.y.size for part in parts) < problem.x.size:  # no tap reaches the other positions
        solved.insert(0, planner.unforced.best(Gather(None, problem.x, epilogue=problem.epilogue)))
    yield chain(*solved, main=solved[-1], why=f"one dense convolution for each of {len(parts)} stride phases")


PHASES = Algorithm("phases", Conv, propose, wraps=True)
