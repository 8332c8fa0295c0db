"""Chooses patches for the `pixels` kernels, and turns them into launches."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....planning import Planner, Schedule
from ....problem import Conv, cdiv, round_up, temporary
from ..device import Gpu
from ..epilogue import finishing, strided
from ..launch import Launch, Wide, Written
from ..portable.tiling import divisor
from .finals import summed
from .pixels import Image, Spread, depthwise_pixels, depthwise_pixels_weight
from .stencil import Stencil, reach
from .sums import table_bytes
from .timing import MOST_PRODUCTS, THREADS, TIMED, WARPS, Work, register_limit
from .vectors import Stack, members, slide

PATCHES = {  # planes, rows and columns, by the number of spatial axes
    1: [(planes, 1, 1) for planes in (2, 4, 8)],
    2: list(itertools.product((1, 2), (1,), (1, 2, 4, 7))),
    3: [(1, 1, 1), (1, 1, 2), (1, 1, 4), (1, 1, 7), (1, 2, 2), (1, 2, 4), (1, 2, 7), (1, 4, 4)],
}
OTHER_REGISTERS = 50  # for addresses and counters
IN_FLIGHT = 56 * 1024  # bytes for each multiprocessor, not counting halos
SECTOR = 32


class Tile(NamedTuple):
    stack: Stack
    stages: int
    spread: Spread
    work: Work
    cost: float


class Sliding:
    """A problem with its spatial axes reordered, so that the outermost real one is first and the innermost is last."""

    def __init__(self, problem: Conv, gpu: Gpu) -> None:
        self.problem, self.gpu, self.weight = problem, gpu, problem.role == "weight"
        real = [i for i, axis in enumerate(problem.axes) if max(axis[:3]) > 1] or [2]
        order = [real[0], *(i for i in range(3) if i not in real), *real[1:]]
        source, dense, rules = Stencil.of(problem)
        views = (source, dense, *filter(None, [not self.weight and problem.epilogue.residual]))
        self.views = tuple(view.permute(0, 1, *(2 + i for i in order)) for view in views)
        self.w = problem.w.select(2, 0).permute(0, 1, *(2 + i for i in order))
        self.rules, self.rank = tuple(rules[i] for i in order), len(real)
        read, own = members(problem.role, problem.k)
        self.members = (read, own, own)

    def stacks(self) -> Iterator[Stack]:
        if any(abs(s) * v.itemsize >= 2**31 for v in self.views for n, s in zip(v.shape[2:], v.strides[2:]) if n > 1):
            return
        for groups in 1, 2, 4, 8:
            accesses = [(view, groups * n) for view, n in zip(self.views, self.members)]
            fits = all(n * view.itemsize in (4, 8, 16) and view.vector(1) >= n for view, n in accesses)
            if fits and self.problem.groups % groups == 0:
                sizes = PATCHES[self.rank]
                whole = {tuple(round_up(n, rule.period) for n, rule in zip(size, self.rules)) for size in sizes}
                whole |= {tuple(n * rule.period for n, rule in zip(size, self.rules)) for size in sizes}
                yield from (Stack(planes, rows, columns, groups) for planes, rows, columns in sorted(whole))

    def lanes(self, stack: Stack) -> int:
        """The width of a slab: whole sectors, and few enough that a block holds neighbouring patches."""
        vectors, nbytes = self.problem.groups // stack.groups, stack.groups * self.views[0].itemsize
        if vectors <= 40:
            return vectors
        widths = range(max(SECTOR // nbytes, 8), 65, SECTOR // nbytes)
        return min(widths, key=lambda n: round_up(vectors, n) * (1 + 8 / (n * nbytes) + n / 1024 + 0.05 * (n % 8 > 0)))

    def tile(self, stack: Stack) -> Tile | None:
        problem, gpu, weight = self.problem, self.gpu, self.weight
        reaches = tuple(map(reach, self.rules, stack[:3]))
        (depth, *others), own = reaches, math.prod(stack[:3])
        pixels = len({i % depth.ins for *_, i in depth.terms}) * math.prod(len({m[2] for m in r.terms}) for r in others)
        held, outputs = stack.groups * problem.k * problem.taps, own * stack.groups * self.members[1]
        products = math.prod(len(r.terms) for r in reaches) * stack.groups * problem.k
        waiting = len({(i // depth.ins, o) for o, _, i in depth.terms}) * outputs // stack.planes
        waiting = max(waiting, outputs * min(depth.lag + 1, 2))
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
        if shared > gpu.shared_bytes - 1024:
            return None

        narrow = self.views[0].itemsize == 2
        instructions = 45 + products + pixels * (4 + narrow * sizes[0] / 2) + own * (3 + weight) + outputs * narrow
        instructions += (waiting - outputs) * (1 if weight else 0.3)
        banks = WARPS * (3 * queued + own * sizes[1]) / 4
        vectors, lanes = problem.groups // stack.groups, self.lanes(stack)
        total, down, along = (cdiv(n, r.outs) for n, r in zip(self.views[1].shape[2:], reaches))
        slabs, options = cdiv(vectors, lanes), []
        for images in {cdiv(problem.batch, groups) for groups in (problem.batch, 64, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1)}:
            blocks = cdiv(cdiv(problem.batch, images) * down * along * lanes, THREADS)
            needed = sum(view.nbytes for view in self.views) / (blocks * slabs * total)
            work = Work(
                blocks * slabs,
                total,
                depth.lag * 0.6,  # steps in the padding multiply nothing
                (instructions * 1.1 * images, banks * images),
                needed + 0.1 * THREADS * (queued - fresh) * images,
                200 + held * (8 + 4 * weight),
                registers,
                shared,
                weight * 4 * held * lanes,
                (stages - 1) / images,
            )
            cost, steps = work.chunked(gpu)
            spread = Spread(
                vectors,
                *map(divisor, (slabs, lanes, blocks)),
                problem.batch,
                images,
                divisor(down),
                divisor(along),
                steps,
                total,
            )
            if blocks * THREADS < 2**31 and images * (steps + depth.lag) < 2**31:
                options.append(Tile(stack, stages, spread, work, cost))
        return min(options, key=lambda tile: tile.cost, default=None)

    def image(self, i: int, stack: Stack) -> Image:
        view = self.views[i]
        batch, _, *strides = (s * view.itemsize * (n > 1) for n, s in zip(view.shape, view.strides))
        leads = [reach(rule, outs).lead * (i == 0) for rule, outs in zip(self.rules, stack)]
        pointer = Written(view) if i == 1 and not self.weight else view
        return Image(pointer, Wide(batch), *strides, *view.shape[2:], *leads)

    def schedule(self, tile: Tile, planner: Planner[Gpu]) -> Schedule:
        problem, (stack, stages, spread, work, cost), waits = self.problem, tile, self.gpu.sm >= 90
        parts, dtypes = spread.blocks.size * cdiv(spread.total, spread.steps), tuple(view.dtype for view in self.views)
        arguments: dict[str, Any] = {"source": self.image(0, stack), "spread": spread, "WAITS": waits}
        arguments["P"] = slide(self.rules, stack, problem.role, problem.k, dtypes, stages)

        def launched(kernel: Any, **more: Any) -> Schedule:
            grid = (parts * spread.slabs.size,)
            launch = Launch(kernel, grid, arguments | more, WARPS, 1, work.registers, work.shared, waits=waits)
            described = stack._asdict() | {"images": spread.images, "steps": spread.steps, "stages": stages}
            return Schedule(
                (launch,), cost, "threads slide over vectors of channels, the filter in registers", described
            )

        if self.weight:
            partials = temporary("partials", (parts, self.views[1].shape[1], problem.taps), "float32", (0, 2, 1))
            main = launched(depthwise_pixels_weight, dense=self.image(1, stack), partials=strided(partials, True))
            return summed(problem, main, partials, planner)
        return launched(
            depthwise_pixels,
            result=self.image(1, stack),
            residual=self.image(2, stack) if len(self.views) > 2 else None,
            w=strided(self.w),
            how=finishing(problem.epilogue._replace(residual=None), problem.dtype),
        )


def propose(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if problem.taps * problem.k > 256:
        return
    sliding = Sliding(problem, planner.device)
    ranked = sorted(filter(None, map(sliding.tile, sliding.stacks())), key=lambda tile: tile.cost)
    for tile in planner.shortlist(ranked[:TIMED], lambda tile: tile.cost):
        yield sliding.schedule(tile, planner)
