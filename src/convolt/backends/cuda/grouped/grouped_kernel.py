"""The grouped kernels: one for forward and transposed passes, and one for weight gradients.

Tile: a band of whole rows of one image, in a slab of channels, in shared memory in the tensor's own layout. A consumer
warp takes one `Unit` of it: a group, or several merged so that they fill octets of channels, the 8 of `mma.sync`.

Reuse: the warp keeps its unit's filter, or that filter's gradient, in registers for all the block's tiles. Pixels may
lie in an MMA operand in any order, so each thread has a patch of its own: a tap is then just another register, and what
is read from a tile once serves every tap that meets it. So there is no im2col and no change of layout.

In a fragment, `lane >> 2` is the row and `(lane & 3) * 2` the first of two columns. A warp thus takes 8 patches at a
turn, or 4 in a weight gradient, which sums over them. `P` is a `GroupedTable`.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.epilogue import EpilogueParams, address, combine
from ..common.integers import Divisor, divide
from .copy_kernel import TensorParams, Window, corners, element_address, inside, patch_window, read_fragments
from .pipeline_kernel import (
    RESERVED,
    TileScheduler,
    WarpContext,
    patch_count,
    producer_loop,
    prologue,
    tile_coord,
    wait_for_tile,
    warp_context,
)


class FilterParams(NamedTuple):
    """A kernel argument. In shared memory a `gap` follows each `run` of elements, which gives these `strides`."""

    pointer: Any
    strides: tuple[int, ...]
    run: Divisor
    gap: int


@gluon.jit
def _filter(w: FilterParams, staging: tl.tensor, ctx: WarpContext, P: tl.constexpr) -> tl.tuple:
    """This thread's fragments of the slab's filter, which lies in `staging`. Merged groups make it block-diagonal."""
    lane, held = ptx.thread_id() & 31, ptx.filled(0, 0)
    for n in tl.static_range(P.outputs):
        out = (ctx.part * P.outputs + n) * 8 + (lane >> 2)
        group = out // P.k if P.merged > 1 else 0
        start = (ctx.unit * P.merged + group) * w.strides[0] + (out - group * P.k) * w.strides[1]
        for i in tl.static_range(len(P.chunks)):
            tap, halves = start + P.chunks[i][0] * w.strides[3] + P.chunks[i][1] * w.strides[4], ptx.filled(0, 0)
            for half in tl.static_range(2):
                channel = P.chunks[i][2] * 8 + (lane & 3) * 2 + half - group * P.c
                own = inside(channel, P.c) if P.merged > 1 else True
                value = ptx.load_shared(staging + 2 * (tap + tl.where(own, channel, 0) * w.strides[2]), 2)[0]
                halves += (tl.where(own, value, 0).to(tl.int16),)
            held += (ptx.instruction("mov.b32 {0}, <<{1}, {2}>>;", tl.int32, halves[0], halves[1]),)
    return held


@gluon.jit
def _write(
    y: TensorParams, y_window: Window, values: tl.tuple, PAIR: tl.constexpr, OCTET: tl.constexpr, P: tl.constexpr
) -> None:
    """The values of two channels at the first pixel of a pair, and then at the second."""
    for i in tl.static_range(2):
        if P.dense.channels_first and P.dense.words:
            at = element_address(y, y_window, P.pairs[PAIR][0][0], P.pairs[PAIR][0][1], 8 * OCTET + i, P.dense)
            ptx.store_shared(
                at, ptx.packed((values[i], values[2 + i]), P.dtype), y_window.column + P.pairs[PAIR][0][1] < y.width
            )
        else:
            word, exists = (
                ptx.packed(ptx.part(values, 2 * i, 2), P.dtype)[0],
                y_window.column + P.pairs[PAIR][i][1] < y.width,
            )
            for half in tl.static_range(1 if P.dense.words else 2):
                at = element_address(y, y_window, P.pairs[PAIR][i][0], P.pairs[PAIR][i][1], 8 * OCTET + half, P.dense)
                ptx.store_shared(at, (word if P.dense.words else (word >> 16 * half).to(tl.int16),), exists)


@gluon.jit
def _epilogue(
    acc: tl.tuple,
    epilogue: EpilogueParams,
    biases: tl.tuple,
    y: TensorParams,
    y_window: Window,
    at: tl.tuple,
    PAIR: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """The epilogue of what `_write` takes. `at` is the image and the first channel."""
    values = ptx.filled(0, 0)
    for i in tl.static_range(4):
        residual = None
        if epilogue.residual is not None:
            row, column = y_window.row + P.pairs[PAIR][i // 2][0], y_window.column + P.pairs[PAIR][i // 2][1]
            exists = (column < y.width) & (row * y.width < y.size)
            residual = tl.load(address(epilogue.residual, (at[0], at[1] + i % 2, row, column)), exists, 0)
        values += (combine(acc[i], epilogue, None if epilogue.bias is None else biases[i % 2], residual),)
    return values


@gluon.jit
def _convolve(
    x: TensorParams,
    x_window: Window,
    y: TensorParams,
    y_window: Window,
    taps: tl.tuple,
    epilogue: EpilogueParams,
    biases: tl.tuple,
    at: tl.tuple,
    P: tl.constexpr,
) -> tl.tensor:
    """One patch. Returns NaN if a sum is not finite: what spoils one channel of a unit spoils them all."""
    held, acc, nan_probe = (ptx.filled(0, 0),) * 3, ptx.filled(4 * P.outputs * len(P.pairs), 0.0), 0.0
    for s in tl.static_range(len(P.terms)):
        held = read_fragments(x, x_window, held, s, P.source)
        acc = ptx.products(acc, held[2], taps, P.terms[s], P.dtype)
        for i in tl.static_range(len(P.ends[s])):
            for n in tl.static_range(P.outputs):
                four = ptx.part(acc, 4 * (P.ends[s][i] * P.outputs + n), 4)
                if n == 0:
                    nan_probe += (four[0] + four[2]) * 0.0
                four = _epilogue(
                    four, epilogue, ptx.part(biases, 2 * n, 2), y, y_window, (at[0], at[1] + 8 * n), P.ends[s][i], P
                )
                _write(y, y_window, four, P.ends[s][i], n, P)
    return nan_probe


@gluon.jit
def _correlate(
    acc: tl.tuple, x: TensorParams, x_window: Window, y: TensorParams, y_window: Window, P: tl.constexpr
) -> tl.tuple:
    """Add one patch's products to the filter's gradient."""
    left, right = (ptx.filled(0, 0),) * 3, (ptx.filled(0, 0),) * 3
    for s in tl.static_range(len(P.terms)):
        left, right = read_fragments(x, x_window, left, s, P.source), read_fragments(y, y_window, right, s, P.dense)
        acc = ptx.products(acc, left[2], right[2], P.terms[s], P.dtype)
    return acc


@gluon.jit
def grouped_forward(
    x: TensorParams,
    y: TensorParams,
    w: FilterParams,
    epilogue: EpilogueParams,
    nan_flags: tl.tensor,
    sched: TileScheduler,
    P: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Reads x and writes y; for a data gradient they change places. The filter passes through y's tiles."""
    shared, ctx, lane = ptx.shared_base() + RESERVED, warp_context(sched, P), ptx.thread_id() & 31
    if PDL:
        ptx.pdl_wait()
    if ctx.member >= P.team:  # a producer
        if P.producers:
            producer_loop(x, y, shared, sched, ctx, P)
        return
    SIZE: tl.constexpr = P.merged * P.k * P.c * P.high * P.wide
    staging, first = shared + y.offset, ctx.slab * P.units
    for start in tl.static_range(0, P.units * SIZE, 8 * 32 * P.consumers):  # 8 elements for each thread
        at = start + 8 * ptx.thread_id()
        wanted = at < tl.minimum(sched.units - first, P.units) * SIZE
        ptx.copy_in(staging + 2 * (at + divide(at, w.run)[0] * w.gap), w.pointer + (first * SIZE + at), 16, wanted)
    ptx.effect("cp.async.commit_group;")
    if not P.producers:
        prologue(x, y, shared, sched, ctx, P)
    own = (ctx.unit * P.parts + ctx.part) * P.outputs * 8 + (lane & 3) * 2
    channel, biases = tl.where(ctx.idle, 0, ctx.slab * P.dense.channels + own), ptx.filled(2 * P.outputs, 0.0)
    if epilogue.bias is not None:
        biases = ptx.filled(0, 0)
        for i in tl.static_range(2 * P.outputs):
            biases += (tl.load(address(epilogue.bias, (0, channel + i // 2 * 8 + i % 2, 0, 0))).to(tl.float32),)
    ptx.copies_wait(0 if P.producers else P.stages - 1)  # this thread's part of the filter, queued before any tile
    ptx.sync(0, P.threads)  # the whole filter is in shared memory
    taps, nan_probe = _filter(w, staging, ctx, P), 0.0

    for step in range(ctx.steps + 1):
        coord = tile_coord(sched, ctx, ctx.worker + step * sched.workers)
        tile = shared + step % P.stages * sched.stage
        source = corners(x, tile, coord, ctx.unit * P.inputs * 8 + (lane & 3) * 2, P.source)
        result = corners(y, staging + step % 2 * sched.result, coord, own, P.dense)
        patches, top = patch_count(sched, ctx, coord, step), coord.band * sched.down
        wait_for_tile(x, y, shared, sched, ctx, step, P)
        for turn in range(8 * ctx.member, patches, 8 * P.team):
            patch = divide(tl.minimum(turn + (lane >> 2), patches - 1), sched.across)
            x_window = patch_window(x, source, top, patch, True, P.source)
            y_window = patch_window(y, result, top, patch, True, P.dense)
            nan_probe += _convolve(x, x_window, y, y_window, taps, epilogue, biases, (coord.image, channel), P)
    if nan_flags is not None:
        found_nan = ptx.any_lane(nan_probe != nan_probe).to(tl.int32)
        ptx.store(nan_flags + tl.program_id(0) * P.consumers + (ptx.thread_id() >> 5), (found_nan,), lane == 0)


@gluon.jit
def _spill_acc(table: tl.tensor, acc: tl.tuple, ctx: WarpContext, steps: tl.tuple, P: tl.constexpr) -> None:
    """A row for each member of the team and channel of y, without the products that cross from one group to another."""
    lane = ptx.thread_id() & 31
    for n in tl.static_range(2 * P.outputs):
        out = n // 2 * 8 + (lane & 3) * 2 + n % 2
        channel = ctx.part * P.inputs * 8 + (lane >> 2) - (out // P.k * P.c if P.merged > 1 else 0)
        row = table + 4 * (((ctx.member * P.units + ctx.unit) * P.merged * P.k + out) * P.pitch + channel * steps[0])
        for i in tl.static_range(len(P.chunks)):
            at = row + 4 * (8 * P.chunks[i][2] * steps[0] + (P.chunks[i][0] * P.wide + P.chunks[i][1]) * steps[1])
            own = inside(channel + 8 * P.chunks[i][2], P.c) if P.merged > 1 else True
            ptx.store_shared(at, (acc[4 * (i // 2 * P.outputs + n // 2) + i % 2 * 2 + n % 2],), own)


@gluon.jit
def grouped_wgrad(
    x: TensorParams,
    y: TensorParams,
    partials: tl.tensor,
    steps: tl.tuple,
    sched: TileScheduler,
    P: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each block writes one partial sum of its slab's filter. `steps` are the strides of x's channels and of taps."""
    shared, ctx, lane = ptx.shared_base() + RESERVED, warp_context(sched, P), ptx.thread_id() & 31
    if PDL:
        ptx.effect("griddepcontrol.wait;")
    if ctx.member >= P.team:  # a producer
        if P.producers:
            producer_loop(x, y, shared, sched, ctx, P)
    else:
        if not P.producers:
            prologue(x, y, shared, sched, ctx, P)
        acc = ptx.filled(4 * P.outputs * ((len(P.chunks) + 1) // 2), 0.0)
        for step in range(ctx.steps + 1):
            coord = tile_coord(sched, ctx, ctx.worker + step * sched.workers)
            tile = shared + step % P.stages * sched.stage
            source = corners(x, tile, coord, (ctx.unit * P.parts + ctx.part) * P.inputs * 8 + (lane >> 2), P.source)
            dense = corners(y, tile + y.offset, coord, ctx.unit * P.outputs * 8 + (lane >> 2), P.dense)
            patches, top = patch_count(sched, ctx, coord, step), coord.band * sched.down
            wait_for_tile(x, y, shared, sched, ctx, step, P)
            for turn in range(4 * ctx.member, patches, 4 * P.team):
                own = turn + (lane & 3)
                patch, live = divide(tl.minimum(own, patches - 1), sched.across), own < patches
                x_window = patch_window(x, source, top, patch, live, P.source)
                y_window = patch_window(y, dense, top, patch, live, P.dense)
                acc = _correlate(acc, x, x_window, y, y_window, P)
        _spill_acc(shared, acc, ctx, steps, P)  # over the stages, which the empty last step found free
    if PDL:  # any earlier, and the blocks that total the partial sums would crowd onto a few idle multiprocessors
        ptx.effect("griddepcontrol.launch_dependents;")
    ptx.sync(0, P.threads)  # every warp's accumulators are in the table
    ROW: tl.constexpr = P.c * P.high * P.wide
    ROWS: tl.constexpr = P.merged * P.k
    first = ctx.slab * P.units
    count = tl.minimum(sched.units - first, P.units) * (ROWS * ROW)
    for start in range(0, count, P.vector * P.threads):
        at, total = start + P.vector * ptx.thread_id(), ptx.filled(P.vector, 0.0)
        entry = tl.minimum(at, count - P.vector)
        entry += entry // ROW * (P.pitch - ROW)
        for member in tl.static_range(P.team):
            words = ptx.load_shared(shared + 4 * (member * P.units * ROWS * P.pitch + entry), 4 * P.vector)
            total = ptx.added(total, ptx.widened(words, tl.float32))
        ptx.store(partials + ((ctx.worker * sched.units + first) * (ROWS * ROW) + at), total, at < count)
