"""Chooses patches for the channels-last kernels, and turns them into launches."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from ....planning import Planner, Schedule
from ....problem import Conv, cdiv, round_up
from ..common.epilogue import epilogue_params, strided
from ..common.integers import divisor
from ..common.stencil import Stencil, footprint, whole_periods
from ..costs.depthwise import DepthwiseRates
from ..costs.multiprocessor import REGISTERS, SYSTEM_SHARED
from ..device import Gpu
from ..jit.launch import Launch, Wide, Written
from .block_kernel import RESERVED, spill_bytes
from .channels_last_kernel import TensorParams, ThreadMap, depthwise_channels_last, depthwise_channels_last_wgrad
from .channels_last_tables import VectorPatch, kernel_table, members, undilated
from .costs import LENGTHS_TIMED, MOST_PRODUCTS, THREADS, TIMED, WARPS, BlockWork, register_limit
from .split_k_plan import reduced, split_k_partials

PATCHES = {  # planes, rows and columns, by the number of spatial axes
    1: [(planes, 1, 1) for planes in (2, 4, 8)],
    2: list(itertools.product((1, 2), (1,), (1, 2, 4, 7))),
    3: [(1, 1, 1), (1, 1, 2), (1, 1, 4), (1, 1, 7), (1, 2, 2), (1, 2, 4), (1, 2, 7), (1, 4, 4)],
}
OTHER_REGISTERS = 50  # for addresses and counters
IN_FLIGHT = 56 * 1024  # bytes for each multiprocessor that hide memory's latency, not counting halos
MOST_STAGES = 8
QUEUE_SHARE = 0.75  # of shared memory; the rest is left to the first-level cache
IMAGES = (2, 3, 4, 6, 8, 16, 32)  # that one thread may take in turn, to pay for its setup once
MOST_STEPS = 1024  # of a thread that takes several images
MOST_PIXELS = 64  # loaded in one step, all unrolled
MOST_HELD = 256  # values in a group's filter: more than a thread has registers
WHOLE_SLAB = 40  # vectors; up to here a pixel's channels are not cut
PADDING_STEP = 0.7  # of a step's time, for one of those that only finish outputs: in the padding it multiplies nothing
SECTOR = 32  # bytes that memory serves at once


class ChannelsLastConfig(NamedTuple):
    patch: VectorPatch
    work: BlockWork
    cost: float
    images: int
    steps: int


@lru_cache(256)
def _slab(vectors: int, nbytes: int) -> int:
    """The vectors in a slab: whole sectors, and few enough that a block holds neighbouring patches."""
    if vectors <= WHOLE_SLAB:
        return vectors
    widths = range(max(SECTOR // nbytes, 8), 65, SECTOR // nbytes)  # up to half a block's threads
    # The vectors covered, with penalties for short runs of memory, for wide slabs, and for warps that straddle pixels.
    return min(widths, key=lambda n: round_up(vectors, n) * (1 + 8 / (n * nbytes) + n / 1024 + 0.05 * (n % 8 > 0)))


class SlidingWindow:
    """A problem with its spatial axes reordered, so that the outermost real one is first and the innermost is last."""

    def __init__(self, problem: Conv, gpu: Gpu) -> None:
        self.problem, self.gpu, self.wgrad = problem, gpu, problem.role == "wgrad"
        real = [i for i, axis in enumerate(problem.axes) if max(axis[:3]) > 1] or [2]
        order = [real[0], *(i for i in range(3) if i not in real), *real[1:]]
        views, rules = Stencil.of(problem)
        self.views = tuple(view.permute(0, 1, *(2 + i for i in order)) for view in views)
        self.w = problem.w.select(2, 0).permute(0, 1, *(2 + i for i in order))
        self.rules, self.rank = tuple(rules[i] for i in order), len(real)
        self.sliding, self.spacing = undilated(self.rules[0])
        read, own = members(problem.role, problem.k)
        self.members = (read, own, own)

    def patches(self) -> Iterator[VectorPatch]:
        if any(abs(s) * v.itemsize >= 2**31 for v in self.views for n, s in zip(v.shape[2:], v.strides[2:]) if n > 1):
            return
        for groups in 1, 2, 4, 8:  # cp.async moves 4, 8 or 16 bytes
            accesses = [(view, groups * n) for view, n in zip(self.views, self.members)]
            fits = all(n * view.itemsize in (4, 8, 16) and view.vector(1) >= n for view, n in accesses)
            if fits and self.problem.groups % groups == 0:
                yield from (
                    VectorPatch._make((*size, groups)) for size in whole_periods(PATCHES[self.rank], self.rules)
                )

    def lanes(self, patch: VectorPatch) -> int:
        return _slab(self.problem.groups // patch.groups, patch.groups * self.views[0].itemsize)

    def work(self, patch: VectorPatch) -> BlockWork | None:
        problem, gpu, wgrad = self.problem, self.gpu, self.wgrad
        footprints = tuple(map(footprint, (self.sliding, *self.rules[1:]), patch[:3]))
        (depth, *others), own = footprints, math.prod(patch[:3])
        pixels = len({i % depth.ins for *_, i in depth.terms}) * math.prod(len({m[2] for m in r.terms}) for r in others)
        held, outputs = patch.groups * problem.k * problem.taps, own * patch.groups * self.members[1]
        products = math.prod(len(r.terms) for r in footprints) * patch.groups * problem.k
        waiting = (depth.lag + 1) * outputs
        registers = register_limit(held + waiting + 2 * patch.groups + patch.columns + OTHER_REGISTERS)
        if registers is None or products > MOST_PRODUCTS or pixels > MOST_PIXELS:
            return None

        sizes = [patch.groups * n * view.itemsize for view, n in zip(self.views, self.members)]
        queued = pixels * sizes[0] + own * sizes[-1] * (wgrad or len(sizes) > 2)
        fresh = min(pixels, math.prod(r.ins for r in footprints)) * sizes[0] + queued - pixels * sizes[0]
        resident = REGISTERS // (registers * THREADS)
        room = int(QUEUE_SHARE * gpu.shared_bytes) // (resident * THREADS * queued)
        stages = max(min(1 + cdiv(IN_FLIGHT, resident * THREADS * fresh), room, MOST_STAGES), 2)
        shared = max(RESERVED.value + stages * THREADS * queued, spill_bytes(held) * wgrad)
        if (shared + SYSTEM_SHARED) * (2 if own > 2 else 1) > gpu.shared_bytes:  # a large patch needs two blocks' room
            return None

        narrow, rates = self.views[0].itemsize == 2, gpu.rates[DepthwiseRates]
        slowdown = {4: rates.last_memory_4, 8: rates.last_memory_8, 16: rates.last_memory_16}[sizes[0]]
        # Counted roughly: the loop, products, loading and widening, storing and rounding; then what is carried.
        instructions = 60 + products + pixels * (4.5 + narrow * sizes[0] / 2) + own * (4 + wgrad) + outputs * narrow
        instructions += (waiting - outputs) * (1 if wgrad else 0.5)
        return BlockWork(
            sum(view.nbytes for view in self.views) * slowdown,
            cycles=(instructions * rates.last_issue, WARPS * (3 * queued + own * sizes[1]) / 4),
            halo=THREADS * (queued - fresh) * (1 if sizes[0] == 16 else rates.last_narrow_halo),
            fresh=THREADS * fresh,
            ahead=stages - 1,
            setup=rates.last_setup + held * (rates.last_tap + rates.last_reduction * wgrad),
            partial=wgrad * 4 * held * self.lanes(patch),
            registers=registers,
            shared=(shared,),
        )

    def counts(self, patch: VectorPatch, images: int) -> tuple[int, ...]:
        """Steps, rows and columns of patches, lanes, slabs, and blocks for each slab and chunk."""
        total_steps, patches_h, patches_w = map(
            cdiv, self.views[1].shape[2:], (patch.planes * self.spacing, patch.rows, patch.columns)
        )
        lanes = self.lanes(patch)
        blocks = cdiv(cdiv(self.problem.batch, images) * patches_h * patches_w * lanes, THREADS)
        return total_steps, patches_h, patches_w, lanes, cdiv(self.problem.groups // patch.groups, lanes), blocks

    def configs(self, patch: VectorPatch) -> list[ChannelsLastConfig]:
        """A thread takes a chunk of one image, or several whole images."""
        work, batch, (total_steps, *_, slabs, blocks) = self.work(patch), self.problem.batch, self.counts(patch, 1)
        if work is None or blocks * THREADS * self.spacing >= 2**31:
            return []
        depth = footprint(self.sliding, patch.planes)
        lag = depth.lag * PADDING_STEP
        found = [
            (cost, 1, steps)
            for cost, steps in work.chunkings(self.gpu, blocks * slabs * self.spacing, total_steps, lag, depth.overlap)
        ]
        for images in {cdiv(batch, cdiv(batch, n)) for n in IMAGES if n * total_steps < MOST_STEPS} - {1}:
            blocks = self.counts(patch, images)[-1]
            cost = work.time(self.gpu, blocks * slabs * self.spacing, images * (total_steps + lag / 2), 0)
            found.append((cost, images, total_steps))
        return [ChannelsLastConfig(patch, work, *option) for option in sorted(found)[:LENGTHS_TIMED]]

    def tensor_params(self, i: int, patch: VectorPatch) -> TensorParams:
        view = self.views[i]
        batch, _, *strides = (s * view.itemsize * (n > 1) for n, s in zip(view.shape, view.strides))
        leads = [footprint(rule, outs).lead * (i == 0) for rule, outs in zip(self.rules, patch)]
        pointer = Written(view) if i == 1 and not self.wgrad else view
        return TensorParams(pointer, Wide(batch), tuple(strides), view.shape[2:], tuple(leads))

    def schedule(self, config: ChannelsLastConfig, planner: Planner[Gpu]) -> Schedule:
        problem, (patch, work, cost, images, steps), pdl = self.problem, config, self.gpu.sm >= 90
        total_steps, patches_h, patches_w, lanes, slabs, blocks = self.counts(patch, images)
        counts = map(divisor, (slabs, lanes, blocks, patches_h, patches_w))
        thread_map = ThreadMap(problem.groups // patch.groups, problem.batch, images, steps, total_steps, *counts)
        parts, stages = blocks * cdiv(total_steps, steps) * self.spacing, work.ahead + 1
        dtypes = tuple(view.dtype for view in self.views)
        arguments: dict[str, Any] = {"source": self.tensor_params(0, patch), "thread_map": thread_map, "PDL": pdl}
        arguments["P"] = kernel_table(self.rules, patch, problem.role, problem.k, dtypes, stages)

        def launched(kernel: Any, **more: Any) -> Schedule:
            grid = (parts * slabs,)
            launch = Launch(kernel, grid, arguments | more, WARPS, 1, work.registers, work.shared[0], pdl=pdl)
            described = patch._asdict() | {"images": images, "steps": steps, "stages": stages}
            return Schedule(
                (launch,), cost, "threads slide over vectors of channels, the filter in registers", described
            )

        if self.wgrad:
            partials = split_k_partials(problem, parts, (0, 2, 1))
            main = launched(
                depthwise_channels_last_wgrad, dense=self.tensor_params(1, patch), partials=strided(partials, True)
            )
            return reduced(problem, main, partials, planner)
        return launched(
            depthwise_channels_last,
            result=self.tensor_params(1, patch),
            residual=self.tensor_params(2, patch) if len(self.views) > 2 else None,
            w=strided(self.w),
            epilogue=epilogue_params(problem.epilogue._replace(residual=None), problem.dtype),
        )


def propose(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if problem.taps * problem.k > MOST_HELD:
        return
    sliding = SlidingWindow(problem, planner.device)
    patches = filter(planner.allows, sliding.patches())
    ranked = sorted((config for patch in patches for config in sliding.configs(patch)), key=lambda config: config.cost)
    for config in planner.shortlist(ranked[:TIMED], lambda config: config.cost):
        yield planner.marked(sliding.schedule(config, planner), config.patch)
