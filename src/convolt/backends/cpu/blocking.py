"""Fits a `Contraction` to the registers, the caches and the threads, and estimates its time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...planning import Planner, Schedule
from ...problem import ITEMSIZE, Conv, Epilogue, Gemm, accumulator, cdiv
from .boxes import Blocking, Tasks
from .contraction import Contraction, Index, Job, Pairs, Zone, Zoning
from .exponents import scanner
from .host import Host, Isa
from .jit.language import WORD
from .jit.records import Many
from .launch import BYTES_PER_CYCLE, CYCLES_PER_US, Launch, cost, useful_threads
from .microkernels import Tile, best_tile
from .narrow import spread_out
from .pairs import in_pairs
from .placement import Placement
from .product import BATCH, COLUMN, MOST_ENTRIES, ROW, SUM, TABLE_BYTES, multiplier
from .splitting import whole_or_split
from .staging import LINE, MOST_STAGED, Operand, Source, Target

PANEL_BYTES = 128 << 10  # of b, which every row reads from L2
BOX_BYTES = 512 << 10  # of a and c together
RUN_BYTES = 1024  # that repay a trip to memory
MOST_KEPT = 8 << 20  # of b's panels
LONG_SUM = 4  # boxes, past which a matrix has left L2 by the time that the next rows or columns read it
L3_SPEEDUP = 3  # over the memory
FINALISTS = 2  # a form that shares out badly may be the best once its sum is split
BY_HALVES = Tile(3, 4, words="halves")  # seldom run, so one small tile serves


class Fit:
    """The choices for one contraction. Its sum is cut into `parts`."""

    def __init__(self, problem: Contraction, host: Host, parts: int = 1) -> None:
        self.problem, self.host, self.dtype = problem, host, accumulator(problem.a.view.dtype)
        self.span = problem.spread[1] if problem.spread else 1
        self.lanes, self.box = host.isa.lanes(self.dtype) // self.span, Blocking(problem.sizes)
        self.batch, self.rows, self.columns, self.depth = (problem.having(r) for r in (BATCH, ROW, COLUMN, SUM))
        self.tile, self.multiplying = self._tile()
        self._size_boxes()
        self.parts, threads = parts, cdiv(useful_threads(self.multiplying, host.threads), parts)
        taller = self.box.volume(self.rows) > self.box.volume(self.columns)
        self.box.share(self.batch + (self.rows + self.columns if taller else self.columns + self.rows), threads)
        self.box.share(self.depth, parts)
        self.possible = self._lay_out() and self.box.boxes(self.depth) >= parts
        if self.possible and self._rows_adjoin():
            self.tile = Tile(self.lanes, 1, adjacent=True)
            self.multiplying *= 0.8
        elif self.tile.columns == 1 and not problem.dot:  # each multiply-add needs a load
            self.multiplying *= 1.4
        if problem.across_pixels:  # shifted vectors straddle cache lines
            self.multiplying *= 1.15
        self.tasks, self.cycles = self.box.boxes(self.kept) * parts, self._cycles() if self.possible else 0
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
        columns = self._count([problem.lane] if problem.paneled else self.columns, together)
        tile, cycles = best_tile(self.host.isa, rows, columns, problem.dot, not problem.paneled)
        return tile, cycles / (rows * columns) * share * self._count(range(len(sizes)), sizes)

    def _size_boxes(self) -> None:
        problem, box, size = self.problem, self.box, ITEMSIZE[self.dtype] * self.span
        box.grains[problem.lane] = self.lanes * (self.tile.columns if problem.paneled else 1)
        if problem.channel is not None and problem.paneled:
            box.grains[problem.channel] = cdiv(LINE, size)
        box.extents = list(map(min, box.grains, box.sizes))
        if problem.paneled:
            # Groups that alternate in memory go together, so that each line is fetched once.
            for i in () if problem.rows_are_taps else self.batch[-1:]:
                apart = [abs(x.view.strides[x.axis(i)]) * x.view.itemsize for x in (problem.a, problem.c)]
                box.limit(i, cdiv(RUN_BYTES, max(min(apart), 1)))
            box.grow(self.depth, PANEL_BYTES // (box.grains[problem.lane] * size))
            box.grow([problem.lane], 1024 if not problem.zonings else 256)
            self._fill(self.rows, (problem.a, problem.c), 1024, least=256)
            self._fill(self.columns, (problem.a, problem.c), 1024)
        else:
            pixels, window = (self.depth, self.columns) if problem.dot else (self.columns, self.depth)
            if not problem.zonings:  # a matrix's lines are read whole
                box.grow(pixels, 2 * MOST_ENTRIES)
            box.grow(window, 1024)
            box.grow(self.rows, 64)
            self._fill(pixels, (problem.b, problem.a if problem.dot else problem.c), 2 * MOST_ENTRIES)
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

    def _lay_out(self) -> bool:
        """Place the operands, narrowing the box where a stride or dilation spreads its window; say if that works."""
        problem, box, lane = self.problem, self.box, self.problem.lane
        while True:
            self.panel = min(box.extents[lane], box.grains[lane]) if problem.paneled else box.extents[lane]
            whole = Placement(problem, self.dtype, self.lanes * self.span, box.extents)
            panel = whole._replace(extents=[self.panel if i == lane else n for i, n in enumerate(box.extents)])
            self.layouts = whole.a(), panel.b(briefly=box.volume(self.rows) <= 2 * self.tile.rows), whole.c()
            large = [operand for operand, at in zip(problem.operands, self.layouts) if at.nbytes > MOST_STAGED]
            if not large:
                break
            terms = [term for s in large[0].spans for term in ((s.i, s.by_i), (s.j, s.by_j))]
            reach, widest = max(((box.extents[i] - 1) * by, i) for i, by in terms)
            if not reach:
                return False
            box.extents[widest] = cdiv(box.extents[widest], 2)
        self.panels = cdiv(box.extents[lane], self.panel)
        all_panels = self.layouts[1].nbytes * self.panels * box.boxes(self.depth)
        self.keeps = self.parts == 1 and box.boxes(self.rows) > 1 and 0 < all_panels <= MOST_KEPT
        self.b_bytes = all_panels if self.keeps else self.layouts[1].nbytes
        return True

    def _rows_adjoin(self) -> bool:
        """Whether a tile of one column, which address registers keep short, can be a whole line of channels tall."""
        channel, box = self.problem.channel, self.box
        if channel not in self.rows or self.tile.columns > 1 or self.lanes < 16:
            return False
        steps, size = self.layouts[0].steps(self.problem.a, len(box.sizes)), ITEMSIZE[self.dtype]
        whole = box.sizes[channel] % self.lanes == box.extents[channel] % self.lanes == 0
        others = [abs(steps[i]) for i in self.rows if i != channel and box.sizes[i] > 1]
        return whole and steps[channel] == size and min(others, default=2 * size) > size

    def _cycles(self) -> float:
        box, (a, b, c) = self.box, self.layouts
        results, visits = box.boxes(self.kept), box.boxes(self.kept + self.depth)
        zones = math.prod(1 + (len(z.zones) - 1) / box.boxes([z.kept]) for z in self.problem.zonings)
        # A zone at an edge has few rows, which leave the multipliers waiting.
        sliver = (zones - 1) * box.volume(self.depth + self.batch) * self.tile.columns / 3
        sliver *= self.problem.channel in self.depth
        tables = box.volume(self.rows) + 2 * self._count(self.columns, box.extents) / self.panels
        each_panel = 300 * zones + sliver + tables + b.cycles / (box.boxes(self.rows) if self.keeps else 1)
        phases = math.prod(span.by_i for span in self.problem.c.spans)
        each_store = 8 if self.problem.dot else 1.5 + 1.5 * math.log2(self.span)
        stores = each_store * phases * self._count(self.kept, box.extents)
        moved = sum(operand.view.nbytes for operand in self.problem.operands) / BYTES_PER_CYCLE
        finishing = results * self.parts * c.cycles
        return self.multiplying + visits * (a.cycles + self.panels * each_panel + stores) + finishing + moved

    def _rereading(self) -> float:
        """The cycles to fetch a matrix again for each box of the other's. Splitting the sum may spare them, so they
        do not count when forms are compared."""
        problem, box = self.problem, self.box
        if box.boxes(self.depth) <= LONG_SUM or (problem.zonings and not problem.rows_are_one_tap):
            return 0
        counts = zip(problem.operands, (box.boxes(self.columns), box.boxes(self.rows)))
        return sum(operand.view.nbytes * (count - 1) for operand, count in counts) / (L3_SPEEDUP * BYTES_PER_CYCLE)

    def _zonings(self) -> Iterator[Zoning]:
        for axis, (kept, summed, zones) in enumerate(self.problem.zonings, start=-3):
            strides = [layout.strides[axis] for layout in self.layouts]
            moved = [Zone(z.kept, z.summed, tuple(n * s for n, s in zip(z.shifts, strides))) for z in zones]  # type: ignore[arg-type]
            yield Zoning(kept, summed, Many(moved))
        if not self.problem.zonings:
            everything = Zone((0, 2**62), (0, 2**62), (0, 0, 0))
            yield from [Zoning(0, 0, Many([everything]))] * 3

    def _pairs(self) -> Pairs | tuple[()]:
        if not self.problem.paired:
            return ()
        (index, terms), (_, b, c) = self.problem.paired, self.layouts
        by_halves = multiplier(self.dtype, BY_HALVES._replace(span=self.span), self.host.isa, c.dtype)
        return Pairs(index, terms // self.span, scanner(), by_halves, b.nbytes - WORD)  # a stage's last line is spare

    def launch(self, text: str, part_bytes: int = 0) -> Launch:
        problem, box, (a, b, c) = self.problem, self.box, self.layouts
        steps = zip(*(layout.steps(operand, len(box.sizes)) for operand, layout in zip(problem.operands, self.layouts)))
        # A product has one batch index; any others are cut into boxes of one.
        roles = [ROW if i in self.batch[:-1] else role for i, role in enumerate(problem.roles)]
        stages = TABLE_BYTES, TABLE_BYTES + a.nbytes + c.nbytes, TABLE_BYTES + a.nbytes
        tile = self.tile._replace(words="pairs" if problem.paired else "floats", span=self.span)
        job = Job(
            Source.of(problem.a, a),
            Source.of(problem.b, b),
            Target.of(problem.c, c, problem.epilogue),
            multiplier(self.dtype, tile, self.host.isa, c.dtype),
            Many(list(map(Index, roles, steps))),
            tuple(self._zonings()),  # type: ignore[arg-type]
            Tasks.of(box, self.kept, self.depth, self.parts, part_bytes),
            problem.lane,
            self.panel,
            stages,
            b.nbytes if self.keeps else 0,
            box.boxes(self.rows),
            self._pairs(),
        )
        reads = problem.a.view, problem.b.view, *problem.epilogue.views
        cycles = self.cycles + self._rereading()
        return Launch.of(job, self.tasks, stages[1] + self.b_bytes, cycles, reads, problem.c.view, text)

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

    def variants(self, isa: Isa, to_pair: Sequence[int], to_spread: int | None) -> Iterator["Form"]:
        """This form, and those with one of some summed indices in pairs, or one spread over a vector's lanes."""
        lanes = isa.lanes(accumulator(self.problem.a.view.dtype))
        for problem in self.problem, *in_pairs(self.problem, to_pair, isa):
            why = self.why + "; bfloat16 in pairs" * bool(problem.paired)
            yield Form(problem, why)
            for spread in () if to_spread is None else spread_out(problem, to_spread, lanes):
                yield Form(spread, f"{why}; several terms of the sum in each vector")


def schedules(forms: Sequence[Form], whole: Conv | Gemm, planner: Planner[Host], text: str) -> Iterator[Schedule]:
    """The best forms, also with their sums split where the result is too small to share among the threads."""
    host = planner.device
    fits = [(fit, why) for problem, why in forms if (fit := Fit(problem, host)).possible]
    fits.sort(key=lambda pair: pair[0].cost + pair[0].cycles / CYCLES_PER_US)
    for best, why in fits if planner.exhaustive else fits[:FINALISTS]:
        yield from _whole_or_split(best, why, whole, planner, text)


def _whole_or_split(best: Fit, why: str, whole: Conv | Gemm, planner: Planner[Host], text: str) -> Iterator[Schedule]:
    problem = best.problem

    def attempt(result: Operand, epilogue: Epilogue, parts: int, part_bytes: int) -> Schedule | None:
        fit = best
        if parts > 1:
            fit = Fit(problem._replace(c=result, epilogue=epilogue), best.host, parts)
            if not fit.possible:
                return None
        launch = fit.launch(text, part_bytes)
        return Schedule((launch,), launch.cost(fit.host), why, fit.describe())

    order = problem.c.order(problem.inner_axis_of_c)
    return whole_or_split(attempt, problem.c, problem.epilogue, order, whole, planner)
