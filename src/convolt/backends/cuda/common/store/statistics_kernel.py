"""Each column's mean and spread, taken from 16-bit results while they are staged, for a normalisation that follows.

A lane reads two neighbouring columns of each chunk, down the rows that its own warp staged, so no thread waits
and a chunk takes four registers. They hold the mean so far and the squares about it, and last from tile to tile.
Each new value is taken less that mean, so a large mean cancels before anything is squared. When a warpgroup leaves a
set, its threads merge what they hold into one piece for each column, so a set has a few hundred whatever its size.

The same four registers may hold plain sums instead, which `expression_kernel` adds to.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from .. import ptx
from ..integers import divide
from ..ptx import swizzled


class Statistics(NamedTuple):
    """How many rows a lane has seen, and for each chunk (mean, squares) of one column and then of the other."""

    count: Any
    chunks: Any


class Rows(NamedTuple):
    """Of the rows that a warp is storing: which exist, with this lane's first as bit 0; and, for the lane, whether
    they are the first that it counts, and one over its new count."""

    present: Any
    are_first: Any
    inverse_count: Any


class StatisticsSchedule(NamedTuple):
    """A kernel argument. There are `pitch` `pieces` for each channel, and columns count (`phases`, `channels`).

    Tiles count (set, m-block, n-block). A team has a member for each n-block, which keeps its columns, and takes every
    `teams`th m-block; `parts` of the teams meet any one set.
    """

    pieces: Any
    pitch: int
    phases: int
    channels: Any
    num_n_blocks: Any
    m_blocks_per_set: Any
    teams: Any
    parts: int


@gluon.jit
def empty_statistics(BLOCK_N: tl.constexpr, C: tl.constexpr) -> Statistics:
    count, chunks = 0, ()
    for _ in tl.static_range(0, BLOCK_N, tl.constexpr(C.store.chunk_n)):
        chunks = chunks + (ptx.filled(4, 0.0),)
    return Statistics(count, chunks)


@gluon.jit
def count_rows(
    count: tl.tensor, sub: tl.tuple, ctx: tl.tuple, C: tl.constexpr, OUTPUT_COORDS: tl.constexpr
) -> tl.tuple:
    """The new count and the `Rows`. The lanes that a narrow chunk leaves over take turns at the rows."""
    _, exists = OUTPUT_COORDS(sub.params, sub.tile, sub.row + 16 * ctx.warp + (ctx.lane & 15), 0, ctx.lane * 0, C)
    present = ptx.instruction("vote.sync.ballot.b32 {0}, {1}, -1;", tl.int32, exists)
    OWN_ROWS: tl.constexpr = 0xFFFF // ((1 << 64 // C.store.chunk_n) - 1)  # every first, second or fourth of 16 bits
    present = (present >> (ctx.lane // (C.store.chunk_n // 2))) & OWN_ROWS
    total = count + ptx.instruction("popc.b32 {0}, {1};", tl.int32, present)
    inverse = ptx.instruction("rcp.approx.ftz.f32 {0}, {1};", tl.float32, tl.maximum(total, 1).to(tl.float32))
    return total, Rows(present, (count == 0) & ((present & 1) != 0), inverse)


@gluon.jit
def _if_present(value: tl.tensor, rows: Rows, BIT: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The value, or zero if that row does not exist.

    ptxas (12.8 to 13.3) tests several bits at once with R2P. Where a warp stores four or more subtiles it overlaps
    them, and one R2P can overwrite a predicate of another that is still to be read. `row_masks` needs no predicate.
    """
    if C.store.row_masks:
        mask = ptx.instruction("bfe.s32 {0}, {1}, {2}, 1;", tl.int32, rows.present, BIT)
        kept = ptx.instruction("and.b32 {0}, {1}, {2};", tl.float32, value, mask)
    else:
        kept = tl.where((rows.present & (1 << BIT)) != 0, value, 0.0)
    return kept


@gluon.jit
def _welford(mean: tl.tensor, squares: tl.tensor, values: tl.tuple, rows: Rows, C: tl.constexpr) -> tl.tuple:
    """Welford's update, for several values at once."""
    mean = tl.where(rows.are_first, values[0], mean)
    plain, squared = -0.0, -0.0  # adding to -0.0 compiles to nothing
    for i in tl.static_range(len(values)):
        difference = _if_present(values[i] - mean, rows, i * 16 // len(values), C)
        plain += difference
        squared += difference * difference
    step = plain * rows.inverse_count
    return mean + step, squares + (squared - step * plain)


@gluon.jit
def accumulate_chunk(
    chunk: tl.tuple, buffer: tl.tensor, rows: Rows, ctx: tl.tuple, DTYPE: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """A chunk's four numbers, with the warp's rows of a staging buffer added. Each load takes 128 bytes in a row."""
    buffer += 16 * 2 * C.store.chunk_n * ctx.warp
    left, right = (), ()
    for i in tl.static_range(tl.constexpr(C.store.chunk_n // 4)):
        pair = ptx.widened(ptx.load_shared(buffer + swizzled(128 * i + 4 * ctx.lane, 2 * C.store.chunk_n), 4), DTYPE)
        left, right = left + (pair[0],), right + (pair[1],)
    return _welford(chunk[0], chunk[1], left, rows, C) + _welford(chunk[2], chunk[3], right, rows, C)


@gluon.jit
def _exchange(values: tl.tuple, ctx: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """The four floats of each of the warpgroup's threads that has the same columns as this one."""
    LANES: tl.constexpr = C.store.chunk_n // 2
    ptx.sync(1 + ctx.consumer, 128)  # for all four warps to finish with the staging buffer
    ptx.store_shared(ctx.staging + 16 * (32 * ctx.warp + ctx.lane), values, True)
    ptx.sync(1 + ctx.consumer, 128)  # for their values
    everyone, peers = (), ctx.staging
    if C.store.column_warps < 4:
        peers += 16 * 32 * (ctx.warp & -C.store.column_warps)
    for first in tl.static_range(0, 32 * C.store.column_warps, LANES):
        everyone = everyone + (ptx.widened(ptx.load_shared(peers + 16 * (first + ctx.lane % LANES), 16), tl.float32),)
    return everyone


@gluon.jit
def _merged(counts: tl.tuple, chunks: tl.tuple, COLUMN: tl.constexpr) -> tl.tuple:
    """One column's piece from those of several threads, by Chan's update."""
    count, mean, squares = counts[0][0], chunks[0][2 * COLUMN], chunks[0][2 * COLUMN + 1]
    for i in tl.static_range(1, len(counts)):
        difference = chunks[i][2 * COLUMN] - mean
        step = difference * (counts[i][0] / tl.maximum(count + counts[i][0], 1.0))
        squares += chunks[i][2 * COLUMN + 1] + step * (difference * count)
        mean = tl.where(count == 0, chunks[i][2 * COLUMN], mean + step)
        count += counts[i][0]
    return count, mean, squares, count


@gluon.jit
def _summed(chunks: tl.tuple, COLUMN: tl.constexpr) -> tl.tuple:
    sums = ptx.part(chunks[0], 2 * COLUMN, 2)
    for i in tl.static_range(1, len(chunks)):
        sums = ptx.added(sums, ptx.part(chunks[i], 2 * COLUMN, 2))
    return sums


@gluon.jit
def store_statistics(
    statistics: Statistics,
    schedule: StatisticsSchedule,
    entry: tl.tensor,
    n: tl.tensor,
    ctx: tl.tuple,
    BLOCK_N: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Store a warpgroup's statistics of the columns from `n` on, as its `entry` among all the sets' pieces."""
    if C.store.tma:
        ptx.stores_wait(0)  # for TMA to read the staging buffer, through which the threads now meet
    thread = 32 * (ctx.warp if C.store.column_warps == 4 else ctx.warp % C.store.column_warps) + ctx.lane
    if C.store.sums:  # lanes count (pair, 8 columns)
        own = thread % (C.store.chunk_n // 8) * 8 + thread // (C.store.chunk_n // 8) * 2
    else:
        own, counts = 2 * thread, _exchange(ptx.filled(4, statistics.count.to(tl.float32)), ctx, C)
    for i in tl.static_range(len(statistics.chunks)):
        chunks = _exchange(statistics.chunks[i], ctx, C)
        column = i * C.store.chunk_n + own
        phase, channel = divide(n + column, schedule.channels)
        wanted = (thread < C.store.chunk_n // 2) & (column < BLOCK_N) & (phase < schedule.phases)
        for j in tl.static_range(2):
            piece = (channel + j) * schedule.pitch + entry * schedule.phases + phase
            numbers = _summed(chunks, j) if C.store.sums else _merged(counts, chunks, j)
            ptx.store(schedule.pieces + len(numbers) * piece, numbers, wanted)
    ptx.sync(1 + ctx.consumer, 128)  # for the last reads, before a warp stages its next rows


@gluon.jit
def part_of(schedule: StatisticsSchedule, index: tl.tensor) -> tl.tuple:
    """Which of all the sets' parts a tile belongs to, and whether it is that part's last."""
    set, m_block = divide(divide(index, schedule.num_n_blocks)[0], schedule.m_blocks_per_set)
    part = set * schedule.parts + divide(m_block, schedule.teams)[1]
    return part, m_block + schedule.teams.size >= schedule.m_blocks_per_set.size
