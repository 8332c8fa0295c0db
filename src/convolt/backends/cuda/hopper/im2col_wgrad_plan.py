"""Plans the weight gradient of wide layers on the pipeline."""

from collections.abc import Iterator

from ....planning import Planner, Schedule
from ....planning.correlation import Window
from ....problem import Conv, Epilogue, View, cdiv
from ..common.integers import divisor
from ..common.store.coords_plan import divisors, output_map
from ..common.store.epilogue_kernel import StoreConfig
from ..common.store.epilogue_plan import choose_store
from ..device import Gpu
from ..jit.launch import TensorMap
from .costs import TmaRows
from .im2col_plan import fits_im2col, im2col_map, window_grid
from .im2col_wgrad_kernel import WgradParams, get_tile, load_tile, output_coords
from .operands_plan import SWIZZLES, matrix_layout, matrix_map, mn_major, straddles, swizzle_for
from .pipeline_kernel import TileConfig
from .pipeline_plan import MainloopPolicy, Tiling
from .precision_plan import pieces_for, prepared

MAX_SLABS = 12  # in a tile: a producer keeps each of its slabs' channel and tap offsets in its few registers


def _by_taps(view: View) -> View:
    """(groups, k, c, taps...) over the coordinates that `output_coords` gives."""
    return (view.merge(3, 6) or view).permute(0, 3, 2, 1).insert(1, 1, 1)


class Im2colWgradPolicy(MainloopPolicy):
    functions = get_tile, load_tile, output_coords
    partials_order = 0, 1, 2, 5, 3, 4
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

    def tilings(self) -> Iterator[Tiling]:
        problem, source = self.conv, self.sources[0]
        block_k = 64 if self.pieces == 1 else 32
        k_blocks, widest = cdiv(problem.pixels, block_k), swizzle_for(2 * problem.c)
        # A narrower slab is worth trying where it pads the channels less than one twice as wide.
        for swizzle in (s for s in SWIZZLES if s == widest or (s < widest and -2 * problem.c % (2 * s) >= s)):
            pitch = cdiv(2 * problem.c, swizzle) * swizzle // 2
            for shape in self.tile_shapes(problem.taps * pitch, problem.k):
                num_consumers, m_tiles, block_n, cluster_size = shape
                block_m = 64 * num_consumers * m_tiles
                slabs = 2 * block_m // swizzle
                if slabs > MAX_SLABS:
                    continue
                b, b_bytes, b_copies = matrix_layout(self.gradients[0], block_n, 2 * block_k, True, cluster_size)
                copies = TmaRows(slabs * block_k, swizzle, straddles(source, 3, swizzle, problem)), b_copies
                stage = mn_major(source.dtype, block_m, swizzle, block_k), b, 2 * block_m * block_k + b_bytes, copies
                counts = problem.groups, cdiv(problem.taps * pitch, block_m), cdiv(problem.k, block_n), k_blocks
                producers = next(n for n in (4, 3, 2, 1) if slabs % n == 0)
                yield Tiling(*shape, *stage, *counts, block_k // 16, num_producers=producers, detail=pitch)

    def arguments(self, tiling: Tiling, config: TileConfig) -> tuple[tuple[TensorMap, ...], WgradParams]:
        problem, pitch, maps = self.conv, tiling.detail, []
        for source, gradient in zip(self.sources, self.gradients):
            maps.append(im2col_map(source, self.windows, config.a.swizzle, config.block_k))
            maps.append(matrix_map(gradient, config.b, config.block_n, config.cluster_size))
        rows = divisor(pitch), divisors(problem.w.shape[3:]), problem.taps * pitch - config.a.slab
        output = output_map(self.result, 2, 3)
        return tuple(maps), WgradParams(window_grid(self.windows), *rows, problem.c, tiling.num_k_blocks, output)

    def store(self, gpu: Gpu, tiling: Tiling, result: View, epilogue: Epilogue) -> StoreConfig | None:
        return choose_store(gpu, result, epilogue, tiling.block_n, run=16)  # the narrowest slab


def schedules(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    merges = all(view.merge(3, 6) for view in (problem.w, *problem.epilogue.views))
    aligned = problem.groups == 1 or problem.c % 8 == problem.k % 8 == 0  # each group starts on 16 bytes
    if merges and aligned and fits_im2col([Window.of(a) for a in problem.axes]):
        yield from Im2colWgradPolicy(problem, planner).schedules(planner)
