"""The time estimate that the depthwise kernels share: blocks that each take many equal steps."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ....problem import cdiv
from ..device import Gpu
from ..launch import LAUNCH_COST

THREADS = 128
WARPS = THREADS // 32
CLOCK = 1750  # cycles in a microsecond
REGISTER_LIMITS = (64, 80, 96, 128, 168, 255)  # each lets one block fewer share a multiprocessor
MOST_PRODUCTS = 2600  # in one step: the loop must fit the instruction cache
TIMED = 6  # shapes of patch that are worth timing
LATENCY = 1.2  # microseconds from a block's start to its first data


def register_limit(needed: int) -> int | None:
    return next((limit for limit in REGISTER_LIMITS if limit >= needed), None)


def wavefronts(addresses: Sequence[int], nbytes: int) -> int:
    """The cycles that shared memory takes over one access by a warp."""
    lanes = 128 // max(nbytes, 4)
    words = ({a // max(nbytes, 4) for a in addresses[i : i + lanes]} for i in range(0, 32, lanes))
    return sum(max(Counter(word % lanes for word in group).values()) for group in words)


class Work(NamedTuple):
    """`blocks` blocks go through `total` steps, and `lag` more for each chunk into which those are cut."""

    blocks: int
    total: int
    lag: float
    cycles: tuple[float, ...]  # for which one step of one block occupies each unit of a multiprocessor
    moved: float  # bytes of one step of one block
    setup: float  # cycles, before and after a block's steps
    registers: int
    shared: int
    partial: float = 0  # bytes of partial sums that a block writes
    ahead: float = 2  # steps whose loads are in flight together

    def resident(self, gpu: Gpu) -> int:
        return min(2**16 // (self.registers * THREADS), (gpu.shared_bytes + 1024) // (self.shared + 1024))

    def time(self, gpu: Gpu, steps: int) -> float:
        blocks, resident = self.blocks * cdiv(self.total, steps), self.resident(gpu)
        together = min(resident, cdiv(blocks, gpu.multiprocessors))
        waves = max(blocks / (together * gpu.multiprocessors), 1)
        busy = _blended(self.cycles) * (steps + self.lag) + self.setup
        busy *= (together + 0.8) / CLOCK  # one warp alone cannot keep a scheduler busy
        moved = self.moved * (steps + self.lag / 2) + 2 * self.partial
        memory = moved * blocks / waves / gpu.bandwidth
        waiting = LATENCY * (1 + (steps + self.lag) / self.ahead / 1.5)
        return LAUNCH_COST + _blended((busy, memory, waiting)) * (waves + 0.4 * (waves > 1))

    def chunked(self, gpu: Gpu) -> tuple[float, int]:
        """The least time, and the steps of a chunk that give it."""
        fitting = max(self.resident(gpu) * gpu.multiprocessors // self.blocks, 1)
        options = {cdiv(self.total, chunks) for chunks in (1, 2, 3, 4, 6, 8, 16, 32, 64, self.total, fitting)}
        return min((self.time(gpu, steps), steps) for steps in options)


def _blended(times: Sequence[float]) -> float:
    """Activities that hide each other, though never perfectly."""
    return float(sum(time**4 for time in times) ** 0.25)
