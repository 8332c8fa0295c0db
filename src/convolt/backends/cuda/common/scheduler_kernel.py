"""The order in which the blocks of a persistent kernel take their tiles."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from .integers import divide


class SplitK(NamedTuple):
    """The tiles repeat for each part of the sum, `k_blocks` long, whose results lie `pitch` elements apart."""

    num_tiles: Any
    k_blocks: int
    pitch: int


class TileScheduler(NamedTuple):
    """A kernel argument. Clusters take turns at `num_tiles` tiles of (batch, m, n), rasterised in bands `band` tiles
    wide so that L2 serves both operands. A batch's tiles from `last_band_start` on are in the narrower `last_band`,
    which begins at n-block `last_band_n`."""

    num_tiles: int
    tiles_per_batch: Any
    num_m_blocks: Any
    band: Any
    last_band: Any
    last_band_start: int
    last_band_n: int
    split_k: SplitK | None
    statistics: Any = None  # the `StatisticsSchedule` of a kernel that takes them
    run: int | None = None  # the k-blocks in each run of a long sum: see `accumulation`


@gluon.jit
def tile_at(scheduler: TileScheduler, index: tl.tensor) -> tl.tuple:
    """Which part of a split sum the tile with this index is, and its batch, m-block and n-block."""
    split = 0
    if scheduler.split_k is not None:
        split, index = divide(index, scheduler.split_k.num_tiles)
    batch, index = divide(index, scheduler.tiles_per_batch)
    if index < scheduler.last_band_start:
        rest, n_block = divide(index, scheduler.band)
        band, m_block = divide(rest, scheduler.num_m_blocks)
        n_block += band * scheduler.band.size
    else:
        m_block, n_block = divide(index - scheduler.last_band_start, scheduler.last_band)
        n_block += scheduler.last_band_n
    return split, batch, m_block, n_block


@gluon.jit
def k_range(scheduler: TileScheduler, split: tl.tensor, num_k_blocks: tl.tensor) -> tl.tuple:
    """The first k-block of a part of the sum, and the one after its last."""
    k_begin, k_end = split, num_k_blocks
    if scheduler.split_k is not None:
        k_begin = split * scheduler.split_k.k_blocks
        k_end = tl.minimum(k_begin + scheduler.split_k.k_blocks, k_end)
    return k_begin, k_end
