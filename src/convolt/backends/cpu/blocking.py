"""Fits a `Contraction` to the registers, the caches and the threads, and estimates its time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...planning import Planner, Schedule
from ...problem import ITEMSIZE, Conv, Epilogue, Gemm, accumulator, cdiv
from .boxes import Blocking, Tasks
from .contraction import Contraction, Index, Job, Zone, Zoning
from .host import Host, Isa
from .jit.records import Many
from .launch import BYTES_PER_CYCLE, CYCLES_PER_US, Launch, cost, useful_threads
from .microkernels import Tile, tiles
from .product import BATCH, COLUMN, MOST_ENTRIES, ROW, SUM, TABLE_BYTES, multiplier
from .splitting import whole_or_split
from .staging import LINE, MOST_STAGED, Layout, Operand, Source, Target, sums_in_place

PANEL_BYTES = 128 << 10  # of b, which every row reads from L2
BOX_BYTES = 512 << 10  # of a and c together
MOST_KEPT = 8 << 20  # of b's panels


def step_cycles(rows: float, columns: int, dot: bool, unaligned: bool) -> float:
    """One step of a tile, with two multiply-adds and two loads a cycle and a latency of four."""
    loads = 1.4 * (rows + columns) if dot else (rows + columns * (1 + unaligned)) / 2  # a dot's all come from L2
    return max(rows * columns / 2, loads, 4) + rows / 32 + columns / 16


def best_tile(isa: Isa, rows: int, columns: int, dot: bool = False, unaligned: bool = False) -> tuple[Tile, float]:
    """The quickest tile for so many rows and column vectors, and its cycles for one step of them all."""

    def cycles(tile: Tile) -> float:
        down = cdiv(rows, tile.rows)
        return down * cdiv(columns, tile.columns) * step_cycles(rows / down, tile.columns, dot, unaligned)

    tile = min(tiles(isa), key=cycles)
    return Tile(min(tile.rows, rows), tile.columns, dot), cycles(tile)


def _axis(operand: Operand, index: int) -> int:
    return next(axis for axis, span in enumerate(operand.spans) if span.i == index)


class Fit:
    """The choices for one contraction. Its sum is cut into `parts`."""

    def __init__(self, problem: Contraction, host: Host, parts: int = 1) -> None:
        self.problem, self.host, self.dtype = problem, host, accumulator(problem.a.view.dtype)
        self.lanes, self.box = host.isa.lanes(self.dtype), Blocking(problem.sizes)
        self.batch, self.rows, self.columns, self.depth = (problem.having(r) for r in (BATCH, ROW, COLUMN, SUM))
        self.dot = problem.lane in self.depth
        self.paneled = not (self.dot or problem.across_pixels)
        self.tile, self.multiplying = self._tile()
        self._size_boxes()
        self.parts, threads = parts, cdiv(useful_threads(self.multiplying, host.threads), parts)
        taller = self.box.volume(self.rows) > self.box.volume(self.columns)
        self.box.share(self.batch + (self.rows + self.columns if taller else self.columns + self.rows), threads)
        self.box.share(self.depth, parts)
        self._lay_out()
        self.tasks, self.cycles = self.box.boxes(self.kept) * self.parts, self._cycles()
        self.cost = cost(self.cycles, self.tasks, host)

    @property
    def kept(self) -> list[int]:
        return self.batch + self.columns + self.rows

    def _count(self, indices: Sequence[int], extents: Sequence[int]) -> int:
        """The points of these indices, counting whole vectors along the lanes."""
        return math.prod([cdiv(extents[i], self.lanes) if i == self.problem.lane else extents[i] for i in indices])

    def _tile(self) -> tuple[Tile, float]:
        """The tile, and the cycles that all the multiplying takes."""
        problem, sizes = self.problem, list(self.problem.sizes)
        share = 1.0  # of the products, those that the zones hold
        for kept, summed, zones in problem.zonings:
            areas = [(z.kept[1] - z.kept[0]) * max(z.summed[1] - z.summed[0], 0) for z in zones]
            share *= sum(areas) / (sizes[kept] * sizes[summed])
        together = list(sizes)  # what one tile can span
        for kept, _, zones in problem.zonings:
            together[kept] = max(z.kept[1] - z.kept[0] for z in zones)
        rows = self._count(self.rows, together)
        columns = self._count([problem.lane] if self.paneled else self.columns, together)
        tile, cycles = best_tile(self.host.isa, rows, columns, self.dot, not self.paneled)
        return tile, cycles / (rows * columns) * share * self._count(range(len(sizes)), sizes)

    def _size_boxes(self) -> None:
        problem, box, size = self.problem, self.box, ITEMSIZE[self.dtype]
        box.grains[problem.lane] = self.lanes * (self.tile.columns if self.paneled else 1)
        if problem.channel is not None and self.paneled:
            box.grains[problem.channel] = LINE // size
        box.extents = list(map(min, box.grains, box.sizes))
        if self.paneled:
            box.grow(self.depth, min(PANEL_BYTES // (box.grains[problem.lane] * size), 1024))
            box.grow([problem.lane], 1024 if not problem.zonings else 256)
            self._fill(self.rows, (problem.a, problem.c), 1024, least=256)
            self._fill(self.columns, (problem.a, problem.c), 1024)
        else:
            pixels, window = (self.depth, self.columns) if self.dot else (self.columns, self.depth)
            box.grow(pixels if self.dot and not problem.zonings else window, 1024 * (1 if problem.zonings else 8))
            box.grow(window, 1024)
            box.grow(self.rows, 64)
            self._fill(pixels, (problem.b, problem.a if self.dot else problem.c), MOST_ENTRIES * 2)
        self._fill(self.batch[-1:], (problem.a, problem.b, problem.c), 64, room=BOX_BYTES // 4)
        for group in self.rows, self.columns, self.depth:
            while self._count(group, box.extents) > MOST_ENTRIES:
                box.halve(group)

    def _fill(
        self, indices: list[int], operands: Sequence[Operand], most: int, least: int = 1, room: int = BOX_BYTES
    ) -> None:
        """Widen these indices to at most `most` points, while the operands' windows fit in `room`."""
        box, before = self.box, list(self.box.extents)
        while True:
            box.grow(indices, most)
            nbytes = sum(math.prod(operand.window(box.extents)) for operand in operands) * ITEMSIZE[self.dtype]
            volume = min(box.volume(indices), most)
            if nbytes <= room or volume <= least:
                return
            most = max(min(volume * room // nbytes, volume * 3 // 4), least)
            box.extents = list(before)

    def _usable(self, operand: Operand) -> bool:
        return operand.view.dtype == self.dtype and not operand.padded

    def _interleaved(self, operand: Operand) -> bool:
        """Whether the members of a batch alternate in memory, so that one member is a few bytes here and there."""
        strides = [operand.view.strides[_axis(operand, i)] for i in self.batch if self.box.sizes[i] > 1]
        return any(abs(stride) * operand.view.itemsize <= 2 * LINE for stride in strides) and operand.view.size > 4096

    def _staged(self, operand: Operand, extents: Sequence[int], *inner: int, pitch: int = 1) -> Layout:
        return Layout.staged(operand, extents, operand.order(*inner), self.dtype, self.lanes, pitch)

    def _layout_a(self) -> Layout:
        """Broadcast from where it lies, unless each step of the sum would fall on a new cache line."""
        a, channel, extents = self.problem.a, self.problem.channel, self.box.extents
        if self.dot:
            inner = _axis(a, self.problem.lane)
            direct = a.dense_along(inner)
        elif self.paneled:
            inner = _axis(a, self.depth[-1] if channel is None else channel)
            direct = (a.dense_along(inner) or a.view.shape[inner] <= 4) and not self._interleaved(a)
            if channel is None or a.view.shape[inner] <= 4:
                inner = a.order()[-1]
        else:
            inner, direct = a.order()[-1], True
        return Layout.in_place(a.view) if direct and self._usable(a) else self._staged(a, extents, inner)

    def _layout_b(self) -> Layout:
        """Whole vectors are loaded, so b is read where it lies only if none can pass its end."""
        (b, lane), extents = (self.problem.b, self.problem.lane), list(self.box.extents)
        inner, extents[lane] = _axis(b, lane), self.panel
        others = [abs(s) for axis, (n, s) in enumerate(zip(b.view.shape, b.view.strides)) if axis != inner and n > 1]
        whole = (
            self.box.sizes[lane] % self.lanes == self.box.extents[lane] % self.lanes == 0 and min(others, default=2) > 1
        )
        brief = self.box.volume(self.rows) <= 2 * self.tile.rows or min(others, default=0) == self.panel
        if self._usable(b) and b.dense_along(inner) and (self.dot or (whole and brief)):
            return Layout.in_place(b.view)
        channel = self.problem.channel
        if self.paneled and channel in self.depth and extents[channel] >= 8:
            return self._staged(b, extents, _axis(b, channel), inner, pitch=self.lanes)
        return self._staged(b, extents, inner, pitch=self.lanes if self.paneled else 1)

    def _layout_c(self) -> Layout:
        c = self.problem.c
        inner = c.order()[-1] if self.dot else _axis(c, self.problem.lane)
        if sums_in_place(c.view, self.problem.epilogue, self.dtype) and c.dense_along(inner):
            return Layout.in_place(c.view)
        return self._staged(c, self.box.extents, inner)

    def _lay_out(self) -> None:
        box = self.box
        while True:
            lane = self.problem.lane
            self.panel = min(box.extents[lane], box.grains[lane]) if self.paneled else box.extents[lane]
            self.layouts = self._layout_a(), self._layout_b(), self._layout_c()
            large = [o for o, at in zip(self.problem.operands, self.layouts) if at.nbytes > MOST_STAGED]
            if not large:
                break
            window = large[0].window(box.extents)  # a wide stride or dilation: narrow what spreads it most
            reaches = [((box.extents[i] - 1) * by, i) for s, n in zip(large[0].spans, window) if n > 1
                       for i, by in ((s.i, s.by_i), (s.j, s.by_j))]  # fmt: skip
            widest = max(reaches)[1]
            box.extents[widest] = cdiv(box.extents[widest], 2)
        self.panels = cdiv(box.extents[lane], self.panel)
        all_panels = self.layouts[1].nbytes * self.panels * box.boxes(self.depth)
        self.keeps = self.parts == 1 and box.boxes(self.rows) > 1 and 0 < all_panels <= MOST_KEPT
        self.b_bytes = all_panels if self.keeps else self.layouts[1].nbytes

    def _cycles(self) -> float:
        box, (a, b, c) = self.box, self.layouts
        results, visits = box.boxes(self.kept), box.boxes(self.kept + self.depth)
        zones = math.prod(1 + (len(z.zones) - 1) / box.boxes([z.kept]) for z in self.problem.zonings)
        sliver = (zones - 1) * box.volume(self.depth + self.batch) * self.tile.columns / 3 if self.lanes_kept else 0
        tables = 2 * (box.volume(self.rows) + self._count(self.columns, box.extents) / self.panels)
        each_panel = 500 * zones + sliver + tables + b.cycles / (box.boxes(self.rows) if self.keeps else 1)
        stores = self._count(self.kept, box.extents) * (8 if self.dot else 1.5)
        moved = sum(operand.view.nbytes for operand in self.problem.operands) / BYTES_PER_CYCLE
        finishing = results * self.parts * c.cycles
        return self.multiplying + visits * (a.cycles + self.panels * each_panel + stores) + finishing + moved

    @property
    def lanes_kept(self) -> bool:
        return self.paneled and self.problem.channel in self.depth

    def _zonings(self) -> Iterator[Zoning]:
        for axis, (kept, summed, zones) in enumerate(self.problem.zonings, start=-3):
            strides = [layout.strides[axis] for layout in self.layouts]
            moved = [Zone(z.kept, z.summed, tuple(n * s for n, s in zip(z.shifts, strides))) for z in zones]  # type: ignore[arg-type]
            yield Zoning(kept, summed, Many(moved))
        if not self.problem.zonings:
            everything = Zone((0, 2**62), (0, 2**62), (0, 0, 0))
            yield from [Zoning(0, 0, Many([everything]))] * 3

    def launch(self, text: str, part_bytes: int = 0) -> Launch:
        problem, box, (a, b, c) = self.problem, self.box, self.layouts
        steps = zip(*(layout.steps(operand, len(box.sizes)) for operand, layout in zip(problem.operands, self.layouts)))
        # A product has one batch index; any others are cut into boxes of one.
        roles = [ROW if i in self.batch[:-1] else role for i, role in enumerate(problem.roles)]
        stages = TABLE_BYTES, TABLE_BYTES + a.nbytes + c.nbytes, TABLE_BYTES + a.nbytes
        job = Job(
            Source.of(problem.a, a),
            Source.of(problem.b, b),
            Target.of(problem.c, c, problem.epilogue),
            multiplier(self.dtype, self.tile, self.host.isa),
            Many(list(map(Index, roles, steps))),
            tuple(self._zonings()),  # type: ignore[arg-type]
            Tasks.of(box, self.kept, self.depth, self.parts, part_bytes),
            problem.lane,
            self.panel,
            stages,
            b.nbytes if self.keeps else 0,
            box.boxes(self.rows),
        )
        reads = problem.a.view, problem.b.view, *problem.epilogue.views
        return Launch.of(job, self.tasks, stages[1] + self.b_bytes, self.cycles, reads, problem.c.view, text)

    def describe(self) -> dict[str, object]:
        box = self.box
        return {
            "registers": f"{self.tile.rows}x{self.tile.columns}",
            "lanes": self.lanes,
            "box": "x".join(str(box.volume(group)) for group in (self.rows, self.columns, self.depth)),
            "splits": self.parts,
        }


class Form(NamedTuple):
    """One way to see a problem as a contraction, and the words for it."""

    problem: Contraction
    why: str


def schedules(forms: Sequence[Form], whole: Conv | Gemm, planner: Planner[Host], text: str) -> Iterator[Schedule]:
    """The best of the forms, and that with its sum split where the result is too small to share among the threads."""
    host = planner.device
    fits = [(Fit(problem, host), why) for problem, why in forms]
    for best, why in planner.shortlist(fits, lambda pair: pair[0].cost + pair[0].cycles / CYCLES_PER_US):
        yield from _whole_or_split(best, why, whole, planner, text)


def _whole_or_split(best: Fit, why: str, whole: Conv | Gemm, planner: Planner[Host], text: str) -> Iterator[Schedule]:
    problem = best.problem

    def attempt(result: Operand, epilogue: Epilogue, parts: int, part_bytes: int) -> Schedule | None:
        fit = best
        if parts > 1:
            fit = Fit(problem._replace(c=result, epilogue=epilogue), best.host, parts)
            if fit.box.boxes(fit.depth) < parts:
                return None
        launch = fit.launch(text, part_bytes)
        return Schedule((launch,), launch.cost(fit.host), why, fit.describe())

    order = problem.c.order() if best.dot else problem.c.order(_axis(problem.c, problem.lane))
    return whole_or_split(attempt, problem.c, problem.epilogue, order, whole, planner)
