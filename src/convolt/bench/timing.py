"""Clocks. All times are in microseconds."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch

REPEATS = 9
FLUSH_BYTES = 512 << 20
CYCLES_A_SECOND = 2e9
ROUNDS, ROUND_SECONDS = 3, 0.05


class Side(NamedTuple):
    """One contestant: `run` is called inside `context()`."""

    run: Callable[[], Any]
    context: Callable[[], AbstractContextManager[Any]] = nullcontext

    def once(self) -> Any:
        with self.context():
            return self.run()


@cache
def _flush() -> torch.Tensor:
    return torch.empty(FLUSH_BYTES, dtype=torch.int8, device="cuda")


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def on_gpu(side: Side) -> float:
    """The median GPU time of a call, with the L2 cache flushed before each.

    The GPU spins until the host has queued every repeat, so it never waits for a launch between two events.
    """
    flush = _flush()
    with side.context():
        side.run()
        head_start = 2 * REPEATS * (min(seconds(side.run), 1e-3) + 1e-4)
        for _ in range(3):
            gate = torch.cuda.Event()
            pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)]
            torch.cuda._sleep(int(head_start * CYCLES_A_SECOND))
            gate.record()
            for start, end in pairs:
                flush.zero_()
                start.record()
                side.run()
                end.record()
            ahead = not gate.query()
            torch.cuda.synchronize()
            if ahead:
                break
            head_start *= 4
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in pairs)


def in_turns(sides: Sequence[Side], round_seconds: float = ROUND_SECONDS) -> list[float]:
    """Each side's median wall-clock time. They take turns, so that a busy machine slows all alike.

    The first third of a turn is not counted: the last side's threads may still be spinning.
    """
    samples: list[list[float]] = [[] for _ in sides]
    for _ in range(ROUNDS):
        for side, times in zip(sides, samples):
            with side.context():
                turn = [seconds(side.run)]
                while sum(turn) < round_seconds and len(turn) < 300:
                    turn.append(seconds(side.run))
            times += turn[(len(turn) + 1) // 3 :]
    return [1e6 * statistics.median(times) for times in samples]
