"""Winograd's algorithm for float32 under precision="fast": forward passes and weight gradients, of any geometry.

Along each axis a tile is m outputs that lie a dilation apart. A strided or long filter is a sum of short ones, each
over taps that lie a stride apart; these act as further input channels. Data gradients arrive as forward passes.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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
from .staging import LINE, Layout, Operand, Source, Span, Target, sums_in_place
from .transforms import Edge, transform
from .winograd_kernel import Job, Transform

# After the four that every convolution has, four indices for each spatial axis: blocks of tiles, the tiles that
# interleave in a block, the runs of taps along the filter, and the short filters that interleave in a run.
BLOCKS, TILES, RUNS, SHORTS = (tuple(range(first, first + 3)) for first in (4, 7, 10, 13))
PIXELS, WINDOW = [BATCH, *BLOCKS, *TILES], [*RUNS, *SHORTS, CHANNEL]
FEWEST_CHANNELS = 8
MOST_POINTS = 216  # rounding error grows with them
MOST_SCRATCH = 48 << 20
MOST_KEPT = 12 << 20
CACHE = 512 << 10  # half of L2
SHARED_CACHE = 16 << 20  # half of L3
HOT_STAGING = 0.52  # of a stage's usual estimate, as fitted beside the transforms' terms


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


def _tilings(sweep: Sweep, alone: bool) -> list[Tiling]:
    """The best tiling of an axis with up to four, six and eight points.

    A long filter along one axis `alone` may have twelve, which magnify rounding no more than eight on two axes do.
    """
    shared = math.gcd(sweep.move, sweep.reach)
    spacing, shorts = sweep.reach // shared, sweep.move // shared
    longest = cdiv(sweep.taps, shorts)
    if longest == 1:
        return [Tiling(Minimal(1, 1), 1, 1, sweep.outs, sweep.taps)]
    found = []
    for most in (6, 8, 12) if alone and longest > 3 else (4, 6, 8):
        counts = [n for n in (3, 4, 5, 6, 7, 8, 10, 12) if n <= most]
        pairs = [(n + 1 - r, r) for n in counts for r in range(2, min(longest, n - 1, max(n - 3, 5)) + 1)]
        tilings = [
            Tiling(Minimal(m, r), spacing, shorts, cdiv(sweep.outs, m * spacing), cdiv(longest, r)) for m, r in pairs
        ]
        found.append(min(tilings, key=lambda tiling: tiling.products))
    return list(dict.fromkeys(found))


class _Tensor(NamedTuple):
    """An operand over the sixteen indices."""

    name: str
    operand: Operand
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
        spans[0].append(Span(BLOCKS[i], block * sweep.move, RUNS[i], run * sweep.reach, start, end))
        spans[1].append(Span(RUNS[i], run, high=run - 1))
        spans[2].append(Span(BLOCKS[i], block, high=block - 1))
    return [t._replace(operand=Operand(t.operand.view, tuple(s))) for t, s in zip((image, filter, outputs), spans)]


def _spills(nbytes: int) -> float:
    """The share of a working set that does not stay in L2."""
    return min(max(nbytes / (2 * CACHE) - 0.6, 0), 1)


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
        fewest = 24 if not self.weight and math.prod(box.sizes[i] for i in (FILTER, *WINDOW)) <= 6 * room else 64
        box.grow(PIXELS, min(max(room // pitch, fewest), 256, max(6 * room // pitch, 16)))
        threads = cdiv(useful_threads(self.multiplying, self.host.threads), self.parts)
        many = math.prod(box.sizes[i] for i in self.rows) > box.sizes[FILTER] // 2
        box.share([GROUP, *self.rows, FILTER] if many else self.kept, threads)
        box.share(self.depth, self.parts)
        self.panel_bytes = self.points * (4 * box.volume(self.depth) * self.panel + LINE)
        self.all_panels = self.panel_bytes * cdiv(box.extents[FILTER], self.panel) * box.boxes(self.depth)
        self.keeps = self.parts == 1 and box.boxes(self.rows) > 1 and self.all_panels <= MOST_KEPT

    def _cycles(self) -> float:
        """The products, and for each vector of points a transform and any trips to L3. Fitted to timings on Zen 5."""
        box, sizes = self.box, self.box.sizes
        rows, depth = (math.prod(sizes[i] for i in group) for group in (self.rows, self.depth))
        channels, filters = (round_up(sizes[i], self.lanes) / self.lanes for i in (CHANNEL, FILTER))
        a = rows * depth * channels / sizes[CHANNEL] * box.boxes([FILTER])
        b, c = depth * filters, rows * filters
        held = 4 * self.points * box.volume(self.rows) * (box.volume(self.depth) + box.extents[FILTER])
        row_boxes, visits = box.boxes(self.rows), box.boxes(self.kept + self.depth)
        each = 3.4 + 0.6 * sum(t.minimal.points > 1 for t in self.tilings)
        made = each * (1.44 * a + 0.72 * c * self.parts) + 4.7 * b * (1 if self.keeps else row_boxes)
        with_b = held + (self.all_panels if self.keeps else self.panel_bytes)
        # Each box of rows reads all of b's points, and each box of the sum updates all of c's. The more of L3 the
        # points take, the more of them have left it. Those of a and c are written too, which costs most.
        evicted = min(max(with_b / SHARED_CACHE - 0.1, 0), 1)
        spilled = 3.6 * a * _spills(held) + (8 * b * row_boxes + 32 * (a + c * box.boxes(self.depth))) * evicted
        tiles = cdiv(box.volume(self.rows), self.tile.rows) * cdiv(box.extents[FILTER], self.panel) * visits
        moved = sum(operand.view.nbytes for operand in self.conv[2:5]) / BYTES_PER_CYCLE  # type: ignore[union-attr]
        each_point = sizes[GROUP] * (made + spilled) + 12 * tiles
        return 1.04 * self.multiplying + self.points * each_point + moved + 1400 * visits

    def _layout(self, tensor: _Tensor, extents: list[int], written: bool) -> Layout:
        """A transform works on the array itself if that has whole vectors along the lanes."""
        view, lane = tensor.operand.view, tensor.operand.axis(tensor.lane)
        whole = view.strides[lane] == 1 and view.shape[lane] % self.lanes == 0
        if whole and (not written or sums_in_place(view, self.conv.epilogue, "float32")):
            return Layout.in_place(view)
        order = [axis for axis in (0, 3, 4, 5, 1, 2) if axis != lane] if tensor.name == "filter" else [0, 1, 3, 4, 5]
        return Layout.staged(tensor.operand, extents, [*order, lane], "float32", self.lanes, self.lanes)

    def _transform(self, tensor: _Tensor, extents: list[int], back: bool) -> tuple[Layout, Transform, dict[int, int]]:
        """Where the operand is, its transform, and the indices' steps among its points."""
        operand, layout = tensor.operand, self._layout(tensor, extents, back)
        others = {i: tensor.moves[i] for i in PIXELS + WINDOW if i in tensor.moves}
        steps, step = {tensor.lane: 4}, 4 * round_up(extents[tensor.lane], self.lanes)
        for i in reversed(others):
            steps[i], step = step, step * extents[i]
        moves = {GROUP: (0, 1), tensor.lane: (operand.axis(tensor.lane), 1)} | others
        loops = [
            (i, steps.get(i, 0), layout.strides[axis] * by, *(by * (axis == a) for a in (3, 4, 5)))
            for i, (axis, by) in moves.items()
            if self.box.sizes[i] > 1
        ]
        spatial = list(zip(operand.spans[3:], tensor.spacings, operand.view.shape[3:], layout.strides[3:]))
        edges: Any = tuple(Edge(span.low, by, size, by * stride) for span, by, size, stride in spatial)
        start = sum(span.low * stride for span, *_, stride in spatial)
        onward = WINDOW if tensor.name == "filter" else PIXELS
        ahead = next((by for i, _, by, *_ in reversed(loops) if i in onward and extents[i] > 1), 0)
        kernel = transform(tensor.name, back, tuple(t.minimal for t in self.tilings))
        return layout, Transform(kernel, tensor.lane, Many(loops), step | LINE, start, edges, ahead), steps

    def schedule(self, part_bytes: int) -> Schedule | None:
        box, (image, filter, outputs) = self.box, _tensors(self.conv, self.tilings)
        tensors = a, b, c = (image, outputs, filter) if self.weight else (image, filter, outputs)
        panel = [min(n, self.panel) if i == FILTER else n for i, n in enumerate(box.extents)]
        layouts, transforms, steps = zip(
            *(self._transform(t, panel if t is b else box.extents, t is c) for t in tensors)
        )
        at_a, at_b, at_c = (self.points * t.point_step for t in transforms)
        all_b = at_b * (cdiv(box.extents[FILTER], self.panel) * box.boxes(self.depth) if self.keeps else 1)
        # The box of c takes the room of a's, which is dead by then.
        sizes = TABLE_BYTES, max(layouts[0].nbytes, layouts[2].nbytes), layouts[1].nbytes, at_a, at_c, all_b
        box_a, box_b, points_a, points_c, points_b, scratch = itertools.accumulate(sizes)
        if scratch > MOST_SCRATCH or max(map(box.volume, (PIXELS, WINDOW))) > MOST_ENTRIES:
            return None
        if box.boxes(self.depth) < self.parts:
            return None
        roles = [COLUMN if i == FILTER else SUM if i in self.depth else ROW for i in range(len(box.sizes))]
        job = Job(
            Source.of(a.operand, layouts[0]),
            Source.of(b.operand, layouts[1]),
            Target.of(c.operand, layouts[2], self.conv.epilogue),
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
        cycles = self.cycles + (visits * staging + job.work.count * layouts[2].cycles) * HOT_STAGING
        launch = Launch.of(job, job.work.count, scratch, cycles, reads, c.operand.view, "Winograd")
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
    options = [_tilings(sweep, math.prod(s.taps for s in conv.sweeps) == sweep.taps) for sweep in conv.sweeps]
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
