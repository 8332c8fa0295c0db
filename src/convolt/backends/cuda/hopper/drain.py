"""From a warpgroup's sums, through the epilogue, to the result in any layout.

Each kernel supplies PLACE(work, tile, row, column, within, K): the coordinates of the element `within` columns
past a multiple of 8, and whether it exists. Nothing here knows more of the geometry. K is the kernel's
configuration, and `K.drain` its `Drain`.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ....problem import Epilogue, View, gcd
from ..common import ptx
from ..common.epilogue import EpilogueParams, Strided, address, combine, epilogue_params, strided
from ..jit.launch import TensorMap, Written
from . import staging
from .operands import mappable
from .tally import Tally, admit, counted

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
    fetches: bool = False  # the residual, through the same buffers
    tallies: bool = False  # the statistics of each column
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
    epilogue: EpilogueParams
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
    return Target(written, epilogue_params(epilogue, "float32"), flags and Written(flags))


def _fetching(drain: Drain, residual: View | None) -> Drain:
    """A residual that lies otherwise than the result is loaded element by element."""
    vector = residual.vector(-2 if drain.across else -1) if residual and residual.itemsize == 2 else 0
    return replace(drain, fetches=True) if vector >= drain.vector > 1 else drain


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
    along, across = gcd(result.vector(-1), k), gcd(result.vector(-2), w, run)
    sectors = all(s * result.itemsize % 32 == 0 for n, s in zip(result.shape[:-2], result.strides) if n > 1)
    if interleaved:
        return make(False, False, 2, clocks=7 if sectors else 60 if 1 < run < 16 else 30)
    if result.itemsize == 2 and result.vector(-1) and along == 8:
        bulk, ragged = boxes and chunk == 64 and mappable(result), columns != k and columns % 16
        clocks = 1.2 if bulk else 3 + bool(ragged) * 500 / columns
        return _fetching(make(True, False, 8, chunk, bulk, clocks=clocks), epilogue.residual)
    if result.strides[-2] == 1 and w > 1 and run > 1:
        if result.itemsize == 4:
            return make(False, True, 1, clocks=7 if across == 4 or cached else 20)
        bulk = boxes and chunk == 64 and mappable(result.swap(-1, -2))
        clocks = 1.2 if bulk else 70 if run < 16 else 24 / across if across > 2 or cached else 64
        clocks += 10 * (w < 128 and not (sectors or cached))
        return _fetching(make(True, True, across, chunk, bulk, clocks=clocks), epilogue.residual)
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
def _finished(
    sums: tl.tuple,
    out: Target,
    where: Where,
    crew: Crew,
    START: tl.constexpr,
    TURN: tl.constexpr,
    K: tl.constexpr,
    PLACE: tl.constexpr,
) -> tl.tuple:
    """A thread holds, of each 8 columns, two in one row and the same two 8 rows down."""
    if K.drain.fetches:
        residuals = staging.fetched(out.epilogue.residual, where, crew, START, 2 * len(sums), TURN, K, PLACE)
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
            elif out.epilogue.bias is not None:
                wanted = spots[j][1] | spots[j ^ 2][1] if K.drain.bias_repeats else spots[j][1]
                biases = biases + (tl.load(address(out.epilogue.bias, spots[j][0]), wanted, 0),)
        for j in tl.static_range(4):
            bias = None if out.epilogue.bias is None else biases[j]
            residual = None
            if K.drain.fetches:
                residual = residuals[i + j]
            elif out.epilogue.residual is not None:
                residual = tl.load(address(out.epilogue.residual, spots[j][0]), spots[j][1], 0)
            values = values + (combine(sums[i + j], out.epilogue, bias, residual),)
    return values


@gluon.jit
def prefetch_epilogue(out: Target, where: Where, crew: Crew, K: tl.constexpr, PLACE: tl.constexpr) -> None:
    """At a tile's start, so that the epilogue finds the bias and the residual in the caches."""
    if K.drain.fetches:
        staging.prefetch(out.epilogue.residual, where, crew, K, PLACE)
    if K.drain.bias_repeats:
        index, exists = PLACE(where.work, where.tile, where.row, 8 * crew.lane, crew.lane * 0, K)
        ptx.effect("@{1} prefetch.global.L1 [{0}];", address(out.epilogue.bias, index), exists)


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
            registers = ptx.part(values, i, K.drain.vector)
        elif K.drain.vector == 2:
            registers = ptx.packed(ptx.part(values, i, 2), KIND)
        else:
            registers = (values[i].to(KIND).to(tl.int16, bitcast=True),)
        ptx.store(address(out.result, index), registers, exists)


@gluon.jit
def drain(
    sums: tl.tuple,
    tally: Tally,
    out: Target,
    tensor: tl.tensor,
    where: Where,
    crew: Crew,
    TURN: tl.constexpr,
    K: tl.constexpr,
    PLACE: tl.constexpr,
) -> Tally:
    """Store 64 rows. `TURN` counts the calls made for this tile so far; `tensor` is the `bulk_map`."""
    KIND: tl.constexpr = out.result.pointer.dtype.element_ty
    CHUNKS: tl.constexpr = (2 * len(sums) + K.drain.chunk - 1) // K.drain.chunk
    count, chunks = tally.count, ()
    if K.drain.tallies:
        count, rows = admit(count, where, crew, K, PLACE)
    for i in tl.static_range(CHUNKS):
        values = ptx.part(sums, i * K.drain.chunk // 2, K.drain.chunk // 2)
        if not K.drain.plain:
            values = _finished(values, out, where, crew, i * K.drain.chunk, TURN * CHUNKS + i, K, PLACE)
        if K.drain.staged:
            buffer = _drain_chunk(values, out, tensor, where, crew, i * K.drain.chunk, TURN * CHUNKS + i, K, PLACE)
            if K.drain.tallies:
                chunks = chunks + (counted(tally.chunks[i], buffer, rows, crew, KIND, K),)
        else:
            _store_direct(values, out, where, crew, i * K.drain.chunk, K, PLACE)
    return Tally(count, chunks) if K.drain.tallies else tally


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
) -> tl.tensor:
    pairs = ptx.packed(values, out.result.pointer.dtype.element_ty)
    buffer = staging.vacated(crew, TURN, K)
    staging.stage(pairs, buffer, crew, K)
    if K.drain.bulk and len(values) == 32:
        ptx.effect("fence.proxy.async.shared::cta;")
        staging.meet(crew, K)
        if K.drain.across:
            if crew.warp == 0:
                at, _ = PLACE(where.work, where.tile, where.row, START, 0, K)
                ptx.tma_store(tensor, (at[0], at[1], at[5], at[4]), buffer)
        else:
            at, _ = PLACE(where.work, where.tile, where.row + 16 * crew.warp, START, 0, K)
            ptx.tma_store(tensor, (at[0], at[1], at[4], at[5]), buffer + 2048 * crew.warp)
    else:
        staging.meet(crew, K)
        staging.move(buffer, out.result, where, crew, START, 2 * len(values), False, K, PLACE)
        if K.drain.bulk:
            ptx.effect("cp.async.bulk.commit_group;")  # keeps one group for each turn
    return buffer


@gluon.jit
def store_nan_flag(out: Target, nan_probe: tl.tensor, crew: Crew, CONSUMERS: tl.constexpr) -> None:
    """`nan_probe` is the sum of all that this thread stored; each warp has a flag of its own."""
    if out.flags is not None:
        mine = (tl.program_id(0) * CONSUMERS + crew.consumer) * 4 + crew.warp
        ptx.store(out.flags + mine, (ptx.any_lane(nan_probe != nan_probe).to(tl.int32),), crew.lane == 0)
