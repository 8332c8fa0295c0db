"""Weight gradient on the pipeline.

A tile's rows are slabs of input channels, each at a tap of its own, and its columns are output channels. Each stage
sums over a run of output positions: TMA gathers every slab's windows, and all of them share one copy of dy.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ....planning import Planner, Schedule
from ....planning.correlation import Window
from ....problem import Conv, Epilogue, View, cdiv
from ..common import ptx
from ..common.integers import divide, divisor
from ..device import Gpu
from ..jit.launch import TensorMap
from . import im2col
from .clients import Client, Design, matrix_map, matrix_side
from .columns import Spots, divisors, land, position, spots
from .costs import Copies
from .drain import Drain, choose_drain
from .im2col import Grid, corner
from .operands import WIDTHS, by_slabs, row_width, straddles
from .pipeline import Loader, Pipe, Spot, load_matrix, next_stage
from .precision import pieces_for, prepared
from .ring import Ring


class Work(NamedTuple):
    """Rows count (tap, channel), with the channels rounded up to whole slabs: `pitch` divides by that."""

    grid: Grid
    pitch: Any
    taps: tuple[Any, ...]
    last_row: int
    channels: int
    steps: int
    spots: Spots


class Tile(NamedTuple):
    steps: Any
    whole: Any
    group: Any
    row: Any
    column: Any


@gluon.jit
def find(work: Work, spot: Spot, P: tl.constexpr) -> Tile:
    return Tile(work.steps, work.steps, spot.batch, spot.row, spot.column)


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
    slabs = ()
    for i in tl.static_range(0, tl.constexpr(P.rows // P.a.slab), tl.constexpr(P.producers)):
        tap, channel = divide(tl.minimum(tile.row + (i + loader.warp) * P.a.slab, work.last_row), work.pitch)
        taps, offsets = position(tap, work.taps), ()
        for axis in tl.static_range(RANK):
            offsets = offsets + (taps[4 - RANK + axis] * work.grid.dilations[axis],)
        slabs = slabs + ((tile.group * work.channels + channel, offsets),)
    for step in range(first, last):
        flat = step * P.elements
        at = corner(work.grid, flat)
        stage, barrier, ring = next_stage(ring, loader, P)
        for piece in tl.static_range(tl.constexpr(P.pieces)):
            a = stage + piece * P.piece_bytes
            for i in tl.static_range(len(slabs)):
                to = a + (i * P.producers + loader.warp) * P.a.slab_stride
                ptx.tma_load(maps[2 * piece], at + (slabs[i][0],), to, barrier, slabs[i][1])
            if loader.warp == P.producers - 1:
                b, group = a + P.a.nbytes, (tile.group,)
                load_matrix(maps[2 * piece + 1], group, tile.column, flat, b, barrier, loader.rank, P, 1)
    return ring


@gluon.jit
def place(work: Work, tile: Tile, row: tl.tensor, column: tl.tensor, within: tl.tensor, P: tl.constexpr) -> tl.tuple:
    tap, channel = divide(tile.row + row, work.pitch)
    return land(work.spots, tile.group, (0, 0, tap, channel), tile.column + column, within)


def _by_taps(view: View) -> View:
    """(groups, k, c, taps...) over the coordinates that `place` gives."""
    return (view.merge(3, 6) or view).permute(0, 3, 2, 1).insert(1, 1, 1)


class Summing(Client):
    functions = find, load, place
    order = 0, 1, 2, 5, 3, 4
    why = "TMA gathers several taps' windows, which share each copy of dy"

    def __init__(self, problem: Conv, planner: Planner[Gpu]) -> None:
        self.problem = self.conv = problem
        self.windows = [Window.of(axis) for axis in problem.axes]
        self.result, self.epilogue = _by_taps(problem.w), problem.epilogue.map(_by_taps)
        self.pieces = pieces_for(problem, transposed=True)
        self.promotes, self.flags_nans = self.pieces == 3, self.pieces > 1
        self.sources, self.before = prepared(problem.x.permute(0, 2, 3, 4, 1), range(5), self.pieces, planner)
        y = problem.y.permute(0, 2, 3, 4, 1)
        gradients, copies = prepared(y, range(5), self.pieces, planner, in_place=y.merge(0, 4) is not None)
        self.gradients = [(g.merge(0, 4) or g).split(1, problem.groups, problem.k).permute(1, 2, 0) for g in gradients]
        self.before += copies

    def designs(self) -> Iterator[Design]:
        problem, dtype = self.conv, self.sources[0].dtype
        depth = 64 if self.pieces == 1 else 32
        steps = cdiv(problem.pixels, depth)
        widest = row_width(2 * problem.c)
        for width in (w for w in WIDTHS if w == widest or (w < widest and -2 * problem.c % (2 * w) >= w)):
            pitch = cdiv(2 * problem.c, width) * width // 2
            for consumers, tiles, columns, cluster in self.shapes(problem.taps * pitch, problem.k):
                rows = 64 * consumers * tiles
                slabs = 2 * rows // width
                if slabs > 12:
                    continue
                b, b_bytes, b_copies = matrix_side(self.gradients[0], columns, 2 * depth, True, cluster)
                copies = Copies(slabs * depth, width, straddles(self.sources[0], 3, width, problem)), b_copies
                sides = by_slabs(dtype, rows, width, depth), b, 2 * rows * depth + b_bytes, copies
                counts = problem.groups, cdiv(problem.taps * pitch, rows), cdiv(problem.k, columns)
                producers = next(n for n in (4, 3, 2, 1) if slabs % n == 0)
                yield Design(
                    consumers, tiles, columns, cluster, *sides, *counts, steps, depth // 16, 0, 1, producers, pitch
                )

    def arguments(self, design: Design, pipe: Pipe) -> tuple[tuple[TensorMap, ...], Work]:
        problem, pitch, maps = self.conv, design.detail, []
        for source, gradient in zip(self.sources, self.gradients):
            maps.append(im2col.window_map(source, self.windows, pipe.a.width, pipe.elements))
            maps.append(matrix_map(gradient, pipe.b, pipe.columns, pipe.cluster))
        rows = divisor(pitch), divisors(problem.w.shape[3:]), problem.taps * pitch - pipe.a.slab
        return tuple(maps), Work(im2col.grid(self.windows), *rows, problem.c, design.steps, spots(self.result, 2, 3))

    def drain(self, design: Design, result: View, epilogue: Epilogue) -> Drain:
        return choose_drain(result, epilogue, design.columns, run=16)


def schedules(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    merges = all(view.merge(3, 6) for view in (problem.w, *problem.epilogue.views))
    aligned = problem.groups == 1 or problem.c % 8 == problem.k % 8 == 0
    if merges and aligned and im2col.reachable([Window.of(a) for a in problem.axes]):
        yield from Summing(problem, planner).schedules(planner)
