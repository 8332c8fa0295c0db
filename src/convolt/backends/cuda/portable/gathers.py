"""Chooses tiles for the `gather` kernel, which serves `Gather` and, as "direct", products without tensor cores."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import triton.language as tl

from ....planning import Algorithm, Planner, Schedule, chain
from ....problem import Conv, Epilogue, Gather, Gemm, View, cdiv, round_up
from ....problem.views import FLOAT8S, Shape
from ..categories import category
from ..device import Gpu
from ..launch import LAUNCH_COST, Launch
from . import costs
from .nests import Nest, Operand, nest_of
from .sums import gather
from .tiling import COLUMNS, DEPTH, ROWS, Tiling, integer, power_of_two

AREAS = (1024, 4096)  # elements that a block of four warps loads at once
DEPTHS = (1, 4, 16, 64, 256, 1024)
PRODUCT_DELAY = 3.5  # microseconds by which a sum of products outlasts a copy's estimate
MEETING = 48  # instructions' worth of time for each value that warps add through shared memory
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
        gpu, blocks, steps, extents = self.gpu, self.blocks(tile) * tile.splits, self.steps(tile), (1, *tile[:3])
        moved, issued = self.nest.result.nbytes * self.stores.waste(extents), self.stores.work(extents)
        for operand, load in zip(self.nest.operands, self.loads(tile)):
            moved += operand.view.nbytes * load.waste(extents)
            issued += steps * (load.work(extents) + (load.indexing(extents, 128) if DEPTH in self.among else 0))
        issued += steps * math.prod(tile[:3]) * len(self.nest.operands) * costs.fma_slowdown(gpu, self.nest.dtype)
        if tile.depth > 1 and [load.along == DEPTH for load in self.loads(tile)] == [False]:
            issued += MEETING * 4 * tile.rows * tile.columns
        busy = cdiv(blocks, gpu.multiprocessors) * (issued + costs.BLOCK_START) / costs.ISSUE_RATE
        waiting = cdiv(blocks, RESIDENT * gpu.multiprocessors) * steps * costs.LATENCY
        moved += self.nest.epilogue.bytes
        second = costs.summing(gpu, self.nest.result.size, tile.splits)
        return LAUNCH_COST + costs.overlapped(moved / gpu.bandwidth, busy, waiting) + second

    def arguments(self, tile: Tile, tiling: Tiling, partials: View | None = None) -> dict[str, Any]:
        """What `gather` and `repair` have in common."""
        operands = [tiling.access(o, (t.along, t.width)) for o, t in zip(self.nest.operands, self.loads(tile))]
        few_rows = self.transposes and tiling.counts[ROWS] < tiling.counts[COLUMNS]
        return dict(zip("ab", (*operands, None, None))) | {
            "output": tiling.output(partials),
            "walks": tuple(tiling.walk(side, min(tile[side - 1], 8)) for side in (ROWS, COLUMNS, DEPTH)),
            "order": tiling.order(tile, down=few_rows),
            "TILE": tile[:3],
            "SUM": getattr(tl, self.nest.dtype),
            "WAITS": self.gpu.sm >= 90,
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
        launch = Launch(gather, (self.blocks(tile), tile.splits), arguments, waits=arguments["WAITS"])
        main = Schedule((launch,), self.cost(tile), why, tile._asdict(), route=planner.chose(tile[:-1]))
        return finishing_with(adding, main, planner.device)

    def schedules(self, planner: Planner[Gpu], why: str) -> Iterator[Schedule]:
        for tile in costs.finalists(planner, self.tiles(), self.cost):
            yield self.schedule(tile, planner, why)


def finishing_with(adding: Gather | None, main: Schedule, gpu: Gpu) -> Schedule:
    """`main`, whose cost already counts it, followed by the sum of its partial results if it has any."""
    if adding is None:
        return main
    last = next(Sum(nest_of(adding), gpu).schedules(Planner(gpu, (), 0), ""))
    return chain(main, Schedule(last.steps, 0), main=main)


def _as_bytes(problem: Gather) -> Gather:
    """Float8 is only ever copied, and Triton knows just one of its two types on every target."""
    if problem.result.dtype not in FLOAT8S or (problem.source or problem.result).dtype != problem.result.dtype:
        return problem
    source, result = (view and view._replace(dtype="float8_e5m2") for view in (problem.source, problem.result))
    return problem._replace(source=source, result=result or problem.result)


def propose_gather(problem: Gather, planner: Planner[Gpu]) -> Iterator[Schedule]:
    tiled = Sum(nest_of(_as_bytes(problem)), planner.device)
    return tiled.schedules(planner, "tiles change layout in shared memory" if tiled.transposes else "")


def usually(
    name: str, serves: type | tuple[type, ...], propose: Callable[..., Iterator[Schedule]], suits: Callable[..., bool]
) -> tuple[Algorithm, Algorithm]:
    """An algorithm that competes for the problems that it `suits`, and takes the others only when asked by name."""

    def where(suited: bool, problem: Any, planner: Planner[Gpu]) -> Iterable[Schedule]:
        return propose(problem, planner) if suits(problem, planner.device) == suited else ()

    return Algorithm(name, serves, partial(where, True)), Algorithm(name, serves, partial(where, False), when="asked")


def _narrow(problem: Conv | Gemm, gpu: Gpu) -> bool:
    """Whether plain multiply-adds stand a chance against a tiled product."""
    sides = (problem.m, problem.n, problem.k) if isinstance(problem, Gemm) else (problem.c * problem.taps, problem.k)
    if isinstance(problem, Conv) and problem.role == "data":
        sides = problem.c, problem.k * problem.taps
    return min(sides) <= 4 or (problem.dtype == "float64" and gpu.sm not in (80, 90))


def propose_direct(problem: Conv | Gemm, planner: Planner[Gpu]) -> Iterator[Schedule]:
    gpu = planner.device
    folded = isinstance(problem, Conv) and problem.role == "data" and problem.padding_mode != "zeros"
    if problem.dtype not in FLOAT8S and not folded:
        for schedule in Sum(nest_of(problem), gpu).schedules(planner, "plain multiply-adds, no tensor cores"):
            kind = category(problem, gpu) if isinstance(problem, Gemm) else schedule.category
            yield replace(schedule, cost=schedule.cost + PRODUCT_DELAY, category=kind)


GATHER = Algorithm("gather", Gather, propose_gather)
DIRECT = usually("direct", (Conv, Gemm), propose_direct, _narrow)
