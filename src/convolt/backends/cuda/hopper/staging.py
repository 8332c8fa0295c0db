"""A chunk of 64 rows in shared memory, between the layout of a warpgroup's sums and whole lines of global memory.

Results leave this way, and a residual that lies as the result does arrives this way. The arguments are `drain`'s.
"""

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.epilogue import Strided, address
from .ring import swizzled


@gluon.jit
def meet(crew: tl.tuple, K: tl.constexpr) -> None:
    """The threads that share a staging buffer: a warp has rows of its own, but columns take the warpgroup."""
    if K.drain.across:
        ptx.sync(1 + crew.consumer, 128)
    else:
        ptx.effect("bar.warp.sync -1;")


@gluon.jit
def vacated(crew: tl.tuple, TURN: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    """The buffer for a tile's chunk number `TURN`, once what it held has been read."""
    if K.drain.bulk and (TURN == 0 or K.drain.buffers <= TURN):
        ptx.stores_wait(0 if TURN == 0 else K.drain.buffers - 1)
    meet(crew, K)
    return crew.staging + TURN % K.drain.buffers * K.drain.buffer_bytes


@gluon.jit
def stage(pairs: tl.tuple, buffer: tl.tensor, crew: tl.tuple, K: tl.constexpr) -> None:
    half, block, line = (crew.lane >> 3) & 1, crew.lane >> 4, crew.lane & 7
    for i in tl.static_range(0, len(pairs), 4):
        if K.drain.across:
            offset = swizzled((block * 8 + line) * 128 + crew.warp * 32 + half * 16, 128) + i * 512
        else:
            offset = swizzled(
                (16 * crew.warp + half * 8 + line) * 2 * K.drain.chunk + (block + i // 2) * 16, 2 * K.drain.chunk
            )
        ptx.store_matrices(buffer + offset, ptx.part(pairs, i, 4), K.drain.across)


@gluon.jit
def unstaged(buffer: tl.tensor, crew: tl.tuple, WIDTH: tl.constexpr, K: tl.constexpr) -> tl.tuple:
    """The pairs that `stage` would have put there."""
    line, byte, pairs = crew.lane >> 2, 4 * (crew.lane & 3), ()
    for i in tl.static_range(WIDTH // 4):
        if K.drain.across:
            offset = swizzled(line * 128 + crew.warp * 32 + i % 2 * 16 + byte, 128) + i // 2 * 1024
        else:
            offset = swizzled((16 * crew.warp + line) * 2 * K.drain.chunk + i // 2 * 16 + byte, 2 * K.drain.chunk)
            offset += i % 2 * 16 * K.drain.chunk
        pairs = pairs + ptx.load_shared(buffer + offset, 4)
    return ptx.transposed(pairs) if K.drain.across else pairs


@gluon.jit
def move(
    buffer: tl.tensor,
    view: Strided,
    where: tl.tuple,
    crew: tl.tuple,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    IN: tl.constexpr,
    K: tl.constexpr,
    PLACE: tl.constexpr,
) -> None:
    """Copy `WIDTH` columns from `START` on out to a view or, with `IN`, start to copy them in from it."""
    LANES: tl.constexpr = K.drain.lanes(WIDTH)
    thread = (crew.lane + 32 * crew.warp * K.drain.across).to(tl.uint32)
    line, spot = (thread // LANES).to(tl.int32), (thread % LANES).to(tl.int32) * K.drain.vector
    for first in tl.static_range(0, WIDTH if K.drain.across else 16, (128 if K.drain.across else 32) // LANES):
        if K.drain.across:
            k = first + line
            index, exists = PLACE(where.work, where.tile, where.row + spot, START + (k & ~7), k & 7, K)
            exists = exists & (k < WIDTH)
            offset = swizzled(k * 128 + 2 * spot, 128)
        else:
            row = 16 * crew.warp + ((first + line) & 15)
            index, exists = PLACE(where.work, where.tile, where.row + row, START + spot, 0, K)
            exists = exists & (spot < WIDTH) & (line < 16)
            offset = swizzled((row * K.drain.chunk + spot) * 2, 2 * K.drain.chunk)
        if IN:
            ptx.copy_in(buffer + offset, address(view, index), 2 * K.drain.vector, exists)
        else:
            ptx.store(address(view, index), ptx.load_shared(buffer + offset, 2 * K.drain.vector), exists)


@gluon.jit
def fetched(
    view: Strided,
    where: tl.tuple,
    crew: tl.tuple,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    TURN: tl.constexpr,
    K: tl.constexpr,
    PLACE: tl.constexpr,
) -> tl.tuple:
    """The view's value for each of a chunk's sums."""
    buffer = vacated(crew, TURN, K)
    move(buffer, view, where, crew, START, WIDTH, True, K, PLACE)
    ptx.effect("cp.async.wait_all;")
    meet(crew, K)
    return ptx.widened(unstaged(buffer, crew, WIDTH, K), view.pointer.dtype.element_ty)


@gluon.jit
def prefetch(view: Strided, where: tl.tuple, crew: tl.tuple, K: tl.constexpr, PLACE: tl.constexpr) -> None:
    """Draw a warpgroup's part of a pipeline's tile into the second-level cache, 32 elements for each request."""
    ROWS: tl.constexpr = 2 * K.tiles if K.drain.across else 64 * K.tiles
    COLUMNS: tl.constexpr = K.columns if K.drain.across else (K.columns + 31) // 32
    for first in range(0, ROWS * COLUMNS, 128):
        request = (first + 32 * crew.warp + crew.lane).to(tl.uint32)
        row, column = (request // COLUMNS).to(tl.int32), (request % COLUMNS).to(tl.int32)
        row, column = (32 * row, column) if K.drain.across else (row, 32 * column)
        index, exists = PLACE(where.work, where.tile, where.row + row, column & ~7, column & 7, K)
        ptx.effect("@{1} prefetch.global.L2 [{0}];", address(view, index), exists & (row < 64 * K.tiles))
