"""Rates of an H100's multiprocessor, from which the Hopper kernels' times are estimated."""

from ..device import Gpu
from ..launch import LAUNCH_COST

CLOCKS = 1620  # in a microsecond, under load
START = LAUNCH_COST + 1.5  # microseconds until the first stage is full
ROW_CLOCKS = 2.1  # the least that TMA takes for one row
CACHE_BYTES = 42  # that the second-level cache delivers in a clock


def copying(rows: float, width: int) -> float:
    """Clocks to bring rows of `width` bytes into shared memory."""
    return rows * max(ROW_CLOCKS, width / CACHE_BYTES)


def multiplying(columns: int) -> float:
    """Clocks for one wgmma: narrow ones wait for shared memory, which gives 128 bytes a clock."""
    return max(columns / 2, 16 + columns / 4)


def softly(*times: float) -> float:
    """Activities that overlap: the longest, and a little more where others come close."""
    return sum(time**6 for time in times) ** (1 / 6)


def kernel_time(clocks: float, nbytes: float, gpu: Gpu) -> float:
    """For the busiest multiprocessor's clocks and the bytes that must pass through memory."""
    return START + softly(clocks / CLOCKS, nbytes / gpu.bandwidth)
