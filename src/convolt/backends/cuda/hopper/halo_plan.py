"""Plans the halo kernel: which axis to slide along, how to slice the filter, and how to pack it.

Small groups, down to depthwise, are merged into block-diagonal filters 16 channels wide.
"""

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ....planning import Planner, Schedule, chain
from ....planning.correlation import Correlation, Window, side_by_side
from ....problem import Conv, Gather, Index, View, cdiv, round_up, temporary
from ....problem.symbols import apply, least
from ..common.integers import divisor
from ..common.repair_plan import repair
from ..common.store import statistics_plan
from ..common.store.coords_plan import output_map, phased_output_map
from ..common.store.epilogue_plan import choose_store, expression_registers, nan_flags, output
from ..common.store.statistics_kernel import StatisticsSchedule
from ..device import Gpu
from ..jit.launch import Const, Launch, TensorMap, tma_addressable
from .costs import HaloCounts, TmaRows, scattered_rows
from .halo_config import HaloConfig
from .halo_kernel import SlidingWindow, halo
from .operands_kernel import WGMMA_K_BYTES
from .operands_plan import MAX_BOX, swizzles_for
from .pipeline_plan import MAX_BLOCK_N
from .precision_plan import host_bound, prepared
from .stages_kernel import GLUON_BYTES, MAX_STAGES

SPARE_REGISTERS = 44  # that a consumer needs beside its accumulators
MAX_UNROLLED_WGMMAS = 84  # bounds the code's size and the time to compile it
MAX_MERGED_GROUPS = 16  # depthwise groups of 16-bit values that fill a wgmma's depth
ENOUGH_CHANNELS = 40  # merging further would add more zero products than whole sectors save
MAX_SUM, MAX_COLUMNS = 8192, 1024  # past these, a slice of the filter that fits in shared memory is too narrow
MAX_STRIDE = 8  # each phase along w has a tensor map, and each along the slide its own code
TILE_START = 0.5  # what starting a tile costs, in planes
WARPGROUP_SHAPES = ((3, 1), (3, 2), (2, 1), (2, 2), (1, 1))  # consumers, and 64-pixel tiles for each


class MergedGroups(NamedTuple):
    """`groups` of the problem's groups act as one, with `channels` inputs and `columns` (group, phase, `pitch`)."""

    groups: int
    channels: int
    pitch: int
    columns: int


def merges(form: Correlation) -> Iterator[MergedGroups]:
    """The fewest groups that fill a wgmma's depth, and more if only those write whole sectors."""
    groups, k, c, *_ = form.w.shape
    for count in range(1, min(groups, MAX_MERGED_GROUPS) + 1):
        nbytes = count * c * form.source.itemsize
        if count == groups or (nbytes % 16 == 0 and nbytes >= WGMMA_K_BYTES):
            pitch = next(p for p in itertools.count(k) if count * form.phases * p % 8 == 0)
            yield MergedGroups(count, count * c, pitch, count * form.phases * pitch)
            if nbytes % WGMMA_K_BYTES == 0 or count * c >= ENOUGH_CHANNELS:
                return


class Candidate(NamedTuple):
    cost: float
    counts: HaloCounts
    config: HaloConfig
    slices: int
    workers: int
    length: int
    statistics: StatisticsSchedule | None = None


def _planes(positions: int, patches: int, warpgroups: int, warm_up: int, length: int) -> float:
    return cdiv(patches * cdiv(positions, length), warpgroups) * (length + warm_up + TILE_START)


def _best_length(positions: int, patches: int, warpgroups: int, warm_up: int) -> int:
    """Cut the slide so that its tiles just fill one to eight rounds of all the warpgroups, or hardly at all."""
    segments = [max(rounds * warpgroups // patches, 1) for rounds in range(1, 9)] + [1, 2, 3]
    lengths = {cdiv(positions, count) for count in segments}
    return min(lengths, key=partial(_planes, positions, patches, warpgroups, warm_up))


class HaloPlanner:
    """The candidates for one form of a problem and one merging of its groups. One that `transposes` reads a
    channels-first input where it lies."""

    def __init__(self, problem: Conv, form: Correlation, merge: MergedGroups, transposes: bool, gpu: Gpu) -> None:
        self.problem, self.form, self.merge, self.gpu = problem, form, merge, gpu
        batch = Window(problem.batch, problem.batch, 1, 1, 1, 0)
        self.windows = (batch, *form.windows)
        self.num_filter_blocks = cdiv(problem.groups, merge.groups)
        self.lead = -form.windows[2].before % (16 // form.source.itemsize) if transposes else None
        self.result, self.epilogue = form.result, form.epilogue
        self.columns_are_channels = form.phases == 1 and merge.pitch == form.result.shape[5]
        if self.columns_are_channels:
            self.result, self.epilogue = _ungrouped(form.result), form.epilogue.map(_ungrouped)

    def _slicings(self, slots: int) -> Iterator[tuple[int, int]]:
        """(filter_blocks, block_n): a block in the fewest slices or a few more, or several blocks in one input line."""
        merge, nbytes = self.merge, self.merge.channels * self.form.source.itemsize
        fewest = cdiv(merge.columns, MAX_BLOCK_N // slots // 8 * 8)
        for block_n in {round_up(cdiv(merge.columns, parts), 8) for parts in range(fewest, fewest + 4)}:
            if self.num_filter_blocks == 1 or merge.columns % block_n == 0:
                yield 1, block_n
        if nbytes % WGMMA_K_BYTES == 0 and fewest == 1:
            yield from ((n, merge.columns) for n in (2, 4) if n <= self.num_filter_blocks and n * nbytes <= 128)

    def configs(self, planner: Planner[Gpu], by_sample: bool) -> Iterator[HaloConfig]:
        """If tiles must go `by_sample`, the batch is the outer axis, even where that leaves nothing to slide along."""
        source, merge, interleaved = self.form.source, self.merge, self.form.interleaved
        k_steps = cdiv(merge.channels * source.itemsize, WGMMA_K_BYTES)
        for axes in itertools.permutations(range(3)):
            outer, slide, down = (self.windows[axis] for axis in axes)
            idle = outer.taps == outer.stride == 1 and outer.before == 0 and outer.positions <= outer.size
            if not idle or slide.taps > MAX_BLOCK_N // 8:
                continue
            unwanted = axes[0] != 0 if by_sample else slide.positions == 1 and outer.positions > 1
            if unwanted or (slide.dilation > 1 and slide.taps > 1):
                continue
            taps, dilations, strides = zip(*((w.taps, w.dilation, w.stride) for w in (slide, down, self.windows[3])))
            heights = (1, 8) if down.positions > 2 else (1,) if down.taps > 1 or axes[0] < axes[2] else ()
            for (blocks, block_n), height in itertools.product(self._slicings(cdiv(slide.taps, slide.stride)), heights):
                if not planner.allows((axes, blocks, block_n, height)):
                    continue
                nbytes = (blocks - 1) * merge.channels * source.itemsize + k_steps * WGMMA_K_BYTES
                run = 64 // height if self.windows[3].phases == 1 or interleaved else 1
                store = choose_store(self.gpu, self.result, self.epilogue, blocks * block_n, run, False, interleaved)
                if store is None:
                    continue
                for (consumers, m_tiles), swizzle in itertools.product(WARPGROUP_SHAPES, swizzles_for(nbytes)):
                    if not planner.allows((consumers, m_tiles, swizzle)):
                        continue
                    shape = consumers, height, m_tiles, blocks, merge.channels, k_steps, block_n, swizzle
                    geometry = axes, taps, dilations, strides, self.lead
                    config = HaloConfig(source.dtype, source.itemsize, *geometry, *shape, store)
                    if config.num_acc + SPARE_REGISTERS + expression_registers(store) <= config.roles.consumer:
                        yield config

    def _patches(self, c: HaloConfig) -> tuple[int, int, int]:
        outer, _, down = (self.windows[axis] for axis in c.axes)
        across = cdiv(self.windows[3].positions, c.m_tiles * c.tile_width)
        return outer.positions, cdiv(down.positions, c.height), across

    def candidate(self, c: HaloConfig) -> Candidate | None:
        room = self.gpu.shared_bytes - GLUON_BYTES.value - c.stages_offset
        num_stages = min(room // (c.num_consumers * c.stage_bytes), MAX_STAGES)
        per_tap = c.m_tiles * c.filter_blocks * c.k_steps  # wgmmas
        per_tap *= c.filter_n // c.wgmma_n
        buffers = num_stages + c.transposes  # a stage is free again once its plane is transposed
        if buffers < 2 or max(*_tma_box(c), 2 * c.k_steps) > MAX_BOX or per_tap * c.tap_loops[1] > MAX_UNROLLED_WGMMAS:
            return None
        slices = cdiv(self.num_filter_blocks, c.filter_blocks) * cdiv(self.merge.columns, c.block_n)
        patches, slide = math.prod(self._patches(c)), self.windows[c.axes[1]]
        workers = min(max(self.gpu.multiprocessors // slices, 1), patches * slide.positions)
        warm_up = c.slots - 1
        work = slide.positions, patches, workers * c.num_consumers, warm_up
        length = apply(_best_length, *work)
        columns, source = c.m_tiles * c.columns, self.form.source
        outputs = self.form.phases * self.problem.result.shape[1]
        if c.transposes:
            copies = scattered_rows(c.strides[0] * c.tma_bytes // c.raw_pitch, c.raw_pitch)
        else:
            straddling = source.shape[1] * c.itemsize % c.swizzle != 0
            copies = TmaRows(c.strides[0] * c.tma_bytes // c.swizzle, c.swizzle, straddling)
        counts = HaloCounts(
            planes=_planes(*work, length) * cdiv(slices, self.gpu.multiprocessors),
            wgmmas=per_tap * c.taps[1] * c.taps[2],
            wgmma_n=c.wgmma_n,
            acc_columns=columns * c.slots,
            num_consumers=c.num_consumers,
            copies=copies,
            num_stages=buffers,
            stages_per_plane=c.strides[0],
            transposed_bytes=copies.rows * copies.width * c.transposes,
            store_clocks=c.store.clocks * min(columns, c.m_tiles * outputs),
            filter_bytes=c.filter_blocks * c.filter_block_bytes,
            nbytes=self.problem.bytes,
            sliced_rows=self.problem.bytes / (c.channel_boxes * c.swizzle) * (self.num_filter_blocks > c.filter_blocks),
            reloaded_bytes=source.nbytes * warm_up / length * least(slide.positions - length, 1),
        )
        return Candidate(counts.time(self.gpu), counts, replace(c, num_stages=num_stages), slices, workers, length)

    def with_statistics(self, c: HaloConfig, sets: int) -> Candidate | None:
        """The candidate that also takes each channel's statistics, over the batch or, with `sets`, in each sample."""
        store = statistics_plan.with_statistics(self.gpu, c.store, self.epilogue, sets)
        if store is None or not self._takes_statistics:
            return None
        registers = c.num_acc + statistics_plan.registers(store, c.columns)
        if registers + SPARE_REGISTERS > c.roles.consumer or not (found := self.candidate(replace(c, store=store))):
            return None
        tiles = math.prod(self._patches(c)) * cdiv(self.windows[c.axes[1]].positions, found.length)
        teams = found.workers * c.num_consumers  # each warpgroup goes its own way
        statistics = statistics_plan.schedule(
            store, self.result.shape[5], self.form.phases, sets, tiles // sets, 1, teams, 1
        )
        return found._replace(cost=found.cost + statistics_plan.cost(self.gpu, statistics), statistics=statistics)

    @property
    def _takes_statistics(self) -> bool:
        if self.columns_are_channels:
            return not self._mixes_groups
        repairable = not self.form.sparse or statistics_plan.survives_zero_taps(self.problem)
        return self.problem.groups == 1 and repairable and statistics_plan.whole_rows(self.form)

    @property
    def _mixes_groups(self) -> bool:
        """Whether a group's products take in other groups' channels, times zero."""
        ragged = self.merge.channels * self.form.source.itemsize % WGMMA_K_BYTES != 0
        return self.merge.groups > 1 or (self.num_filter_blocks > 1 and ragged)

    def _packing(self, c: HaloConfig) -> tuple[Gather, View]:
        """The filter as wgmma reads it, (taps in the plane x 16-byte runs of channels, taps along the slide,
        columns / 8, 8 columns x one run), and the gather that makes it."""
        form, merge, run = self.form, self.merge, 16 // c.itemsize
        columns = (self.num_filter_blocks, merge.groups, *(w.phases for w in form.windows), merge.pitch)
        order = (*range(8), 9, 8, 10) if form.interleaved else None
        packed = temporary("filter", (*c.taps[1:], 2 * c.k_steps, c.taps[0], *columns, run), c.dtype, order)

        def index(steps: dict[int, int]) -> Index:
            return Index(tuple(steps.get(axis, 0) for axis in range(11)))

        # The group, the output channel, and the input channel, which is out of range off the diagonal.
        own = index({4: merge.groups, 5: 1}), index({9: 1}), index({2: run, 5: -form.w.shape[2], 10: 1})
        counted = {c.axes[1]: 3, c.axes[2]: 0, 3: 1}
        taps = form.tap_indices(11, [counted.get(axis, -1) for axis in (1, 2, 3)], (6, 7, 8), flipped=c.axes[1] - 1)
        shape = (c.taps[1] * c.taps[2] * 2 * c.k_steps, c.taps[0], math.prod(columns) // 8, 8 * run)
        return Gather(form.w, packed, (*own, *taps)), packed.restrided((packed.size,), (1,)).split(0, *shape)

    def _input_maps(
        self, c: HaloConfig, planner: Planner[Gpu]
    ) -> tuple[tuple[TensorMap, ...], list[int], tuple[Schedule, ...]]:
        """The maps, each one's padding along w, and the copy that they read if there is one."""
        along, box, tf32 = self.windows[3], (1, 1, *_tma_box(c)), c.itemsize == 4
        source = self.form.source.permute(0, 2, 3, 4, 1)
        if c.lead is not None:
            return (TensorMap(source.permute(*c.axes, 4, 3), box, tf32=tf32),), [along.before + c.lead], ()
        (source,), copies = prepared(source, range(5), 1, planner)
        shifts, firsts = zip(*(divmod(phase - along.before, along.stride) for phase in range(along.stride)))
        views = (source.narrow(3, first, cdiv(along.size - first, along.stride), along.stride) for first in firsts)
        maps = tuple(TensorMap(view.permute(*c.axes, 3, 4), box, c.swizzle, tf32=tf32) for view in views)
        return maps, [-shift for shift in shifts], copies

    def schedule(self, candidate: Candidate, to_repair: Conv | None, planner: Planner[Gpu]) -> Schedule:
        c, form, merge = candidate.config, self.form, self.merge
        packing, packed = self._packing(c)
        maps, lefts, copies = self._input_maps(c, planner)
        maps += (TensorMap(packed, (2 * c.k_steps, c.taps[0], c.block_n // 8, packed.shape[3]), tf32=c.itemsize == 4),)
        outer, down, across = self._patches(c)
        slide = self.windows[c.axes[1]]
        segments = cdiv(slide.positions, candidate.length)
        if self.columns_are_channels:
            mapping = output_map(self.result, c.axes[2], 3)
        else:
            mapping = phased_output_map(self.result, form, merge.pitch, self.problem.groups)
        window = SlidingWindow(
            slices=divisor(candidate.slices),
            parts=divisor(cdiv(merge.columns, c.block_n)),
            workers=candidate.workers,
            num_tiles=outer * down * across * segments,
            across=divisor(across),
            down=divisor(down),
            segments=divisor(segments),
            length=candidate.length,
            positions=slide.positions,
            befores=(slide.before // slide.stride, self.windows[c.axes[2]].before, *lefts),
            slide_shift=slide.before % slide.stride if slide.stride > 1 else Const(0),
            negative_zero=-0.0,
            output=mapping,
            statistics=candidate.statistics,
        )
        blocks = candidate.slices * candidate.workers
        to_repair = to_repair or (self.problem if self._mixes_groups or form.sparse else None)
        flags = to_repair and nan_flags(blocks, c.num_consumers)
        arguments = {"maps": maps, "window": window, "out": output(self.result, self.epilogue, flags), "C": c}
        launch = Launch(
            halo, (blocks,), arguments, c.roles.warps, registers=c.roles.entry, shared=c.shared_bytes, pdl=True
        )
        tiles = {"march": "ndh"[c.axes[1]], "patch": f"{c.height}x{c.m_tiles * c.tile_width}", "columns": c.block_n}
        tiles |= {"blocks": c.filter_blocks, "width": c.swizzle, "consumers": c.num_consumers, "stages": c.num_stages}
        why = "the filter stays in shared memory and each input row is loaded once"
        why += "; planes are transposed in shared memory" * c.transposes
        why += f"; {merge.groups} groups to a block-diagonal tile" * (merge.groups > 1)
        why += f"; {form.phases} stride phases side by side" * (form.phases > 1)
        main = Schedule((launch,), candidate.cost, why, tiles, route=planner.chose(*_choices(c)))
        after = [repair(to_repair, flags, planner)] if to_repair else []
        return chain(planner.best(packing), *copies, main, *after, main=main)


def _tma_box(c: HaloConfig) -> tuple[int, int, int]:
    if c.transposes:
        return c.box[0], c.num_runs * 16 // c.itemsize, c.raw_width
    return *c.box, c.swizzle // c.itemsize


def _takes_stride(w: Window) -> bool:
    """Every phase must hold a pixel and meet a tap."""
    return w.stride == 1 or (w.stride <= min(w.taps, w.size, MAX_STRIDE) and w.dilation == 1)


def _ways_to_read(problem: Conv, source: View) -> tuple[bool, ...]:
    """Whether to transpose. Where that can be done, `relayout` offers the copy, unless there is a single channel."""
    if problem.groups > 1 or source.shape[4] == 1 or not tma_addressable(source):
        return (False,)
    return (True, False) if source.shape[1] == 1 else (True,)


def _choices(c: HaloConfig) -> tuple[Hashable, Hashable]:
    return (c.axes, c.filter_blocks, c.block_n, c.height), (c.num_consumers, c.m_tiles, c.swizzle)


def _rivals(candidates: list[Candidate]) -> list[Hashable]:
    """Which height of patch wastes less changes from size to size, so the route keeps the best of each."""
    best = {c.config.height: c.config for c in sorted(candidates, key=lambda c: -c.cost)}
    return [choice for config in best.values() for choice in _choices(config)]


def _ungrouped(view: View) -> View:
    """(groups, ..., k) as (1, ..., groups * k); the groups of a result always follow each other evenly."""
    joined = view.permute(1, 2, 3, 4, 0, 5).merge(4, 6)
    assert joined is not None
    return joined.insert(0, 1)


def schedules(problem: Conv, planner: Planner[Gpu], to_repair: Conv | None = None, sets: int = 0) -> Iterator[Schedule]:
    """`to_repair` is the problem to check NaNs against, if this one is a rewrite of it that added zero taps.

    With `sets`, the schedules are those of `HaloPlanner.with_statistics`.
    """
    for form in side_by_side(problem):
        if form.phases > MAX_BLOCK_N or not all(map(_takes_stride, form.windows)):
            return
        for merge, transposes in itertools.product(merges(form), _ways_to_read(problem, form.source)):
            if host_bound(planner) and (transposes or any(w.stride > 1 for w in form.windows)):
                continue
            way = merge, form.interleaved, transposes
            if planner.allows(way) and merge.channels * form.taps <= MAX_SUM and merge.columns <= MAX_COLUMNS:
                plans = HaloPlanner(problem, form, merge, transposes, planner.device)
                estimate = partial(plans.with_statistics, sets=sets) if sets else plans.candidate
                candidates = list(filter(None, map(estimate, plans.configs(planner, sets > 1))))
                rivals = [] if planner.guide else _rivals(candidates)
                for candidate in planner.shortlist(candidates, lambda c: c.cost):
                    yield planner.marked(plans.schedule(candidate, to_repair, planner), way, *rivals)
