"""The gradients of one backward call, one after another."""

from collections.abc import Iterator

from ...problem import Conv, Problem, Together
from ..planner import Algorithm, NoFit, Planner, Schedule, chain


def _variants(part: Problem, planner: Planner) -> list[Schedule]:
    """An algorithm that was asked for may serve only some of the passes."""
    try:
        return planner.variants(part)
    except NoFit:
        return planner.unforced.variants(part)


def propose(problem: Together, planner: Planner) -> Iterator[Schedule]:
    choices = [_variants(part, planner) for part in problem.parts]
    for i in range(max(map(len, choices))):
        parts = [variants[i % len(variants)] for variants in choices]
        passes = [schedule for schedule, part in zip(parts, problem.parts) if isinstance(part, Conv)]
        main = max(passes or parts, key=lambda schedule: (schedule.algorithm == planner.forced, schedule.cost))
        yield chain(*parts, main=main, why=f"{len(parts)} gradients, one after another")


IN_TURN = Algorithm("in_turn", Together, propose, wraps=True)
