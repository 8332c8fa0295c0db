"""Plans the weight gradient of thin layers on the pipeline: the slabs of channels, and the shape of a patch."""

import itertools
from collections.abc import Hashable, Iterator

from ....planning import Planner, Schedule
from ....problem import Axis, Conv, Epilogue, View, cdiv, round_up
from ..common.integers import divisor
from ..common.repair_plan import repair
from ..common.store.epilogue_kernel import StoreConfig
from ..costs.hopper import StoreClocks
from ..device import Gpu
from ..jit.launch import Const, TensorMap
from .costs import TmaRows
from .halo_wgrad_kernel import HaloWgradParams, PatchShape, get_tile, load_tile, output_coords
from .operands_kernel import SmemLayout
from .operands_plan import MAX_BOX, SWIZZLE_PERIOD, straddles
from .pipeline_kernel import TileConfig
from .pipeline_plan import MAX_BLOCK_N, SPARE_REGISTERS, MainloopPolicy, Tiling
from .precision_plan import pieces_for, prepared
from .stages_kernel import WARP_ROLES

SLABS = (16, 32, 64)  # channels, for each of the swizzles
HEIGHTS, WIDTHS = (1, 2, 4, 8, 14, 16), (8, 16, 32, 64, 128)  # 14 divides the sides that halving 224 gives
PIXELS = range(64, 257)  # in a patch
MAX_STAGE_BYTES = 48 * 1024  # so that four stages fit
MAX_CHANNELS = 192  # of the thinner side; wider layers fill tiles without stacking taps
MAX_PADDED_TAPS = 1.2  # the rows of whole tiles, over those that hold taps
PRODUCT_ROWS, STAGE_ROWS = 4, 100  # what a pixel's products and a stage's barriers cost, in loaded rows


class HaloWgradPolicy(MainloopPolicy):
    functions = get_tile, load_tile, output_coords
    partials_order = 0, 5, 1, 2, 3, 4
    why = "shifted views of one patch of x and one of dy serve a whole plane of taps"

    def __init__(self, problem: Conv, order: tuple[int, ...], planner: Planner[Gpu]) -> None:
        self.problem = self.conv = problem
        self.axes = order
        axes = (Axis(problem.batch, problem.batch, 1, 1, 1, 0), *problem.axes)
        self.outer, self.third, self.down, self.along = (axes[i] for i in (*order, 3))

        def by_coords(view: View) -> View:
            return view.insert(3, 1).permute(0, 3 + order[1], 3 + order[2], 6, 2, 1)

        self.result, self.epilogue = by_coords(problem.w), problem.epilogue.map(by_coords)
        self.pieces = pieces_for(problem, transposed=True)
        self.promotes = self.pieces == 3
        self.x, self.before = prepared(problem.x.permute(0, 2, 3, 4, 1), range(5), self.pieces, planner)
        self.y, copies = prepared(problem.y.permute(0, 2, 3, 4, 1), range(5), self.pieces, planner)
        self.before += copies
        self.after = (repair(problem, None, planner),)  # rows past the edge of dy are zeros that meet real x

    def _slabs(self) -> Iterator[tuple[int, int, int]]:
        """A tile's input channels, output channels and merged groups. Slabs are over half full, or the narrowest."""
        groups, k, c, *_ = self.conv.w.shape
        for ins, outs in itertools.product(SLABS, SLABS):
            fitting = range(max(min(ins // c, outs // k, groups), 1), 0, -1)
            merged = next((n for n in fitting if n == groups or n * c % 8 == n * k % 8 == 0), 0)
            if merged and (ins < 2 * merged * c or ins == SLABS[0]) and (outs < 2 * merged * k or outs == SLABS[0]):
                yield ins, outs, merged

    def _patches(self, c: int, k: int, x_halo: int) -> list[tuple[int, int]]:
        """The two shapes that cost least, of those whose stages are of a useful size."""
        down, along, dy_halo = self.down, self.along, self.down.span - 1

        def cost(shape: tuple[int, int]) -> float:
            height, width = shape
            rows = height * (width + x_halo) + (height + dy_halo) * width
            return (
                cdiv(down.size, height) * cdiv(along.out, width) * (rows + PRODUCT_ROWS * height * width + STAGE_ROWS)
            )

        fits = (
            (h, w)
            for h, w in itertools.product(HEIGHTS, WIDTHS)
            if self.allows((self.axes, c, k, h, w))
            if h * w in PIXELS and w + x_halo <= MAX_BOX and h + dy_halo <= MAX_BOX
            if 2 * (h * (w + x_halo) * c + (h + dy_halo) * w * k) <= MAX_STAGE_BYTES // self.pieces
        )
        return sorted(fits, key=cost)[:2]

    def tilings(self) -> Iterator[Tiling]:
        problem, down, along, dtype = self.conv, self.down, self.along, self.x[0].dtype
        for (c, k, merged), num_consumers, m_tiles in itertools.product(self._slabs(), (1, 2, 3), (1, 2, 3, 4)):
            block_n, stacked = down.taps * k, 64 // c  # taps in 64 rows
            needed, held = cdiv(along.taps, stacked), num_consumers * m_tiles  # tiles of 64 rows
            accumulators = m_tiles * block_n // (1 if self.promotes else 2)
            if block_n > MAX_BLOCK_N or accumulators + SPARE_REGISTERS > WARP_ROLES[num_consumers].consumer:
                continue
            if held > needed or round_up(needed, held) > MAX_PADDED_TAPS * needed:
                continue
            if not self.allows(shape := (num_consumers, m_tiles, block_n, 1)):
                continue
            x_halo = (min(along.taps, held * stacked) - 1) * along.dilation
            slabs = cdiv(merged * problem.c, c) * cdiv(merged * problem.k, k)
            counts = cdiv(problem.groups, merged) * slabs * self.third.taps, cdiv(needed, held), 1
            for height, width in self._patches(c, k, x_halo):
                patch = PatchShape(self.axes, height, width, width + x_halo, height + down.span - 1, c, k, merged)
                overhang = (held * stacked - 1) * along.dilation - x_halo  # pixels that rows past the last tap read
                a = _shifted_views(dtype, patch, c, patch.x_width, height, along.dilation, overhang)
                b = _shifted_views(dtype, patch, k, width, patch.dy_height, down.dilation * width, 0)
                copies = (
                    TmaRows(height * patch.x_width, 2 * c, straddles(self.x[0], 3, 2 * c)),
                    TmaRows(patch.dy_height * width, 2 * k, straddles(self.y[0], 3, 2 * k)),
                )
                stage = a, b, 2 * (height * patch.x_width * c + patch.dy_height * width * k), copies
                k_blocks = self.outer.out * self.third.out * cdiv(down.size, height) * cdiv(along.out, width)
                yield Tiling(*shape, *stage, *counts, k_blocks, len(a.k_offsets), detail=patch)

    def choices(self, tiling: Tiling) -> list[Hashable]:
        p = tiling.detail
        return [tiling[:4], *((self.axes, p.c, p.k, *shape) for shape in self._patches(p.c, p.k, p.x_width - p.width))]

    def arguments(self, tiling: Tiling, config: TileConfig) -> tuple[tuple[TensorMap, ...], HaloWgradParams]:
        problem, p, third, down, along = self.conv, tiling.detail, self.third, self.down, self.along
        maps = []
        for x, y in zip(self.x, self.y):
            maps.append(TensorMap(x.permute(*p.axes, 3, 4), (1, 1, p.height, p.x_width, p.c), 2 * p.c))
            maps.append(TensorMap(y.permute(*p.axes, 3, 4), (1, 1, p.dy_height, p.width, p.k), 2 * p.k))
        return tuple(maps), HaloWgradParams(
            tuple(map(divisor, (cdiv(p.merged * problem.k, p.k), cdiv(p.merged * problem.c, p.c), third.taps))),
            tuple(map(divisor, (third.out, cdiv(down.size, p.height), cdiv(along.out, p.width)))),
            tiling.num_k_blocks,
            (third.stride, third.dilation, third.before),
            down.span - 1 - down.before,
            (along.dilation, along.before),
            problem.groups,
            (down.taps, along.taps),
            *map(Const, (problem.c, problem.k, p)),
        )

    def store(self, gpu: Gpu, tiling: Tiling, result: View, epilogue: Epilogue) -> StoreConfig:
        return gradient_store(gpu, result, epilogue)


def gradient_store(gpu: Gpu, result: View, epilogue: Epilogue) -> StoreConfig:
    """Element by element, for a tile whose rows run through the result's input channels."""
    r, contiguous = gpu.rates[StoreClocks], abs(result.strides[4]) == 1 or result.shape[4] == 1
    clocks = r.wgrad_contiguous / result.itemsize if contiguous else r.wgrad_scattered
    return StoreConfig(staged=False, m_major=False, vector=1, plain=epilogue == Epilogue(), clocks=clocks)


def _shifted_views(
    dtype: str, patch: PatchShape, channels: int, pitch: int, rows: int, shift: int, overhang: int
) -> SmemLayout:
    """A box of `rows` x `pitch` pixels, whose slabs are the same memory `shift` pixels further on each.

    A wgmma sums two groups of 8 pixels: neighbours in a row, or in a patch 8 wide, two rows.
    """
    pixel = 2 * channels
    if patch.width == 8:
        group, starts = pitch, [row * pitch for row in range(0, patch.height, 2)]
    else:
        group, starts = 8, [row * pitch + w for row in range(patch.height) for w in range(0, patch.width, 16)]
    k_offsets, m_tile_stride = tuple(start * pixel for start in starts), 64 // channels * shift * pixel
    nbytes = round_up((rows * pitch + overhang) * pixel, SWIZZLE_PERIOD)
    return SmemLayout(dtype, pixel, True, group * pixel, shift * pixel, k_offsets, m_tile_stride, nbytes)


def schedules(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    axes = (Axis(problem.batch, problem.batch, 1, 1, 1, 0), *problem.axes)
    if (
        axes[3].stride > 1
        or problem.taps == 1
        or problem.epilogue.expression
        or min(problem.c, problem.k) > MAX_CHANNELS
    ):
        return
    if 3 * problem.bytes / planner.device.bandwidth > planner.ceiling and problem.dtype == "float32":
        return  # its pieces are written and read again
    for order in itertools.permutations(range(3)):
        outer, third, down = (axes[i] for i in order)
        idle = outer.taps == outer.stride == 1 and outer.before == 0 and outer.out <= outer.size
        distinct = (third.taps > 1 or order[0] < order[1]) and (down.size > 1 or outer.size == third.size == 1)
        stacks = down.stride == 1 and down.taps <= MAX_BLOCK_N // SLABS[0]
        third_stacks_better = down.taps == 1 and third.taps > 1 and third.stride == third.dilation == 1
        if idle and distinct and stacks and not third_stacks_better:
            yield from HaloWgradPolicy(problem, order, planner).schedules(planner)
