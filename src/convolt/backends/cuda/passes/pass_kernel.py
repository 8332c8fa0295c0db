"""What every generated pass shares: a block's place, and the partial sums and statistics that it leaves.

A tile is `block_p` pixels by `block_c` channels. A block keeps to one tile of channels in one sample and walks down a
run of pixels, so whatever depends on the channel alone is computed once, and sums stay in registers until the end.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.pdl import pdl_wait


class Grid(NamedTuple):
    """A kernel argument. Channels and pixels are counted in vectors, so that the compiler knows of their alignment."""

    channels: int
    pixels: Any  # of one sample; of the whole batch where that is walked as one
    samples: int
    tiles_c: int
    parts: int  # blocks that share a sample's tile of channels
    steps: int  # tiles that one block takes


@triton.jit
def locate(grid: Grid, BLOCK_C: tl.constexpr, BACKWARDS: tl.constexpr, PDL: tl.constexpr) -> tl.tuple:
    """A block's sample, channels and part. Going `BACKWARDS`, it starts with what the kernel before left in the L2."""
    block = tl.num_programs(0) - 1 - tl.program_id(0) if BACKWARDS else tl.program_id(0)
    rest = block // grid.tiles_c
    c = block % grid.tiles_c * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    pdl_wait(PDL)
    return (rest // grid.parts).to(tl.int64), c, rest % grid.parts


@triton.jit
def _slot(grid: Grid, n: tl.tensor, c: tl.tensor, part: tl.tensor) -> tl.tensor:
    """Partial results are (channels, samples, parts)."""
    return (c.to(tl.int64) * grid.samples + n) * grid.parts + part


@triton.jit
def store_sums(partials: tl.tensor, acc: tl.tensor, grid: Grid, place: tl.tuple, real: tl.tensor) -> None:
    tl.store(partials + _slot(grid, place[0], place[1], place[2]), tl.sum(acc, 0, keep_dims=True), real)


@triton.jit
def welford(state: tl.tuple, x: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Each element of the tile has its own count, mean and squares about that mean, so a large mean costs no digits."""
    count = state[0] + live.to(tl.float32)
    before = tl.where(live, x - state[1], 0.0)
    step = before * (1 / tl.maximum(count, 1.0))
    return count, state[1] + step, state[2] + before * (before - step)


@triton.jit
def store_moments(pieces: tl.tensor, state: tl.tuple, grid: Grid, place: tl.tuple, real: tl.tensor) -> None:
    """One piece, of (count, mean, squares, unused), for each channel."""
    counts = tl.broadcast_to(state[0], state[1].shape)
    count = tl.sum(counts, 0, keep_dims=True)
    pivot = tl.max(tl.where(counts > 0, state[1], -float("inf")), 0, keep_dims=True)  # so a constant's mean is exact
    mean = pivot + tl.sum(counts * (state[1] - pivot), 0, keep_dims=True) / count
    squares = tl.sum(state[2] + counts * (state[1] - mean) * (state[1] - mean), 0, keep_dims=True)
    piece = pieces + 4 * _slot(grid, place[0], place[1], place[2])
    tl.store(piece, count, real)
    tl.store(piece + 1, mean, real)
    tl.store(piece + 2, squares, real)
