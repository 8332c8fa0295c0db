"""Cuts a window into the blocks of overlap-save.

A block's circular convolution with the filter is right wherever it has not wrapped round, and that part is kept. Blocks
that follow one another along the first axis form a run, which is transformed in one call.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ..problem import cdiv
from ..problem.views import Shape
from .costs import Rates
from .records import Window

FEWEST_STEPS, EDGE_STEPS, STEPS_A_RUN = 7, 3, 7  # operations on arrays
COPIES = 3  # of each block: in, the product, and out
ODD_FACTORS = sorted(3**a * 5**b for a in range(4) for b in range(3) if 3**a * 5**b < 128)


class Cut(NamedTuple):
    """Along one axis, block j starts at input `origin` + j * `step`, and has `step` outputs from its `kept` on."""

    block: int
    blocks: int
    step: int
    origin: int
    kept: int


def fast_length(least: int) -> int:
    """The shortest multiple of four whose other factors are a few threes and fives, which every FFT does well."""
    return min(odd << max((cdiv(least, odd) - 1).bit_length(), 2) for odd in ODD_FACTORS)


def cuts_of(size: int, taps: int, start: int, out: int, last: bool) -> list[Cut]:
    """One block for the whole axis, where the wrap may land on outputs that are not wanted; then shorter ones."""
    whole = fast_length(max(start + out, size + taps - 1 - start))
    lengths = [odd << shift for shift in range(3, whole.bit_length()) for odd in (1, 3)]
    lengths = [n for n in lengths if 1.2 * taps <= n < whole] + [1] * (taps == 1 and not last)
    blocks = (Cut(n, cdiv(out, n - taps + 1), n - taps + 1, start - taps + 1, taps - 1) for n in lengths)
    return [Cut(whole, 1, out, 0, start), *blocks]


class Tiling(NamedTuple):
    cuts: tuple[Cut, ...]
    itemsize: int
    rates: Rates

    @property
    def block(self) -> Shape:
        return tuple(cut.block for cut in self.cuts)

    @property
    def run_length(self) -> int:
        """In blocks; the runs along an axis are made about equal."""
        count, most = self.cuts[0].blocks, max(self.rates.run_bytes // (math.prod(self.block) * self.itemsize), 1)
        return cdiv(count, cdiv(count, most))

    def runs(self) -> Iterator[tuple[Shape, int]]:
        """The index of each run's first block along every axis, and its length."""
        count, length = self.cuts[0].blocks, self.run_length
        for index in itertools.product(range(0, count, length), *(range(cut.blocks) for cut in self.cuts[1:])):
            yield index, min(length, count - index[0])

    def work(self) -> float:
        """Microseconds of one thread, or of the GPU."""
        rates, elements, blocks = self.rates, math.prod(self.block), math.prod(cut.blocks for cut in self.cuts)
        transforms = (2 * blocks + 1) * rates.transform(self.block, self.itemsize)
        row = self.block[-1] * self.itemsize
        return transforms + COPIES * blocks * elements * self.itemsize * (1 + rates.row_bytes / row) / rates.bandwidth

    def cost(self) -> float:
        if self.rates.fused:
            return self.rates.total(FEWEST_STEPS, self.work())
        runs = math.prod(cut.blocks for cut in self.cuts[1:]) * cdiv(self.cuts[0].blocks, self.run_length)
        steps = FEWEST_STEPS + EDGE_STEPS * (self.cuts[0].blocks > 1) + STEPS_A_RUN * runs
        return self.rates.total(steps, self.work())


def cheapest(window: Window, itemsize: int, rates: Rates) -> Tiling:
    """Improves one axis at a time, from one block for everything and from blocks of about four filters."""
    rank = len(window.sizes)
    choices = [cuts_of(*axis, last=i == rank - 1) for i, axis in enumerate(zip(*window[:4]))]

    def improved(cuts: tuple[Cut, ...]) -> Tiling:
        best = Tiling(cuts, itemsize, rates)
        for axis in [*range(rank)] * min(rank, 2):
            tried = (best._replace(cuts=(*best.cuts[:axis], cut, *best.cuts[axis + 1 :])) for cut in choices[axis])
            best = min(tried, key=Tiling.cost)
        return best

    whole = tuple(cuts[0] for cuts in choices)
    small = tuple(min(cuts, key=lambda cut: abs(cut.block - 4 * k)) for cuts, k in zip(choices, window.taps))
    return min(map(improved, (whole, small)), key=Tiling.cost)
