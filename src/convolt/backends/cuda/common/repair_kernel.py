"""Undoes the NaNs that a fast kernel makes by multiplying an infinity or a NaN with a structural zero."""

import triton
import triton.language as tl

from .gather_kernel import accumulate
from .pdl import pdl_wait
from .tile_kernel import MN, MN_AXES, apply_epilogue, load, store, tile_coords
from .tile_plan import Access, Output, TileScheduler, Walks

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
    walks: Walks,
    scheduler: TileScheduler,
    run: tl.tensor,
    tiles: tl.tensor,
    flags: tl.tensor,
    flag_count: tl.tensor,
    TILE: tl.constexpr,
    ACC: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Every block reads the flags, and leaves if none is set. Otherwise it takes its share of the result's tiles,
    each block_m x block_n, scans block_k of them at once, and sums again those that hold a NaN, as `gather` does."""
    pdl_wait(PDL)
    if flags is not None:
        seen = tl.zeros((FLAGS,), tl.int32)
        for start in range(0, flag_count, FLAGS):
            index = start + tl.arange(0, FLAGS)
            seen |= tl.load(flags + index, index < flag_count, 0)
        tiles = tl.where(_any(seen != 0), tiles, 0)
    blocks = tl.num_programs(0)
    for first in range(tl.program_id(0), tiles, blocks * TILE.block_k):
        many_rows, many_columns = tile_coords(
            walks, first + blocks * tl.arange(0, TILE.block_k)[:, None, None], scheduler, TILE
        )
        if _any(_spoiled(load(output.result, (0, many_rows, many_columns), MN_AXES, MN), output)):
            for tile in range(first, tl.minimum(first + blocks * TILE.block_k, tiles), blocks):
                rows, columns = tile_coords(walks, tile, scheduler, TILE)
                at = (0, rows, columns)
                before = load(output.result, at, MN_AXES, MN)
                if _any(_spoiled(before, output)):
                    acc = accumulate(a, b, walks.k, at, 0, tl.cdiv(walks.k.length, TILE.block_k), run, TILE, ACC)
                    store(tl.where(_spoiled(before, output), apply_epilogue(acc, output, at), before), output, at)
