"""Compiles CUDA kernels into the disk cache on all cores. It needs no GPU."""

import multiprocessing
import os
from collections.abc import Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter
from typing import Any, NamedTuple

import triton
from triton.experimental.gluon._runtime import GluonJITFunction

from ..backends.cuda.jit.compiler import compiled, variant
from ..backends.cuda.jit.launch import Launch
from .isolation import in_a_line

MOST_PROCESSES = 32


class Built(NamedTuple):
    """The shared memory that a kernel's compiler allocated, or why it did not compile."""

    shared: int = 0
    error: str = ""


for kind in triton.JITFunction, GluonJITFunction:  # a launch sent to another process names its kernels
    ForkingPickler.register(kind, attrgetter("__qualname__"))


def _in_background() -> None:
    """Yield to the process that measures, and keep the compiler's dumps out of its report."""
    os.nice(5)
    for descriptor in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _build(launch: Launch, sm: int) -> Built:
    try:
        return Built(compiled(launch, sm).shared)
    except Exception as error:
        return Built(error=in_a_line(error))


class Compiler:
    """Compiles each distinct kernel once, in the order of submission, while the caller goes on."""

    def __init__(self, processes: int | None = None) -> None:
        self.processes = processes or min(max(len(os.sched_getaffinity(0)) - 2, 2), MOST_PROCESSES)
        self.pool = self._pool(self.processes)
        self.jobs: dict[str, tuple[Future[Built], Launch, int]] = {}

    @staticmethod
    def _pool(processes: int) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _in_background)

    def submit(self, launches: Iterable[Any], sm: int) -> list[str]:
        """Start on these launches' kernels. Returns a key to `result` for each launch."""
        keys = []
        for launch in launches:
            keys.append(key := variant(launch, sm))
            if key not in self.jobs:
                self._start(key, launch, sm)
        return keys

    def _start(self, key: str, launch: Launch, sm: int) -> None:
        try:
            future = self.pool.submit(_build, launch, sm)
        except BrokenProcessPool:
            self.pool = self._pool(self.processes)
            future = self.pool.submit(_build, launch, sm)
        self.jobs[key] = future, launch, sm

    def result(self, key: str) -> Built:
        """Wait for one kernel. A compiler that aborts breaks the pool; this kernel is then tried alone."""
        future, launch, sm = self.jobs[key]
        if not isinstance(error := future.exception(), BrokenProcessPool):
            return _build(launch, sm) if error else future.result()  # a launch that cannot be sent compiles here
        for other, (lost, *job) in list(self.jobs.items()):
            if other != key and lost.done() and isinstance(lost.exception(), BrokenProcessPool):
                self._start(other, *job)  # type: ignore[arg-type]
        with self._pool(1) as alone:
            retried = alone.submit(_build, launch, sm)
            built = Built(error="the compiler's process died") if retried.exception() else retried.result()
        settled: Future[Built] = Future()
        settled.set_result(built)
        self.jobs[key] = settled, launch, sm
        return built

    def fault(self, launches: Iterable[Launch], gpu: Any) -> str:
        """Wait for these launches' kernels. Returns why one of them cannot run on `gpu`, or nothing."""
        launches = list(launches)
        for launch, key in zip(launches, self.submit(launches, gpu.sm)):
            shared, error = self.result(key)
            if error:
                return f"{launch.kernel.__name__} does not compile: {error}"
            if (needed := shared + launch.shared) > gpu.shared_bytes:
                return f"{launch.kernel.__name__} needs {needed} bytes of shared memory, over {gpu.shared_bytes}"
        return ""

    @property
    def progress(self) -> str:
        return f"{sum(future.done() for future, *_ in self.jobs.values())}/{len(self.jobs)} kernels compiled"

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)
