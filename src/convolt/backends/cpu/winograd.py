"""Winograd's algorithm for float32 under precision="fast": forward passes and weight gradients, of any geometry.

Along each axis a tile is m outputs that lie a dilation apart. A strided or long filter is a sum of short ones, each
over taps that lie a stride apart; these act as further input channels. Data gradients arrive as forward passes.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...planning import Algorithm, Planner, Schedule
from ...problem import Conv, Epilogue, cdiv, round_up
from ...problem.winograd import Minimal
from .boxes import Blocking, Tasks
from .host import Host
from .indices import BATCH, CHANNEL, FILTER, GROUP, Indexed, Sweep, indexed, served
from .jit.records import Many
from .launch import BYTES_PER_CYCLE, Launch, useful_threads
from .microkernels import best_tile
from .product import COLUMN, MOST_ENTRIES, ROW, SUM, TABLE_BYTES, multiplier
from .splitting import whole_or_split
from .staging import LINE, Layout, Operand, Source, Span, Target
from .transforms import transform
from .winograd_kernel import Job, Transform

# After the four that every convolution has, four indices for each spatial axis: blocks of tiles, the tiles that
# interleave in a block, the runs of taps along the filter, and the short filters that interleave in a run.
BLOCKS, TILES, RUNS, SHORTS = (tuple(range(first, first + 3)) for first in (4, 7, 10, 13))
PIXELS, WINDOW = [BATCH, *BLOCKS, *TILES], [*RUNS, *SHORTS, CHANNEL]
FEWEST_CHANNELS = 8
MOST_POINTS = 216  # rounding error grows with them
MOST_SCRATCH = 48 << 20
MOST_KEPT = 12 << 20
CACHE = 768 << 10


class Tiling(NamedTuple):
    """One axis. A tile's outputs are `spacing` apart and a short filter's taps `shorts` apart."""

    minimal: Minimal
    spacing: int
    shorts: int
    blocks: int
    runs: int

    @property
    def products(self) -> int:
        return self.minimal.points * self.spacing * self.shorts * self.blocks * self.runs


def _tilings(sweep: Sweep) -> list[Tiling]:
    """The best tiling of an axis with up to four, six and eight points."""
    shared = math.gcd(sweep.move, sweep.reach)
    spacing, shorts = sweep.reach // shared, sweep.move // shared
    longest = cdiv(sweep.taps, shorts)
    if longest == 1:
        return [Tiling(Minimal(1, 1), 1, 1, sweep.outs, sweep.taps)]
    found = []
    for most in 4, 6, 8:
        pairs = [(m, r) for r in range(2, min(longest, 5) + 1) for m in range(2, most + 2 - r)]
        tilings = [
            Tiling(Minimal(m, r), spacing, shorts, cdiv(sweep.outs, m * spacing), cdiv(longest, r)) for m, r in pairs
        ]
        found.append(min(tilings, key=lambda tiling: tiling.products))
    return list(dict.fromkeys(found))


class _Tensor(NamedTuple):
    """An operand over the sixteen indices."""

    name: str
    operand: Operand  # padded to whole tiles
    lane: int
    moves: dict[int, tuple[int, int]]  # for each other index: the axis that it moves along, and how far
    spacings: list[int]  # between a tile's elements


def _tensors(conv: Indexed, tilings: Sequence[Tiling]) -> list[_Tensor]:
    image = _Tensor("image", conv.image, CHANNEL, {BATCH: (1, 1)}, [])
    filter = _Tensor("filter", conv.filter, FILTER, {CHANNEL: (2, 1)}, [])
    outputs = _Tensor("outputs", conv.outputs, FILTER, {BATCH: (1, 1)}, [])
    spans: list[list[Span]] = [list(tensor.operand.spans[:3]) for tensor in (image, filter, outputs)]
    for i, (sweep, ((m, r), spacing, shorts, _, _)) in enumerate(zip(conv.sweeps, tilings)):
        block, run, start = m * spacing, r * shorts, sweep.phases[0].start
        by_outs, by_taps = {BLOCKS[i]: block, TILES[i]: 1}, {RUNS[i]: run, SHORTS[i]: 1}
        outputs.moves.update({index: (3 + i, by) for index, by in by_outs.items()})
        filter.moves.update({index: (3 + i, by) for index, by in by_taps.items()})
        image.moves.update({index: (3 + i, by * sweep.move) for index, by in by_outs.items()})
        image.moves.update({index: (3 + i, by * sweep.reach) for index, by in by_taps.items()})
        for tensor, by in (image, spacing * sweep.move), (filter, shorts), (outputs, spacing):
            tensor.spacings.append(by)
        end = start + (block - 1) * sweep.move + (run - 1) * sweep.reach
        spans[0].append(Span(BLOCKS[i], block * sweep.move, RUNS[i], run * sweep.reach, start, end, True))
        spans[1].append(Span(RUNS[i], run, high=run - 1, padded=True))
        spans[2].append(Span(BLOCKS[i], block, high=block - 1, padded=True))
    return [t._replace(operand=Operand(t.operand.view, tuple(s))) for t, s in zip((image, filter, outputs), spans)]


class _Fit:
    """The boxes and the estimated time for one choice of tilings."""

    def __init__(self, conv: Indexed, weight: bool, tilings: Sequence[Tiling], host: Host, parts: int = 1) -> None:
        self.conv, self.weight, self.tilings, self.host, self.parts = conv, weight, tilings, host, parts
        self.lanes, self.points = host.isa.lanes("float32"), math.prod(t.minimal.points for t in tilings)
        counts = (getattr(t, name) for name in ("blocks", "spacing", "runs", "shorts") for t in tilings)
        self.box = box = Blocking((*conv.sizes[:4], *counts))
        self.rows, self.depth = (WINDOW, PIXELS) if weight else (PIXELS, WINDOW)
        self.kept = [GROUP, FILTER, *self.rows]
        rows, vectors = math.prod(box.sizes[i] for i in self.rows), cdiv(box.sizes[FILTER], self.lanes)
        self.tile, step = best_tile(host.isa, rows, vectors)
        self.panel = min(self.tile.columns, vectors) * self.lanes
        self.multiplying = step * self.points * math.prod(box.sizes[i] for i in (GROUP, *self.depth))
        self._size_boxes()
        self.cycles = self._cycles()

    def _size_boxes(self) -> None:
        box, room = self.box, CACHE // (4 * self.points)
        box.grains[FILTER], box.grains[CHANNEL] = self.panel, self.lanes
        for i in (*TILES, *SHORTS):
            box.grains[i] = box.sizes[i]
        box.extents = list(map(min, box.grains, box.sizes))
        box.grow([FILTER], 128 if self.weight else 256)
        once = math.prod(box.sizes[i] for i in PIXELS) <= 64  # the filter's points serve one box, straight from L2
        box.grow(WINDOW, min(max((1 if once else 2) * room // self.panel, 64), 256))
        # Tiles share each trip of the filter's points from memory, or of its gradient's sums.
        pitch = box.volume(WINDOW) + box.extents[FILTER]
        fewest = 24 if not self.weight and math.prod(box.sizes[i] for i in (FILTER, *WINDOW)) <= 4 * room else 64
        box.grow(PIXELS, min(max(room // pitch, fewest), 256, max(4 * room // pitch, 16)))
        threads = cdiv(useful_threads(self.multiplying, self.host.threads), self.parts)
        many = math.prod(box.sizes[i] for i in self.rows) > box.sizes[FILTER] // 2
        box.share([GROUP, *self.rows, FILTER] if many else self.kept, threads)
        box.share(self.depth, self.parts)
        self.panel_bytes = self.points * (4 * box.volume(self.depth) * self.panel + LINE)
        self.all_panels = self.panel_bytes * cdiv(box.extents[FILTER], self.panel) * box.boxes(self.depth)
        self.keeps = self.parts == 1 and box.boxes(self.rows) > 1 and self.all_panels <= MOST_KEPT

    def _cycles(self) -> float:
        """The products, and for each vector of points a transform and trips to L2 or, past its size, L3."""
        box, sizes = self.box, self.box.sizes
        rows, depth = (math.prod(sizes[i] for i in group) for group in (self.rows, self.depth))
        channels, filters = (round_up(sizes[i], self.lanes) / self.lanes for i in (CHANNEL, FILTER))
        a = rows * depth * channels / sizes[CHANNEL] * box.boxes([FILTER])
        b, c = depth * filters, rows * filters
        held = 4 * self.points * (box.volume(self.rows) * (box.volume(self.depth) + box.extents[FILTER]))
        trip = (
            2
            if held + (self.all_panels if self.keeps else self.panel_bytes) < 1.5 * CACHE
            else 5
            if held < 3 * CACHE
            else 8
        )
        each = 1 + 1.5 * sum(t.minimal.points > 1 for t in self.tilings)
        made = a + c * self.parts + b * (1 if self.keeps else box.boxes(self.rows))
        passing = a + b * box.boxes(self.rows) * (1 if self.keeps else 0.4) + c * box.boxes(self.depth)
        moved = sum(operand.view.nbytes for operand in self.conv[2:5]) / BYTES_PER_CYCLE  # type: ignore[union-attr]
        overhead = 4000 * box.boxes(self.kept + self.depth)
        return self.multiplying + sizes[GROUP] * self.points * (made * each + passing * trip) + moved + overhead

    def _transform(self, tensor: _Tensor, extents: list[int], back: bool) -> tuple[Layout, Transform, dict[int, int]]:
        """The operand's staged box, its transform, and the indices' steps among its points."""
        lane = next(axis for axis, span in enumerate(tensor.operand.spans) if span.i == tensor.lane)
        order = [axis for axis in (0, 3, 4, 5, 1, 2) if axis != lane] if tensor.name == "filter" else [0, 1, 3, 4, 5]
        layout = Layout.staged(tensor.operand, extents, [*order, lane], "float32", self.lanes, self.lanes)
        steps, step = {tensor.lane: 4}, 4 * round_up(extents[tensor.lane], self.lanes)
        for i in reversed([i for i in PIXELS + WINDOW if i in tensor.moves]):
            steps[i], step = step, step * extents[i]
        loops = [(i, layout.strides[axis] * by, steps[i]) for i, (axis, by) in tensor.moves.items()]
        within = (stride * by for stride, by in zip(layout.strides[3:], tensor.spacings))
        kernel = transform(tensor.name, back, tuple(t.minimal for t in self.tilings))
        return layout, Transform(kernel, tensor.lane, Many(loops), (step | LINE, *within)), steps  # type: ignore[arg-type]

    def schedule(self, part_bytes: int) -> Schedule | None:
        box, (image, filter, outputs) = self.box, _tensors(self.conv, self.tilings)
        tensors = a, b, c = (image, outputs, filter) if self.weight else (image, filter, outputs)
        panel = [min(n, self.panel) if i == FILTER else n for i, n in enumerate(box.extents)]
        layouts, transforms, steps = zip(
            *(self._transform(t, panel if t is b else box.extents, t is c) for t in tensors)
        )
        at_a, at_b, at_c = (self.points * t.steps[0] for t in transforms)
        all_b = at_b * (cdiv(box.extents[FILTER], self.panel) * box.boxes(self.depth) if self.keeps else 1)
        # The box of c takes the room of a's, which is dead by then.
        sizes = TABLE_BYTES, max(layouts[0].nbytes, layouts[2].nbytes), layouts[1].nbytes, at_a, at_c, all_b
        box_a, box_b, points_a, points_c, points_b, scratch = itertools.accumulate(sizes)
        if scratch > MOST_SCRATCH or max(map(box.volume, (PIXELS, WINDOW))) > MOST_ENTRIES:
            return None
        if box.boxes(self.depth) < self.parts:
            return None
        roles = [COLUMN if i == FILTER else SUM if i in self.depth else ROW for i in range(len(box.sizes))]
        result = c.operand._replace(spans=tuple(span._replace(padded=False) for span in c.operand.spans))
        job = Job(
            Source.of(a.operand, layouts[0]),
            Source.of(b.operand, layouts[1]),
            Target.of(result, layouts[2], self.conv.epilogue),
            transforms,
            multiplier("float32", self.tile, self.host.isa, "float32"),
            Many([(role, *(step.get(i, 0) for step in steps)) for i, role in enumerate(roles)]),
            self.points,
            Tasks.of(box, self.kept, self.depth, self.parts, part_bytes),
            self.panel,
            (box_a, box_b, box_a, points_a, points_b, points_c),
            at_b if self.keeps else 0,
            box.boxes(self.rows),
        )
        reads = a.operand.view, b.operand.view, *self.conv.epilogue.views
        visits, panels = box.boxes(self.kept + self.depth), cdiv(box.extents[FILTER], self.panel)
        staging = layouts[0].cycles + layouts[1].cycles * panels / (box.boxes(self.rows) if self.keeps else 1)
        cycles = self.cycles + visits * staging + job.work.count * layouts[2].cycles
        launch = Launch.of(job, job.work.count, scratch, cycles, reads, result.view, "Winograd")
        outs, taps = ("x".join(map(str, side)) for side in zip(*(t.minimal for t in self.tilings)))
        saving = math.prod(s.outs * s.taps / t.products for s, t in zip(self.conv.sweeps, self.tilings))
        tiles = {
            "tile": f"F({outs}, {taps})",
            "registers": f"{self.tile.rows}x{self.tile.columns}",
            "box": "x".join(str(box.volume(group)) for group in (self.rows, [FILTER], self.depth)),
        }
        return Schedule((launch,), launch.cost(self.host), f"{saving:.1f} times fewer multiplications", tiles)


def _choices(conv: Indexed) -> Iterator[tuple[Tiling, ...]]:
    """Tilings that save multiplications, with no axis on larger tiles than an axis inside it allows."""
    options = list(map(_tilings, conv.sweeps))
    direct = math.prod(sweep.outs * sweep.taps for sweep in conv.sweeps)
    picks = itertools.combinations_with_replacement(range(3), 3)
    for tilings in dict.fromkeys(tuple(o[min(i, len(o) - 1)] for o, i in zip(options, pick)) for pick in picks):
        points, products = math.prod(t.minimal.points for t in tilings), math.prod(t.products for t in tilings)
        if 1 < points <= MOST_POINTS and products < direct:
            yield tilings


def propose(problem: Conv, planner: Planner[Host]) -> Iterator[Schedule]:
    if problem.precision == "full" or problem.dtype != "float32" or problem.role == "dgrad" or not served(problem):
        return
    idle = any(max(axis.before, axis.after) >= axis.span for axis in problem.axes)  # sums that must be exactly zero
    if idle or min(problem.c, problem.k) < FEWEST_CHANNELS:
        return
    conv, host = indexed(problem), planner.device
    fits = [_Fit(conv, problem.role == "wgrad", tilings, host) for tilings in _choices(conv)]
    for fit in planner.shortlist(fits, lambda fit: fit.cycles):
        if not fit.weight:
            yield from filter(None, [fit.schedule(0)])
            continue

        def attempt(
            result: Operand, epilogue: Epilogue, parts: int, part_bytes: int, fit: _Fit = fit
        ) -> Schedule | None:
            return _Fit(conv._replace(filter=result, epilogue=epilogue), True, fit.tilings, host, parts).schedule(
                part_bytes
            )

        yield from whole_or_split(attempt, conv.filter, conv.epilogue, conv.filter.order(1), problem, planner)


WINOGRAD = Algorithm("winograd", Conv, propose)
