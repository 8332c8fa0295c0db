"""Weight gradient of thin layers, on the pipeline: a patch of x and one of dy are loaded once for many taps.

Shifted views of the x patch, one for each tap along w, are stacked to fill a wgmma's 64 rows. Shifted views of the dy
patch, one for each tap along the patch's height, are its columns. Taps of the third axis, and further channels, go
to other tiles. Small groups share a tile, of which only the diagonal blocks are kept.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ....planning import Planner, Schedule
from ....problem import Axis, Conv, Epilogue, View, cdiv, round_up
from ..common import ptx
from ..common.integers import divide, divisor
from ..common.repair_plan import repair
from ..device import Gpu
from ..jit.launch import Const, TensorMap
from . import ring as rings
from .clients import SPARE_REGISTERS, Client, Design
from .costs import Copies
from .drain import Drain
from .operands import Operand, straddles
from .pipeline import Loader, Pipe, Spot, next_stage
from .precision import pieces_for, prepared
from .ring import Ring

SLABS = (16, 32, 64)  # channels
HEIGHTS, WIDTHS = (1, 2, 4, 8, 14, 16), (8, 16, 32, 64, 128)
PIXELS = range(64, 257)  # in a patch


@dataclass(frozen=True)
class Patch:
    """`axes` names which of (batch, d, h) is the outer axis, the third and the height. x's box is `span` wide and
    dy's is `tall` high. A tile takes `c` and `k` channels, from `merged` groups."""

    axes: tuple[int, ...]
    height: int
    width: int
    span: int
    tall: int
    c: int
    k: int
    merged: int


class Work(NamedTuple):
    """A batch index counts (merged group, k slab, c slab, third tap) and a step (outer, down, across, third), so
    that tiles of neighbouring third taps read the same x at nearly the same time."""

    tiles: tuple[Any, ...]
    patches: tuple[Any, ...]
    steps: int
    third: tuple[int, ...]  # stride, dilation, padding
    above: int
    along: tuple[int, ...]  # dilation, padding
    groups: int
    taps: tuple[int, ...]
    c: Const
    k: Const
    patch: Any  # a constant Patch


class Tile(NamedTuple):
    steps: Any
    whole: Any
    group: Any
    k: Any
    c: Any
    third_tap: Any
    first_tap: Any


@gluon.jit
def find(work: Work, spot: Spot, P: tl.constexpr) -> Tile:
    rest, tap = divide(spot.batch, work.tiles[2])
    rest, c = divide(rest, work.tiles[1])
    group, k = divide(rest, work.tiles[0])
    first = group * work.patch.merged
    return Tile(work.steps, work.steps, first, k * work.patch.k, c * work.patch.c, tap, spot.row // work.patch.c)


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
    c, k = tile.group * work.c + tile.c, tile.group * work.k + tile.k
    deeper, further = tile.third_tap * work.third[1] - work.third[2], tile.first_tap * work.along[0] - work.along[1]
    for step in range(first, last):
        rest, third = divide(step, work.patches[0])
        rest, left = divide(rest, work.patches[2])
        outer, top = divide(rest, work.patches[1])
        top, left = top * work.patch.height, left * work.patch.width
        stage, barrier, ring = next_stage(ring, loader, P)
        for i in tl.static_range(tl.constexpr(P.pieces)):
            a = stage + i * P.piece_bytes
            ptx.tma_load(maps[2 * i], (outer, third * work.third[0] + deeper, top, left + further, c), a, barrier)
            ptx.tma_load(maps[2 * i + 1], (outer, third, top - work.above, left, k), a + P.a.nbytes, barrier)
    return ring


@gluon.jit
def place(work: Work, tile: Tile, row: tl.tensor, column: tl.tensor, within: tl.tensor, P: tl.constexpr) -> tl.tuple:
    c = (tile.c + (row & (work.patch.c - 1))).to(tl.uint32)
    k = (tile.k + column % work.patch.k + within).to(tl.uint32)
    member, tap = (c // work.c).to(tl.int32), tile.first_tap + row // work.patch.c
    group = tile.group + member
    exists = (member == (k // work.k).to(tl.int32)) & (member < work.patch.merged) & (group < work.groups)
    taps = tile.third_tap, work.taps[0] - 1 - column // work.patch.k, tap
    return (group,) + taps + ((c % work.c).to(tl.int32), (k % work.k).to(tl.int32)), exists & (tap < work.taps[1])


class Stacking(Client):
    functions = find, load, place
    order = 0, 5, 1, 2, 3, 4
    why = "shifted views of one patch of x and one of dy serve a whole plane of taps"

    def __init__(self, problem: Conv, order: tuple[int, ...], planner: Planner[Gpu]) -> None:
        self.problem = self.conv = problem
        self.axes = order
        axes = (Axis(problem.batch, problem.batch, 1, 1, 1, 0), *problem.axes)
        self.outer, self.third, self.down, self.along = (axes[i] for i in (*order, 3))

        def placed(view: View) -> View:
            return view.insert(3, 1).permute(0, 3 + order[1], 3 + order[2], 6, 2, 1)

        self.result, self.epilogue = placed(problem.w), problem.epilogue.map(placed)
        self.pieces = pieces_for(problem, transposed=True)
        self.promotes = self.pieces == 3
        self.x, self.before = prepared(problem.x.permute(0, 2, 3, 4, 1), range(5), self.pieces, planner)
        self.y, copies = prepared(problem.y.permute(0, 2, 3, 4, 1), range(5), self.pieces, planner)
        self.before += copies
        self.after = (repair(problem, None, planner.device),)  # rows past the edge of dy are zeros that meet real x

    def _slabs(self) -> Iterator[tuple[int, int, int]]:
        """A tile's input channels, output channels and merged groups."""
        groups, k, c, *_ = self.conv.w.shape
        for ins, outs in itertools.product(SLABS, SLABS):
            fitting = range(max(min(ins // c, outs // k, groups), 1), 0, -1)
            merged = next((n for n in fitting if n == groups or n * c % 8 == n * k % 8 == 0), 0)
            if merged and (ins < 2 * merged * c or ins == 16) and (outs < 2 * merged * k or outs == 16):
                yield ins, outs, merged

    def _patches(self, c: int, k: int, span: int) -> list[tuple[int, int]]:
        """The few shapes that load least, of those whose stages are of a useful size."""
        down, along = self.down, self.along

        def loaded(shape: tuple[int, int]) -> float:
            height, width = shape
            rows = height * (width + span) + (height + down.span - 1) * width
            return cdiv(down.size, height) * cdiv(along.out, width) * (rows + 4 * height * width + 100)

        most = 48 * 1024 // self.pieces
        fits = (
            (h, w)
            for h, w in itertools.product(HEIGHTS, WIDTHS)
            if h * w in PIXELS and w + span <= 256 and h + down.span <= 257
            if 2 * (h * (w + span) * c + (h + down.span - 1) * w * k) <= most
        )
        return sorted(fits, key=loaded)[:2]

    def designs(self) -> Iterator[Design]:
        problem, down, along, dtype = self.conv, self.down, self.along, self.x[0].dtype
        for (c, k, merged), consumers, tiles in itertools.product(self._slabs(), (1, 2, 3), (1, 2, 3, 4)):
            columns, stacked = down.taps * k, 64 // c
            units = cdiv(along.taps, stacked)
            sums = tiles * columns // (1 if self.promotes else 2)
            if columns > 256 or sums + SPARE_REGISTERS > rings.ROLES[consumers].consumer:
                continue
            if consumers * tiles > units or round_up(units, consumers * tiles) > 1.2 * units:
                continue
            span = (min(along.taps, consumers * tiles * stacked) - 1) * along.dilation
            slabs = cdiv(merged * problem.c, c) * cdiv(merged * problem.k, k)
            counts = cdiv(problem.groups, merged) * slabs * self.third.taps, cdiv(units, consumers * tiles), 1
            for height, width in self._patches(c, k, span):
                patch = Patch(self.axes, height, width, width + span, height + down.span - 1, c, k, merged)
                overhang = (consumers * tiles * stacked - 1) * along.dilation - span
                a = _operand(dtype, patch, c, patch.span, height, along.dilation, overhang)
                b = _operand(dtype, patch, k, width, patch.tall, down.dilation * width, 0)
                arriving = 2 * (height * patch.span * c + patch.tall * width * k)
                copies = (
                    Copies(height * patch.span, 2 * c, straddles(self.x[0], 3, 2 * c)),
                    Copies(patch.tall * width, 2 * k, straddles(self.y[0], 3, 2 * k)),
                )
                steps = self.outer.out * self.third.out * cdiv(down.size, height) * cdiv(along.out, width)
                yield Design(
                    consumers, tiles, columns, 1, a, b, arriving, copies, *counts, steps, len(a.steps), detail=patch
                )

    def arguments(self, design: Design, pipe: Pipe) -> tuple[tuple[TensorMap, ...], Work]:
        problem, p, third, down, along = self.conv, design.detail, self.third, self.down, self.along
        maps = []
        for x, y in zip(self.x, self.y):
            maps.append(TensorMap(x.permute(*p.axes, 3, 4), (1, 1, p.height, p.span, p.c), 2 * p.c))
            maps.append(TensorMap(y.permute(*p.axes, 3, 4), (1, 1, p.tall, p.width, p.k), 2 * p.k))
        return tuple(maps), Work(
            tuple(map(divisor, (cdiv(p.merged * problem.k, p.k), cdiv(p.merged * problem.c, p.c), third.taps))),
            tuple(map(divisor, (third.out, cdiv(down.size, p.height), cdiv(along.out, p.width)))),
            design.steps,
            (third.stride, third.dilation, third.before),
            down.span - 1 - down.before,
            (along.dilation, along.before),
            problem.groups,
            (down.taps, along.taps),
            *map(Const, (problem.c, problem.k, p)),
        )

    def drain(self, design: Design, result: View, epilogue: Epilogue) -> Drain:
        clocks = 28 / result.itemsize if abs(result.strides[4]) == 1 or self.conv.c == 1 else 140
        return Drain(staged=False, across=False, vector=1, plain=epilogue == Epilogue(), clocks=clocks)


def _operand(dtype: str, patch: Patch, channels: int, pitch: int, rows: int, shift: int, overhang: int) -> Operand:
    """A box of `rows` x `pitch` pixels, whose slabs are the same memory `shift` pixels further on each."""
    pixel = 2 * channels
    if patch.width == 8:
        group, starts = pitch, [row * pitch for row in range(0, patch.height, 2)]
    else:
        group, starts = 8, [row * pitch + w for row in range(patch.height) for w in range(0, patch.width, 16)]
    steps, nbytes = tuple(start * pixel for start in starts), round_up((rows * pitch + overhang) * pixel, 1024)
    return Operand(dtype, pixel, True, group * pixel, shift * pixel, steps, 64 // channels * shift * pixel, nbytes)


def schedules(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    axes = (Axis(problem.batch, problem.batch, 1, 1, 1, 0), *problem.axes)
    if axes[3].stride > 1 or problem.taps == 1 or min(problem.c, problem.k) > 192:
        return
    for order in itertools.permutations(range(3)):
        outer, third, down = (axes[i] for i in order)
        idle = outer.taps == outer.stride == 1 and outer.before == 0 and outer.out <= outer.size
        distinct = (third.taps > 1 or order[0] < order[1]) and (down.size > 1 or outer.size == third.size == 1)
        if (
            idle
            and distinct
            and down.stride == 1
            and down.taps <= 16
            and (down.taps > 1 or third.taps == 1 or third.stride > 1 or third.dilation > 1)
        ):
            yield from Stacking(problem, order, planner).schedules(planner)
