"""wgmma's first operand from registers ("RS"), which threads gather from a patch of an image in shared memory.

A descriptor can neither transpose TF32, nor shift or stride along the contiguous axis. A thread's loads can, so any
layout, stride and tap is only an address: one for each row of the operand, plus a constant for each step along k.
"""

from dataclasses import dataclass
from typing import ClassVar

import triton.language as tl
from triton.experimental import gluon

from ....problem import ITEMSIZE
from ..common import ptx
from .stages_kernel import PipelineState, advance, consumer_wait, descriptor_address


@dataclass(frozen=True)
class PatchLayout:
    """Rows count (three `taps`, `channels`), and k runs along the pixels. All steps are in bytes.

    Channels come in boxes of `box_channels`, `box_pitch` apart. A channels-last box has rows of `swizzle` bytes, and a
    channels-first one has 16 for no swizzle, and `lead` bytes before its first pixel. `k_offsets` and `nbytes` are as
    in `SmemLayout`.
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


@gluon.jit
def row_coords(row: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A row's three taps and its channel."""
    row = row.to(tl.uint32)
    if C.a.shuffles:
        row = row & 0xFFFFFFEB | (row & 4) << 2 | (row & 16) >> 2  # bits 2 and 4 change places
    tap, channel = (row // C.a.channels).to(tl.int32), (row % C.a.channels).to(tl.int32)
    return tap // (C.a.taps[1] * C.a.taps[2]), tap // C.a.taps[2] % C.a.taps[1], tap % C.a.taps[2], channel


@gluon.jit
def _row_offset(row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Rows past the last, whose sums are not stored, read the first."""
    at = row_coords(tl.where(row < C.a.num_rows, row, 0), C)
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
def _load_fragment(stage: tl.tensor, offsets: tl.tuple, K_STEP: tl.constexpr, C: tl.constexpr) -> tl.tuple:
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
def sum_run(
    acc: tl.tuple,
    stage_acc: tl.tuple,
    state: PipelineState,
    tile: tl.tuple,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    ctx: tl.tuple,
    C: tl.constexpr,
) -> tl.tuple:
    """The pipeline's SUM_RUN. One group of wgmmas runs while the next one's fragments are loaded."""
    STEPS: tl.constexpr = 2 if C.m_tiles == 1 and C.k_steps % 2 == 0 else 1  # along k, in a group
    offsets = _fragment_offsets(tile.m + ctx.consumer * C.m_tiles * 64, ctx, C)
    acc = ptx.filled(len(acc), 0.0)
    for _ in range(k_begin, k_end):
        empty_barrier = consumer_wait(state)
        stage = state.buffers + state.stage * C.stage_bytes
        for first in tl.static_range(0, tl.constexpr(C.k_steps), STEPS):
            fragments = ()
            for i in tl.static_range(STEPS * C.m_tiles):
                fragments = fragments + (_load_fragment(stage, offsets[i % C.m_tiles], first + i // C.m_tiles, C),)
            acc = ptx.wgmma_fence(acc)
            for i in tl.static_range(STEPS * C.m_tiles):
                b_desc = descriptor_address(stage) + C.descriptor_offset(1, first + i // C.m_tiles, C.k_steps)
                sums = ptx.part(acc, i % C.m_tiles * C.block_n // 2, C.block_n // 2)
                acc = ptx.spliced(acc, i % C.m_tiles * C.block_n // 2, ptx.wgmma(sums, fragments[i], b_desc, True, C))
            ptx.effect("wgmma.commit_group.sync.aligned;")
            # The group before gives up its fragments. None stays in flight into the next turn, which reuses them.
            acc = ptx.wgmma_wait(acc, 1 if first + STEPS < C.k_steps else 0)
        ptx.barrier_arrive(empty_barrier, ctx.lane, 1)
        state = advance(state, C.num_stages)
    return acc, stage_acc, state
