"""Every `Gather`, as moves of strided boxes.

A source axis is *plain* if its coordinate is always a whole number in range: it only adds to the indices' strides. The
indices that reach other axes are *checked* one value at a time, and the longest is cut into runs that are strided
again. Each run moves with all the unchecked indices at once. A factor is one number for a run, so the indices that it
follows are checked too.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...planning import Algorithm, Planner, Schedule
from ...problem import Gather, View, accumulator
from .boxes import Blocking, Box
from .host import Host
from .jit.language import Int, Rows, Variable, either, loop, maximum, minimum, repeat, select, when
from .jit.records import Address, Many
from .launch import BYTES_PER_CYCLE, Launch, useful_threads
from .moves import Mover, mover
from .nests import DEEPEST, Nest
from .staging import Layout, Operand, Span, Target, sums_in_place

BOX_ELEMENTS = 32 << 10
SUM_TERMS = 1024  # longer sums are made of subtotals of so many terms, which keeps their rounding error small
RUN_CYCLES = 110  # to find a run, mostly in divisions
ELEMENT_CYCLES = 1  # more, where runs cannot follow the result's contiguous axis and so move one element at a time
_MODES = "zeros", "replicate", "reflect", "circular"  # the last two fold each element to another place


class _Coordinate(NamedTuple):
    """A source axis that is not plain."""

    steps: Any
    start: Int
    divisor: Int
    size: Int
    stride: Int
    mode: Int


class _Index(NamedTuple):
    checked: Int
    read_step: Int  # over the plain axes
    write_step: Int
    factor_step: Int


class Job(NamedTuple):
    source: Int
    indices: Any
    coordinates: Any
    multiplies: Int
    factor: Int
    line: Int  # the checked index that is cut into runs
    period: Int  # of the line's values that the divisors let through
    result: Target
    results: Any
    sums: Any
    sum_boxes: Int
    clears: Int
    subtotal: Int  # how far past the sums their subtotals lie
    move: Mover
    zero: Mover
    add: Mover
    widen: Mover  # of the factor, to the float64 by which `move` scales
    one: Any = 1.0

    def tasks(self, numbers: Iterator[Int], scratch: Int) -> None:
        box = Box()
        for number in numbers:
            box.place(self.results, number)
            origin = self.result.origin(box, scratch)
            whole, corner = Nest(), Variable(origin)
            for cut in self.results:
                (first, count), step = box[cut.loop], self.indices[cut.loop].write_step
                whole.append(count, step, step)
                corner.value += first * step
            with when(self.clears != 0):
                self.zero(0, corner.value, whole)
            for s in loop(self.sum_boxes):
                box.place(self.sums, s)
                apart = select(s > 0, self.subtotal, 0)
                with when(s > 0):
                    self.zero(0, corner.value + apart, whole)
                self._gather(box, origin + apart)
                with when(s > 0):
                    self.add(corner.value + apart, corner.value, whole, self.one)
            self.result.finish(box, origin)

    def _gather(self, box: Box, origin: Int) -> None:
        values, unchecked, points = Rows.local(DEEPEST, 1), Nest(), Variable(1)
        for i in loop(self.indices.count):
            checked, *steps, _ = self.indices[i]
            unchecked.append(select(checked != 0, 1, box[i][1]), *steps)
            points.value *= select((checked != 0) & (i != self.line), box[i][1], 1)
        scale, factor_at = Rows.local(1, 1), Variable(0)
        scale[0] = [self.one]
        for point in loop(points.value):
            factor_at.value = self.factor
            left, read_at, write_at = Variable(point), Variable(self.source), Variable(origin)
            for i in loop(self.indices.count):
                (first, count), index = box[i], self.indices[i]
                values[i] = [first]
                with when((index.checked != 0) & (i != self.line)):
                    values[i] = [first + left.value % count]
                    left.value //= count
                read_at.value += values[i][0] * index.read_step
                write_at.value += values[i][0] * index.write_step
                factor_at.value += values[i][0] * index.factor_step
            with when(self.multiplies != 0):
                self.widen(factor_at.value, scale.address, Nest())
            with when(self.coordinates.count == 0):
                self.move(read_at.value, write_at.value, unchecked, scale[0][0])
            with when(self.coordinates.count != 0):
                self._runs(box[self.line][1], values, unchecked, read_at.value, write_at.value, scale[0][0])

    def _runs(self, count: Int, values: Rows, nest: Nest, read_at: Int, write_at: Int, scale: Int) -> None:
        """Move each run of the line's values whose elements exist and lie evenly apart."""
        starts, line = Rows.local(DEEPEST, 2), self.indices[self.line]
        for residue in loop(minimum(self.period, count)):
            remainders = Variable(0)
            for c in loop(self.coordinates.count):
                steps, start, divisor, *_ = self.coordinates[c]
                at = Variable(start + residue * steps[self.line])
                for i in loop(self.indices.count):
                    at.value += values[i][0] * steps[i]
                remainders.value |= at.value % divisor
                starts[c] = at.value // divisor, steps[self.line] * self.period // divisor
            done, total = Variable(0), select(remainders.value == 0, (count - residue - 1) // self.period + 1, 0)
            with repeat(lambda: done.value < total):  # noqa: B023 (traced at once)
                exists, offset, step, length = self._run(starts, done.value, total - done.value)
                with when(exists):
                    i = residue + done.value * self.period
                    nest.rows[self.line] = length, step + line.read_step * self.period, line.write_step * self.period
                    self.move(read_at + offset + i * line.read_step, write_at + i * line.write_step, nest, scale)
                done.value += length

    def _run(self, starts: Rows, done: Int, most: Int) -> tuple[Int, Int, Int, Int]:
        """The run from here: whether its elements exist, its offset and step on these axes, and its length."""
        missing, offset, step, length = Variable(0), Variable(0), Variable(0), Variable(most)
        for c in loop(self.coordinates.count):
            (start, slope), (*_, size, stride, mode) = starts[c], self.coordinates[c]
            at = start + done * slope
            ahead = select(slope > 0, at, size - 1 - at)  # counted from the end by which the line enters
            edge = select(ahead < 0, 0, size)
            with when((slope != 0) & (ahead < size)):
                length.value = minimum(length.value, (edge - ahead - 1) // abs(slope) + 1)
            for inside in either(at.below(size)):
                if inside:
                    offset.value += at * stride
                    step.value += slope * stride
                    continue
                reflected = size - 1 - abs(size - 1 - abs(at) % maximum(2 * size - 2, 1))
                replicated, wrapped = select(at < 0, 0, size - 1), (at % size + size) % size
                folded = select(mode == _MODES.index("reflect"), reflected, wrapped)
                offset.value += select(mode == _MODES.index("replicate"), replicated, folded) * stride
                missing.value |= select(mode == _MODES.index("zeros"), 1, 0)
                length.value = select((mode >= _MODES.index("reflect")) & (slope != 0), 1, length.value)
        return missing.value == 0, offset.value, step.value, length.value


def _sorted_axes(problem: Gather, sizes: tuple[int, ...]) -> tuple[View | None, list[_Coordinate]]:
    """The source's plain axes as a view over the loop indices, and its other axes."""
    source, strides, shift, coordinates = problem.source, [0] * len(sizes), 0, []
    if source is None:
        return None, []
    for (steps, start, divisor, mode), size, stride in zip(problem.indices, source.shape, source.strides):
        steps = (0, *(s if n > 1 else 0 for s, n in zip(steps, sizes[1:])), *[0] * len(sizes))[: len(sizes)]
        low, high = (start + sum(pick(s * (n - 1), 0) for s, n in zip(steps, sizes)) for pick in (min, max))
        if divisor == 1 and low >= 0 and high < size:
            strides, shift = [s + step * stride for s, step in zip(strides, steps)], shift + start * stride
        else:
            step = stride * source.itemsize
            coordinates.append(_Coordinate(Many(steps), start, divisor, size, step, _MODES.index(mode)))
    return source.restrided(sizes, strides, shift), coordinates


def _blocking(source: View | None, result: Operand, sizes: tuple[int, ...], threads: int) -> Blocking:
    box, kept = Blocking(sizes), result.order()
    summed = [i for i in range(len(sizes)) if i not in kept]
    if source:
        summed.sort(key=lambda i: -abs(source.strides[i]))
        nearest = min(
            (i for i in range(len(sizes)) if sizes[i] > 1), key=lambda i: abs(source.strides[i]) or 2**62, default=0
        )
        box.grains[nearest] = 16 if nearest in kept else 16 * SUM_TERMS  # a reduction along vectors has many subtotals
    box.grains[kept[-1]] = max(box.grains[kept[-1]], 16)
    box.extents = list(map(min, box.grains, sizes))
    box.grow(summed, SUM_TERMS)
    box.grow(kept, BOX_ELEMENTS)
    box.share(kept, threads)
    return box


def propose(problem: Gather, planner: Planner[Host]) -> Iterator[Schedule]:
    host, epilogue = planner.device, problem.epilogue.map(lambda view: view.insert(0, 1))
    view = problem.result.insert(0, 1)  # so that there is always an axis
    result, sizes = Operand(view, tuple(map(Span, range(len(view.shape))))), (*view.shape, *problem.over)
    source, coordinates = _sorted_axes(problem if all(sizes) else problem._replace(source=None), sizes)
    sizes = sizes if source else view.shape
    kept, summed = result.order(), list(range(len(view.shape), len(sizes)))
    factor = problem.factor.insert(0, 1) if source and problem.factor else None
    sums = math.prod(sizes) > view.size or bool(factor)
    cycles = 2000 + problem.bytes / BYTES_PER_CYCLE + math.prod(sizes) * (0.8 if coordinates else 0.15)
    box = _blocking(source, result, sizes, useful_threads(cycles, host.threads))

    wide = "float64" if source and source.dtype == "float64" else accumulator(view.dtype)
    only_moves = not sums and epilogue == type(epilogue)()
    if only_moves or (not sums and sums_in_place(view, epilogue, wide)):
        layout = Layout.in_place(view)
    else:
        layout = Layout.staged(result, box.extents, kept, wide, host.isa.lanes(wide))
    checked = [any(c.steps.items[i] for c in coordinates) for i in range(len(sizes))]
    factor_steps = Layout.in_place(factor).strides if factor else [0] * len(sizes)
    line = max(range(len(sizes)), key=lambda i: box.extents[i] if checked[i] and not factor_steps[i] else -i)
    checked = [bool(own or step) for own, step in zip(checked, factor_steps)]
    checked[line] = bool(coordinates)
    period = min(math.lcm(*(c.divisor // math.gcd(c.divisor, c.steps.items[line]) for c in coordinates)), sizes[line])
    runs = period * math.prod(n if checked[i] and i != line else box.boxes([i]) for i, n in enumerate(sizes))
    inner = next((i for i in reversed(kept) if sizes[i] > 1), line)
    singly = sizes[inner] <= 2 or (checked[inner] and (inner != line or period > 1))
    cycles += RUN_CYCLES * runs + ELEMENT_CYCLES * math.prod(sizes) * singly
    read_steps = Layout.in_place(source).strides if source else [0] * len(sizes)
    write_steps = layout.steps(result, len(sizes))
    dtype, sum_boxes = layout.dtype, box.boxes(summed) if source else 0
    zero = mover("zero", dtype, dtype)
    job = Job(
        Address.of(source) if source else Address(),
        Many(list(map(_Index, checked, read_steps, write_steps, factor_steps))),
        Many(coordinates, like=_Coordinate(Many([0]), 0, 0, 0, 0, 0)),
        factor is not None,
        Address.of(factor) if factor else Address(),
        line,
        period,
        Target.of(result, layout, epilogue),
        box.grid(kept),
        box.grid(summed),
        sum_boxes,
        sums or not source or any(c.divisor > 1 or c.mode == _MODES.index("zeros") for c in coordinates),
        layout.nbytes,
        mover("add" if sums else "copy", source.dtype, dtype, turns=True) if source else zero,
        zero,
        mover("add", dtype, dtype) if sum_boxes > 1 else zero,
        mover("copy", factor.dtype, "float64") if factor else zero,
    )
    reads = [*filter(None, (source, factor)), *epilogue.views]
    text = "fill" if not source else "sum" if sums else "copy"
    launch = Launch.of(job, box.boxes(kept), 2 * layout.nbytes, cycles, reads, view, f"{text} into {view.buffer.name}")
    yield Schedule((launch,), launch.cost(host), "strided moves, a box at a time", {"box": box.volume(kept)})


GATHER = Algorithm("gather", Gather, propose)
