"""Chooses patches for the `pixels` kernels, and turns them into launches."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from ....planning import Planner, Schedule
from ....problem import Conv, cdiv, round_up
from ..common.epilogue import epilogue_params, strided
from ..common.integers import divisor
from ..device import Gpu
from ..jit.launch import Launch, Wide, Written
from .finals import partial_sums, summed
from .pixels import Image, Spread, depthwise_pixels, depthwise_pixels_weight
from .stencil import Stencil, reach, whole_periods
from .sums import table_bytes
from .timing import LENGTHS_TIMED, MOST_PRODUCTS, THREADS, TIMED, WARPS, Work, register_limit
from .vectors import Stack, members, slide, undilated

PATCHES = {  # planes, rows and columns, by the number of spatial axes
    1: [(planes, 1, 1) for planes in (2, 4, 8)],
    2: list(itertools.product((1, 2), (1,), (1, 2, 4, 7))),
    3: [(1, 1, 1), (1, 1, 2), (1, 1, 4), (1, 1, 7), (1, 2, 2), (1, 2, 4), (1, 2, 7), (1, 4, 4)],
}
OTHER_REGISTERS = 50  # for addresses and counters
IN_FLIGHT = 56 * 1024  # bytes for each multiprocessor, not counting halos
IMAGES = (2, 3, 4, 6, 8, 16, 32)
SLOWDOWN = {4: 1.08, 8: 1.02, 16: 1.07}  # of memory, by the bytes that a thread copies at once
SECTOR = 32


class Tile(NamedTuple):
    stack: Stack
    work: Work
    cost: float
    images: int
    steps: int


@lru_cache(256)
def _slab(vectors: int, nbytes: int) -> int:
    """The vectors in a slab: whole sectors, and few enough that a block holds neighbouring patches."""
    if vectors <= 40:
        return vectors
    widths = range(max(SECTOR // nbytes, 8), 65, SECTOR // nbytes)
    return min(widths, key=lambda n: round_up(vectors, n) * (1 + 8 / (n * nbytes) + n / 1024 + 0.05 * (n % 8 > 0)))


class Sliding:
    """A problem with its spatial axes reordered, so that the outermost real one is first and the innermost is last."""

    def __init__(self, problem: Conv, gpu: Gpu) -> None:
        self.problem, self.gpu, self.weight = problem, gpu, problem.role == "wgrad"
        real = [i for i, axis in enumerate(problem.axes) if max(axis[:3]) > 1] or [2]
        order = [real[0], *(i for i in range(3) if i not in real), *real[1:]]
        views, rules = Stencil.of(problem)
        self.views = tuple(view.permute(0, 1, *(2 + i for i in order)) for view in views)
        self.w = problem.w.select(2, 0).permute(0, 1, *(2 + i for i in order))
        self.rules, self.rank = tuple(rules[i] for i in order), len(real)
        self.sliding, self.spacing = undilated(self.rules[0])
        read, own = members(problem.role, problem.k)
        self.members = (read, own, own)

    def stacks(self) -> Iterator[Stack]:
        if any(abs(s) * v.itemsize >= 2**31 for v in self.views for n, s in zip(v.shape[2:], v.strides[2:]) if n > 1):
            return
        for groups in 1, 2, 4, 8:
            accesses = [(view, groups * n) for view, n in zip(self.views, self.members)]
            fits = all(n * view.itemsize in (4, 8, 16) and view.vector(1) >= n for view, n in accesses)
            if fits and self.problem.groups % groups == 0:
                yield from (Stack._make((*size, groups)) for size in whole_periods(PATCHES[self.rank], self.rules))

    def lanes(self, stack: Stack) -> int:
        return _slab(self.problem.groups // stack.groups, stack.groups * self.views[0].itemsize)

    def work(self, stack: Stack) -> Work | None:
        problem, gpu, weight = self.problem, self.gpu, self.weight
        reaches = tuple(map(reach, (self.sliding, *self.rules[1:]), stack[:3]))
        (depth, *others), own = reaches, math.prod(stack[:3])
        pixels = len({i % depth.ins for *_, i in depth.terms}) * math.prod(len({m[2] for m in r.terms}) for r in others)
        held, outputs = stack.groups * problem.k * problem.taps, own * stack.groups * self.members[1]
        products = math.prod(len(r.terms) for r in reaches) * stack.groups * problem.k
        waiting = (depth.lag + 1) * outputs
        registers = register_limit(held + waiting + 2 * stack.groups + stack.columns + OTHER_REGISTERS)
        if registers is None or products > MOST_PRODUCTS or pixels > 64:
            return None

        sizes = [stack.groups * n * view.itemsize for view, n in zip(self.views, self.members)]
        queued = pixels * sizes[0] + own * sizes[-1] * (weight or len(sizes) > 2)
        fresh = min(pixels, math.prod(r.ins for r in reaches)) * sizes[0] + queued - pixels * sizes[0]
        resident = 2**16 // (registers * THREADS)
        room = int(0.75 * gpu.shared_bytes) // (resident * THREADS * queued)
        stages = max(min(1 + cdiv(IN_FLIGHT, resident * THREADS * fresh), room, 8), 2)
        shared = max(16 + stages * THREADS * queued, table_bytes(held) * weight)
        if (shared + 1024) * (2 if own > 2 else 1) > gpu.shared_bytes:  # a large patch must leave room for two blocks
            return None

        narrow = self.views[0].itemsize == 2
        instructions = 60 + products + pixels * (4.5 + narrow * sizes[0] / 2) + own * (4 + weight) + outputs * narrow
        instructions += (waiting - outputs) * (1 if weight else 0.5)
        return Work(
            sum(view.nbytes for view in self.views) * SLOWDOWN[sizes[0]],
            cycles=(instructions * 1.05, WARPS * (3 * queued + own * sizes[1]) / 4),
            halo=THREADS * (queued - fresh) * (1 if sizes[0] == 16 else 0.3),  # narrower copies are cached nearby
            fresh=THREADS * fresh,
            ahead=stages - 1,
            setup=300 + held * (6 + 4 * weight),
            partial=weight * 4 * held * self.lanes(stack),
            registers=registers,
            shared=(shared,),
        )

    def counts(self, stack: Stack, images: int) -> tuple[int, ...]:
        """Steps, rows and columns of patches, lanes, slabs, and blocks for each slab and chunk."""
        total, down, along = map(
            cdiv, self.views[1].shape[2:], (stack.planes * self.spacing, stack.rows, stack.columns)
        )
        lanes = self.lanes(stack)
        blocks = cdiv(cdiv(self.problem.batch, images) * down * along * lanes, THREADS)
        return total, down, along, lanes, cdiv(self.problem.groups // stack.groups, lanes), blocks

    def tiles(self, stack: Stack) -> list[Tile]:
        """A thread takes a chunk of one image, or several whole images."""
        work, batch, (total, *_, slabs, blocks) = self.work(stack), self.problem.batch, self.counts(stack, 1)
        if work is None or blocks * THREADS * self.spacing >= 2**31:
            return []
        depth = reach(self.sliding, stack.planes)
        lag = depth.lag * 0.7  # steps in the padding multiply nothing
        found = [
            (cost, 1, steps)
            for cost, steps in work.chunkings(self.gpu, blocks * slabs * self.spacing, total, lag, depth.overlap)
        ]
        for images in {cdiv(batch, cdiv(batch, n)) for n in IMAGES if n * total < 1024} - {1}:
            blocks = self.counts(stack, images)[-1]
            found.append(
                (work.time(self.gpu, blocks * slabs * self.spacing, images * (total + lag / 2), 0), images, total)
            )
        return [Tile(stack, work, *option) for option in sorted(found)[:LENGTHS_TIMED]]

    def image(self, i: int, stack: Stack) -> Image:
        view = self.views[i]
        batch, _, *strides = (s * view.itemsize * (n > 1) for n, s in zip(view.shape, view.strides))
        leads = [reach(rule, outs).lead * (i == 0) for rule, outs in zip(self.rules, stack)]
        pointer = Written(view) if i == 1 and not self.weight else view
        return Image(pointer, Wide(batch), tuple(strides), view.shape[2:], tuple(leads))

    def schedule(self, tile: Tile, planner: Planner[Gpu]) -> Schedule:
        problem, (stack, work, cost, images, steps), pdl = self.problem, tile, self.gpu.sm >= 90
        total, down, along, lanes, slabs, blocks = self.counts(stack, images)
        counts = map(divisor, (slabs, lanes, blocks, down, along))
        spread = Spread(problem.groups // stack.groups, problem.batch, images, steps, total, *counts)
        parts, stages, dtypes = (
            blocks * cdiv(total, steps) * self.spacing,
            work.ahead + 1,
            tuple(view.dtype for view in self.views),
        )
        arguments: dict[str, Any] = {"source": self.image(0, stack), "spread": spread, "PDL": pdl}
        arguments["P"] = slide(self.rules, stack, problem.role, problem.k, dtypes, stages)

        def launched(kernel: Any, **more: Any) -> Schedule:
            grid = (parts * slabs,)
            launch = Launch(kernel, grid, arguments | more, WARPS, 1, work.registers, work.shared[0], pdl=pdl)
            described = stack._asdict() | {"images": images, "steps": steps, "stages": stages}
            return Schedule(
                (launch,), cost, "threads slide over vectors of channels, the filter in registers", described
            )

        if self.weight:
            partials = partial_sums(problem, parts, (0, 2, 1))
            main = launched(depthwise_pixels_weight, dense=self.image(1, stack), partials=strided(partials, True))
            return summed(problem, main, partials, planner)
        return launched(
            depthwise_pixels,
            result=self.image(1, stack),
            residual=self.image(2, stack) if len(self.views) > 2 else None,
            w=strided(self.w),
            epilogue=epilogue_params(problem.epilogue._replace(residual=None), problem.dtype),
        )


def propose(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if problem.taps * problem.k > 256:
        return
    sliding = Sliding(problem, planner.device)
    stacks = filter(planner.allows, sliding.stacks())
    ranked = sorted((tile for stack in stacks for tile in sliding.tiles(stack)), key=lambda tile: tile.cost)
    for tile in planner.shortlist(ranked[:TIMED], lambda tile: tile.cost):
        yield planner.marked(sliding.schedule(tile, planner), tile.stack)
