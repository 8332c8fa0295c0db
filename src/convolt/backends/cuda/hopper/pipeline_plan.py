"""Plans the persistent main loop: what a mainloop policy describes, and the choice of stages, split-K and grid."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ....planning import Planner, Schedule, chain
from ....problem import Conv, Epilogue, Gather, Gemm, View, cdiv, distinct, round_up, symbols, total
from ..common.accumulation import run_length
from ..common.integers import divisor, integer
from ..common.repair_plan import repair
from ..common.scheduler_kernel import SplitK
from ..common.scheduler_plan import BAND_COLUMNS, partials, tile_scheduler
from ..common.store import statistics_plan
from ..common.store.epilogue_kernel import StoreConfig
from ..common.store.epilogue_plan import expression_registers, nan_flags, output, tma_store_maps
from ..common.store.statistics_kernel import StatisticsSchedule
from ..device import Gpu
from ..jit.launch import Launch, TensorMap
from .costs import A_CLOCKS, PipelineCounts, TmaRows
from .operands_kernel import SmemLayout
from .pipeline_kernel import TileConfig, pipeline, sum_run
from .stages_kernel import BARRIER_REGION, GLUON_BYTES, MAX_STAGES, WARP_ROLES

SPARE_REGISTERS = 32  # that a consumer needs beside its accumulators
RESIDUAL_REGISTERS = 16  # and more to add a residual without spilling
MAX_BLOCK_N = 256  # the widest wgmma
RESERVED_SHARED = 1024  # bytes that the driver takes for each resident block
MIN_STAGES = 3  # one that is multiplied, one that is not yet released, and one that loads
MIN_SPLIT_K_BLOCKS = 4  # in each part of a split sum
RIVALS, CLOSE = 3, 1.2  # tiles that other sizes of a class try, and how much slower than the best they may be
RAGGED_WAVE = 0.35  # the part of a wave that is lost at the end where tiles differ in length
WARPGROUP_SHAPES = ((1, 1), (1, 2), (2, 1), (3, 1), (2, 2), (3, 2), (2, 4))  # consumers, and 64-row tiles for each
BLOCK_N_LIMITS = (256, 192, 160, 128, 96, 64, 32)  # under each of which n is cut into equal blocks


class Tiling(NamedTuple):
    """One way to tile a policy's product. A tile takes `num_k_blocks` stages, `num_tails` of them `tail_k_steps`
    deep, and each stage these `copies`. `density` is the part of all k-blocks that is not skipped."""

    num_consumers: int
    m_tiles: int
    block_n: int
    cluster_size: int
    a: Any  # as in `TileConfig`
    b: SmemLayout
    tma_bytes: int
    copies: tuple[TmaRows, ...]
    batch: int
    num_m_blocks: int
    num_n_blocks: int
    num_k_blocks: int
    tail_k_steps: int
    num_tails: int = 0
    density: float = 1.0
    num_producers: int = 1
    a_clocks: int = A_CLOCKS
    serial_clocks: int = 0  # of a stage, in which nothing is multiplied
    splits: int = 1  # of the sum; known only by the time of `arguments`
    held: int = 0  # registers that the main loop takes beside the accumulators
    detail: Any = None  # for the policy's own `arguments`

    @property
    def num_tiles(self) -> int:
        return self.batch * round_up(self.num_m_blocks, self.cluster_size) * self.num_n_blocks

    @property
    def free_registers(self) -> int:
        """What a consumer has left for a larger epilogue."""
        return WARP_ROLES[self.num_consumers].consumer - self.block_n * self.m_tiles // 2 - SPARE_REGISTERS - self.held


class Candidate(NamedTuple):
    cost: float
    counts: PipelineCounts
    tiling: Tiling
    store: StoreConfig
    splits: int
    num_stages: int
    num_buffers: int
    blocks_per_sm: int
    statistics: StatisticsSchedule | None = None


def tile_shapes(m: int, n: int, promotes: bool) -> Iterator[tuple[int, int, int, int]]:
    """(num_consumers, m_tiles, block_n, cluster_size) for a product of this size."""
    counts = [cdiv(n, limit) for limit in BLOCK_N_LIMITS]
    even = {round_up(cdiv(n, count), 16 if count > 1 else 8) for count in counts}  # tiles start on 32-byte sectors
    widths = sorted(even | (set(range(128, 257, 16)) if n > 1024 else set()))  # one of these may fill whole waves
    for num_consumers, m_tiles in WARPGROUP_SHAPES:
        block_m = 64 * num_consumers * m_tiles
        if block_m >= m + 64 * max(m_tiles - 1, 1):  # a smaller shape covers m too
            continue
        spare = SPARE_REGISTERS - 8 * (promotes and m_tiles == 1 and num_consumers == 2)  # admits 128 x 208
        for block_n in widths:
            accumulators = block_n * m_tiles // (1 if promotes else 2)
            lopsided = block_n < min(n, 96) and block_m > 128  # it would load a many times for few columns
            if accumulators + spare <= WARP_ROLES[num_consumers].consumer and not lopsided:
                yield num_consumers, m_tiles, block_n, 1
                # Multicast needs halves of b that are whole groups of 8 rows, and pays only on large tiles.
                if m > block_m >= 128 and block_n % 16 == 0 and block_n >= 96 and num_consumers > 1:
                    yield num_consumers, m_tiles, block_n, 2


class MainloopPolicy(ABC):
    """`functions` are the kernel's GET_TILE, LOAD_TILE and OUTPUT_COORDS. `result` and `epilogue` are over the
    coordinates that the last gives. `before` prepares the operands.

    A product that `flags_nans` multiplies by zeros that are not in the problem, so its NaNs are recomputed afterwards.
    """

    functions: tuple[Any, Any, Any]
    sum_run: Any = sum_run
    why: str
    problem: Conv | Gemm
    result: View
    epilogue: Epilogue
    partials_order: tuple[int, ...] = (0, 1, 2, 3, 4, 5)  # of the coordinates, in which partial sums are stored best
    before: tuple[Schedule, ...] = ()
    after: tuple[Schedule, ...] = ()
    pieces: int = 1
    promotes: bool = False
    preloads: bool = False
    flags_nans: bool = False
    m: int  # the rows of one product of the batch; only for statistics, as are the next two
    samples: int = 1  # that the batch counts first, if any does
    column_phases: int = 1  # how many times the columns go through the channels
    allows: Callable[[Hashable], bool]

    @abstractmethod
    def tilings(self) -> Iterator[Tiling]: ...

    @abstractmethod
    def arguments(self, tiling: Tiling, config: TileConfig) -> tuple[tuple[TensorMap, ...], Any]:
        """The maps of a and b for each piece, and the kernel's `params`."""

    @abstractmethod
    def store(self, gpu: Gpu, tiling: Tiling, result: View, epilogue: Epilogue) -> StoreConfig | None: ...

    def tile_shapes(self, m: int, n: int) -> Iterator[tuple[int, int, int, int]]:
        """For `tilings`: the shapes that the planner wants tried."""
        return filter(self.allows, tile_shapes(m, n, self.promotes))

    def choices(self, tiling: Tiling) -> list[Hashable]:
        """What `tilings` must be allowed, to give this one at another size."""
        return [tiling[:4]]

    def schedules(self, planner: Planner[Gpu]) -> Iterator[Schedule]:
        gpu, candidates = planner.device, []
        room = planner.limit - sum(b.nbytes or 0 for part in self.before for b in part.steps[-1].writes)
        if room < 0:  # only chunks can fit, and whether they are tried rests on the unhindered cost
            room = planner.limit
        partial = partials(self.result, 1, self.partials_order).select(6, 0)
        stores: dict[tuple[int, bool], StoreConfig | None] = {}
        self.allows = planner.allows
        for tiling in self.tilings():
            if self.epilogue.residual and tiling.free_registers < RESIDUAL_REGISTERS:
                continue
            for splits in self._split_counts(tiling, gpu, room):
                if (key := (tiling.block_n, splits > 1)) not in stores:
                    written = (partial, Epilogue()) if splits > 1 else (self.result, self.epilogue)
                    stores[key] = self.store(gpu, tiling, *written)
                if (store := stores[key]) is None or tiling.free_registers < expression_registers(store) > 0:
                    continue
                if fitted := self._fit_shared(tiling, store, splits, gpu):
                    counts = self._counts(tiling, store, splits, fitted[0], fitted[2], gpu)
                    candidates.append(Candidate(counts.time(gpu), counts, tiling, store, splits, *fitted))
        return self._best(
            candidates, lambda c: gpu.with_launch_overhead(c.cost, 1 + (c.splits > 1), c.splits > 1), planner
        )

    def schedules_with_statistics(self, planner: Planner[Gpu], sets: int) -> Iterator[Schedule]:
        """Schedules that also take each column's statistics, over each of `sets` equal runs of rows.

        A batch, if there is one, must be of samples, rows or phases, and not of groups.
        """
        self.allows = planner.allows
        candidates = filter(None, (self._with_statistics(tiling, sets, planner.device) for tiling in self.tilings()))
        return self._best(list(candidates), lambda c: c.cost, planner)

    def _best(
        self, candidates: list[Candidate], cost: Callable[[Candidate], float], planner: Planner[Gpu]
    ) -> Iterator[Schedule]:
        """Which tile fills its last wave changes from size to size, so the route keeps the best of a few areas."""
        rivals: dict[int, Tiling] = {}
        ranked = [] if planner.guide else sorted(candidates, key=cost)
        if ranked and ranked[0].cost + total(part.cost for part in self.before) > CLOSE * planner.ceiling:
            return
        for t in (c.tiling for c in ranked if cost(c) < CLOSE * cost(ranked[0])):
            rivals.setdefault(t.num_consumers * t.m_tiles * t.block_n, t)
        choices = [choice for t in [*rivals.values()][:RIVALS] for choice in self.choices(t)]
        for candidate in planner.shortlist(candidates, cost):
            yield planner.marked(self._schedule(candidate, planner), *choices)

    def _with_statistics(self, t: Tiling, sets: int, gpu: Gpu) -> Candidate | None:
        """Blocks keep their columns from tile to tile if they come in whole teams, one cluster for each n-block."""
        channels, team = self.result.shape[5], t.num_n_blocks * t.cluster_size
        ragged = self.m // sets % (64 * t.num_consumers * t.m_tiles * t.cluster_size)
        if (sets > self.samples and (ragged or t.batch > 1)) or t.num_n_blocks * t.block_n > BAND_COLUMNS:
            return None
        if t.m_tiles >= 4:  # ptxas may mix up their rows' predicates: see `statistics_kernel._if_present`
            return None
        store = statistics_plan.with_statistics(
            gpu, self.store(gpu, t, self.result, self.epilogue), self.epilogue, sets
        )
        gpu = gpu._replace(multiprocessors=gpu.multiprocessors // team * team)
        if not (store and gpu.multiprocessors and (fitted := self._fit_shared(t, store, 1, gpu))):
            return None
        if t.free_registers < statistics_plan.registers(store, t.block_n):
            return None
        m_blocks = t.num_tiles // team // sets
        teams = min(sets * m_blocks, gpu.multiprocessors * fitted[2] // team)
        warpgroups = t.cluster_size * t.num_consumers
        statistics = statistics_plan.schedule(
            store, channels, self.column_phases, sets, m_blocks, t.num_n_blocks, teams, warpgroups
        )
        counts = self._counts(t, store, 1, fitted[0], fitted[2], gpu)
        extra = statistics_plan.cost(gpu, statistics) + statistics_plan.waiting(gpu, store, self.epilogue.operands)
        return Candidate(counts.time(gpu) + extra, counts, t, store, 1, *fitted, statistics)

    def _split_counts(self, t: Tiling, gpu: Gpu, room: int) -> list[int]:
        """Counts of parts along k that fill one wave, or the fewest waves that leave little idle."""
        blocks = gpu.multiprocessors * (2 if t.num_consumers == 1 else 1)
        most = min(t.num_k_blocks // MIN_SPLIT_K_BLOCKS, room // (4 * self.result.size + 1024))
        if t.density < 1 or self.epilogue.sums_channels or most < 2 or t.num_tiles > 2 * blocks:
            return [1]
        waves = (1, 2, 3) if t.num_tiles > 16 else (1,)  # few tiles fill one wave closely enough
        wanted = tuple(min(count * blocks // t.num_tiles, most) for count in waves)
        wanted += (wanted[0] // 2,) * (t.num_consumers == 1)  # one block on each multiprocessor
        return distinct([1, *(cdiv(t.num_k_blocks, cdiv(t.num_k_blocks, count)) for count in wanted if count > 1)])

    def _fit_shared(self, t: Tiling, store: StoreConfig, splits: int, gpu: Gpu) -> tuple[int, int, int] | None:
        """The stages, staging buffers and blocks that a multiprocessor's shared memory holds."""
        stage = self.pieces * (t.a.nbytes + t.b.nbytes)
        for blocks_per_sm in (2, 1) if t.num_consumers == 1 and t.num_tiles * splits > gpu.multiprocessors else (1,):
            room = (gpu.shared_bytes + RESERVED_SHARED) // blocks_per_sm - RESERVED_SHARED
            room -= BARRIER_REGION + GLUON_BYTES.value
            buffer = t.num_consumers * store.buffer_bytes
            chunks = t.m_tiles * cdiv(t.block_n, 64) if store.tma else 1
            # A long sum gains more from a fourth stage than from a staging buffer for each chunk.
            reserved = min(MIN_STAGES + (t.num_k_blocks > 16), t.num_k_blocks + 1)
            num_buffers = max(min(chunks, (room - reserved * stage) // max(buffer, 1)), 1)
            num_stages = min((room - num_buffers * buffer) // stage, MAX_STAGES)
            if num_stages >= MIN_STAGES:
                return num_stages, num_buffers, blocks_per_sm
        return None

    def _counts(
        self, t: Tiling, store: StoreConfig, splits: int, num_stages: int, blocks_per_sm: int, gpu: Gpu
    ) -> PipelineCounts:
        m_tiles, piece_products = t.num_consumers * t.m_tiles, self.pieces * (self.pieces + 1) // 2
        k_steps = len(t.a.k_offsets) - (len(t.a.k_offsets) - t.tail_k_steps) * t.num_tails / t.num_k_blocks
        waves: float = cdiv(t.num_tiles * splits, gpu.multiprocessors)
        if t.density < 1:  # tiles differ in length, so the waves are ragged, and one of them is whole
            waves = symbols.most(waves, t.num_tiles / gpu.multiprocessors + RAGGED_WAVE, 1 / t.density)
        # Of a tile that is mostly past the result's edge, only what exists costs a store, and half as much again.
        stored_columns = min(m_tiles * t.block_n, 1.5 * self.result.size / t.num_tiles / 64)
        is_wgrad = getattr(self.problem, "role", "") == "wgrad"
        return PipelineCounts(
            waves=waves,
            k_blocks=cdiv(t.num_k_blocks, splits) * t.density,
            wgmmas=m_tiles * k_steps * piece_products,
            block_n=t.block_n,
            num_consumers=t.num_consumers,
            stage_bytes=self.pieces * t.tma_bytes,
            copies=t.copies * self.pieces,
            num_stages=num_stages,
            cluster_size=t.cluster_size,
            promotes=self.promotes,
            two_blocks=blocks_per_sm > 1,
            store_clocks=store.clocks * stored_columns,
            nbytes=self.problem.bytes,
            partial_bytes=4 * self.result.size * splits * (splits > 1),
            im2col=isinstance(self.problem, Conv),
            idle=1 - t.num_tiles * splits / gpu.multiprocessors if is_wgrad else 0,
            a_clocks=t.a_clocks,
            serial_clocks=t.serial_clocks,
        )

    def _schedule(self, candidate: Candidate, planner: Planner[Gpu]) -> Schedule:
        cost, _, t, store, splits, num_stages, num_buffers, blocks_per_sm, statistics = candidate
        gpu, result, epilogue, after = planner.device, self.result, self.epilogue, []
        written, split_k, store = result, None, replace(store, num_buffers=num_buffers)
        cluster_tiles = t.num_tiles // t.cluster_size
        if splits > 1:
            written = partials(self.result, splits, self.partials_order)
            after.append(replace(planner.best(Gather.copy(written, result, epilogue)), cost=0))  # `counts` has its cost
            result, epilogue = written.select(6, 0), Epilogue()
            pitch = integer(written.strides[6], written.reach[1])
            split_k = SplitK(divisor(cluster_tiles), cdiv(t.num_k_blocks, splits), pitch)
        config = TileConfig(
            a=t.a,
            b=t.b,
            num_consumers=t.num_consumers,
            m_tiles=t.m_tiles,
            block_n=t.block_n,
            num_stages=num_stages,
            tail_k_steps=t.tail_k_steps,
            tma_bytes=t.tma_bytes,
            store=store,
            cluster_size=t.cluster_size,
            pieces=self.pieces,
            promotes=self.promotes,
            preloads=self.preloads,
            num_producers=t.num_producers,
            pdl_early=splits == 1,
        )
        blocks = min(cluster_tiles * splits, gpu.multiprocessors * blocks_per_sm // t.cluster_size) * t.cluster_size
        if statistics:
            blocks = statistics.teams.size * t.num_n_blocks * t.cluster_size
        flags = nan_flags(blocks, t.num_consumers) if self.flags_nans else None
        if flags:
            after.append(repair(self.problem, flags, planner))
        maps, params = self.arguments(t._replace(splits=splits), config)
        out = output(result, epilogue, flags, written)
        run = run_length(cdiv(t.num_k_blocks, splits), 1 if self.promotes else config.piece_products * config.k_steps)
        m_blocks = cdiv(t.num_m_blocks, t.cluster_size)
        scheduler = tile_scheduler(m_blocks, t.num_n_blocks, t.block_n, cluster_tiles * splits, split_k)
        scheduler = scheduler._replace(statistics=statistics, run=run)
        values = (maps + tma_store_maps(result, store), params, scheduler, out, config, *self.functions, self.sum_run)
        # Blocks that start early would pair up on the first multiprocessors to fall idle, if two fitted on one.
        over_half = gpu.shared_bytes // 2 + RESERVED_SHARED
        launch = Launch(
            pipeline,
            (blocks,),
            dict(zip(pipeline.arg_names, values)),
            config.roles.warps,
            registers=config.roles.entry,
            shared=max(config.shared_bytes, over_half) if blocks_per_sm == 1 else config.shared_bytes,
            cluster=t.cluster_size,
            pdl=True,
        )
        tiles = {"rows": config.block_m, "columns": config.block_n, "depth": config.block_k}
        tiles |= {"consumers": t.num_consumers, "stages": num_stages, "cluster": t.cluster_size, "splits": splits}
        why = self.why + ("; partial sums are added in a fixed order" if splits > 1 else "")
        why += f"; float32 as {self.pieces} bfloat16 pieces" if self.pieces > 1 else ""
        main = Schedule((launch,), cost, why, tiles, route=planner.chose(t[:4]))
        return chain(*self.before, main, *after, *self.after, main=main)
