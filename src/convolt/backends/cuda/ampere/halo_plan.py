"""Plans the forward pass and dgrad: the strands, the warps' arrangement, and how the filter is packed."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ....planning import Planner, Schedule, chain
from ....planning.correlation import Correlation, side_by_side
from ....problem import Conv, Epilogue, Gather, Index, View, cdiv, distinct, round_up, temporary
from ..common.accumulation import longest_run
from ..common.gather_plan import with_split_k_reduction
from ..common.integers import NARROW, divisor, integer
from ..common.repair_plan import repair
from ..common.scheduler_kernel import SplitK
from ..common.scheduler_plan import BAND_COLUMNS, partials, tile_scheduler
from ..common.store import statistics_plan
from ..common.store.coords_plan import output_map, phased_output_map
from ..common.store.epilogue_kernel import StoreConfig
from ..common.store.epilogue_plan import choose_store, expression_registers, nan_flags, output
from ..costs.multiprocessor import MOST_REGISTERS
from ..device import Gpu
from ..jit.launch import Launch
from .costs import Counts
from .halo_kernel import HaloConfig, HaloParams, mma_halo
from .strands_plan import VECTOR, Strands, aligned, orientations, register_limit, resident, shared_bytes

LENGTHS = (8, 7, 6, 4, 2)  # of a strand; 7 divides the sizes that come of 224
WARP_SHAPES = ((4, 1), (2, 2), (1, 4), (4, 2), (2, 4))  # along the strands and along the columns
WARP_COLUMNS = (8, 16, 32, 40, 48, 64)
SPARE_REGISTERS = 60  # beside the accumulators and two steps of the filter
MAX_UNROLLED_MMAS = 900  # bounds the code's size and the time to compile it
MAX_PHASES = 64
WORTH_SKIPPING = 0.97  # the share of products that must be left at most


class Candidate(NamedTuple):
    cost: float
    counts: Counts
    config: HaloConfig
    strands: Strands
    splits: int


def _registers(c: HaloConfig) -> int:
    held = c.x.length * c.warp_n // 2 + (1 + c.lookahead) * c.x.taps * c.warp_n * c.mma_k // 64 + SPARE_REGISTERS
    return held + (4 + 4 * cdiv(c.warp_n, c.store.chunk_n)) * c.store.statistics + expression_registers(c.store) // 2


def _choice(c: HaloConfig) -> tuple[object, ...]:
    return c.axes, c.warps_m, c.warps_n, c.warp_n, c.x.channels


class HaloPlanner:
    """The candidates for one form of a problem. With `sets`, they also take each channel's statistics, over the batch
    or in each of that many samples."""

    def __init__(self, problem: Conv, form: Correlation, sets: int, planner: Planner[Gpu]) -> None:
        self.problem, self.form, self.sets, self.planner, self.gpu = problem, form, sets, planner, planner.device
        self.groups, self.k, self.c = form.w.shape[:3]
        self.batch, self.nbytes = max(sets, self.groups), problem.bytes
        self._store = cache(self._chosen_store)  # hundreds of candidates share a few

    def _pitch(self, block_n: int) -> int:
        """The columns of each phase: together they fill whole tiles, and 16-byte stores keep to one phase."""
        step = block_n // math.gcd(block_n, self.form.phases)
        return round_up(self.k, step if self.k % VECTOR else math.lcm(step, VECTOR))

    def _chosen_store(self, axes: tuple[int, ...], warps_m: int, warp_n: int, split: bool) -> StoreConfig | None:
        form = self.form
        result, epilogue = (
            (partials(form.result, 1).select(6, 0), Epilogue()) if split else (form.result, form.epilogue)
        )
        run = 16 * warps_m if axes[2] == 2 and (form.windows[2].phases == 1 or form.interleaved) else 1
        store = choose_store(self.gpu, result, epilogue, warp_n, run, False, form.interleaved and not split)
        if self.sets:
            store = statistics_plan.with_statistics(self.gpu, store, epilogue, self.sets)
        return store and replace(store, row_masks=True, stmatrix=False, column_warps=warps_m)

    def _shapes(self) -> Iterator[tuple[int, int, int, int]]:
        """(warps_m, warps_n, warp_n, channels of a stage), less those that a narrower one would do for."""
        columns, c = self.form.phases * self.k, self.c
        depths = (8,) if c <= 8 else (16,) if c <= 16 else (16, 32, 64) if c > 32 and self.form.taps <= 4 else (16, 32)
        for (warps_m, warps_n), warp_n, channels in itertools.product(WARP_SHAPES, WARP_COLUMNS, depths):
            filled = warps_n * warp_n < max(2 * columns, 16)
            if filled and (warp_n >= 32 or warps_n * warp_n == 64 or columns < 4 * warps_n * warp_n <= 256):
                yield warps_m, warps_n, warp_n, channels

    def candidates(self) -> Iterator[Candidate]:
        for axes, shape in itertools.product(orientations(self.form.windows), self._shapes()):
            warps_m, warps_n, warp_n, channels = shape
            if not (self.planner.allows((axes, *shape)) and (store := self._store(axes, warps_m, warp_n, False))):
                continue
            windows, samples = tuple(self.form.windows[axis] for axis in axes), self.problem.batch // max(self.sets, 1)
            pitch = self._pitch(warps_n * warp_n)
            cut = pitch % warp_n == 0 and not self.form.interleaved  # a gather cannot put several phases in one panel
            panels = (warp_n, warp_n % 16 == 0) if cut else (self.form.phases * pitch, False)
            for length, halo in itertools.product(LENGTHS, Strands.halos(windows[2])):
                if not self.planner.allows((length, halo)):
                    continue
                strands = Strands(samples, windows, length, halo, 16 * warps_m)
                c = HaloConfig(
                    axes, strands.layout(channels), warps_m, warps_n, warp_n, store, self.gpu.sm >= 90, *panels
                )
                if _registers(c) <= MOST_REGISTERS and c.steps * c.x.taps * length * warp_n // 8 <= MAX_UNROLLED_MMAS:
                    yield from self._split_candidates(c, strands)

    def _stage_bytes(self, c: HaloConfig, strands: Strands) -> int:
        """A stage also stages the results, and the statistics meet there."""
        return max(strands.stage_bytes(c.x.channels), c.warps // 4 * c.store.nbytes)

    def _tile_counts(self, c: HaloConfig, strands: Strands) -> tuple[int, int, int]:
        """Along the strands, the columns and the sum."""
        columns, k_blocks = self.form.phases * self._pitch(c.block_n), cdiv(self.c, c.x.channels)
        return cdiv(strands.total, c.strands), columns // c.block_n, math.prod(strands.staged_taps) * k_blocks

    def _keeps_columns(self, c: HaloConfig, n_blocks: int, room: int) -> bool:
        """Statistics need a block for each n-block, and no unused columns between the phases."""
        dense = self.form.phases == 1 or self._pitch(c.block_n) == self.k
        return dense and n_blocks <= min(room, BAND_COLUMNS // c.block_n)

    def _split_candidates(self, c: HaloConfig, strands: Strands) -> Iterator[Candidate]:
        """A sum is split to fill the GPU, or where it is too long for one accumulator."""
        blocks_per_sm = resident(self.gpu, self._stage_bytes(c, strands), _registers(c), c.warps)
        m_blocks, n_blocks, k_blocks = self._tile_counts(c, strands)
        tiles, room = self.batch * m_blocks * n_blocks, blocks_per_sm * self.gpu.multiprocessors
        fewest = cdiv(k_blocks, longest_run(c.steps * c.x.taps))
        if not room or (self.sets and not (fewest == 1 and self._keeps_columns(c, n_blocks, room))):
            return
        filling = [] if self.sets or tiles > room else [min(n * room // tiles, k_blocks // 2) for n in (1, 2)]
        for wanted in distinct([fewest, *(max(count, fewest) for count in filling)]):
            stages = cdiv(k_blocks, wanted)
            splits = cdiv(k_blocks, stages)
            if splits > 1:
                c = replace(c, store=self._store(c.axes, c.warps_m, c.warp_n, True))  # type: ignore[arg-type]
            filter_bytes = 2 * c.x.inner_taps * c.x.taps * c.x.channels * c.block_n
            counts = Counts(
                tiles=tiles * splits,
                stages=stages * (_unskipped(strands) if splits == 1 else 1),
                warps=c.warps,
                resident=blocks_per_sm,
                flops=filter_bytes * c.strands * c.x.length,
                fragment_bytes=c.warps * c.steps * c.x.lines * 32 * c.mma_k + c.warps_m * filter_bytes,
                slots=c.x.lines * strands.slots,
                copied_bytes=c.x.lines * strands.slots * c.x.slot_bytes,
                filter_bytes=filter_bytes,
                store_clocks=c.store.clocks * c.x.length * c.warp_n * c.warps / 4,
                nbytes=self.nbytes,
                partial_bytes=4 * self.form.result.size * splits if splits > 1 else 0,
            )
            if counts.partial_bytes <= self.planner.limit or wanted == fewest:
                yield Candidate(counts.time(self.gpu), counts, c, strands, splits)

    def _packing(self, c: HaloConfig, strands: Strands) -> Gather:
        """Into the order of `HaloParams.filter`. A lane's registers hold channels 2j, 2j + 1, 2j + 8 and 2j + 9."""
        form, (outer_taps, inner_taps) = self.form, strands.staged_taps
        phases, pitch = {f"phase {i}": w.phases for i, w in enumerate(form.windows)}, self._pitch(c.block_n)
        stream = {"outer": outer_taps, "inner": inner_taps, "block": cdiv(self.c, c.x.channels)}
        stream |= {"halo": c.x.inner_taps, "step": c.k_steps, "slide": c.x.taps}
        if c.paired:
            columns = {**phases, "panel": pitch // c.panel, **stream, "16": c.panel // 16, "k": 8, "lane": 4, "8": 2}
        elif pitch % c.panel == 0 and not form.interleaved:
            columns = {**phases, "panel": pitch // c.panel, **stream, "k": c.panel, "lane": 4}
        else:
            last = {"phase 2": phases.pop("phase 2")} if form.interleaved else {}
            columns = {**stream, **phases, "k": pitch, **last, "lane": 4}
        sizes = {"group": self.groups, **columns, "half": c.mma_k // 8, "pair": 2}

        def index(steps: dict[str, int], start: int = 0) -> Index:
            return Index(tuple(steps.get(name, 0) for name in sizes), start)

        channel = {"block": c.x.channels, "step": 16, "half": 8, "lane": 2, "pair": 1}
        counted = dict(zip(c.axes, ("slide", "outer", "halo" if strands.halo else "inner")))
        taps = (index({counted[i]: w.tap_step, f"phase {i}": 1}, w.first_tap) for i, w in enumerate(form.windows))
        packed = temporary("filter", tuple(sizes.values()), form.w.dtype)
        return Gather(
            form.w,
            packed,
            (index({"group": 1}), index({"panel": c.panel, "16": 16, "8": 8, "k": 1}), index(channel), *taps),
        )

    def schedule(self, candidate: Candidate, to_repair: Conv | None) -> Schedule:
        cost, counts, c, strands, splits = candidate
        form, planner, gpu, pitch = self.form, self.planner, self.gpu, self._pitch(c.block_n)
        m_blocks, n_blocks, k_blocks = self._tile_counts(c, strands)
        packing, (source, copies) = self._packing(c, strands), aligned(form.source, self.groups, planner)
        written: View = form.result
        result, epilogue, split_k, reduction = form.result, form.epilogue, None, None
        if splits > 1:
            written = partials(result, splits)
            reduction = Gather.copy(written, result, epilogue)
            result, epilogue = written.select(6, 0), Epilogue()
            between = integer(written.strides[6], written.reach[1])
            split_k = SplitK(divisor(counts.tiles // splits), cdiv(k_blocks, splits), between)
        scheduler = tile_scheduler(m_blocks, n_blocks, c.block_n, counts.tiles, split_k)
        blocks = min(counts.tiles, counts.resident * gpu.multiprocessors)
        if self.sets:  # blocks keep their columns from tile to tile if they come in whole teams, one for each n-block
            teams = blocks // n_blocks
            pieces = statistics_plan.schedule(c.store, self.k, form.phases, self.sets, m_blocks, n_blocks, teams, 1)
            scheduler, blocks = scheduler._replace(statistics=pieces), teams * n_blocks
            cost += statistics_plan.cost(gpu, pieces)
        to_repair = to_repair or (self.problem if form.sparse else None)
        flags = to_repair and nan_flags(blocks, c.warps // 4)
        after = [repair(to_repair, flags, planner)] if to_repair else []
        params = HaloParams(
            grid=strands.grid(),
            source=strands.source(source, c.axes, self.groups),
            filter=packing.result,
            panels=n_blocks * c.block_n // c.panel,
            outer_taps=strands.staged_taps[0],
            inner_taps=divisor(strands.staged_taps[1]),
            channel_blocks=divisor(cdiv(self.c, c.x.channels)),
            outer_dilation=divisor(strands.windows[1].dilation)
            if splits == 1 and _unskipped(strands) < WORTH_SKIPPING
            else None,
            strands=strands.total,
            sample_strands=strands.total if self.sets > 1 else 0,
            stage_bytes=self._stage_bytes(c, strands),
            output=output_map(result, c.axes[0] + 1) if form.phases == 1 else phased_output_map(result, form, pitch, 1),
        )
        arguments = {"params": params, "scheduler": scheduler, "out": output(result, epilogue, flags, written), "C": c}
        registers, shared = register_limit(_registers(c), c.warps), shared_bytes(params.stage_bytes)
        launch = Launch(mma_halo, (blocks,), arguments, c.warps, registers=registers, shared=shared, pdl=c.pdl)
        tiles = {"march": "dhw"[c.axes[0]], "patch": f"{c.x.length}x{c.strands}", "columns": c.block_n}
        tiles |= {"depth": c.x.channels, "warps": f"{c.warps_m}x{c.warps_n}", "halo": strands.halo, "splits": splits}
        why = "taps are shifted ldmatrix addresses, or fragments that are in registers already"
        why += f"; {form.phases} stride phases side by side" * (form.phases > 1)
        why += "; partial sums are added in a fixed order" * (splits > 1)
        main = Schedule((launch,), cost, why, tiles, route=planner.chose(_choice(c), (c.x.length, strands.halo)))
        main = with_split_k_reduction(reduction, main, planner)
        return chain(*copies, planner.best(packing), main, *after, main=main)


def _unskipped(strands: Strands) -> float:
    """The part of the outer taps that meets the input, if tiles are short enough to skip the others."""
    _, w, inner = strands.windows
    if w.taps == 1 or inner.positions < strands.per_tile:
        return 1.0
    firsts = (w.before - tap * w.dilation for tap in range(w.taps))
    skipped = sum(max(cdiv(f, w.stride), 0) + max(w.positions - cdiv(f + w.size, w.stride), 0) for f in firsts)
    return max(1 - skipped / (w.taps * w.positions), 1 / w.taps)


def _takes_statistics(problem: Conv, form: Correlation) -> bool:
    repairable = not form.sparse or statistics_plan.survives_zero_taps(problem)
    return problem.groups == 1 and repairable and statistics_plan.whole_rows(form)


def schedules(problem: Conv, planner: Planner[Gpu], to_repair: Conv | None = None, sets: int = 0) -> Iterator[Schedule]:
    """`to_repair` is the problem to check NaNs against, if this one is a rewrite of it that added zero taps."""
    for form in side_by_side(problem):
        # The filter is addressed in 32 bits, and padding its channels may multiply its size.
        groups, k, c, *_ = form.w.shape
        small = groups * form.taps * form.phases * (k + 256) * (c + 32) < NARROW and form.phases <= MAX_PHASES
        if (
            small
            and planner.allows(("interleaved", form.interleaved))
            and (not sets or _takes_statistics(problem, form))
        ):
            plans = HaloPlanner(problem, form, sets, planner)
            for candidate in planner.shortlist(plans.candidates(), lambda c: c.cost):
                yield planner.marked(plans.schedule(candidate, to_repair), ("interleaved", form.interleaved))
