"""Each column's mean and spread, taken from 16-bit results while they are staged, for a normalisation that follows.

A lane reads two neighbouring columns of each chunk, down the rows that its own warp staged, so threads never meet
and a chunk takes four registers. They hold the mean so far and the squares about it, and last from tile to tile.
Each new value is taken less that mean, so a large mean cancels before anything is squared.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.integers import divide
from .ring import swizzled


class Tally(NamedTuple):
    """How many rows a lane has seen, and for each chunk (mean, squares) of one column and then of the other."""

    count: Any
    chunks: Any


class Rows(NamedTuple):
    """Of the rows that a warp is storing: which exist, with this lane's first as bit 0; and, for the lane, whether
    they are the first of its tally, and one over its new count."""

    present: Any
    opening: Any
    share: Any


class Ledger(NamedTuple):
    """A kernel argument: where tallies end up, as pieces of the normalisation's statistics, `pitch` to a channel."""

    pieces: Any
    channels: int
    pitch: int


class Turns(NamedTuple):
    """A kernel argument. Items count (set, tile of rows, tile of `columns`), with `tiles` of rows in a set. A
    cluster keeps its columns and takes every `workers`th tile of rows; `parts` of the clusters meet any one set."""

    ledger: Ledger
    columns: Any
    tiles: Any
    workers: Any
    parts: int


@gluon.jit
def blank(COLUMNS: tl.constexpr, K: tl.constexpr) -> Tally:
    count, chunks = 0, ()
    for _ in tl.static_range(0, COLUMNS, tl.constexpr(K.drain.chunk)):
        chunks = chunks + (ptx.filled(4, 0.0),)
    return Tally(count, chunks)


@gluon.jit
def admit(count: tl.tensor, where: tl.tuple, crew: tl.tuple, K: tl.constexpr, PLACE: tl.constexpr) -> tl.tuple:
    """The new count and the `Rows`. The lanes that a narrow chunk leaves over take turns at the rows."""
    _, exists = PLACE(where.work, where.tile, where.row + 16 * crew.warp + (crew.lane & 15), 0, crew.lane * 0, K)
    present = ptx.instruction("vote.sync.ballot.b32 {0}, {1}, -1;", tl.int32, exists)
    present = (present >> (crew.lane // (K.drain.chunk // 2))) & (0xFFFF // ((1 << 64 // K.drain.chunk) - 1))
    total = count + ptx.instruction("popc.b32 {0}, {1};", tl.int32, present)
    share = ptx.instruction("rcp.approx.ftz.f32 {0}, {1};", tl.float32, tl.maximum(total, 1).to(tl.float32))
    return total, Rows(present, (count == 0) & ((present & 1) != 0), share)


@gluon.jit
def _merged(mean: tl.tensor, squares: tl.tensor, values: tl.tuple, rows: Rows) -> tl.tuple:
    mean = tl.where(rows.opening, values[0], mean)
    plain, squared = -0.0, -0.0
    for i in tl.static_range(len(values)):
        difference = tl.where((rows.present & (1 << i * 16 // len(values))) != 0, values[i] - mean, 0.0)
        plain += difference
        squared += difference * difference
    step = plain * rows.share
    return mean + step, squares + (squared - step * plain)


@gluon.jit
def counted(
    chunk: tl.tuple, buffer: tl.tensor, rows: Rows, crew: tl.tuple, KIND: tl.constexpr, K: tl.constexpr
) -> tl.tuple:
    """A chunk's four numbers, with the warp's rows of a staging buffer added. Each load takes 128 bytes in a row."""
    buffer += 32 * K.drain.chunk * crew.warp
    left, right = (), ()
    for i in tl.static_range(tl.constexpr(K.drain.chunk // 4)):
        pair = ptx.widened(ptx.load_shared(buffer + swizzled(128 * i + 4 * crew.lane, 2 * K.drain.chunk), 4), KIND)
        left, right = left + (pair[0],), right + (pair[1],)
    return _merged(chunk[0], chunk[1], left, rows) + _merged(chunk[2], chunk[3], right, rows)


@gluon.jit
def enter(
    tally: Tally,
    ledger: Ledger,
    entry: tl.tensor,
    where: tl.tuple,
    crew: tl.tuple,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    PLACE: tl.constexpr,
) -> None:
    """Store a warpgroup's tallies as its `entry`: a piece for each warp and each turn at the rows."""
    LANES: tl.constexpr = K.drain.chunk // 2
    piece = (4 * entry + crew.warp) * (32 // LANES) + crew.lane // LANES
    own, count = 2 * (crew.lane % LANES), tally.count.to(tl.float32)
    for i in tl.static_range(len(tally.chunks)):
        column = i * K.drain.chunk + own
        index, _ = PLACE(where.work, where.tile, where.row, column & ~7, column & 7, K)
        for j in tl.static_range(2):
            numbers = count, tally.chunks[i][2 * j], tally.chunks[i][2 * j + 1], count
            wanted = (column < COLUMNS) & (index[5] < ledger.channels)
            ptx.store(ledger.pieces + 4 * ((index[5] + j) * ledger.pitch + piece), numbers, wanted)


@gluon.jit
def part_of(turns: Turns, item: tl.tensor) -> tl.tuple:
    """Which of all the sets' parts an item belongs to, and whether it is that part's last."""
    set, tile = divide(divide(item, turns.columns)[0], turns.tiles)
    return set * turns.parts + divide(tile, turns.workers)[1], tile + turns.workers.size >= turns.tiles.size
