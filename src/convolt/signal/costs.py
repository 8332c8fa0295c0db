"""How long the array libraries take. Times are in microseconds."""

import math
from typing import NamedTuple

from ..problem.views import Shape

# What one more thread adds. One that runs Python contends for the GIL all the way; a kernel's only has to be woken.
PYTHON_THREAD, KERNEL_THREAD = 300, 40


class Rates(NamedTuple):
    """Of one library on one kind of device, for one thread."""

    step: float  # the host's time for one operation on arrays
    bandwidth: float  # bytes of an array that one elementwise operation gets through
    butterflies: float  # bytes, times log2 of the block, that a transform gets through
    cached_bytes: float  # of a block; each doubling past this slows a transform by `spill`
    spill: float
    odd_slowdown: float  # of a transform whose length is not a power of two
    run_bytes: int  # of the blocks that are transformed in one call
    row_bytes: int  # that starting a row of a block costs as much as moving
    threads: int = 1  # that convolt spreads the work over
    fused: bool = False  # whether kernels of our own do all but the transforms, while the host goes on

    def useful_threads(self, work: float) -> int:
        return max(min(self.threads, int(math.sqrt(work / PYTHON_THREAD))), 1)

    def total(self, steps: float, work: float) -> float:
        host, threads = steps * self.step, self.useful_threads(work)
        if self.fused:
            return max(host, work) + 0.5 * min(host, work)
        return host + work / threads + PYTHON_THREAD * (threads - 1)

    def passes(self, elements: int, itemsize: int) -> float:
        """One elementwise operation."""
        return self.step + elements * itemsize / self.bandwidth

    def transform(self, block: Shape, itemsize: int) -> float:
        block_elements = math.prod(block)
        nbytes = block_elements * itemsize
        slowdown = 1 + self.spill * max(math.log2(nbytes / self.cached_bytes), 0)
        slowdown *= 1 + self.odd_slowdown * sum(n.bit_count() > 1 for n in block) / len(block)
        return nbytes * max(math.log2(block_elements), 8) * slowdown / self.butterflies


CUDA = Rates(9, 1.2e6, 14e6, 2**16, 0.2, 0.25, 2**28, 256, fused=True)
