"""Chooses tiles for the `gather` kernel, which serves `Gather` and, as "direct", products without tensor cores."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import triton.language as tl

from ....planning import Planner, Schedule, chain
from ....problem import Epilogue, Gather, View, cdiv, round_up
from ....problem.views import Shape
from ..costs.portable import PortableRates
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Launch
from . import tile_costs as costs
from .accumulation import run_length
from .gather_kernel import gather
from .integers import integer, power_of_two
from .iteration_space import Nest, Operand
from .tile_plan import COLUMNS, DEPTH, ROWS, Tiling

AREAS = (1024, 4096)  # elements that a block of four warps loads at once
DEPTHS = (1, 4, 16, 64, 256, 1024)
RESIDENT = 8  # blocks on a multiprocessor


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    splits: int = 1


def _largest(nest: Nest) -> Operand:
    return max(nest.operands, key=lambda operand: operand.view.size, default=nest.placed(nest.result))


def _ragged(count: int) -> float:
    return round_up(count, 64) / count


def sides(nest: Nest) -> tuple[Shape, ...]:
    """The columns start with the result's contiguous axis and the rows with the source's, where those differ."""
    source = _largest(nest)
    written, read = nest.ordered(nest.kept, nest.placed(nest.result)), nest.ordered(nest.kept, source)
    depth = nest.ordered(nest.summed, source)
    if read[-1:] == written[-1:] or not source.distance(read[-1]):
        cut = len(written)
        while cut and (nest.count(written[cut:]) < 64 or _ragged(nest.count(written[cut:])) > 1.15):
            cut -= 1
        return (), written[:cut], written[cut:], depth
    columns = written[written.index(read[-1]) + 1 :]
    rows = tuple(axis for axis in read if axis not in columns)
    inner = read[max(map(read.index, columns)) + 1 :]
    if nest.count(columns) > 8 and _ragged(nest.count(columns)) > 1.2 * _ragged(nest.count(inner)):
        rows, columns = inner, rows[: -len(inner)] + columns  # the other axes go where they fill ragged tiles
    return (), rows, columns, depth


class Sum:
    """A nest, tiled for `gather`."""

    def __init__(self, nest: Nest, gpu: Gpu) -> None:
        self.nest, self.gpu, self.sides = nest, gpu, sides(nest)
        self.tiling = tiling = Tiling(nest, self.sides)
        self.among = (ROWS, COLUMNS, DEPTH) if tiling.counts[DEPTH] > 1 else (ROWS, COLUMNS)
        self.transposes = tiling.distance(_largest(nest), ROWS) < tiling.distance(_largest(nest), COLUMNS)
        self.stores = costs.Traffic(tiling, tiling.result, tiling.result_lanes, (ROWS, COLUMNS))
        self._loads: dict[Shape, list[costs.Traffic]] = {}

    def shaped(self, area: int, depth: int) -> Tile:
        """A tile of `area` elements in all, as square as a change of layout needs."""
        _, rows, columns, _ = map(power_of_two, self.tiling.counts)
        area //= depth
        least = min(rows, 64 if area >= 4096 else 32, area) if self.transposes else min(rows, cdiv(area, 256))
        columns = min(columns, area // least)
        return Tile(area // columns, columns, depth)

    def blocks(self, tile: Tile) -> int:
        return cdiv(self.tiling.counts[ROWS], tile.rows) * cdiv(self.tiling.counts[COLUMNS], tile.columns)

    def steps(self, tile: Tile) -> int:
        return cdiv(cdiv(self.tiling.counts[DEPTH], tile.depth), tile.splits)

    def tiles(self) -> Iterator[Tile]:
        for area in AREAS if len(self.nest.operands) < 2 and self.nest.dtype != "float64" else (1024, 2048):
            for depth in (depth for depth in DEPTHS if depth < 4 * self.tiling.counts[DEPTH]):
                if area > AREAS[0] and depth == 1 and DEPTH in self.among and len(self.nest.operands) == 1:
                    continue  # too few blocks would each wait for one load after another
                yield (tile := self.shaped(area, depth))
                wanted = min(self.steps(tile) // 2, RESIDENT * self.gpu.multiprocessors // self.blocks(tile))
                if wanted > 1 and self.steps(tile) >= 8:
                    yield tile._replace(splits=cdiv(self.steps(tile), cdiv(self.steps(tile), wanted)))

    def loads(self, tile: Tile) -> list[costs.Traffic]:
        """Threads run along one of the sides on which the tile has room for them."""
        among = tuple(side for side in self.among if tile[side - 1] > 1)
        if among not in self._loads:
            tiling, operands = self.tiling, self.nest.operands
            self._loads[among] = [costs.Traffic(tiling, o, tiling.lanes(o, among), self.among) for o in operands]
        return self._loads[among]

    def cost(self, tile: Tile) -> float:
        r = self.gpu.rates[PortableRates]
        gpu, blocks, steps, extents = self.gpu, self.blocks(tile) * tile.splits, self.steps(tile), (1, *tile[:3])
        moved, issued = self.nest.result.nbytes * self.stores.waste(extents), self.stores.work(extents)
        for operand, load in zip(self.nest.operands, self.loads(tile)):
            moved += operand.view.nbytes * load.waste(extents)
            issued += steps * (load.work(extents) + (load.indexing(extents, 128) if DEPTH in self.among else 0))
        issued += steps * math.prod(tile[:3]) * len(self.nest.operands) * costs.fma_slowdown(gpu, self.nest.dtype)
        if tile.depth > 1 and [load.along == DEPTH for load in self.loads(tile)] == [False]:
            issued += r.gather_reduction * 4 * tile.rows * tile.columns
        busy = cdiv(blocks, gpu.multiprocessors) * (issued + r.gather_start) / r.issue
        waiting = cdiv(blocks, RESIDENT * gpu.multiprocessors) * steps * r.latency
        moved += self.nest.epilogue.bytes
        second = costs.summing(gpu, self.nest.result.size, tile.splits)
        return LAUNCH_COST + costs.overlapped(r, moved / gpu.bandwidth, busy, waiting) + second

    def arguments(self, tile: Tile, tiling: Tiling, partials: View | None = None) -> dict[str, Any]:
        """What `gather` and `repair` have in common."""
        operands = [tiling.access(o, (t.along, t.width)) for o, t in zip(self.nest.operands, self.loads(tile))]
        few_rows = self.transposes and tiling.counts[ROWS] < tiling.counts[COLUMNS]
        return dict(zip("ab", (*operands, None, None))) | {
            "output": tiling.output(partials),
            "walks": tuple(tiling.walk(side, min(tile[side - 1], 8)) for side in (ROWS, COLUMNS, DEPTH)),
            "order": tiling.order(tile, down=few_rows),
            "run": run_length(self.steps(tile), 1),
            "TILE": tile[:3],
            "SUM": getattr(tl, self.nest.dtype),
            "PDL": self.gpu.sm >= 90,
        }

    def schedule(self, tile: Tile, planner: Planner[Gpu], why: str) -> Schedule:
        nest, tiling, adding = self.nest, self.tiling, None
        if tile.splits > 1:
            nest, adding = nest.split(tile.splits, self.sides[ROWS] + self.sides[COLUMNS])
            tiling = Tiling(nest, self.sides)
            why += f"; {tile.splits} partial sums, added in a fixed order"
        arguments = self.arguments(tile, tiling, adding and adding.source)
        arguments["steps"] = integer(self.steps(tile), tiling.counts[DEPTH]) if DEPTH in self.among else None
        plain = [operand.view.dtype for operand in nest.operands] == [nest.result.dtype] and nest.epilogue == Epilogue()
        if plain and DEPTH not in self.among:
            arguments["SUM"] = None
        launch = Launch(gather, (self.blocks(tile), tile.splits), arguments, pdl=arguments["PDL"])
        main = Schedule((launch,), self.cost(tile), why, tile._asdict(), route=planner.chose(tile[:-1]))
        return finishing_with(adding, main, planner)

    def schedules(self, planner: Planner[Gpu], why: str) -> Iterator[Schedule]:
        for tile in costs.finalists(planner, self.tiles(), self.cost):
            yield self.schedule(tile, planner, why)


def finishing_with(adding: Gather | None, main: Schedule, planner: Planner[Gpu]) -> Schedule:
    """`main`, whose cost already counts it, followed by the sum of its partial results if it has any."""
    if adding is None:
        return main
    last = Planner(planner.device, planner.algorithms, 2**62).best(adding)
    return chain(main, Schedule(last.steps, 0), main=main)
