"""The kernel for whatever needs no tensor cores: copies, gathers, reductions and direct products."""

import triton
import triton.language as tl

from .pdl import pdl_wait
from .tile_kernel import (
    K_ONLY,
    MNK_AXES,
    apply_epilogue,
    load,
    locate,
    side_coords,
    store,
    tile_coords,
)
from .tile_plan import Access, Output, TileScheduler, Walk, Walks


@triton.jit
def _term(a: Access, b: Access, at: tl.tuple, MASKED: tl.constexpr, ACC: tl.constexpr) -> tl.tensor:
    """a, or a * b. Padding gives zero even against an infinity."""
    pointers, mask = locate(a, at, MNK_AXES, MASKED, 0)
    term = tl.load(pointers, mask, 0.0)
    if ACC is not None:
        term = term.to(ACC)
    if b is not None:
        term = tl.where(mask, term * load(b, at, MNK_AXES, MASKED).to(ACC), 0)
    return term


@triton.jit
def _run(
    a: Access,
    b: Access,
    k_walk: Walk,
    at: tl.tuple,
    first: tl.tensor,
    last: tl.tensor,
    TILE: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tensor:
    acc = tl.full((TILE.block_k, TILE.block_m, TILE.block_n), 0, ACC)
    for k_block in range(first, last):
        acc += _term(
            a,
            b,
            at + (side_coords(k_walk, k_block, tl.arange(0, TILE.block_k)[:, None, None], TILE.block_k),),
            K_ONLY,
            ACC,
        )
    return tl.sum(acc, 0)


@triton.jit
def accumulate(
    a: Access,
    b: Access,
    k_walk: Walk,
    at: tl.tuple,
    first: tl.tensor,
    last: tl.tensor,
    run: tl.tensor,
    TILE: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tensor:
    """The sum of a, or of a * b, over these k-blocks, in a fixed order; `run` at a time if it is long."""
    if run is None:
        acc = _run(a, b, k_walk, at, first, last, TILE, ACC)
    else:
        acc = tl.full((TILE.block_m, TILE.block_n), 0, ACC)
        for start in range(first, last, run):
            acc += _run(a, b, k_walk, at, start, tl.minimum(start + run, last), TILE, ACC)
    return acc


@triton.jit
def gather(
    a: Access,
    b: Access,
    output: Output,
    walks: Walks,
    scheduler: TileScheduler,
    k_blocks: tl.tensor,
    run: tl.tensor,
    TILE: tl.constexpr,
    ACC: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A block writes one tile of block_m x block_n results. Loads run along the source's contiguous side, stores
    along the result's, so a change of layout passes through shared memory and both are coalesced. Only the index
    arithmetic is reused, along rows and columns; an operand that does not vary along a side is loaded once for it.

    With `k_blocks`, it sums that many blocks of block_k terms, each term in an accumulator of its own until the end.
    The second grid axis numbers split-K parts. `ACC` is the accumulators' type, or None for a plain copy.
    """
    rows, columns = tile_coords(walks, tl.program_id(0), scheduler, TILE)
    at = (0, rows, columns)
    pdl_wait(PDL)
    if a is None:
        acc = tl.full((TILE.block_m, TILE.block_n), 0, ACC)
    elif k_blocks is None:
        acc = _term(a, b, at, 0, ACC)
    else:
        first = tl.program_id(1) * k_blocks
        last = tl.minimum(first + k_blocks, tl.cdiv(walks.k.length, TILE.block_k))
        acc = accumulate(a, b, walks.k, at, first, last, run, TILE, ACC)
    store(apply_epilogue(acc, output, at), output, at)
