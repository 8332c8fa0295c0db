"""The part of an array that a box touches: used where it lies, or staged in a thread's scratch memory.

Staging converts to the accumulator type, changes the layout and writes the zeros of padding, all in cache. Either way a
kernel gets an origin, from which the array's own coordinates and the stage's strides lead to each element.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...problem import ITEMSIZE, Epilogue, View, round_up
from .boxes import Box
from .jit.language import Int, Rows, Value, Variable, loop, maximum, minimum, select, when
from .jit.records import Address, Many
from .moves import Mover, halves, mover
from .nests import DEEPEST, Nest

LINE = 64  # bytes of cache
PAGE, CROWDED = 4096, 4  # lines whole pages apart share one set of L1, and take this much longer to transpose
SCAN = 0.1  # cycles for each pair, to find the least exponent
MOST_STAGED = 2 << 20  # bytes of one operand


class Span(NamedTuple):
    """An axis's coordinate is index i * `by_i` + index j * `by_j` + something from `low` to `high`.

    With `padded`, coordinates outside the array are staged as zeros; without, nothing reads them.
    """

    i: Int
    by_i: Int = 1
    j: Int = 0
    by_j: Int = 0
    low: Int = 0
    high: Int = 0
    padded: Int = False


class Partner(NamedTuple):
    """Makes each bfloat16 element the first half of a pair, whose second lies `distance` elements further in memory.

    That one exists for the coordinates of `axis` from `low` to `high`. A half that does not exist is staged as zero.
    """

    axis: int
    distance: int
    low: int
    high: int


class Operand(NamedTuple):
    view: View
    spans: tuple[Span, ...]
    partner: Partner | None = None

    @property
    def unit(self) -> int:
        """The stride of a contiguous axis: two where pairs lie ready in memory, and are moved as 32-bit words."""
        partner = self.partner
        return 2 if partner and partner.distance == 1 and self.view.strides[partner.axis] == 2 else 1

    def lies_as(self, dtype: str) -> bool:
        """Whether a kernel that works in this type could use the array itself."""
        if self.partner:
            return self.unit == 2 and self.partner.high == self.view.shape[self.partner.axis] and not self.padded
        return self.view.dtype == dtype and not self.padded

    @property
    def padded(self) -> bool:
        return any(span.padded for span in self.spans)

    def window(self, extents: Sequence[int]) -> list[int]:
        """The most coordinates along each axis that a box of these extents touches."""
        reaches = ((extents[s.i] - 1) * s.by_i + (extents[s.j] - 1) * s.by_j + s.high - s.low + 1 for s in self.spans)
        return [n if s.padded else min(n, size) for n, s, size in zip(reaches, self.spans, self.view.shape)]

    def order(self, *innermost: int) -> list[int]:
        """The axes as they lie in memory, outermost first, but ending with these."""
        rest = (axis for axis in range(len(self.spans)) if axis not in innermost)
        return [*sorted(rest, key=lambda axis: -abs(self.view.strides[axis])), *innermost]

    def axis(self, index: int) -> int:
        """The axis that an index moves along."""
        return next(axis for axis, span in enumerate(self.spans) if span.i == index)

    def other_strides(self, axis: int) -> list[int]:
        return [abs(s) for i, (n, s) in enumerate(zip(self.view.shape, self.view.strides)) if i != axis and n > 1]

    def dense_along(self, axis: int) -> bool:
        return self.view.strides[axis] == self.unit or self.view.shape[axis] == 1


class Layout(NamedTuple):
    """Where a kernel finds an operand. `nbytes` is zero if that is where it lies."""

    dtype: str
    strides: tuple[int, ...]  # in bytes
    nbytes: int = 0
    cycles: float = 0  # to stage one box

    @classmethod
    def in_place(cls, view: View) -> "Layout":
        return cls(view.dtype, tuple(s * view.itemsize for s in view.strides))

    @classmethod
    def staged(
        cls, operand: Operand, extents: Sequence[int], order: Sequence[int], dtype: str, lanes: int, pitch: int = 1
    ) -> "Layout":
        """The box's window with its axes in `order`, and innermost lines a multiple of `pitch` elements apart."""
        window, strides, step = operand.window(extents), [0] * len(order), ITEMSIZE[dtype]
        for axis in reversed(order):
            strides[axis] = step
            step *= round_up(window[axis], pitch) if axis == order[-1] else window[axis]
            if step % 1024 == 0 and window[axis] > 1 and (axis == order[-1] or pitch == 1):
                step += LINE  # or neighbouring lines would share a few cache sets
        return cls(dtype, tuple(strides), round_up(step, LINE) + LINE, _cycles(operand, window, order, lanes))

    def steps(self, operand: Operand, indices: int) -> list[int]:
        """How far one step of each index moves."""
        steps = [0] * indices
        for span, stride in zip(operand.spans, self.strides):
            steps[span.i] += span.by_i * stride
            steps[span.j] += span.by_j * stride
        return steps


def _cycles(operand: Operand, window: Sequence[int], order: Sequence[int], lanes: int) -> float:
    """An estimate of the time to move a window between the array and a stage."""
    axes = [axis for axis in order if window[axis] > 1] or order[-1:]
    inner, dense = axes[-1], next((axis for axis in axes if abs(operand.view.strides[axis]) == operand.unit), None)
    if dense == inner:
        run = window[inner]
        for axis in reversed(axes[:-1]):  # lines that follow each other are moved as one
            run *= window[axis] if operand.view.strides[axis] == run * operand.unit else 1
        each = 2.5 / min(run, lanes) if run > 2 else 2.5
    elif dense is None:  # element by element, which is slower still if each has a line of its own
        each = 2.5 if abs(operand.view.strides[inner]) * operand.view.itemsize < LINE else 5
    else:
        each = min(1.5, 3.5 * lanes / min(window[inner], lanes) / min(window[dense], lanes))
        each *= CROWDED if operand.view.strides[inner] * operand.view.itemsize % PAGE == 0 else 1
    return 150 + (each + SCAN * bool(operand.partner)) * math.prod(window)


class _Axis(NamedTuple):
    span: Span
    size: Int
    stride: Int
    staged_stride: Int


def _axes(operand: Operand, layout: Layout) -> Many:
    view = operand.view
    return Many(list(map(_Axis, operand.spans, view.shape, Layout.in_place(view).strides, layout.strides)))


def _window(axis: Any, box: Box) -> list[Int]:
    """The first coordinate that is staged, and the one after the last."""
    span = axis.span
    (i, count_i), (j, count_j) = box[span.i], box[span.j]
    start = i * span.by_i + j * span.by_j
    low, high = start + span.low, start + (count_i - 1) * span.by_i + (count_j - 1) * span.by_j + span.high + 1
    return [select(span.padded != 0, end, minimum(maximum(end, 0), axis.size)) for end in (low, high)]


def _windows(axes: Any, box: Box) -> Iterator[tuple[Any, Int, Int]]:
    return ((axis, *_window(axis, box)) for axis in axes)


def _turns(view: View, layout: Layout, unit: int = 1) -> bool:
    """Whether the view and the layout are contiguous along different axes."""
    own = {axis for axis, (n, s) in enumerate(zip(view.shape, view.strides)) if n > 2 and abs(s) == unit}
    return any(abs(layout.strides[axis]) != ITEMSIZE[layout.dtype] for axis in own)


class _Piece(NamedTuple):
    """A range of the partner's axis in which the same halves of each pair exist."""

    low: Int
    high: Int
    offset: Int
    copy: Mover
    halves: Int


def _pieces(operand: Operand, layout: Layout) -> tuple[Int, Many] | tuple[()]:
    if not operand.partner:
        return ()
    view, (axis, distance, low, high) = operand.view, operand.partner
    join, apart = mover("pair", view.dtype, layout.dtype, _turns(view, layout)), distance * view.itemsize
    both = mover("copy", layout.dtype, layout.dtype, _turns(view, layout, 2)) if operand.unit == 2 else join
    pieces = [
        _Piece(0, high, 0, both, halves(apart, True, True)),
        _Piece(max(high, 0), view.shape[axis], 0, join, halves(0, True, False)),
        _Piece(low, min(high, 0), apart, join, halves(0, False, True)),
    ]
    return axis, Many([piece for piece in pieces if piece.low < piece.high and layout.nbytes], like=pieces[0])


class Source(NamedTuple):
    """An operand as a kernel reads it."""

    address: Int
    axes: Any
    staged: Int
    copy: Mover
    zero: Mover
    pairs: Any  # the partner's axis and its pieces, which take the place of `copy`; or nothing

    @classmethod
    def of(cls, operand: Operand, layout: Layout) -> "Source":
        view, unused = operand.view, Mover(0, 0, 0, 0, 0)
        copies = layout.nbytes and not operand.partner
        copy = mover("copy", view.dtype, layout.dtype, _turns(view, layout)) if copies else unused
        zero = mover("zero", layout.dtype, layout.dtype) if operand.padded else unused
        return cls(Address.of(view), _axes(operand, layout), layout.nbytes > 0, copy, zero, _pieces(operand, layout))

    def fetch(self, box: Box, stage: Int, stale: Value | None = None) -> Int:
        """Stage the box's window, unless it is there and not `stale`, and return the origin."""
        origin = Variable(self.address)
        with when(self.staged != 0):
            inside, whole, margins = Nest(), Nest(), Rows.local(DEEPEST, 2)
            origin.value, read_at, write_at = stage, Variable(self.address), Variable(stage)
            for axis, low, high in _windows(self.axes, box):
                first, last = minimum(maximum(low, 0), high), maximum(minimum(high, axis.size), low)
                margins[whole.depth.value] = first - low, high - maximum(first, last)
                inside.append(last - first, axis.stride, axis.staged_stride)
                whole.append(high - low, 0, axis.staged_stride)
                origin.value -= low * axis.staged_stride
                read_at.value += first * axis.stride
                write_at.value += (first - low) * axis.staged_stride
            with when(self.staged != 0 if stale is None else stale):
                for i in loop(whole.depth.value):
                    count, _, stride = whole.rows[i]
                    for side in loop(2):
                        margin = Rows(margins.at(i), 1)[side][0]
                        with when(margin > 0):
                            whole.rows[i] = [margin]
                            self.zero(0, stage + side * (count - margin) * stride, whole)
                    whole.rows[i] = [count]
                if self.pairs:
                    self._join(box, read_at.value, write_at.value, inside)
                else:
                    self.copy(read_at.value, write_at.value, inside)
        return origin.value

    def _join(self, box: Box, read_at: Int, write_at: Int, inside: Nest) -> None:
        """Stage pairs, given where the part of the window that is inside the array starts."""
        index, pieces = self.pairs
        axis = self.axes[index]
        low, high = _window(axis, box)
        start = minimum(maximum(low, 0), high)
        for piece in pieces:
            first = maximum(low, piece.low)
            inside.rows[index] = [minimum(high, piece.high) - first]
            source, target = read_at + (first - start) * axis.stride, write_at + (first - start) * axis.staged_stride
            piece.copy(source + piece.offset, target, inside, piece.halves)

    def window(self, box: Box, origin: Int) -> tuple[Int, Nest]:
        """Where the box's window starts as the kernel reads it, and its loops."""
        nest, start = Nest(), Variable(origin)
        for axis, low, high in _windows(self.axes, box):
            nest.append(high - low, axis.staged_stride, 0)
            start.value += low * axis.staged_stride
        return start.value, nest


class _Pass(NamedTuple):
    """One operation of the epilogue, over a whole box."""

    move: Mover
    address: Int
    strides: Any
    factor: Any


def _passes(epilogue: Epilogue, layout: Layout) -> Many:
    def one(operation: str, view: View | None = None, factor: float = 1.0) -> _Pass:
        if view is None:
            return _Pass(mover(operation, layout.dtype, layout.dtype), Address(), Many([0] * rank), float(factor))
        move = mover(operation, view.dtype, layout.dtype, _turns(view, layout) and view.size > 1)
        return _Pass(move, Address.of(view), Many(Layout.in_place(view).strides), float(factor))

    (bias, residual, activation, alpha, beta, *_), rank = epilogue, len(layout.strides)
    passes = [one("multiply", alpha)] if isinstance(alpha, View) else [one("scale", None, alpha)] * (alpha != 1)
    passes += [one("add", view, factor) for view, factor in ((bias, 1), (residual, beta)) if view and factor]
    passes += [one(activation.name, None, activation.slope)] if activation else []
    return Many(passes, like=one("zero"))


def sums_in_place(result: View, epilogue: Epilogue, dtype: str) -> bool:
    """Whether the result itself can hold the running sums."""
    return result.dtype == dtype and all(view.buffer is not result.buffer for view in epilogue.views)


class Target(NamedTuple):
    """A result as a kernel writes it: sums first, then the epilogue while they are in cache, then one rounding."""

    address: Int
    axes: Any
    staged: Int
    passes: Any
    copy: Mover

    @classmethod
    def of(cls, operand: Operand, layout: Layout, epilogue: Epilogue) -> "Target":
        view = operand.view
        copy = mover("copy", layout.dtype, view.dtype, _turns(view, layout)) if layout.nbytes else Mover(0, 0, 0, 0, 0)
        return cls(Address.of(view), _axes(operand, layout), layout.nbytes > 0, _passes(epilogue, layout), copy)

    def moved(self, shift: Int) -> "Target":
        return self._replace(address=self.address + shift)

    def origin(self, box: Box, stage: Int) -> Int:
        origin = Variable(stage)
        for axis, low, _ in _windows(self.axes, box):
            origin.value -= low * axis.staged_stride
        return select(self.staged != 0, origin.value, self.address)

    def finish(self, box: Box, origin: Int) -> None:
        for step in self.passes:
            nest, read_at, write_at = Nest(), Variable(step.address), Variable(origin)
            for axis, low, high in _windows(self.axes, box):
                stride = step.strides[nest.depth.value]
                nest.append(high - low, stride, axis.staged_stride)
                read_at.value += low * stride
                write_at.value += low * axis.staged_stride
            step.move(read_at.value, write_at.value, nest, step.factor)
        with when(self.staged != 0):
            nest, read_at, write_at = Nest(), Variable(origin), Variable(self.address)
            for axis, low, high in _windows(self.axes, box):
                nest.append(high - low, axis.staged_stride, axis.stride)
                read_at.value += low * axis.staged_stride
                write_at.value += low * axis.stride
            self.copy(read_at.value, write_at.value, nest)
