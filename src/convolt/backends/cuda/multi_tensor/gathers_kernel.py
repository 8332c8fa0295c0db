"""One kernel for many gathers, which reads what to do from a table in its own parameters.

A tile is a box of a gather's loop axes. Threads load it in the source's order and store it in the result's, through
shared memory, so both sides are coalesced in any pair of layouts. All tiles of a job are alike: a thread works out its
offsets within the box once, and each of its block's tiles then only adds an origin.

Zero padding is a third offset, the guard: one word with a field for each bound, whose top bit says "outside".
A sum's parts are spread over `slices` of the box and `steps` in time, and are added in that fixed order.

The table, in 32-bit words:
    the number of jobs, and a word of padding
    a job:     source (2 words), result (2 words), first block, where its pattern starts
    a pattern: a `Pattern`, then the walks of the loads, the stores and the tiles
    a walk:    the number of terms; for each, 2**31 / d rounded up, and what every d-th index adds to each offset
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common import ptx

THREADS = tl.constexpr(256)
PER_THREAD = tl.constexpr(9)  # so that 9 taps fill a tile, and powers of two nearly
TILE = THREADS.value * PER_THREAD.value
RESERVED = tl.constexpr(16)  # bytes that `ptx.shared_base` takes
SHARED_BYTES = RESERVED.value + 4 * (TILE + TILE // 32)
HEADER_WORDS, JOB_WORDS = tl.constexpr(2), tl.constexpr(6)


class Pattern(NamedTuple):
    """What the jobs of one shape share."""

    tiles: int
    tiles_per_block: int
    volume: int  # results in a tile
    slices: int
    steps: int
    source_start: int
    source_step: int
    guard_start: int
    guard_step: int
    guard_mask: int
    skew: int  # shared memory has a spare word after every 2**skew, which spreads a column over the banks


PATTERN_WORDS = tl.constexpr(len(Pattern._fields))


@gluon.jit
def _word(table: tl.tensor, at: tl.tensor) -> tl.tensor:
    return ptx.instruction("ld.param.b32 {0}, [{1}];", tl.int32, table + 4 * at)


@gluon.jit
def _pointer(table: tl.tensor, at: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return ptx.instruction("ld.param.b64 {0}, [{1}];", tl.int64, table + 4 * at).to(tl.pointer_type(DTYPE))


@gluon.jit
def _own_job(table: tl.tensor) -> tl.tensor:
    """Where the last job starts whose first block is not past this one."""
    low, high = 0, _word(table, 0)
    while high - low > 1:
        middle = (low + high) >> 1
        reached = _word(table, HEADER_WORDS + JOB_WORDS * middle + 4) <= gl.program_id(0)
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return HEADER_WORDS + JOB_WORDS * low


@gluon.jit
def _walk(table: tl.tensor, at: tl.tensor, indices: tl.tuple, OFFSETS: tl.constexpr) -> tl.tuple:
    """The `OFFSETS` offsets of each index in turn, and where the next walk starts."""
    offsets, end = ptx.filled(len(indices) * OFFSETS, 0), at + 1 + _word(table, at) * (1 + OFFSETS)
    for term in range(at + 1, end, 1 + OFFSETS):
        added = ptx.filled(0, 0)
        for i in tl.static_range(len(indices)):
            quotient = ptx.instruction("mul.hi.u32 {0}, {1}, {2};", tl.int32, 2 * indices[i], _word(table, term))
            for j in tl.static_range(OFFSETS):
                added += (quotient * _word(table, term + 1 + j),)
        offsets = ptx.added(offsets, added)
    return offsets, end


@gluon.jit
def _own_elements(count: tl.tensor) -> tl.tuple:
    """Threads past the end repeat the last element, so that their loads need no mask."""
    indices = ptx.filled(0, 0)
    for i in tl.static_range(PER_THREAD):
        indices += (tl.minimum(ptx.thread_id() + i * THREADS, count - 1),)
    return indices


@gluon.jit
def _staged(shared: tl.tensor, index: tl.tensor, pattern: Pattern) -> tl.tensor:
    return shared + 4 * (index + (index >> pattern.skew))


@gluon.jit
def _load_staged(shared: tl.tensor, index: tl.tensor, pattern: Pattern) -> tl.tensor:
    return ptx.load_shared(_staged(shared, index, pattern), 4)[0].to(tl.float32, bitcast=True)


@gluon.jit
def _load(
    source: tl.tensor, origin: tl.tuple, step: tl.tensor, loads: tl.tuple, pattern: Pattern, wanted: tl.tensor
) -> tl.tuple:
    start = origin[0] + pattern.source_start + step * pattern.source_step
    guard = origin[1] + pattern.guard_start + step * pattern.guard_step
    terms = ptx.filled(0, 0)
    for i in tl.static_range(PER_THREAD):
        inside = (guard + loads[2 * i + 1]) & pattern.guard_mask == 0
        terms += (gl.load(source + (start + loads[2 * i]), inside & wanted, 0.0),)
    return terms


@gluon.jit
def _widened(terms: tl.tuple) -> tl.tuple:
    wide = ptx.filled(0, 0)
    for i in tl.static_range(PER_THREAD):
        wide += (terms[i].to(tl.float32),)
    return wide


@gluon.jit
def _stage(shared: tl.tensor, acc: tl.tuple, pattern: Pattern) -> None:
    ptx.sync(0, THREADS)  # the tile before has been read
    for i in tl.static_range(PER_THREAD):
        ptx.store_shared(_staged(shared, ptx.thread_id() + i * THREADS, pattern), (acc[i],), True)
    ptx.sync(0, THREADS)  # this one is complete


@gluon.jit
def _add_slices(shared: tl.tensor, pattern: Pattern) -> None:
    """The first slice becomes the sum of all."""
    for start in range(0, pattern.volume, THREADS):
        own = start + ptx.thread_id()
        index = tl.minimum(own, pattern.volume - 1)
        total = _load_staged(shared, index, pattern)
        for other in range(1, pattern.slices):
            total += _load_staged(shared, index + other * pattern.volume, pattern)
        ptx.store_shared(_staged(shared, index, pattern), (total,), own < pattern.volume)
    ptx.sync(0, THREADS)  # every thread's sums are in the first slice


@gluon.jit
def gathers(words: tl.tuple, SOURCE: tl.constexpr, RESULT: tl.constexpr, PDL: tl.constexpr) -> None:
    table, shared = ptx.first_parameter(), ptx.shared_base() + RESERVED
    job = _own_job(table)
    source, result, at = _pointer(table, job, SOURCE), _pointer(table, job + 2, RESULT), _word(table, job + 5)
    fields = ptx.filled(0, 0)
    for i in tl.static_range(PATTERN_WORDS):
        fields += (_word(table, at + i),)
    pattern = ptx.named(Pattern, *fields)
    loads, at = _walk(table, at + PATTERN_WORDS, _own_elements(pattern.volume * pattern.slices), 2)  # source, guard
    stores, at = _walk(table, at, _own_elements(pattern.volume), 2)  # result, place in shared memory
    first = (gl.program_id(0) - _word(table, job + 4)) * pattern.tiles_per_block
    end, origin = tl.minimum(first + pattern.tiles_per_block, pattern.tiles), _walk(table, at, (first,), 3)[0]
    if PDL:
        ptx.pdl_wait()
    terms = _load(source, origin, 0, loads, pattern, True)
    for tile in range(first, end):
        acc, target = _widened(terms), origin[2]
        for step in range(1, pattern.steps):
            acc = ptx.added(acc, _widened(_load(source, origin, step, loads, pattern, True)))
        _stage(shared, acc, pattern)
        origin = _walk(table, at, (tile + 1,), 3)[0]  # source, guard, result
        terms = _load(source, origin, 0, loads, pattern, tile + 1 < end)  # in flight while this tile is stored
        if pattern.slices > 1:
            _add_slices(shared, pattern)
        values = ptx.filled(0, 0)
        for i in tl.static_range(PER_THREAD):
            values += (_load_staged(shared, stores[2 * i + 1], pattern).to(RESULT),)
        for i in tl.static_range(PER_THREAD):
            own = ptx.thread_id() < pattern.volume - i * THREADS
            ptx.store(result + (target + stores[2 * i]), (values[i],), own)
