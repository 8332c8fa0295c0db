"""The channels-first depthwise kernels: one for forward and transposed passes, and one for weight gradients.

Tile: a thread owns one patch, rows x columns outputs of one channel, while its block steps through the batch or
through the depth of a volume. cp.async fills a ring of `STAGES` buffers ahead of the arithmetic.

Reuse: the thread's addresses, masks and filter are worked out once and stay in registers. Each row of a window is
read once and multiplied by every filter row that meets it; in a volume that includes the filter's other planes, whose
accumulators are carried from step to step. So few instructions are left but the products, and memory sets the pace.

Small filters use multiply-adds. Large ones are `banded`: along the width, a filter row is a banded (Toeplitz) matrix,
by which `mma.sync` multiplies a row from each of the warp's eight patches. In a fragment, `lane >> 2` is the row and
`(lane & 3) * 2` the first of two columns. The band's zeros can spread a NaN, so those kernels set NaN flags for repair.

`P` is a `ChannelsFirstTable`.
"""

from typing import Any

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.epilogue import EpilogueParams, Strided, address
from ..common.integers import Divisor, divide
from .block_kernel import SPILL_PITCH, THREADS, apply_epilogue, load_acc, next_stage, spill_acc, sum_columns
from .channels_first_copy_kernel import (
    Run,
    TensorParams,
    ThreadContext,
    ThreadMap,
    clear_zero_row,
    copy_run_in,
    copy_run_out,
    open_run,
    patch_origin,
    read_row,
    thread_context,
    write_row,
)


@gluon.jit
def _band_tap(block: tl.tensor, element: tl.tensor, P: tl.constexpr) -> Any:
    """The tap in one half of this thread's register of a block of the band, and whether there is one."""
    lane = ptx.thread_id() & 31
    source, out = (lane & 3) * 2 + (P.first + 8 * block + element), lane >> 2
    shift = (out - source * P.stride if P.transposed else source - out * P.stride) + P.before
    return shift // P.dilation, (shift % P.dilation == 0) & (shift >= 0) & (shift < P.taps * P.dilation)


@gluon.jit
def _filter(w: Strided, channel: tl.tensor, multiplier: Divisor, P: tl.constexpr) -> Any:
    """One channel's filter: a float32 for each tap, or this thread's fragments of each row's band."""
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
def _accumulate(
    acc: tl.tuple,
    other: tl.tuple,
    tensor: TensorParams,
    run: Run,
    shared: tl.tensor,
    step: tl.tensor,
    stage: tl.tensor,
    P: tl.constexpr,
) -> Any:
    """Add the products of one step's planes."""
    for i in tl.static_range(len(P.rows)):
        plane = patch_origin(tensor, run, step, stage, True, P.rows[i].plane, P.source)
        values = read_row(tensor, run, shared, plane, P.rows[i].row, P.source)
        if not P.banded:
            values = ptx.widened(values, P.source.dtype, P.source.halves)
        elif P.wgrad:  # the sum then runs over the patches
            values = ptx.transposed(values)
        for j in tl.static_range(len(P.copies)):  # times a 1 that the assembler cannot see, or it would undo them
            values += (values[P.copies[j]] * tl.minimum(tensor.width, 1),)
        acc = ptx.products(acc, values, other, P.rows[i].terms, P.operand)
    return acc


@gluon.jit
def _prefetch(
    source: TensorParams,
    run: Run,
    other: TensorParams,
    second: Run,
    ctx: ThreadContext,
    step: tl.tensor,
    stage: tl.tensor,
    P: tl.constexpr,
) -> None:
    """The source's planes of a step, and those that it needs of another tensor, if there is one."""
    copy_run_in(source, run, ctx, step, stage, step < ctx.stop + P.lag, P.source)
    if other is not None:
        step -= P.late
        copy_run_in(other, second, ctx, step, stage, (step >= ctx.start) & (step < ctx.stop), P.other)
    ptx.effect("cp.async.commit_group;")


@gluon.jit
def _prologue(
    source: TensorParams,
    run: Run,
    other: TensorParams,
    second: Run,
    ctx: ThreadContext,
    P: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Queue all the stages but one."""
    if PDL:
        ptx.pdl_wait()
    for early in tl.static_range(STAGES - 1):
        _prefetch(source, run, other, second, ctx, ctx.start + early, early, P)


@gluon.jit
def depthwise_channels_first(
    source: TensorParams,
    result: TensorParams,
    residual: TensorParams,
    w: Strided,
    multiplier: Divisor,
    epilogue: EpilogueParams,
    nan_flags: tl.tensor,
    thread_map: ThreadMap,
    P: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A step begins one set of outputs, and finishes the set that was begun `P.lag` steps before."""
    shared, ctx = ptx.shared_base(), thread_context(thread_map, P)
    clear_zero_row(shared, thread_map)
    run, out = open_run(source, ctx, shared, P.source), open_run(result, ctx, shared, P.dense)
    added = None if residual is None else open_run(residual, ctx, shared, P.other)
    _prologue(source, run, residual, added, ctx, P, STAGES, PDL)
    taps = _filter(w, ctx.own.channel, multiplier, P)
    biases = None
    if epilogue.bias is not None:
        biases = ptx.filled(P.across, tl.load(address(epilogue.bias, (0, ctx.own.channel, 0, 0, 0))).to(tl.float32))

    carried, nan_probe, stage, spare = ptx.filled(P.lag * P.outputs, 0.0), 0.0, 0, STAGES - 1
    for step in range(ctx.start, ctx.stop + P.lag):
        ptx.copies_wait(STAGES - 2)  # this thread's copies for the step have landed
        ptx.sync(0, THREADS)  # everyone's have; the step before has freed its stage and stored its results
        _prefetch(source, run, residual, added, ctx, step + (STAGES - 1), spare, P)
        done = step - P.lag
        if done > ctx.start:  # results alternate between two buffers: one leaves while the other is written
            copy_run_out(result, out, ctx, done - 1, (done - 1 - ctx.start) & 1, P.dense)
        acc = _accumulate(ptx.filled(P.outputs, 0.0) + carried, taps, source, run, shared, step, stage, P)
        carried, finished = ptx.part(acc, 0, P.lag * P.outputs), ptx.part(acc, P.lag * P.outputs, P.outputs)
        for i in tl.static_range(0, P.outputs * P.banded, 2):  # what spoils one sum of a pair leaves neither finite
            nan_probe += finished[i] * 0.0
        for i in tl.static_range(P.dense.planes):
            plane = patch_origin(result, out, done, (done - ctx.start) & 1, done >= ctx.start, i, P.dense)
            for row in tl.static_range(P.dense.rows):
                words = None
                if residual is not None:
                    at = patch_origin(residual, added, done, stage, done >= ctx.start, i, P.other)
                    words = read_row(residual, added, shared, at, row, P.other)
                    words = ptx.widened(words, P.other.dtype, 2 if P.banded else P.other.halves)
                values = apply_epilogue(
                    ptx.part(finished, (i * P.dense.rows + row) * P.across, P.across), epilogue, biases, words
                )
                write_row(result, out, plane, values, row, P.dense)
        stage, spare = next_stage(stage, STAGES), stage
    ptx.sync(0, THREADS)  # the last step's results are in shared memory
    copy_run_out(result, out, ctx, ctx.stop - 1, (ctx.stop - 1 - ctx.start) & 1, P.dense)
    if P.banded:
        found_nan = ptx.any_lane(nan_probe != nan_probe).to(tl.int32)
        ptx.store(
            nan_flags + tl.program_id(0) * (THREADS // 32) + (ptx.thread_id() >> 5),
            (found_nan,),
            ptx.thread_id() & 31 == 0,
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
                at = table + register * SPILL_PITCH + (warp + (source & 7) * 4 + out // 2) * 4
                total += load_acc(at)
    else:
        total = sum_columns(table + tap * SPILL_PITCH, team, 1)
    return total


@gluon.jit
def depthwise_channels_first_wgrad(
    source: TensorParams,
    dense: TensorParams,
    partials: Strided,
    team: Divisor,
    together: Divisor,
    thread_map: ThreadMap,
    P: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The accumulators are the filter's taps, and y's patches of the last `P.lag` steps wait in registers.

    Each `team` of threads, which share a channel in one run or in several `together`, writes a partial sum.
    """
    shared, ctx = ptx.shared_base(), thread_context(thread_map, P)
    clear_zero_row(shared, thread_map)
    run, own = open_run(source, ctx, shared, P.source), open_run(dense, ctx, shared, P.dense)
    _prologue(source, run, dense, own, ctx, P, STAGES, PDL)

    acc, stage, spare = ptx.filled(P.filter_rows * P.per_row, 0.0), 0, STAGES - 1
    earlier = ptx.filled(P.lag * P.outputs // 2, 0) if P.banded else ptx.filled(P.lag * P.outputs, 0.0)
    for step in range(ctx.start, ctx.stop + P.lag):
        ptx.copies_wait(STAGES - 2)  # this thread's copies for the step have landed
        ptx.sync(0, THREADS)  # everyone's have, and the step before has freed its stage
        _prefetch(source, run, dense, own, ctx, step + (STAGES - 1), spare, P)
        plane, latest = patch_origin(dense, own, step, stage, step < ctx.stop, 0, P.dense), ptx.filled(0, 0)
        for row in tl.static_range(P.dense.rows):
            words = read_row(dense, own, shared, plane, row, P.dense)
            latest += ptx.transposed(words) if P.banded else ptx.widened(words, P.dense.dtype, P.dense.halves)
        acc = _accumulate(acc, latest + earlier, source, run, shared, step, stage, P)
        earlier = ptx.part(latest + earlier, 0, len(earlier))
        stage, spare = next_stage(stage, STAGES), stage

    table = spill_acc(shared, acc)
    _, member = divide(ptx.thread_id(), team)
    table += (ptx.thread_id() - member) * 4
    part, _ = divide(ctx.chunk * thread_map.parts.size + ctx.part, together)
    for first in range(0, P.filter_rows * P.taps, team.size):
        tap = first + member
        total = _tap_sum(table, team.size, tl.minimum(tap, P.filter_rows * P.taps - 1), P)
        inside = tl.where(thread_map.pack > 1, ctx.live, ctx.exists) & (tap < P.filter_rows * P.taps)
        ptx.store(
            address(partials, (part, ctx.own.channel, tap)), (total.to(partials.pointer.dtype.element_ty),), inside
        )
