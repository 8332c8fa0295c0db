"""An epilogue's expression, applied to a chunk where it is staged.

The chunk is rounded already, which is how the expression must see it, and its accumulators are free again. A lane
takes 8 neighbouring columns of a few of its warp's rows, so the skip and every operand move 16 bytes at a time, and
an operand that varies only by column is loaded once for all those rows. The result goes back in place, and the store
goes on as it would without an expression.

Sums over channels come first, while the values are in wgmma's layout, in which four neighbouring lanes hold two rows.
"""

import triton.language as tl
from triton.experimental import gluon

from .. import ptx
from ..epilogue import ExpressionParams, Strided, address
from ..ptx import swizzled


@gluon.jit
def _load_operand(view: Strided, index: tl.tuple, exists: tl.tensor) -> tl.tuple:
    """8 columns as the registers that hold them, or one value for them all. A lane with none reads the first."""
    pointer = tl.where(exists, address(view, index), view.pointer)
    if view.strides[5] == 0:
        words = (tl.load(pointer),)
    elif pointer.dtype.element_ty.is_fp32():
        words = ptx.load_vector(pointer) + ptx.load_vector(pointer + 4)
    else:
        words = ptx.load_vector(pointer)
    return words


@gluon.jit
def _columns(words: tl.tuple, view: Strided) -> tl.tuple:
    if len(words) == 1:
        values = ptx.filled(8, words[0].to(tl.float32))
    else:
        values = ptx.widened(words, view.pointer.dtype.element_ty)
    return values


@gluon.jit
def _halve(sums: tl.tuple, lane: tl.tensor, BIT: tl.constexpr) -> tl.tuple:
    """Two lanes that differ in this bit add up their sums; the lower keeps the first half and the upper the second."""
    upper, kept = (lane & BIT) != 0, ()
    for i in tl.static_range(len(sums) // 2):
        first, second = sums[i], sums[i + len(sums) // 2]
        kept = kept + (tl.where(upper, second, first) + ptx.shuffle_xor(tl.where(upper, first, second), BIT),)
    return kept


@gluon.jit
def sum_channels(pairs: tl.tuple, params: ExpressionParams, lane: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """From a subtile's rounded values, the results of `per_pixel` for the warp's row lane // 4 + lane % 2 * 8."""
    rows = ()
    for half in tl.static_range(2):
        sums = ()
        for s in tl.static_range(len(params.terms)):
            partial = ptx.filled(2, -0.0)
            for i in tl.static_range(half, len(pairs), 2):
                even, odd = ptx.widened((pairs[i],), DTYPE)
                partial = ptx.added(partial, params.terms[s]((even,) + sums) + params.terms[s]((odd,) + sums))
            total = ptx.total(partial)
            total += ptx.shuffle_xor(total, 1)
            sums = sums + (total + ptx.shuffle_xor(total, 2),)
        rows = rows + (sums,)
    own = ()
    for s in tl.static_range(len(params.terms)):
        own = own + (tl.where((lane & 1) != 0, rows[1][s], rows[0][s]),)
    return params.per_pixel(own)


@gluon.jit
def apply_expression(
    buffer: tl.tensor,
    running: tl.tuple,
    per_pixel: tl.tuple,
    params: ExpressionParams,
    sub: tl.tuple,
    ctx: tl.tuple,
    FIRST_N: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    C: tl.constexpr,
    OUTPUT_COORDS: tl.constexpr,
) -> tl.tuple:
    """If the store takes sums, this chunk's are added to the lane's `running` ones: two each for two columns.

    `per_pixel` is what `sum_channels` gave, or empty.
    """
    LANES: tl.constexpr = C.store.expression_lanes(WIDTH)
    ROWS: tl.constexpr = LANES // 2  # for each lane, of the warp's 16
    first_row, element = 16 * ctx.warp + ctx.lane // LANES, ctx.lane % LANES * 8
    indices, exists, any_exists = (), (), False
    for r in tl.static_range(ROWS):
        row = sub.row + first_row + r * 32 // LANES
        index, inside = OUTPUT_COORDS(sub.params, sub.tile, row, FIRST_N + element, 0, C)
        inside = inside & (element < WIDTH)
        indices, exists, any_exists = indices + (index,), exists + (inside,), any_exists | inside
    loaded = ()  # all the loads start before any is awaited
    for i in tl.static_range(len(params.operands)):
        if C.store.varies_by_row(i):
            rows = ()
            for r in tl.static_range(ROWS):
                rows = rows + (_load_operand(params.operands[i], indices[r], exists[r]),)
        else:
            rows = (_load_operand(params.operands[i], indices[0], any_exists),)  # type: ignore[misc]
        loaded = loaded + (rows,)
    sums = ptx.filled(16, -0.0)  # adding to -0.0 compiles to nothing
    for r in tl.static_range(ROWS):
        staged = buffer + swizzled(((first_row + r * 32 // LANES) * C.store.chunk_n + element) * 2, 2 * C.store.chunk_n)
        pairs = ptx.load_shared(staged, 16)
        if params.skip is not None:
            ptx.store(address(params.skip, indices[r]), pairs, exists[r])
        operands = (ptx.widened(pairs, DTYPE),)
        for i in tl.static_range(len(loaded)):
            operands = operands + (_columns(loaded[i][r % len(loaded[i])], params.operands[i]),)
        for i in tl.static_range(len(per_pixel)):
            row = ctx.lane // LANES + r * 32 // LANES
            operands = operands + (ptx.filled(8, ptx.shuffle(per_pixel[i], (row & 7) * 4 + (row >> 3))),)
        values, terms = (), ()
        for j in tl.static_range(8):
            column = ()
            for i in tl.static_range(len(operands)):
                column = column + (operands[i][j],)
            results = params.function(column)
            values = values + (results[0],)
            if C.store.sums:
                terms = terms + (tl.where(exists[r], results[1], 0.0), tl.where(exists[r], results[2], 0.0))
        ptx.store_shared(staged, ptx.packed(values, DTYPE), True)
        if C.store.sums:
            sums = ptx.added(sums, terms)
    if C.store.sums:  # the four lanes with the same 8 columns keep two each: see `statistics_kernel.store_statistics`
        running = ptx.added(running, _halve(_halve(sums, ctx.lane, 2 * LANES), ctx.lane, LANES))
        # A store that never happens. Without it ptxas 12.8 puts off all the sums to the tile's end, and spills.
        ptx.store_shared(buffer, running, buffer == 0)
    return running
