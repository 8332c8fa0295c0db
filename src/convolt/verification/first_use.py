"""Checks kernels before their first use on a GPU or Triton version that convolt has not been verified on.

Compilers have miscompiled kernels in silence. So the very kernels of a schedule are run once on random data,
against float64, and the verdict is kept beside them in the cache. The check has memory and a stream of its own, so a
CUDA graph that is being captured gets only kernels that have passed.
"""

import contextlib
import copy
import math
import threading
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ..backends.cuda.jit import compiler
from ..errors import ArgumentError, Error, UncheckedError, in_a_line
from ..planning import Schedule
from ..planning.planner import Route
from ..problem import Call, ConvCall, GemmCall
from ..runtime import Program, compile_programs
from . import spot_check, verdicts
from .buffers import GuardedBuffer, WrongResult
from .coverage import scaled
from .shrinking import effort, smaller
from .tasks import Task

MOST_TRIES = 8
EFFORTS = (3e8, 1.5e9, 6e9, 3e10, 3e11, math.inf)
_unchecked: set[frozenset[str]] = set()  # kernels for whose check there was no room
_vetting = threading.Lock()


def _tame(call: Call) -> Call:
    """A verdict must not rest on a caller's scale of zero or NaN, which is no part of a kernel."""
    if isinstance(call, ConvCall) and call.scale not in (None, 1):
        return call._replace(scale=0.75)
    if not isinstance(call, GemmCall):
        return call
    return call._replace(alpha=1.0 if call.alpha == 1 else 0.75, beta=call.beta if call.beta in (0, 1) else -0.5)


def _with(program: Program, schedule: Schedule) -> Program:
    other = copy.copy(program)
    other.staged = False
    other.adopt(schedule)
    return other


def _offered(program: Program, task: Task, gpu: Any, **search: Any) -> Iterator[Program]:
    """Another task under the program's options, with each schedule that it is offered."""
    other = copy.copy(program)
    other.call, other.specs, other.device = task.call, task.specs, gpu
    other.problem, other.buffers, other.results = task.call.resolve(task.specs, task.precision)
    with contextlib.suppress(ArgumentError):
        yield from (_with(other, schedule) for schedule in other.candidates(**search))


def _smaller_programs(program: Program, route: Route) -> Iterator[Program]:
    """Smallest first, and with each gradient alone too. Told that the GPU is small, the planner chooses for them as it
    did for the program."""
    whole = Task(call := _tame(program.call), program.specs, program.options.precision or "full")
    alone = [call._replace(wanted=(want,)) for want in call.wanted] if isinstance(call, ConvCall) else []
    tasks = [whole._replace(call=each) for each in dict.fromkeys((*alone, call))]
    for small, task in {smaller(task, most): task for most in EFFORTS for task in tasks}.items():
        for gpu in scaled(program.device, effort(small) / max(effort(task), 1)):
            yield from _offered(program, small, gpu, guide=route)
    if call != program.call:  # the program itself is the last resort, and its scale may be NaN
        yield from _offered(program, whole, program.device, exhaustive=True)


def _stand_ins(program: Program, schedule: Schedule) -> list[Program]:
    """Programs that launch this schedule's kernels between them, and no others: smaller ones, or else the same."""

    def kernels(schedule: Schedule) -> set[str]:
        return {compiler.variant(step, program.device.sm) for step in schedule.steps}  # type: ignore[arg-type]

    used, wanted, found = kernels(schedule), kernels(schedule), []
    for other in _smaller_programs(program, schedule.route):
        if (launched := kernels(other.schedule)) <= used and launched & wanted:
            found.append(other)
            if not (wanted := wanted - launched):
                return found
    return [_with(program, schedule)]


class _Undecided(Exception):
    """The check ended before its comparison, for a cause that may pass, such as a full folder."""


def _judged(program: Program, schedule: Schedule) -> str | None:
    """What the comparison showed; None if there is no room for it. Raises on a device that an earlier fault spoilt."""
    try:
        for step in schedule.steps:
            compiler.compiled(step, program.device.sm)  # type: ignore[arg-type]
    except Exception as error:
        raise _Undecided(in_a_line(error)) from None
    sound = False
    try:
        GuardedBuffer.workspace(program, 0).inspect(written=False)
        sound = True
        for stand_in in _stand_ins(program, schedule):
            spot_check.verify(stand_in)
    except (MemoryError, Error) as error:
        if isinstance(error, MemoryError) or "OUT_OF_MEMORY" in str(error):
            return None
        if not sound:
            raise
        if not isinstance(error, WrongResult):
            raise _Undecided(in_a_line(error)) from None
        return in_a_line(error)
    return ""


def fault(program: Program, schedule: Schedule, insist: bool = False) -> str:
    """Why the schedule's kernels must not be used, or nothing. Only what a comparison showed is remembered."""
    kernels = verdicts.kernels_of(schedule.steps, program.device)
    if (verdict := verdicts.find(program.device, kernels)) is not None or (kernels in _unchecked and not insist):
        return verdict or ""
    try:
        verdict = _judged(program, schedule)
    except _Undecided as cause:
        return str(cause)
    if verdict is None and insist:
        raise UncheckedError(f"{program.call.name}: there is no memory to check its kernels on {program.device.target}")
    if verdict is None:
        warnings.warn(
            f"convolt: there is no memory to check {schedule.algorithm} {dict(schedule.tiles)} on "
            f"{program.device.target}, so it runs unchecked in this process.",
            RuntimeWarning,
            stacklevel=2,
        )
        _unchecked.add(kernels)
    else:
        verdicts.store(program.device, kernels, verdict)
    return verdict or ""


def _alternatives(program: Program) -> Iterator[Schedule]:
    """Each algorithm's best schedule, then the rest. The caller has allocated the workspace already."""
    others = [s for s in program.candidates(exhaustive=True) if s.workspace <= program.workspace_bytes]
    best = {s.algorithm: s for s in reversed(others)}
    yield from sorted(best.values(), key=lambda schedule: schedule.cost)
    yield from others


def vet(program: Program, insist: bool) -> None:
    """Leave the program with a schedule that passes its check."""
    first, target = program.schedule, program.device.target
    compile_programs([program])
    with _vetting:
        if not (why := fault(program, first, insist)):
            return
        others = islice(_alternatives(program), MOST_TRIES)
        schedule = next((s for s in others if not fault(program, s, insist)), None)
    if schedule is None:
        raise UncheckedError(f"{program.call.name}: no kernel passed its check on {target}: {why}")
    warnings.warn(
        f"convolt: {first.algorithm} {dict(first.tiles)} failed its check on {target} ({why}); "
        f"{schedule.algorithm} runs instead. Please report this with the output of `convolt check`.",
        RuntimeWarning,
        stacklevel=2,
    )
    program.schedule = schedule
