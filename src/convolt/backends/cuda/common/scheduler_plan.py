"""The arguments of `scheduler_kernel`, and the workspace of a split sum."""

import math
from collections.abc import Sequence

from ....problem import View, cdiv, round_up, temporary
from .integers import divisor
from .scheduler_kernel import SplitK, TileScheduler

BAND_COLUMNS = 2048  # of the tile scheduler's bands, at most
PARTIALS_STAGGER = 448  # elements between the parts of a split sum, so that they fall in different cache sets


def tile_scheduler(m_blocks: int, n_blocks: int, block_n: int, num_tiles: int, split_k: SplitK | None) -> TileScheduler:
    band = cdiv(n_blocks, math.ceil(n_blocks * block_n / BAND_COLUMNS))
    last_band_n = n_blocks // band * band
    sizes = m_blocks * n_blocks, m_blocks, band, max(n_blocks - last_band_n, 1)
    tiles_per_batch, num_m_blocks, whole, last = map(divisor, sizes)
    return TileScheduler(
        num_tiles, tiles_per_batch, num_m_blocks, whole, last, last_band_n * m_blocks, last_band_n, split_k
    )


def partials(result: View, splits: int, order: Sequence[int] | None = None) -> View:
    """Room for the parts of a split sum, each dense in `order`, along a last axis."""
    one = temporary("partials", result.shape, "float32", order)
    pitch = round_up(one.size, 64) + PARTIALS_STAGGER
    room = temporary("partials", (splits * pitch,), "float32")
    return room.restrided((*one.shape, splits), (*one.strides, pitch))
