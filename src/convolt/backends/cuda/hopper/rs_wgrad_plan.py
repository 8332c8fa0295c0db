"""Plans the weight gradient with x in registers: which taps a tile holds, its slabs of channels, and its patch."""

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ....planning import Planner, Schedule
from ....planning.rewrites.space_to_depth import flat_rows
from ....problem import Axis, Conv, Epilogue, View, cdiv, round_up
from ..common.integers import divisor
from ..common.store.epilogue_kernel import StoreConfig
from ..costs.hopper import HopperRates
from ..device import Gpu
from ..jit.launch import Const, TensorMap, tma_addressable
from .costs import A_CLOCKS, TmaRows, scattered_rows
from .fragments_kernel import assembles, fragment_registers
from .halo_wgrad_plan import gradient_store
from .operands_kernel import WGMMA_K_BYTES, SmemLayout
from .operands_plan import MAX_BOX, SWIZZLE_PERIOD, SWIZZLES, mn_major, straddles, swizzle_for
from .pipeline_kernel import TileConfig
from .pipeline_plan import MAX_BLOCK_N, SPARE_REGISTERS, MainloopPolicy, Tiling
from .precision_plan import host_bound, pieces_for, prepared
from .rs_wgrad_kernel import DyPatch, PatchLayout, RsWgradParams, get_tile, load_tile, output_coords, sum_run
from .stages_kernel import WARP_ROLES

WARPGROUP_SHAPES = ((1, 1), (2, 1), (3, 1), (2, 2), (3, 2), (2, 3), (3, 3))  # consumers, and 64-row tiles for each
HEIGHTS, WIDTHS = (1, 2, 4, 7, 8), (1, 2, 4, 8, 16)  # the latter in wgmma steps; 7 divides what halving 224 gives
K_STEPS = range(4, 17)  # in a stage
MAX_STAGE_BYTES = 56 * 1024  # so that four stages fit
MAX_TAPS = 512
LEAST_FILL = 0.7  # of a tile's rows
FEW_CHANNELS = 16  # below this, `halo_wgrad` pads its slabs
STAGE_CLOCKS = 200  # beside its products, roughly
TURNED = 32  # float32 channels in a box of dy that is transposed in shared memory
TURNING_CLOCKS = 250  # for which that holds up a stage's products, beside its trips through shared memory
TURNING_SHARE = 0.12  # of a layer's products, about: a copy beforehand that takes less is better
HALF_WORD_CLOCKS = 10  # that a fragment of 16-bit loads takes beyond its wavefronts
FIRST, LAST = (0, 1, 2, 3, 4), (0, 2, 3, 4, 1)


class Form(NamedTuple):
    """`order` names which of (batch, d, h) is the outer axis, the third and the patch's height. The taps along the
    height are columns if it `stacks`, and those of the third have tiles of their own unless it is `deep`."""

    order: tuple[int, ...]
    stacks: bool
    deep: bool


class Boxes(NamedTuple):
    """What a stage holds of one operand: `count` boxes of this `shape`."""

    shape: tuple[int, ...]
    count: int
    itemsize: int

    @property
    def nbytes(self) -> int:
        return self.count * math.prod(self.shape) * self.itemsize

    @property
    def pitch(self) -> int:
        return round_up(math.prod(self.shape) * self.itemsize, SWIZZLE_PERIOD)

    def copies(self, view: View, last: bool, aligned: bool) -> TmaRows:
        """Of a view (batch, channels, ...). The rows of `aligned` boxes start at multiples of their width."""
        rows, width = self.count * math.prod(self.shape[:-1]), self.shape[-1] * self.itemsize
        if last:
            return TmaRows(rows, width, straddles(view.permute(*LAST), 3, width))
        pitch = view.strides[3 if view.shape[3] > 1 else 1] * self.itemsize
        return scattered_rows(rows, width, aligned and pitch % width == 0)


def _evenly(count: int, most: int, unit: int) -> int:
    """The size, a multiple of `unit`, of the fewest equal slabs of at most `most` that hold `count`."""
    return round_up(cdiv(count, cdiv(count, max(most // unit, 1) * unit)), unit)


class RsWgradPolicy(MainloopPolicy):
    """`conv` is the problem, or the same with x and dy in each other's roles."""

    functions = get_tile, load_tile, output_coords
    sum_run = sum_run
    flags_nans = True  # pixels past the edge of dy are zeros that meet real x
    partials_order = 0, 5, 1, 2, 3, 4
    why = "threads gather each tap from one patch of x, in its own layout"

    def __init__(self, problem: Conv, conv: Conv, form: Form, before: tuple[Schedule, ...]) -> None:
        self.problem, self.conv, self.form, self.before = problem, conv, form, before
        axes = (Axis(conv.batch, conv.batch, 1, 1, 1, 0), *conv.axes)
        self.outer, self.third, self.down, self.along = (axes[i] for i in (*form.order, 3))

        def by_coords(view: View) -> View:
            return view.insert(3, 1).permute(0, 3 + form.order[1], 3 + form.order[2], 6, 2, 1)

        self.result, self.epilogue = by_coords(conv.w), conv.epilogue.map(by_coords)
        self.x_last, self.dy_last, self.itemsize = _reads_last(conv, "x"), _reads_last(conv, "y"), conv.x.itemsize
        self.turns = self.dy_last and self.itemsize == 4
        self.taps = self.third.taps if form.deep else 1, 1 if form.stacks else self.down.taps, self.along.taps
        self.stacked, self.height = (self.down.taps, self.down.size) if form.stacks else (1, self.down.out)
        self.lead = 0 if self.x_last else -self.along.before % (16 // self.itemsize)

    def _c_slab(self, block_m: int) -> int:
        """Channels-first, a warp's 8 rows should be channels of one tap, whose banks differ."""
        c, most = self.conv.c, min(block_m // math.prod(self.taps), MAX_BOX)
        if self.x_last:
            return _evenly(c, most, SWIZZLES[0] // self.itemsize)
        return c if c <= max(most, 8) else _evenly(c, most, 8)

    def _x_boxes(self, c: int, height: int, width: int) -> Boxes:
        third, down, along, size = self.third, self.down, self.along, self.itemsize
        rows = height if self.form.stacks else (height - 1) * down.stride + down.span
        planes, pixels = third.span if self.form.deep else 1, self.lead + (width - 1) * along.stride + along.span
        if self.x_last:
            swizzle = max(s for s in SWIZZLES if c * size % s == 0)
            return Boxes((planes, rows, pixels, swizzle // size), c * size // swizzle, size)
        # An odd multiple of 16 bytes puts the rows of 8 channels in different banks.
        return Boxes((planes, rows, c, (cdiv(pixels * size, 16) | 1) * 16 // size), 1, size)

    def _dy_boxes(self, k: int, height: int, width: int) -> Boxes:
        size = self.itemsize
        if self.dy_last and not self.turns:
            slab = swizzle_for(k * size) // size
            return Boxes((1, height, width, slab), cdiv(k, slab), size)
        rows, slab = height + self.stacked - 1, swizzle_for(width * size) // size
        if self.turns:
            return Boxes((1, 1, slab, TURNED), width // slab * rows * k // TURNED, size)
        return Boxes((1, rows, k, slab), width // slab, size)

    def _dy_patch(self, boxes: Boxes, height: int, width: int, c: int, k: int) -> DyPatch:
        rows, pixels, channels = (boxes.shape[i] for i in ((1, 2, 3) if self.dy_last else (1, 3, 2)))
        lefts, tops = range(0, width, pixels), range(0, height + self.stacked - 1, rows)
        corners = tuple((top, left, first) for left in lefts for top in tops for first in range(0, k, channels))
        return DyPatch(height, width, c, k, self.stacked, corners, boxes.pitch)

    def _copies(self, x: Boxes, dy: Boxes) -> tuple[TmaRows, TmaRows]:
        return x.copies(self.conv.x, self.x_last, False), dy.copies(self.conv.y, self.dy_last, True)

    def _patches(self, c: int, k: int, tile: tuple[int, ...]) -> list[tuple[int, int]]:
        """The two shapes that cost least, of those whose stages are of a useful size."""
        costs, step_clocks = [], tile[0] * tile[1] * max(tile[2] // 2, 32)
        for height, steps in itertools.product(HEIGHTS, WIDTHS):
            width = steps * WGMMA_K_BYTES // self.itemsize
            if height * steps in K_STEPS and self.allows((self.form, c, k, height, width)):
                x, dy = self._x_boxes(c, height, width), self._dy_boxes(k, height, width)
                if max(x.shape) <= MAX_BOX and x.nbytes + dy.nbytes <= MAX_STAGE_BYTES:
                    copying = sum(copies.clocks(HopperRates()) for copies in self._copies(x, dy))
                    clocks = max(height * steps * step_clocks, copying) + copying / 4 + STAGE_CLOCKS
                    costs.append((cdiv(self.height, height) * cdiv(self.along.out, width) * clocks, (height, width)))
        return [shape for _, shape in sorted(costs)[:2]]

    def _x_layout(self, boxes: Boxes, patch: DyPatch) -> PatchLayout:
        (_, rows, middle, inner), size, c = boxes.shape, self.itemsize, patch.c
        row, line = middle * inner * size, inner * size
        pixel, channel, held, swizzle = (line, size, inner, line) if self.x_last else (size, line, c, 16)
        taps = self.third.dilation * rows * row, self.down.dilation * row, self.along.dilation * pixel
        step, lefts = self.along.stride * pixel, range(0, patch.width, WGMMA_K_BYTES // size)
        k_offsets = tuple(h * self.down.stride * row + w * step for h in range(patch.height) for w in lefts)
        steps = taps, channel, step, held, boxes.pitch, swizzle, self.lead * size
        return PatchLayout(self.conv.dtype, self.taps, c, *steps, k_offsets, boxes.count * boxes.pitch, self.turns)

    def _dy_layout(self, boxes: Boxes, patch: DyPatch) -> SmemLayout:
        dtype, size, nbytes = self.conv.dtype, self.itemsize, boxes.count * boxes.pitch
        if self.dy_last and not self.turns:
            return mn_major(dtype, patch.k, boxes.shape[-1] * size, patch.height * patch.width)
        swizzle = swizzle_for(patch.width * size)
        columns = range(0, nbytes, nbytes // (patch.width * size // swizzle))
        lefts = [column + w for column in columns for w in range(0, swizzle, WGMMA_K_BYTES)]
        k_offsets = tuple(h * patch.k * swizzle + left for h in range(patch.height) for left in lefts)
        return SmemLayout(dtype, swizzle, False, 8 * swizzle, 16, k_offsets, 0, nbytes)

    def _slabs(self) -> Iterator[tuple[tuple[int, int, int, int], int, int]]:
        """The tile's shape, and its input and output channels."""
        for num_consumers, m_tiles in WARPGROUP_SHAPES:
            block_m = 64 * num_consumers * m_tiles
            c = self._c_slab(block_m)
            rows = math.prod(self.taps) * c
            if (block_m > 128 and rows < LEAST_FILL * round_up(rows, block_m)) or (block_m == 128 and rows <= 64):
                continue
            accumulators = WARP_ROLES[num_consumers].consumer - SPARE_REGISTERS - fragment_registers(m_tiles)
            widest = min(2 * accumulators // m_tiles, MAX_BLOCK_N)
            k = _evenly(self.conv.k, widest // self.stacked, TURNED if self.turns else 8)
            shape = num_consumers, m_tiles, k * self.stacked, 1
            if shape[2] <= widest and assembles(num_consumers, shape[2]) and self.allows(shape):
                yield shape, c, k

    def tilings(self) -> Iterator[Tiling]:
        conv = self.conv
        for shape, c, k in self._slabs():
            m_tiles = shape[0] * shape[1]
            for height, width in self._patches(c, k, shape):
                x_boxes, dy_boxes = self._x_boxes(c, height, width), self._dy_boxes(k, height, width)
                patch = self._dy_patch(dy_boxes, height, width, c, k)
                a, b = self._x_layout(x_boxes, patch), self._dy_layout(dy_boxes, patch)
                batch = conv.groups * cdiv(conv.c, c) * cdiv(conv.k, k) * (self.third.taps // self.taps[0])
                k_blocks = self.outer.out * self.third.out * cdiv(self.height, height) * cdiv(self.along.out, width)
                counts = batch, cdiv(a.num_rows, 64 * m_tiles), 1, k_blocks, len(a.k_offsets)
                stage = a, b, x_boxes.nbytes + dy_boxes.nbytes, self._copies(x_boxes, dy_boxes)
                turning = self.turns * (TURNING_CLOCKS + dy_boxes.nbytes // 64)
                detail = patch, x_boxes, dy_boxes
                yield Tiling(*shape, *stage, *counts, a_clocks=_load_clocks(a), serial_clocks=turning, detail=detail)

    def choices(self, tiling: Tiling) -> list[Hashable]:
        c, k = tiling.detail[0].c, tiling.detail[0].k
        return [tiling[:4], *((self.form, c, k, *shape) for shape in self._patches(c, k, tiling[:4]))]

    def arguments(self, tiling: Tiling, config: TileConfig) -> tuple[tuple[TensorMap, ...], RsWgradParams]:
        conv, third, down, along, (patch, *boxes) = self.conv, self.third, self.down, self.along, tiling.detail
        maps = []
        for view, last, box in zip((conv.x, conv.y), (self.x_last, self.dy_last), boxes):
            swizzle = box.shape[-1] * self.itemsize if last or maps else 0  # only a channels-first x has none
            view = view.permute(*LAST).permute(*self.form.order, *((3, 4) if last else (4, 3)))
            maps.append(TensorMap(view, (1, *box.shape), swizzle, tf32=self.itemsize == 4))
        split_k_blocks = cdiv(tiling.num_k_blocks, tiling.splits)
        slabs = cdiv(conv.k, patch.k), cdiv(conv.c, patch.c), third.taps // self.taps[0]
        return tuple(maps), RsWgradParams(
            tuple(map(divisor, slabs)),
            tuple(map(divisor, (third.out, cdiv(self.height, patch.height), cdiv(along.out, patch.width)))),
            split_k_blocks * tiling.splits,
            tiling.splits,
            divisor(split_k_blocks),
            1,
            (third.stride, down.stride, along.stride),
            (third.before, 0 if self.form.stacks else down.before, along.before + self.lead),
            third.dilation,
            down.taps - 1 - down.before if self.form.stacks else 0,
            conv.c,
            conv.k,
            Const(patch),
        )

    def store(self, gpu: Gpu, tiling: Tiling, result: View, epilogue: Epilogue) -> StoreConfig:
        return gradient_store(gpu, result, epilogue)


def _load_clocks(a: PatchLayout) -> int:
    """For which one wgmma's fragments occupy shared memory: 16 at best, times the lanes that share a bank."""
    stride = a.pixel_step // (a.swizzle if a.channels_last else a.itemsize)
    conflicts = math.gcd(stride, 4)
    if a.channels_last and a.itemsize == 4:
        return 16 if (a.swizzle == 128 and conflicts < 4) or (a.swizzle == 32 and stride % 2) else 32
    return A_CLOCKS * conflicts if a.by_matrices or a.itemsize == 4 else 2 * A_CLOCKS * conflicts + HALF_WORD_CLOCKS


def _reads_last(conv: Conv, name: str) -> bool:
    """Whether an array can be read as channels-last. Each group must be aligned, and a TF32 dy fill its boxes."""
    view, channels = (conv.x, conv.c) if name == "x" else (conv.y, conv.k)
    turns = name == "y" and view.itemsize == 4
    usable = 3 * channels > 2 * round_up(channels, TURNED) if turns else channels * view.itemsize >= SWIZZLES[0]
    return usable and (conv.groups == 1 or channels * view.itemsize % 16 == 0) and tma_addressable(view.permute(*LAST))


def _exchanged(problem: Conv) -> Conv:
    """With no stride, x and dy can change roles if the filter is flipped and transposed."""

    def turned(view: View) -> View:
        for i, axis in enumerate(problem.axes):
            view = view.narrow(3 + i, axis.taps - 1, axis.taps, -1)
        return view.swap(1, 2)

    before, epilogue = tuple(axis.span - 1 - axis.before for axis in problem.axes), problem.epilogue.map(turned)
    return problem._replace(x=problem.y, y=problem.x, w=turned(problem.w), before=before, epilogue=epilogue)


def _forms(conv: Conv) -> Iterator[Form]:
    axes = (Axis(conv.batch, conv.batch, 1, 1, 1, 0), *conv.axes)
    mn_major_dy = conv.y.itemsize == 2 and _reads_last(conv, "y")
    for order in itertools.permutations(range(3)):
        outer, third, down = (axes[i] for i in order)
        idle = outer.taps == outer.stride == 1 and outer.before == 0 and outer.out <= outer.size
        distinct = (third.taps > 1 or order[0] < order[1]) and (down.size > 1 or outer.size == third.size == 1)
        if not (idle and distinct) or (order[2] < order[1] and third.taps == down.taps and down.size >= third.size > 1):
            continue
        stackable = down.taps > 1 and down.stride == down.dilation == 1 and not mn_major_dy
        for stacks, deep in itertools.product({False, stackable}, {False, third.taps > 1}):
            yield Form(order, stacks, deep)


def _is_worth_trying(problem: Conv) -> bool:
    """Descriptors are the faster way to read the rest."""
    if problem.groups > 1 and min(problem.c, problem.k) < FEW_CHANNELS:
        return False
    if problem.taps == 1 and problem.x.itemsize == 2:  # a plain product, which any kernel reads in place
        return False
    in_place = problem.x.itemsize == 2 and _reads_last(problem, "x") and _reads_last(problem, "y")
    return not in_place or (max(problem.stride) > 1 and problem.c * problem.x.itemsize <= SWIZZLES[-1])


def schedules(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if pieces_for(problem) > 1 or problem.taps > MAX_TAPS or problem.epilogue.expression:
        return
    if host_bound(planner) or not _is_worth_trying(problem):
        return
    ways = [problem, _exchanged(problem)] if max(problem.stride) == 1 and problem.k != problem.c else [problem]
    ways = [(conv.c * conv.x.itemsize < SWIZZLES[0] and flat_rows(conv)) or conv for conv in ways]
    gpu, ceiling = planner.device, planner.ceiling
    for way, conv in enumerate(ways):
        copied = {name for name in "xy" if not _reads_last(conv, name)}
        if conv.y.itemsize == 4 and 2 * conv.y.nbytes / gpu.bandwidth < TURNING_SHARE * 2 * conv.flops / gpu.flops:
            copied.add("y")
        if not planner.allows(("exchanged", way)):
            continue
        before: tuple[Schedule, ...] = ()
        for name in sorted(copied):
            (view,), copies = prepared(getattr(conv, name), FIRST, 1, planner)
            conv, before = conv._replace(x=view) if name == "x" else conv._replace(y=view), before + copies
        for form in filter(planner.allows, _forms(conv)):
            for found in RsWgradPolicy(problem, conv, form, before).schedules(replace(planner, ceiling=ceiling)):
                yield planner.marked(found, ("exchanged", way), form)
                if not (planner.exhaustive or planner.guide) and found.workspace <= planner.limit:
                    ceiling = min(ceiling, found.cost)
