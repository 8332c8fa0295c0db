"""The channels-first kernels: one for forward and transposed passes, and one for weight gradients.

A thread keeps one patch of one channel while its block steps through the batch, or through the depth of a volume.
Its addresses, masks and filter are therefore worked out once, and copies run ahead of the arithmetic. Each row of a
window is loaded once and multiplied by every filter row that meets it; in a volume, that includes the filter's other
planes, whose sums wait in registers.

Small filters use multiply-adds. Large ones are `banded`: along the width, a filter row is a banded matrix, by which
tensor cores multiply a row from each of the warp's eight patches.
"""

from typing import Any

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.epilogue import EpilogueParams, Strided, address
from ..common.integers import Divisor, divide
from .runs import Run, Side, Split, Worker, clear, fetch, flush, following, opened, origin, read, worker, write
from .sums import PITCH, THREADS, combined, entry, tabled, team_sum


@gluon.jit
def _band_tap(block: tl.tensor, element: tl.tensor, P: tl.constexpr) -> Any:
    """The tap in one half of this thread's register of a block of the band, and whether there is one."""
    lane = ptx.thread_id() & 31
    source, out = (lane & 3) * 2 + (P.first + 8 * block + element), lane >> 2
    shift = (out - source * P.stride if P.transposed else source - out * P.stride) + P.before
    return shift // P.dilation, (shift % P.dilation == 0) & (shift >= 0) & (shift < P.taps * P.dilation)


@gluon.jit
def _filter(w: Strided, channel: tl.tensor, multiplier: Divisor, P: tl.constexpr) -> Any:
    group, member = divide(channel, multiplier)
    held, taps = ptx.filled(0, 0), ptx.filled(0, 0)
    for i in tl.static_range(2 * P.per_row * P.banded):
        taps += (_band_tap(i // 2, i % 2, P),)
    for row in tl.static_range(P.filter_rows):
        start = address(w, (group, member, row // P.taps_high, row % P.taps_high, 0))
        for i in tl.static_range(P.per_row):
            if P.banded:
                low = tl.load(start + taps[2 * i][0] * w.strides[4], taps[2 * i][1], 0)
                high = tl.load(start + taps[2 * i + 1][0] * w.strides[4], taps[2 * i + 1][1], 0)
                held += (ptx.instruction("mov.b32 {0}, <<{1}, {2}>>;", tl.int32, low, high),)
            else:
                held += (tl.load(start + i * w.strides[4]).to(tl.float32),)
    return held


@gluon.jit
def _multiply(
    sums: tl.tuple,
    other: tl.tuple,
    side: Side,
    run: Run,
    shared: tl.tensor,
    step: tl.tensor,
    stage: tl.tensor,
    P: tl.constexpr,
) -> Any:
    """Add the products of one step's planes."""
    for i in tl.static_range(len(P.rows)):
        plane = origin(side, run, step, stage, True, P.rows[i].plane, P.source)
        values = read(side, run, shared, plane, P.rows[i].row, P.source)
        if not P.banded:
            values = ptx.widened(values, P.source.kind, P.source.halves)
        elif P.weight:  # the sum then runs over the patches
            values = ptx.transposed(values)
        for j in tl.static_range(len(P.copies)):  # times a 1 that the assembler cannot see, or it would undo them
            values += (values[P.copies[j]] * tl.minimum(side.width, 1),)
        sums = ptx.products(sums, values, other, P.rows[i].terms, P.operand)
    return sums


@gluon.jit
def _prefetch(
    source: Side, run: Run, other: Side, second: Run, me: Worker, step: tl.tensor, stage: tl.tensor, P: tl.constexpr
) -> None:
    """The source's planes of a step, and those that it needs of another tensor, if there is one."""
    fetch(source, run, me, step, stage, step < me.stop + P.lag, P.source)
    if other is not None:
        step -= P.late
        fetch(other, second, me, step, stage, (step >= me.start) & (step < me.stop), P.other)
    ptx.effect("cp.async.commit_group;")


@gluon.jit
def _prime(
    source: Side,
    run: Run,
    other: Side,
    second: Run,
    me: Worker,
    P: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Queue all the stages but one."""
    if PDL:
        ptx.pdl_wait()
    for early in tl.static_range(STAGES - 1):
        _prefetch(source, run, other, second, me, me.start + early, early, P)


@gluon.jit
def depthwise_planes(
    source: Side,
    result: Side,
    residual: Side,
    w: Strided,
    multiplier: Divisor,
    epilogue: EpilogueParams,
    flags: tl.tensor,
    split: Split,
    P: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    shared, me = ptx.shared_base(), worker(split, P)
    clear(shared, split)
    run, out = opened(source, me, shared, P.source), opened(result, me, shared, P.dense)
    added = None if residual is None else opened(residual, me, shared, P.other)
    _prime(source, run, residual, added, me, P, STAGES, PDL)
    taps = _filter(w, me.own.channel, multiplier, P)
    biases = None
    if epilogue.bias is not None:
        biases = ptx.filled(P.across, tl.load(address(epilogue.bias, (0, me.own.channel, 0, 0, 0))).to(tl.float32))

    carried, nan_probe, stage, spare = ptx.filled(P.lag * P.outputs, 0.0), 0.0, 0, STAGES - 1
    for step in range(me.start, me.stop + P.lag):
        ptx.copies_wait(STAGES - 2)
        ptx.sync(0, THREADS)
        _prefetch(source, run, residual, added, me, step + (STAGES - 1), spare, P)
        done = step - P.lag
        if done > me.start:
            flush(result, out, me, done - 1, (done - 1 - me.start) & 1, P.dense)
        sums = _multiply(ptx.filled(P.outputs, 0.0) + carried, taps, source, run, shared, step, stage, P)
        carried, finished = ptx.part(sums, 0, P.lag * P.outputs), ptx.part(sums, P.lag * P.outputs, P.outputs)
        for i in tl.static_range(0, P.outputs * P.banded, 2):  # what spoils one sum of a pair leaves neither finite
            nan_probe += finished[i] * 0.0
        for i in tl.static_range(P.dense.planes):
            plane = origin(result, out, done, (done - me.start) & 1, done >= me.start, i, P.dense)
            for row in tl.static_range(P.dense.rows):
                words = None
                if residual is not None:
                    at = origin(residual, added, done, stage, done >= me.start, i, P.other)
                    words = read(residual, added, shared, at, row, P.other)
                    words = ptx.widened(words, P.other.kind, 2 if P.banded else P.other.halves)
                values = combined(
                    ptx.part(finished, (i * P.dense.rows + row) * P.across, P.across), epilogue, biases, words
                )
                write(result, out, plane, values, row, P.dense)
        stage, spare = following(stage, STAGES), stage
    ptx.sync(0, THREADS)
    flush(result, out, me, me.stop - 1, (me.stop - 1 - me.start) & 1, P.dense)
    if P.banded:
        seen = ptx.any_lane(nan_probe != nan_probe).to(tl.int32)
        ptx.store(
            flags + tl.program_id(0) * (THREADS // 32) + (ptx.thread_id() >> 5), (seen,), ptx.thread_id() & 31 == 0
        )


@gluon.jit
def _tap_sum(table: tl.tensor, team: tl.tensor, tap: tl.tensor, P: tl.constexpr) -> Any:
    """One tap's sum over a team of threads. In a banded patch it lies along a diagonal of each warp's matrix."""
    total = 0.0
    if P.banded:
        row, across = tap // P.taps, tap % P.taps
        for warp in range(0, team, 32):
            for out in tl.static_range(8):
                source = across * P.dilation + (out * P.stride - P.before - P.first)
                register = row * P.per_row + (source >> 3) * 2 + out % 2
                at = table + register * PITCH + (warp + (source & 7) * 4 + out // 2) * 4
                total += entry(at)
    else:
        total = team_sum(table + tap * PITCH, team, 1)
    return total


@gluon.jit
def depthwise_planes_weight(
    source: Side,
    dense: Side,
    partials: Strided,
    team: Divisor,
    together: Divisor,
    split: Split,
    P: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each `team` of threads, which share a channel in one run or in several `together`, writes a partial sum."""
    shared, me = ptx.shared_base(), worker(split, P)
    clear(shared, split)
    run, own = opened(source, me, shared, P.source), opened(dense, me, shared, P.dense)
    _prime(source, run, dense, own, me, P, STAGES, PDL)

    sums, stage, spare = ptx.filled(P.filter_rows * P.per_row, 0.0), 0, STAGES - 1
    earlier = ptx.filled(P.lag * P.outputs // 2, 0) if P.banded else ptx.filled(P.lag * P.outputs, 0.0)
    for step in range(me.start, me.stop + P.lag):
        ptx.copies_wait(STAGES - 2)
        ptx.sync(0, THREADS)
        _prefetch(source, run, dense, own, me, step + (STAGES - 1), spare, P)
        plane, latest = origin(dense, own, step, stage, step < me.stop, 0, P.dense), ptx.filled(0, 0)
        for row in tl.static_range(P.dense.rows):
            words = read(dense, own, shared, plane, row, P.dense)
            latest += ptx.transposed(words) if P.banded else ptx.widened(words, P.dense.kind, P.dense.halves)
        sums = _multiply(sums, latest + earlier, source, run, shared, step, stage, P)
        earlier = ptx.part(latest + earlier, 0, len(earlier))
        stage, spare = following(stage, STAGES), stage

    table = tabled(shared, sums)
    _, member = divide(ptx.thread_id(), team)
    table += (ptx.thread_id() - member) * 4
    part, _ = divide(me.chunk * split.parts.size + me.part, together)
    for first in range(0, P.filter_rows * P.taps, team.size):
        tap = first + member
        total = _tap_sum(table, team.size, tl.minimum(tap, P.filter_rows * P.taps - 1), P)
        inside = tl.where(split.pack > 1, me.live, me.exists) & (tap < P.filter_rows * P.taps)
        ptx.store(
            address(partials, (part, me.own.channel, tap)), (total.to(partials.pointer.dtype.element_ty),), inside
        )
