"""Plans GEMM on the pipeline."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ....planning import Planner, Schedule
from ....problem import Epilogue, Gemm, View, cdiv
from ..categories import category
from ..common.integers import divisor
from ..common.store.coords_plan import output_map
from ..common.store.epilogue_kernel import StoreConfig
from ..common.store.epilogue_plan import choose_store
from ..device import Gpu
from ..jit.launch import Const, TensorMap, tma_addressable
from .gemm_kernel import GemmParams, get_tile, load_tile, output_coords
from .operands_kernel import WGMMA_K_BYTES
from .operands_plan import matrix_layout, matrix_map, swizzle_for
from .pipeline_kernel import TileConfig
from .pipeline_plan import MainloopPolicy, Tiling
from .precision_plan import pieces_for, prepared, serves

SHORT_SUM = 8  # k-blocks, below which a shallower last one is worth a kernel variant


def _unrepeated(view: View) -> View:
    return view.restrided(
        [n if s or i > 1 else 1 for i, (n, s) in enumerate(zip(view.shape, view.strides))], view.strides
    )


class GemmPolicy(MainloopPolicy):
    """For a problem with exactly two batch axes."""

    functions = get_tile, load_tile, output_coords
    why = "persistent tiles: a TMA producer feeds wgmma consumers"

    def __init__(self, problem: Gemm, planner: Planner[Gpu]) -> None:
        self.problem = self.gemm = problem
        self.m = problem.m
        self.pieces = pieces_for(problem)
        self.promotes, self.flags_nans = self.pieces == 3 or problem.a.itemsize == 1, self.pieces > 1
        self.result, self.epilogue = problem.result.insert(2, 1, 1), problem.epilogue.map(lambda v: v.insert(2, 1, 1))
        self.operands = []
        for view in map(_unrepeated, (problem.a, problem.b.swap(2, 3))):
            either_major = view.itemsize == 2 or self.pieces > 1  # wgmma transposes 16-bit operands only
            transposed = either_major and not tma_addressable(view) and abs(view.strides[2]) < abs(view.strides[3])
            views, copies = prepared(view, (0, 1, 3, 2) if transposed else (0, 1, 2, 3), self.pieces, planner)
            self.operands.append((views, transposed))
            self.before += copies

    def tilings(self) -> Iterator[Tiling]:
        problem, ((left, *_), a_transposed), ((right, *_), b_transposed) = self.gemm, *self.operands
        nbytes = problem.k * left.itemsize
        k_bytes = min(swizzle_for(nbytes), 64 if self.pieces == 3 else 128)  # so that three stages of pieces fit
        k_blocks = cdiv(nbytes, k_bytes)
        tail = cdiv(nbytes - (k_blocks - 1) * k_bytes if k_blocks < SHORT_SUM else k_bytes, WGMMA_K_BYTES)
        for shape in self.tile_shapes(problem.m, problem.n):
            num_consumers, m_tiles, block_n, cluster_size = shape
            block_m = 64 * num_consumers * m_tiles
            a, a_bytes, a_copies = matrix_layout(left, block_m, k_bytes, a_transposed)
            b, b_bytes, b_copies = matrix_layout(right, block_n, k_bytes, b_transposed, cluster_size)
            counts = problem.batch, cdiv(problem.m, block_m), cdiv(problem.n, block_n), k_blocks
            yield Tiling(*shape, a, b, a_bytes + b_bytes, (a_copies, b_copies), *counts, tail, num_tails=1)

    def arguments(self, tiling: Tiling, config: TileConfig) -> tuple[tuple[TensorMap, ...], GemmParams]:
        (lefts, _), (rights, _) = self.operands
        maps: list[TensorMap] = []
        for a, b in zip(lefts, rights):
            maps.append(matrix_map(a, config.a, config.block_m))
            maps.append(matrix_map(b, config.b, config.block_n, config.cluster_size))
        varies = tuple(tuple(Const(int(n > 1)) for n in view.shape[:2]) for view in (lefts[0], rights[0]))
        params = GemmParams(divisor(self.result.shape[1]), tiling.num_k_blocks, varies, output_map(self.result, 3))
        return tuple(maps), params

    def store(self, gpu: Gpu, tiling: Tiling, result: View, epilogue: Epilogue) -> StoreConfig | None:
        return choose_store(gpu, result, epilogue, tiling.block_n, run=64, boxes=True)


def _mapped(problem: Gemm, cut: Any) -> Gemm:
    return Gemm(cut(problem.a), cut(problem.b), cut(problem.result), problem.epilogue.map(cut), problem.precision)


def _two_batch_axes(problem: Gemm) -> Gemm | None:
    """The same with its batch axes merged into two, if the strides allow."""
    rank, views = len(problem.result.shape) - 2, (*problem[:3], *problem.epilogue.views)
    for middle in range(rank + 1):
        if all(view.merge(0, middle) and view.merge(middle, rank) for view in views):
            return _mapped(problem, lambda view: view.merge(middle, rank).merge(0, middle))  # noqa: B023
    return None


def schedules(problem: Gemm, planner: Planner[Gpu]) -> Iterator[Schedule]:
    """With n along the result's rows; and the other way too if m is short, since block_n can be as small as 8."""
    flat = _two_batch_axes(problem)
    if flat is None or not serves(problem, planner.device):
        return
    kind = category(problem, planner.device)
    upright = flat.transposed() if abs(flat.result.strides[2]) < abs(flat.result.strides[3]) else flat
    for way in (upright, upright.transposed()) if upright.m < min(upright.n, 256) else (upright,):
        yield from (replace(schedule, category=kind) for schedule in GemmPolicy(way, planner).schedules(planner))


def schedules_with_statistics(problem: Gemm, planner: Planner[Gpu], sets: int) -> Iterator[Schedule]:
    """For a product whose columns are a layer's channels, and whose rows go through its samples in turn."""
    flat = _two_batch_axes(problem)
    if flat is not None and serves(problem, planner.device):
        yield from GemmPolicy(flat, planner).schedules_with_statistics(planner, sets)
