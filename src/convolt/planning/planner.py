"""What an algorithm provides, and the search for the cheapest schedule."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from ..problem import Buffer, Epilogue, Problem, View, round_up, total
from ..problem.symbols import apply
from .memory import GRAIN, Layout, Step, lay_out

Tile = TypeVar("Tile")
Route = frozenset[tuple[str, Hashable]]
"""The choices that led to a schedule, none of which names a size, each with the subject that it was made for."""

WORTH_CUTTING = 0.85  # of the time of what does fit
_TURNS = {"instead": 0, "always": 1, "asked": 1, "over_workspace": 2}


class Device(Protocol):
    @property
    def target(self) -> str:
        """ "sm_90", "cpu" or "webgpu"."""


D = TypeVar("D", bound=Device)


@dataclass(frozen=True)
class Schedule:
    """Steps that solve a problem, their estimated time in microseconds, and what to tell the user about them."""

    steps: tuple[Step, ...]
    cost: float
    why: str = ""
    tiles: Mapping[str, object] = field(default_factory=dict)
    category: str = "standard"
    algorithm: str = ""
    route: Route = frozenset()

    @cached_property
    def layout(self) -> Layout:
        return lay_out(self.steps)

    @property
    def workspace(self) -> int:
        return self.layout.nbytes


def chain(*parts: Schedule, main: Schedule, why: str = "") -> Schedule:
    """Run `parts` in order; `main` is the one that gives the whole its name and tiles."""
    steps = tuple(step for part in parts for step in part.steps)
    cost, route = total(part.cost for part in parts), main.route.union(*(part.route for part in parts))
    return replace(main, steps=steps, cost=cost, why="; ".join(filter(None, (why, main.why))), route=route)


def _subject(problem: Any) -> str:
    """What tells the parts of one plan apart, whatever their sizes."""
    names = [view.buffer.name for view in problem if type(view) is View]
    return " ".join([type(problem).__name__, *names, *map(_subject, getattr(problem, "parts", ()))])


def _place_of_least(*costs: float) -> int:
    return costs.index(min(costs))


class Algorithm(NamedTuple):
    """`propose(problem, planner)` yields a schedule for each way in which it can solve a problem of type `serves`.

    A rewrite (`wraps`) turns the problem into others for the planner, and bears the name of what solves those.
    `when` is "always"; "asked", by name only; "over_workspace", only if the workspace limit ruled something out; or
    "instead", for a rewrite that leaves no choice: where it proposes anything, nothing else is considered.
    Only one that `takes_expressions` is offered a problem whose epilogue has one, and only one that
    `takes_channel_sums` an expression with those.
    """

    name: str
    serves: type | tuple[type, ...]
    propose: Callable[[Any, Any], Iterable[Schedule]]
    wraps: bool = False
    when: Literal["always", "asked", "over_workspace", "instead"] = "always"
    takes_expressions: bool = False
    takes_channel_sums: bool = False


def names_of(algorithms: Iterable[Algorithm]) -> list[str]:
    """Those that a user may ask for: a rewrite bears the name of what it leads to."""
    return sorted({algorithm.name for algorithm in algorithms if not algorithm.wraps})


def taking_expressions(*algorithms: Algorithm) -> list[Algorithm]:
    return [algorithm._replace(takes_expressions=True) for algorithm in algorithms]


class NoFit(Exception):
    """Nothing solves the problem. This ends the proposal in which it is raised."""

    def __init__(self, over_workspace: bool) -> None:
        self.over_workspace = over_workspace


@dataclass(frozen=True)
class Planner(Generic[D]):
    """`limit` is the workspace still free. `forced` is the algorithm asked for. `exhaustive` lists every tile.

    An algorithm is told the `ceiling`, the cost of the best schedule so far, so that it can give up early.
    Given a `guide`, the route of a similar problem, only its choices are tried, unless they lead nowhere.
    """

    device: D
    algorithms: Sequence[Algorithm]
    limit: int
    forced: str | None = None
    exhaustive: bool = False
    ceiling: float = math.inf
    held: frozenset[Buffer] = frozenset()  # temporaries that the limit has been reduced by already
    guide: Route | None = None
    subject: str = ""  # of the problem that is being solved

    def candidates(self, problem: Problem) -> list[Schedule]:
        """Every schedule within the limit, cheapest first; raises `NoFit` if there is none."""
        planner = replace(self, subject=_subject(problem))
        if self.guide is not None:
            with contextlib.suppress(NoFit):
                return planner._search(problem)
            planner = replace(planner, guide=None)
        return planner._search(problem)

    def _search(self, problem: Problem) -> list[Schedule]:
        serving = [a for a in self.algorithms if isinstance(problem, a.serves) and self.allows(a.name)]
        if expression := getattr(problem, "epilogue", Epilogue()).expression:
            serving = [
                a for a in serving if (a.takes_channel_sums if expression.sums_channels else a.takes_expressions)
            ]
        if any(a.name == self.forced for a in serving):
            serving = [a for a in serving if a.wraps or a.name == self.forced]
        found: list[Schedule] = []
        over_workspace, missed = False, math.inf  # the cost of the cheapest schedule that is over the limit
        for algorithm in sorted(serving, key=lambda a: (_TURNS[a.when], a.wraps)):
            ceiling = min((schedule.cost for schedule in found), default=math.inf)
            if algorithm.when == "asked" and algorithm.name != self.forced:
                continue
            worth_cutting = over_workspace and (not found or missed < WORTH_CUTTING * ceiling)
            if algorithm.when == "over_workspace" and not worth_cutting:
                continue
            forced = self.forced if algorithm.wraps else None
            helper = replace(self, forced=forced, ceiling=math.inf if self.exhaustive else ceiling)
            try:
                for schedule in algorithm.propose(problem, helper):
                    if schedule.workspace > self.limit and lay_out(schedule.steps, self.held).nbytes > self.limit:
                        over_workspace, missed = True, min(missed, schedule.cost)
                    else:
                        name = (algorithm.wraps and schedule.algorithm) or algorithm.name
                        route = schedule.route | self.chose(algorithm.name)
                        found.append(replace(schedule, algorithm=name, route=route))
            except NoFit as failure:
                if algorithm.when == "instead":
                    raise
                if failure.over_workspace:  # it gave up before it knew its cost
                    over_workspace, missed = True, 0
            if found and algorithm.when == "instead":
                break
        if not found:
            raise NoFit(over_workspace)
        return sorted(found, key=self._rank) if len(found) > 1 else found

    def _rank(self, schedule: Schedule) -> float:
        """On a device that works beside its host, the host's time to launch counts too."""
        overall = getattr(self.device, "with_launch_overhead", None)
        return overall(schedule.cost, len(schedule.steps), schedule.workspace > 0) if overall else schedule.cost

    def best(self, problem: Problem) -> Schedule:
        return (replace(self, exhaustive=False) if self.exhaustive else self).candidates(problem)[0]

    def variants(self, problem: Problem) -> list[Schedule]:
        """For a rewrite's main part: the best schedule, or all of them when every tile is wanted."""
        found = self.candidates(problem)
        return found if self.exhaustive else found[:1]

    def shortlist(self, tiles: Iterable[Tile], cost: Callable[[Tile], float]) -> list[Tile]:
        """The cheapest tile, or all of them, cheapest first, when every tile is wanted."""
        found = list(tiles)
        if self.exhaustive:
            return sorted(found, key=cost)
        if len(found) < 2:
            return found
        return [found[apply(_place_of_least, *map(cost, found))]]  # a recording then rests on the winner alone

    def allows(self, choice: Hashable) -> bool:
        """Whether a choice is worth trying. An algorithm that asks must put what it `chose` in its schedule."""
        return self.guide is None or (self.subject, choice) in self.guide

    def chose(self, *choices: Hashable) -> Route:
        return frozenset((self.subject, choice) for choice in choices)

    def marked(self, schedule: Schedule, *choices: Hashable) -> Schedule:
        return replace(schedule, route=schedule.route | self.chose(*choices))

    def beside(self, *temporaries: View) -> "Planner[D]":
        """A planner for the room that these leave; raises `NoFit` if they do not fit themselves."""
        new = {view.buffer for view in temporaries} - self.held
        left = self.limit - sum(round_up(buffer.nbytes or 0, GRAIN) for buffer in new)
        if left < 0:
            raise NoFit(over_workspace=True)
        return replace(self, limit=left, held=self.held | new)

    def without(self, *names: str) -> "Planner[D]":
        return replace(self, algorithms=[a for a in self.algorithms if a.name not in names])

    @cached_property
    def unforced(self) -> "Planner[D]":
        return replace(self, forced=None) if self.forced else self
