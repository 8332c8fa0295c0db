"""The check before first use for a fused graph: all its kernels at once, each as soon as a core has compiled it.

A kernel that has passed in one schedule has passed for all, so a network needs fewer checks than it has layers. A
failure is held against the whole schedule, since it does not tell which kernel is at fault.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from ..backends.cuda.jit.launch import Launch
from ..errors import DeviceError, in_a_line
from ..planning import NoFit, Planner, Schedule
from ..problem import Gather
from ..runtime import ahead, pool
from . import fused, verdicts
from .buffers import GuardedBuffer, Site, WrongResult
from .coverage import scaled
from .stand_ins import shrinking

MOST_THREADS = 8  # NumPy does most of the work outside the GIL, and each thread holds a problem on the GPU


class Case(NamedTuple):
    """A problem, and the schedule that `planner` chose. A step that is not a launch holds a `gather`, which the graph
    launches as a problem of its own. A filter's transform is checked here, by the result that it leads to."""

    problem: Any
    schedule: Schedule
    planner: Planner

    @property
    def kernels(self) -> frozenset[str]:
        own = (step for step in self.schedule.steps if not isinstance(getattr(step, "gather", None), Gather))
        return verdicts.kernels_of(self._launches(own), self.planner.device)

    @property
    def launches(self) -> list[Any]:
        """All that it takes to run the problem alone."""
        return self._launches(self.schedule.steps)

    def _launches(self, steps: Iterable[Any]) -> list[Any]:
        planner = self.planner.unforced.without("loose")
        return [s for step in steps for s in ([step] if isinstance(step, Launch) else planner.best(step.gather).steps)]


def _smaller_cases(case: Case) -> Iterator[Case]:
    """Smallest first. Told that the GPU is small too, the planner chooses for them as it did for the case."""
    for halvings, problem in reversed(list(enumerate(shrinking(case.problem)))[1:]):
        for device in scaled(case.planner.device, 0.5**halvings):
            planner = replace(case.planner, device=device, guide=case.schedule.route)
            with contextlib.suppress(NoFit):
                for schedule in planner.candidates(problem):
                    yield Case(problem, schedule, replace(planner, guide=None))


def stand_ins(case: Case, wanted: frozenset[str], used: frozenset[str]) -> Iterator[Case]:
    """Cases that launch the `wanted` kernels between them, and none that the graph has not `used`."""
    for other in _smaller_cases(case):
        if (kernels := other.kernels) & wanted and kernels <= used:
            yield other
            if not (wanted := wanted - kernels):
                return
    yield case


def _try(site: Site, problem: Any, launches: Sequence[Any]) -> tuple[str, bool]:
    """What is wrong, and whether a comparison showed it. Any other cause, such as a full folder, may pass."""
    if fault := pool.shared().fault(launches, site.device):
        return fault, False
    try:
        fused.verify(site, problem, launches)
    except WrongResult as error:
        return in_a_line(error), True
    except DeviceError as error:
        if "OUT_OF_MEMORY" in str(error):
            raise MemoryError from error
        GuardedBuffer.workspace(site, 0)  # raises on a device that a fault has spoilt
        return in_a_line(error), False
    return "", True


def _check(site: Site, cases: Sequence[Case], used: frozenset[str]) -> None:
    """Gives each kernel one try, and stores the verdicts."""
    gpu, waiting = site.device, {kernel for kernel in used if verdicts.find(site.device, {kernel}) != ""}

    def judge(case: Case, kernels: frozenset[str], problem: Any, launches: Sequence[Any]) -> None:
        fault, lasting = _try(site, problem, launches)
        for judged in [case.kernels] if fault else ({kernel} for kernel in kernels):
            verdicts.store(gpu, judged, fault, lasting)

    threads, trials = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_THREADS)), {}
    try:
        for case in cases:
            for small in stand_ins(case, wanted, used) if (wanted := case.kernels & waiting) else ():
                kernels, launches = small.kernels & waiting, small.launches
                waiting -= kernels
                pool.shared().submit(launches, gpu.sm)
                trials[threads.submit(judge, case, kernels, small.problem, launches)] = len(kernels)
        ahead.watch(trials, checking=True)
        for trial in trials:
            trial.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def faults(site: Site, cases: Sequence[Case]) -> list[str]:
    """For each case, why its kernels must not be used, or nothing. Raises `MemoryError` if a check has no room."""
    gpu, kernels = site.device, [case.kernels for case in cases]

    def verdict(names: frozenset[str]) -> str | None:
        each = [verdicts.find(gpu, {name}) for name in names]
        return next(filter(None, (verdicts.find(gpu, names), *each)), None if None in each else "")

    # A kernel whose try failed beside others gets another in the next case that has it.
    while undecided := [case for case, names in zip(cases, kernels) if verdict(names) is None]:
        _check(site, sorted(undecided, key=lambda case: case.problem.bytes), frozenset().union(*kernels))
    return [verdict(names) or "" for names in kernels]
