"""Clocks. All times are in microseconds."""

import ctypes
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch

REPEATS = 9
FLUSH_BYTES = 512 << 20
CYCLES_A_SECOND = 2e9
ROUNDS, ROUND_SECONDS = 3, 0.05
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's names
LARGEST_HEAP_BLOCK = 32 << 20  # as far as glibc raises its own threshold
SLIVER_BYTES, CACHED_SLIVERS = range(24, 121, 16), 7  # glibc's smallest sizes, and how many of each it caches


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


@contextmanager
def steady_heap() -> Iterator[Callable[[], None]]:
    """Makes glibc give each call the memory that the last one freed. Yields a function to call between calls.

    glibc caches the slivers that it cuts off an aligned block, and without them the freed block is too small to use
    again. A side then alternates between blocks, and pays a fault for every page whenever the heap shrinks. Which side
    does depends on its small allocations. So the slivers are pushed out of the cache, and the heap does not shrink.
    """
    if platform.libc_ver()[0] != "glibc":
        yield lambda: None
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]

    def release_slivers() -> None:
        for block in reversed([libc.malloc(size) for size in SLIVER_BYTES for _ in range(2 * CACHED_SLIVERS)]):
            libc.free(block)

    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_HEAP_BLOCK)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield release_slivers
    finally:
        libc.mallopt(M_TRIM_THRESHOLD, 2 * LARGEST_HEAP_BLOCK)


def in_turns(sides: Sequence[Side], round_seconds: float = ROUND_SECONDS, rounds: int = ROUNDS) -> list[float]:
    """Each side's median wall-clock time. They take turns, so that a busy machine slows all alike.

    The first third of a turn is not counted: the last side's threads may still be spinning.
    """
    samples: list[list[float]] = [[] for _ in sides]
    with steady_heap() as tidy:
        for _ in range(rounds):
            for side, times in zip(sides, samples):
                turn: list[float] = []
                with side.context():
                    while not turn or (sum(turn) < round_seconds and len(turn) < 300):
                        tidy()
                        turn.append(seconds(side.run))
                times += turn[(len(turn) + 1) // 3 :]
    return [1e6 * statistics.median(times) for times in samples]
