"""Moves a strided box of elements: every packing, cast, layout change and epilogue is one of these.

`_walk` orders and fuses the box's loops, and hands two of them to `_lines`, which works along vectors where both sides
are contiguous, or to `_turn`, which transposes blocks in registers where they are contiguous along different axes.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

from ...problem import ITEMSIZE
from .activations import activate
from .jit.compiler import Routine, routine
from .jit.language import Int, Rows, Value, Variable, either, loop, minimum, select, when
from .jit.vectors import (
    constant,
    everywhere,
    first_lanes,
    fma,
    number,
    prefetch,
    read,
    read_pairs,
    total,
    transposed,
    vector,
    write,
)
from .nests import Nest

AHEAD = 192  # bytes; a turn follows more streams than the processor's own prefetcher can
_WITH_SOURCE = ("copy", "pair", "add", "multiply")


def _working(source: str, target: str) -> str:
    return "float64" if "float64" in (source, target) else "float32"


def halves(apart: int, first: bool, second: bool) -> int:
    """The factor of a "pair": the bytes from its first half to its second, and which of them are kept."""
    return apart * 4 + second * 2 + first


def _reader(operation: str, dtype: str, factor: Int) -> Callable[..., Value]:
    """Loads the source: `reader(address, kind, mask)`."""
    if operation != "pair":
        return lambda at, kind, mask=None: read(at, dtype, kind, mask)
    apart, kept = (factor & -4) // 4, (factor & 1) * 0xFFFF + (factor & 2) * (0xFFFF0000 // 2)
    return lambda at, kind, mask=None: read_pairs(at, at + apart, kept, kind, mask)


def _update(operation: str, dtype: str, at: Int, new: Value, factor: Int, mask: Value | None = None) -> None:
    if operation not in ("copy", "pair", "zero"):
        old, scale = read(at, dtype, new.type, mask), number(factor, new.type)
        if operation == "add":
            new = fma(new, scale, old)
        elif operation in ("multiply", "scale"):
            new = old * (new if operation == "multiply" else scale)
        else:
            new = activate(operation, old, scale)
    write(at, dtype, new, mask)


@routine
def _lines(
    operation: str, source: str, target: str, /,
    read_at: Int, write_at: Int, lines: Int, read_pitch: Int, write_pitch: Int,
    count: Int, read_step: Int, write_step: Int, factor: Int,
) -> None:  # fmt: skip
    wide, one = vector(_working(source, target)), vector(_working(source, target), 1)
    sourced, lanes, get = operation in _WITH_SOURCE, wide.count, _reader(operation, source, factor)
    whole, mask = count - count % lanes, first_lanes(count % lanes, lanes)

    def each_line() -> Any:
        return ((read_at + i * read_pitch, write_at + i * write_pitch) for i in loop(lines))

    def vectors() -> Any:
        yield from ((i, None) for i in loop(whole, step=lanes))
        with when(whole < count):
            yield whole, mask

    dense, repeated = read_step == ITEMSIZE[source], read_step == 0
    vectorised = (write_step == ITEMSIZE[target]) & (dense | repeated)
    with when(vectorised):
        for same in either(repeated) if sourced else [True]:
            for r, w in each_line():
                new = everywhere(get(r, one), lanes) if sourced and same else constant(0, wide)
                for i, part in vectors():
                    new = new if same else get(r + i * ITEMSIZE[source], wide, part)
                    _update(operation, target, w + i * ITEMSIZE[target], new, factor, part)
    if operation == "add":
        with when(dense & (write_step == 0)):
            for r, w in each_line():
                partial = Variable(constant(0, wide))
                for i, part in vectors():
                    partial.value += read(r + i * ITEMSIZE[source], source, wide, part)
                _update(operation, target, w, total(partial.value), factor)
        vectorised |= dense & (write_step == 0)
    with when(~vectorised):
        for r, w in each_line():
            for i in loop(count):
                new = get(r + i * read_step, one) if sourced else constant(0, one)
                _update(operation, target, w + i * write_step, new, factor)


@routine
def _turn(
    operation: str, source: str, target: str, /,
    read_at: Int, write_at: Int, columns: Int, write_pitch: Int, rows: Int, read_pitch: Int, factor: Int,
) -> None:  # fmt: skip
    """The source's `rows` of `columns` become the target's columns."""
    wide = vector(_working(source, target))
    lanes, get = wide.count, _reader(operation, source, factor)
    down = abs(write_pitch) > abs(read_pitch)  # follow the lines of the larger array, which is the one not in cache
    for outer in loop(select(down, columns, rows), step=lanes):
        for inner in loop(select(down, rows, columns), step=lanes):
            row, column = select(down, inner, outer), select(down, outer, inner)
            height, width = minimum(rows - row, lanes), minimum(columns - column, lanes)
            r = Variable(read_at + row * read_pitch + column * ITEMSIZE[source])
            w = Variable(write_at + column * write_pitch + row * ITEMSIZE[target])
            for full in either((height == lanes) & (width == lanes)):
                masks = (None, None) if full else (first_lanes(width, lanes), first_lanes(height, lanes))
                block = []
                for i in range(lanes):
                    prefetch(r.value + AHEAD, 2)
                    block.append(get(r.value, wide, masks[0]))
                    r.value += read_pitch if full else select(height > i + 1, read_pitch, 0)
                for i, turned in enumerate(transposed(block)):
                    with nullcontext() if full else when(width > i):
                        prefetch(w.value + AHEAD, 2)
                        _update(operation, target, w.value, turned, factor, masks[1])
                    w.value += write_pitch


@routine
def _walk(
    lines: Int, turn: Int, read_size: Int, write_size: Int, read_at: Int, write_at: Int, loops: Int, depth: Int,
    factor: Int,
) -> None:  # fmt: skip
    nest, empty, starts = Nest(), Variable(0), (Variable(read_at), Variable(write_at))
    for i in loop(depth):
        count, *steps = Rows(loops, 3)[i]
        empty.value |= select(count <= 0, 1, 0)
        backwards = steps[0] < 0  # such a loop runs from its far end
        for start, step in zip(starts, steps):
            start.value += select(backwards, (count - 1) * step, 0)
        nest.insert(count, *(select(backwards, -step, step) for step in steps))
    read_at, write_at = (start.value for start in starts)
    with when(empty.value == 0):
        nest.fuse()
        along, written, taken = Variable(-1), Variable(-1), Variable(-1)
        for i in loop(nest.depth.value):
            count, r, w = nest.rows[i]
            contiguous = (w == write_size) & ((r == read_size) | (r == 0)) | (w == 0) & (r == read_size)
            for found, holds in (along, contiguous), (written, w == write_size), (taken, r == read_size):
                found.value = select(holds & (count > 2), i, found.value)
        for turning in either((along.value < 0) & (written.value >= 0) & (taken.value >= 0) & (turn != 0)):
            if turning:
                rows, read_pitch, _ = nest.pop(written.value)
                columns, _, write_pitch = nest.pop(taken.value - select(taken.value > written.value, 1, 0))
                for r, w in nest.offsets():
                    turn(read_at + r, write_at + w, columns, write_pitch, rows, read_pitch, factor)
            else:
                line = nest.pop(select(along.value < 0, nest.best_loop(), along.value))
                plane = nest.pop()
                for r, w in nest.offsets():
                    lines(read_at + r, write_at + w, *plane, *line, factor)


class Mover(NamedTuple):
    """The routines that do one operation from one type to another."""

    walk: Int
    lines: Int
    turn: Int
    read_size: Int
    write_size: Int

    def __call__(self, read_at: Int, write_at: Int, nest: Nest, factor: Int = 0) -> None:
        """The nest's strides are the source's and the target's."""
        self.walk(*self[1:], read_at, write_at, nest.rows.address, nest.depth.value, factor)


def visitor(lines: Routine, size: int) -> Mover:
    """Calls a routine with the parameters of `_lines` for each plane of a source."""
    return Mover(_walk(), lines, 0, size, size)


@cache
def mover(operation: str, source: str, target: str, turns: bool = False) -> Mover:
    """`operation` is "copy", "pair" (two bfloat16 into a word), "add" (the source times a factor) or "multiply"; or,
    ignoring the source, "zero", "scale" or the name of an activation. Without `turns`, a change of layout goes element
    by element."""
    turn = _turn(operation, source, target) if turns else 0
    return Mover(_walk(), _lines(operation, source, target), turn, ITEMSIZE[source], ITEMSIZE[target])
