"""Chooses tiles for the `gather` kernel, which serves `Gather` and, as "direct", products without tensor cores."""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import triton.language as tl

from ....planning import Planner, Schedule, chain
from ....problem import Epilogue, Gather, View, cdiv, round_up
from ....problem.symbols import least
from ....problem.views import Shape
from ..costs.portable import PortableRates
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Launch
from . import tile_costs as costs
from .accumulation import run_length
from .gather_kernel import gather
from .integers import integer, power_of_two
from .iteration_space import Operand, StridedSpace
from .tile_plan import K, M, N, TileShape, Tiling, Walks

AREAS = (1024, 4096)  # elements that a block of four warps loads at once
PRODUCT_AREAS = (1024, 2048)  # two operands, or float64, take twice the registers
MOST_AXES = 8  # of a large tile: the coordinates of more made ptxas spill 4 KB a thread, and run 30 times slower
DEPTHS = (1, 4, 16, 64, 256, 1024)  # the choices of block_k
THREADS = 128
VECTOR = 8  # the most elements in one access
WIDTH = 64  # of a tile that changes layout: a 128-byte line of 16-bit values
RAGGED = 1.15  # the most work that padding a side to whole tiles may add
WORTH_REGROUPING = 1.2  # times the work, by which ragged columns must lose before their axes are regrouped
SHORTEST_SPLIT = 8  # k-blocks below which a split-K reduction costs more than it saves
RESIDENT = 8  # blocks on a multiprocessor


class GatherTile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    splits: int = 1


def _largest(space: StridedSpace) -> Operand:
    return max(space.operands, key=lambda operand: operand.view.size, default=space.placed(space.result))


def _ragged(count: int) -> float:
    """The work on a side that is padded to whole tiles, over the useful work."""
    return round_up(count, WIDTH) / count


def sides(space: StridedSpace) -> tuple[Shape, ...]:
    """The columns start with the result's contiguous axis and the rows with the source's, where those differ."""
    source = _largest(space)
    written, read = space.ordered(space.kept, space.placed(space.result)), space.ordered(space.kept, source)
    depth = space.ordered(space.summed, source)
    if read[-1:] == written[-1:] or not source.distance(read[-1]):
        cut = len(written)
        while cut and (space.count(written[cut:]) < WIDTH or _ragged(space.count(written[cut:])) > RAGGED):
            cut -= 1
        return (), written[:cut], written[cut:], depth
    columns = written[written.index(read[-1]) + 1 :]
    rows = tuple(axis for axis in read if axis not in columns)
    inner = read[max(map(read.index, columns)) + 1 :]
    if space.count(columns) > 8 and _ragged(space.count(columns)) > WORTH_REGROUPING * _ragged(space.count(inner)):
        rows, columns = inner, rows[: -len(inner)] + columns  # the other axes go where they fill ragged tiles
    return (), rows, columns, depth


class GatherPlan:
    """An iteration space, tiled for `gather`."""

    def __init__(self, space: StridedSpace, gpu: Gpu) -> None:
        self.space, self.gpu, self.sides = space, gpu, sides(space)
        self.tiling = tiling = Tiling(space, self.sides)
        self.among = (M, N, K) if tiling.counts[K] > 1 else (M, N)
        self.transposes = tiling.distance(_largest(space), M) < tiling.distance(_largest(space), N)
        # Where a few rows alternate along the source's lines, a tile of just those reads whole lines.
        gap, run = tiling.distance(_largest(space), N), [size for _, size in tiling.sides[M][:1]]
        alternate = self.transposes and run == [gap] and gap in (2, 4) and tiling.counts[M] > gap
        self.interleaved = run[0] if alternate else 0
        self.stores = costs.Traffic(tiling, tiling.result, tiling.result_lanes, (M, N))
        self.stored_bytes = costs.stored_bytes(space.result, self.transposes)
        self._loads: dict[Shape, list[costs.Traffic]] = {}

    def shaped(self, area: int, depth: int) -> GatherTile:
        """A tile of `area` elements in all, as square as a change of layout needs."""
        _, rows, columns, _ = map(power_of_two, self.tiling.counts)
        area //= depth
        square = min(WIDTH if area >= WIDTH**2 else WIDTH // 2, area)
        least = min(rows, area, self.interleaved or (square if self.transposes else cdiv(area, 4 * WIDTH)))
        columns = min(columns, area // least)
        return GatherTile(area // columns, columns, depth)

    def blocks(self, tile: GatherTile) -> int:
        return cdiv(self.tiling.counts[M], tile.block_m) * cdiv(self.tiling.counts[N], tile.block_n)

    def k_blocks(self, tile: GatherTile) -> int:
        return cdiv(cdiv(self.tiling.counts[K], tile.block_k), tile.splits)

    def whole_tiles(self) -> Iterator[GatherTile]:
        """Those that do not split the sum."""
        areas = AREAS if len(self.space.operands) < 2 and self.space.dtype != "float64" else PRODUCT_AREAS
        for area in areas if sum(map(len, self.tiling.sides)) <= MOST_AXES else areas[:1]:
            for depth in (depth for depth in DEPTHS if depth < 4 * self.tiling.counts[K]):
                if area > AREAS[0] and depth == 1 and K in self.among and len(self.space.operands) == 1:
                    continue  # too few blocks would each wait for one load after another
                yield self.shaped(area, depth)

    def tiles(self, allows: Callable[[Hashable], bool] = lambda _: True) -> Iterator[GatherTile]:
        for tile in (tile for tile in self.whole_tiles() if allows(tile[:-1])):
            yield tile
            wanted = least(self.k_blocks(tile) // 2, RESIDENT * self.gpu.multiprocessors // self.blocks(tile))
            if wanted > 1 and self.k_blocks(tile) >= SHORTEST_SPLIT:
                yield tile._replace(splits=cdiv(self.k_blocks(tile), cdiv(self.k_blocks(tile), wanted)))

    def loads(self, tile: GatherTile) -> list[costs.Traffic]:
        """Threads run along one of the sides on which the tile has room for them."""
        among = tuple(side for side in self.among if tile[side - 1] > 1)
        if among not in self._loads:
            tiling, operands = self.tiling, self.space.operands
            self._loads[among] = [costs.Traffic(tiling, o, tiling.lanes(o, among), self.among) for o in operands]
        return self._loads[among]

    def cost(self, tile: GatherTile) -> float:
        r = self.gpu.rates[PortableRates]
        gpu, blocks, k_blocks, extents = self.gpu, self.blocks(tile) * tile.splits, self.k_blocks(tile), (1, *tile[:3])
        moved, issued = self.stored_bytes * self.stores.waste(extents), self.stores.work(extents)
        for operand, load in zip(self.space.operands, self.loads(tile)):
            moved += operand.view.nbytes * load.waste(extents)
            issued += k_blocks * (load.work(extents) + (load.indexing(extents, THREADS) if K in self.among else 0))
        issued += k_blocks * math.prod(tile[:3]) * len(self.space.operands) * costs.fma_slowdown(gpu, self.space.dtype)
        if tile.block_k > 1 and [load.along == K for load in self.loads(tile)] == [False]:
            issued += r.gather_reduction * 4 * tile.block_m * tile.block_n
        busy = cdiv(blocks, gpu.multiprocessors) * (issued + r.gather_start) / r.issue
        waiting = cdiv(blocks, RESIDENT * gpu.multiprocessors) * k_blocks * r.latency
        moved += self.space.epilogue.bytes
        second = costs.split_k_time(gpu, self.space.result.size, tile.splits)
        return LAUNCH_COST + costs.overlapped(r, moved / gpu.bandwidth, busy, waiting) + second

    def arguments(self, tile: GatherTile, tiling: Tiling, partials: View | None = None) -> dict[str, Any]:
        """What `gather` and `repair` have in common."""
        operands = [tiling.access(o, (t.along, t.width)) for o, t in zip(self.space.operands, self.loads(tile))]
        few_rows = self.transposes and tiling.counts[M] < tiling.counts[N]
        return dict(zip("ab", (*operands, None, None))) | {
            "output": tiling.output(partials),
            "walks": Walks(*(tiling.walk(side, min(tile[side - 1], VECTOR)) for side in (M, N, K))),
            "scheduler": tiling.scheduler(tile, down=few_rows),
            "run": run_length(self.k_blocks(tile), 1),
            "TILE": TileShape(*tile[:3]),
            "ACC": getattr(tl, self.space.dtype),
            "PDL": self.gpu.sm >= 90,
        }

    def schedule(self, tile: GatherTile, planner: Planner[Gpu], why: str) -> Schedule:
        space, tiling, reduction = self.space, self.tiling, None
        if tile.splits > 1:
            space, reduction = space.split(tile.splits, self.sides[M] + self.sides[N])
            tiling = Tiling(space, self.sides)
            why += "; partial sums are added in a fixed order"
        arguments = self.arguments(tile, tiling, reduction and reduction.source)
        arguments["k_blocks"] = integer(self.k_blocks(tile), tiling.counts[K]) if K in self.among else None
        same_type = [operand.view.dtype for operand in space.operands] == [space.result.dtype]
        if same_type and space.epilogue == Epilogue() and K not in self.among:
            arguments["ACC"] = None
        launch = Launch(gather, (self.blocks(tile), tile.splits), arguments, pdl=arguments["PDL"])
        main = Schedule((launch,), self.cost(tile), why, costs.described(tile), route=planner.chose(tile[:-1]))
        return with_split_k_reduction(reduction, main, planner)

    def schedules(self, planner: Planner[Gpu], why: str) -> Iterator[Schedule]:
        for tile in costs.finalists(planner, self.tiles(planner.allows), self.cost):
            yield self.schedule(tile, planner, why)


def with_split_k_reduction(reduction: Gather | None, main: Schedule, planner: Planner[Gpu]) -> Schedule:
    """`main`, whose cost already counts it, followed by the sum of its partial results if it has any."""
    if reduction is None:
        return main
    # With no workspace limit of its own: the planner holds the whole schedule to that.
    last = Planner(planner.device, planner.algorithms, 2**62, guide=planner.guide).best(reduction)
    return chain(main, Schedule(last.steps, 0, route=last.route), main=main)
