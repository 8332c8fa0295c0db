"""Plans the forward pass and dgrad on the pipeline, and the im2col tensor maps that wgrad uses too."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ....planning import Planner, Schedule
from ....planning.correlation import Correlation, Window, correlation, side_by_side
from ....problem import Conv, Epilogue, Gather, Index, View, cdiv, distinct, round_up, temporary, total
from ....problem.symbols import most
from ..common.integers import divisor
from ..common.store import statistics_plan
from ..common.store.coords_plan import divisors, output_map, phased_output_map
from ..common.store.epilogue_kernel import StoreConfig
from ..common.store.epilogue_plan import choose_store
from ..device import Gpu
from ..jit.launch import Const, TensorMap, Windows, tma_addressable
from .costs import TmaRows
from .im2col_kernel import Im2colParams, Padding, Samples, Taps, WindowGrid, get_tile, load_tile, output_coords
from .operands_kernel import WGMMA_K_BYTES, SmemLayout
from .operands_plan import k_major, matrix_layout, matrix_map, straddles, swizzle_for, swizzles_for
from .pipeline_kernel import TileConfig
from .pipeline_plan import MAX_BLOCK_N, MainloopPolicy, Tiling
from .precision_plan import pieces_for, prepared

CORNER_BITS = {1: 16, 2: 8, 3: 5}  # of an im2col map's corners and a tap's offset, by the number of spatial axes
MAX_STRIDE = 8  # of an im2col map
USUAL_CLUSTER_M = 256  # rows; samples of a multiple of this leave enough tile shapes that never span two
MOST_SHARED, MOST_SHIFT = 8, 64  # taps that share a gather, and the rows that they add to it
MOST_ADDED = 1.1  # of positions, which such sharing can still repay
WORTH_SKIPPING = 0.92  # the share of products that must be left at most


def mapped_axes(windows: Sequence[Window]) -> Sequence[Window]:
    """The axes from the first that does anything. The fewer a map has, the further its corners reach."""
    return windows[next((i for i in range(2) if not windows[i].trivial), 2) :]


def _corners(w: Window) -> tuple[int, int]:
    return -w.before, (w.positions - 1) * w.stride - w.before - (w.size - 1)


def fits_im2col(windows: Sequence[Window]) -> bool:
    limit = 2 ** CORNER_BITS[len(mapped_axes(windows))]
    return all(
        w.stride <= MAX_STRIDE
        and (w.taps - 1) * w.dilation < limit
        and all(-limit <= 2 * corner < limit for corner in _corners(w))
        for w in windows
    )


def window_grid(windows: Sequence[Window]) -> WindowGrid:
    strides, befores, dilations = zip(*((w.stride, w.before, w.dilation) for w in mapped_axes(windows)))
    return WindowGrid(divisors(tuple(w.positions for w in windows)), strides, befores, dilations)


def im2col_map(source: View, windows: Sequence[Window], swizzle: int, pixels: int) -> TensorMap:
    """For `source` (batch, d, h, w, channels): copies of `pixels` rows of `swizzle` bytes."""
    axes = mapped_axes(windows)
    for _ in range(3 - len(axes)):
        source = source.select(1, 0)
    lower, upper = zip(*map(_corners, axes))
    mode = Windows(lower, upper, tuple(w.stride for w in axes), pixels)
    return TensorMap(source, (swizzle // source.itemsize,), swizzle, mode, tf32=source.dtype == "float32")


def _flattened(form: Correlation) -> tuple[View, Epilogue, bool]:
    """The result with as many of its position axes merged into w as can be, and whether 64 rows are then a box."""
    for start in 1, 2:
        if form.phases == 1 and all(view.merge(start, 5) for view in (form.result, *form.epilogue.views)):

            def cut(view: Any, start: int = start) -> View:
                return view.merge(start, 5).insert(start, *[1] * (4 - start))

            return cut(form.result), form.epilogue.map(cut), start == 1 or cut(form.result).shape[4] % 64 == 0
    return form.result, form.epilogue, False


def _sharing(form: Correlation, shared: int) -> Correlation:
    """The form whose taps along w are runs of `shared`. Its rows go on to the last pixel that such a run meets, and in
    a channels-first result to a whole vector."""
    w = form.windows[2]
    if shared == 1:
        return form
    positions = round_up(w.positions + (shared - 1) * w.dilation, 8 if form.result.strides[4] == 1 else 1)
    runs = w._replace(
        positions=positions, taps=w.taps // shared, dilation=w.dilation * shared, tap_step=w.tap_step * shared
    )
    return form._replace(windows=(*form.windows[:2], runs))


def _shared_counts(problem: Conv, form: Correlation) -> list[int]:
    """How many taps along w may share a gather: one, and the most that divide them if that adds few positions."""
    w = form.windows[2]
    most = max(n for n in range(1, MOST_SHARED + 1) if w.taps % n == 0)
    plain = form.phases == w.stride == pieces_for(problem) == 1 and problem.x.itemsize > 1
    if most == 1 or not plain or (most - 1) * w.dilation > MOST_SHIFT:
        return [1]
    return [1, most] if _sharing(form, most).windows[2].positions < MOST_ADDED * w.positions else [1]


def _repeated(layout: SmemLayout, count: int, step: int, nbytes: int) -> SmemLayout:
    """Each of an operand's wgmmas `count` times, `step` bytes further on each time."""
    k_offsets = tuple(offset + i * step for offset in layout.k_offsets for i in range(count))
    return replace(layout, k_offsets=k_offsets, nbytes=nbytes)


class Im2colPolicy(MainloopPolicy):
    """With `phase_columns`, the phases lie side by side as columns of one packed filter. With `sets` of statistics, a
    tile keeps to one sample. `shared` taps along w are in each k-block."""

    functions = get_tile, load_tile, output_coords

    def __init__(
        self, problem: Conv, form: Correlation, phase_columns: bool, shared: int, sets: int, planner: Planner[Gpu]
    ) -> None:
        self.problem = self.conv = problem
        self.along, self.shared = form.windows[2], shared
        self.result, self.epilogue, self.boxes = (form.result, form.epilogue, False) if shared > 1 else _flattened(form)
        self.form = form = _sharing(form, shared)
        self.phase_columns, self.pieces = phase_columns, pieces_for(problem)
        self.sources, self.before = prepared(form.source.permute(0, 2, 3, 4, 1), range(5), self.pieces, planner)
        self.filters, self.b_transposed = self._filters(planner)
        self.groups, _, self.n, self.c = self.filters[0].shape
        self.m = problem.batch * math.prod(window.positions for window in form.windows)
        self.column_phases = form.phases if phase_columns else 1
        if sets > 1 and (self.m // sets % USUAL_CLUSTER_M or self.column_phases < form.phases):
            self.samples, self.m, self.boxes = sets, self.m // sets, False  # a TMA store would not stop at its end
        reads_next_group = self.groups > 1 and self.c * self.sources[0].itemsize % WGMMA_K_BYTES != 0
        self.promotes = self.pieces == 3 or problem.x.itemsize == 1
        self.flags_nans = self.pieces > 1 or reads_next_group or (phase_columns and form.sparse)
        if form.interleaved:
            self.partials_order = 0, 1, 5, 2, 3, 4
        self.why = "TMA gathers each tap of a tile's windows for wgmma"
        self.why += f"; {shared} taps along w share each gather" * (shared > 1)
        if form.phases > 1:
            self.why += f"; {form.phases} stride phases " + ("side by side" if phase_columns else "in one launch")

    def _filters(self, planner: Planner[Gpu]) -> tuple[list[View], bool]:
        """Views (groups, taps, n, c), and whether n is their contiguous axis."""
        form, w = self.form, self.form.w
        if self.phase_columns:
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
        transposed = bool(flat and w.itemsize == 2 and not tma_addressable(flat) and tma_addressable(flat.swap(2, 3)))
        order = (0, 1, 2, 3, 5, 4) if transposed else (0, 4, 1, 2, 3, 5)
        views, copies = prepared(w, order, self.pieces, planner, in_place=flat is not None)
        self.before += copies
        return [view.merge(1, 4) or view for view in views], transposed

    def _unskipped(self, cluster_m: int) -> float:
        """The part of the outermost axis's taps that tiles of this many rows cannot skip."""
        w, *inner = mapped_axes(self.form.windows)
        extent = cluster_m / math.prod(x.positions for x in inner)  # of a tile along that axis
        if 2 * extent > w.positions or (self.shared > 1 and not inner):
            return 1.0
        firsts = (w.before - j * w.dilation for j in range(w.taps))
        skipped = total(
            most(f / w.stride - extent, 0) + most(w.positions - (f + w.size) / w.stride - extent, 0) for f in firsts
        )
        share = max(1 - skipped / (w.taps * w.positions), 1 / w.taps)
        return share if share < WORTH_SKIPPING else 1.0

    def _rows(self, block_m: int) -> int:
        return block_m + (self.shared - 1) * self.along.dilation

    def tilings(self) -> Iterator[Tiling]:
        form, source, nbytes = self.form, self.sources[0], self.c * self.sources[0].itemsize
        phases = 1 if self.phase_columns else form.phases
        present = 1 if self.phase_columns else math.prod(form.w.shape[3:]) / (form.taps * self.shared * phases)
        deepest = min(swizzle_for(nbytes), 64 if self.pieces == 3 else 128)  # so that three stages of pieces fit
        depths = {deepest} if self.promotes else swizzles_for(nbytes)  # each stage costs a promotion
        if self.shared > 1:  # shallower, so that enough stages fit
            depths = {min(deepest, 64 if nbytes % 64 == 0 or nbytes > 128 else 32)}
        for k_bytes in depths:
            channel_blocks = cdiv(nbytes, k_bytes)
            tail = cdiv(nbytes - (channel_blocks - 1) * k_bytes, WGMMA_K_BYTES)
            straddling = straddles(source, 3, k_bytes, self.conv) + (nbytes < k_bytes) / 2  # a line, or the edge
            for shape in self.tile_shapes(self.m, self.n):
                num_consumers, m_tiles, block_n, cluster_size = shape
                block_m = 64 * num_consumers * m_tiles
                if self.shared > 1 and m_tiles > 2:  # the store's masks would spill
                    continue
                rows = self._rows(block_m)
                a, a_copies = k_major(source.dtype, rows, k_bytes), TmaRows(rows, k_bytes, straddling)
                b, b_bytes, b_copies = matrix_layout(self.filters[0], block_n, k_bytes, self.b_transposed, cluster_size)
                if self.shared > 1:
                    a = _repeated(a, self.shared, self.along.dilation * k_bytes, a.nbytes)
                    b = _repeated(b, self.shared, b.nbytes, self.shared * b.nbytes)
                    b_copies = b_copies._replace(rows=self.shared * b_copies.rows)
                stage = a, b, rows * k_bytes + self.shared * b_bytes, (a_copies, b_copies)
                counts = (
                    self.samples * self.groups * phases,
                    cdiv(self.m, block_m),
                    cdiv(self.n, block_n),
                    form.taps * channel_blocks,
                )
                for share in distinct([1.0, self._unskipped(block_m * cluster_size)]):
                    yield Tiling(
                        *shape, *stage, *counts, tail * self.shared, form.taps, share * present, detail=share < 1
                    )

    def arguments(self, tiling: Tiling, config: TileConfig) -> tuple[tuple[TensorMap, ...], Im2colParams]:
        form, windows, skips_taps = self.form, mapped_axes(self.form.windows), tiling.detail
        maps = []
        for source, filter in zip(self.sources, self.filters):
            maps.append(im2col_map(source, form.windows, config.a.swizzle, self._rows(config.block_m)))
            maps.append(matrix_map(filter, config.b, config.block_n, config.cluster_size))
        lengths = [w.taps for w in windows] if self.phase_columns else form.w.shape[-len(windows) :]
        taps = []
        for i, (w, length) in enumerate(zip(windows, lengths)):
            walk = (0, 1) if self.phase_columns else (w.first_tap, w.tap_step)
            phases = Const(w.phases) if w.phases > 1 and not self.phase_columns else None
            taps.append(Taps(w.taps, *walk, math.prod(lengths[i + 1 :]), phases, length))
        padding = Padding(windows[0].size, divisor(windows[0].dilation)) if skips_taps else None
        if self.shared > 1:
            row_sizes, output = divisors(tuple(w.positions for w in form.windows)), output_map(self.result, 0, 3)
        elif form.phases == 1:
            row_sizes, output = divisors(self.result.shape[2:5]), output_map(self.result, 0)
        else:
            k = self.result.shape[5]
            row_sizes = divisors(tuple(w.positions for w in form.windows))
            output = phased_output_map(self.result, form, k if self.phase_columns else round_up(k, config.block_n), 1)
        grid, channel_blocks = window_grid(form.windows), tiling.num_k_blocks // form.taps
        samples = Samples(divisor(tiling.batch // self.samples), self.m) if self.samples > 1 else None
        params = Im2colParams(grid, tuple(taps), padding, self.c, channel_blocks, row_sizes, output, samples)
        return tuple(maps), params._replace(shared_step=self.along.tap_step if self.shared > 1 else None)

    def store(self, gpu: Gpu, tiling: Tiling, result: View, epilogue: Epilogue) -> StoreConfig | None:
        run = 64 if self.form.windows[2].phases == 1 else 1
        return choose_store(gpu, result, epilogue, tiling.block_n, run, self.boxes, self.form.interleaved)


def _takes_statistics(problem: Conv, form: Correlation, phase_columns: bool) -> bool:
    if not phase_columns:
        return problem.groups == 1
    repairable = not form.sparse or statistics_plan.survives_zero_taps(problem)
    return problem.groups == 1 and repairable and statistics_plan.whole_rows(form)


def schedules(problem: Conv, planner: Planner[Gpu], sets: int = 0) -> Iterator[Schedule]:
    """With `sets`, they also take each channel's statistics, over the batch or in each of that many samples."""
    apart = correlation(problem, shifts=False)
    if apart is None or any(w.trivial and w.phases > 1 for w in apart.windows):
        return
    groups, k, c, *taps = apart.w.shape
    group_multiple = WGMMA_K_BYTES if problem.x.itemsize == 1 else 8  # float8 must not read the next group: no repair
    forms = [(apart, False)] if all(n >= w.phases for n, w in zip(taps, apart.windows)) else []  # no phase is empty
    forms += (
        (form, True)
        for form in side_by_side(problem)
        if 1 < form.phases <= MAX_BLOCK_N and (k < MAX_BLOCK_N or form.interleaved)
    )
    for form, phase_columns, shared in [(f, columns, n) for f, columns in forms for n in _shared_counts(problem, f)]:
        way = "abreast" if phase_columns else "apart", form.interleaved, shared
        if sets and not _takes_statistics(problem, form, phase_columns):
            continue
        aligned = groups == 1 or c % group_multiple == 0
        if planner.allows(way) and aligned and fits_im2col(_sharing(form, shared).windows):
            policy = Im2colPolicy(problem, form, phase_columns, shared, sets, planner)
            for schedule in policy.schedules_with_statistics(planner, sets) if sets else policy.schedules(planner):
                yield planner.marked(schedule, way)
