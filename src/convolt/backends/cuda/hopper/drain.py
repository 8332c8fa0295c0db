"""From a warpgroup's sums, through the epilogue, to the result in any layout.

Each kernel supplies PLACE(work, tile, row, column, within, K): the coordinates of the element `within` columns
past a multiple of 8, and whether it exists. Nothing here knows more of the geometry. K is the kernel's
configuration, and `K.drain` its `Drain`.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ....problem import Epilogue, View
from .. import threads as t
from ..epilogue import Finish, Strided, address, combine, finishing, strided
from ..launch import TensorMap, Written
from .operands import mappable

CACHED = 16 << 20  # bytes of a result whose sectors are completed before they leave the cache


@dataclass(frozen=True)
class Drain:
    """16-bit results are `staged` in shared memory, `chunk` columns at a time, so that stores are whole lines.

    They then go `vector` elements at once along the columns, or if `across` along the rows; or by TMA if `bulk`,
    which lets the next tile start at once. Other results go straight from the registers.
    """

    staged: bool
    across: bool
    vector: int
    chunk: int = 64
    bulk: bool = False
    buffers: int = 1
    plain: bool = True  # there is no epilogue
    bias_repeats: bool = False  # along the rows
    clocks: float = field(default=0, repr=False)  # for which each column of 64 rows occupies the path to memory

    @property
    def buffer_bytes(self) -> int:
        return 128 * self.chunk if self.staged else 0

    @property
    def nbytes(self) -> int:
        """Shared memory for one warpgroup."""
        return self.buffers * self.buffer_bytes

    def lanes(self, width: int) -> int:
        """How many threads read one staged row."""
        return 64 // self.vector if self.across else 1 << (width // 8 - 1).bit_length()


class Target(NamedTuple):
    """A kernel argument: the result, its epilogue, and where to flag sums that came out NaN."""

    result: Strided
    how: Finish
    flags: Written | None


class Crew(NamedTuple):
    """A consumer thread: its warpgroup, its warp in that, its lane, and the warpgroup's staging memory."""

    consumer: Any
    warp: Any
    lane: Any
    staging: Any


class Where(NamedTuple):
    """PLACE's first two arguments, and the tile's row at which the 64 to store begin."""

    work: Any
    tile: Any
    row: Any


def target(result: View, epilogue: Epilogue, flags: View | None, whole: View | None = None) -> Target:
    """`whole` is all that the kernel writes, where the result is only the first of several partial sums."""
    written = Strided(Written(whole or result), strided(result).strides)
    return Target(written, finishing(epilogue, "float32"), flags and Written(flags))


def choose_drain(
    result: View, epilogue: Epilogue, columns: int, run: int, boxes: bool = False, interleaved: bool = False
) -> Drain:
    """`result` ends in (..., w, k). Aligned runs of `run` rows are neighbours along w.

    With `boxes`, it is (g, n, 1, 1, w, k), and no 64 rows span two values of n. With `interleaved`, neighbouring
    columns are neighbours along w instead. Stores that cover only part of a 32-byte sector are very slow.
    """
    (w, k), bias = result.shape[-2:], epilogue.bias
    repeats = bias is not None and not any(s and n > 1 for n, s in zip(bias.shape[1:5], bias.strides[1:5]))
    make = partial(Drain, plain=epilogue == Epilogue(), bias_repeats=repeats)
    chunk, cached = min(64, max(16, 1 << (columns - 1).bit_length())), result.nbytes < CACHED
    along, across = math.gcd(result.vector(-1), k), math.gcd(result.vector(-2), w, run)
    sectors = all(s * result.itemsize % 32 == 0 for n, s in zip(result.shape[:-2], result.strides) if n > 1)
    if interleaved:
        return make(False, False, 2, clocks=7 if sectors else 30)
    if result.itemsize == 2 and result.vector(-1) and along == 8:
        bulk, ragged = boxes and chunk == 64 and mappable(result), columns != k and columns % 16
        return make(True, False, 8, chunk, bulk, clocks=1.2 if bulk else 3 + bool(ragged) * 500 / columns)
    if result.strides[-2] == 1 and w > 1 and run > 1:
        if result.itemsize == 4:
            return make(False, True, 1, clocks=7 if across == 4 or cached else 20)
        bulk = boxes and chunk == 64 and mappable(result.swap(-1, -2))
        clocks = 1.2 if bulk else 70 if run < 16 else 24 / across if across > 2 or cached else 64
        return make(True, True, across, chunk, bulk, clocks=clocks + 10 * (w < 128 and not (sectors or cached)))
    if not result.vector(-1):
        return make(False, False, 1, clocks=64 if result.strides[-2] == 1 and k < 64 else 130)
    vector = 2 - along % 2
    return make(False, False, vector, clocks=7 if result.itemsize * vector == 8 else 48 / vector)


def bulk_map(result: View, drain: Drain) -> tuple[TensorMap, ...]:
    if not drain.bulk:
        return ()
    boxes = result.select(2, 0).select(2, 0)
    view, rows = (boxes.swap(2, 3), 64) if drain.across else (boxes, 16)
    return (TensorMap(view, (1, 1, rows, 64), 128, written=True),)


@gluon.jit
def _swizzled(offset: tl.tensor, PITCH: tl.constexpr) -> tl.tensor:
    return offset ^ (((offset >> 7) & (PITCH // 16 - 1)) << 4)


@gluon.jit
def _meet(crew: Crew, K: tl.constexpr) -> None:
    """The threads that share a staging buffer: a warp has rows of its own, but columns take the warpgroup."""
    if K.drain.across:
        t.sync(1 + crew.consumer, 128)
    else:
        t.effect("bar.warp.sync -1;")


@gluon.jit
def _finished(
    sums: tl.tuple, out: Target, where: Where, crew: Crew, START: tl.constexpr, K: tl.constexpr, PLACE: tl.constexpr
) -> tl.tuple:
    """A thread holds, of each 8 columns, two in one row and the same two 8 rows down."""
    row = where.row + 16 * crew.warp + (crew.lane >> 2)
    values = ()
    for i in tl.static_range(0, len(sums), 4):
        spots = ()
        for j in tl.static_range(4):
            spots = spots + (
                PLACE(where.work, where.tile, row + j // 2 * 8, START + 2 * i, 2 * (crew.lane & 3) + j % 2, K),
            )
        biases = ()
        for j in tl.static_range(4):
            if K.drain.bias_repeats and j >= 2:
                biases = biases + (biases[j - 2],)
            elif out.how.bias is not None:
                wanted = spots[j][1] | spots[j ^ 2][1] if K.drain.bias_repeats else spots[j][1]
                biases = biases + (tl.load(address(out.how.bias, spots[j][0]), wanted, 0),)
        for j in tl.static_range(4):
            bias = None if out.how.bias is None else biases[j]
            residual = (
                None if out.how.residual is None else tl.load(address(out.how.residual, spots[j][0]), spots[j][1], 0)
            )
            values = values + (combine(sums[i + j], out.how, bias, residual),)
    return values


@gluon.jit
def prefetch_bias(out: Target, where: Where, crew: Crew, K: tl.constexpr, PLACE: tl.constexpr) -> None:
    """At a tile's start, so that the epilogue finds it in the first-level cache."""
    if K.drain.bias_repeats:
        index, exists = PLACE(where.work, where.tile, where.row, 8 * crew.lane, crew.lane * 0, K)
        t.effect("@{1} prefetch.global.L1 [{0}];", address(out.how.bias, index), exists)


@gluon.jit
def _store_direct(
    values: tl.tuple, out: Target, where: Where, crew: Crew, START: tl.constexpr, K: tl.constexpr, PLACE: tl.constexpr
) -> None:
    KIND: tl.constexpr = out.result.pointer.dtype.element_ty
    row = where.row + 16 * crew.warp + (crew.lane >> 2)
    for i in tl.static_range(0, len(values), tl.constexpr(K.drain.vector)):
        within = 2 * (crew.lane & 3) + i % 2
        index, exists = PLACE(where.work, where.tile, row + i % 4 // 2 * 8, START + i // 4 * 8, within, K)
        if KIND.is_fp32():
            registers = t.part(values, i, K.drain.vector)
        elif K.drain.vector == 2:
            registers = t.packed(t.part(values, i, 2), KIND)
        else:
            registers = (values[i].to(KIND).to(tl.int16, bitcast=True),)
        t.store(address(out.result, index), registers, exists)


@gluon.jit
def _stage(pairs: tl.tuple, buffer: tl.tensor, crew: Crew, K: tl.constexpr) -> None:
    half, block, line = (crew.lane >> 3) & 1, crew.lane >> 4, crew.lane & 7
    for i in tl.static_range(0, len(pairs), 4):
        if K.drain.across:
            offset = _swizzled((block * 8 + line) * 128 + crew.warp * 32 + half * 16, 128) + i * 512
        else:
            offset = _swizzled(
                (16 * crew.warp + half * 8 + line) * 2 * K.drain.chunk + (block + i // 2) * 16, 2 * K.drain.chunk
            )
        t.store_matrices(buffer + offset, t.part(pairs, i, 4), K.drain.across)


@gluon.jit
def _store_staged(
    buffer: tl.tensor,
    out: Target,
    where: Where,
    crew: Crew,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    PLACE: tl.constexpr,
) -> None:
    LANES: tl.constexpr = K.drain.lanes(WIDTH)
    thread = (crew.lane + 32 * crew.warp * K.drain.across).to(tl.uint32)
    line, spot = (thread // LANES).to(tl.int32), (thread % LANES).to(tl.int32) * K.drain.vector
    for first in tl.static_range(0, WIDTH if K.drain.across else 16, (128 if K.drain.across else 32) // LANES):
        if K.drain.across:
            k = first + line
            index, exists = PLACE(where.work, where.tile, where.row + spot, START + (k & ~7), k & 7, K)
            exists = exists & (k < WIDTH)
            offset = _swizzled(k * 128 + 2 * spot, 128)
        else:
            row = 16 * crew.warp + ((first + line) & 15)
            index, exists = PLACE(where.work, where.tile, where.row + row, START + spot, 0, K)
            exists = exists & (spot < WIDTH) & (line < 16)
            offset = _swizzled((row * K.drain.chunk + spot) * 2, 2 * K.drain.chunk)
        t.store(address(out.result, index), t.load_shared(buffer + offset, 2 * K.drain.vector), exists)


@gluon.jit
def drain(
    sums: tl.tuple,
    out: Target,
    tensor: tl.tensor,
    where: Where,
    crew: Crew,
    TURN: tl.constexpr,
    K: tl.constexpr,
    PLACE: tl.constexpr,
) -> None:
    """Store 64 rows. `TURN` counts the calls made for this tile so far; `tensor` is the `bulk_map`."""
    COLUMNS: tl.constexpr = 2 * len(sums)
    CHUNKS: tl.constexpr = (COLUMNS + K.drain.chunk - 1) // K.drain.chunk
    for i in tl.static_range(CHUNKS):
        values = t.part(sums, i * K.drain.chunk // 2, K.drain.chunk // 2)
        if not K.drain.plain:
            values = _finished(values, out, where, crew, i * K.drain.chunk, K, PLACE)
        if K.drain.staged:
            _drain_chunk(values, out, tensor, where, crew, i * K.drain.chunk, TURN * CHUNKS + i, K, PLACE)
        else:
            _store_direct(values, out, where, crew, i * K.drain.chunk, K, PLACE)


@gluon.jit
def _drain_chunk(
    values: tl.tuple,
    out: Target,
    tensor: tl.tensor,
    where: Where,
    crew: Crew,
    START: tl.constexpr,
    TURN: tl.constexpr,
    K: tl.constexpr,
    PLACE: tl.constexpr,
) -> None:
    buffer = crew.staging + TURN % K.drain.buffers * K.drain.buffer_bytes
    pairs = t.packed(values, out.result.pointer.dtype.element_ty)
    if K.drain.bulk and (TURN == 0 or K.drain.buffers <= TURN):
        t.stores_wait(0 if TURN == 0 else K.drain.buffers - 1)
    _meet(crew, K)
    _stage(pairs, buffer, crew, K)
    if K.drain.bulk and len(values) == 32:
        t.effect("fence.proxy.async.shared::cta;")
        _meet(crew, K)
        if K.drain.across:
            if crew.warp == 0:
                at, _ = PLACE(where.work, where.tile, where.row, START, 0, K)
                t.tma_store(tensor, (at[0], at[1], at[5], at[4]), buffer)
        else:
            at, _ = PLACE(where.work, where.tile, where.row + 16 * crew.warp, START, 0, K)
            t.tma_store(tensor, (at[0], at[1], at[4], at[5]), buffer + 2048 * crew.warp)
    else:
        _meet(crew, K)
        _store_staged(buffer, out, where, crew, START, 2 * len(values), K, PLACE)
        if K.drain.bulk:
            t.effect("cp.async.bulk.commit_group;")  # keeps one group for each turn


@gluon.jit
def flag_suspects(out: Target, witness: tl.tensor, crew: Crew, CONSUMERS: tl.constexpr) -> None:
    """`witness` is the sum of all that this thread stored; each warp has a flag of its own."""
    if out.flags is not None:
        mine = (tl.program_id(0) * CONSUMERS + crew.consumer) * 4 + crew.warp
        t.store(out.flags + mine, (t.any_lane(witness != witness).to(tl.int32),), crew.lane == 0)
