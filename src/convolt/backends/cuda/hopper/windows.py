"""Forward pass and data gradient on the pipeline.

A tile's rows are consecutive output positions. Each stage is one tap of a block of channels: TMA gathers it from
the channels-last input, and reads the filter where it lies. Taps that fall wholly in the padding are skipped.
A strided data gradient is one launch. Wide layers give each tile one phase and only that phase's taps; thin ones
put all phases side by side as columns, and read the input once for them all.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ....planning import Planner, Schedule
from ....planning.correlation import Correlation, correlation, side_by_side
from ....problem import Conv, Epilogue, Gather, Index, View, cdiv, round_up, temporary, total
from ..common import ptx
from ..common.integers import divide, divisor
from ..device import Gpu
from ..jit.launch import Const, TensorMap
from . import im2col
from .clients import Client, Design, matrix_map, matrix_side
from .columns import Spots, divisors, land, phased_spots, position, spots
from .costs import Copies
from .drain import Drain, choose_drain
from .im2col import Grid, corner
from .operands import STEP, by_rows, mappable, row_width, row_widths, straddles
from .pipeline import Loader, Pipe, Spot, load_matrix, next_stage
from .precision import pieces_for, prepared
from .ring import Ring

WORTH_SKIPPING = 0.92  # the share of products that must be left at most


class Taps(NamedTuple):
    """Along one axis, for phase r, tap j is the filter's (first + r + j * step) * pitch.

    Where tiles have a phase each, `phases` divides by their number and the filter has `length` taps.
    """

    count: int
    first: int
    step: int
    pitch: int
    phases: Any
    length: int


class Padding(NamedTuple):
    """What it takes to tell which taps of the outermost axis meet the input."""

    size: int
    dilation: Any


class Work(NamedTuple):
    grid: Grid
    taps: tuple[Taps, ...]
    padding: Any  # a Padding, where taps are skipped
    channels: int
    blocks: int
    places: tuple[Any, ...]
    spots: Spots


class Tile(NamedTuple):
    """It takes taps `low` to `high` - 1 along each axis; `filter` is the filter's tap for j = 0 on all of them."""

    steps: Any
    whole: Any
    group: Any
    row: Any
    column: Any
    phase: Any
    low: Any
    high: Any
    filter: Any


@gluon.jit
def _meeting(work: Work, spot: Spot, low: tl.tensor, high: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Narrow the outermost taps to those that some row of the cluster needs, but keep one."""
    first, last = corner(work.grid, spot.cluster_row), corner(work.grid, spot.cluster_row + ROWS - 1)
    if first[0] == last[0]:
        early, _ = divide(tl.maximum(work.padding.dilation.size - 1 - last[1], 0), work.padding.dilation)
        late, _ = divide(tl.maximum(work.padding.size - 1 - first[1], 0), work.padding.dilation)
        low = tl.minimum(tl.maximum(low, early), high - 1)
        high = tl.maximum(tl.minimum(high, late + 1), low + 1)
    return low, high


@gluon.jit
def find(work: Work, spot: Spot, P: tl.constexpr) -> Tile:
    group, phase, phases, count, filter = spot.batch, 0, 1, 1, 0
    lows, highs = (), ()
    for i in tl.static_range(len(work.grid.strides) - 1, -1, -1):
        low, high, first = 0, work.taps[i].count, work.taps[i].first
        if work.taps[i].phases is not None:
            stride = work.taps[i].phases
            r = stride - 1 - group % stride  # the phases with most taps tend to be the last, and should start first
            group, phase, phases, first = group // stride, phase + r * phases, phases * stride, first + r
            low = tl.maximum(first - work.taps[i].length + stride, 0) // stride
            high = tl.minimum(high, first // stride + 1)
        if i == 0 and work.padding is not None:
            low, high = _meeting(work, spot, low, high, P.cluster * P.rows)
        lows, highs = (low,) + lows, (high,) + highs
        count, filter = count * (high - low), filter + first * work.taps[i].pitch
    steps = count * work.blocks
    return Tile(steps, steps - count, group, spot.row, spot.column, phase, lows, highs, filter)


@gluon.jit
def load(
    work: Work,
    tile: Tile,
    first: tl.tensor,
    last: tl.tensor,
    maps: tl.tuple,
    ring: Ring,
    loader: Loader,
    P: tl.constexpr,
) -> Ring:
    RANK: tl.constexpr = len(work.grid.strides)
    at, block, taps = corner(work.grid, tile.row), first, ()
    for i in tl.static_range(RANK - 1, -1, -1):
        count = tile.high[i] - tile.low[i]
        taps = (tile.low[i] + block % count,) + taps
        block //= count
    channel = block * P.elements
    for _ in range(first, last):
        stage, barrier, ring = next_stage(ring, loader, P)
        offsets, tap = (), tile.filter
        for i in tl.static_range(RANK):
            offsets = offsets + (taps[i] * work.grid.dilations[i],)
            tap += taps[i] * (work.taps[i].step * work.taps[i].pitch)
        for i in tl.static_range(tl.constexpr(P.pieces)):
            a = stage + i * P.piece_bytes
            ptx.tma_load(maps[2 * i], at + (tile.group * work.channels + channel,), a, barrier, offsets)
            b, outer = a + P.a.nbytes, (tile.group, tap)
            load_matrix(maps[2 * i + 1], outer, tile.column, channel, b, barrier, loader.rank, P, 1)
        carry, following = 1, ()
        for i in tl.static_range(RANK - 1, -1, -1):
            wraps = taps[i] + carry == tile.high[i]
            following = (tl.where(wraps, tile.low[i], taps[i] + carry),) + following
            carry = wraps.to(tl.int32)
        taps, channel = following, channel + carry * P.elements
    return ring


@gluon.jit
def place(work: Work, tile: Tile, row: tl.tensor, column: tl.tensor, within: tl.tensor, P: tl.constexpr) -> tl.tuple:
    column += tile.column
    if work.spots.pitch is not None:
        column += tile.phase * work.spots.pitch
    return land(work.spots, tile.group, position(tile.row + row, work.places), column, within)


def _flattened(form: Correlation) -> tuple[View, Epilogue, bool]:
    """The result with as many of its position axes merged into w as can be, and whether 64 rows are then a box."""
    for start in 1, 2:
        if form.phases == 1 and all(view.merge(start, 5) for view in (form.result, *form.epilogue.views)):

            def cut(view: Any, start: int = start) -> View:
                return view.merge(start, 5).insert(start, *[1] * (4 - start))

            return cut(form.result), form.epilogue.map(cut), start == 1 or cut(form.result).shape[4] % 64 == 0
    return form.result, form.epilogue, False


class Correlating(Client):
    """With `abreast`, the phases are columns of one packed filter."""

    functions = find, load, place

    def __init__(self, problem: Conv, form: Correlation, abreast: bool, planner: Planner[Gpu]) -> None:
        self.problem = self.conv = problem
        self.form, self.abreast = form, abreast
        self.pieces = pieces_for(problem)
        self.result, self.epilogue, self.boxes = _flattened(form)
        self.sources, self.before = prepared(form.source.permute(0, 2, 3, 4, 1), range(5), self.pieces, planner)
        self.filters, self.transposed = self._filters(planner)
        self.groups, _, self.columns, self.c = self.filters[0].shape
        overhangs = self.groups > 1 and self.c * self.sources[0].itemsize % STEP != 0
        self.promotes, self.flags_nans = self.pieces == 3, self.pieces > 1 or overhangs or (abreast and form.sparse)
        self.rows = problem.batch * math.prod(window.positions for window in form.windows)
        self.order = (0, 1, 5, 2, 3, 4) if form.interleaved else self.order
        self.why = "TMA gathers each tap of a tile's windows for wgmma"
        if form.phases > 1:
            self.why += f"; {form.phases} stride phases " + ("side by side" if abreast else "in one launch")

    def _filters(self, planner: Planner[Gpu]) -> tuple[list[View], bool]:
        """Views (groups, taps, columns, c), and whether the columns are their contiguous axis."""
        form, w = self.form, self.form.w
        if self.abreast:
            (groups, k, c, *_), windows = w.shape, form.windows
            shape = (groups, *(x.taps for x in windows), *(x.phases for x in windows), k, c)
            order = (0, 1, 2, 3, 4, 5, 7, 6, 8) if form.interleaved else tuple(range(9))
            packed = temporary("filter", shape, w.dtype, order, pitch=16 // w.itemsize)
            own = [Index(tuple(int(axis == i) for axis in range(9))) for i in (0, 7, 8)]
            self.before += (planner.best(Gather(w, packed, (*own, *form.tap_indices(9, (1, 2, 3), (4, 5, 6))))),)
            w = packed.permute(*order).merge(4, 8) or packed
        else:
            w = w.permute(0, 3, 4, 5, 1, 2)
        flat = w.merge(1, 4)
        transposed = bool(flat and w.itemsize == 2 and not mappable(flat) and mappable(flat.swap(2, 3)))
        order = (0, 1, 2, 3, 5, 4) if transposed else (0, 4, 1, 2, 3, 5)
        views, copies = prepared(w, order, self.pieces, planner, in_place=flat is not None)
        self.before += copies
        return [view.merge(1, 4) or view for view in views], transposed

    def _share(self, rows: int) -> float:
        """The part of the outermost axis's taps that tiles of this many rows cannot skip."""
        w, *inner = im2col.used(self.form.windows)
        extra = rows / math.prod(x.positions for x in inner)
        if 2 * extra > w.positions:
            return 1.0
        firsts = (w.before - j * w.dilation for j in range(w.taps))
        missed = total(
            max(f / w.stride - extra, 0) + max(w.positions - (f + w.size) / w.stride - extra, 0) for f in firsts
        )
        share = max(1 - missed / (w.taps * w.positions), 1 / w.taps)
        return share if share < WORTH_SKIPPING else 1.0

    def designs(self) -> Iterator[Design]:
        form, source, nbytes = self.form, self.sources[0], self.c * self.sources[0].itemsize
        phases = 1 if self.abreast else form.phases
        present = 1 if self.abreast else math.prod(form.w.shape[3:]) / (form.taps * phases)
        for width in {min(row_width(nbytes), 64)} if self.pieces == 3 else row_widths(nbytes):
            blocks = cdiv(nbytes, width)
            steps = form.taps * blocks, cdiv(nbytes - (blocks - 1) * width, STEP), form.taps
            for consumers, tiles, columns, cluster in self.shapes(self.rows, self.columns):
                rows = 64 * consumers * tiles
                b, b_bytes, b_copies = matrix_side(self.filters[0], columns, width, self.transposed, cluster)
                copies = Copies(rows, width, straddles(source, 3, width, self.conv) + (nbytes < width) / 2), b_copies
                counts = self.groups * phases, cdiv(self.rows, rows), cdiv(self.columns, columns)
                design = (
                    consumers,
                    tiles,
                    columns,
                    cluster,
                    by_rows(source.dtype, rows, width),
                    b,
                    rows * width + b_bytes,
                )
                for share in {self._share(rows * cluster), 1.0}:
                    yield Design(*design, copies, *counts, *steps, share * present, detail=share < 1)

    def arguments(self, design: Design, pipe: Pipe) -> tuple[tuple[TensorMap, ...], Work]:
        form, windows = self.form, im2col.used(self.form.windows)
        maps = []
        for source, filter in zip(self.sources, self.filters):
            maps.append(im2col.window_map(source, form.windows, pipe.a.width, pipe.rows))
            maps.append(matrix_map(filter, pipe.b, pipe.columns, pipe.cluster))
        lengths = [w.taps for w in windows] if self.abreast else form.w.shape[-len(windows) :]
        taps = []
        for i, (w, length) in enumerate(zip(windows, lengths)):
            walk = (0, 1) if self.abreast else (w.first_tap, w.tap_step)
            phases = Const(w.phases) if w.phases > 1 and not self.abreast else None
            taps.append(Taps(w.taps, *walk, math.prod(lengths[i + 1 :]), phases, length))
        padding = Padding(windows[0].size, divisor(windows[0].dilation)) if design.detail else None
        if form.phases == 1:
            places, landing = divisors(self.result.shape[2:5]), spots(self.result, 0)
        else:
            k = self.result.shape[5]
            places = divisors(tuple(w.positions for w in form.windows))
            landing = phased_spots(self.result, form, k if self.abreast else round_up(k, pipe.columns), 1)
        blocks = design.steps // form.taps
        return tuple(maps), Work(im2col.grid(form.windows), tuple(taps), padding, self.c, blocks, places, landing)

    def drain(self, design: Design, result: View, epilogue: Epilogue) -> Drain:
        run = 64 if self.form.windows[2].phases == 1 else 1
        return choose_drain(result, epilogue, design.columns, run, self.boxes, self.form.interleaved)


def schedules(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    apart = correlation(problem, shifts=False)
    if apart is None or any(w.trivial and w.phases > 1 for w in apart.windows):
        return
    groups, k, c, *taps = apart.w.shape
    forms = [(apart, False)] if all(n >= w.phases for n, w in zip(taps, apart.windows)) else []
    forms += (
        (form, True) for form in side_by_side(problem) if 1 < form.phases <= 256 and (k < 256 or form.interleaved)
    )
    for form, abreast in forms:
        way = "abreast" if abreast else "apart", form.interleaved
        if planner.allows(way) and im2col.reachable(form.windows) and (groups == 1 or c % 8 == 0):
            for schedule in Correlating(problem, form, abreast, planner).schedules(planner):
                yield planner.marked(schedule, way)


def tallied(problem: Conv, planner: Planner[Gpu], sets: int) -> Iterator[Schedule]:
    form = correlation(problem, shifts=False)
    if form and problem.groups == 1 and im2col.reachable(form.windows):
        yield from Correlating(problem, form, False, planner).tallied(planner, sets)
