"""Choosing by the clock: `tune=True`, and the race that any such choice is made by."""

import statistics
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any

from ..arrays import Library
from ..backends import Backend
from ..caches import digest
from ..errors import DeviceError
from ..planning import Schedule
from . import choices
from .ahead import compile_programs
from .program import Program

CANDIDATES = 12
ROUNDS = 5
HOPELESS = 2  # times the leader's time; whoever takes longer is not run again


def fastest(
    backend: Backend, device: Any, stream: int, runs: Mapping[str, Callable[[], Any]], extra: Mapping[str, float] = {}
) -> str | None:
    """By the device's clock, with any `extra` seconds added; None if it has no room. They take turns, so that drift
    slows all alike."""
    for run in runs.values():
        run()
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        try:
            for name, taken in times.items():
                taken.append(backend.seconds(runs[name], device, stream) + extra.get(name, 0))
        except DeviceError as error:
            if "OUT_OF_MEMORY" not in str(error):
                raise
            return None
        best = min(map(min, times.values()))
        if len(next(iter(times.values()))) > 1:  # one time alone may be a stall of the host's
            times = {name: taken for name, taken in times.items() if min(taken) <= HOPELESS * best}
    return min(times, key=lambda name: statistics.median(times[name]))


def repeat(program: Program, library: Library, like: Any, addresses: list[int]) -> Any:
    """`program.run`, which leaves the `addresses` for another time."""
    return program.run(library, like, addresses.copy())


def _name(schedule: Schedule) -> str:
    return digest((schedule.algorithm, schedule.why, dict(schedule.tiles), *map(str, schedule.steps)))


def tune(program: Program, library: Library, like: Any, addresses: list[int]) -> None:
    """Give it the fastest of its likeliest candidates: the saved one, or else by timing them on these operands.

    While a CUDA graph is captured nothing can be timed, and the planner's choice stands.
    """
    rivals: dict[str, Program] = {}
    for schedule in program.candidates(exhaustive=True)[:CANDIDATES]:
        rivals.setdefault(_name(schedule), rival := copy(program))
        rival.adopt(schedule)
    layouts = [spec and (spec.shape, spec.strides, spec.dtype, spec.align) for spec in program.specs]
    question, stream = ("tune", program.call, layouts, program.options.precision, *rivals), library.stream(like)
    chosen = choices.find(program.device, question, rivals)
    if chosen is None and not library.capturing(like):
        compile_programs(rivals.values())
        runs = {name: partial(repeat, rival, library, like, addresses) for name, rival in rivals.items()}
        if chosen := fastest(program.backend, program.device, stream, runs):
            chosen = choices.save(program.device, question, rivals, chosen)
    if chosen:
        program.adopt(rivals[chosen].schedule)
