"""The mainloop policy of wgrad with x in registers: for TF32, for channels-first arrays, and for thin strided layers.

A k-block is one patch of dy's pixels, with the patch of x that it meets, each loaded once and in its own layout.
A tile's rows are taps and input channels, which threads gather from that patch (see `fragments_kernel`). Its columns
are output channels, and where dy's rows can be stacked, the taps along the patch's height too.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.integers import divide
from .fragments_kernel import row_coords
from .pipeline_kernel import Producer, TileCoord, acquire_stage
from .stages_kernel import PipelineState


@dataclass(frozen=True)
class DyPatch:
    """`height` x `width` pixels of `k` channels, for `c` of x. A tile's columns are `stacked` views of it, each one
    row further down.

    It arrives in `num_boxes`, `box_pitch` bytes apart, which follow each other along dy's contiguous axis.
    """

    height: int
    width: int
    c: int
    k: int
    stacked: int
    num_boxes: int
    box_pitch: int


class RsWgradParams(NamedTuple):
    """A batch index counts (group, k slab, c slab, third tap) and a k-block (outer, down, across, third). The geometry
    of x is along the last two of the former's axes, and w."""

    tile_counts: tuple[Any, ...]  # k slabs, c slabs, third taps that have tiles of their own
    patch_counts: tuple[Any, ...]  # third, down, across
    num_k_blocks: int
    strides: tuple[int, ...]
    befores: tuple[int, ...]
    third_dilation: int
    dy_halo: int  # rows above the patch
    c: int
    k: int
    patch: Any  # a constant `DyPatch`


class RsWgradTile(NamedTuple):
    num_k_blocks: Any
    full_k_blocks: Any
    group: Any
    k: Any
    c: Any
    third_tap: Any
    m: Any


@gluon.jit
def get_tile(params: RsWgradParams, coord: TileCoord, C: tl.constexpr) -> RsWgradTile:
    rest, third_tap = divide(coord.batch, params.tile_counts[2])
    rest, c_slab = divide(rest, params.tile_counts[1])
    group, k_slab = divide(rest, params.tile_counts[0])
    k, c = k_slab * params.patch.k, c_slab * C.a.channels
    return RsWgradTile(params.num_k_blocks, params.num_k_blocks, group, k, c, third_tap, coord.m)


@gluon.jit
def load_tile(
    params: RsWgradParams,
    tile: RsWgradTile,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    maps: tl.tuple,
    state: PipelineState,
    producer: Producer,
    C: tl.constexpr,
) -> PipelineState:
    """The maps are (outer, third, down, w, channels), or for a channels-first array end in (channels, w)."""
    c, k = tile.group * params.c + tile.c, tile.group * params.k + tile.k
    third_shift = tile.third_tap * params.third_dilation - params.befores[0]
    for k_block in range(k_begin, k_end):
        rest, third = divide(k_block, params.patch_counts[0])
        rest, left = divide(rest, params.patch_counts[2])
        outer, top = divide(rest, params.patch_counts[1])
        top, left = top * params.patch.height, left * params.patch.width
        stage, full_barrier, state = acquire_stage(state, producer, C)
        x_row = outer, third * params.strides[0] + third_shift, top * params.strides[1] - params.befores[1]
        x_left = left * params.strides[2] - params.befores[2]
        for i in tl.static_range(tl.constexpr(C.a.channels // C.a.box_channels)):
            inner = (x_left, c + i * C.a.box_channels) if C.a.channels_last else (c, x_left)
            ptx.tma_load(maps[0], x_row + inner, stage + i * C.a.box_pitch, full_barrier)
        for i in tl.static_range(tl.constexpr(params.patch.num_boxes)):
            inner = (left, k + i * C.b.slab) if C.b.transposed else (k, left + i * C.b.slab)
            to = stage + C.a.nbytes + i * params.patch.box_pitch
            ptx.tma_load(maps[1], (outer, third, top - params.dy_halo) + inner, to, full_barrier)
    return state


@gluon.jit
def output_coords(
    params: RsWgradParams, tile: RsWgradTile, row: tl.tensor, column: tl.tensor, within: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """(group, third tap, tap down, tap along, c, k). dy shifted down meets an earlier tap, so those count backwards."""
    third, down, along, c = row_coords(tile.m + row, C)
    down += params.patch.stacked - 1 - column // params.patch.k
    c, k = tile.c + c, tile.k + column % params.patch.k + within
    exists = (tile.m + row < C.a.num_rows) & (c < params.c) & (k < params.k)
    return (tile.group, tile.third_tap + third, down, along, c, k), exists
