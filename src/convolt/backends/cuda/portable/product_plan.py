"""Chooses tiles for the `product` kernel, given which axes of an iteration space are its batch, m, n and k."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import triton.language as tl

from ....planning import Planner, Schedule
from ....problem import ITEMSIZE, cdiv, distinct
from ....problem.views import FLOAT8S, Shape
from ..common import tile_costs as costs
from ..common.accumulation import longest_run, run_length
from ..common.expression import instructions
from ..common.gather_plan import SHORTEST_SPLIT, with_split_k_reduction
from ..common.integers import divisor, integer, power_of_two
from ..common.iteration_space import Operand, StridedSpace
from ..common.tile_plan import BATCH, Access, K, M, N, TileShape, Tiling, Walks
from ..costs.portable import PortableRates
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Launch
from .product_kernel import Mma, product

# block_m, block_n and warps.
SHAPES = (
    (128, 256, 8), (256, 128, 8), (128, 128, 8), (256, 64, 8), (128, 128, 4), (128, 64, 4), (64, 128, 4),
    (64, 64, 4), (256, 32, 4), (128, 32, 4), (64, 32, 4), (32, 32, 4), (256, 16, 4), (128, 16, 4), (64, 16, 4),
    (32, 16, 2), (16, 16, 1),
)  # fmt: skip
REGISTERS = 65536  # of a multiprocessor
OTHER_REGISTERS = 36  # of a thread, for coordinates, pointers and the loop
MOST_BLOCKS = 16  # that a multiprocessor holds
RESULT_STAGING = 1 << 15  # bytes through which Triton changes a result's layout, at most
INTERLEAVED_BYTES = 256  # batches that lie closer than this share cache lines
RESERVED = 1024  # bytes of shared memory for barriers and the system
SHORT = 16  # float32 sums of fewer terms leave no room for the error of splitting
UNROLLED = 512  # the longest window that is unrolled


class ProductTile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    splits: int = 1


class Arithmetic(NamedTuple):
    """How tiles are multiplied, and what that takes."""

    method: str  # "plain", "tf32" or "split"
    dtype: str  # of the tiles
    flops: float  # of one multiprocessor in a microsecond
    accumulators: int  # the most that a thread can hold
    copies: int  # of the operands' tiles in shared memory, beside the pipeline's
    conversions: int  # instructions for each element of those
    deepest: int  # block_k
    terms: int  # that each addition to an accumulator brings


def arithmetic(dtype: str, precision: str, terms: int, gpu: Gpu) -> Arithmetic | None:
    r = gpu.rates[PortableRates]
    fma = r.issue * 1.2  # multiply-adds issue faster than integer code
    if dtype == "float64":
        if gpu.sm // 10 in (10, 11):  # Triton 3.6 crashes on a float64 dot there
            return None
        tensor = gpu.sm in (80, 90)
        return Arithmetic("plain", dtype, gpu.sm_flops / 9 if tensor else fma / 24, 32, 1, 0, 16, 1)
    if gpu.sm < 80 or (dtype == "float32" and precision == "full" and terms < SHORT):
        return Arithmetic("plain", "float32", fma, 64, 4 // ITEMSIZE[dtype], 0, 16, 1)
    if dtype in FLOAT8S:  # float8 tensor cores keep their sums in fewer bits than float32
        return Arithmetic("plain", "float16", gpu.sm_flops * r.float8, 128, 2, 2 if gpu.sm >= 89 else 6, 64, 16)
    if dtype != "float32":
        share = 1 if 90 <= gpu.sm < 120 else r.triton_mma_sync
        return Arithmetic("plain", dtype, gpu.sm_flops * share, 128, 0, 0, 128, 16)
    if precision != "full":
        return Arithmetic("tf32", dtype, gpu.sm_flops * r.tf32, 128, 1, 6, 64, 8)
    return Arithmetic("split", dtype, gpu.sm_flops * r.tf32x3, 64, 2, 9, 32, 32)


class ProductPlan:
    """`sides` holds the batch, the rows of the first operand, the columns of the second, and the depth.

    `window` is the side with the filter's taps. If it is `fixed`, its sizes are compile-time.
    """

    def __init__(
        self,
        space: StridedSpace,
        sides: Sequence[Shape],
        mma: Arithmetic,
        gpu: Gpu,
        window: int = 0,
        fixed: bool = False,
    ) -> None:
        if space.count(sides[M]) < min(64, space.count(sides[N])):  # Hopper multiplies 64 rows at a time
            space = space._replace(operands=space.operands[::-1])
            sides = sides[BATCH], sides[N], sides[M], sides[K]
            window = {M: N, N: M}.get(window, window)
        self.space, self.sides, self.mma, self.gpu, self.window = space, sides, mma, gpu, window
        self.tiling = tiling = Tiling(space, sides, window if fixed else None)
        self.loads = [self._traffic(operand, side) for operand, side in zip(space.operands, (M, N))]
        self.stores = costs.Traffic(tiling, tiling.result, tiling.result_lanes, (M, N))
        self.pipelined = gpu.sm >= 80 and all(load.width * load.itemsize >= 4 for load in self.loads)
        gathers = any(load.width == 1 for load in self.loads)
        self.unrolled = tiling.fixed == K and gathers and tiling.counts[K] <= UNROLLED
        self.stored_bytes = costs.stored_bytes(space.result)
        self.least_bytes = space.epilogue.bytes + sum(operand.view.nbytes for operand in space.operands)

    def _traffic(self, operand: Operand, side: int) -> costs.Traffic:
        """Threads that gather a fixed window run across it, so that all of them are at the same tap."""
        along, width = self.tiling.lanes(operand, (side, K))
        if (
            width == 1
            and along == self.tiling.fixed
            and operand is max(self.space.operands, key=lambda o: len(o.bounds))
        ):
            along = side + K - along
        return costs.Traffic(self.tiling, operand, (along, width), (side, K), self.window)

    def blocks(self, tile: ProductTile) -> int:
        batch, rows, columns, _ = self.tiling.counts
        return batch * cdiv(rows, tile.block_m) * cdiv(columns, tile.block_n)

    def k_blocks(self, tile: ProductTile) -> int:
        return cdiv(cdiv(self.tiling.counts[K], tile.block_k), tile.splits)

    def additions(self, tile: ProductTile) -> int:
        """To each accumulator in a step."""
        return cdiv(tile.block_k, self.mma.terms)

    def run(self, tile: ProductTile) -> int | None:
        """Float64 has bits to spare for a sum of any length."""
        return None if self.mma.dtype == "float64" else run_length(self.k_blocks(tile), self.additions(tile))

    def stage_bytes(self, tile: ProductTile) -> int:
        return (tile.block_m + tile.block_n) * tile.block_k * self.loads[0].itemsize

    def shared(self, tile: ProductTile) -> int:
        """At most this much; the result may pass through the same memory."""
        loop = self.stage_bytes(tile) * (tile.stages + self.mma.copies)
        return RESERVED + max(loop, min(tile.block_m * tile.block_n * ITEMSIZE[self.space.dtype], RESULT_STAGING))

    def registers(self, tile: ProductTile, runs: bool = False) -> float:
        """About how many a thread needs: sums, the addresses and values of its loads, and a few more."""
        words = (2 if self.mma.dtype == "float64" or self.mma.method == "split" else 1) + runs
        loaded = sum(
            side * tile.block_k * ((2 - self._literal(load, tile)) / load.width + self.mma.copies * load.itemsize / 4)
            for side, load in zip(tile, self.loads)
        )
        sums = tile.block_m * tile.block_n
        return OTHER_REGISTERS + (sums * words + max(loaded, sums * (self.stores.width == 1))) / (32 * tile.warps)

    def resident(self, tile: ProductTile, runs: bool = False) -> int:
        by_registers = int(REGISTERS / (32 * tile.warps * self.registers(tile, runs)))
        return max(min(by_registers, self.gpu.shared_bytes // self.shared(tile), MOST_BLOCKS), 1)

    def shapes(self) -> list[tuple[int, int, int]]:
        """Those that the result can fill, less those too small to be of use in a problem of this size."""
        _, rows, columns, _ = (max(power_of_two(count), 16) for count in self.tiling.counts)
        filled = [
            (m, n, warps)
            for m, n, warps in SHAPES
            if m <= rows and n <= columns and m * n <= 32 * warps * self.mma.accumulators and (warps >= 4 or m == rows)
        ]
        share = self.space.result.size * cdiv(self.tiling.counts[K], 4096) // self.gpu.multiprocessors
        least = min(max(m * n for m, n, _ in filled) // 4, share // 8)
        return [(m, n, warps) for m, n, warps in filled if m * n >= least and (m <= 64 or n >= min(columns, 64))]

    def fits(self, tile: ProductTile, runs: bool = False) -> bool:
        """Of 255 registers, some are left for operand fragments; fewer on Hopper, which reads shared memory."""
        most = 248 if self.gpu.sm == 90 and self.mma.copies else 232
        return self.registers(tile, runs) <= most or math.prod(tile[:3]) <= 4096

    def tiles(self, planner: Planner[Gpu]) -> Iterator[ProductTile]:
        deepest = min(max(power_of_two(self.tiling.counts[K]), 16), self.mma.deepest)
        for m, n, warps in filter(planner.allows, self.shapes()):
            fitting: list[ProductTile] = []
            for depth in (depth for depth in (128, 64, 32, 16) if depth <= deepest and len(fitting) < 2):
                single = self.unrolled or self.tiling.counts[K] <= depth or self.gpu.sm < 80
                stages = 1 if single else 4 if self.pipelined else 3
                tile = ProductTile(m, n, depth, warps, stages)
                if stages == 4 and self.shared(tile) > self.gpu.shared_bytes // (1 if m * n > 128 * 128 else 2):
                    tile = tile._replace(stages=3)
                if self.shared(tile) <= self.gpu.shared_bytes and self.fits(tile):
                    fitting.append(tile)
            for tile in (tile for tile in fitting if planner.allows(tile[:-1])):
                for split in tile, *(tile._replace(splits=splits) for splits in self.splits(tile)):
                    if self.run(split) is None or self.fits(split, runs=True):
                        yield split

    def splits(self, tile: ProductTile) -> list[int]:
        """Parts of the depth that fill the GPU once, and if that leaves a gap, a few times over.

        A tile with no room for a second accumulator takes so many that each is one run.
        """
        blocks, k_blocks, room = self.blocks(tile), self.k_blocks(tile), self.resident(tile) * self.gpu.multiprocessors
        fewest = 1
        if self.run(tile) is not None and not self.fits(tile, runs=True):
            fewest = cdiv(k_blocks, longest_run(self.additions(tile)))
        if self.unrolled or k_blocks < SHORTEST_SPLIT or blocks > 2 * room:
            return [fewest] * (fewest > 1)
        room *= cdiv(fewest * blocks, room) if fewest > 1 else 1
        # How full the waves are, less 4% for each one's partial sums.
        best = max((1, 2, 3, 4), key=lambda waves: waves * room // blocks * blocks / (waves * room) - 0.04 * waves)
        counts = (max(min(waves * room // blocks, k_blocks // 4), fewest) for waves in (1, best))
        return distinct([1, *(cdiv(k_blocks, cdiv(k_blocks, count)) for count in counts)])[1:]

    def cost(self, tile: ProductTile) -> float:
        gpu, mma, k_blocks, extents = self.gpu, self.mma, self.k_blocks(tile), (1, *tile[:3])
        r, blocks, threads = gpu.rates[PortableRates], self.blocks(tile) * tile.splits, 32 * tile.warps
        issued: float = (tile.block_m + tile.block_n) * tile.block_k * mma.conversions + r.k_block * threads
        issued += 4 * tile.block_m * tile.block_n * (mma.method == "split")
        fetched = 0.0
        for side, load in zip(tile, self.loads):
            if self._literal(load, tile):
                issued += r.unrolled_load * load.work(extents)
            else:
                dearer = r.vector_load if load.width == 8 or self.window == K else r.other_load
                if mma.method == "split" and load is self.loads[1] and (load.along, load.width) == (K, 1):
                    dearer = r.gathered_columns
                issued += dearer * load.work(extents) + load.indexing(extents, threads)
            fetched += side * tile.block_k * load.itemsize * load.cached(extents)
        # Narrow tiles cannot feed the tensor cores at their full rate.
        narrowest = r.narrow_split if mma.method == "split" else 0.25
        rate = mma.flops * min(1, narrowest + min(tile.block_m, tile.block_n) / r.full_width)
        if mma.dtype == "float32" and any(load.along != K for load in self.loads):
            rate *= r.transposed_tf32
        cache = fetched * gpu.multiprocessors / (r.l2_speedup * gpu.bandwidth)
        step = costs.overlapped(r, 2 * math.prod(tile[:3]) / rate, cache, issued / r.issue)
        ends = (self.stores.work(extents) + 2 * tile.block_m * tile.block_n + r.block * threads) / r.issue
        ends += tile.block_m * tile.block_n * instructions(self.space.epilogue.expression) / r.issue
        turns, resident = cdiv(blocks, gpu.multiprocessors), self.resident(tile, self.run(tile) is not None)
        waves = cdiv(turns, resident)
        if self.pipelined:
            step = max(step, r.latency / max(tile.stages - 1, 1) * waves / turns)
        # The waits that no pipeline covers are hidden only by the multiprocessor's other blocks.
        busy, waiting = (
            turns * (k_blocks * step + ends),
            waves * (2 + (0 if self.pipelined else k_blocks / 2)) * r.latency,
        )
        sharing = min(resident, turns)
        working = (busy**sharing + waiting**sharing) ** (1 / sharing)
        moved = self.least_bytes + self.stored_bytes * self.stores.waste(extents)
        time = costs.overlapped(r, r.product_busy * working, r.product_memory * moved / gpu.bandwidth)
        return LAUNCH_COST + r.product_start + time + costs.split_k_time(gpu, self.space.result.size, tile.splits)

    def _access(self, tiling: Tiling, operand: Operand, load: costs.Traffic, tile: ProductTile) -> Access:
        """A mask of taps pays where it serves many loads: all through the loop, or along a row of single elements."""
        lanes = load.along, load.width
        if load.width > 1 and self.window != K:
            return tiling.access(operand, lanes)
        return tiling.access(operand, lanes, self.window, self._literal(load, tile))

    def _literal(self, load: costs.Traffic, tile: ProductTile) -> bool:
        """Whether each thread gathers the same taps, which the compiler then knows."""
        if not self.tiling.fixed or load.width > 1 or self.window not in load.gaps or load.along == self.window:
            return False
        whole = self.unrolled or self.tiling.counts[self.window] <= tile[self.window - 1]
        return whole and tile[load.along - 1] >= 32 * tile.warps

    def _arguments(self, tile: ProductTile, tiling: Tiling) -> dict[str, Any]:
        batch, per_batch = tiling.counts[BATCH], self.blocks(tile) // tiling.counts[BATCH]
        largest = max(self.space.operands, key=lambda operand: operand.view.size)
        interleaved = tiling.distance(largest, BATCH) * largest.view.itemsize < INTERLEAVED_BYTES
        accesses = [self._access(tiling, o, load, tile) for o, load in zip(self.space.operands, self.loads)]
        decoded = [o.view.dtype == "float8_e4m3fn" and self.gpu.sm < 89 for o in self.space.operands]
        a, b = (
            access._replace(pointer=o.view._replace(dtype="float8_e5m2")) if decodes else access
            for access, o, decodes in zip(accesses, self.space.operands, decoded)
        )
        sizes = zip((M, N, K), tile)
        return {
            "a": a,
            "b": b,
            "walks": Walks(*(tiling.walk(side, size if side == self.window else 1) for side, size in sizes)),
            "batch": tiling.walk(BATCH, 1),
            "scheduler": tiling.scheduler(tile, down=tiling.counts[M] < tiling.counts[N], banded=True),
            "batches": divisor(batch if interleaved else per_batch),
            "k_blocks": None if self.unrolled else integer(self.k_blocks(tile), tiling.counts[K]),
            "run": self.run(tile),
            "TILE": TileShape(*tile[:3]),
            "MMA": Mma(self.mma.method, getattr(tl, self.mma.dtype), *decoded),
            "INTERLEAVED": interleaved,
            "PDL": self.gpu.sm >= 90,
        }

    def schedules(self, planner: Planner[Gpu], why: str) -> Iterator[Schedule]:
        for tile in costs.finalists(planner, self.tiles(planner), self.cost):
            tiling, reduction, text = self.tiling, None, why
            if tile.splits > 1:
                space, reduction = self.space.split(tile.splits, sum(self.sides[:K], ()))
                tiling = Tiling(space, self.sides, tiling.fixed)
                text += "; partial sums are added in a fixed order"
            arguments = self._arguments(tile, tiling) | {"output": tiling.output(reduction and reduction.source)}
            grid = self.blocks(tile), tile.splits
            launch = Launch(product, grid, arguments, tile.warps, tile.stages, pdl=self.gpu.sm >= 90)
            route = planner.chose((tile.block_m, tile.block_n, tile.warps), tile[:-1])
            main = Schedule((launch,), self.cost(tile), text, costs.described(tile), route=route)
            yield with_split_k_reduction(reduction, main, planner)
