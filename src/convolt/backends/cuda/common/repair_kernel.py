"""Undoes the NaNs that a fast kernel makes by multiplying an infinity or a NaN with a structural zero."""

import triton
import triton.language as tl

from .gather_kernel import summed
from .pdl import pdl_wait
from .tile_kernel import finished, load, outline, store
from .tile_plan import Access, Order, Output

FLAGS = tl.constexpr(2048)  # that a block reads at once


@triton.jit
def _any(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def _spoiled(values: tl.tensor, output: Output) -> tl.tensor:
    """An expression may have made anything of a NaN, so then every element is."""
    return (values.to(tl.float32) != values.to(tl.float32)) | (output.expression.function is not None)


@triton.jit
def recompute(
    a: Access,
    b: Access,
    output: Output,
    walks: tl.tuple,
    order: Order,
    run: tl.tensor,
    tiles: tl.tensor,
    flags: tl.tensor,
    flag_count: tl.tensor,
    TILE: tl.constexpr,
    SUM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Every block reads the flags, and leaves if none is set. Otherwise it takes its share of the result's tiles,
    scans them TILE[2] at a time, and sums those that hold a NaN again with plain multiply-adds."""
    pdl_wait(PDL)
    if flags is not None:
        seen = tl.zeros((FLAGS,), tl.int32)
        for start in range(0, flag_count, FLAGS):
            index = start + tl.arange(0, FLAGS)
            seen |= tl.load(flags + index, index < flag_count, 0)
        tiles = tl.where(_any(seen != 0), tiles, 0)
    blocks = tl.num_programs(0)
    for first in range(tl.program_id(0), tiles, blocks * TILE[2]):
        many_rows, many_columns = outline(walks, first + blocks * tl.arange(0, TILE[2])[:, None, None], order, TILE)
        if _any(_spoiled(load(output.result, (0, many_rows, many_columns), (0, -2, -1), 6), output)):
            for tile in range(first, tl.minimum(first + blocks * TILE[2], tiles), blocks):
                rows, columns = outline(walks, tile, order, TILE)
                at = (0, rows, columns)
                before = load(output.result, at, (0, -2, -1), 6)
                if _any(_spoiled(before, output)):
                    total = summed(a, b, walks[2], at, 0, tl.cdiv(walks[2].length, TILE[2]), run, TILE, SUM)
                    store(tl.where(_spoiled(before, output), finished(total, output, at), before), output, at)
