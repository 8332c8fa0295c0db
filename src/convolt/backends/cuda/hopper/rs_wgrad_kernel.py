"""The mainloop policy of wgrad with x in registers: for TF32, for channels-first arrays, and for thin strided layers.

A k-block is one patch of dy's pixels, with the patch of x that it meets, each loaded once and in its own layout.
A tile's rows are taps and input channels, which threads gather from that patch (see `fragments_kernel`). Its columns
are output channels, and where dy's rows can be stacked, the taps along the patch's height too.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ....problem import ITEMSIZE
from ..common import ptx
from ..common.integers import divide
from .fragments_kernel import multiply_stages
from .pipeline_kernel import Producer, TileCoord, acquire_stage
from .stages_kernel import PipelineState


@dataclass(frozen=True)
class PatchLayout:
    """Rows count (three `taps`, `channels`), and k runs along the pixels. All steps are in bytes.

    Channels come in boxes of `box_channels`, `box_pitch` apart. A channels-last box has rows of `swizzle` bytes, and a
    channels-first one has 16 for no swizzle, and `lead` bytes before its first pixel. `k_offsets` and `nbytes` are as
    in `SmemLayout`. With `transposes_dy`, the other operand arrives channels-last and is turned before it is used.
    """

    transposed: ClassVar[bool] = False
    descriptor: ClassVar[int] = 0  # fragments need none

    dtype: str
    taps: tuple[int, ...]
    channels: int
    tap_steps: tuple[int, ...]
    channel_step: int
    pixel_step: int
    box_channels: int
    box_pitch: int
    swizzle: int
    lead: int
    k_offsets: tuple[int, ...]
    nbytes: int
    transposes_dy: bool

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def num_rows(self) -> int:
        return self.taps[0] * self.taps[1] * self.taps[2] * self.channels

    @property
    def channels_last(self) -> bool:
        return self.swizzle > 16

    @property
    def by_matrices(self) -> bool:
        """Whether `ldmatrix` can load it."""
        return self.channels_last and self.itemsize == 2

    @property
    def shuffles(self) -> bool:
        """The swizzle moves four neighbouring pixels within half a line, so a warp's 8 rows take from both halves."""
        return self.itemsize == 4 and self.swizzle == 128 and self.pixel_step % 256 != 0


@dataclass(frozen=True)
class DyPatch:
    """`height` x `width` pixels of `k` channels, for `c` of x. A tile's columns are `stacked` views of it, each one
    row further down.

    It arrives in boxes, `box_pitch` bytes apart, whose `corners` are (row, pixel, channel).
    """

    height: int
    width: int
    c: int
    k: int
    stacked: int
    corners: tuple[tuple[int, int, int], ...]
    box_pitch: int


class RsWgradParams(NamedTuple):
    """A batch index counts (group, k slab, c slab, third tap) and a patch (outer, third, down, across). The geometry
    of x is along the last three. The parts of a split sum take turns at the patches, so that all multiprocessors sweep
    memory together and share their halos in L2."""

    tile_counts: tuple[Any, ...]  # k slabs, c slabs, third taps that have tiles of their own
    patch_counts: tuple[Any, ...]  # third, down, across
    num_k_blocks: int  # in all the parts, which may pass the last patch
    splits: int
    split_k_blocks: Any
    interleaved: int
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
        split, turn = divide(k_block, params.split_k_blocks)
        rest, left = divide(turn * params.splits + split, params.patch_counts[2])
        rest, top = divide(rest, params.patch_counts[1])
        outer, third = divide(rest, params.patch_counts[0])
        if params.interleaved == 0:  # EXPERIMENT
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
        for i in tl.static_range(tl.constexpr(len(params.patch.corners))):
            along, channel = left + params.patch.corners[i][1], k + params.patch.corners[i][2]
            inner = (along, channel) if C.b.transposed or C.a.transposes_dy else (channel, along)
            at = (outer, third, top + params.patch.corners[i][0] - params.dy_halo) + inner
            ptx.tma_load(maps[1], at, stage + C.a.nbytes + i * params.patch.box_pitch, full_barrier)
    return state


@gluon.jit
def _row_coords(row: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A row's three taps and its channel."""
    row = row.to(tl.uint32)
    if C.a.shuffles:
        row = row & 0xFFFFFFEB | (row & 4) << 2 | (row & 16) >> 2  # bits 2 and 4 change places
    tap, channel = (row // C.a.channels).to(tl.int32), (row % C.a.channels).to(tl.int32)
    return tap // (C.a.taps[1] * C.a.taps[2]), tap // C.a.taps[2] % C.a.taps[1], tap % C.a.taps[2], channel


@gluon.jit
def _row_offset(row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Rows past the last, whose sums are not stored, read the first."""
    at = _row_coords(tl.where(row < C.a.num_rows, row, 0), C)
    offset = at[3] // C.a.box_channels * C.a.box_pitch + at[3] % C.a.box_channels * C.a.channel_step + C.a.lead
    return offset + at[0] * C.a.tap_steps[0] + at[1] * C.a.tap_steps[1] + at[2] * C.a.tap_steps[2]


@gluon.jit
def _fragment_offsets(first_row: tl.tensor, ctx: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """For each 64 rows from `first_row` on, where in a stage this thread's loads start."""
    lane, offsets = ctx.lane, ()
    for m in tl.static_range(tl.constexpr(C.m_tiles)):
        row = first_row + 64 * m + 16 * ctx.warp
        if C.a.by_matrices:  # a lane points to one pixel's 8 channels
            offsets = offsets + ((_row_offset(row + (lane & 8), C) + ((lane & 7) + (lane >> 4) * 8) * C.a.pixel_step,),)
        else:  # it has two rows, and in each the pixels of one register
            row, along = row + (lane >> 2), (lane & 3) * (4 // C.a.itemsize * C.a.pixel_step)
            offsets = offsets + ((_row_offset(row, C) + along, _row_offset(row + 8, C) + along),)
    return offsets


@gluon.jit
def _shifted(address: tl.tensor, SHIFT: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Whole periods of the swizzle are left to the load's own offset."""
    return ptx.swizzled(address + SHIFT % (8 * C.a.swizzle), C.a.swizzle) + (SHIFT - SHIFT % (8 * C.a.swizzle))


@gluon.jit
def _load_fragment(
    stage: tl.tensor, offsets: tl.tuple, lane: tl.tensor, K_STEP: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """One wgmma's four registers: both rows in the first half of k, and then in the second."""
    if C.a.by_matrices:
        fragment = ptx.load_matrices(_shifted(stage + offsets[0], C.a.k_offsets[K_STEP], C), True)
    else:
        fragment = ()
        for i in tl.static_range(4):
            at = _shifted(
                stage + offsets[i % 2], C.a.k_offsets[K_STEP] + i // 2 * (16 // C.a.itemsize) * C.a.pixel_step, C
            )
            if C.a.itemsize == 4:
                fragment = fragment + ptx.load_shared(at, 4)
            else:
                pair = ptx.load_shared(at, 2) + ptx.load_shared(at + C.a.pixel_step, 2)
                fragment = fragment + (ptx.joined(pair[0], pair[1]),)
    return fragment


@gluon.jit
def _transpose_dy(b: tl.tensor, ctx: tl.tuple, C: tl.constexpr) -> None:
    """wgmma takes TF32 only with the pixels contiguous. Each box, of one row of pixels by a line of channels, passes
    through one warp's registers and back to its own place."""
    if C.a.transposes_dy:
        BOX: tl.constexpr = C.b.slab * 128
        QUADS: tl.constexpr = C.b.slab // 4  # of pixels
        for box in range(b + (4 * ctx.consumer + ctx.warp) * BOX, b + C.b.nbytes, 4 * C.num_consumers * BOX):
            loaded = ()
            for quad in tl.static_range(QUADS):
                for i in tl.static_range(4):
                    at = box + (4 * quad + (ctx.lane & 3)) * 128 + 4 * _spread_channel(i, ctx.lane >> 2)
                    loaded = loaded + ptx.load_shared(ptx.swizzled(at, 128), 4)
            ptx.effect("bar.warp.sync -1;")  # for the other lanes' loads
            row = box + _spread_channel(ctx.lane >> 3, ctx.lane & 7) * C.b.swizzle
            for quad in tl.static_range(QUADS):
                ptx.store_matrices(ptx.swizzled(row + 16 * quad, C.b.swizzle), ptx.part(loaded, 4 * quad, 4), False)
        ptx.effect("fence.proxy.async.shared::cta;")  # shows the writes to wgmma
        ptx.sync(1, 128 * C.num_consumers)  # every warpgroup multiplies by all of dy


@gluon.jit
def _spread_channel(matrix: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Which of 32 channels is this row of one of four matrices. Its halves lie so that no banks collide either way."""
    return 4 * (matrix ^ (row >> 2) * 5) + (row & 3)


@gluon.jit
def sum_run(
    acc: tl.tuple,
    stage_acc: tl.tuple,
    state: PipelineState,
    tile: RsWgradTile,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    ctx: tl.tuple,
    C: tl.constexpr,
) -> tl.tuple:
    offsets = _fragment_offsets(tile.m + ctx.consumer * C.m_tiles * 64, ctx, C)
    acc, state = multiply_stages(acc, state, k_end - k_begin, offsets, ctx, C, _load_fragment, _transpose_dy)
    return acc, stage_acc, state


@gluon.jit
def output_coords(
    params: RsWgradParams, tile: RsWgradTile, row: tl.tensor, column: tl.tensor, within: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """(group, third tap, tap down, tap along, c, k). dy shifted down meets an earlier tap, so those count backwards."""
    third, down, along, c = _row_coords(tile.m + row, C)
    down += params.patch.stacked - 1 - column // params.patch.k
    c, k = tile.c + c, tile.k + column % params.patch.k + within
    exists = (tile.m + row < C.a.num_rows) & (c < params.c) & (k < params.k)
    return (tile.group, tile.third_tap + third, down, along, c, k), exists
