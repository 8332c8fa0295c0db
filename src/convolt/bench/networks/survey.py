"""Runs many trials, each in a process of its own.

Building and compiling take minutes and need mostly the host, so workers do that side by side. Then they take turns
on the GPU: first to let cuDNN tune, then to be timed while every other worker is paused.
"""

import contextlib
import math
import os
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import numpy as np
import psutil

from ...verification.isolation import Failed, Isolated
from .. import measuring
from ..cases import Setup
from . import worker
from .rows import THEIRS, NetworkRow
from .steps import Settings
from .worker import GIB, Sample
from .zoo import Job

CONTEXT_GIB = 1.25  # of the GPU, for a worker that waits: its context and its weights
HOST_GIB = 4  # of the host, for a worker and its compilers
WORKERS_A_CORE = 1.5  # some always wait for their turn
FEWEST_COMPILERS = 4  # Inductor's processes for each worker, which are busy for only part of its time
NO_MEMORY = re.compile("out.of.memory|ALLOC(ATION)?_FAILED|unable to find an engine", re.IGNORECASE)
AUTOTUNING = {"alone": "autotuned", "together": "autotuned on a shared GPU", "off": "not autotuned"}


class Trial(NamedTuple):
    job: Job
    mode: str
    layout: str = "first"


class Late(Failed):
    """A time limit passed."""


class Budget:
    """Shares out an amount. A claim for more than there is waits for all of it."""

    def __init__(self, total: float) -> None:
        self.total, self.claims, self.changed = total, dict[object, float](), threading.Condition()

    def hold(self, owner: object, amount: float) -> None:
        """Set what `owner` holds. Lowering it never waits."""
        with self.changed:
            if owner not in self.claims:
                self.changed.wait_for(lambda: not self.claims or sum(self.claims.values()) + amount <= self.total)
            self.claims[owner] = amount
            if not amount:
                del self.claims[owner]
            self.changed.notify_all()


def _family(process: Isolated) -> list[psutil.Process]:
    """A worker and its compilers."""
    with contextlib.suppress(psutil.Error):
        if (started := process.process) is not None:
            return [head := psutil.Process(started.pid), *head.children(recursive=True)]
    return []


def _signal(processes: Sequence[psutil.Process], action: str) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            getattr(process, action)()


def _distance(got: np.ndarray, exact: np.ndarray) -> float | None:
    return float(np.linalg.norm(got - exact) / np.linalg.norm(exact)) if exact.any() else None


class Survey:
    """`timeout` limits each stage of a trial. At `deadline`, by `time.monotonic`, whatever still runs is stopped."""

    def __init__(
        self,
        settings: Settings,
        timeout: float = 600,
        deadline: float = math.inf,
        workers: int | None = None,
        autotune: str = "alone",
    ) -> None:
        self.settings, self.timeout, self.deadline, self.autotune = settings, timeout, deadline, autotune
        self.gpu, self.cores = settings.place == "cuda", len(os.sched_getaffinity(0))
        fitting = min(self.cores * WORKERS_A_CORE, psutil.virtual_memory().available / GIB / HOST_GIB)
        self.workers = workers or max(int(fitting), 1)
        self.turn, self.paused_seconds = threading.Lock(), 0.0
        self.live: set[Isolated] = set()
        with self._worker() as process:
            self.device, self.peer = process.call(
                measuring.describe, Setup(place=settings.place, threads=settings.threads)
            )
            self.free_gib = process.call(worker.free_gib) if self.gpu else math.inf
        self.peer += f", {AUTOTUNING[autotune]}" * self.gpu

    @contextlib.contextmanager
    def _worker(self) -> Iterator[Isolated]:
        self.live.add(process := Isolated(measuring.probe, ["torch", "triton"]))
        try:
            yield process
        finally:
            _signal(_family(process)[1:], "kill")
            process.close()
            self.live.remove(process)

    @contextlib.contextmanager
    def _alone(self, process: Isolated) -> Iterator[None]:
        """Pause the other workers, so that neither the GPU nor a core is shared."""
        others = [member for other in self.live - {process} for member in _family(other)]
        start = time.monotonic()
        try:
            _signal(others, "suspend")
            yield
        finally:
            _signal(others, "resume")
            self.paused_seconds += time.monotonic() - start

    def _call(self, process: Isolated, function: Callable[..., Any], *arguments: Any) -> Any:
        start = time.monotonic()
        if (allowed := min(self.timeout, self.deadline - start)) > 0:
            try:
                return process.call(function, *arguments, timeout=allowed)
            except Failed as error:
                if time.monotonic() - start < allowed:
                    raise Failed(f"in {function.__name__}: {error}") from None
        limit = f"{self.timeout:g} s" if allowed == self.timeout else "the run's time limit"
        raise Late(f"in {function.__name__}: passed {limit}")

    def blank(self, trial: Trial) -> NetworkRow:
        job, settings = trial.job, self.settings
        return NetworkRow(
            job.name, trial.mode, trial.layout, use=job.use, dtype=settings.dtype_of(job),
            precision=settings.precision or "", shape="x".join(map(str, settings.shape_of(job))),
            reference="float32", device=self.device, peer=self.peer,
        )  # fmt: skip

    def _stages(self, process: Isolated, trial: Trial, found: dict[str, Any]) -> None:
        """Fills `found` as it goes, so that a failure keeps what was measured before it."""
        self._call(process, worker.build, *trial, self.settings, self.compile_threads)
        if trial.mode == "reference":
            with self.turn:
                found["sample"] = self._call(process, worker.warm, False, self.turn_gib)
                process.close()  # gives its memory back before the next turn
            return
        start = time.monotonic() - self.paused_seconds
        self._call(process, worker.first_call, self.autotune == "together")
        found["first_call_s"] = time.monotonic() - self.paused_seconds - start
        self._call(process, worker.settle)
        self.memory.hold(process, CONTEXT_GIB)
        with self.turn:
            start = time.monotonic()
            found["sample"] = self._call(process, worker.warm, self.autotune != "off", self.turn_gib)
            if self.gpu and self.autotune == "alone" and trial.mode in THEIRS:
                found["first_call_s"] += time.monotonic() - start
            with self._alone(process):
                found |= self._call(process, worker.wall_clock)
        if self.gpu:
            self._call(process, worker.load_profiler)
            with self.turn, self._alone(process):
                self._call(process, worker.trace)
            found |= self._call(process, worker.gpu_time)

    def _attempt(self, trial: Trial) -> dict[str, Any]:
        """The fields of its row, and a sample of its results; nothing if the time was up before it began."""
        found: dict[str, Any] = {}
        with self._worker() as process:
            self.memory.hold(process, CONTEXT_GIB + trial.job.gib * (trial.mode != "reference"))
            try:
                if time.monotonic() < self.deadline:
                    self._stages(process, trial, found)
            except Failed as error:
                status = "timeout" if isinstance(error, Late) else "failed"
                found |= {"status": "ok" if "ms" in found else status, "note": str(error)}
            finally:
                self.memory.hold(process, 0)
        return found

    def _row(self, trial: Trial, found: dict[str, Any], reference: dict[str, Any]) -> NetworkRow:
        got: Sample | None = found.pop("sample", None)
        row, exact = self.blank(trial)._replace(**found), reference.get("sample")
        if got is None:
            return row
        if not got.finite:
            return row._replace(status="wrong", note="a result is NaN or infinite")
        if exact is None:
            return row._replace(note=row.note or f"no float32 run: {reference.get('note', 'not reached')}")
        if (got.outputs.shape, got.gradients.shape) != (exact.outputs.shape, exact.gradients.shape):
            return row._replace(status="wrong", note="the results have another size than in float32")
        return row._replace(
            distance=_distance(got.outputs, exact.outputs), grad_distance=_distance(got.gradients, exact.gradients)
        )

    def _round(self, trials: Sequence[Trial], workers: int, again: list[Trial] | None) -> Iterator[NetworkRow]:
        """Trials that run out of memory go to `again`, if it is given."""
        largest = max(trial.job.gib for trial in trials)
        wanted = max(self.free_gib / 4, 2 * largest + CONTEXT_GIB)  # the float32 run needs twice as much
        self.turn_gib = min(wanted, self.free_gib) if workers > 1 else self.free_gib
        self.memory = Budget(self.free_gib - self.turn_gib if self.gpu else math.inf)
        self.compile_threads = min(max(self.cores // min(workers, len(trials)), FEWEST_COMPILERS), self.cores)
        with ThreadPoolExecutor(workers) as pool:
            try:
                references, started = {}, {}
                for trial in trials:
                    if trial.job.name not in references:
                        references[trial.job.name] = pool.submit(self._attempt, Trial(trial.job, "reference"))
                    started[pool.submit(self._attempt, trial)] = trial
                for future in as_completed(started):
                    trial, found = started[future], future.result()
                    if again is not None and "ms" not in found and NO_MEMORY.search(found.get("note", "")):
                        again.append(trial)
                    elif found:
                        yield self._row(trial, found, references[trial.job.name].result())
            except BaseException:
                self.deadline = -math.inf
                _signal([member for process in self.live.copy() for member in _family(process)], "kill")
                raise

    def rows(self, trials: Sequence[Trial]) -> Generator[NetworkRow, None, None]:
        """Each row as it is finished. A trial that lacked memory beside others is tried again alone."""
        again: list[Trial] = []
        if trials:
            yield from self._round(trials, self.workers, again if self.workers > 1 else None)
        if again:
            yield from self._round(again, 1, None)
