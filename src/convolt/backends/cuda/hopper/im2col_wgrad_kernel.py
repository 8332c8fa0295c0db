"""The mainloop policy of wgrad for wide layers: x's windows, transposed, times dy.

A tile's block_m rows are slabs of input channels, each at a tap of its own, and its block_n columns are output
channels. A k-block is a run of block_k output positions: TMA gathers every slab's windows, and all the slabs share
one copy of dy. Both operands are MN-major, so wgmma transposes them and nothing is copied to do it.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.integers import divide
from ..common.store.coords_kernel import OutputMap, map_output, unflatten
from .im2col_kernel import WindowGrid, window_corner
from .pipeline_kernel import Producer, TileCoord, acquire_stage, load_matrix
from .stages_kernel import PipelineState


class WgradParams(NamedTuple):
    """Rows count (tap, channel), with the channels rounded up to whole slabs: `pitch` divides by that."""

    grid: WindowGrid
    pitch: Any
    taps: tuple[Any, ...]
    last_slab_row: int
    channels: int
    num_k_blocks: int
    output: OutputMap


class WgradTile(NamedTuple):
    num_k_blocks: Any
    full_k_blocks: Any
    group: Any
    m: Any
    n: Any


@gluon.jit
def get_tile(params: WgradParams, coord: TileCoord, C: tl.constexpr) -> WgradTile:
    return WgradTile(params.num_k_blocks, params.num_k_blocks, coord.batch, coord.m, coord.n)


@gluon.jit
def load_tile(
    params: WgradParams,
    tile: WgradTile,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    maps: tl.tuple,
    state: PipelineState,
    producer: Producer,
    C: tl.constexpr,
) -> PipelineState:
    """Producer warps take turns at the slabs. One past the end repeats the last, so a stage's bytes never vary."""
    RANK: tl.constexpr = len(params.grid.strides)
    slabs = ()
    for i in tl.static_range(0, tl.constexpr(C.block_m // C.a.slab), tl.constexpr(C.num_producers)):
        tap, channel = divide(tl.minimum(tile.m + (i + producer.warp) * C.a.slab, params.last_slab_row), params.pitch)
        taps, offsets = unflatten(tap, params.taps), ()
        for axis in tl.static_range(RANK):
            offsets = offsets + (taps[4 - RANK + axis] * params.grid.dilations[axis],)
        slabs = slabs + ((tile.group * params.channels + channel, offsets),)
    for k_block in range(k_begin, k_end):
        k = k_block * C.block_k
        corner = window_corner(params.grid, k)
        stage, full_barrier, state = acquire_stage(state, producer, C)
        for piece in tl.static_range(tl.constexpr(C.pieces)):
            a = stage + piece * C.piece_bytes
            for i in tl.static_range(len(slabs)):
                to = a + (i * C.num_producers + producer.warp) * C.a.slab_stride
                ptx.tma_load(maps[2 * piece], corner + (slabs[i][0],), to, full_barrier, slabs[i][1])
            if producer.warp == C.num_producers - 1:
                b, group = a + C.a.nbytes, (tile.group,)
                load_matrix(maps[2 * piece + 1], group, tile.n, k, b, full_barrier, producer.cluster_rank, C, True)
    return state


@gluon.jit
def output_coords(
    params: WgradParams, tile: WgradTile, row: tl.tensor, column: tl.tensor, within: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    tap, channel = divide(tile.m + row, params.pitch)
    return map_output(params.output, tile.group, (0, 0, tap, channel), tile.n + column, within)
