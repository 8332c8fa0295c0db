"""Convolution with one channel and one filter in each group, with vectors across the groups."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...planning import Algorithm, Planner, Schedule
from ...problem import ITEMSIZE, Conv, Epilogue, accumulator, cdiv
from .boxes import Blocking, Box, Tasks
from .host import Host
from .indices import BATCH, CHANNEL, FILTER, GROUP, OUTS, TAPS, Indexed, indexed, served
from .jit.language import Int, Variable
from .launch import BYTES_PER_CYCLE, Launch, useful_threads
from .lines import MOST_ROWS, Walk, tile_widths, walk_of
from .moves import Mover, mover
from .nests import Nest
from .splitting import whole_or_split
from .staging import MOST_STAGED, Layout, Operand, Source, Target, sums_in_place

MOST_TAPS = 96  # along W, which is unrolled
STAGED_BYTES = 192 << 10
FILTER_BYTES = 24 << 10  # of a box, which every tile reads again: half of L1
FEW_TAPS, MOST_GROUPS = 9, 1024  # so small a filter waits on memory instead, and gains from runs of a whole page
PIXELS = (BATCH, *OUTS)


class Job(NamedTuple):
    """A task is a box of the outputs."""

    image: Source
    filter: Source
    outputs: Target
    walk: Walk
    work: Tasks
    stages: tuple[Int, Int, Int]

    def tasks(self, numbers: Iterator[Int], scratch: Int) -> None:
        box, held = Box(), Variable(-1)
        x, w, y = (scratch + offset for offset in self.stages)
        box.place(self.work.sums, 0)
        for number in numbers:
            box.place(self.work.results, number)
            filter = self.filter.fetch(box, w, stale=held.value != box[GROUP][0])
            held.value, outputs = box[GROUP][0], self.outputs.origin(box, y)
            self.walk(box, (self.image.fetch(box, x), filter, outputs))
            self.outputs.finish(box, outputs)


class WeightJob(NamedTuple):
    """A task is some groups of the weight gradient. Each box of pixels makes a subtotal, to keep rounding small."""

    image: Source
    filter: Target
    outputs: Source
    walk: Walk
    work: Tasks
    stages: tuple[Int, Int, Int]
    subtotal: Int  # how far past the sums it lies
    zero: Mover
    add: Mover
    one: Any = 1.0

    def tasks(self, numbers: Iterator[Int], scratch: Int) -> None:
        box, whole, size = Box(), Nest(), self.walk.sizes[1]
        x, w, y = (scratch + offset for offset in self.stages)
        whole.append(self.subtotal // size, size, size)
        for number in numbers:
            _, shift, sums = self.work.start(box, number)
            target = self.filter.moved(shift)
            total = target.origin(box, w)
            self.zero(0, w, whole)
            for _ in sums:
                self.zero(0, w + self.subtotal, whole)
                self.walk(box, (self.image.fetch(box, x), total + self.subtotal, self.outputs.fetch(box, y)))
                self.add(w + self.subtotal, w, whole, self.one)
            target.finish(box, total)


def _crowded(conv: Indexed) -> bool:
    """Whether the image's pixels share so few of L1's sets that a copy repays: the filter's rows evict each other.

    Up to three rows, or where a stride leaves each element few uses, that costs less than the copy.
    """
    view, taps = conv.image.view, math.prod(conv.sizes[j] for j in TAPS)
    tall, uses = taps > 3 * conv.sizes[TAPS[2]], taps / math.prod(sweep.move for sweep in conv.sweeps)
    return tall and uses >= 4 and view.strides[5] * view.itemsize % (512 if taps >= 81 else 2048) == 0


def _schedule(conv: Indexed, weight: bool, host: Host, parts: int = 1, part_bytes: int = 0) -> Schedule | None:
    dtype = accumulator(conv.image.view.dtype)
    lanes, size, box = host.isa.lanes(dtype), ITEMSIZE[dtype], Blocking(conv.sizes)
    groups, taps = conv.sizes[GROUP], math.prod(conv.sizes[j] for j in TAPS)

    cheap = ("bfloat16", "float16") if host.isa.converts_float16 else ("bfloat16",)  # to convert in registers

    few = 1 < groups < lanes and host.isa.vector_bytes == 64  # only AVX-512's masks are free

    def direct(operand: Operand) -> bool:
        view = operand.view
        crowded = operand is conv.image and _crowded(conv)
        usable = view.dtype in (dtype, *cheap) and not crowded
        if operand is conv.outputs and not weight:
            usable = sums_in_place(view, conv.epilogue, dtype) or (view.dtype in cheap and conv.epilogue == Epilogue())
        whole = few or groups % lanes == 0 or box.extents[GROUP] == groups > lanes
        return usable and whole and view.strides[0] == 1

    box.grains[GROUP], box.grains[OUTS[2]] = lanes, tile_widths(host.isa, conv.sweeps[2])[0]
    box.grow(TAPS, taps)
    side_by_side = conv.image.view.strides[0] == 1  # then whole pixels are read, in the order of memory
    together = MOST_GROUPS if taps <= FEW_TAPS else max(FILTER_BYTES // (taps * size), lanes)
    box.grow([GROUP], together if side_by_side else lanes)
    box.limit(OUTS[2], max(STAGED_BYTES // (box.extents[GROUP] * size * conv.sizes[TAPS[1]]), 1))
    box.grow(PIXELS[:-1], max(STAGED_BYTES // (box.volume([GROUP, OUTS[2]]) * size), 4 * conv.sizes[TAPS[1]]))
    vectors = cdiv(groups, lanes) * math.prod(conv.sizes[i] for i in PIXELS)
    cycles = vectors * (0.6 * math.prod(conv.filter.view.shape[3:]) + 3)
    kept, summed = [GROUP, *PIXELS], [FILTER, CHANNEL, *TAPS]
    if weight:
        kept, summed = [GROUP, *summed], list(PIXELS)
        box.share(summed if parts > 1 else kept[:1], useful_threads(cycles, host.threads))
    else:
        box.share([*PIXELS, GROUP], useful_threads(cycles, host.threads))
    operands = conv.image, conv.filter, conv.outputs
    while True:
        layouts = [
            Layout.in_place(operand.view)
            if operand is not conv.filter and direct(operand)
            else Layout.staged(operand, box.extents, [1, 2, 3, 4, 5, 0], dtype, lanes, pitch=lanes)
            for operand in operands
        ]
        if max(layout.nbytes for layout in layouts) <= MOST_STAGED:
            break
        if not box.halve([BATCH, GROUP, *OUTS]):
            return None
    if box.boxes(summed) < parts:
        return None
    work = Tasks.of(box, kept, summed, parts, part_bytes)
    x, w, y = layouts
    cycles += box.boxes([GROUP, *PIXELS]) * (x.cycles + y.cycles + 500) + box.boxes([GROUP]) * w.cycles
    cycles += sum(operand.view.nbytes for operand in operands) / BYTES_PER_CYCLE
    walk, stages = walk_of(conv, layouts, weight, few, host.isa), (0, x.nbytes + y.nbytes, x.nbytes)
    image = Source.of(conv.image, x)
    job: Job | WeightJob
    if weight:
        zero, add = mover("zero", dtype, dtype), mover("add", dtype, dtype)
        filter, outputs = Target.of(conv.filter, w, conv.epilogue), Source.of(conv.outputs, y)
        job = WeightJob(image, filter, outputs, walk, work, stages, w.nbytes, zero, add)
    else:
        job = Job(image, Source.of(conv.filter, w), Target.of(conv.outputs, y, conv.epilogue), walk, work, stages)
    result = conv.filter if weight else conv.outputs
    reads = *(operand.view for operand in operands if operand is not result), *conv.epilogue.views
    launch = Launch.of(job, work.count, x.nbytes + y.nbytes + 2 * w.nbytes, cycles, reads, result.view, "depthwise")
    tiles = {"width": box.grains[OUTS[2]], "lanes": lanes, "box": f"{box.extents[GROUP]}x{box.volume(PIXELS)}"}
    return Schedule((launch,), launch.cost(host), "one channel a group: vectors across the groups", tiles)


def propose(problem: Conv, planner: Planner[Host]) -> Iterator[Schedule]:
    *_, depth, height, width = problem.w.shape
    if not served(problem) or problem.c * problem.k > 1 or width > MOST_TAPS or depth * height > MOST_ROWS:
        return
    conv, host = indexed(problem), planner.device
    if problem.role != "wgrad":
        yield from filter(None, [_schedule(conv, False, host)])
        return

    def attempt(result: Operand, epilogue: Any, parts: int, part_bytes: int) -> Schedule | None:
        return _schedule(conv._replace(filter=result, epilogue=epilogue), True, host, parts, part_bytes)

    yield from whole_or_split(attempt, conv.filter, conv.epilogue, conv.filter.order(0), problem, planner)


DEPTHWISE = Algorithm("depthwise", Conv, propose)
