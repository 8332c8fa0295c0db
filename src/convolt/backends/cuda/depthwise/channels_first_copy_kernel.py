"""Moves channels-first data through shared memory as flat runs, and reads and writes patches there.

Patches are numbered by channel, row and column, so those of neighbouring threads cover one stretch of memory: a run.
Its threads copy it in aligned 16-byte pieces, whatever the width of a row, and it lies in shared memory just as it
does in global memory. Padding is never stored: a row outside the plane is read from a row of zeros, and a column
outside it is masked in the register.

`W` is the `Window` by which a patch meets the tensor.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.integers import Divisor, divide
from .block_kernel import RESERVED, THREADS

ZEROS = RESERVED  # where the row of zeros lies in shared memory


class ThreadMap(NamedTuple):
    """A kernel argument: which patch each thread takes. Runs are cut from lines, each `pack` whole channels."""

    channels: int
    patches_h: Divisor  # of a channel
    patches_w: Divisor
    pack: int
    pieces: Divisor  # runs in a line
    run_patches: int
    parts: Divisor  # runs of a line over the whole `outer` axis, perhaps with some empty ones
    outer: int
    lanes: Divisor  # threads of a run
    runs: int  # of a block
    blocks: Divisor  # for each chunk of steps
    steps: int  # in a chunk
    total_steps: int
    zeros: int  # bytes in the row of zeros


class TensorParams(NamedTuple):
    """A kernel argument: one tensor, with strides in bytes, and its buffers in shared memory."""

    pointer: Any
    outer_stride: int
    channel_stride: int
    step_stride: int
    plane_stride: int
    pitch: int  # from row to row
    share: Divisor  # so many neighbouring channels of the grid read one channel
    depth: int
    height: int
    width: int
    front: int  # the plane and the row where the first window starts; negative in the padding
    top: int
    base: int  # where the first buffer starts
    buffer: int  # bytes for one plane of all the block's runs
    slot: int  # and for one run


class PatchCoord(NamedTuple):
    channel: Any
    row: Any
    column: Any


class ThreadContext(NamedTuple):
    """One thread. It `exists` if it has a line, `copies` if its run is not empty, and is `live` if it has a patch.

    Its run goes from patch `first` to patch `last`, and its block from step `start` to step `stop`.
    """

    own: PatchCoord
    first: PatchCoord
    last: PatchCoord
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
    offset: Any  # of the patch, in bytes
    row: Any
    height: Any  # 0 for a thread with no patch, which then reads zeros and writes nothing
    masks: Any  # for each load of a row: all ones if its columns are in the image


@gluon.jit
def _patch_coord(thread_map: ThreadMap, channel: tl.tensor, patch: tl.tensor) -> PatchCoord:
    rest, column = divide(patch, thread_map.patches_w)
    more, row = divide(rest, thread_map.patches_h)
    return PatchCoord(channel + more, row, column)


@gluon.jit
def thread_context(thread_map: ThreadMap, P: tl.constexpr) -> ThreadContext:
    chunk, block = divide(tl.program_id(0), thread_map.blocks)
    run, lane = divide(ptx.thread_id(), thread_map.lanes)
    line, part = divide(block * thread_map.runs + run, thread_map.parts)
    outer, piece = divide(part, thread_map.pieces)
    channel = tl.minimum(line * thread_map.pack, thread_map.channels - 1)
    patches = (
        tl.minimum(thread_map.pack, thread_map.channels - channel)
        * thread_map.patches_h.size
        * thread_map.patches_w.size
    )
    exists = (run < thread_map.runs) & (line * thread_map.pack < thread_map.channels)
    copies = exists & (outer < thread_map.outer) & (piece * thread_map.run_patches < patches)
    first = tl.where(copies, piece * thread_map.run_patches, 0)
    own, last = first + lane // P.threads, tl.minimum(first + thread_map.run_patches, patches) - 1
    start = chunk * thread_map.steps
    return ThreadContext(
        _patch_coord(thread_map, channel, tl.minimum(own, last)),
        _patch_coord(thread_map, channel, first),
        _patch_coord(thread_map, channel, last),
        exists,
        copies,
        copies & (own <= last),
        tl.minimum(run, thread_map.runs - 1),
        lane,
        thread_map.lanes.size,
        part,
        outer,
        chunk,
        start,
        tl.minimum(start + thread_map.steps, thread_map.total_steps),
    )


@gluon.jit
def clear_zero_row(shared: tl.tensor, thread_map: ThreadMap) -> None:
    for at in range(0, thread_map.zeros, 4 * THREADS):
        byte = at + ptx.thread_id() * 4
        ptx.store_shared(shared + ZEROS + byte, ptx.filled(1, 0), byte < thread_map.zeros)


@gluon.jit
def _clamped(value: tl.tensor, stop: tl.tensor) -> Any:
    return tl.minimum(tl.maximum(value, 0), stop - 1)


@gluon.jit
def open_run(tensor: TensorParams, ctx: ThreadContext, shared: tl.tensor, W: tl.constexpr) -> Run:
    stride = tl.cast(tensor.channel_stride, tl.int32)  # a run of several channels is short
    start = _clamped(ctx.first.row * W.rows + tensor.top, tensor.height) * tensor.pitch
    start += _clamped(ctx.first.column * W.columns + W.left, tensor.width) * W.itemsize
    stop = _clamped(ctx.last.row * W.rows + tensor.top + (W.height - 1), tensor.height) * tensor.pitch
    stop += (_clamped(ctx.last.column * W.columns + (W.left + W.width - 1), tensor.width) + 1) * W.itemsize
    start, stop = start & -W.edge, (stop + (W.edge - 1)) & -W.edge
    row, column = ctx.own.row * W.rows + tensor.top, ctx.own.column * W.columns
    if W.banded:
        column += (ptx.thread_id() & 3) * 2
    masks = ptx.filled(0, 0)
    for i in tl.static_range(len(W.loads)):
        inside = (column + W.loads[i][0]).to(tl.uint32) < tl.cast(tensor.width, tl.uint32)
        masks += (ptx.instruction("selp.b32 {0}, -1, 0, {1};", tl.int32, inside),)
    channel, _ = divide(ctx.first.channel, tensor.share)
    return Run(
        tensor.pointer.to(tl.int64) + ctx.outer * tensor.outer_stride + channel * tensor.channel_stride + start,
        tl.where(ctx.copies, (ctx.last.channel - ctx.first.channel) * stride + stop - start, 0),
        shared + tensor.base + ctx.run * tensor.slot,
        (ctx.own.channel - ctx.first.channel) * stride + row * tensor.pitch + column * W.itemsize - start,
        row,
        tl.where(ctx.live, tensor.height, 0),
        masks,
    )


@gluon.jit
def _plane(
    tensor: TensorParams, run: Run, step: tl.tensor, stage: tl.tensor, PLANE: tl.constexpr, W: tl.constexpr
) -> Any:
    """Whether the plane exists, the run's address in it, and the address of its copy in shared memory."""
    exists = (step * W.planes + PLANE + tensor.front).to(tl.uint32) < tl.cast(tensor.depth, tl.uint32)
    address = run.address + step * tensor.step_stride + (PLANE + tensor.front) * tensor.plane_stride
    copy = run.slot + (stage * W.planes + PLANE) * tensor.buffer
    if W.ragged:
        copy += address.to(tl.int32) & 15  # the copy is misaligned just as the run is, so both move in whole pieces
    return exists, address, copy


@gluon.jit
def copy_run_in(
    tensor: TensorParams,
    run: Run,
    ctx: ThreadContext,
    step: tl.tensor,
    stage: tl.tensor,
    wanted: tl.tensor,
    W: tl.constexpr,
) -> None:
    """Start copying a step's planes."""
    for plane in tl.static_range(W.planes):
        exists, address, copy = _plane(tensor, run, step, stage, plane, W)
        if exists & wanted:
            skip = ctx.lane * 16
            if W.ragged:
                skip -= copy & 15
            address, copy, left = address + skip, copy + skip, tl.where(ctx.copies, run.length - skip, 0)
            for _ in range(0, tensor.slot, ctx.lanes * 32):  # two pieces a thread in each turn
                for _ in tl.static_range(2):
                    ptx.copy_in(copy, address, 16, left > 0, tl.minimum(left, 16) if W.ragged else None)
                    address, copy, left = address + ctx.lanes * 16, copy + ctx.lanes * 16, left - ctx.lanes * 16


@gluon.jit
def patch_origin(
    tensor: TensorParams,
    run: Run,
    step: tl.tensor,
    stage: tl.tensor,
    wanted: tl.tensor,
    PLANE: tl.constexpr,
    W: tl.constexpr,
) -> Any:
    """The shared address of the thread's patch in one plane, and the rows that the plane has."""
    exists, _, copy = _plane(tensor, run, step, stage, PLANE, W)
    return copy + run.offset, tl.where(exists & wanted, run.height, 0).to(tl.uint32)


@gluon.jit
def read_row(
    tensor: TensorParams, run: Run, shared: tl.tensor, plane: tl.tuple, ROW: tl.constexpr, W: tl.constexpr
) -> Any:
    """The registers of one row of the window, with zeros for padding. `plane` comes from `patch_origin`."""
    zeros = shared + (ZEROS + (15 - W.low * W.itemsize) // 16 * 16)  # aligned, with room for columns to the left
    address = tl.where((run.row + ROW).to(tl.uint32) < plane[1], plane[0] + ROW * tensor.pitch, zeros)
    words = ptx.filled(0, 0)
    for i in tl.static_range(len(W.loads)):
        loaded = ptx.load_shared(address + W.loads[i][0] * W.itemsize, W.loads[i][1] * W.itemsize)
        for j in tl.static_range(len(loaded)):
            if W.loads[i][1] * W.itemsize == 2:
                words += (loaded[j].to(tl.uint16).to(tl.int32) & run.masks[i],)
            else:
                words += (loaded[j] & run.masks[i],)
    if W.banded and W.itemsize == 2 and W.halves == 1:  # odd rows were read by halves; join them in pairs
        pairs = ptx.filled(0, 0)
        for i in tl.static_range(0, len(words), 2):
            pairs += (ptx.instruction("prmt.b32 {0}, {1}, {2}, 0x5410;", tl.int32, words[i], words[i + 1]),)
        words = pairs
    return words


@gluon.jit
def write_row(
    tensor: TensorParams, run: Run, plane: tl.tuple, values: tl.tuple, ROW: tl.constexpr, W: tl.constexpr
) -> None:
    """Round one row of a patch, and put it where `copy_run_out` will find it."""
    inside = (run.row + ROW).to(tl.uint32) < plane[1]
    for i in tl.static_range(len(W.loads)):
        words = ptx.part(values, i * W.loads[0][1], W.loads[0][1])
        if W.halves == 2:
            words = ptx.packed(words, W.dtype)
        elif W.itemsize == 2:
            words = (words[0].to(W.dtype).to(tl.int16, bitcast=True),)
        ptx.store_shared(
            plane[0] + ROW * tensor.pitch + W.loads[i][0] * W.itemsize, words, inside & (run.masks[i] != 0)
        )


@gluon.jit
def copy_run_out(
    tensor: TensorParams, run: Run, ctx: ThreadContext, step: tl.tensor, stage: tl.tensor, W: tl.constexpr
) -> None:
    """Copy a step's planes out: whole 16-byte pieces, then the ends."""
    for plane in tl.static_range(W.planes):
        exists, address, copy = _plane(tensor, run, step, stage, plane, W)
        length = tl.where(exists, run.length, 0)
        head = -copy & 15 if W.ragged else 0
        skip = head + ctx.lane * 16
        to, piece, last = address + skip, copy + skip, (copy + length - 16) & -16
        for _ in tl.static_range(W.chunks):
            ptx.copy_out(to, tl.minimum(piece, last), 16, piece <= last)
            to, piece = to + ctx.lanes * 16, piece + ctx.lanes * 16
        if W.ragged:
            head = tl.minimum(head, length)
            tail = length - ((length - head) & 15)
            for first in range(0, 32 // W.edge, ctx.lanes):  # up to 16 bytes of head, then as many of tail
                at = (first + ctx.lane) * W.edge
                stop = tl.where(at < 16, head, length)
                at = tl.where(at < 16, at, at - 16 + tail)
                ptx.copy_out(address + at, copy + tl.minimum(at, length), W.edge, at < stop)
