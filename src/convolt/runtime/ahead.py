"""Compiles CUDA kernels before they are needed. It only fills the disk cache; what it misses compiles on first use."""

import contextlib
import logging
import sys
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, as_completed, wait
from typing import Any

from ..errors import Error
from ..problem import Spec
from .program import Program

MOMENT = 2  # seconds of waiting that need no explanation
_log = logging.getLogger("convolt")


def compile_programs(programs: Iterable[Program]) -> None:
    """Compile these programs' kernels on all cores, and return when that is done. Other back ends' are passed over.

    A kernel that does not compile raises its error when its program first runs.
    """
    steps: dict[int, list[Any]] = {}
    for program in programs:
        if hasattr(program.device, "sm"):
            steps.setdefault(program.device.sm, []).extend(program.schedule.steps)
    for sm, launches in steps.items():
        compile_launches(launches, sm)


def compile_launches(launches: Iterable[Any], sm: int) -> None:
    """`compile_programs` for the steps of CUDA schedules."""
    from . import pool  # which needs Triton

    missing = pool.missing(launches, sm)
    if len(missing) == 1 and not pool.shared().has(missing[0], sm):  # quicker than to start a worker
        pool.build(missing[0], sm)
    elif missing:
        watch(dict.fromkeys(pool.shared().submit(missing, sm), 1))


class HeadStart:
    """Starts on the kernels of launches as they are planned, and does not wait."""

    def __init__(self, sm: int) -> None:
        self._sm, self._met, self._held = sm, set[str](), list[Any]()

    def __call__(self, launches: Iterable[Any]) -> None:
        from . import pool

        new = {name: launch for launch in launches if (name := pool.variant(launch, self._sm)) not in self._met}
        if new:
            self._met.update(new)
            self._held = pool.missing([*self._held, *new.values()], self._sm)
            if self._held[1:]:  # one alone is not worth a worker
                pool.shared().submit(self._held, self._sm)
                self._held = []


def watch(futures: Mapping[Future[Any], int], checking: bool = False) -> None:
    """Wait for these, each of which stands for so many kernels, and show the progress if that takes a while."""
    total, done = sum(futures.values()), 0
    if not wait(futures, MOMENT).not_done:
        return
    if sys.stderr and sys.stderr.isatty():
        for future in as_completed(futures):
            done += futures[future]
            line = f"\rconvolt: compiled{' and checked' * checking} {done} of {total} kernels"
            print(line, end="", file=sys.stderr, flush=True)
        print(file=sys.stderr)
    else:
        if total > 4:  # more than one layer's
            work = "compiling" + " and checking" * checking
            _log.warning("convolt: %s %d kernels; later runs load them from the cache", work, total)
        wait(futures)


def compile_backward(forward: Program, wanted: Sequence[str]) -> None:
    """Start on these gradients of a convolution, if the cache seems to lack its kernels, and return at once."""
    backend: Any = forward.backend
    gpu = forward.device
    if not (hasattr(backend, "is_cold") and backend.is_cold(forward.schedule.steps, gpu.sm)):
        return
    from . import pool

    call: Any = forward.call
    (x, w, *_), (y,) = forward.specs, forward.results
    assert x
    call, specs = call.backward(wanted, x, w, Spec(y.shape, y.dtype, y.strides, device=x.device))
    with contextlib.suppress(Error):  # the backward pass raises it, if there is one
        backward = Program(call, specs, forward.options, gpu.target if gpu.ordinal is None else None)
        pool.shared().submit(pool.missing(backward.schedule.steps, gpu.sm), gpu.sm)
