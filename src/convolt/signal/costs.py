"""How long the array libraries take. Times are in microseconds."""

import math
from typing import NamedTuple


class Rates(NamedTuple):
    """Of one library on one kind of device, for one thread."""

    step: float  # the host's time for one operation on arrays
    bandwidth: float  # bytes of an array that one elementwise operation gets through
    butterflies: float  # bytes, times log2 of the block, that a transform gets through
    cached_bytes: float  # of a block; each doubling past this slows a transform by `spill`
    spill: float
    run_bytes: int  # of the blocks that are transformed in one call
    threads: int = 1  # that convolt spreads the work over
    thread_worth: float = math.inf  # work that repays one more thread
    waits: bool = True  # whether the host waits for each operation, and so adds its time

    def total(self, steps: float, work: float) -> float:
        host = steps * self.step
        work /= min(self.threads, max(work / self.thread_worth, 1))
        return host + work if self.waits else max(host, work) + 0.3 * min(host, work)

    def passes(self, elements: int, itemsize: int) -> float:
        """One elementwise operation."""
        return self.step + elements * itemsize / self.bandwidth

    def transform(self, block_elements: int, itemsize: int) -> float:
        nbytes = block_elements * itemsize
        slowdown = 1 + self.spill * max(math.log2(nbytes / self.cached_bytes), 0)
        return nbytes * max(math.log2(block_elements), 8) * slowdown / self.butterflies


CUDA = Rates(9, 1.1e6, 14e6, 2**16, 0.2, 2**28, waits=False)
