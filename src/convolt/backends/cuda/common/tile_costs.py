"""The pieces of the portable kernels' time estimates. Work is counted in instructions of one thread."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from ....planning import Planner
from ....problem import View, total
from ....problem.symbols import least, most
from ..costs.portable import PortableRates
from ..device import Gpu
from ..jit.launch import LAUNCH_COST
from .iteration_space import Operand
from .tile_plan import K, Tiling

LINE, SECTOR = 128, 32  # bytes that the first-level cache serves at once, and that memory does
# Instructions: for one access, for its test against a bound or its folding back, for one division of an index,
# and as many as would issue while L1 serves one line.
ACCESS, TEST, FOLD, DIVISION, LINE_TIME = 7, 2, 6, 8, 2.5
CACHED = 16 << 20  # bytes of a result whose sectors are completed before they leave L2
UNALIGNED = 2.8  # measured on 262 MB in rows of an odd length
FINALISTS = 3  # the tiles of one kernel that tuning tries
HOPELESS = 1.6  # a tile whose estimate is this many times the best is not even worth timing


class Splittable(Protocol):
    """A tuple whose last item is `splits`."""

    @property
    def splits(self) -> int: ...

    def __getitem__(self, items: slice, /) -> tuple[int, ...]: ...


AnyTile = TypeVar("AnyTile", bound=Splittable)


def finalists(planner: Planner[Gpu], tiles: Iterable[AnyTile], cost: Callable[[AnyTile], float]) -> list[AnyTile]:
    """The planner's shortlist of all the tiles, and of those that need no workspace."""
    rated = [(cost(tile), tile) for tile in tiles if planner.allows(tile[:-1])]
    found: list[AnyTile] = []
    for among in rated, [pair for pair in rated if pair[1].splits == 1]:
        ranked = planner.shortlist(among, lambda pair: pair[0])[:FINALISTS]
        found += (tile for time, tile in ranked if time <= HOPELESS * ranked[0][0] and tile not in found)
    return found


def described(tile: Any) -> dict[str, int]:
    """In the words of `plan.tiles`, which all algorithms share."""
    words = {"block_m": "rows", "block_n": "columns", "block_k": "depth"}
    return {words.get(name, name): value for name, value in tile._asdict().items()}


def overlapped(r: PortableRates, *times: float) -> float:
    """Activities that hide each other, though never perfectly."""
    return most(*times) + r.exposed * (total(times) - most(*times))


def fma_slowdown(gpu: Gpu, dtype: str) -> int:
    """The time of one multiply-add in the type of the sums, over that in float32. Few GPUs have many float64 units."""
    return 1 if dtype != "float64" else 2 if gpu.sm in (80, 90, 100) else 48


def split_k_time(gpu: Gpu, size: int, splits: int) -> float:
    """What splitting a sum adds: its parts are written, mostly to the cache, and another kernel reads them."""
    r = gpu.rates[PortableRates]
    return LAUNCH_COST + r.latency + r.partials * size * splits / gpu.bandwidth if splits > 1 else 0


def stored_bytes(result: View, transposes: bool = False) -> float:
    """What memory moves for a result. It reads a sector that is written only in part, unless the cache still holds it:
    every sector of a result with gaps, and both ends of each store of a copy that `transposes` into unaligned rows."""
    steps = [abs(s) * result.itemsize for n, s in zip(result.shape, result.strides) if n > 1 and s]
    if not steps or (result.reach[1] - result.reach[0]) * result.itemsize < CACHED:
        return result.nbytes
    if (gap := least(*steps, SECTOR)) > result.itemsize:
        return 2 * gap * result.size
    channels_first = transposes and len(result.shape) > 2 and result.strides[-1] == 1
    return result.nbytes * (UNALIGNED if channels_first and result.strides[1] * result.itemsize % 8 else 1)


class Traffic:
    """What it takes to load or store tiles of one operand. `extents` holds a tile's size on each side."""

    def __init__(
        self, tiling: Tiling, operand: Operand, lanes: tuple[int, int], among: Sequence[int], window: int = 0
    ) -> None:
        (self.along, self.width), self.itemsize = lanes, operand.view.itemsize
        varying = (side for side in among if any(operand.distance(axis) for axis, _ in tiling.sides[side]))
        self.gaps = {side: tiling.distance(operand, side) * self.itemsize for side in varying}
        self.run = max([tiling.stretch(operand, self.along)[0], *(size for _, size in tiling.sides[self.along][:1])])
        tests = 1 if tiling.spans(operand, window) else len(operand.bounds) * (FOLD if operand.folds else TEST)
        self.each = ACCESS + tests
        self.depth = [size for _, size in tiling.sides[K]]

    def accesses(self, extents: Sequence[int]) -> float:
        return math.prod(extents[side] for side in self.gaps) / min(self.width, extents[self.along])

    def work(self, extents: Sequence[int]) -> float:
        """Of one tile: its instructions, or the time that the cache takes over the lines that they touch."""
        run = least(extents[self.along], self.run)
        lines = least(32, 32 * self.width * (self.gaps.get(self.along, 0) / LINE + 0.5 / run))
        return self.accesses(extents) * most(self.each, LINE_TIME * lines)

    def indexing(self, extents: Sequence[int], threads: int) -> float:
        """The divisions that find one tile's coordinates in the depth."""
        ragged = self.along != K and bool(self.depth) and least(self.depth[0] % extents[K], 1)
        # A depth of one axis divides nothing, and is counted as a quarter of a division.
        return most(threads, ragged * self.accesses(extents)) * DIVISION * max(len(self.depth) - 1, 0.25)

    def _together(self, extents: Sequence[int]) -> float:
        """The bytes of a tile that lie side by side."""
        used = self.itemsize
        for side, gap in sorted(self.gaps.items(), key=lambda item: item[1]):
            if gap <= max(used, SECTOR // 2):
                used *= least(extents[side], self.run) if side == self.along else extents[side]
        return used

    def waste(self, extents: Sequence[int]) -> float:
        """The bytes that memory moves for each one wanted; other blocks may still find the rest in the cache."""
        return least(1 + SECTOR / 8 / self._together(extents), 2)

    def cached(self, extents: Sequence[int]) -> float:
        """The bytes that come from the second-level cache for each one wanted; narrow loads often hit the first."""
        return max(SECTOR / self._together(extents), 1) * (1 if self.width * self.itemsize == 16 else 0.5)
