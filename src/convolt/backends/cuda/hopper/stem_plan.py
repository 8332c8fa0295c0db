"""Plans the forward pass from a few channels: how a window is cut into runs, and the shape of a patch."""

import itertools
import math
from collections.abc import Hashable, Iterator

from ....planning import Planner, Schedule
from ....planning.rewrites.space_to_depth import flat_rows
from ....problem import Conv, Epilogue, Gather, Index, View, cdiv, round_up, temporary
from ..common.integers import divisor
from ..common.store.coords_plan import output_map
from ..common.store.epilogue_kernel import StoreConfig
from ..common.store.epilogue_plan import choose_store
from ..device import Gpu
from ..jit.launch import TensorMap
from .costs import A_CLOCKS, TmaRows, scattered_rows
from .fragments_kernel import assembles, fragment_registers
from .operands_kernel import WGMMA_K_BYTES, SmemLayout
from .operands_plan import MAX_BOX, SWIZZLE_PERIOD
from .pipeline_kernel import TileConfig
from .pipeline_plan import MainloopPolicy, Tiling
from .precision_plan import host_bound, pieces_for, prepared
from .stem_kernel import StemParams, WindowLayout, get_tile, load_tile, output_coords, sum_run

FEW_BYTES = 16  # of a pixel; more fill most of a wgmma's depth by themselves
MAX_RUNS = 64  # in a stage, whose loads are all unrolled
SHORT_RUN = 10  # pixels' worth of time that each run of a channels-first store adds
WIDTHS = (16, 32, 48, 56, 64, 112, 128)  # of a box of output pixels; 56 and 112 divide what halving 224 gives


class StemPolicy(MainloopPolicy):
    """`conv` is the problem over a channels-first x. A stage holds all the taps along d if it is `deep`."""

    functions = get_tile, load_tile, output_coords
    sum_run = sum_run
    why = "threads gather each window from one patch of x, in its own layout"

    def __init__(self, problem: Conv, conv: Conv, deep: bool, sets: int) -> None:
        self.problem, self.conv, self.samples, self.m = problem, conv, max(sets, 1), conv.pixels

        def by_coords(view: View) -> View:
            return view.permute(0, 2, 3, 4, 1).insert(0, 1)

        self.result, self.epilogue = by_coords(conv.y), conv.epilogue.map(by_coords)
        (third, down, along), run = conv.axes, 16 // conv.x.itemsize
        self.planes, self.lead = third.taps if deep else 1, -along.before % run
        sides = [n for n in (8, 4, 2, 1) if n <= run]
        bricks = [(run // (h * w), h, w) for w, h in itertools.product(sides, sides) if h * w <= run]
        # One more tap in front aligns every pair of 16-bit taps, which then take one load.
        early = (1, 0) if run == 8 and self.lead % 2 and along.stride % 2 == 0 and along.dilation == 1 else (0,)

        def counts(way: tuple[tuple[int, int, int], int]) -> tuple[int, ...]:
            return tuple(map(cdiv, (conv.c, down.taps, along.taps + way[1]), way[0]))

        self.brick, self.early = min(itertools.product(bricks, early), key=lambda way: math.prod(counts(way)))
        self.run_counts = (self.planes, *counts((self.brick, self.early)))
        self.num_runs = math.prod(self.run_counts)

    def pack_filter(self, planner: Planner[Gpu]) -> None:
        conv, (_, *counts), (c, h, w) = self.conv, self.run_counts, self.brick
        columns = round_up(conv.k, 8)
        packed = temporary("filter", (conv.w.shape[3], *counts, columns, *self.brick), conv.dtype)
        steps = {4: 1}, {1: c, 5: 1}, {0: 1}, {2: h, 6: 1}
        indices = *(Index.of(8, step) for step in steps), Index.of(8, {3: w, 7: 1}, -self.early)
        self.before += (planner.best(Gather(conv.w.select(0, 0), packed, indices)),)
        shape = conv.w.shape[3] // self.planes, self.num_runs, columns // 8, 8 * c * h * w
        self.filter = packed.restrided((packed.size,), (1,)).split(0, *shape)

    def _box(self, height: int, width: int) -> tuple[int, ...]:
        """(d, h, channels, w). Rows of an odd multiple of 8 pixels fall in different banks."""
        third, down, along = self.conv.axes
        pixels = self.lead + (width - 1) * along.stride + along.span
        rows = (height - 1) * down.stride + down.span
        return (self.planes - 1) * third.dilation + 1, rows, self.conv.c, (cdiv(pixels, 8) | 1) * 8

    def _counts_of(self, patch: tuple[int, ...]) -> tuple[int, int, int]:
        depth, height, width = self.conv.y.shape[2:]
        return depth, cdiv(height, patch[1]), cdiv(width, patch[0] * patch[2])

    def _patches(self, block_m: int) -> list[tuple[int, int, int]]:
        """The two that cover the result in the fewest tiles; wide ones count for less where rows are stored apart."""
        gap = SHORT_RUN * (self.conv.y.strides[4] == 1)
        flat = self.conv.y.shape[3] == 1
        shapes = ((block_m // w, 1, w) if flat else (1, block_m // w, w) for w in reversed(WIDTHS) if w <= block_m)
        fitting = (patch for patch in filter(self.allows, shapes) if max(self._box(*patch[1:])) <= MAX_BOX)
        return sorted(fitting, key=lambda patch: math.prod(self._counts_of(patch)) * (1 + gap / patch[2]))[:2]

    def _layout(self, patch: tuple[int, ...]) -> WindowLayout:
        (third, down, along), size, box = self.conv.axes, self.conv.x.itemsize, self._box(*patch[1:])
        line, row = box[3] * size, box[2] * box[3] * size
        steps, pitch = (line, down.dilation * row, along.dilation * size), round_up(math.prod(box) * size, 128)
        offsets, real, window = [], [], (range(box[2]), range(down.taps), range(self.early, self.early + along.taps))
        for plane, *at in itertools.product(*map(range, self.run_counts)):
            firsts = [i * n for i, n in zip(at, self.brick)]
            start = plane * third.dilation * box[1] * row + (self.lead - self.early) * size
            offsets.append(start + sum(first * step for first, step in zip(firsts, steps)))
            elements = itertools.product(*(range(first, first + n) for first, n in zip(firsts, self.brick)))
            real.append(sum(all(map(range.__contains__, window, e)) << i for i, e in enumerate(elements)))
        filler, patch_steps = (0,) * (self.num_runs % 2), (pitch, down.stride * row, along.stride * size)
        runs = (*offsets, *filler), (*real, *filler)
        # Elements that are no taps are loaded too, and may lie past the last box.
        overhang = (self.brick[0] - 1) * steps[0] + (self.brick[1] - 1) * steps[1] + self.brick[2] * steps[2]
        nbytes = round_up(patch[0] * pitch + overhang, SWIZZLE_PERIOD)
        return WindowLayout(self.conv.dtype, patch, patch_steps, self.brick, steps, *runs, nbytes)

    def tilings(self) -> Iterator[Tiling]:
        conv, size, k_steps, layouts = self.conv, self.conv.x.itemsize, cdiv(self.num_runs, 2), {}
        for shape in self.tile_shapes(self.m, conv.k):
            num_consumers, m_tiles, block_n, cluster_size = shape
            for patch in self._patches(64 * num_consumers * m_tiles)[:1] if cluster_size == 1 and m_tiles <= 2 else ():
                if patch not in layouts:
                    layouts[patch] = self._layout(patch)
                a, box, step = layouts[patch], self._box(*patch[1:]), WGMMA_K_BYTES * block_n
                k_offsets, b_bytes = tuple(range(0, k_steps * step, step)), k_steps * step
                b = SmemLayout(conv.dtype, 16, False, 128, step // 2, k_offsets, 0, round_up(b_bytes, SWIZZLE_PERIOD))
                copies = scattered_rows(patch[0] * math.prod(box[:3]), box[3] * size), TmaRows(b_bytes // 128, 128)
                stage = a, b, patch[0] * math.prod(box) * size + b_bytes, copies
                counts = 1, conv.batch * math.prod(self._counts_of(patch)), cdiv(conv.k, block_n), self.filter.shape[0]
                clocks = A_CLOCKS * (2 - a.in_words) * cdiv(conv.stride[2] * size, 16)  # lanes further apart collide
                tiling = Tiling(*shape, *stage, *counts, k_steps, a_clocks=clocks, held=fragment_registers(m_tiles))
                if tiling.free_registers >= 0 and assembles(num_consumers, block_n):
                    yield tiling

    def choices(self, tiling: Tiling) -> list[Hashable]:
        return [tiling[:4], *self._patches(64 * tiling.num_consumers * tiling.m_tiles)]

    def arguments(self, tiling: Tiling, config: TileConfig) -> tuple[tuple[TensorMap, ...], StemParams]:
        conv, patch, tf32 = self.conv, config.a.patch, self.conv.x.itemsize == 4
        maps = (
            TensorMap(conv.x.permute(0, 2, 3, 1, 4), (1, *self._box(*patch[1:])), tf32=tf32),
            TensorMap(self.filter, (1, 2 * config.k_steps, config.block_n // 8, self.filter.shape[3]), tf32=tf32),
        )
        counts, befores = tuple(map(divisor, self._counts_of(patch))), (*conv.before[:2], conv.before[2] + self.lead)
        output = output_map(self.result, 2, 3)
        return maps, StemParams(counts, tiling.num_k_blocks, conv.stride, befores, conv.dilation[0], output)

    def store(self, gpu: Gpu, tiling: Tiling, result: View, epilogue: Epilogue) -> StoreConfig | None:
        return choose_store(gpu, result, epilogue, tiling.block_n, run=16)  # every width holds whole vectors


def schedules(problem: Conv, planner: Planner[Gpu], sets: int = 0) -> Iterator[Schedule]:
    """With `sets`, they also take each channel's statistics."""
    thin = problem.c * problem.x.itemsize <= FEW_BYTES and problem.groups == 1
    if not thin or problem.role != "forward" or pieces_for(problem) > 1 or problem.x.itemsize == 1:
        return
    if host_bound(planner):
        return
    conv = flat_rows(problem) or problem
    (x,), copies = prepared(conv.x, range(5), 1, planner)
    for deep in {False, conv.w.shape[3] > 1}:
        policy = StemPolicy(problem, conv._replace(x=x), deep, sets)
        if policy.num_runs <= MAX_RUNS and planner.allows(way := ("stem", deep)):
            policy.before = copies
            policy.pack_filter(planner)
            for schedule in policy.schedules_with_statistics(planner, sets) if sets else policy.schedules(planner):
                yield planner.marked(schedule, way)
