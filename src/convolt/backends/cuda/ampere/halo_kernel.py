"""The forward pass and dgrad on `mma.sync`: a persistent main loop over stages that hold their halo.

A warp keeps 16 strands by `warp_n` channels in its accumulators. A k-block is a block of input channels for one outer
tap, and while it is multiplied the next one arrives by `cp.async`, from the next tile if need be. Each input fragment
serves every tap along the slide, so a 3x3 layer takes one `ldmatrix` for ten MMAs, where im2col takes one for four,
and reads a pixel from L2 about once instead of nine times.

The filter never enters shared memory. It is packed as the MMAs take it, and each warp loads its fragments through L1,
one step ahead. That leaves room for two blocks in 99 KiB, so one multiplies while the other stores or waits.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.epilogue import Strided
from ..common.integers import divide
from ..common.scheduler_kernel import TileScheduler, k_range, tile_at
from ..common.store.coords_kernel import OutputMap, map_output
from ..common.store.epilogue_kernel import (
    Output,
    StoreConfig,
    Subtile,
    WarpContext,
    prefetch_rows,
    store_nan_flag,
    store_subtile,
)
from ..common.store.statistics_kernel import empty_statistics, part_of, store_statistics
from .strands_kernel import (
    BANK_ROW,
    LineLayout,
    Source,
    StrandGrid,
    await_stage,
    first_stage,
    load_stage,
    row_coords,
    slot_of,
    slot_offset,
    split_off,
)


@dataclass(frozen=True)
class HaloConfig:
    """`axes` says which of (d, h, w) are the slide, the outer and the inner axis. The filter is packed in panels of
    `panel` columns: a warp's, or all. If they are `paired`, one load takes a lane's fragments of 16."""

    axes: tuple[int, ...]
    x: LineLayout
    warps_m: int
    warps_n: int
    warp_n: int
    store: StoreConfig
    pdl: bool
    panel: int
    paired: bool

    m_tiles = 1  # the epilogue is given one line at a time

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def strands(self) -> int:
        return 16 * self.warps_m

    @property
    def block_n(self) -> int:
        return self.warps_n * self.warp_n

    @property
    def mma_k(self) -> int:
        return min(self.x.channels, 16)

    @property
    def k_steps(self) -> int:
        return self.x.channels // self.mma_k

    @property
    def steps(self) -> int:
        """Of a stage: one for each inner tap and each MMA along its channels."""
        return self.x.inner_taps * self.k_steps

    @property
    def lookahead(self) -> int:
        """The steps by which the filter's loads lead: three taps' MMAs outlast a trip to L2."""
        return min(max(3 // self.x.taps, 1), self.steps)

    @property
    def step_pitch(self) -> int:
        return self.x.taps * self.panel * self.mma_k

    def place(self, axis: int) -> int:
        return self.axes.index(axis)


class HaloParams(NamedTuple):
    """k-blocks count (`outer_taps`, `inner_taps`, `channel_blocks`); the inner taps are those that no halo serves.

    The `filter` is (group, `panels`, k-block, step, tap along the slide, columns, one MMA's channels). A batch is one
    group with all `strands`, or for statistics by sample, one sample; then `sample_strands` is not 0.
    """

    grid: StrandGrid
    source: Source
    filter: Any
    panels: int
    outer_taps: int
    inner_taps: Any
    channel_blocks: Any
    outer_dilation: Any  # a divisor, where taps that meet only padding are skipped
    strands: int
    sample_strands: int
    stage_bytes: int
    output: OutputMap


class HaloTile(NamedTuple):
    """Strands `m` to `m_end` - 1 exist. `filter` is the offset of the warp's columns in the filter's first k-block."""

    group: Any
    m: Any
    m_end: Any
    n: Any
    split: Any
    k_begin: Any
    k_end: Any
    filter: Any


@gluon.jit
def _outer_taps(params: HaloParams, m: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The range of outer taps that some strand of a tile needs; one at least."""
    source, low, high = params.source, m * 0, params.outer_taps
    first_slab, first = split_off(divide(m, params.grid.inner)[0], params.grid.outer)
    last_slab, last = split_off(divide(m + C.strands - 1, params.grid.inner)[0], params.grid.outer)
    if first_slab == last_slab:
        early = source.befores[1] - last * source.steps[1] + source.dilations[1] - 1
        late = source.befores[1] - first * source.steps[1] + source.sizes[2] - 1
        low = tl.minimum(divide(tl.maximum(early, 0), params.outer_dilation)[0], high - 1)
        high = tl.maximum(tl.minimum(divide(tl.maximum(late, 0), params.outer_dilation)[0] + 1, high), low + 1)
    return low, high


@gluon.jit
def _get_tile(
    params: HaloParams, scheduler: TileScheduler, index: tl.tensor, warp_n: tl.tensor, C: tl.constexpr
) -> HaloTile:
    split, batch, m_block, n_block = tile_at(scheduler, index)
    group, first = tl.where(params.sample_strands == 0, batch, 0), batch * params.sample_strands
    m, n, per_tap = (
        first + m_block * C.strands,
        n_block * C.block_n,
        params.inner_taps.size * params.channel_blocks.size,
    )
    k_begin, k_end = k_range(scheduler, split, params.outer_taps * per_tap)
    if params.outer_dilation is not None:
        low, high = _outer_taps(params, m, C)
        k_begin, k_end = low * per_tap, high * per_tap
    panel, column = (n + warp_n).to(tl.uint32) // C.panel, (n + warp_n).to(tl.uint32) % C.panel
    filter = (group * params.panels + panel.to(tl.int32)) * params.outer_taps * per_tap * (C.steps * C.step_pitch)
    filter += column.to(tl.int32) * C.mma_k
    return HaloTile(group, m, first + params.strands, n, split, k_begin, k_end, filter)


@gluon.jit
def output_coords(
    params: HaloParams, at: tl.tuple, row: tl.tensor, column: tl.tensor, within: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """A subtile is one line of four warps. `at` holds the tile, its first column for those warps, and the line."""
    tile, n, line = at
    strand = tile.m + (row & (C.strands - 1))
    if C.warps_m < 4:
        n += (row.to(tl.uint32) // C.strands).to(tl.int32) * C.warp_n
    strand_row, inner = divide(strand, params.grid.inner)
    sample, slide, outer = row_coords(params.grid, strand_row, line, C.x.length)
    spatial = slide, outer, inner
    position = sample, spatial[C.place(0)], spatial[C.place(1)], spatial[C.place(2)]
    index, exists = map_output(params.output, tile.group, position, n + column, within)
    return index, exists & (strand < tile.m_end)


@gluon.jit
def _load_input(
    stage: tl.tensor,
    params: HaloParams,
    group: tl.tensor,
    m: tl.tensor,
    k_block: tl.tensor,
    warp: tl.tensor,
    lane: tl.tensor,
    C: tl.constexpr,
) -> None:
    taps, channel_block = divide(k_block, params.channel_blocks)
    taps, channel = divide(taps, params.inner_taps), channel_block * C.x.channels
    turn = (warp + k_block) & (C.warps - 1)  # the first warps may have more to copy, so each is first in turn
    load_stage(stage, params.grid, params.source, m, group, channel, taps, turn, lane, C.warps, tl.constexpr(C.x))


@gluon.jit
def _load_filter(pointer: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """One step's fragments: for each tap along the slide, one for each 8 columns."""
    WIDTH: tl.constexpr = 16 if C.paired else 8
    taps = ()
    for tap in tl.static_range(tl.constexpr(C.x.taps)):
        fragments = ()
        for n in tl.static_range(0, tl.constexpr(C.warp_n), WIDTH):
            words = ptx.load_vector(pointer + (tap * C.panel + n) * C.mma_k, WIDTH * C.mma_k // 16)
            for i in tl.static_range(0, len(words), C.mma_k // 8):
                fragments = fragments + (ptx.part(words, i, C.mma_k // 8),)
        taps = taps + (fragments,)
    return taps


@gluon.jit
def _multiply_step(acc: tl.tuple, address: tl.tensor, b: tl.tuple, DTYPE: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    for line in tl.static_range(tl.constexpr(C.x.lines)):
        a = ptx.load_matrices(address + line * BANK_ROW, False, C.mma_k // 4)
        for tap in tl.static_range(tl.constexpr(C.x.taps)):
            if C.x.output(line, tap) >= 0:
                acc = ptx.mma(acc, C.x.output(line, tap) * C.warp_n // 2, (a,), b[tap], DTYPE)
    return acc


@gluon.jit
def mma_halo(params: HaloParams, scheduler: TileScheduler, out: Output, C: tl.constexpr) -> None:
    DTYPE: tl.constexpr = params.filter.dtype.element_ty
    X: tl.constexpr = C.x
    warp, lane = ptx.warp_id(), ptx.thread_id() & 31
    warp_m, warp_n = warp & (C.warps_m - 1), warp // C.warps_m * C.warp_n
    filter = params.filter + lane * (C.mma_k // (2 if C.paired else 4))
    stage = first_stage(C.pdl)
    both_stages = 2 * stage + params.stage_bytes  # less one stage, this is the other
    following = _get_tile(params, scheduler, tl.program_id(0), warp_n, C)
    _load_input(stage, params, following.group, following.m, following.k_begin, warp, lane, C)
    weights, queue = filter + (following.filter + following.k_begin * (C.steps * C.step_pitch)), ()
    for step in tl.static_range(tl.constexpr(C.lookahead)):
        queue = queue + (_load_filter(weights + step * C.step_pitch, C),)
    statistics, nan_probe = empty_statistics(C.warp_n, C), 0.0
    for index in range(tl.program_id(0), scheduler.num_tiles, tl.num_programs(0)):
        tile, is_last_tile = following, index + tl.num_programs(0) >= scheduler.num_tiles
        following = _get_tile(params, scheduler, tl.where(is_last_tile, index, index + tl.num_programs(0)), warp_n, C)
        n, ctx = tile.n + (warp >> 2) * (4 // C.warps_m * C.warp_n), WarpContext(warp >> 2, warp & 3, lane, stage)
        for line in tl.static_range(tl.constexpr(X.length)):
            prefetch_rows(out, ptx.named(Subtile, params, (tile, n, n * 0 + line), 0), ctx, C.warp_n, C, output_coords)
        slot = slot_of(params.grid, params.source, tile.m, 16 * warp_m + (lane & 15), X)
        acc = ptx.filled(X.length * C.warp_n // 2, 0.0)
        for k_block in range(tile.k_begin, tile.k_end):
            goes_on = k_block + 1 < tile.k_end
            group, m = tl.where(goes_on, tile.group, following.group), tl.where(goes_on, tile.m, following.m)
            next_k_block, columns = (
                tl.where(goes_on, k_block + 1, following.k_begin),
                tl.where(goes_on, tile.filter, following.filter),
            )
            await_stage(C.warps)
            for step in tl.static_range(tl.constexpr(C.steps)):
                if step == 0 or (step == 1 and C.warps == 8):  # noqa: SIM102
                    if (goes_on | ~is_last_tile) & ((warp >> 2 == step) | (C.warps == 4 or C.steps == 1)):
                        _load_input(both_stages - stage, params, group, m, next_k_block, warp, lane, C)
                if step + C.lookahead == C.steps:
                    weights = filter + (columns + next_k_block * (C.steps * C.step_pitch))
                queue = queue + (_load_filter(weights + (step + C.lookahead) % C.steps * C.step_pitch, C),)
                tap = slot + step // C.k_steps * params.source.dilations[2]
                offset = slot_offset(tap, (lane >> 4) % (C.mma_k // 8), X) ^ (step % C.k_steps * 32)
                acc = _multiply_step(acc, stage + offset, queue[0], DTYPE, C)
                queue = ptx.part(queue, 1, C.lookahead)
            stage = both_stages - stage
        if out.nan_flags is not None:
            nan_probe += ptx.total(acc)
        if C.store.staged:
            ptx.sync(0, 32 * C.warps)  # for every warp to finish with the last stage, through which results now leave
        ctx = WarpContext(warp >> 2, warp & 3, lane, both_stages - stage + (warp >> 2) * C.store.nbytes)
        pointer = out.result.pointer
        if scheduler.split_k is not None:
            pointer += tile.split * scheduler.split_k.pitch
        for line in tl.static_range(tl.constexpr(C.x.length)):
            statistics = store_subtile(
                ptx.part(acc, line * C.warp_n // 2, C.warp_n // 2),
                statistics,
                ptx.named(
                    Output,
                    ptx.named(Strided, pointer, out.result.strides),
                    out.scales,
                    out.epilogue,
                    out.expression,
                    out.nan_flags,
                ),
                None,
                ptx.named(Subtile, params, (tile, n, n * 0 + line), 0),
                ctx,
                0,
                C,
                output_coords,
            )
        if C.store.statistics:
            part, is_last = part_of(scheduler.statistics, index)
            if is_last:
                store_statistics(statistics, scheduler.statistics, part, tile.n + warp_n, ctx, C.warp_n, C)
                statistics = empty_statistics(C.warp_n, C)
    store_nan_flag(out, nan_probe, WarpContext(warp >> 2, warp & 3, lane, stage), C.warps // 4)
