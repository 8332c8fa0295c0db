"""The epilogue store: from a warpgroup's accumulators, through the shared epilogue, to a result in any layout.

It works on subtiles of 64 rows, a chunk of columns at a time. In wgmma's layout a thread holds only pairs of columns,
so 16-bit results are staged in shared memory and leave as whole lines. The residual arrives through the same buffer,
and statistics are read from it, so neither makes a trip of its own through memory.

Each kernel supplies OUTPUT_COORDS(params, tile, row, column, within, C): the coordinates of the element `within`
columns past a multiple of 8, and whether it exists. Nothing here knows more of the geometry. C is the kernel's
configuration, and `C.store` its `StoreConfig`.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from .. import ptx
from ..epilogue import EpilogueParams, ExpressionParams, Strided, address, combine
from . import staging_kernel as staging
from .expression_kernel import apply_expression, sum_channels
from .statistics_kernel import Statistics, accumulate_chunk, count_rows


@dataclass(frozen=True)
class StoreConfig:
    """16-bit results are `staged` in shared memory, `chunk_n` columns at a time. Others go straight from registers.

    Stores take `vector` elements at once along n, or along m if the result is `m_major`. With `tma` they are TMA
    stores, which let the next tile start at once.
    """

    staged: bool
    m_major: bool
    vector: int
    chunk_n: int = 64
    tma: bool = False
    num_buffers: int = 1
    plain: bool = True  # the epilogue does nothing
    column_bias: bool = False  # the bias is the same in every row
    column_scales: bool = False  # and so are the scales
    stages_residual: bool = False  # through the same buffers
    statistics: bool = False  # of each column
    sums: bool = False  # of an expression's further results, which take the statistics' place
    row_operands: tuple[bool, ...] = ()  # which of an expression's operands vary by row
    row_masks: bool = False  # statistics leave out absent rows by bit masks, and not by predicates
    stmatrix: bool = True  # which came with sm_90
    column_warps: int = 4  # of a warpgroup, that have the same columns
    clocks: float = field(default=0, repr=False)  # for which each column of 64 rows occupies the path to memory

    @property
    def buffer_bytes(self) -> int:
        return 64 * 2 * self.chunk_n if self.staged else 0

    @property
    def nbytes(self) -> int:
        """Shared memory for one warpgroup."""
        return self.num_buffers * self.buffer_bytes

    def lanes(self, width: int) -> int:
        """How many threads read one staged line, of a chunk that is `width` columns wide."""
        return 64 // self.vector if self.m_major else 1 << (width // 8 - 1).bit_length()

    def expression_lanes(self, width: int) -> int:
        """The same for an expression: two at least, so that each has a row, and always as many if they keep sums."""
        return max(self.lanes(self.chunk_n if self.sums else width), 2)

    def varies_by_row(self, operand: int) -> bool:
        return self.row_operands[operand]


class Output(NamedTuple):
    """A kernel argument: the result, its epilogue, and where to flag sums that came out NaN."""

    result: Strided
    scales: Strided | None  # of the sums, where they differ by channel
    epilogue: EpilogueParams
    expression: ExpressionParams
    nan_flags: Any


class WarpContext(NamedTuple):
    """A consumer thread: its warpgroup, its warp in that, its lane, and the warpgroup's staging memory."""

    consumer: Any
    warp: Any
    lane: Any
    staging: Any


class Subtile(NamedTuple):
    """OUTPUT_COORDS' first two arguments, and the tile's row at which the 64 to store begin."""

    params: Any
    tile: Any
    row: Any


@gluon.jit
def _load_fragment(view: Strided, coords: tl.tuple, BY_COLUMN: tl.constexpr) -> tl.tuple:
    """The elements at a thread's two columns in each of two rows. If the rows are alike, one of them is loaded."""
    values = ()
    for j in tl.static_range(4):
        if BY_COLUMN and j >= 2:
            values = values + (values[j - 2],)
        else:
            wanted = coords[j][1] | coords[j ^ 2][1] if BY_COLUMN else coords[j][1]
            values = values + (tl.load(address(view, coords[j][0]), wanted, 0),)
    return values


@gluon.jit
def _apply_epilogue(
    acc: tl.tuple,
    out: Output,
    sub: Subtile,
    ctx: WarpContext,
    FIRST_N: tl.constexpr,
    CHUNK: tl.constexpr,
    C: tl.constexpr,
    OUTPUT_COORDS: tl.constexpr,
) -> tl.tuple:
    """A thread holds, of each 8 columns, two in one row and the same two 8 rows down."""
    if C.store.stages_residual:
        residuals = staging.load_chunk(out.epilogue.residual, sub, ctx, FIRST_N, 2 * len(acc), CHUNK, C, OUTPUT_COORDS)
    row = sub.row + 16 * ctx.warp + (ctx.lane >> 2)
    values = ()
    for i in tl.static_range(0, len(acc), 4):
        coords = ()
        for j in tl.static_range(4):
            coords = coords + (
                OUTPUT_COORDS(sub.params, sub.tile, row + j // 2 * 8, FIRST_N + 2 * i, 2 * (ctx.lane & 3) + j % 2, C),
            )
        if out.scales is not None:
            scales = _load_fragment(out.scales, coords, C.store.column_scales)
        if C.store.column_bias and out.expression.terms is not None:
            # The tile's columns are the channels, so no address or mask is kept in a register for each.
            biases = ()
            for j in tl.static_range(2):
                own = out.epilogue.bias.pointer + 2 * (ctx.lane & 3) * out.epilogue.bias.strides[5]
                biases = biases + (tl.load(own + (FIRST_N + 2 * i + j) * out.epilogue.bias.strides[5]),)
            biases = biases + biases
        elif out.epilogue.bias is not None:
            biases = _load_fragment(out.epilogue.bias, coords, C.store.column_bias)
        for j in tl.static_range(4):
            total = acc[i + j] if out.scales is None else acc[i + j] * scales[j].to(tl.float32)
            bias = None if out.epilogue.bias is None else biases[j]
            residual = None
            if C.store.stages_residual:
                residual = residuals[i + j]
            elif out.epilogue.residual is not None:
                residual = tl.load(address(out.epilogue.residual, coords[j][0]), coords[j][1], 0)
            values = values + (combine(total, out.epilogue, bias, residual),)
    return values


@gluon.jit
def _rounded_subtile(
    acc: tl.tuple,
    out: Output,
    sub: Subtile,
    ctx: WarpContext,
    CHUNK: tl.constexpr,
    C: tl.constexpr,
    OUTPUT_COORDS: tl.constexpr,
) -> tl.tuple:
    """All its values, in pairs, before any is stored. The whole residual comes through the buffer of its first
    `CHUNK`: `acquire_buffer` can vouch for a later one only after the stores in between."""
    pairs = ()
    for i in tl.static_range(0, len(acc), C.store.chunk_n // 2):
        values = _apply_epilogue(ptx.part(acc, i, C.store.chunk_n // 2), out, sub, ctx, 2 * i, CHUNK, C, OUTPUT_COORDS)
        pairs = pairs + ptx.packed(values, out.result.pointer.dtype.element_ty)
    return pairs


@gluon.jit
def prefetch_rows(
    out: Output, sub: Subtile, ctx: WarpContext, COLUMNS: tl.constexpr, C: tl.constexpr, OUTPUT_COORDS: tl.constexpr
) -> None:
    """Before a tile's products, so that the epilogue finds the residual and an expression's large operands in L2."""
    if C.store.stages_residual:
        staging.prefetch(out.epilogue.residual, sub, ctx, COLUMNS, C, OUTPUT_COORDS)
    if out.expression.function is not None:
        for i in tl.static_range(len(out.expression.operands)):
            if C.store.varies_by_row(i):
                staging.prefetch(out.expression.operands[i], sub, ctx, COLUMNS, C, OUTPUT_COORDS)


@gluon.jit
def prefetch_epilogue(
    out: Output, sub: Subtile, ctx: WarpContext, C: tl.constexpr, OUTPUT_COORDS: tl.constexpr
) -> None:
    """The same for a tile of the pipeline, whose columns may be new, so their bias and scales are drawn into L1 too."""
    prefetch_rows(out, sub, ctx, C.block_n, C, OUTPUT_COORDS)
    if C.store.column_bias or C.store.column_scales:
        index, exists = OUTPUT_COORDS(sub.params, sub.tile, sub.row, 8 * ctx.lane, ctx.lane * 0, C)
        if C.store.column_bias:
            ptx.effect("@{1} prefetch.global.L1 [{0}];", address(out.epilogue.bias, index), exists)
        if C.store.column_scales:
            ptx.effect("@{1} prefetch.global.L1 [{0}];", address(out.scales, index), exists)


@gluon.jit
def _store_direct(
    values: tl.tuple,
    result: Strided,
    sub: Subtile,
    ctx: WarpContext,
    FIRST_N: tl.constexpr,
    C: tl.constexpr,
    OUTPUT_COORDS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = result.pointer.dtype.element_ty
    row = sub.row + 16 * ctx.warp + (ctx.lane >> 2)
    for i in tl.static_range(0, len(values), tl.constexpr(C.store.vector)):
        within = 2 * (ctx.lane & 3) + i % 2
        index, exists = OUTPUT_COORDS(sub.params, sub.tile, row + i % 4 // 2 * 8, FIRST_N + i // 4 * 8, within, C)
        if DTYPE.is_fp32():
            registers = ptx.part(values, i, C.store.vector)
        elif C.store.vector == 2:
            registers = ptx.packed(ptx.part(values, i, 2), DTYPE)
        else:
            registers = (values[i].to(DTYPE).to(tl.int16, bitcast=True),)
        ptx.store(address(result, index), registers, exists)


@gluon.jit
def _store_staged(
    buffer: tl.tensor,
    result: Strided,
    tensor_map: tl.tensor,
    sub: Subtile,
    ctx: WarpContext,
    FIRST_N: tl.constexpr,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
    OUTPUT_COORDS: tl.constexpr,
) -> None:
    """The buffer keeps its values until a later chunk acquires it."""
    if C.store.tma and WIDTH == 64:  # a whole box
        ptx.effect("fence.proxy.async.shared::cta;")  # shows the writes to TMA
        staging.sync(ctx, C)  # for every thread's fragments
        if C.store.m_major:
            if ctx.warp == 0:
                at, _ = OUTPUT_COORDS(sub.params, sub.tile, sub.row, FIRST_N, 0, C)
                ptx.tma_store(tensor_map, (at[0], at[1], at[5], at[4]), buffer)
        else:  # each warp stores its own 16 rows of 128 bytes
            at, _ = OUTPUT_COORDS(sub.params, sub.tile, sub.row + 16 * ctx.warp, FIRST_N, 0, C)
            ptx.tma_store(tensor_map, (at[0], at[1], at[4], at[5]), buffer + 16 * 128 * ctx.warp)
    else:
        staging.sync(ctx, C)  # for every thread's fragments
        staging.copy_lines(buffer, result, sub, ctx, FIRST_N, WIDTH, False, C, OUTPUT_COORDS)
        if C.store.tma:
            ptx.effect("cp.async.bulk.commit_group;")  # `acquire_buffer` counts one group for each chunk


@gluon.jit
def store_subtile(
    acc: tl.tuple,
    statistics: Statistics,
    out: Output,
    tensor_map: tl.tensor,
    sub: Subtile,
    ctx: WarpContext,
    M_TILE: tl.constexpr,
    C: tl.constexpr,
    OUTPUT_COORDS: tl.constexpr,
) -> Statistics:
    """Store 64 rows, the warpgroup's `M_TILE`th of this tile, and add them to the statistics if it takes any."""
    DTYPE: tl.constexpr = out.result.pointer.dtype.element_ty
    CHUNKS: tl.constexpr = (2 * len(acc) + C.store.chunk_n - 1) // C.store.chunk_n
    count, chunks = statistics.count, ()
    if C.store.statistics and not C.store.sums:
        count, rows = count_rows(count, sub, ctx, C, OUTPUT_COORDS)
    per_pixel = ()
    if out.expression.terms is not None:
        rounded = _rounded_subtile(acc, out, sub, ctx, M_TILE * CHUNKS, C, OUTPUT_COORDS)
        per_pixel = sum_channels(rounded, out.expression, ctx.lane, DTYPE)
    for i in tl.static_range(CHUNKS):
        values = ptx.part(acc, i * C.store.chunk_n // 2, C.store.chunk_n // 2)
        if not C.store.plain and out.expression.terms is None:
            values = _apply_epilogue(values, out, sub, ctx, i * C.store.chunk_n, M_TILE * CHUNKS + i, C, OUTPUT_COORDS)
        if C.store.staged:
            if out.expression.terms is None:
                pairs = ptx.packed(values, DTYPE)
            else:
                pairs = ptx.part(rounded, i * C.store.chunk_n // 4, C.store.chunk_n // 4)
            buffer = staging.acquire_buffer(ctx, M_TILE * CHUNKS + i, C)
            staging.write_fragments(pairs, buffer, ctx, C)
            chunk = statistics.chunks[i] if C.store.statistics else ()
            if out.expression.function is not None:
                staging.sync(ctx, C)  # for every thread's fragments
                chunk = apply_expression(
                    buffer,
                    chunk,
                    per_pixel,
                    out.expression,
                    sub,
                    ctx,
                    i * C.store.chunk_n,
                    2 * len(values),
                    DTYPE,
                    C,
                    OUTPUT_COORDS,
                )
            _store_staged(
                buffer, out.result, tensor_map, sub, ctx, i * C.store.chunk_n, 2 * len(values), C, OUTPUT_COORDS
            )
            if C.store.statistics and not C.store.sums:
                chunk = accumulate_chunk(chunk, buffer, rows, ctx, DTYPE, C)
            chunks = chunks + (chunk,)
        else:
            _store_direct(values, out.result, sub, ctx, i * C.store.chunk_n, C, OUTPUT_COORDS)
    return Statistics(count, chunks) if C.store.statistics else statistics


@gluon.jit
def store_nan_flag(out: Output, nan_probe: tl.tensor, ctx: WarpContext, NUM_CONSUMERS: tl.constexpr) -> None:
    """`nan_probe` adds up all this thread's sums, so it is NaN if any was. Each warp has a flag of its own."""
    if out.nan_flags is not None:
        flag = (tl.program_id(0) * NUM_CONSUMERS + ctx.consumer) * 4 + ctx.warp
        ptx.store(out.nan_flags + flag, (ptx.any_lane(nan_probe != nan_probe).to(tl.int32),), ctx.lane == 0)
