"""Turns a channels-first plane in shared memory into the channels-last boxes that the halo kernel multiplies.

TMA cannot transpose, and wgmma cannot start a channels-first operand at any pixel. So TMA brings whole aligned runs of
each channel's row, and the consumer warpgroup moves them through registers, 8 pixels by 16 bytes of channels at a
time. That is two more trips through shared memory for a plane, where a copy beforehand makes two through DRAM.
`C` is the kernel's `HaloConfig`.
"""

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx


@gluon.jit
def _load_runs(address: tl.tensor, RUNS: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """For each run of channels a fragment whose rows are 8 pixels."""
    if C.itemsize == 2:
        fragments = ptx.load_matrices(address, True, RUNS)
    else:
        fragments = ()
        for run in tl.static_range(RUNS):
            fragments = fragments + ptx.load_shared(address + run * 4 * C.raw_pitch, 4)
    return fragments


@gluon.jit
def transpose_plane(raw: tl.tensor, boxes: tl.tensor, ctx: tl.tuple, C: tl.constexpr) -> None:
    """`raw` is (rows, channels, `C.raw_width` pixels). Warps take turns at groups of 8 pixels, and those that no tap
    needs all go to the boxes' spare last column."""
    RUNS: tl.constexpr = 4 if C.num_runs % 4 == 0 and C.swizzle > 32 else 2  # that one instruction moves
    STEPS: tl.constexpr = C.box[0] * C.num_runs // RUNS
    BATCH: tl.constexpr = 16 // RUNS  # loads in flight, in 16 registers
    if C.itemsize == 2:
        raw += (ctx.lane & (8 * RUNS - 1)) * C.raw_pitch
    else:
        raw += (ctx.lane & 3) * C.raw_pitch + (ctx.lane >> 2) * 4
    ptx.sync(1 + ctx.consumer, 128)  # for the other warps' wgmmas on the plane before
    for first in range(8 * ctx.warp, C.lead + C.needed_width, 32):
        pixel = (first + (ctx.lane & 7) - C.lead).to(tl.uint32)
        column, phase = pixel // C.strides[2], pixel % C.strides[2]
        column, phase = tl.minimum(column, C.box[1] - 1).to(tl.int32), phase.to(tl.int32)
        to = boxes + phase * (C.channel_boxes * C.box_pitch) + column * C.swizzle + ((ctx.lane >> 3) & (RUNS - 1)) * 16
        for start in tl.static_range(0, STEPS, BATCH):
            loaded = ()
            for i in tl.static_range(start, min(start + BATCH, STEPS)):
                loaded = loaded + (_load_runs(raw + first * C.itemsize + i * RUNS * C.run_bytes, RUNS, C),)
            for i in tl.static_range(len(loaded)):
                at = ptx.swizzled(to + C.run_offset((start + i) * RUNS), C.swizzle)
                ptx.store_matrices(at, loaded[i], False)
    ptx.effect("fence.proxy.async.shared::cta;")  # shows the writes to wgmma
    ptx.sync(1 + ctx.consumer, 128)
