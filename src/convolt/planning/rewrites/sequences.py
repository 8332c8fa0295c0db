"""Problems that are several others, one after another."""

from collections.abc import Iterator

from ...problem import InOrder
from ...problem.passes import Gathers
from ..planner import Algorithm, Planner, Schedule, chain


def propose(problem: InOrder | Gathers, planner: Planner) -> Iterator[Schedule]:
    parts = [planner.best(part) for part in problem.parts]
    yield chain(*parts, main=max(parts, key=lambda part: part.cost, default=Schedule((), 0)))


IN_ORDER = Algorithm("in_order", (InOrder, Gathers), propose, wraps=True)
