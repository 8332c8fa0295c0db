"""A chunk of 64 rows in shared memory, between wgmma's accumulator layout and whole lines of global memory.

Results leave this way, and a residual that lies as the result does arrives this way. A buffer is 64 swizzled rows of
`chunk_n` 16-bit values, or for an m-major result `chunk_n` rows of 64. The arguments are `epilogue_kernel`'s.
"""

import triton.language as tl
from triton.experimental import gluon

from .. import ptx
from ..epilogue import Strided, address
from ..ptx import swizzled


@gluon.jit
def sync(ctx: tl.tuple, C: tl.constexpr) -> None:
    """The threads that share staged lines: a warp has rows of its own, but a column takes the warpgroup."""
    if C.store.m_major:
        ptx.sync(1 + ctx.consumer, 128)  # named barrier 0 is the whole block's
    else:
        ptx.effect("bar.warp.sync -1;")


@gluon.jit
def acquire_buffer(ctx: tl.tuple, CHUNK: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The buffer for a tile's chunk number `CHUNK`, once what it held has been read."""
    if C.store.tma and (CHUNK == 0 or C.store.num_buffers <= CHUNK):
        # Wait for the TMA stores of the tile before, or later for the one that last used this buffer.
        ptx.stores_wait(0 if CHUNK == 0 else C.store.num_buffers - 1)
    sync(ctx, C)  # for the other threads' reads of the buffer, and for the thread that waited
    return ctx.staging + CHUNK % C.store.num_buffers * C.store.buffer_bytes


@gluon.jit
def _pair_offset(ctx: tl.tuple, PAIR: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Where a thread's pair of values is staged; in an m-major buffer, once its 8x8 matrix has been transposed."""
    line, byte = ctx.lane >> 2, 4 * (ctx.lane & 3)
    if C.store.m_major:
        offset = swizzled(line * 128 + ctx.warp * 32 + PAIR % 2 * 16 + byte, 128) + PAIR // 2 * 8 * 128
    else:
        offset = swizzled((16 * ctx.warp + line) * 2 * C.store.chunk_n + PAIR // 2 * 16 + byte, 2 * C.store.chunk_n)
        offset += PAIR % 2 * 16 * C.store.chunk_n  # 8 rows down
    return offset


@gluon.jit
def _write_matrices(pairs: tl.tuple, buffer: tl.tensor, ctx: tl.tuple, C: tl.constexpr) -> None:
    """Each `stmatrix` takes four 8x8 matrices: the `half`s of the warp's 16 rows, in two `block`s of 8 columns."""
    half, block, line = (ctx.lane >> 3) & 1, ctx.lane >> 4, ctx.lane & 7
    for i in tl.static_range(0, len(pairs), 4):
        if C.store.m_major:
            offset = swizzled((block * 8 + line) * 128 + ctx.warp * 32 + half * 16, 128) + i * 4 * 128
        else:
            offset = swizzled(
                (16 * ctx.warp + half * 8 + line) * 2 * C.store.chunk_n + (block + i // 2) * 16, 2 * C.store.chunk_n
            )
        ptx.store_matrices(buffer + offset, ptx.part(pairs, i, 4), C.store.m_major)


@gluon.jit
def write_fragments(pairs: tl.tuple, buffer: tl.tensor, ctx: tl.tuple, C: tl.constexpr) -> None:
    if C.store.stmatrix:
        _write_matrices(pairs, buffer, ctx, C)
    else:
        pairs = ptx.transposed(pairs) if C.store.m_major else pairs
        for i in tl.static_range(len(pairs)):
            ptx.store_shared(buffer + _pair_offset(ctx, i, C), (pairs[i],), True)


@gluon.jit
def read_fragments(buffer: tl.tensor, ctx: tl.tuple, WIDTH: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """The pairs that `write_fragments` would have put there."""
    pairs = ()
    for i in tl.static_range(WIDTH // 4):
        pairs = pairs + ptx.load_shared(buffer + _pair_offset(ctx, i, C), 4)
    return ptx.transposed(pairs) if C.store.m_major else pairs


@gluon.jit
def copy_lines(
    buffer: tl.tensor,
    view: Strided,
    sub: tl.tuple,
    ctx: tl.tuple,
    FIRST_N: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_LOAD: tl.constexpr,
    C: tl.constexpr,
    OUTPUT_COORDS: tl.constexpr,
) -> None:
    """Copy `WIDTH` columns from `FIRST_N` on out to a view or, with `IS_LOAD`, start to copy them in from it."""
    LANES: tl.constexpr = C.store.lanes(WIDTH)
    thread = (ctx.lane + 32 * ctx.warp * C.store.m_major).to(tl.uint32)
    line, element = (thread // LANES).to(tl.int32), (thread % LANES).to(tl.int32) * C.store.vector
    for first in tl.static_range(0, WIDTH if C.store.m_major else 16, (128 if C.store.m_major else 32) // LANES):
        if C.store.m_major:
            n = first + line
            index, exists = OUTPUT_COORDS(sub.params, sub.tile, sub.row + element, FIRST_N + (n & ~7), n & 7, C)
            exists = exists & (n < WIDTH)
            offset = swizzled(n * 128 + 2 * element, 128)
        else:
            row = 16 * ctx.warp + ((first + line) & 15)
            index, exists = OUTPUT_COORDS(sub.params, sub.tile, sub.row + row, FIRST_N + element, 0, C)
            exists = exists & (element < WIDTH) & (line < 16)
            offset = swizzled((row * C.store.chunk_n + element) * 2, 2 * C.store.chunk_n)
        if IS_LOAD:
            ptx.copy_in(buffer + offset, address(view, index), 2 * C.store.vector, exists)
        else:
            ptx.store(address(view, index), ptx.load_shared(buffer + offset, 2 * C.store.vector), exists)


@gluon.jit
def load_chunk(
    view: Strided,
    sub: tl.tuple,
    ctx: tl.tuple,
    FIRST_N: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    C: tl.constexpr,
    OUTPUT_COORDS: tl.constexpr,
) -> tl.tuple:
    """The view's value for each of a chunk's accumulators."""
    buffer = acquire_buffer(ctx, CHUNK, C)
    copy_lines(buffer, view, sub, ctx, FIRST_N, WIDTH, True, C, OUTPUT_COORDS)
    ptx.effect("cp.async.wait_all;")  # for this thread's copies
    sync(ctx, C)  # and for the others'
    return ptx.widened(read_fragments(buffer, ctx, WIDTH, C), view.pointer.dtype.element_ty)


@gluon.jit
def prefetch(
    view: Strided, sub: tl.tuple, ctx: tl.tuple, WIDTH: tl.constexpr, C: tl.constexpr, OUTPUT_COORDS: tl.constexpr
) -> None:
    """Draw a warpgroup's part of a tile into L2, 32 elements for each request."""
    ROWS: tl.constexpr = 2 * C.m_tiles if C.store.m_major else 64 * C.m_tiles
    COLUMNS: tl.constexpr = WIDTH if C.store.m_major else (WIDTH + 31) // 32
    for first in range(0, ROWS * COLUMNS, 128):
        request = (first + 32 * ctx.warp + ctx.lane).to(tl.uint32)
        row, column = (request // COLUMNS).to(tl.int32), (request % COLUMNS).to(tl.int32)
        row, column = (32 * row, column) if C.store.m_major else (row, 32 * column)
        index, exists = OUTPUT_COORDS(sub.params, sub.tile, sub.row + row, column & ~7, column & 7, C)
        ptx.effect("@{1} prefetch.global.L2 [{0}];", address(view, index), exists & (row < 64 * C.m_tiles))
