"""Times the planner's candidates on a GPU, and fits the cost models' rates to them."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..arrays import torch as library
from ..backends.cuda.costs.fitting import TracedRates, evaluated, fit
from ..backends.cuda.device import Gpu
from ..backends.cuda.rates import Rates
from ..errors import DeviceError
from ..planning import Schedule
from ..runtime import Program, pool
from ..settings import Options
from . import timing
from .cases import Case
from .measuring import random_operands

HOPELESS = 3  # a candidate whose estimate is this many times the best says nothing about any choice
HELD_OUT = 4  # one row in this many is left out of a first fit, to judge it
Track = Callable[[Sequence[Any], str], Iterable[Any]]


class Refit(NamedTuple):
    """Each pair is before and after."""

    rates: Rates
    changes: dict[str, tuple[float, float]]
    timed: int
    error: tuple[float, float]  # the mean of estimate over time or its inverse, less 1, on rows that were held out
    chosen: tuple[float, float]  # microseconds of the schedules that the planner picks, as a geometric mean

    @property
    def better(self) -> bool:
        return self.error[1] < self.error[0] and self.chosen[1] <= self.chosen[0]


def _planned(case: Case, precision: str, gpu: Gpu) -> Program:
    program = Program(case.call, case.specs(), Options(precision=precision), gpu.target)
    program.device = gpu
    program.adopt(program.candidates()[0])
    return program


def _kernels(schedule: Schedule) -> Any:
    """The same for two schedules that differ in their estimates alone."""
    return repr([(step.kernel.__name__, step.grid, step.flat) for step in schedule.steps])  # type: ignore[attr-defined]


def _varied(program: Program, count: int) -> list[Schedule]:
    """The planner's choice, and then each algorithm's next cheapest in turn."""
    turns: Counter[str] = Counter()
    ranked = [(-1, program.schedule)]
    for schedule in program.candidates(exhaustive=True):
        if schedule.cost < HOPELESS * program.schedule.cost:
            ranked.append((turns[schedule.algorithm], schedule))
            turns[schedule.algorithm] += 1
    distinct = {_kernels(schedule): schedule for _, schedule in sorted(ranked, key=lambda pair: pair[0])[: count + 1]}
    return list(distinct.values())[:count]


def microseconds(program: Program, schedules: Sequence[Schedule]) -> list[float | None]:
    """As `convolt bench` times a row; None for a schedule whose kernels do not compile or fit."""
    operands = [tensor for tensor in random_operands(program.specs, "cuda") if tensor is not None]
    side = timing.Side(lambda: program.run(library, operands[0], [tensor.data_ptr() for tensor in operands]))

    def timed(schedule: Schedule) -> float | None:
        if pool.shared().fault(schedule.steps, program.device):
            return None
        program.adopt(schedule)
        program.runner = program.load(schedule.steps)  # no result is used, so the check before first use can wait
        return timing.on_gpu(side)

    return [timed(schedule) for schedule in schedules]


def _error(costs: Sequence[float], times: Sequence[float]) -> float:
    return statistics.geometric_mean(max(cost / time, time / cost) for cost, time in zip(costs, times)) - 1


def refit(cases: Sequence[Case], precision: str, gpu: Gpu, candidates: int, track: Track) -> Refit:
    """Fit the rates to up to `candidates` schedules of each row; then plan every row again, and time that choice."""
    traced, rows = TracedRates(gpu.rates), []
    for case in track(cases, "planning"):
        program = _planned(case, precision, gpu._replace(rates=traced))
        rows.append((case, program, schedules := _varied(program, candidates)))
        pool.shared().submit((step for schedule in schedules for step in schedule.steps), gpu.sm)

    samples: list[tuple[bool, float, float]] = []
    measured: dict[Case, dict[Any, float | None]] = {}
    for i, (case, program, schedules) in enumerate(track(rows, "timing")):
        times = microseconds(program, schedules)
        samples += [(i % HELD_OUT == 0, schedule.cost, time) for schedule, time in zip(schedules, times) if time]
        measured[case] = dict(zip(map(_kernels, schedules), times))
    seen, unseen = ([sample[1:] for sample in samples if sample[0] == held] for held in (False, True))
    if not (seen and unseen):
        raise DeviceError(f"only {len(samples)} schedules could be timed; see `convolt check --chosen`")

    costs, wanted = zip(*unseen)
    error = _error(costs, wanted), _error(evaluated(costs, fit(*zip(*seen), traced.met)), wanted)  # type: ignore[call-arg]
    fitted = fit(*zip(*seen, *unseen), traced.met)  # type: ignore[call-arg]
    changes = {name: (traced.met[name], value) for name, value in fitted.items() if value != traced.met[name]}
    rates = Rates(gpu.rates.values | {name: value for name, (_, value) in changes.items()})

    again = [(case, _planned(case, precision, gpu._replace(rates=rates))) for case in track(cases, "planning again")]
    pool.shared().submit((step for _, program in again for step in program.schedule.steps), gpu.sm)
    before, after = [], []
    for case, program in track(again, "timing the new choices"):
        if first := next(iter(measured[case].values())):
            before.append(first)
            time = measured[case].get(_kernels(program.schedule)) or microseconds(program, [program.schedule])[0]
            after.append(time or math.inf)
    chosen = statistics.geometric_mean(before), statistics.geometric_mean(after)
    return Refit(rates, changes, len(samples), error, chosen)
