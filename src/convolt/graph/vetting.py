"""Which schedule each of a graph's problems gets on a device whose kernels must pass a check first."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from ..planning import NoFit, Planner, Schedule
from ..problem import Problem
from .values import Unsupported

MOST_ALGORITHMS = 4  # that are tried for one problem


class Unchecked(Unsupported):
    """Some of a graph's kernels have not passed, and nothing can take their place."""


def _alternatives(problem: Problem, planner: Planner) -> Iterator[Schedule]:
    """Each algorithm's two best schedules, such as with a pass in its epilogue and without."""
    with contextlib.suppress(NoFit):
        for _ in range(MOST_ALGORITHMS):
            found = planner.candidates(problem)
            yield from [schedule for schedule in found if schedule.algorithm == found[0].algorithm][:2]
            planner = planner.without(found[0].algorithm).unforced


class Vetting:
    """Notes the schedules that are in use, and replaces those that fail."""

    def __init__(self) -> None:
        self._in_use: dict[Problem, tuple[Schedule, Planner]] = {}
        self._replacements: dict[Problem, Schedule] = {}
        self._others: dict[Problem, Iterator[Schedule]] = {}

    def schedule(self, problem: Problem, best: Schedule, planner: Planner) -> Schedule:
        self._in_use[problem] = self._replacements.get(problem, best), planner
        return self._in_use[problem][0]

    def passed(self, target: Any) -> bool:
        """Whether all schedules given out since the last call have. If not, the graph must be planned again."""
        in_use, self._in_use = self._in_use, {}
        if not (target.backend and target.backend.unverified(target.device)):
            return True
        from ..verification import graphs  # which needs Triton

        cases = [graphs.Case(problem, *planned) for problem, planned in in_use.items()]
        try:
            failed = [(case, fault) for case, fault in zip(cases, graphs.faults(target, cases)) if fault]
        except MemoryError:
            raise Unchecked("there is no memory to check its kernels") from None
        for case, fault in failed:
            problem, schedule, planner = case
            others = self._others.setdefault(problem, _alternatives(problem, planner))
            why = f"{schedule.algorithm} {dict(schedule.tiles)} failed its check on {target.device.target} ({fault})"
            other = next((s for s in others if case._replace(schedule=s).kernels != case.kernels), None)
            if other is None:
                raise Unchecked(f"{why}, and nothing else serves")
            self._replacements[problem] = other
            warnings.warn(
                f"convolt: {why}; the next candidate is tried. Please report this with the output of `convolt check`.",
                RuntimeWarning,
                stacklevel=1,
            )
        return not failed
