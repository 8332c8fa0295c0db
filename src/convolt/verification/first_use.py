"""Checks kernels before their first use on a GPU or Triton version that convolt has not been verified on.

Compilers have miscompiled kernels in silence. So the very kernels of a schedule are run once on random data,
against float64, and the verdict is kept beside them in the cache. The check has memory and a stream of its own, so a
CUDA graph that is being captured gets only kernels that have passed.
"""

import copy
import math
import threading
import warnings
from collections.abc import Iterator
from itertools import islice

from ..backends.cuda.jit import compiler
from ..errors import Error, UncheckedError, in_a_line
from ..planning import Schedule
from ..problem import Call, ConvCall, GemmCall
from ..runtime import Program, compile_programs
from . import coverage, spot_check, verdicts
from .buffers import GuardedBuffer, WrongResult
from .coverage import Setting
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


def _stand_in(program: Program, schedule: Schedule) -> Program:
    """A program with this schedule's kernels: of a smaller problem if one gets them all, or else of the same."""
    gpu, options, kernels = program.device, program.options, verdicts.kernels_of(schedule.steps, program.device)
    task = Task(_tame(program.call), program.specs, options.precision or "full")
    for small in coverage.reduced(Setting(task, "cuda", gpu, options.algorithm, False), EFFORTS):
        other, offered = coverage.planned(small)
        if same := next((s for s in offered if verdicts.kernels_of(s.steps, gpu) == kernels), None):
            program, schedule = other, same
            break
    stand_in = copy.copy(program)
    stand_in.staged = False
    stand_in.adopt(schedule)
    return stand_in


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
        spot_check.verify(_stand_in(program, schedule))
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
