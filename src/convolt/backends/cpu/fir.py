"""One filter over one channel. A register tile is a strip of one output row, and vectors run along it.

Both operands are read where they lie. Taps that are a whole vector apart meet the same input vectors, so a long row of
the filter takes them together and needs one load for two multiply-adds. No tap is ever multiplied by padding.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...planning import Algorithm, Planner, Schedule
from ...planning.fir import is_fir
from ...problem import ITEMSIZE, Conv, cdiv, round_up
from .host import Host
from .jit.language import I32, Int, Value, Variable, either, isa, loop, maximum, minimum, repeat, select
from .jit.records import Address
from .jit.vectors import broadcast, constant, first_lanes, fma, integers, read, splat, vector, write
from .launch import BYTES_PER_CYCLE, Launch

STRIP = 8  # vectors: two multipliers with a latency of four need eight sums in flight
EDGE_STRIP = 4  # vectors, where windows pass the ends of the row and every load has a mask
SHARED_TAPS = 4  # that share their loads
SUBTOTAL_TAPS = 256  # a long sum is made of subtotals, which keeps its rounding error small
TASK_CYCLES = 60_000


class _Axis(NamedTuple):
    size: Int
    out: Int
    taps: Int
    before: Int
    x_stride: Int  # bytes
    w_stride: Int
    y_stride: Int

    def meeting(self, first: Value, count: Int = 1) -> tuple[Value, Value]:
        """The range of the taps that meet the input for some of `count` outputs from `first` on."""
        return maximum(self.before - first - (count - 1), 0), minimum(self.size + self.before - first, self.taps)


class _Row(NamedTuple):
    """One row of outputs: the operands' origins, and the row's place along the first two axes."""

    dtype: str
    axes: tuple[_Axis, _Axis, _Axis]
    x: Value
    w: Value
    y: Value
    place: tuple[Value, Value]

    def operand_rows(self) -> Iterator[tuple[Value, Value]]:
        """The address of each row of the input that counts, and of the filter's row for it."""
        (deep, high, _), (d, h) = self.axes, self.place
        for t in loop(*deep.meeting(d)[::-1]):
            for r in loop(*high.meeting(h)[::-1]):
                x = self.x + (d + t - deep.before) * deep.x_stride + (h + r - high.before) * high.x_stride
                yield x, self.w + t * deep.w_stride + r * high.w_stride

    def strip(self, first: Value, stop: Value, inside: bool) -> Int:
        """Write one strip of outputs from `first` on, and none from `stop` on. Returns its width."""
        dtype, wide, kind = self.dtype, self.axes[2], vector(self.dtype)
        size, lanes, count = ITEMSIZE[dtype], kind.count, STRIP if inside else EDGE_STRIP
        totals = [Variable(constant(0, kind)) for _ in range(count)]
        low, high = wide.meeting(first, count * lanes)
        for x, w in self.operand_rows():
            for begin in loop(high, low, SUBTOTAL_TAPS):
                sums, end = [Variable(constant(0, kind)) for _ in totals], minimum(begin + SUBTOTAL_TAPS, high)
                (self.add_inside if inside else self.add_edge)(sums, x, w, first - wide.before, begin, end)
                for total, subtotal in zip(totals, sums):
                    total.value += subtotal.value
        for i, total in enumerate(totals):
            mask = None if inside else first_lanes(stop - first - i * lanes, lanes)
            write(self.y + (first + i * lanes) * size, dtype, total.value, mask)
        return count * lanes

    def add_inside(self, sums: list[Variable], x: Value, w: Value, column: Value, begin: Value, end: Value) -> None:
        dtype, kind, w_stride = self.dtype, vector(self.dtype), self.axes[2].w_stride
        size, lanes, tap = ITEMSIZE[dtype], kind.count, Variable(begin)

        def add(first_tap: Value, taps: int) -> None:
            weights = [broadcast(w + (first_tap + t * lanes) * w_stride, dtype, kind) for t in range(taps)]
            start = x + (column + first_tap) * size
            for j in range(len(sums) + taps - 1):
                values = read(start + j * lanes * size, dtype, kind)
                for t, weight in enumerate(weights):
                    if 0 <= j - t < len(sums):
                        sums[j - t].value = fma(values, weight, sums[j - t].value)

        for taps in SHARED_TAPS, SHARED_TAPS // 2:
            with repeat(lambda: tap.value + taps * lanes <= end):  # noqa: B023 (called at once)
                for first_tap in loop(tap.value + lanes, tap.value):
                    add(first_tap, taps)
                tap.value += taps * lanes
        for first_tap in loop(end, tap.value):
            add(first_tap, 1)

    def add_edge(self, sums: list[Variable], x: Value, w: Value, column: Value, begin: Value, end: Value) -> None:
        dtype, wide, kind = self.dtype, self.axes[2], vector(self.dtype)
        size, lanes = ITEMSIZE[dtype], kind.count
        limit = splat(wide.size.cast("trunc", I32), lanes)
        for tap in loop(end, begin):
            weight, start = broadcast(w + tap * wide.w_stride, dtype, kind), x + (column + tap) * size
            columns = splat((column + tap).cast("trunc", I32), lanes)
            for i, acc in enumerate(sums):
                real = (columns + Value(integers(32, lanes)(list(range(i * lanes, (i + 1) * lanes))))).below(limit)
                values = read(start + i * lanes * size, dtype, kind, real)
                acc.value = select(real, fma(values, weight, acc.value), acc.value)


class Job(NamedTuple):
    """A piece is a run of `piece` outputs of one row, and a task is `task_pieces` pieces that follow one another."""

    x: Int
    w: Int
    y: Int
    axes: tuple[_Axis, _Axis, _Axis]
    batch_strides: tuple[Int, Int]
    piece: Int
    row_pieces: Int
    task_pieces: Int
    pieces: Int

    def run(self, dtype: str, numbers: Iterator[Value]) -> None:
        deep, high, wide = self.axes
        width = STRIP * isa().lanes(dtype)
        for task in numbers:
            for piece in loop(minimum((task + 1) * self.task_pieces, self.pieces), task * self.task_pieces):
                line, first = piece // self.row_pieces, Variable(piece % self.row_pieces * self.piece)
                n, d, h = line // high.out // deep.out, line // high.out % deep.out, line % high.out
                y = self.y + n * self.batch_strides[1] + d * deep.y_stride + h * high.y_stride
                row = _Row(dtype, self.axes, self.x + n * self.batch_strides[0], self.w, y, (d, h))
                stop = minimum(first.value + self.piece, wide.out)
                inner_stop = minimum(stop, wide.size + wide.before - wide.taps + 1)
                with repeat(lambda: first.value < stop):  # noqa: B023 (called at once)
                    for inside in either((first.value >= wide.before) & (first.value + width <= inner_stop)):
                        first.value += row.strip(first.value, stop, inside)


class Job32(Job):
    def tasks(self, numbers: Iterator[Value], scratch: Int) -> None:
        self.run("float32", numbers)


class Job64(Job):
    def tasks(self, numbers: Iterator[Value], scratch: Int) -> None:
        self.run("float64", numbers)


def _row_cycles(problem: Conv, lanes: int) -> float:
    """An unaligned load takes a cycle, and one with a mask a third more."""
    (deep, high, wide), width = problem.axes, STRIP * lanes
    inner = max(min(wide.out, wide.size + wide.before - wide.taps + 1) - round_up(max(wide.before, 0), width // 2), 0)
    inner -= inner % width
    edge = round_up(wide.out - inner, EDGE_STRIP * lanes)
    loads = inner * (0.6 if wide.taps >= SHARED_TAPS * lanes else 1) + 1.35 * edge
    rows = min(deep.taps, deep.size) * min(high.taps, high.size)
    return 30 + loads / lanes * rows * (min(wide.taps, wide.size + width) + 2)


def propose(problem: Conv, planner: Planner[Host]) -> Iterator[Schedule]:
    if not is_fir(problem):
        return
    x, w, y, size = problem.x, problem.w, problem.y, problem.x.itemsize
    lanes, (*outer, wide) = planner.device.isa.lanes(problem.dtype), problem.axes
    axes = tuple(
        _Axis(a.size, a.out, a.taps, a.before, *(view.strides[i] * size for view in (x, w, y)))
        for i, a in enumerate(problem.axes, -3)
    )
    row_cycles = _row_cycles(problem, lanes) + 2 * wide.out * size / BYTES_PER_CYCLE
    rows = problem.batch * math.prod(axis.out for axis in outer)
    piece = round_up(cdiv(wide.out, math.ceil(row_cycles / TASK_CYCLES)), STRIP * lanes)
    row_pieces, task_pieces = cdiv(wide.out, piece), max(int(TASK_CYCLES / row_cycles), 1)
    counts = piece, row_pieces, task_pieces, rows * row_pieces
    kind: Any = Job64 if problem.dtype == "float64" else Job32
    job = kind(*map(Address.of, (x, w, y)), axes, (x.strides[0] * size, y.strides[0] * size), *counts)
    launch = Launch.of(job, cdiv(job.pieces, task_pieces), 0, rows * row_cycles, (x, w), y, "fir")
    yield Schedule((launch,), launch.cost(planner.device), "one filter over one channel", {"strip": STRIP * lanes})


FIR = Algorithm("fir", Conv, propose, when="asked")
