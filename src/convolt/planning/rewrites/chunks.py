"""Where the workspace limit rules an algorithm out, it may still serve the problem a chunk at a time."""

import contextlib
import math
from collections.abc import Iterator

from ...problem import Conv, Gemm
from ..planner import WORTH_CUTTING, Algorithm, NoFit, Planner, Schedule
from .pieces import MOST_STEPS, Whole, count, fitted, halvings, sample


def propose(problem: Whole, planner: Planner) -> Iterator[Schedule]:
    """One sample of each size of chunk is planned, and then all the chunks of the size that promises most."""
    if planner.limit == 0 or getattr(problem, "padding_mode", "zeros") != "zeros":
        return
    planner, estimates, worthwhile = planner.without(CHUNKS.name, "many_phases"), {}, WORTH_CUTTING * planner.ceiling
    for shape in halvings(problem):
        number = count(problem, shape)
        if number > MOST_STEPS:
            break
        with contextlib.suppress(NoFit):
            trial = planner.best(sample(problem, shape))
            if number * len(trial.steps) <= MOST_STEPS:
                estimates[shape] = number * trial.cost
        if min(estimates.values(), default=math.inf) < min(estimates.get(shape, 0), worthwhile):
            break
    shapes = sorted(estimates, key=estimates.__getitem__)
    if shapes and count(problem, shapes[0]) > 1 and estimates[shapes[0]] < worthwhile:
        yield fitted(problem, planner, lambda part, room: room.best(part), shapes)


CHUNKS = Algorithm("chunks", (Conv, Gemm), propose, wraps=True, when="over_workspace", takes_expressions=True)
