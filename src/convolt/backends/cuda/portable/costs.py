"""The pieces of the portable kernels' time estimates. Work is counted in instructions of one thread."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol, TypeVar

from ....planning import Planner
from ..device import Gpu
from ..launch import LAUNCH_COST
from .nests import Operand
from .tiling import Tiling

ISSUE_RATE = 0.13e6  # instructions that a multiprocessor gets through in a microsecond, on integer-heavy code
BLOCK_START = 128 * 80  # instructions in which a block finds its coordinates
LATENCY = 0.6  # microseconds that a load takes
LINE, SECTOR = 128, 32  # bytes that the first-level cache serves at once, and that memory does
HOPELESS = 1.6  # a tile whose estimate is this many times the best is not even worth timing


class Splittable(Protocol):
    @property
    def splits(self) -> int: ...


Tile = TypeVar("Tile", bound=Splittable)


def finalists(planner: Planner[Gpu], tiles: Iterable[Tile], cost: Callable[[Tile], float]) -> list[Tile]:
    """The planner's shortlist of all the tiles, and of those that need no workspace."""
    rated = {tile: cost(tile) for tile in tiles}
    found: list[Tile] = []
    for among in list(rated), [tile for tile in rated if tile.splits == 1]:
        ranked = planner.shortlist(among, rated.__getitem__)
        found += (tile for tile in ranked if rated[tile] <= HOPELESS * rated[ranked[0]] and tile not in found)
    return found


def overlapped(*times: float) -> float:
    """Activities that hide each other, though never perfectly."""
    return max(times) + 0.15 * (sum(times) - max(times))


def fma_slowdown(gpu: Gpu, dtype: str) -> int:
    """The time of one multiply-add in the type of the sums, over that in float32."""
    return 1 if dtype != "float64" else 2 if gpu.sm in (80, 90, 100) else 48


def summing(gpu: Gpu, size: int, splits: int) -> float:
    """What splitting a sum adds: its parts are written, mostly to the cache, and another kernel reads them."""
    return LAUNCH_COST + LATENCY + 6 * size * splits / gpu.bandwidth if splits > 1 else 0


def tile_access(
    tiling: Tiling, operand: Operand, lanes: tuple[int, int], extents: Mapping[int, int]
) -> tuple[float, float]:
    """The work of loading or storing one tile, and the bytes that memory moves for each one that is wanted."""
    (along, width), itemsize = lanes, operand.view.itemsize
    varying = [side for side in extents if any(operand.distance(axis) for axis, _ in tiling.sides[side])]
    elements = math.prod(extents[side] for side in varying)
    if along not in varying:
        return elements, 1
    width, gap = min(width, extents[along]), tiling.distance(operand, along) * itemsize
    run = min(extents[along], max(tiling.stretch(operand, along)[0], tiling.sides[along][0][1]))
    lines = min(32, 32 * width * (gap / LINE + 0.5 / run))  # that one warp's access touches
    each = max(4 + 2 * len(operand.bounds) * (1 if operand.mode == "zeros" else 3), 2.5 * lines)
    # Memory serves whole sectors, of which the tile's other sides may use the rest.
    used = run * itemsize if gap <= itemsize else itemsize
    for side in varying:
        if side != along and tiling.distance(operand, side) * itemsize <= max(used, SECTOR // 2):
            used *= extents[side]
    return elements / width * each, min(1 + SECTOR / 8 / used, 2)
