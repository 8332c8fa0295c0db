"""Plans the fused F(2, 3) on the pipeline, for 16-bit layers whose last two axes are 3x3, at precision="fastest".

The points stay in the operands' own type, which must then neither overflow nor lose small values. bfloat16 has
exponents to spare, so its transforms halve what they add. float16 has none: its transforms only add, which is exact
for subnormal numbers, and the NaN repair sums again whatever overflows.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ....planning import Planner, Schedule
from ....problem import Conv, Epilogue, View, cdiv, round_up, temporary
from ....problem.winograd import F23, FilterTransform, matrix_of
from ..common.accumulation import run_length
from ..common.epilogue import strided
from ..common.integers import divisor
from ..common.store.coords_plan import output_map
from ..common.store.epilogue_kernel import StoreConfig
from ..common.store.epilogue_plan import choose_store
from ..costs.winograd import WinogradRates
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Launch, TensorMap, tma_addressable
from . import winograd_kernel as kernel
from .costs import TmaRows
from .operands_kernel import WGMMA_K_BYTES
from .operands_plan import k_major, matrix_map, straddles
from .pipeline_kernel import TileConfig
from .pipeline_plan import MainloopPolicy, Tiling
from .precision_plan import MAX_POSITIONS, serves
from .winograd_filter_kernel import BLOCK_K, winograd_pack

PAIRS, ROWS, CHANNELS, TAPS = (n.value for n in (kernel.PAIRS, kernel.ROWS, kernel.CHANNELS, kernel.TAPS))
FILTER_SCALES = {"bfloat16": 0.5, "float16": 2.0}  # which `winograd_kernel.sum_run` undoes
POINT_ORDER = 1, 2, 0, 3  # the middle points come first
WIDEST = {2: 128, 3: 96}  # block_n by the consumers: two accumulators this wide leave room for the fragments
FEWEST_CHANNELS = 32
STEPS = TAPS * 2 * CHANNELS // WGMMA_K_BYTES  # the wgmmas that a stage adds to each accumulator


def _serves(problem: Conv, gpu: Gpu) -> bool:
    kind = problem.role, problem.precision, problem.groups
    if kind != ("forward", "fastest", 1) or problem.dtype not in FILTER_SCALES or not serves(problem, gpu):
        return False
    if problem.dtype == "float16" and problem.epilogue.sums_channels:  # which the repair cannot take
        return False
    plain = all((a.taps, a.stride, a.dilation) == (TAPS, 1, 1) and a.size > 1 for a in problem.axes[1:])
    # A window that holds only padding must give exactly zero.
    met = all(max(a.before, a.after) < a.span for a in problem.axes)
    return plain and met and min(problem.c, problem.k) >= FEWEST_CHANNELS


def filter_transform(w: View) -> FilterTransform:
    """For w (k, c, taps...)."""
    shape = 2, w.shape[2], cdiv(w.shape[1], CHANNELS), TAPS, w.shape[0], 2, CHANNELS
    return FilterTransform(w, temporary("filter points", shape, w.dtype), None, (2,))


def propose_filter(problem: FilterTransform, planner: Planner[Gpu]) -> Iterator[Schedule]:
    (w, u, exponents, _), gpu = problem, planner.device
    if exponents is None:
        g = tuple(tuple(entry * FILTER_SCALES[w.dtype] for entry in matrix_of(F23, "filter")[i]) for i in POINT_ORDER)
        arguments = {"w": strided(w), "u": strided(u, written=True), "k": w.shape[0], "c": w.shape[1]}
        grid = cdiv(w.shape[0], BLOCK_K.value), u.shape[2]
        launch = Launch(winograd_pack, grid, arguments | {"depth": w.shape[2], "G": g}, pdl=True)
        yield Schedule((launch,), LAUNCH_COST + gpu.rates[WinogradRates].filter * problem.bytes / gpu.bandwidth)


class WinogradPolicy(MainloopPolicy):
    functions = kernel.get_tile, kernel.load_tile, kernel.output_coords
    sum_run = kernel.sum_run
    why = "F(2) along w, with both transforms in the main loop"

    def __init__(self, problem: Conv, planner: Planner[Gpu]) -> None:
        self.problem = self.conv = problem
        self.source, self.samples = problem.x.permute(0, 2, 3, 4, 1), problem.batch
        self.result, self.epilogue = _as_coordinates(problem.y), problem.epilogue.map(_as_coordinates)
        self.residual = _preloaded(self.epilogue, problem.dtype)
        if self.residual:
            self.epilogue, self.preloads = self.epilogue._replace(residual=None), True
        self.m = math.prod(problem.y.shape[2:])
        self.flags_nans = problem.dtype == "float16"
        transform = filter_transform(problem.w.select(0, 0))
        self.before = (planner.beside(transform.result).best(transform),)
        self.filter = (transform.result.merge(5, 7) or transform.result).merge(0, 3) or transform.result

    def _patches(self, num_consumers: int) -> tuple[int, int, int]:
        frames, height, width = self.conv.y.shape[2:]
        return cdiv(height, ROWS * num_consumers), cdiv(width, 2 * PAIRS), frames

    def tile_shapes(self, m: int, n: int) -> Iterator[tuple[int, int, int, int]]:
        for num_consumers, widest in WIDEST.items():
            for count in cdiv(n, widest), cdiv(n, widest) + 1:  # narrower blocks may fill the last wave
                shapes = ((num_consumers, 2, round_up(cdiv(n, count), 16), cluster_size) for cluster_size in (1, 2))
                yield from filter(self.allows, shapes)

    def tilings(self) -> Iterator[Tiling]:
        dtype, k, num_k_blocks = self.conv.dtype, self.conv.k, self.filter.shape[0]
        for shape in dict.fromkeys(self.tile_shapes(self.m, k)):
            num_consumers, _, block_n, cluster_size = shape
            pixels, row_bytes = (ROWS * num_consumers + TAPS - 1) * (PAIRS + 1), 2 * CHANNELS
            box_pitch = round_up(pixels * row_bytes, 8 * row_bytes)  # each box starts a swizzle pattern
            a = replace(k_major(dtype, 0, row_bytes), k_offsets=(0, WGMMA_K_BYTES) * TAPS, nbytes=2 * box_pitch)
            b = k_major(dtype, TAPS * block_n, 2 * row_bytes)
            copies = (
                TmaRows(2 * pixels, row_bytes, straddles(self.source, 3, row_bytes)),
                TmaRows(TAPS * block_n / cluster_size, 2 * row_bytes),
            )
            counts = self.samples, math.prod(self._patches(num_consumers)), cdiv(k, block_n), num_k_blocks
            tiling = Tiling(*shape, a, b, 2 * pixels * row_bytes + b.nbytes, copies, *counts, STEPS)
            if tiling.num_tiles * 2 * 64 * num_consumers < MAX_POSITIONS:
                yield tiling

    def _split_counts(self, t: Tiling, gpu: Gpu, room: int) -> list[int]:
        return [1]

    def arguments(self, tiling: Tiling, config: TileConfig) -> tuple[tuple[TensorMap, ...], Any]:
        depth, height, width = self.conv.axes
        box = 1, 1, ROWS * tiling.num_consumers + TAPS - 1, PAIRS + 1, CHANNELS
        starts, parities = zip(*(divmod(i - width.before, 2) for i in range(2)))
        maps = [TensorMap(_every_second(self.source, parity), box, config.a.swizzle) for parity in parities]
        maps.append(matrix_map(self.filter, config.b, config.block_n, config.cluster_size))
        if self.residual:
            box = 1, 1, ROWS * tiling.num_consumers, PAIRS, CHANNELS
            maps += (TensorMap(_every_second(self.residual, parity), box, config.a.swizzle) for parity in range(2))
        _, across, frames = map(divisor, self._patches(tiling.num_consumers))
        along_d = depth.stride, depth.dilation, depth.taps
        channel_blocks, output = cdiv(self.conv.c, CHANNELS), output_map(self.result, 2, 3)
        befores = depth.before, height.before
        return tuple(maps), kernel.WinogradParams(frames, across, befores, starts, *along_d, channel_blocks, 0, output)

    def store(self, gpu: Gpu, tiling: Tiling, result: View, epilogue: Epilogue) -> StoreConfig | None:
        return choose_store(gpu, result, epilogue, tiling.block_n, run=1)


def _preloaded(epilogue: Epilogue, dtype: str) -> View | None:
    """The residual as (n, d, h, w, k), if the accumulators can start from it."""
    if epilogue.residual is None or (epilogue.alpha, epilogue.beta, epilogue.residual.dtype) != (1, 1, dtype):
        return None
    view = epilogue.residual.select(0, 0)
    return view if tma_addressable(view) and view.shape[3] > 1 else None


def _every_second(view: View, parity: int) -> View:
    """Pixel along w, of (n, d, h, w, channels)."""
    return view.narrow(3, parity, cdiv(view.shape[3] - parity, 2), 2)


def _as_coordinates(view: View) -> View:
    return view.permute(0, 2, 3, 4, 1).insert(0, 1)


def schedules(problem: Conv, planner: Planner[Gpu], sets: int = 0) -> Iterator[Schedule]:
    """With `sets`, they also take each channel's statistics, which the repair of float16 would come too late for."""
    if not _serves(problem, planner.device) or (sets and problem.dtype == "float16"):
        return
    policy, caution = WinogradPolicy(problem, planner), planner.device.rates[WinogradRates].caution
    if tma_addressable(policy.source) and run_length(policy.filter.shape[0], STEPS) is None:
        for schedule in policy.schedules_with_statistics(planner, sets) if sets else policy.schedules(planner):
            yield replace(schedule, cost=schedule.cost * caution, tiles={"axes": "w fused", **schedule.tiles})
