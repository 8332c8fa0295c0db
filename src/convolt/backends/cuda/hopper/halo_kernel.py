"""Direct convolution for thin layers: the filter stays in shared memory, and each input row is loaded once.

A tile is a patch of 64 or 128 pixels by block_n output channels, which a warpgroup slides along a third axis, a plane
at a time. The patch arrives with its halo, and the taps within the plane are the same shared memory at shifted
addresses. The taps along the slide are extra columns of one wide wgmma, so each plane feeds all the outputs that need
it; then the oldest is stored and the rest move down. So few channels still fill the tensor cores, and L2 serves a
pixel once where im2col asks for it at every tap. Warpgroups are independent, with a ring of stages each, so one
stores while the others multiply.

A stride along w gives each phase a box of its own, and one along the slide takes that many planes for each output.
A channels-first input is read where it lies, and transposed in shared memory.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.integers import divide
from ..common.store.coords_kernel import OutputMap, map_output
from ..common.store.epilogue_kernel import (
    Output,
    Subtile,
    WarpContext,
    prefetch_rows,
    store_nan_flag,
    store_subtile,
)
from ..common.store.statistics_kernel import StatisticsSchedule, empty_statistics, part_of, store_statistics
from .stages_kernel import (
    BARRIER_PAIR,
    GLUON_BYTES,
    PipelineState,
    advance,
    consumer_wait,
    descriptor_address,
    init_barriers,
    producer_acquire,
    prologue,
    start_state,
)
from .transposer_kernel import transpose_plane

RING_BARRIERS = tl.constexpr(32)  # where they start: after Gluon's bytes and the filter's barrier


class SlidingWindow(NamedTuple):
    """A kernel argument. Thread blocks take turns at the filter's `slices`, `workers` for each; each `parts` of the
    slices read the same channels. A slice's `num_tiles` count (outer, segment, patch row, patch column), and a
    segment has `length` of the `positions` along the slide.

    `befores` is the padding along the slide, in whole strides, then along the height, then along w for each map.
    `slide_shift` is the rest of the first."""

    slices: Any
    parts: Any
    workers: int
    num_tiles: int
    across: Any
    down: Any
    segments: Any
    length: int
    positions: int
    befores: tuple[int, ...]
    slide_shift: Any
    negative_zero: float  # see `_shift_accumulators`
    output: OutputMap
    statistics: StatisticsSchedule | None = None


class Patch(NamedTuple):
    outer: Any
    plane: Any
    top: Any
    left: Any
    n: Any


@gluon.jit
def _get_tile(window: SlidingWindow, index: tl.tensor, n: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A tile's patch at its first output, and the steps that it takes, of a stride each. Those before the input add
    nothing."""
    index, left = divide(index, window.across)
    index, top = divide(index, window.down)
    outer, segment = divide(index, window.segments)
    start = segment * window.length
    first = start - window.befores[0]
    last = tl.minimum(start + window.length, window.positions) - window.befores[0] + (C.slots - 1)
    patch = Patch(outer, start, top * C.height, left * (C.m_tiles * C.tile_width), n)
    return patch, tl.minimum(tl.maximum(first, 0), first + (C.slots - 1)), last


@gluon.jit
def _output_coords(
    output: OutputMap, patch: Patch, row: tl.tensor, column: tl.tensor, within: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    own = patch.outer, patch.plane, patch.top + ((row & 63) >> (3 if C.height == 8 else 6))
    left = patch.left + (row >> 6) * C.tile_width + (row & (C.tile_width - 1))
    at = own[C.axes.index(0)], own[C.axes.index(1)], own[C.axes.index(2)], left
    return map_output(output, 0, at, patch.n + column, within)


@gluon.jit
def _multiply_plane(acc: tl.tuple, a: tl.tensor, b: tl.tensor, PHASE: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    acc = ptx.wgmma_fence(acc)
    for _ in range(C.tap_loops[0]):
        for i in tl.static_range(tl.constexpr(C.tap_loops[1] * C.k_steps)):
            for j in tl.static_range(tl.constexpr(C.m_tiles * C.filter_blocks)):
                for age in tl.static_range(tl.constexpr(C.num_wgmmas(PHASE))):
                    a_desc = a + C.a_offset(j, i // C.k_steps, i % C.k_steps)
                    b_desc = b + C.b_offset(j, i // C.k_steps, i % C.k_steps, PHASE, age)
                    sums = ptx.wgmma(ptx.part(acc, C.acc_start(j, age), C.wgmma_n // 2), a_desc, b_desc, True, C)
                    acc = ptx.spliced(acc, C.acc_start(j, age), sums)
        a += C.tap_loops[2] * C.swizzle // 16
        b += C.tap_loops[1] * C.tap_bytes // 16
    ptx.effect("wgmma.commit_group.sync.aligned;")
    return ptx.wgmma_wait(acc, 0)  # for all of them: the oldest output is stored next


@gluon.jit
def _shift_accumulators(acc: tl.tuple, negative_zero: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """By additions that the assembler cannot see through: ptxas 12.8 hoists plain copies above the wgmma wait."""
    shifted = ()
    for j in tl.static_range(tl.constexpr(C.m_tiles * C.filter_blocks)):
        kept = ptx.part(acc, (j * C.acc_n + C.block_n) // 2, (C.acc_n - C.block_n) // 2)
        shifted = shifted + ptx.added(kept, negative_zero) + ptx.filled(C.block_n // 2, 0.0)
    return shifted


@gluon.jit
def _consume(
    window: SlidingWindow,
    out: Output,
    state: PipelineState,
    ctx: WarpContext,
    first_tile: tl.tensor,
    n: tl.tensor,
    filter_desc: tl.tensor,
    transposed: tl.tensor,
    C: tl.constexpr,
) -> None:
    nan_probe, statistics = 0.0, empty_statistics(C.columns, C)
    for index in range(first_tile, window.num_tiles, window.workers * C.num_consumers):
        patch, first_plane, end_plane = _get_tile(window, index, n, C)
        acc = ptx.filled(C.num_acc, 0.0)
        for plane in range(first_plane, end_plane):
            if C.store.stages_residual or out.expression.function is not None:
                due = Patch(patch.outer, plane + window.befores[0] - (C.slots - 1), patch.top, patch.left, n)
                if due.plane >= patch.plane:
                    prefetch_rows(out, ptx.named(Subtile, window.output, due, 0), ctx, C.columns, C, _output_coords)
            for phase in tl.static_range(tl.constexpr(C.strides[0])):
                empty_barrier = consumer_wait(state)
                if C.transposes:
                    transpose_plane(state.buffers + state.stage * C.stage_bytes, transposed, ctx, C)
                    ptx.barrier_arrive(empty_barrier, ctx.lane, 1)
                    acc = _multiply_plane(acc, descriptor_address(transposed), filter_desc, phase, C)
                else:
                    plane_desc = descriptor_address(state.buffers) + state.stage * (C.stage_bytes // 16)
                    acc = _multiply_plane(acc, plane_desc, filter_desc, phase, C)
                    ptx.barrier_arrive(empty_barrier, ctx.lane, 1)
                state = advance(state, C.num_stages)
            finished = plane + window.befores[0] - (C.slots - 1)  # the output whose last tap this plane was
            if finished >= patch.plane:
                for m in tl.static_range(tl.constexpr(C.m_tiles)):
                    oldest = ()
                    for j in tl.static_range(tl.constexpr(C.filter_blocks)):
                        oldest = oldest + ptx.part(acc, (m * C.filter_blocks + j) * C.acc_n // 2, C.block_n // 2)
                    if out.nan_flags is not None:
                        nan_probe += ptx.total(oldest)
                    at = Patch(patch.outer, finished, patch.top, patch.left, n)
                    statistics = store_subtile(
                        oldest,
                        statistics,
                        out,
                        0,
                        ptx.named(Subtile, window.output, at, 64 * m),
                        ctx,
                        m,
                        C,
                        _output_coords,
                    )
            acc = _shift_accumulators(acc, window.negative_zero, C)
        if C.store.statistics:
            part, is_last = part_of(window.statistics, index)
            if is_last:
                store_statistics(statistics, window.statistics, part, n, ctx, C.columns, C)
                statistics = empty_statistics(C.columns, C)
    store_nan_flag(out, nan_probe, ctx, C.num_consumers)


@gluon.jit
def _produce(
    window: SlidingWindow,
    maps: tl.tuple,
    state: PipelineState,
    lane: tl.tensor,
    first_tile: tl.tensor,
    channel: tl.tensor,
    C: tl.constexpr,
) -> None:
    for index in range(first_tile, window.num_tiles, window.workers * C.num_consumers):
        patch, first_plane, end_plane = _get_tile(window, index, 0, C)
        top = patch.top * C.strides[1] - window.befores[1]
        for plane in range(first_plane * C.strides[0], end_plane * C.strides[0]):
            full_barrier = producer_acquire(state, C.tma_bytes, lane == 0)
            corner, to = (patch.outer, plane - window.slide_shift, top), state.buffers + state.stage * C.stage_bytes
            if C.transposes:
                left = patch.left * C.strides[2] - window.befores[2]
                ptx.tma_load(maps[0], corner + (channel, left), to, full_barrier)
            else:
                for i in tl.static_range(tl.constexpr(C.num_boxes)):
                    left = patch.left - window.befores[2 + i // C.channel_boxes]
                    at = corner + (left, channel + i % C.channel_boxes * C.swizzle // C.itemsize)
                    ptx.tma_load(maps[i // C.channel_boxes], at, to + i * C.box_pitch, full_barrier)
            state = advance(state, C.num_stages)


@gluon.jit
def halo(maps: tl.tuple, window: SlidingWindow, out: Output, C: tl.constexpr) -> None:
    """`maps` are the input's, (outer, slide, height, w, channels), one for each phase along w, and then the packed
    filter's. A channels-first input has one, which ends in (channels, w).

    Producer warp i feeds consumer i, and the warp after those loads the filter.
    """
    maps = ptx.tensor_maps(maps)
    smem, warp, lane = ptx.shared_base(), ptx.warp_id(), ptx.thread_id() & 31
    filter_barrier, filter = smem + GLUON_BYTES, smem + C.filter_offset
    if warp == 0:
        ptx.barrier_init(filter_barrier, 1)
        init_barriers(smem + RING_BARRIERS, C.num_consumers * C.num_stages, 4)
    prologue(maps, warp, 1, C.roles.warps, True)
    worker, slice = divide(tl.program_id(0), window.slices)
    consumer = tl.where(warp < 4 * C.num_consumers, warp >> 2, warp - 4 * C.num_consumers)
    state = start_state(
        smem + RING_BARRIERS + consumer * (BARRIER_PAIR * C.num_stages),
        smem + C.stages_offset + consumer * (C.num_stages * C.stage_bytes),
    )
    first_tile, n = consumer * window.workers + worker, slice * C.columns
    if warp < 4 * C.num_consumers:
        ptx.set_registers(C.roles.consumer)
        ptx.barrier_wait(filter_barrier, 0)  # for this block's slice of the filter, which is loaded once
        ctx = WarpContext(consumer, warp & 3, lane, smem + C.staging_offset + consumer * C.store.nbytes)
        transposed = smem + C.planes_offset + consumer * C.plane_bytes
        _consume(window, out, state, ctx, first_tile, n, descriptor_address(filter), transposed, C)
    else:
        ptx.set_registers(C.roles.producer)
        if consumer < C.num_consumers:
            channel = divide(slice, window.parts)[0] * (C.filter_blocks * C.channels)
            _produce(window, maps, state, lane, first_tile, channel, C)
        elif consumer == C.num_consumers:
            ptx.barrier_expect(filter_barrier, C.filter_blocks * C.filter_block_bytes, lane == 0)
            for i in tl.static_range(tl.constexpr(C.filter_blocks)):
                for tap in range(C.taps[1] * C.taps[2]):
                    at = tap * (2 * C.k_steps), 0, (n + i * C.block_n) // 8, 0
                    to = filter + i * C.filter_block_bytes + tap * C.tap_bytes
                    ptx.tma_load(maps[len(maps) - 1], at, to, filter_barrier)
