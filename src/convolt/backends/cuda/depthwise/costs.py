"""The time estimate that the depthwise kernels share: blocks that each take many equal steps."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ....problem import cdiv, distinct
from ..costs.depthwise import DepthwiseRates
from ..costs.multiprocessor import REGISTERS, blocks_in_shared
from ..costs.overlap import blended
from ..device import Gpu
from ..jit.launch import LAUNCH_COST
from . import block_kernel

THREADS = block_kernel.THREADS.value
WARPS = THREADS // 32
REGISTER_LIMITS = (64, 80, 96, 128, 168, 255)  # each lets one block fewer share a multiprocessor
MOST_PRODUCTS = 2600  # in one step: the loop must fit the instruction cache
TIMED, LENGTHS_TIMED = 10, 3  # configs that are worth timing, and how many of them may differ only in a block's length
LENGTHS = (1, 2, 4, 8, 16, 32, 64)  # of a block, in steps or images


def register_limit(needed: int) -> int | None:
    return next((limit for limit in REGISTER_LIMITS if limit >= needed), None)


def wavefronts(addresses: Sequence[int], nbytes: int) -> int:
    """The cycles that shared memory takes over one access by a warp."""
    lanes = 128 // max(nbytes, 4)  # served at once, by 32 banks of 4 bytes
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
        rates = gpu.rates[DepthwiseRates]
        resident = min(REGISTERS // (self.registers * THREADS), blocks_in_shared(gpu, self.room(steps)))
        each = blocks / gpu.multiprocessors
        together, waves = min(resident, math.ceil(each)), max(each / resident, 1)
        busiest = math.ceil(each) if each <= resident else max(each + rates.tail * resident, math.ceil(each))
        busy = (blended(rates.softness, *self.cycles) * steps + self.setup) * busiest / rates.clock
        busy *= 1 + rates.lone_block / together
        again = steps * self.halo * rates.cached + repeated * self.fresh + rates.partials * self.partial
        memory = (self.needed + blocks * again) / gpu.bandwidth
        if waves == 1:
            memory *= rates.one_wave + rates.imbalance * (busiest / max(each, 1) - 1)
        else:
            memory *= 1 + rates.few_waves / waves
        loading = rates.latency * (1 + steps / self.ahead / rates.latency_overlap)
        waiting = (loading + 2 * self.setup / rates.clock) * math.ceil(waves)
        return LAUNCH_COST + rates.latency + blended(rates.softness, busy, memory, waiting)

    def chunkings(self, gpu: Gpu, blocks: int, whole: int, lag: float, overlap: float) -> list[tuple[float, int]]:
        """The time and the steps of each way to cut up `whole` steps. Every chunk takes `lag` more, and reads
        `overlap` steps' worth that the next one has long since read."""
        counts = [*(cdiv(whole, steps) for steps in LENGTHS), 1, 2, 3, 4, 6]
        cuts = [(cdiv(whole, steps), steps) for steps in distinct(cdiv(whole, count) for count in counts)]
        return sorted((self.time(gpu, blocks * n, steps + lag, overlap * (n - 1) / n), steps) for n, steps in cuts)
