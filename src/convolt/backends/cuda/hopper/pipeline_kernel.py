"""The one persistent main loop of GEMM and of the three passes of convolution.

A tile is block_m x block_n of the result. It stays in the accumulators of one to three consumer warpgroups, each on
rows of its own, while k goes by in blocks of block_k. Producer warps bring each k-block of both operands by TMA into
a ring of stages. All the consumers read a stage's one copy of b, and two blocks may form a cluster that multicasts
it. A block stays on its multiprocessor and takes tile after tile, so the ring fills for the next tile while the
epilogue stores this one.

A mainloop policy supplies its `params` and three functions:

- GET_TILE(params, coord, C): a tuple that describes the tile. Its sum takes `num_k_blocks` stages, of which the first
  `full_k_blocks` are full and the rest `C.tail_k_steps` deep.
- LOAD_TILE(params, tile, k_begin, k_end, maps, state, producer, C): fills the stages of a range of those k-blocks.
- OUTPUT_COORDS: as in `epilogue_kernel`.

One whose stages are not a plain product of a and b also supplies a SUM_RUN, in place of `sum_run`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.epilogue import Strided
from ..common.scheduler_kernel import TileScheduler, k_range, tile_at
from ..common.store.epilogue_kernel import (
    Output,
    StoreConfig,
    Subtile,
    WarpContext,
    prefetch_epilogue,
    store_nan_flag,
    store_subtile,
)
from ..common.store.statistics_kernel import empty_statistics, part_of, store_statistics
from .operands_kernel import WGMMA_K_BYTES, SmemLayout
from .stages_kernel import (
    BARRIER_REGION,
    GLUON_BYTES,
    WARP_ROLES,
    PipelineState,
    WarpRoles,
    advance,
    consumer_wait,
    descriptor_address,
    init_barriers,
    producer_acquire,
    prologue,
    start_state,
    wait_empty,
)

NO_LANE = tl.constexpr(32)  # for `ptx.barrier_arrive`, so that nothing arrives


@dataclass(frozen=True)
class TileConfig:
    """Each consumer has `m_tiles` x 64 rows. Each operand comes in `pieces` that add up to it, and `tma_bytes` is what
    one piece of both brings to a stage.

    With `promotes`, each stage's product is added to the accumulators by an ordinary, rounded addition: tensor cores
    truncate theirs, and keep only 14 bits for float8.
    """

    a: Any  # a `SmemLayout`, or whatever the policy's SUM_RUN reads
    b: SmemLayout
    num_consumers: int
    m_tiles: int
    block_n: int
    num_stages: int
    tail_k_steps: int
    tma_bytes: int
    store: StoreConfig
    cluster_size: int = 1
    pieces: int = 1
    promotes: bool = False
    num_producers: int = 1
    pdl_early: bool = True
    preloads: bool = False  # the policy starts the accumulators from the residual

    @property
    def block_m(self) -> int:
        return 64 * self.m_tiles * self.num_consumers

    @property
    def k_steps(self) -> int:
        """wgmmas along k in a full stage."""
        return len(self.a.k_offsets)

    @property
    def block_k(self) -> int:
        return self.k_steps * WGMMA_K_BYTES // self.a.itemsize

    @property
    def piece_bytes(self) -> int:
        return self.a.nbytes + self.b.nbytes

    @property
    def stage_bytes(self) -> int:
        return self.pieces * self.piece_bytes

    @property
    def staging_offset(self) -> int:
        """Shared memory holds the barriers, the stages, and from here each consumer's staging buffers."""
        return BARRIER_REGION + self.num_stages * self.stage_bytes

    @property
    def shared_bytes(self) -> int:
        return self.staging_offset + self.num_consumers * self.store.nbytes

    @property
    def roles(self) -> WarpRoles:
        return WARP_ROLES[self.num_consumers]

    @property
    def piece_products(self) -> int:
        """The pairs of pieces whose product is large enough to matter."""
        return self.pieces * (self.pieces + 1) // 2

    def descriptor_offset(self, operand: int, index: int, k_steps: int) -> int:
        """Where the `index`th wgmma of a stage finds a (0) or b (1), over 16. The smallest products come first."""
        pairs = [(i, rank - i) for rank in reversed(range(self.pieces)) for i in range(rank + 1)]
        start = pairs[index // k_steps][operand] * self.piece_bytes + operand * self.a.nbytes
        return (start + (self.a, self.b)[operand].k_offsets[index % k_steps]) // 16


class TileCoord(NamedTuple):
    """A tile's batch index, its first row and column, and the first row of its cluster."""

    batch: Any
    m: Any
    n: Any
    cluster_m: Any


class Producer(NamedTuple):
    """A producer warp: which of them, its block's rank in the cluster, and whether this lane arms full barriers."""

    warp: Any
    cluster_rank: Any
    is_leader: Any


@gluon.jit
def _get_tile(
    params: tl.tuple,
    scheduler: TileScheduler,
    index: tl.tensor,
    cluster_rank: tl.tensor,
    C: tl.constexpr,
    GET_TILE: tl.constexpr,
) -> tl.tuple:
    """The tile with this index, which part of a split sum it is, and that part's range of k-blocks."""
    split, batch, m_block, n_block = tile_at(scheduler, index)
    m = m_block * (C.cluster_size * C.block_m)
    tile = GET_TILE(params, TileCoord(batch, m + cluster_rank * C.block_m, n_block * C.block_n, m), C)
    k_begin, k_end = k_range(scheduler, split, tile.num_k_blocks)
    return tile, split, k_begin, k_end


@gluon.jit
def acquire_stage(state: PipelineState, producer: Producer, C: tl.constexpr) -> tl.tuple:
    """For LOAD_TILE: the address of an empty stage, the full barrier for its copies, and the state after it."""
    full_barrier = producer_acquire(state, C.pieces * C.tma_bytes, producer.is_leader)
    return state.buffers + state.stage * C.stage_bytes, full_barrier, advance(state, C.num_stages)


@gluon.jit
def _issue_stage(
    acc: tl.tuple, state: PipelineState, ctx: WarpContext, accumulate: tl.tensor, K_STEPS: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """Start one stage's wgmmas as one group. Unless they `accumulate`, the first overwrites `acc`."""
    b = descriptor_address(state.buffers) + state.stage * (C.stage_bytes // 16)
    a = b + ctx.consumer * (C.m_tiles * C.a.m_tile_stride // 16)
    acc = ptx.wgmma_fence(acc)
    for i in tl.static_range(C.piece_products * K_STEPS):
        issued = ()
        for m in tl.static_range(tl.constexpr(C.m_tiles)):
            a_desc = a + (C.descriptor_offset(0, i, K_STEPS) + m * C.a.m_tile_stride // 16)
            b_desc = b + C.descriptor_offset(1, i, K_STEPS)
            fragment = ptx.part(acc, m * C.block_n // 2, C.block_n // 2)
            issued = issued + ptx.wgmma(fragment, a_desc, b_desc, accumulate if i == 0 else True, C)
        acc = issued
    ptx.effect("wgmma.commit_group.sync.aligned;")
    return acc


@gluon.jit
def _mainloop(
    carried: tl.tuple, num_k_blocks: tl.tensor, ctx: WarpContext, K_STEPS: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """`in_flight` is the empty barrier of the stage whose wgmmas may still be running, or 0 at a run's start."""
    acc, stage_acc, state, in_flight = carried
    for _ in range(num_k_blocks):
        empty_barrier = consumer_wait(state)
        if C.promotes:
            # Wait for this stage's own wgmmas, whose result is added at once.
            stage_acc = ptx.wgmma_wait(_issue_stage(stage_acc, state, ctx, False, K_STEPS, C), 0)
            ptx.barrier_arrive(empty_barrier, ctx.lane, C.cluster_size)
            acc = ptx.added(acc, stage_acc)
        else:
            # Wait only for the stage before, and release that: the tensor cores always have a group queued.
            acc = ptx.wgmma_wait(_issue_stage(acc, state, ctx, in_flight != 0, K_STEPS, C), 1)
            ptx.barrier_arrive(in_flight, tl.where(in_flight != 0, ctx.lane, NO_LANE), C.cluster_size)
            in_flight = empty_barrier
        state = advance(state, C.num_stages)
    return acc, stage_acc, state, in_flight


@gluon.jit
def sum_run(
    acc: tl.tuple,
    stage_acc: tl.tuple,
    state: PipelineState,
    tile: tl.tuple,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    ctx: WarpContext,
    C: tl.constexpr,
) -> tl.tuple:
    """Overwrite `acc` with the sum over these k-blocks, and release all their stages."""
    carried = ptx.filled(len(acc), 0.0) if C.promotes else acc, stage_acc, state, state.stage * 0
    if C.tail_k_steps < C.k_steps:
        carried = _mainloop(carried, tl.minimum(tile.full_k_blocks, k_end) - k_begin, ctx, C.k_steps, C)
        k_begin = tl.maximum(k_begin, tile.full_k_blocks)
    acc, stage_acc, state, in_flight = _mainloop(carried, k_end - k_begin, ctx, C.tail_k_steps, C)
    if not C.promotes:
        acc = ptx.wgmma_wait(acc, 0)  # for the last stage's wgmmas
        ptx.barrier_arrive(in_flight, ctx.lane, C.cluster_size)
    return acc, stage_acc, state


@gluon.jit
def pipeline(
    maps: tl.tuple,
    params: tl.tuple,
    scheduler: TileScheduler,
    out: Output,
    C: tl.constexpr,
    GET_TILE: tl.constexpr,
    LOAD_TILE: tl.constexpr,
    OUTPUT_COORDS: tl.constexpr,
    SUM_RUN: tl.constexpr,
) -> None:
    """`maps` holds those of a and b for each piece, then the result's if it leaves by TMA."""
    maps = ptx.tensor_maps(maps)
    smem, warp, lane = ptx.shared_base(), ptx.warp_id(), ptx.thread_id() & 31
    if warp == 0:
        init_barriers(smem + GLUON_BYTES, C.num_stages, 4 * C.num_consumers * C.cluster_size)
    prologue(maps, warp, C.cluster_size, C.roles.warps, C.pdl_early)
    state = start_state(smem + GLUON_BYTES, smem + C.staging_offset - C.num_stages * C.stage_bytes)
    cluster_rank, cluster = tl.program_id(0) % C.cluster_size, tl.program_id(0) // C.cluster_size
    num_clusters = tl.num_programs(0) // C.cluster_size
    if warp < 4 * C.num_consumers:
        ptx.set_registers(C.roles.consumer)
        ctx = WarpContext(warp >> 2, warp & 3, lane, smem + C.staging_offset + (warp >> 2) * C.store.nbytes)
        NUM_ACC: tl.constexpr = C.m_tiles * C.block_n // 2  # 64 x block_n values over 128 threads
        acc, stage_acc, nan_probe = ptx.filled(NUM_ACC, 0.0), ptx.filled(NUM_ACC if C.promotes else 1, 0.0), 0.0
        statistics = empty_statistics(C.block_n, C)
        # The total is touched once a run, so it waits in local memory, and a long sum keeps the largest tiles.
        earlier_runs = None if scheduler.run is None else ptx.local_array(NUM_ACC)
        for index in range(cluster, scheduler.num_tiles, num_clusters):
            tile, split, k_begin, k_end = _get_tile(params, scheduler, index, cluster_rank, C, GET_TILE)
            prefetch_epilogue(
                out, ptx.named(Subtile, params, tile, ctx.consumer * C.m_tiles * 64), ctx, C, OUTPUT_COORDS
            )
            if C.promotes or not C.store.plain:
                # Accumulators that start afresh leave their registers to the epilogue as they are stored.
                acc = ptx.filled(NUM_ACC, 0.0)
            if scheduler.run is None:
                acc, stage_acc, state = SUM_RUN(acc, stage_acc, state, tile, k_begin, k_end, ctx, C)
            else:
                for run_begin in range(k_begin, k_end, scheduler.run):
                    run_end = tl.minimum(run_begin + scheduler.run, k_end)
                    acc, stage_acc, state = SUM_RUN(acc, stage_acc, state, tile, run_begin, run_end, ctx, C)
                    acc = ptx.add_local(acc, earlier_runs, run_begin > k_begin)
                    ptx.store_local(earlier_runs, acc, run_end < k_end)
            if out.nan_flags is not None:
                nan_probe += ptx.total(acc)
            pointer = out.result.pointer
            if scheduler.split_k is not None:
                pointer += split * scheduler.split_k.pitch
            for m in tl.static_range(tl.constexpr(C.m_tiles)):
                statistics = store_subtile(
                    ptx.part(acc, m * C.block_n // 2, C.block_n // 2),
                    statistics,
                    ptx.named(
                        Output,
                        ptx.named(Strided, pointer, out.result.strides),
                        out.scales,
                        out.epilogue,
                        out.expression,
                        out.nan_flags,
                    ),
                    maps[len(maps) - 1],
                    ptx.named(Subtile, params, tile, (ctx.consumer * C.m_tiles + m) * 64),
                    ctx,
                    m,
                    C,
                    OUTPUT_COORDS,
                )
            if C.store.statistics:
                part, is_last = part_of(scheduler.statistics, index)
                if is_last:
                    entry = (part * C.cluster_size + cluster_rank) * C.num_consumers + ctx.consumer
                    store_statistics(statistics, scheduler.statistics, entry, tile.n, ctx, C.block_n, C)
                    statistics = empty_statistics(C.block_n, C)
        store_nan_flag(out, nan_probe, ctx, C.num_consumers)
        if C.store.tma:
            ptx.stores_wait(0)  # for the last TMA stores to read shared memory, which goes with the block
    else:
        ptx.set_registers(C.roles.producer)
        if warp < 4 * C.num_consumers + C.num_producers:
            producer = Producer(warp & 3, cluster_rank, ptx.thread_id() == 128 * C.num_consumers)
            for index in range(cluster, scheduler.num_tiles, num_clusters):
                tile, _, k_begin, k_end = _get_tile(params, scheduler, index, cluster_rank, C, GET_TILE)
                state = LOAD_TILE(params, tile, k_begin, k_end, maps, state, producer, C)
            if C.cluster_size > 1:
                # The other block's consumers arrive at this one's empty barriers, which must outlive them.
                for _stage in range(C.num_stages):
                    wait_empty(state)
                    state = advance(state, C.num_stages)


@gluon.jit
def load_matrix(
    tensor_map: tl.tensor,
    outer: tl.tuple,
    mn: tl.tensor,
    k: tl.tensor,
    smem: tl.tensor,
    full_barrier: tl.tensor,
    cluster_rank: tl.tensor,
    C: tl.constexpr,
    IS_B: tl.constexpr,
) -> None:
    """One stage of an operand whose map is (*outer, m or n, k), or (*outer, k, m or n) if it is transposed.

    Each block of a cluster multicasts its part of b to all of them. See `operands_plan.matrix_map`.
    """
    LAYOUT: tl.constexpr = C.b if IS_B else C.a
    EXTENT: tl.constexpr = C.block_n if IS_B else C.block_m
    MULTICAST: tl.constexpr = C.cluster_size if IS_B else 1
    if LAYOUT.transposed:
        ROWS: tl.constexpr = LAYOUT.slab_stride // LAYOUT.swizzle // MULTICAST
        for i in tl.static_range((EXTENT + LAYOUT.slab - 1) // LAYOUT.slab):
            at = outer + (k + cluster_rank * ROWS, mn + i * LAYOUT.slab)
            to = smem + i * LAYOUT.slab_stride + cluster_rank * (ROWS * LAYOUT.swizzle)
            ptx.tma_load(tensor_map, at, to, full_barrier, (), MULTICAST)
    else:
        BOXES: tl.constexpr = (EXTENT + 255) // 256  # a TMA box has at most 256 rows
        ROWS: tl.constexpr = EXTENT // BOXES // MULTICAST
        for i in tl.static_range(BOXES):
            row = (i * MULTICAST + cluster_rank) * ROWS
            ptx.tma_load(tensor_map, outer + (mn + row, k), smem + row * LAYOUT.swizzle, full_barrier, (), MULTICAST)
