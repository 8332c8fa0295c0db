"""The mainloop policy of wgrad for thin layers: a patch of x and one of dy are loaded once for a plane of taps.

A k-block is one patch of pixels. Shifted views of the x patch, one for each tap along w, are stacked to fill a
tile's rows, and shifted views of the dy patch, one for each tap along the patch's height, are its columns. So few
channels still fill a wgmma, and a 3 x 3 filter loads a ninth of what im2col would, plus the halo. Taps of the third
axis, and further channels, go to other tiles. Small groups share a tile, of which only the diagonal blocks are kept.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.integers import divide
from .pipeline_kernel import Producer, TileCoord, acquire_stage
from .stages_kernel import PipelineState


@dataclass(frozen=True)
class PatchShape:
    """`axes` names which of (batch, d, h) is the outer axis, the third and the height. With their halos, x's box is
    `x_width` wide and dy's is `dy_height` high. A tile takes `c` and `k` channels, from `merged` groups."""

    axes: tuple[int, ...]
    height: int
    width: int
    x_width: int
    dy_height: int
    c: int
    k: int
    merged: int


class HaloWgradParams(NamedTuple):
    """A batch index counts (merged group, k slab, c slab, third tap) and a k-block (outer, down, across, third), so
    that tiles of neighbouring third taps read the same x at nearly the same time."""

    tile_counts: tuple[Any, ...]  # k slabs, c slabs, third taps
    patch_counts: tuple[Any, ...]  # third, down, across
    num_k_blocks: int
    third: tuple[int, ...]  # stride, dilation, padding
    dy_halo: int  # rows above the patch
    along: tuple[int, ...]  # dilation, padding
    groups: int
    taps: tuple[int, ...]  # down, along
    c: Any  # constant, as are the rest
    k: Any
    patch: Any


class HaloWgradTile(NamedTuple):
    num_k_blocks: Any
    full_k_blocks: Any
    group: Any
    k: Any
    c: Any
    third_tap: Any
    first_tap: Any


@gluon.jit
def get_tile(params: HaloWgradParams, coord: TileCoord, C: tl.constexpr) -> HaloWgradTile:
    rest, third_tap = divide(coord.batch, params.tile_counts[2])
    rest, c_slab = divide(rest, params.tile_counts[1])
    group, k_slab = divide(rest, params.tile_counts[0])
    group, k, c = group * params.patch.merged, k_slab * params.patch.k, c_slab * params.patch.c
    return HaloWgradTile(params.num_k_blocks, params.num_k_blocks, group, k, c, third_tap, coord.m // params.patch.c)


@gluon.jit
def load_tile(
    params: HaloWgradParams,
    tile: HaloWgradTile,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    maps: tl.tuple,
    state: PipelineState,
    producer: Producer,
    C: tl.constexpr,
) -> PipelineState:
    c, k = tile.group * params.c + tile.c, tile.group * params.k + tile.k
    third_shift = tile.third_tap * params.third[1] - params.third[2]
    w_shift = tile.first_tap * params.along[0] - params.along[1]
    for k_block in range(k_begin, k_end):
        rest, third = divide(k_block, params.patch_counts[0])
        rest, left = divide(rest, params.patch_counts[2])
        outer, top = divide(rest, params.patch_counts[1])
        top, left = top * params.patch.height, left * params.patch.width
        stage, full_barrier, state = acquire_stage(state, producer, C)
        for piece in tl.static_range(tl.constexpr(C.pieces)):
            a = stage + piece * C.piece_bytes
            x_at = outer, third * params.third[0] + third_shift, top, left + w_shift, c
            ptx.tma_load(maps[2 * piece], x_at, a, full_barrier)
            dy_at = outer, third, top - params.dy_halo, left, k
            ptx.tma_load(maps[2 * piece + 1], dy_at, a + C.a.nbytes, full_barrier)
    return state


@gluon.jit
def output_coords(
    params: HaloWgradParams, tile: HaloWgradTile, row: tl.tensor, column: tl.tensor, within: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """(group, third tap, tap down, tap along, c, k). dy shifted down meets an earlier tap, so those count backwards."""
    c = (tile.c + (row & (params.patch.c - 1))).to(tl.uint32)
    k = (tile.k + column % params.patch.k + within).to(tl.uint32)
    member, tap = (c // params.c).to(tl.int32), tile.first_tap + row // params.patch.c
    group = tile.group + member
    exists = (member == (k // params.k).to(tl.int32)) & (member < params.patch.merged) & (group < params.groups)
    taps = tile.third_tap, params.taps[0] - 1 - column // params.patch.k, tap
    channels = (c % params.c).to(tl.int32), (k % params.k).to(tl.int32)
    return (group,) + taps + channels, exists & (tap < params.taps[1])
