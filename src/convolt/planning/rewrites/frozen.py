"""For weights that never change: a filter's transform runs once, and so does not count against its algorithm."""

from collections.abc import Iterator
from dataclasses import replace

from ...problem.winograd import FilterTransform
from ..planner import Algorithm, Planner, Schedule


def propose(problem: FilterTransform, planner: Planner) -> Iterator[Schedule]:
    yield replace(planner.without(FROZEN.name).best(problem), cost=0)


FROZEN = Algorithm("frozen", FilterTransform, propose, wraps=True, when="instead")
