"""Python functions on the CPU back end's threads. NumPy releases the GIL inside its transforms and copies."""

import contextlib
import contextvars
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from ..backends.cpu.threads import pool, wait


def spread(function: Callable[..., Any], tasks: Sequence[tuple[Any, ...]], threads: int) -> list[Any]:
    """`function(*task)` of each task, in any order. The caller works too, so calls may nest without deadlock."""
    if threads == 1 or len(tasks) == 1:
        return [function(*task) for task in tasks]
    pending, results, helpers = deque(tasks), [], []

    def work() -> None:
        while pending:
            try:
                task = pending.popleft()
            except IndexError:  # another thread was quicker
                return
            results.append(function(*task))

    try:
        with contextlib.suppress(RuntimeError):  # no thread can start, as at exit: this one takes every task
            for _ in range(min(threads, len(tasks)) - 1):
                helpers.append(pool(os.getpid()).submit(contextvars.copy_context().run, work))  # for NumPy's errstate
        work()
    finally:
        pending.clear()
        wait(helpers)
    return results
