"""Plans the weight gradient: which operand is read with a halo, the warps' tiles, and the parts of the sum."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ....planning import Planner, Schedule, chain
from ....problem import Conv, Epilogue, Gather, View, cdiv, distinct
from ....problem.phases import Window
from ..common.accumulation import longest_run
from ..common.gather_plan import with_split_k_reduction
from ..common.integers import divisor, integer
from ..common.repair_plan import repair
from ..common.scheduler_kernel import SplitK
from ..common.scheduler_plan import partials, tile_scheduler
from ..common.store.epilogue_kernel import StoreConfig
from ..common.store.epilogue_plan import choose_store, nan_flags, output
from ..costs.multiprocessor import MOST_REGISTERS
from ..device import Gpu
from ..jit.launch import Launch
from .costs import Counts
from .strands_plan import Strands, aligned, orientations, register_limit, resident, shared_bytes
from .wgrad_kernel import WgradConfig, WgradParams, mma_wgrad

LENGTHS = (8, 7, 6, 4, 2)  # of a strand
WARP_TILES = ((64, 32), (32, 32), (32, 16), (32, 8), (16, 16), (16, 8))  # channels of dy and of x
BLOCK_CHANNELS = (8, 16, 32, 64)
SPARE_REGISTERS = 56  # beside the accumulators and dy's fragments


class Candidate(NamedTuple):
    cost: float
    counts: Counts
    config: WgradConfig
    axes: tuple[int, ...]
    strands: Strands
    splits: int


def _registers(c: WgradConfig) -> int:
    return c.x.taps * c.x.inner_taps * c.tap_acc + (cdiv(c.x.taps, c.x.stride) + 1) * c.warp_k // 4 + SPARE_REGISTERS


def _exchanged(problem: Conv) -> Conv:
    """With no stride, x and dy may change places: the gradient is then transposed, and its taps flipped."""

    def turned(view: View) -> View:
        for axis in range(3, 6):
            view = view.narrow(axis, view.shape[axis] - 1, view.shape[axis], -1)
        return view.swap(1, 2)

    before = tuple(axis.span - 1 - axis.before for axis in problem.axes)
    return problem._replace(
        x=problem.y, y=problem.x, w=turned(problem.w), before=before, epilogue=problem.epilogue.map(turned)
    )


def _of_dy(strands: Strands) -> Strands:
    windows = tuple(Window(w.positions, w.positions, 1, 1, 1, 0) for w in strands.windows)
    return strands._replace(windows=windows, halo=False)


class WgradPlanner:
    def __init__(self, problem: Conv, planner: Planner[Gpu]) -> None:
        self.problem, self.planner, self.gpu = problem, planner, planner.device
        self.windows = tuple(map(Window.of, problem.axes))

    def _arranged(self, axes: tuple[int, ...]) -> tuple[View, Epilogue]:
        """The result and its epilogue over the kernel's coordinates."""
        order = 0, *(3 + axis for axis in axes), 1, 2
        return self.problem.w.permute(*order), self.problem.epilogue.map(lambda view: view.permute(*order))

    def _store(self, axes: tuple[int, ...], warp_c: int, split: bool) -> StoreConfig:
        result, epilogue = self._arranged(axes)
        written = (partials(result, 1).select(6, 0), Epilogue()) if split else (result, epilogue)
        store = choose_store(self.gpu, *written, warp_c, run=1)
        assert store is not None, "only an expression can be refused"
        return replace(store, stmatrix=False)

    def _shapes(self, taps: int) -> Iterator[tuple[int, ...]]:
        """(block_k, block_c, warp_k, warp_c, warps), with the largest two warp tiles whose `taps` fit in registers."""
        k, c = max(self.problem.k, 16), max(self.problem.c, 8)
        fitting = [(m, n) for m, n in WARP_TILES if m < 2 * k and n < 2 * c and taps * m * n <= 32 * 160]
        for (warp_k, warp_c), warps in itertools.product(fitting[:2], (4, 8)):
            for block_k, block_c in itertools.product(BLOCK_CHANNELS, repeat=2):
                sharing = block_k // warp_k * (block_c // warp_c)
                if 0 < sharing <= warps and block_k < 2 * k and block_c < 2 * c and (warps == 4 or sharing >= 4):
                    yield block_k, block_c, warp_k, warp_c, warps

    def candidates(self) -> Iterator[Candidate]:
        for axes in orientations(self.windows):
            windows = tuple(self.windows[axis] for axis in axes)
            for halo in Strands.halos(windows[2]):
                for shape in self._shapes(windows[0].taps * (windows[2].taps if halo else 1)):
                    if not self.planner.allows((axes, halo, *shape)):
                        continue
                    block_k, block_c, warp_k, warp_c, warps = shape
                    stores = [self._store(axes, warp_c, split) for split in (False, True)]
                    per_tile = 16 * warps * warp_k * warp_c // (block_k * block_c)
                    for length in filter(self.planner.allows, LENGTHS):
                        strands = Strands(self.problem.batch, windows, length, halo, per_tile)
                        layouts = strands.layout(block_c), _of_dy(strands).layout(block_k)
                        c = WgradConfig(*layouts, warp_k, warp_c, warps, stores[0], self.gpu.sm >= 90)
                        if _registers(c) <= MOST_REGISTERS:
                            yield from self._split_candidates(c, axes, strands, stores[1])

    def _stage_bytes(self, c: WgradConfig, strands: Strands) -> int:
        operands = strands.stage_bytes(c.x.channels) + _of_dy(strands).stage_bytes(c.dy.channels)
        return max(operands, c.warps // 4 * c.store.nbytes)

    def _split_candidates(
        self, c: WgradConfig, axes: tuple[int, ...], strands: Strands, partial_store: StoreConfig
    ) -> Iterator[Candidate]:
        """Parts that fill one or two waves, or as many as keep each within an accumulator's limit."""
        problem, gpu = self.problem, self.gpu
        blocks_per_sm = resident(gpu, self._stage_bytes(c, strands), _registers(c), c.warps)
        if not blocks_per_sm:
            return
        tiles = problem.groups * math.prod(strands.staged_taps) * cdiv(problem.k, c.dy.channels)
        tiles *= cdiv(problem.c, c.x.channels)
        k_blocks, room = cdiv(strands.total, c.strands), blocks_per_sm * gpu.multiprocessors
        fewest = cdiv(k_blocks, longest_run(c.x.length))
        waves = cdiv(fewest * tiles, room)
        counts = fewest, *(max(min(n * room // tiles, k_blocks // 2), fewest) for n in (waves, waves + 1))
        taps, x_slots, dy_slots = c.x.taps * c.x.inner_taps, c.x.lines * strands.slots, c.dy.lines * c.strands
        for wanted in distinct(counts):
            stages = cdiv(k_blocks, wanted)
            splits = cdiv(k_blocks, stages)
            parts = splits * c.strands // 16
            config = replace(c, store=partial_store) if parts > 1 else c
            work = Counts(
                tiles=tiles * splits,
                stages=stages,
                warps=c.warps,
                resident=blocks_per_sm,
                flops=2 * taps * c.x.channels * c.dy.channels * c.strands * c.x.length,
                fragment_bytes=32 * c.warps * (c.x.lines * c.x.inner_taps * c.warp_c + c.dy.lines * c.warp_k),
                slots=x_slots + dy_slots,
                copied_bytes=x_slots * c.x.slot_bytes + dy_slots * c.dy.slot_bytes,
                filter_bytes=0,
                store_clocks=config.store.clocks * taps * c.tap_acc * c.warps / 2,
                nbytes=problem.bytes,
                partial_bytes=4 * problem.w.size * parts if parts > 1 else 0,
            )
            if work.partial_bytes <= self.planner.limit or wanted == fewest:
                yield Candidate(work.time(gpu), work, config, axes, strands, splits)

    def schedule(self, candidate: Candidate, original: Conv) -> Schedule:
        cost, counts, c, axes, strands, splits = candidate
        problem, planner, k_blocks = self.problem, self.planner, cdiv(strands.total, c.strands)
        (x, x_copies), (dy, dy_copies) = (aligned(view, problem.groups, planner) for view in (problem.x, problem.y))
        result, epilogue = self._arranged(axes)
        written, split_k, reduction = result, None, None
        if counts.partial_bytes:
            written = partials(result, splits * c.strands // 16)
            reduction = Gather.copy(written, result, epilogue)
            result, epilogue = written.select(6, 0), Epilogue()
            between = integer(written.strides[6], written.reach[1])
            split_k = SplitK(divisor(counts.tiles // splits), cdiv(k_blocks, splits), between)
        # Past the slide's end dy is zero, and meets elements of x that those taps do not reach.
        flags = nan_flags(counts.tiles, c.warps // 4) if strands.ragged or problem is not original else None
        after = [repair(original, flags, planner)] if flags else []
        params = WgradParams(
            strands.grid(),
            strands.source(x, axes, problem.groups),
            _of_dy(strands).source(dy, axes, problem.groups, strands.residues),
            divisor(strands.staged_taps[0]),
            divisor(strands.staged_taps[1]),
            k_blocks,
            problem.k,
            problem.c,
            strands.stage_bytes(c.x.channels),
            self._stage_bytes(c, strands),
        )
        blocks = cdiv(problem.k, c.dy.channels), cdiv(problem.c, c.x.channels)
        scheduler = tile_scheduler(*blocks, c.x.channels, counts.tiles, split_k)
        arguments = {"params": params, "scheduler": scheduler, "out": output(result, epilogue, flags, written), "C": c}
        registers, shared = register_limit(_registers(c), c.warps), shared_bytes(params.stage_bytes)
        launch = Launch(mma_wgrad, (counts.tiles,), arguments, c.warps, registers=registers, shared=shared, pdl=c.pdl)
        tiles = {"march": "dhw"[axes[0]], "patch": f"{c.x.length}x{c.strands}", "rows": c.dy.channels}
        tiles |= {"columns": c.x.channels, "warp": f"{c.warp_k}x{c.warp_c}", "halo": strands.halo, "splits": splits}
        why = "each warp keeps a plane of taps, which share the fragments of x and dy"
        why += "; dy is read with the halo" * (problem is not original)
        why += "; partial sums are added in a fixed order" * bool(split_k)
        choice = axes, strands.halo, c.dy.channels, c.x.channels, c.warp_k, c.warp_c, c.warps
        main = Schedule((launch,), cost, why, tiles, route=planner.chose(choice, c.x.length))
        main = with_split_k_reduction(reduction, main, planner)
        return chain(*x_copies, *dy_copies, main, *after, main=main)


def schedules(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    """An MMA takes 16 channels of dy but only 8 of x, and a halo costs less on the thinner operand."""
    exchanges = problem.k <= 8 < problem.c and max(problem.stride) == 1
    plans = WgradPlanner(_exchanged(problem) if exchanges else problem, planner)
    for candidate in planner.shortlist(plans.candidates(), lambda c: c.cost):
        yield plans.schedule(candidate, problem)
