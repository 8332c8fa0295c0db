"""The weight gradient on `mma.sync`. Strands are the summed axis, and a warp keeps a whole plane of taps.

A block takes block_k x block_c channels of one outer tap, over its part of the strands. A stage holds the lines of dy
and those of x with their halo. Each fragment of x meets the dy of every tap along the slide, and each of dy the x of
every tap, so a 3x3 layer takes one `ldmatrix` for six MMAs. A layer too thin to give every warp channels of its own
gives them strands of their own, and each a partial sum.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.epilogue import Strided
from ..common.integers import divide
from ..common.scheduler_kernel import TileScheduler, k_range, tile_at
from ..common.store.epilogue_kernel import Output, StoreConfig, Subtile, WarpContext, store_nan_flag, store_subtile
from ..common.store.statistics_kernel import empty_statistics
from .strands_kernel import (
    BANK_ROW,
    LineLayout,
    Source,
    StrandGrid,
    await_stage,
    first_stage,
    load_stage,
    slot_of,
    slot_offset,
)


@dataclass(frozen=True)
class WgradConfig:
    """The `warps` count (strands, k, c), and each has `warp_k` of dy's channels and `warp_c` of x's."""

    x: LineLayout
    dy: LineLayout
    warp_k: int
    warp_c: int
    warps: int
    store: StoreConfig
    pdl: bool

    @property
    def warps_k(self) -> int:
        return self.dy.channels // self.warp_k

    @property
    def warps_c(self) -> int:
        return self.x.channels // self.warp_c

    @property
    def strands(self) -> int:
        return 16 * self.warps // (self.warps_k * self.warps_c)

    @property
    def tap_acc(self) -> int:
        """A thread's accumulators for one tap."""
        return self.warp_k * self.warp_c // 32


class WgradParams(NamedTuple):
    """The batch counts (group, `outer_taps`, `inner_taps`); the inner taps are those that no halo serves.

    The result is (group, taps along the slide, outer taps, inner taps, `k`, `c`).
    """

    grid: StrandGrid
    x: Source
    dy: Source
    outer_taps: Any
    inner_taps: Any
    k_blocks: int
    k: int
    c: int
    x_bytes: int
    stage_bytes: int


@gluon.jit
def output_coords(
    params: WgradParams, at: tl.tuple, row: tl.tensor, column: tl.tensor, within: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """`at` is where the warp's own 16 rows start."""
    k, c = at[4] + (row & 15), at[5] + column + within
    return (at[0], at[1], at[2], at[3], k, c), (k < params.k) & (c < params.c)


@gluon.jit
def _load_operands(
    stage: tl.tensor,
    params: WgradParams,
    tile: tl.tuple,
    k_block: tl.tensor,
    warp: tl.tensor,
    lane: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A line may be too short for all the warps, so those that x leaves idle are the first to copy dy."""
    group, taps, k, c = tile
    first, dy_stage = k_block * C.strands, stage + params.x_bytes
    load_stage(stage, params.grid, params.x, first, group, c, taps, warp, lane, C.warps, tl.constexpr(C.x))
    load_stage(
        dy_stage, params.grid, params.dy, first, group, k, (0, 0), C.warps - 1 - warp, lane, C.warps, tl.constexpr(C.dy)
    )


@gluon.jit
def _multiply_lines(
    acc: tl.tuple,
    dy: tl.tuple,
    stage: tl.tensor,
    params: WgradParams,
    x_offsets: tl.tuple,
    dy_offset: tl.tensor,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """`dy` holds the fragments of dy's lines so far."""
    DTYPE: tl.constexpr = params.x.pointer.dtype.element_ty
    dy_stage = stage + params.x_bytes
    for line in tl.static_range(FIRST, END):
        if C.x.output(line, 0) >= 0:
            dy_line, fragments = dy_stage + C.x.output(line, 0) * BANK_ROW, ()
            for k in tl.static_range(0, tl.constexpr(C.warp_k), 16):
                fragments = fragments + (ptx.load_matrices(dy_line + (dy_offset ^ (2 * k)), True),)
            dy = dy + (fragments,)
        for inner in tl.static_range(len(x_offsets)):
            x_line, x = stage + line * BANK_ROW, ()
            for c in tl.static_range(0, tl.constexpr(C.warp_c), 16):
                words = ptx.load_matrices(x_line + (x_offsets[inner] ^ (2 * c)), True, min(C.warp_c // 4, 4))
                for i in tl.static_range(0, len(words), 2):
                    x = x + (ptx.part(words, i, 2),)
            for tap in tl.static_range(tl.constexpr(C.x.taps)):
                if C.x.output(line, tap) >= 0:
                    acc = ptx.mma(acc, (tap * len(x_offsets) + inner) * C.tap_acc, dy[C.x.output(line, tap)], x, DTYPE)
    return acc, dy


@gluon.jit
def mma_wgrad(params: WgradParams, scheduler: TileScheduler, out: Output, C: tl.constexpr) -> None:
    warp, lane = ptx.warp_id(), ptx.thread_id() & 31
    warp_c, warp_k = warp % C.warps_c * C.warp_c, warp // C.warps_c % C.warps_k * C.warp_k
    warp_strand = warp // (C.warps_c * C.warps_k) * 16
    split, batch, k_block, c_block = tile_at(scheduler, tl.program_id(0))
    rest, inner_tap = divide(batch, params.inner_taps)
    group, outer_tap = divide(rest, params.outer_taps)
    k, c = k_block * C.dy.channels, c_block * C.x.channels
    tile = group, (outer_tap, inner_tap), k, c
    k_begin, k_end = k_range(scheduler, split, params.k_blocks)
    stage = first_stage(C.pdl)
    both_stages = 2 * stage + params.stage_bytes  # less one stage, this is the other
    _load_operands(stage, params, tile, k_begin, warp, lane, C)
    # A transposed fragment of dy takes its matrices along the channels first, and one of x along the strands.
    dy_offset = slot_offset(
        warp_strand + (lane & 7) + (lane >> 4) * 8, warp_k // 8 + ((lane >> 3) & 1), tl.constexpr(C.dy)
    )
    x_vector = warp_c // 8 + (lane >> 4) % (C.warp_c // 8)
    acc = ptx.filled(C.x.taps * C.x.inner_taps * C.tap_acc, 0.0)
    for block in range(k_begin, k_end):
        slot, x_offsets = (
            slot_of(params.grid, params.x, block * C.strands, warp_strand + (lane & 15), tl.constexpr(C.x)),
            (),
        )
        for tap in tl.static_range(tl.constexpr(C.x.inner_taps)):
            x_offsets = x_offsets + (slot_offset(slot + tap * params.x.dilations[2], x_vector, tl.constexpr(C.x)),)
        await_stage(C.warps)
        if (block + 1 < k_end) & (warp < 4):
            _load_operands(both_stages - stage, params, tile, block + 1, warp, lane, C)
        acc, dy = _multiply_lines(acc, (), stage, params, x_offsets, dy_offset, 0, C.x.lines // 3, C)
        if C.warps == 8:  # noqa: SIM102
            if (block + 1 < k_end) & (warp >= 4):
                _load_operands(both_stages - stage, params, tile, block + 1, warp, lane, C)
        acc, dy = _multiply_lines(acc, dy, stage, params, x_offsets, dy_offset, C.x.lines // 3, C.x.lines, C)
        stage = both_stages - stage
    ctx = WarpContext(warp >> 2, warp & 3, lane, stage + (warp >> 2) * C.store.nbytes)  # the stage that is idle
    pointer = out.result.pointer
    if scheduler.split_k is not None:
        pointer += (split * (C.strands // 16) + warp_strand // 16) * scheduler.split_k.pitch
    for tap in tl.static_range(C.x.taps * C.x.inner_taps):
        for row in tl.static_range(0, tl.constexpr(C.warp_k), 16):
            taps = group * 0 + tap // C.x.inner_taps, outer_tap, inner_tap + tap % C.x.inner_taps
            store_subtile(
                ptx.part(acc, tap * C.tap_acc + row * C.warp_c // 32, C.warp_c // 2),
                empty_statistics(C.warp_c, C),
                ptx.named(
                    Output,
                    ptx.named(Strided, pointer, out.result.strides),
                    out.scales,
                    out.epilogue,
                    out.expression,
                    out.nan_flags,
                ),
                None,
                ptx.named(Subtile, params, (group,) + taps + (k + warp_k + row, c + warp_c), 0),
                ctx,
                0,
                C,
                output_coords,
            )
    if out.nan_flags is not None:
        store_nan_flag(out, ptx.total(acc), ctx, C.warps // 4)
