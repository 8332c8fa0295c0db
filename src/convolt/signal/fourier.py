"""Overlap-save, over the array library's own FFT."""

import math
import re

from ..backends.cpu.threads import allowed
from ..problem.views import Shape
from . import fourier_cuda, tiling
from .parallel import spread
from .records import Array, Method, Place, Run, Window, box
from .tiling import Cut, Tiling

# The error of a convolution by FFTs of N points is under this * log2(N) * u * |x|_2 * |w|_2, for a unit roundoff u.
# A level of butterflies adds about 5 u in each of three transforms; the factor of two is for other radices.
ERROR_FACTOR = 32
CUFFT_RANK = 3


def least_cost(window: Window, place: Place) -> float:
    """What no tiling beats, so that short filters need no search."""
    rates = place.library.rates(place)
    return rates.total(tiling.FEWEST_STEPS, tiling.COPIES * 4 * math.prod(window.outs) / rates.bandwidth)


def fourier(window: Window, dtype: str, place: Place, checked: bool = False) -> Method:
    """If `checked`, the result is None unless all of it is finite."""
    rates = place.library.rates(place)
    rates = rates._replace(fused=rates.fused and len(window.sizes) <= CUFFT_RANK)
    tiles = tiling.cheapest(window, int(re.sub(r"\D", "", dtype)) // 8, rates)
    if fourier_cuda.serves(tiles):
        run = fourier_cuda.overlap_save(window, tiles, dtype, place, checked)
    else:
        run = _in_runs(window, tiles, place, checked)
    points = math.prod(tiles.block)
    norms = math.sqrt(points * math.prod(window.taps))  # |x|_2 * |w|_2 where no element is over 1
    unit_bits = 53 if dtype == "float64" else 0
    return Method(run, tiles.cost(), math.floor(unit_bits - math.log2(2 * ERROR_FACTOR * math.log2(points) * norms)))


def _in_runs(window: Window, tiles: Tiling, place: Place, checked: bool) -> Run:
    library, cuts, block = place.library, tiles.cuts, tiles.block
    kept = box(tuple(cut.kept for cut in cuts), tuple(cut.step for cut in cuts))
    useful = tiles.rates.useful_threads(tiles.work())
    is_whole = all(cut.blocks == 1 and cut.origin == 0 and n <= cut.block for cut, n in zip(cuts, window.sizes))
    corner = (0, *map(slice, window.outs))

    def run(x: Array, w: Array) -> Array:
        threads = useful if place.asked or useful == 1 else min(useful, allowed())
        with library.quietly():
            filtered = library.circular(library.flip(w) if window.reversed else w, block, kept, threads)
            y = library.empty(window.outs, x)
            if is_whole:  # the library pads x, and can skip the rows that are all padding
                y[...] = filtered(x[None], threads)[corner]
                return y if not checked or library.is_finite(y) else None
            runs = list(tiles.runs())

            def solve(index: Shape, count: int) -> bool:
                blocks = _gathered(library, x, cuts, index, count)
                written = _scatter(filtered(blocks, max(threads // len(runs), 1)), y, cuts, index)
                return not checked or library.is_finite(written)

            return y if all(spread(solve, runs, threads)) else None

    return run


def _overlap(cut: Cut, index: int, size: int) -> tuple[slice, slice]:
    """Where a block meets the input: in the input, and in the block."""
    first = cut.origin + index * cut.step
    low = max(first, 0)
    high = max(min(first + cut.block, size), low)
    return slice(low, high), slice(low - first, high - first)


def _gathered(library: Array, x: Array, cuts: tuple[Cut, ...], index: Shape, count: int) -> Array:
    """A run of blocks, with zeros where they pass the input. Those inside it along the first axis move together."""
    cut, first, size = cuts[0], index[0], x.shape[0]
    others = [_overlap(*axis) for axis in zip(cuts[1:], index[1:], x.shape[1:])]
    blocks = library.blank_blocks((count, *(cut.block for cut in cuts)), x)
    source, target = x[(slice(None), *(pair[0] for pair in others))], blocks[(..., *(pair[1] for pair in others))]
    low = min(max(-(cut.origin // cut.step) - first, 0), count)
    high = max(min((size - cut.block - cut.origin) // cut.step + 1 - first, count), low)
    if low < high:
        inside = source[cut.origin + (first + low) * cut.step :]
        target[low:high] = library.sliding(inside, high - low, cut.block, cut.step)
    for j in *range(low), *range(high, count):
        read, written = _overlap(cut, first + j, size)
        target[j, written] = source[read]
    return blocks


def _scatter(parts: Array, y: Array, cuts: tuple[Cut, ...], index: Shape) -> Array:
    """Store the kept parts of a run's blocks, as far as the result goes. Returns what was written."""
    count, step, *others = parts.shape
    target = y[box(tuple(i * cut.step for i, cut in zip(index, cuts)), (count * step, *others))]
    parts = parts[(..., *map(slice, target.shape[1:]))]
    whole, rest = divmod(target.shape[0], step)
    if whole:
        target[: whole * step].reshape(whole, step, *target.shape[1:])[...] = parts[:whole]  # a split axis is a view
    if rest:
        target[whole * step :] = parts[whole, :rest]
    return target
