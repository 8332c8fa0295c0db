"""Convolution with one channel and one filter in each group, with vectors across the groups."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...planning import Algorithm, Planner, Schedule
from ...problem import ITEMSIZE, Conv, accumulator, cdiv
from .boxes import Blocking, Box, Tasks
from .host import Host, Isa
from .indices import BATCH, CHANNEL, FILTER, GROUP, OUTS, TAPS, Indexed, Phase, Sweep, indexed, served
from .jit.language import Int, Rows, Variable, loop, minimum, when
from .jit.records import Many
from .launch import BYTES_PER_CYCLE, Launch, useful_threads
from .moves import Mover, mover
from .nests import Nest
from .sliding import slide
from .splitting import whole_or_split
from .staging import MOST_STAGED, Layout, Operand, Source, Target, sums_in_place

MOST_TAPS, MOST_ROWS = 32, 1024  # along W, which is unrolled, and of the other two axes together
STAGED_BYTES = 192 << 10
PIXELS = (BATCH, *OUTS)


class _Strip(NamedTuple):
    kernel: Int
    width: Int


class _Axis(NamedTuple):
    size: Int
    move: Int
    reach: Int
    period: Int
    tap_period: Int
    phases: Any  # each with its strips, widest first
    strides: tuple[Int, Int, Int]  # of the image, the filter and the outputs


class _Walk(NamedTuple):
    """Calls the sliding kernels for each line of a box."""

    axes: tuple[_Axis, _Axis, _Axis]
    batch_strides: tuple[Int, Int]
    size: Int  # of an element

    def _outputs(self, box: Box, axis: int) -> Iterator[tuple[Phase, Int, Int]]:
        """Each output of the box along an axis: its phase, its first tap's position in the image, and its offset."""
        (first, count), a = box[OUTS[axis]], self.axes[axis]
        for phase, _ in a.phases:
            for q in loop(minimum(first + count, phase.outs), first):
                yield phase, phase.start + q * a.move, (phase.first_out + q * a.period) * a.strides[2]

    def _taps(self, axis: int, phase: Phase, start: Int) -> Iterator[tuple[Int, Int]]:
        """The offsets, in the image and in the filter, of the taps that meet the image."""
        a = self.axes[axis]
        for j in loop(phase.taps):
            at = start + j * a.reach
            with when((at >= 0) & (at < a.size)):
                yield at * a.strides[0], (phase.first_tap + j * a.tap_period) * a.strides[1]

    def __call__(self, box: Box, origins: tuple[Int, Int, Int]) -> None:
        (group, groups), (first, count), rows = box[GROUP], box[BATCH], Rows.local(MOST_ROWS, 2)
        image, filter, outputs = (origin + group * self.size for origin in origins)
        for n in loop(first + count, first):
            for deep, front, plane in self._outputs(box, 0):
                for high, top, line in self._outputs(box, 1):
                    found = Variable(0)
                    for x_plane, w_plane in self._taps(0, deep, front):
                        for x_line, w_line in self._taps(1, high, top):
                            rows[found.value] = x_plane + x_line, w_plane + w_line
                            found.value += 1
                    x, y = image + n * self.batch_strides[0], outputs + n * self.batch_strides[1] + plane + line
                    self._line(box, x, filter, y, (rows.address, found.value, groups))

    def _line(self, box: Box, x: Int, w: Int, y: Int, rest: tuple[Int, ...]) -> None:
        (first, count), a = box[OUTS[2]], self.axes[2]
        x_step, w_step, y_step = a.strides
        for phase, strips in a.phases:
            q, end = Variable(first), minimum(first + count, phase.outs)
            for kernel, width in strips:
                tiles, column = (end - q.value) // width, phase.start + q.value * a.move
                with when(tiles > 0):
                    kernel(
                        x, w + phase.first_tap * w_step, y + (phase.first_out + q.value * a.period) * y_step,
                        x_step, w_step * a.tap_period, y_step * a.period, column, a.size, tiles, *rest,
                    )  # fmt: skip
                    q.value += tiles * width


class Job(NamedTuple):
    """A task is a box of the outputs."""

    image: Source
    filter: Source
    outputs: Target
    walk: _Walk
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
    walk: _Walk
    work: Tasks
    stages: tuple[Int, Int, Int]
    subtotal: Int  # how far past the sums it lies
    zero: Mover
    add: Mover
    one: Any = 1.0

    def tasks(self, numbers: Iterator[Int], scratch: Int) -> None:
        box, whole, size = Box(), Nest(), self.walk.size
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


def _widths(isa: Isa, sweep: Sweep) -> tuple[int, ...]:
    """Outputs to a tile. Networks' maps are mostly multiples of seven or of eight wide. A short filter waits on
    memory, where a narrow tile has fewer lines in flight."""
    short = sweep.taps <= 4
    if sweep.outs % 7 == 0 and not (short and sweep.outs > 14):
        return (14, 7, 1) if isa.registers == 32 else (7, 4, 1)
    return (16, 4, 1) if isa.registers == 32 and not short else (8, 4, 1)


def _walk(conv: Indexed, layouts: list[Layout], weight: bool, isa: Isa) -> _Walk:
    axes, dtype = [], layouts[1].dtype
    for axis, sweep in enumerate(conv.sweeps):
        phases = []
        for phase in sweep.phases:
            shape = phase.taps, sweep.move, sweep.reach
            widths = [n for n in _widths(isa, sweep) if n <= sweep.outs and axis == 2]
            phases.append((phase, Many([_Strip(slide(dtype, weight, n, *shape), n) for n in widths], _Strip(0, 0))))
        axes.append(_Axis(*sweep[:5], Many(phases), tuple(layout.strides[3 + axis] for layout in layouts)))  # type: ignore[call-arg,arg-type]
    return _Walk(tuple(axes), (layouts[0].strides[1], layouts[2].strides[1]), ITEMSIZE[dtype])  # type: ignore[arg-type]


def _schedule(conv: Indexed, weight: bool, host: Host, parts: int = 1, part_bytes: int = 0) -> Schedule | None:
    dtype = accumulator(conv.image.view.dtype)
    lanes, size, box = host.isa.lanes(dtype), ITEMSIZE[dtype], Blocking(conv.sizes)
    groups, taps = conv.sizes[GROUP], math.prod(conv.sizes[j] for j in TAPS)

    def direct(operand: Operand) -> bool:
        usable = operand.view.dtype == dtype if weight else sums_in_place(operand.view, conv.epilogue, dtype)
        whole = groups % lanes == 0 or (not weight and box.extents[GROUP] == groups > lanes)
        return usable and whole and operand.view.strides[0] == 1

    box.grains[GROUP], box.grains[OUTS[2]] = lanes, _widths(host.isa, conv.sweeps[2])[0]
    box.grow(TAPS, taps)
    side_by_side = conv.image.view.strides[0] == 1  # then whole pixels are read, in the order of memory
    box.grow([GROUP], min(max(STAGED_BYTES // (4 * taps * size), lanes), 1024) if side_by_side else lanes)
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
    walk, stages = _walk(conv, layouts, weight, host.isa), (0, x.nbytes + y.nbytes, x.nbytes)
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
    if problem.role != "weight":
        yield from filter(None, [_schedule(conv, False, host)])
        return

    def attempt(result: Operand, epilogue: Any, parts: int, part_bytes: int) -> Schedule | None:
        return _schedule(conv._replace(filter=result, epilogue=epilogue), True, host, parts, part_bytes)

    yield from whole_or_split(attempt, conv.filter, conv.epilogue, conv.filter.order(0), problem, planner)


DEPTHWISE = Algorithm("depthwise", Conv, propose)
