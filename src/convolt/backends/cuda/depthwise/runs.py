"""Moves channels-first data through shared memory as flat runs, and reads and writes patches there.

Patches are numbered by channel, row and column, so those of neighbouring threads cover one stretch of memory: a run.
Its threads copy it in aligned 16-byte pieces, whatever the width of a row, and it lies in shared memory just as it
does in global memory. Padding is never stored: a row outside the plane is read from a row of zeros, and a column
outside it is masked in the register.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.integers import Divisor, divide

ZEROS = tl.constexpr(16)  # where the row of zeros lies in shared memory


class Split(NamedTuple):
    """A kernel argument: how patches are dealt out.

    A line is `pack` channels of `down` x `along` patches, cut into `pieces` runs of `each` patches. It has `parts`
    runs in all: those for each index of the `outer` axis, and perhaps some empty ones. A block has `runs` runs of
    `lanes` threads, and `blocks` blocks share each chunk of `steps` of the `total` steps.
    """

    channels: int
    down: Divisor
    along: Divisor
    pack: int
    pieces: Divisor
    each: int
    parts: Divisor
    outer: int
    lanes: Divisor
    runs: int
    blocks: Divisor
    steps: int
    total: int
    zeros: int


class Side(NamedTuple):
    """A kernel argument: one tensor, with strides in bytes, and its buffers in shared memory.

    `share` neighbouring channels of the grid read one channel. Step s meets the planes from s * planes + `front` on.
    """

    pointer: Any
    outer_stride: int
    channel_stride: int
    step_stride: int
    plane_stride: int
    pitch: int
    share: Divisor
    depth: int
    height: int
    width: int
    front: int
    top: int
    base: int
    buffer: int
    slot: int


class Place(NamedTuple):
    channel: Any
    row: Any
    column: Any


class Worker(NamedTuple):
    """One thread. It `exists` if it has a line, `copies` if its run is not empty, and is `live` if it has a patch."""

    own: Place
    first: Place
    last: Place
    exists: Any
    copies: Any
    live: Any
    run: Any
    lane: Any
    lanes: Any
    part: Any
    outer: Any
    chunk: Any
    start: Any
    stop: Any


class Run(NamedTuple):
    """A thread's run in one tensor, and where in it the thread's own patch lies."""

    address: Any
    length: Any
    slot: Any
    offset: Any
    row: Any
    height: Any
    masks: Any


@gluon.jit
def following(stage: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    return tl.where(stage == STAGES - 1, 0, stage + 1)


@gluon.jit
def _place(split: Split, channel: tl.tensor, patch: tl.tensor) -> Place:
    rest, column = divide(patch, split.along)
    more, row = divide(rest, split.down)
    return Place(channel + more, row, column)


@gluon.jit
def worker(split: Split, P: tl.constexpr) -> Worker:
    chunk, block = divide(tl.program_id(0), split.blocks)
    run, lane = divide(ptx.thread_id(), split.lanes)
    line, part = divide(block * split.runs + run, split.parts)
    outer, piece = divide(part, split.pieces)
    channel = tl.minimum(line * split.pack, split.channels - 1)
    patches = tl.minimum(split.pack, split.channels - channel) * split.down.size * split.along.size
    exists = (run < split.runs) & (line * split.pack < split.channels)
    copies = exists & (outer < split.outer) & (piece * split.each < patches)
    first = tl.where(copies, piece * split.each, 0)
    own, last = first + lane // P.threads, tl.minimum(first + split.each, patches) - 1
    start = chunk * split.steps
    return Worker(
        _place(split, channel, tl.minimum(own, last)),
        _place(split, channel, first),
        _place(split, channel, last),
        exists,
        copies,
        copies & (own <= last),
        tl.minimum(run, split.runs - 1),
        lane,
        split.lanes.size,
        part,
        outer,
        chunk,
        start,
        tl.minimum(start + split.steps, split.total),
    )


@gluon.jit
def clear(shared: tl.tensor, split: Split) -> None:
    for at in range(0, split.zeros, 512):
        byte = at + ptx.thread_id() * 4
        ptx.store_shared(shared + ZEROS + byte, ptx.filled(1, 0), byte < split.zeros)


@gluon.jit
def _clamped(value: tl.tensor, stop: tl.tensor) -> Any:
    return tl.minimum(tl.maximum(value, 0), stop - 1)


@gluon.jit
def opened(side: Side, me: Worker, shared: tl.tensor, W: tl.constexpr) -> Run:
    stride = tl.cast(side.channel_stride, tl.int32)  # a run of several channels is short
    start = _clamped(me.first.row * W.rows + side.top, side.height) * side.pitch
    start += _clamped(me.first.column * W.columns + W.left, side.width) * W.size
    stop = _clamped(me.last.row * W.rows + side.top + (W.height - 1), side.height) * side.pitch
    stop += (_clamped(me.last.column * W.columns + (W.left + W.width - 1), side.width) + 1) * W.size
    start, stop = start & -W.edge, (stop + (W.edge - 1)) & -W.edge
    row, column = me.own.row * W.rows + side.top, me.own.column * W.columns
    if W.banded:
        column += (ptx.thread_id() & 3) * 2
    masks = ptx.filled(0, 0)
    for i in tl.static_range(len(W.loads)):
        inside = (column + W.loads[i][0]).to(tl.uint32) < tl.cast(side.width, tl.uint32)
        masks += (ptx.instruction("selp.b32 {0}, -1, 0, {1};", tl.int32, inside),)
    channel, _ = divide(me.first.channel, side.share)
    return Run(
        side.pointer.to(tl.int64) + me.outer * side.outer_stride + channel * side.channel_stride + start,
        tl.where(me.copies, (me.last.channel - me.first.channel) * stride + stop - start, 0),
        shared + side.base + me.run * side.slot,
        (me.own.channel - me.first.channel) * stride + row * side.pitch + column * W.size - start,
        row,
        tl.where(me.live, side.height, 0),
        masks,
    )


@gluon.jit
def _plane(side: Side, run: Run, step: tl.tensor, stage: tl.tensor, PLANE: tl.constexpr, W: tl.constexpr) -> Any:
    """Whether the plane exists, the run's address in it, and the address of its copy in shared memory."""
    exists = (step * W.planes + PLANE + side.front).to(tl.uint32) < tl.cast(side.depth, tl.uint32)
    address = run.address + step * side.step_stride + (PLANE + side.front) * side.plane_stride
    copy = run.slot + (stage * W.planes + PLANE) * side.buffer
    if W.ragged:
        copy += address.to(tl.int32) & 15
    return exists, address, copy


@gluon.jit
def fetch(
    side: Side, run: Run, me: Worker, step: tl.tensor, stage: tl.tensor, wanted: tl.tensor, W: tl.constexpr
) -> None:
    """Start copying a step's planes."""
    for plane in tl.static_range(W.planes):
        exists, address, copy = _plane(side, run, step, stage, plane, W)
        if exists & wanted:
            skip = me.lane * 16
            if W.ragged:
                skip -= copy & 15
            address, copy, left = address + skip, copy + skip, tl.where(me.copies, run.length - skip, 0)
            for _ in range(0, side.slot, me.lanes * 32):
                for _ in tl.static_range(2):
                    ptx.copy_in(copy, address, 16, left > 0, tl.minimum(left, 16) if W.ragged else None)
                    address, copy, left = address + me.lanes * 16, copy + me.lanes * 16, left - me.lanes * 16


@gluon.jit
def origin(
    side: Side, run: Run, step: tl.tensor, stage: tl.tensor, wanted: tl.tensor, PLANE: tl.constexpr, W: tl.constexpr
) -> Any:
    """The shared address of the thread's patch in one plane, and the rows that the plane has."""
    exists, _, copy = _plane(side, run, step, stage, PLANE, W)
    return copy + run.offset, tl.where(exists & wanted, run.height, 0).to(tl.uint32)


@gluon.jit
def read(side: Side, run: Run, shared: tl.tensor, plane: tl.tuple, ROW: tl.constexpr, W: tl.constexpr) -> Any:
    """The registers of one row of the window, with zeros for padding. `plane` comes from `origin`."""
    zeros = shared + (ZEROS + (15 - W.low * W.size) // 16 * 16)
    address = tl.where((run.row + ROW).to(tl.uint32) < plane[1], plane[0] + ROW * side.pitch, zeros)
    words = ptx.filled(0, 0)
    for i in tl.static_range(len(W.loads)):
        loaded = ptx.load_shared(address + W.loads[i][0] * W.size, W.loads[i][1] * W.size)
        for j in tl.static_range(len(loaded)):
            if W.loads[i][1] * W.size == 2:
                words += (loaded[j].to(tl.uint16).to(tl.int32) & run.masks[i],)
            else:
                words += (loaded[j] & run.masks[i],)
    if W.banded and W.size == 2 and W.halves == 1:
        pairs = ptx.filled(0, 0)
        for i in tl.static_range(0, len(words), 2):
            pairs += (ptx.instruction("prmt.b32 {0}, {1}, {2}, 0x5410;", tl.int32, words[i], words[i + 1]),)
        words = pairs
    return words


@gluon.jit
def write(side: Side, run: Run, plane: tl.tuple, values: tl.tuple, ROW: tl.constexpr, W: tl.constexpr) -> None:
    """Round one row of a patch, and put it where `flush` will find it."""
    inside = (run.row + ROW).to(tl.uint32) < plane[1]
    for i in tl.static_range(len(W.loads)):
        words = ptx.part(values, i * W.loads[0][1], W.loads[0][1])
        if W.halves == 2:
            words = ptx.packed(words, W.kind)
        elif W.size == 2:
            words = (words[0].to(W.kind).to(tl.int16, bitcast=True),)
        ptx.store_shared(plane[0] + ROW * side.pitch + W.loads[i][0] * W.size, words, inside & (run.masks[i] != 0))


@gluon.jit
def flush(side: Side, run: Run, me: Worker, step: tl.tensor, stage: tl.tensor, W: tl.constexpr) -> None:
    """Copy a step's planes out: whole 16-byte pieces, then the ends."""
    for plane in tl.static_range(W.planes):
        exists, address, copy = _plane(side, run, step, stage, plane, W)
        length = tl.where(exists, run.length, 0)
        head = -copy & 15 if W.ragged else 0
        skip = head + me.lane * 16
        to, piece, last = address + skip, copy + skip, (copy + length - 16) & -16
        for _ in tl.static_range(W.chunks):
            ptx.copy_out(to, tl.minimum(piece, last), 16, piece <= last)
            to, piece = to + me.lanes * 16, piece + me.lanes * 16
        if W.ragged:
            head = tl.minimum(head, length)
            tail = length - ((length - head) & 15)
            for first in range(0, 32 // W.edge, me.lanes):
                at = (first + me.lane) * W.edge
                stop = tl.where(at < 16, head, length)
                at = tl.where(at < 16, at, at - 16 + tail)
                ptx.copy_out(address + at, copy + tl.minimum(at, length), W.edge, at < stop)
