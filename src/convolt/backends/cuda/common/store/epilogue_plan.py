"""Chooses how the epilogue stores a result of a given layout, and makes its arguments."""

from dataclasses import replace
from functools import partial

from .....problem import Epilogue, View, gcd, temporary
from .....problem.expression import Expression
from ...costs.hopper import StoreClocks
from ...device import Gpu
from ...jit.launch import Const, TensorMap, Written, tma_addressable
from ..epilogue import ExpressionParams, Strided, epilogue_params, strided, without_scales
from ..expression import function_of, instructions
from ..tile_costs import CACHED
from .channel_sums_plan import stages
from .epilogue_kernel import Output, StoreConfig

SECTOR = 32  # bytes; a store that covers only part of one is very slow, unless the rest follows while it is in L2
EXPRESSION_REGISTERS = 16  # for a row of 8 values and its addresses


def _fast(expression: Expression) -> Const:
    return Const(function_of(expression, fast=True))


def output(result: View, epilogue: Epilogue, flags: View | None, written: View | None = None) -> Output:
    """`written` is all that the kernel writes, where the result is only the first of several partial sums."""
    stored = Strided(Written(written or result), strided(result).strides)
    expression = ExpressionParams()
    if epilogue.expression:
        operands, skip = tuple(map(strided, epilogue.operands)), epilogue.skip and strided(epilogue.skip, written=True)
        if epilogue.sums_channels and (parts := stages(epilogue.expression, len(operands), result.dtype)):
            functions = _fast(parts.per_element), tuple(map(_fast, parts.terms)), _fast(parts.per_pixel)
            expression = ExpressionParams(operands, skip, *functions)
        else:
            expression = ExpressionParams(operands, skip, _fast(epilogue.expression))
    epilogue, scales = without_scales(epilogue)
    params = epilogue_params(epilogue, "float32")
    return Output(stored, scales and strided(scales), params, expression, flags and Written(flags))


def nan_flags(blocks: int, num_consumers: int) -> View:
    """One for each consumer warp."""
    return temporary("flags", (blocks * num_consumers * 4,), "int32")


def _staging_residual(store: StoreConfig, residual: View | None) -> StoreConfig:
    """A residual that lies otherwise than the result is loaded element by element."""
    vector = residual.vector(-2 if store.m_major else -1) if residual and residual.itemsize == 2 else 0
    return replace(store, stages_residual=True) if vector >= store.vector > 1 else store


def varies(view: View, axes: range) -> bool:
    return any(view.strides[axis] and view.shape[axis] > 1 for axis in axes)


def _with_expression(
    r: StoreClocks, store: StoreConfig, result: View, epilogue: Epilogue, block_n: int
) -> StoreConfig | None:
    """An expression works on staged rows, and on views that it can take 8 columns of at once. If it sums over
    channels, the tile must be exactly as wide as the result."""
    if epilogue.expression is None:
        return store
    vectors = [view for view in (*epilogue.operands, epilogue.skip) if view and view.strides[5]]
    aligned = all(view.itemsize in (2, 4) and view.vector(5) * view.itemsize == 16 for view in vectors)
    if not (store.staged and aligned) or store.m_major or (epilogue.skip and epilogue.skip.dtype != result.dtype):
        return None
    row_operands = tuple(varies(view, range(1, 5)) for view in epilogue.operands)
    if not epilogue.sums_channels:
        clocks = r.expression + r.instruction * instructions(epilogue.expression)
    elif block_n == result.shape[5] and (parts := stages(epilogue.expression, len(epilogue.operands), result.dtype)):
        clocks = r.expression + r.instruction * parts.instructions + r.channel_sum * len(parts.terms) / block_n
    else:
        return None
    clocks += r.row_operand * (sum(row_operands) + bool(epilogue.skip))
    return replace(store, row_operands=row_operands, clocks=store.clocks + clocks)


def expression_registers(store: StoreConfig) -> int:
    """What an expression's operands and sums take beyond the accumulators of the chunk, which are free by then."""
    rows = store.chunk_n // 16  # of a lane
    held = sum(4 * rows if by_row else 8 for by_row in store.row_operands) + 16 * store.sums
    return max(held + EXPRESSION_REGISTERS - store.chunk_n // 2, 0) if held else 0


def choose_store(
    gpu: Gpu, result: View, epilogue: Epilogue, block_n: int, run: int, boxes: bool = False, interleaved: bool = False
) -> StoreConfig | None:
    """`result` ends in (..., w, k). Aligned runs of `run` rows are neighbours along w.

    With `boxes`, it is (g, n, 1, 1, w, k), and no 64 rows span two values of n, so that TMA can store them. With
    `interleaved`, neighbouring columns are neighbours along w instead. None if no store can apply the expression.
    """
    r = gpu.rates[StoreClocks]
    store = _by_layout(r, result, epilogue, block_n, run, boxes, interleaved)
    return _with_expression(r, store, result, epilogue, block_n)


def _by_layout(
    r: StoreClocks, result: View, epilogue: Epilogue, block_n: int, run: int, boxes: bool, interleaved: bool
) -> StoreConfig:
    (w, k), scales = result.shape[-2:], without_scales(epilogue)[1]
    column_bias, column_scales = (
        view is not None and not varies(view, range(1, 5)) for view in (epilogue.bias, scales)
    )
    make = partial(StoreConfig, plain=epilogue == Epilogue(), column_bias=column_bias, column_scales=column_scales)
    chunk_n, cached = min(64, max(16, 1 << (block_n - 1).bit_length())), result.nbytes < CACHED
    n_vector, m_vector = gcd(result.vector(-1), k), gcd(result.vector(-2), w, run)
    sectors = all(s * result.itemsize % SECTOR == 0 for n, s in zip(result.shape[:-2], result.strides) if n > 1)
    if interleaved:
        clocks = r.direct if sectors else r.interleaved_short_runs if 1 < run < 16 else r.interleaved_off_sectors
        return make(False, False, 2, clocks=clocks)
    if result.itemsize == 2 and result.vector(-1) and n_vector == 8:
        tma, splits_sectors = boxes and chunk_n == 64 and tma_addressable(result), block_n != k and block_n % 16
        splits = bool(splits_sectors) * (1 + bool(epilogue.residual))  # a residual is read in the same parts
        clocks = r.tma if tma else r.staged + splits * r.split_sector / block_n
        return _staging_residual(make(True, False, 8, chunk_n, tma, clocks=clocks), epilogue.residual)
    if result.strides[-2] == 1 and w > 1 and run > 1:
        if result.itemsize == 4:
            return make(False, True, 1, clocks=r.direct if m_vector == 4 or cached else r.direct_off_sectors)
        tma = boxes and chunk_n == 64 and tma_addressable(result.swap(-1, -2))
        by_threads = r.m_major / m_vector if m_vector > 2 or cached else r.part_sectors
        clocks = r.tma if tma else r.m_major_short_runs if run < 16 else by_threads
        clocks += r.short_rows * (w < 128 and not (sectors or cached))
        return _staging_residual(make(True, True, m_vector, chunk_n, tma, clocks=clocks), epilogue.residual)
    if not result.vector(-1):
        return make(False, False, 1, clocks=r.part_sectors if result.strides[-2] == 1 and k < 64 else r.scattered)
    vector = 2 - n_vector % 2
    return make(False, False, vector, clocks=r.direct if result.itemsize * vector == 8 else r.direct_narrow / vector)


def tma_store_maps(result: View, store: StoreConfig) -> tuple[TensorMap, ...]:
    """A box is a warp's 16 rows of a chunk, or the warpgroup's whole chunk if the result is m-major."""
    if not store.tma:
        return ()
    boxes = result.select(2, 0).select(2, 0)
    view, rows = (boxes.swap(2, 3), 64) if store.m_major else (boxes, 16)
    return (TensorMap(view, (1, 1, rows, 64), 128, written=True),)
