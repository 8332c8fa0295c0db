"""The mainloop policy of Winograd's F(2, 3) along w, with both transforms in the consumers' registers.

Two neighbouring outputs take four products where the direct sum takes six, and nothing between the steps touches
memory. From inputs d0 to d3, and the filter at the points 0, 1, -1 and infinity:

    m1 = (d2 + d1) u1    m2 = (d2 - d1) u2    y0 = (m1 + m2) + (d2 - d0) u0    y1 = (m1 - m2) + (d3 - d1) u3

So two accumulators are enough. A tile goes through its whole sum twice: first for the middle products, which then
give way to their sum and difference, and again to add the outer ones. The epilogue sees the even and the odd pixels
as a consumer's two subtiles.

A tile is a patch 16 pixels wide, with 8 rows for each consumer, by block_n output channels. A stage holds 32 channels
of that patch and its halo, in one frame, and the filter for two points and all three taps along h. The even and the odd
pixels come as two boxes, so that `ldmatrix` meets no bank twice. A warp has two rows of the patch, and transforms the
four that their taps need once. That reuse keeps shared memory, which has two thirds of the time, up with the products.

Nothing overlaps the epilogue, and a short sum cannot hide its waits for a residual. So that comes through the ring
where TMA can read it, as a tile's first two stages, and the accumulators start from it.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.integers import divide
from ..common.store.coords_kernel import OutputMap, map_output
from ..common.store.epilogue_kernel import WarpContext
from .pipeline_kernel import NO_LANE, Producer, TileCoord, acquire_stage, load_matrix
from .stages_kernel import PipelineState, advance, consumer_wait, descriptor_address, producer_acquire

PAIRS = tl.constexpr(8)  # of outputs across a patch: the rows of one `ldmatrix`
ROWS = tl.constexpr(8)  # of a patch for each consumer
CHANNELS = tl.constexpr(32)  # in a stage; the filter's two points then fill a row of 128 bytes
TAPS = tl.constexpr(3)


class WinogradParams(NamedTuple):
    """A sample's patches count (down, across, frame), so that the frames that they share come from L2.

    `befores` is the padding along d and h, and `starts` says where a row's first d0 and d1 lie in their tensor maps.
    """

    frames: Any
    across: Any
    befores: tuple[int, int]
    starts: tuple[int, int]
    frame_stride: int
    frame_dilation: int
    frame_taps: int
    channel_blocks: int
    zero: int  # see `_fragments` and `output_coords`
    output: OutputMap


class Patch(NamedTuple):
    num_k_blocks: Any
    sample: Any
    frame: Any
    top: Any
    pair: Any
    n: Any
    zero: Any


@gluon.jit
def get_tile(params: WinogradParams, coord: TileCoord, C: tl.constexpr) -> Patch:
    rest, frame = divide(coord.m // C.block_m, params.frames)
    down, across = divide(rest, params.across)
    num_k_blocks = 2 * params.frame_taps * params.channel_blocks
    top = down * (ROWS * C.num_consumers)
    return Patch(num_k_blocks, coord.batch, frame, top, across * PAIRS, coord.n, params.zero & coord.m)


@gluon.jit
def _load_residual(
    tensor_map: tl.tensor, tile: Patch, state: PipelineState, producer: Producer, C: tl.constexpr
) -> PipelineState:
    """One subtile of each consumer, in boxes of 32 channels."""
    BOXES: tl.constexpr = (C.block_n + CHANNELS - 1) // CHANNELS
    BOX_BYTES: tl.constexpr = C.block_m * CHANNELS
    full_barrier = producer_acquire(state, BOXES * BOX_BYTES, producer.is_leader)
    for i in tl.static_range(BOXES):
        at = tile.sample, tile.frame, tile.top, tile.pair, tile.n + i * CHANNELS
        ptx.tma_load(tensor_map, at, state.buffers + state.stage * C.stage_bytes + i * BOX_BYTES, full_barrier)
    return advance(state, C.num_stages)


@gluon.jit
def load_tile(
    params: WinogradParams,
    tile: Patch,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    maps: tl.tuple,
    state: PipelineState,
    producer: Producer,
    C: tl.constexpr,
) -> PipelineState:
    """k-blocks count (middle or outer points, tap along d, channel block), as the packed filter does. `maps` are those
    of the pixels that are a d0, of those that are a d1, and of the filter; then of a residual's even and odd pixels."""
    if C.preloads:
        for i in tl.static_range(2):
            state = _load_residual(maps[3 + i], tile, state, producer, C)
    first_frame, top, k_block = tile.frame * params.frame_stride - params.befores[0], tile.top - params.befores[1], 0
    for _ in range(2):
        for tap in range(params.frame_taps):
            for block in range(params.channel_blocks):
                stage, full_barrier, state = acquire_stage(state, producer, C)
                frame = first_frame + tap * params.frame_dilation
                for i in tl.static_range(2):
                    at = tile.sample, frame, top, tile.pair + params.starts[i], block * CHANNELS
                    ptx.tma_load(maps[i], at, stage + i * C.a.nbytes // 2, full_barrier)
                for i in tl.static_range(TAPS):
                    b = stage + C.a.nbytes + i * C.b.nbytes // TAPS
                    load_matrix(maps[2], (k_block, i), tile.n, 0, b, full_barrier, producer.cluster_rank, C, True)
                k_block += 1
    return state


@gluon.jit
def _load_pixels(lines: tl.tuple, INPUT: tl.constexpr, K_STEP: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """One of d0 to d3 in the warp's four rows, for the first 8 channels of a k-step and then for the others."""
    pixels = ()
    for i in tl.static_range(2):
        pixels = pixels + ptx.load_matrices((lines[INPUT // 2] ^ (32 * K_STEP + 16 * i)) + INPUT % 2 * C.a.nbytes // 2)
    return pixels


@gluon.jit
def _fragments(a: tl.tuple, b: tl.tuple, zero: tl.tensor, ADDS: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """wgmma's fragments of a + b or a - b, for each tap along h. In bfloat16 they are halved: see `winograd_plan`.

    A row that two taps share is copied by an operation that the assembler cannot see through. It would put a plain
    copy among the wgmmas, and then wait for each of those before it starts the next.
    """
    points, fragments = (), ()
    for i in tl.static_range(len(a)):
        if C.a.dtype == "float16":
            point = ptx.instruction(
                "add.f16x2 {0}, {1}, {2};" if ADDS else "sub.f16x2 {0}, {1}, {2};", tl.int32, a[i], b[i]
            )
        else:
            half = ptx.instruction("mul.bf16x2 {0}, {1}, {2};", tl.int32, a[i], 0x3F003F00)
            factor = 0x3F003F00 if ADDS else 0xBF00BF00
            point = ptx.instruction("fma.rn.bf16x2 {0}, {1}, {2}, {3};", tl.int32, b[i], factor, half)
        points = points + (point,)
    for tap in tl.static_range(TAPS):
        for i in tl.static_range(tap, len(points), 4):
            fragments = fragments + (points[i] ^ zero if tap else points[i], points[i + 1])
    return fragments


@gluon.jit
def _issue_step(
    acc: tl.tuple,
    lines: tl.tuple,
    b: tl.tensor,
    zero: tl.tensor,
    K_STEP: tl.constexpr,
    OUTER: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Start the six wgmmas of 16 channels as one group."""
    d1, d2 = _load_pixels(lines, 1, K_STEP, C), _load_pixels(lines, 2, K_STEP, C)
    if OUTER:
        d0, d3 = _load_pixels(lines, 0, K_STEP, C), _load_pixels(lines, 3, K_STEP, C)
        a = _fragments(d2, d0, zero, False, C) + _fragments(d3, d1, zero, False, C)
    else:
        a = _fragments(d2, d1, zero, True, C) + _fragments(d2, d1, zero, False, C)
    fenced = ptx.wgmma_fence(acc + a)
    acc, a = ptx.part(fenced, 0, len(acc)), ptx.part(fenced, len(acc), len(a))
    for tap in tl.static_range(TAPS):
        issued = ()
        for m in tl.static_range(2):
            b_desc = b + (tap * C.b.nbytes // TAPS + m * 2 * CHANNELS + 32 * K_STEP) // 16
            own = ptx.part(acc, m * C.block_n // 2, C.block_n // 2)
            issued = issued + ptx.wgmma(own, ptx.part(a, 4 * (m * TAPS + tap), 4), b_desc, True, C)
        acc = issued
    ptx.effect("wgmma.commit_group.sync.aligned;")
    return acc


@gluon.jit
def _add_products(
    acc: tl.tuple, state: PipelineState, tile: Patch, ctx: WarpContext, OUTER: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """Two consumers have the registers to prepare one group's fragments while the group before runs. Three have not,
    but then the others keep the tensor cores busy."""
    row = ROWS * ctx.consumer + 2 * ctx.warp + (ctx.lane >> 3)
    pixel = (row * (PAIRS + 1) + (ctx.lane & 7)) * (2 * CHANNELS)
    offsets = ptx.swizzled(pixel, 2 * CHANNELS), ptx.swizzled(pixel + 2 * CHANNELS, 2 * CHANNELS)
    PENDING: tl.constexpr = 1 if C.num_consumers == 2 else 0
    in_flight = state.stage * 0
    for _ in range(tile.num_k_blocks >> 1):
        empty_barrier = consumer_wait(state)
        stage = state.buffers + state.stage * C.stage_bytes
        lines, b = (stage + offsets[0], stage + offsets[1]), descriptor_address(stage + C.a.nbytes)
        acc = ptx.wgmma_wait(_issue_step(acc, lines, b, tile.zero, 0, OUTER, C), PENDING)
        if PENDING:  # the stage before is done with now
            ptx.barrier_arrive(in_flight, tl.where(in_flight != 0, ctx.lane, NO_LANE), C.cluster_size)
            in_flight = empty_barrier
        acc = ptx.wgmma_wait(_issue_step(acc, lines, b, tile.zero, 1, OUTER, C), PENDING)
        if not PENDING:
            ptx.barrier_arrive(empty_barrier, ctx.lane, C.cluster_size)
        state = advance(state, C.num_stages)
    if PENDING:
        acc = ptx.wgmma_wait(acc, 0)  # for the last group
        ptx.barrier_arrive(in_flight, ctx.lane, C.cluster_size)
    return acc, state


@gluon.jit
def _take_residual(state: PipelineState, ctx: WarpContext, C: tl.constexpr) -> tl.tuple:
    """A subtile's pairs of values, in the accumulators' order, and the state after their stage."""
    empty_barrier = consumer_wait(state)
    row = 64 * ctx.consumer + 16 * ctx.warp + (ctx.lane & 15)
    line = (
        state.buffers + state.stage * C.stage_bytes + ptx.swizzled(row * 2 * CHANNELS + (ctx.lane & 16), 2 * CHANNELS)
    )
    pairs = ()
    for i in tl.static_range(tl.constexpr(C.block_n // 16)):
        pairs = pairs + ptx.load_matrices((line ^ (i % 2 * 32)) + i // 2 * C.block_m * CHANNELS)
    ptx.effect("bar.warp.sync -1;")  # for all lanes' reads, before one releases the stage
    ptx.barrier_arrive(empty_barrier, ctx.lane, C.cluster_size)
    return pairs, advance(state, C.num_stages)


@gluon.jit
def _first_sums(state: PipelineState, ctx: WarpContext, C: tl.constexpr) -> tl.tuple:
    """m1 and m2 such that their sum and their difference are the residual, at the products' scale."""
    DTYPE: tl.constexpr = tl.float16 if C.a.dtype == "float16" else tl.bfloat16
    HALF: tl.constexpr = 1.0 if C.a.dtype == "float16" else 0.125
    even, state = _take_residual(state, ctx, C)
    odd, state = _take_residual(state, ctx, C)
    even, odd, m1, m2 = ptx.widened(even, DTYPE), ptx.widened(odd, DTYPE), (), ()
    for i in tl.static_range(len(even)):
        m1, m2 = m1 + (even[i] * HALF + odd[i] * HALF,), m2 + (even[i] * HALF - odd[i] * HALF,)
    return m1 + m2, state


@gluon.jit
def sum_run(
    acc: tl.tuple,
    stage_acc: tl.tuple,
    state: PipelineState,
    tile: Patch,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    ctx: WarpContext,
    C: tl.constexpr,
) -> tl.tuple:
    """The run is always the whole sum."""
    if C.preloads:
        acc, state = _first_sums(state, ctx, C)
    else:
        acc = ptx.filled(len(acc), 0.0)
    m, state = _add_products(acc, state, tile, ctx, False, C)
    even, odd = (), ()
    for i in tl.static_range(len(m) // 2):
        even = even + (m[i] + m[len(m) // 2 + i],)
        odd = odd + (tl.fma(m[len(m) // 2 + i], -2.0, even[i]),)  # so that both can stay in their registers
    y, state = _add_products(even + odd, state, tile, ctx, True, C)
    acc = ()
    for i in tl.static_range(len(y)):
        # In float16 an infinity may be a transform's overflow. As a NaN, it is summed again directly.
        acc = acc + (tl.fma(y[i], 0.0, y[i] * 0.5) if C.a.dtype == "float16" else y[i] * 4.0,)
    return acc, stage_acc, state


@gluon.jit
def output_coords(
    params: WinogradParams, tile: Patch, row: tl.tensor, column: tl.tensor, within: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Rows count (consumer, even or odd, row of the patch, pair). The tile's zero stops the assembler from working out
    each row's part of an address before the main loop, which has no registers to keep them."""
    row += tile.zero
    h = tile.top + (row >> 7) * ROWS + ((row >> 3) & 7)
    w = 2 * (tile.pair + (row & 7)) + ((row >> 6) & 1)
    return map_output(params.output, 0, (tile.sample, tile.frame, h, w), tile.n + column, within)
