"""The kernels: one for forward and transposed passes, and one for weight gradients.

A warp keeps the filter of one `Unit`, or its sums, in registers. Pixels may lie in a tensor-core operand in any order,
so each thread has a patch of its own: a tap is another register, and what the thread reads from a tile once serves
every tap that meets it.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.epilogue import EpilogueParams, address, combine
from ..common.integers import Divisor, divide
from .blocks import RESERVED, Share, Warp, assigned, item_of, meet, patch_count, prefetch, supply
from .staging import Side, Window, corners, inside, located, read, window


class Filter(NamedTuple):
    """A kernel argument. In shared memory a `gap` follows each `run` of elements, which gives these `strides`."""

    pointer: Any
    strides: tuple[int, ...]
    run: Divisor
    gap: int


@gluon.jit
def _filter(w: Filter, room: tl.tensor, me: Warp, P: tl.constexpr) -> tl.tuple:
    """This thread's fragments of the slab's filter, which lies in `room`. Merged groups make it block-diagonal."""
    lane, held = ptx.thread_id() & 31, ptx.filled(0, 0)
    for n in tl.static_range(P.outputs):
        out = (me.part * P.outputs + n) * 8 + (lane >> 2)
        group = out // P.k if P.merged > 1 else 0
        start = (me.unit * P.merged + group) * w.strides[0] + (out - group * P.k) * w.strides[1]
        for i in tl.static_range(len(P.chunks)):
            tap, halves = start + P.chunks[i][0] * w.strides[3] + P.chunks[i][1] * w.strides[4], ptx.filled(0, 0)
            for half in tl.static_range(2):
                channel = P.chunks[i][2] * 8 + (lane & 3) * 2 + half - group * P.c
                own = inside(channel, P.c) if P.merged > 1 else True
                value = ptx.load_shared(room + 2 * (tap + tl.where(own, channel, 0) * w.strides[2]), 2)[0]
                halves += (tl.where(own, value, 0).to(tl.int16),)
            held += (ptx.instruction("mov.b32 {0}, <<{1}, {2}>>;", tl.int32, halves[0], halves[1]),)
    return held


@gluon.jit
def _write(y: Side, to: Window, values: tl.tuple, PAIR: tl.constexpr, OCTET: tl.constexpr, P: tl.constexpr) -> None:
    """The values of two channels at the first pixel of a pair, and then at the second."""
    for i in tl.static_range(2):
        if P.dense.planar and P.dense.words:
            at = located(y, to, P.pairs[PAIR][0][0], P.pairs[PAIR][0][1], 8 * OCTET + i, P.dense)
            ptx.store_shared(
                at, ptx.packed((values[i], values[2 + i]), P.kind), to.column + P.pairs[PAIR][0][1] < y.width
            )
        else:
            word, exists = ptx.packed(ptx.part(values, 2 * i, 2), P.kind)[0], to.column + P.pairs[PAIR][i][1] < y.width
            for half in tl.static_range(1 if P.dense.words else 2):
                at = located(y, to, P.pairs[PAIR][i][0], P.pairs[PAIR][i][1], 8 * OCTET + half, P.dense)
                ptx.store_shared(at, (word if P.dense.words else (word >> 16 * half).to(tl.int16),), exists)


@gluon.jit
def _finished(
    sums: tl.tuple,
    epilogue: EpilogueParams,
    biases: tl.tuple,
    y: Side,
    to: Window,
    at: tl.tuple,
    PAIR: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """The epilogue of what `_write` takes. `at` is the image and the first channel."""
    values = ptx.filled(0, 0)
    for i in tl.static_range(4):
        residual = None
        if epilogue.residual is not None:
            row, column = to.row + P.pairs[PAIR][i // 2][0], to.column + P.pairs[PAIR][i // 2][1]
            exists = (column < y.width) & (row * y.width < y.size)
            residual = tl.load(address(epilogue.residual, (at[0], at[1] + i % 2, row, column)), exists, 0)
        values += (combine(sums[i], epilogue, None if epilogue.bias is None else biases[i % 2], residual),)
    return values


@gluon.jit
def _convolve(
    x: Side,
    seen: Window,
    y: Side,
    to: Window,
    taps: tl.tuple,
    epilogue: EpilogueParams,
    biases: tl.tuple,
    at: tl.tuple,
    P: tl.constexpr,
) -> tl.tensor:
    """One patch. Returns NaN if a sum is not finite: what spoils one channel of a unit spoils them all."""
    held, sums, nan_probe = (ptx.filled(0, 0),) * 3, ptx.filled(4 * P.outputs * len(P.pairs), 0.0), 0.0
    for s in tl.static_range(len(P.terms)):
        held = read(x, seen, held, s, P.source)
        sums = ptx.products(sums, held[2], taps, P.terms[s], P.kind)
        for i in tl.static_range(len(P.ends[s])):
            for n in tl.static_range(P.outputs):
                four = ptx.part(sums, 4 * (P.ends[s][i] * P.outputs + n), 4)
                if n == 0:
                    nan_probe += (four[0] + four[2]) * 0.0
                four = _finished(
                    four, epilogue, ptx.part(biases, 2 * n, 2), y, to, (at[0], at[1] + 8 * n), P.ends[s][i], P
                )
                _write(y, to, four, P.ends[s][i], n, P)
    return nan_probe


@gluon.jit
def _correlate(sums: tl.tuple, x: Side, seen: Window, y: Side, given: Window, P: tl.constexpr) -> tl.tuple:
    left, right = (ptx.filled(0, 0),) * 3, (ptx.filled(0, 0),) * 3
    for s in tl.static_range(len(P.terms)):
        left, right = read(x, seen, left, s, P.source), read(y, given, right, s, P.dense)
        sums = ptx.products(sums, left[2], right[2], P.terms[s], P.kind)
    return sums


@gluon.jit
def grouped_forward(
    x: Side,
    y: Side,
    w: Filter,
    epilogue: EpilogueParams,
    flags: tl.tensor,
    share: Share,
    P: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Reads x and writes y; for a data gradient they change places. The filter passes through y's tiles."""
    shared, me, lane = ptx.shared_base() + RESERVED, assigned(share, P), ptx.thread_id() & 31
    if PDL:
        ptx.pdl_wait()
    if me.member >= P.team:
        if P.movers:
            supply(x, y, shared, share, me, P)
        return
    SIZE: tl.constexpr = P.merged * P.k * P.c * P.high * P.wide
    room, first = shared + y.offset, me.slab * P.units
    for start in tl.static_range(0, P.units * SIZE, 256 * P.multipliers):
        at = start + 8 * ptx.thread_id()
        wanted = at < tl.minimum(share.units - first, P.units) * SIZE
        ptx.copy_in(room + 2 * (at + divide(at, w.run)[0] * w.gap), w.pointer + (first * SIZE + at), 16, wanted)
    ptx.effect("cp.async.commit_group;")
    if not P.movers:
        prefetch(x, y, shared, share, me, P)
    own = (me.unit * P.parts + me.part) * P.outputs * 8 + (lane & 3) * 2
    channel, biases = tl.where(me.idle, 0, me.slab * P.dense.channels + own), ptx.filled(2 * P.outputs, 0.0)
    if epilogue.bias is not None:
        biases = ptx.filled(0, 0)
        for i in tl.static_range(2 * P.outputs):
            biases += (tl.load(address(epilogue.bias, (0, channel + i // 2 * 8 + i % 2, 0, 0))).to(tl.float32),)
    ptx.copies_wait(0 if P.movers else P.stages - 1)
    ptx.sync(0, P.threads)
    taps, nan_probe = _filter(w, room, me, P), 0.0

    for step in range(me.steps + 1):
        item, tile = item_of(share, me, me.worker + step * share.workers), shared + step % P.stages * share.stage
        source = corners(x, tile, item, me.unit * P.inputs * 8 + (lane & 3) * 2, P.source)
        result = corners(y, room + step % 2 * share.result, item, own, P.dense)
        patches, top = patch_count(share, me, item, step), item.band * share.down
        meet(x, y, shared, share, me, step, P)
        for turn in range(8 * me.member, patches, 8 * P.team):
            patch = divide(tl.minimum(turn + (lane >> 2), patches - 1), share.across)
            seen, to = window(x, source, top, patch, True, P.source), window(y, result, top, patch, True, P.dense)
            nan_probe += _convolve(x, seen, y, to, taps, epilogue, biases, (item.image, channel), P)
    if flags is not None:
        spoilt = ptx.any_lane(nan_probe != nan_probe).to(tl.int32)
        ptx.store(flags + tl.program_id(0) * P.multipliers + (ptx.thread_id() >> 5), (spoilt,), lane == 0)


@gluon.jit
def _tabulate(table: tl.tensor, sums: tl.tuple, me: Warp, steps: tl.tuple, P: tl.constexpr) -> None:
    """A row for each member of the team and channel of y, without the sums that cross from one group to another."""
    lane = ptx.thread_id() & 31
    for n in tl.static_range(2 * P.outputs):
        out = n // 2 * 8 + (lane & 3) * 2 + n % 2
        channel = me.part * P.inputs * 8 + (lane >> 2) - (out // P.k * P.c if P.merged > 1 else 0)
        row = table + 4 * (((me.member * P.units + me.unit) * P.merged * P.k + out) * P.pitch + channel * steps[0])
        for i in tl.static_range(len(P.chunks)):
            at = row + 4 * (8 * P.chunks[i][2] * steps[0] + (P.chunks[i][0] * P.wide + P.chunks[i][1]) * steps[1])
            own = inside(channel + 8 * P.chunks[i][2], P.c) if P.merged > 1 else True
            ptx.store_shared(at, (sums[4 * (i // 2 * P.outputs + n // 2) + i % 2 * 2 + n % 2],), own)


@gluon.jit
def grouped_weight(
    x: Side, y: Side, partials: tl.tensor, steps: tl.tuple, share: Share, P: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Each block writes one partial sum of its slab's filter. `steps` are the strides of x's channels and of taps."""
    shared, me, lane = ptx.shared_base() + RESERVED, assigned(share, P), ptx.thread_id() & 31
    if PDL:
        ptx.effect("griddepcontrol.wait;")
    if me.member >= P.team:
        if P.movers:
            supply(x, y, shared, share, me, P)
    else:
        if not P.movers:
            prefetch(x, y, shared, share, me, P)
        sums = ptx.filled(4 * P.outputs * ((len(P.chunks) + 1) // 2), 0.0)
        for step in range(me.steps + 1):
            item, tile = item_of(share, me, me.worker + step * share.workers), shared + step % P.stages * share.stage
            source = corners(x, tile, item, (me.unit * P.parts + me.part) * P.inputs * 8 + (lane >> 2), P.source)
            dense = corners(y, tile + y.offset, item, me.unit * P.outputs * 8 + (lane >> 2), P.dense)
            patches, top = patch_count(share, me, item, step), item.band * share.down
            meet(x, y, shared, share, me, step, P)
            for turn in range(4 * me.member, patches, 4 * P.team):
                own = turn + (lane & 3)
                patch, live = divide(tl.minimum(own, patches - 1), share.across), own < patches
                seen, given = window(x, source, top, patch, live, P.source), window(y, dense, top, patch, live, P.dense)
                sums = _correlate(sums, x, seen, y, given, P)
        _tabulate(shared, sums, me, steps, P)
    if PDL:  # any earlier, and the blocks that total the partial sums would crowd onto a few idle multiprocessors
        ptx.effect("griddepcontrol.launch_dependents;")
    ptx.sync(0, P.threads)
    ROW: tl.constexpr = P.c * P.high * P.wide
    ROWS: tl.constexpr = P.merged * P.k
    first = me.slab * P.units
    count = tl.minimum(share.units - first, P.units) * (ROWS * ROW)
    for start in range(0, count, P.vector * P.threads):
        at, total = start + P.vector * ptx.thread_id(), ptx.filled(P.vector, 0.0)
        entry = tl.minimum(at, count - P.vector)
        entry += entry // ROW * (P.pitch - ROW)
        for member in tl.static_range(P.team):
            words = ptx.load_shared(shared + 4 * (member * P.units * ROWS * P.pitch + entry), 4 * P.vector)
            total = ptx.added(total, ptx.widened(words, tl.float32))
        ptx.store(partials + ((me.worker * share.units + first) * (ROWS * ROW) + at), total, at < count)
