"""The algorithms of the gather kernel: copies, and as "direct", products without tensor cores."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ....planning import Algorithm, Planner, Schedule
from ....problem import Conv, Gather, Gemm
from ....problem.views import FLOAT8S
from ..categories import category
from ..common.gather_plan import GatherPlan
from ..common.iteration_space import strided_space
from ..costs.portable import PortableRates
from ..device import Gpu


def _as_bytes(problem: Gather) -> Gather:
    """Float8 is only ever copied, and Triton knows just one of its two types on every target."""
    if problem.result.dtype not in FLOAT8S or (problem.source or problem.result).dtype != problem.result.dtype:
        return problem
    source, result = (view and view._replace(dtype="float8_e5m2") for view in (problem.source, problem.result))
    return problem._replace(source=source, result=result or problem.result)


def propose_gather(problem: Gather, planner: Planner[Gpu]) -> Iterator[Schedule]:
    tiled = GatherPlan(strided_space(_as_bytes(problem)), planner.device)
    return tiled.schedules(planner, "tiles change layout in shared memory" if tiled.transposes else "")


def usually(
    name: str, serves: type | tuple[type, ...], propose: Callable[..., Iterator[Schedule]], suits: Callable[..., bool]
) -> tuple[Algorithm, Algorithm]:
    """An algorithm that competes for the problems that it `suits`, and takes the others only when asked by name."""

    def where(suited: bool, problem: Any, planner: Planner[Gpu]) -> Iterable[Schedule]:
        return propose(problem, planner) if suits(problem, planner.device) == suited else ()

    return Algorithm(name, serves, partial(where, True)), Algorithm(name, serves, partial(where, False), when="asked")


def _narrow(problem: Conv | Gemm, gpu: Gpu) -> bool:
    """Whether plain multiply-adds stand a chance against a tiled product."""
    sides = (problem.m, problem.n, problem.k) if isinstance(problem, Gemm) else (problem.c * problem.taps, problem.k)
    if isinstance(problem, Conv) and problem.role == "dgrad":
        sides = problem.c, problem.k * problem.taps
    return min(sides) <= 4 or (problem.dtype == "float64" and gpu.sm not in (80, 90))


def propose_direct(problem: Conv | Gemm, planner: Planner[Gpu]) -> Iterator[Schedule]:
    gpu = planner.device
    folded = isinstance(problem, Conv) and problem.role == "dgrad" and problem.padding_mode != "zeros"
    if problem.dtype not in FLOAT8S and not folded:
        tiled = GatherPlan(strided_space(problem), gpu)
        for schedule in tiled.schedules(planner, "plain multiply-adds, no tensor cores"):
            kind = category(problem, gpu) if isinstance(problem, Gemm) else schedule.category
            yield replace(schedule, cost=schedule.cost + gpu.rates[PortableRates].direct_delay, category=kind)


GATHER = Algorithm("gather", Gather, propose_gather)


DIRECT = usually("direct", (Conv, Gemm), propose_direct, _narrow)
