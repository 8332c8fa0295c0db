"""GEMM on the pipeline: both operands are plain TMA boxes, in either orientation."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ....planning import Algorithm, Planner, Schedule
from ....problem import Epilogue, Gemm, View, cdiv
from ..categories import category
from ..common.integers import divide, divisor
from ..device import Gpu
from ..jit.launch import Const, TensorMap
from .clients import Client, Design, matrix_map, matrix_side
from .columns import Spots, land, spots
from .drain import Drain, choose_drain
from .operands import STEP, mappable, row_width
from .pipeline import Loader, Pipe, Spot, load_matrix, next_stage
from .precision import pieces_for, prepared, serves
from .ring import Ring


class Work(NamedTuple):
    """`varies` says, for a and b, along which of the two batch axes it does not repeat."""

    inner: Any
    steps: int
    varies: tuple[tuple[Const, ...], ...]
    spots: Spots


class Tile(NamedTuple):
    steps: Any
    whole: Any
    batch: Any
    row: Any
    column: Any


@gluon.jit
def find(work: Work, spot: Spot, P: tl.constexpr) -> Tile:
    return Tile(work.steps, work.steps - 1, divide(spot.batch, work.inner), spot.row, spot.column)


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
    left = tile.batch[0] * work.varies[0][0], tile.batch[1] * work.varies[0][1]
    right = tile.batch[0] * work.varies[1][0], tile.batch[1] * work.varies[1][1]
    for step in range(first, last):
        stage, barrier, ring = next_stage(ring, loader, P)
        k = step * P.elements
        for i in tl.static_range(tl.constexpr(P.pieces)):
            a = stage + i * P.piece_bytes
            load_matrix(maps[2 * i], left, tile.row, k, a, barrier, 0, P, 0)
            load_matrix(maps[2 * i + 1], right, tile.column, k, a + P.a.nbytes, barrier, loader.rank, P, 1)
    return ring


@gluon.jit
def place(work: Work, tile: Tile, row: tl.tensor, column: tl.tensor, within: tl.tensor, P: tl.constexpr) -> tl.tuple:
    return land(work.spots, tile.batch[0], (tile.batch[1], 0, 0, tile.row + row), tile.column + column, within)


def _unrepeated(view: View) -> View:
    return view.restrided(
        [n if s or i > 1 else 1 for i, (n, s) in enumerate(zip(view.shape, view.strides))], view.strides
    )


class Matrices(Client):
    """For a problem with exactly two batch axes."""

    functions = find, load, place
    why = "persistent tiles: a TMA producer feeds wgmma consumers"

    def __init__(self, problem: Gemm, planner: Planner[Gpu]) -> None:
        self.problem = self.gemm = problem
        self.pieces = pieces_for(problem)
        self.promotes, self.flags_nans = self.pieces == 3 or problem.a.itemsize == 1, self.pieces > 1
        self.result, self.epilogue = problem.result.insert(2, 1, 1), problem.epilogue.map(lambda v: v.insert(2, 1, 1))
        self.sides = []
        for view in map(_unrepeated, (problem.a, problem.b.swap(2, 3))):
            either_way = view.itemsize == 2 or self.pieces > 1
            transposed = either_way and not mappable(view) and abs(view.strides[2]) < abs(view.strides[3])
            views, copies = prepared(view, (0, 1, 3, 2) if transposed else (0, 1, 2, 3), self.pieces, planner)
            self.sides.append((views, transposed))
            self.before += copies

    def designs(self) -> Iterator[Design]:
        problem, ((left, *_), left_transposed), ((right, *_), right_transposed) = self.gemm, *self.sides
        nbytes = problem.k * left.itemsize
        width = min(row_width(nbytes), 64 if self.pieces == 3 else 128)
        steps = cdiv(nbytes, width)
        tail = cdiv(nbytes - (steps - 1) * width, STEP) if steps < 8 else width // STEP
        for consumers, tiles, columns, cluster in self.shapes(problem.m, problem.n):
            rows = 64 * consumers * tiles
            a, a_bytes, a_copies = matrix_side(left, rows, width, left_transposed)
            b, b_bytes, b_copies = matrix_side(right, columns, width, right_transposed, cluster)
            counts = problem.batch, cdiv(problem.m, rows), cdiv(problem.n, columns)
            copies = a_copies, b_copies
            yield Design(consumers, tiles, columns, cluster, a, b, a_bytes + b_bytes, copies, *counts, steps, tail, 1)

    def arguments(self, design: Design, pipe: Pipe) -> tuple[tuple[TensorMap, ...], Work]:
        (lefts, _), (rights, _) = self.sides
        maps: list[TensorMap] = []
        for a, b in zip(lefts, rights):
            maps += matrix_map(a, pipe.a, pipe.rows), matrix_map(b, pipe.b, pipe.columns, pipe.cluster)
        varies = tuple(tuple(Const(int(n > 1)) for n in view.shape[:2]) for view in (lefts[0], rights[0]))
        return tuple(maps), Work(divisor(self.result.shape[1]), design.steps, varies, spots(self.result, 3))

    def drain(self, design: Design, result: View, epilogue: Epilogue) -> Drain:
        return choose_drain(result, epilogue, design.columns, run=64, boxes=True)


def _mapped(problem: Gemm, cut: Any) -> Gemm:
    return Gemm(cut(problem.a), cut(problem.b), cut(problem.result), problem.epilogue.map(cut), problem.precision)


def _two_batch_axes(problem: Gemm) -> Gemm | None:
    """The same with its batch axes merged into two, if the strides allow."""
    rank, views = len(problem.result.shape) - 2, (*problem[:3], *problem.epilogue.views)
    for middle in range(rank + 1):
        if all(view.merge(0, middle) and view.merge(middle, rank) for view in views):
            return _mapped(problem, lambda view: view.merge(middle, rank).merge(0, middle))  # noqa: B023
    return None


def propose(problem: Gemm, planner: Planner[Gpu]) -> Iterator[Schedule]:
    flat = _two_batch_axes(problem)
    if flat is None or not serves(problem, planner.device):
        return
    kind = category(problem, planner.device)
    upright = flat.transposed() if abs(flat.result.strides[2]) < abs(flat.result.strides[3]) else flat
    for way in (upright, upright.transposed()) if upright.m < min(upright.n, 256) else (upright,):
        yield from (replace(schedule, category=kind) for schedule in Matrices(way, planner).schedules(planner))


def tallied(problem: Gemm, planner: Planner[Gpu], sets: int) -> Iterator[Schedule]:
    flat = _two_batch_axes(problem)
    if flat is not None and serves(problem, planner.device):
        yield from Matrices(flat, planner).tallied(planner, sets)


GEMM = Algorithm("pipeline", Gemm, propose)
