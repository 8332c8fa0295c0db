"""The data gradient, and so transposed convolution, as one dense convolution for each stride phase."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

from ...problem import Conv, Epilogue, Gather, View
from ...problem.phases import Phase, phases, phases_reached
from ..planner import Algorithm, Planner, Schedule, chain

MOST_PHASES = 16  # past these, `depth_to_space` takes all of them in one step


def phase_count(problem: Conv) -> int:
    """Of a data gradient: the most phases that its taps can reach."""
    return math.prod(map(phases_reached, problem.axes))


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


def propose(problem: Conv, planner: Planner, many: bool = False) -> Iterator[Schedule]:
    if problem.role != "dgrad" or problem.padding_mode != "zeros" or (phase_count(problem) > MOST_PHASES) != many:
        return
    each = [phases(axis) for axis in problem.axes]
    count, parts = math.prod(map(len, each)), (as_forward(problem, picks) for picks in itertools.product(*each))
    covered = math.prod(sum(phase.positions for phase in axis) for axis in each) == math.prod(problem.x.shape[2:])
    planner = planner.without("relayout")  # a copy made once serves all the phases
    if count == 1 and covered:
        for inner in planner.variants(next(parts)):
            yield chain(inner, main=inner, why="a forward pass with the filter flipped")
        return
    solved, cheapest = list[Schedule](), math.inf
    for part in parts:
        solved.append(planner.best(part))
        if (cheapest := min(cheapest, solved[-1].cost)) * count > 2 * planner.ceiling:
            return
    accumulates = solved and problem.epilogue == Epilogue(residual=problem.x)
    if not (covered or accumulates):  # no tap reaches the other positions
        solved.insert(0, planner.unforced.best(Gather(None, problem.x, epilogue=problem.epilogue)))
    yield chain(*solved, main=solved[-1], why=f"one dense convolution for each of {count} stride phases")


PHASES = Algorithm("phases", Conv, propose, wraps=True, takes_expressions=True)
# The last resort, where the workspace has no room for columns.
MANY_PHASES = Algorithm(
    "many_phases", Conv, partial(propose, many=True), wraps=True, when="over_workspace", takes_expressions=True
)
