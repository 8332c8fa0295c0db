"""Runs checks in processes of their own, so that a kernel that faults or hangs is one more line of a report."""

import queue
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import takewhile
from typing import Any, NamedTuple

from ..planning import Schedule
from . import coverage
from .coverage import Check
from .isolation import Crashed, Failed, Isolated

GPU_WORKERS = 6  # the reference, on the host, takes most of the time
MOST_CRASHES = 3  # after these, an algorithm's remaining checks are failed without a try


class Outcome(NamedTuple):
    check: Check
    schedule: Schedule
    fault: str = ""

    @property
    def device(self) -> Any:
        return self.check.setting.device


class Checker:
    """Compiles schedules if they are for `cuda`, and checks them if they are to `run`. Results gather in `outcomes`."""

    def __init__(self, cuda: bool, run: bool, timeout: float, deadline: float) -> None:
        self.run, self.timeout, self.deadline = run, timeout, deadline
        self.outcomes: list[Outcome] = []
        self.crashes = Counter[str]()
        self.compiler: Any = None
        if cuda:
            from ..runtime.pool import Pool

            self.compiler = Pool()
        self.workers = [Isolated() for _ in range(min(GPU_WORKERS, len(self.compiler.workers)) if cuda else 1)]
        self.threads = ThreadPoolExecutor(len(self.workers))
        self.idle: queue.SimpleQueue[Isolated] = queue.SimpleQueue()
        for worker in self.workers:
            self.idle.put(worker)

    def submit(self, batch: Sequence[Outcome]) -> Future[None]:
        """Checks of one task share the reference's work. Those that the deadline overtakes are left out."""
        for outcome in batch if self.compiler else ():
            self.compiler.submit(outcome.schedule.steps, outcome.device.sm)
        return self.threads.submit(self._settle, batch)

    def _settle(self, batch: Sequence[Outcome]) -> None:
        worker = self.idle.get()
        try:
            for outcome in takewhile(lambda _: time.monotonic() < self.deadline, batch):
                fault = self.compiler.fault(outcome.schedule.steps, outcome.device) if self.compiler else ""
                if self.run and not fault:
                    fault = self._fault(worker, outcome)
                if self.deadline:  # not what closing did to it
                    self.outcomes.append(outcome._replace(fault=fault))
        finally:
            self.idle.put(worker)

    def _fault(self, worker: Isolated, outcome: Outcome) -> str:
        algorithm = outcome.schedule.algorithm
        if self.crashes[algorithm] >= MOST_CRASHES:
            return f"not tried: {algorithm} has crashed {MOST_CRASHES} times"
        try:
            worker.call(coverage.verify, outcome.check, timeout=self.timeout)
        except Failed as error:
            if isinstance(error, Crashed) or str(error).startswith("DeviceError"):  # its context may be spoilt
                self.crashes[algorithm] += 1
                worker.close()
            return str(error)
        return ""

    def close(self) -> None:
        self.deadline = 0
        self.threads.shutdown(wait=False, cancel_futures=True)
        for closable in filter(None, (*self.workers, self.compiler)):
            closable.close()
