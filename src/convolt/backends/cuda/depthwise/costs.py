"""The time estimate that the depthwise kernels share: blocks that each take many equal steps."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ....problem import cdiv, distinct
from ..costs.overlap import blended
from ..device import Gpu
from ..jit.launch import LAUNCH_COST
from . import block_kernel

THREADS = block_kernel.THREADS.value
WARPS = THREADS // 32
SOFTNESS = 4  # the power by which overlapping activities add up
CLOCK = 1750  # cycles in a microsecond
REGISTER_LIMITS = (64, 80, 96, 128, 168, 255)  # each lets one block fewer share a multiprocessor
MOST_PRODUCTS = 2600  # in one step: the loop must fit the instruction cache
TIMED, LENGTHS_TIMED = 10, 3  # tiles that are worth timing, and how many of them may differ only in a block's length
LENGTHS = (1, 2, 4, 8, 16, 32, 64)  # of a block, in steps or images
CACHED = 0.25  # the cost of a byte that comes from the cache, over that of one from memory
LATENCY = 1.2  # microseconds from a block's start to its first data


def register_limit(needed: int) -> int | None:
    return next((limit for limit in REGISTER_LIMITS if limit >= needed), None)


def wavefronts(addresses: Sequence[int], nbytes: int) -> int:
    """The cycles that shared memory takes over one access by a warp."""
    lanes = 128 // max(nbytes, 4)
    words = ({a // max(nbytes, 4) for a in addresses[i : i + lanes]} for i in range(0, 32, lanes))
    return sum(max(Counter(word % lanes for word in group).values()) for group in words)


class BlockWork(NamedTuple):
    """What the blocks of one kernel do."""

    needed: float  # bytes that must move
    cycles: tuple[float, ...]  # for which one step of one block occupies each unit of a multiprocessor
    halo: float  # bytes that one step of one block reads and another block reads too
    fresh: float  # the other bytes that it reads
    ahead: int  # steps whose loads are in flight together
    setup: float  # cycles, before and after a block's steps
    partial: float  # bytes of partial sums that a block writes
    registers: int
    shared: tuple[int, ...]  # bytes for a block of one step, of two, and so on; the last is enough for any

    def room(self, steps: float) -> int:
        return self.shared[min(math.ceil(steps), len(self.shared)) - 1]

    def time(self, gpu: Gpu, blocks: int, steps: float, repeated: float) -> float:
        """Each block takes `steps` steps, and reads `repeated` steps' worth from memory a second time."""
        resident = min(2**16 // (self.registers * THREADS), (gpu.shared_bytes + 1024) // (self.room(steps) + 1024))
        each = blocks / gpu.multiprocessors
        together, waves = min(resident, math.ceil(each)), max(each / resident, 1)
        busiest = math.ceil(each) if each <= resident else max(each + 0.3 * resident, math.ceil(each))
        busy = (blended(SOFTNESS, *self.cycles) * steps + self.setup) * busiest / CLOCK
        busy *= 1 + 0.7 / together  # one warp alone cannot keep a scheduler busy
        again = steps * self.halo * CACHED + repeated * self.fresh + 4 * self.partial
        memory = (self.needed + blocks * again) / gpu.bandwidth
        # Multiprocessors get unequal shares of memory's speed. Many short blocks even that out.
        memory *= 1.08 + 0.9 * (busiest / max(each, 1) - 1) if waves == 1 else 1 + 0.25 / waves
        waiting = (LATENCY * (1 + steps / self.ahead / 1.5) + 2 * self.setup / CLOCK) * math.ceil(waves)
        return LAUNCH_COST + LATENCY + blended(SOFTNESS, busy, memory, waiting)

    def chunkings(self, gpu: Gpu, blocks: int, whole: int, lag: float, overlap: float) -> list[tuple[float, int]]:
        """The time and the steps of each way to cut up `whole` steps. Every chunk takes `lag` more, and reads
        `overlap` steps' worth that the next one has long since read."""
        counts = [*(cdiv(whole, steps) for steps in LENGTHS), 1, 2, 3, 4, 6]
        cuts = [(cdiv(whole, steps), steps) for steps in distinct(cdiv(whole, count) for count in counts)]
        return sorted((self.time(gpu, blocks * n, steps + lag, overlap * (n - 1) / n), steps) for n, steps in cuts)
