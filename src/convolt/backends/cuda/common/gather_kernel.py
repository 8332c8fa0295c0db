"""The kernel for whatever needs no tensor cores: copies, gathers, reductions and direct products."""

import triton
import triton.language as tl

from .pdl import pdl_wait
from .tile_kernel import finished, load, locate, outline, place, store
from .tile_plan import Access, Order, Output


@triton.jit
def _term(a: Access, b: Access, at: tl.tuple, ALL: tl.constexpr, SUM: tl.constexpr) -> tl.tensor:
    """a, or a * b. Padding gives zero even against an infinity."""
    pointers, mask = locate(a, at, (0, -2, -1, -3), ALL, 0)
    term = tl.load(pointers, mask, 0.0)
    if SUM is not None:
        term = term.to(SUM)
    if b is not None:
        term = tl.where(mask, term * load(b, at, (0, -2, -1, -3), ALL).to(SUM), 0)
    return term


@triton.jit
def _run(
    a: Access,
    b: Access,
    depth: tl.tuple,
    at: tl.tuple,
    first: tl.tensor,
    last: tl.tensor,
    TILE: tl.constexpr,
    SUM: tl.constexpr,
) -> tl.tensor:
    total = tl.full((TILE[2], TILE[0], TILE[1]), 0, SUM)
    for step in range(first, last):
        total += _term(a, b, at + (place(depth, step, tl.arange(0, TILE[2])[:, None, None], TILE[2]),), 8, SUM)
    return tl.sum(total, 0)


@triton.jit
def summed(
    a: Access,
    b: Access,
    depth: tl.tuple,
    at: tl.tuple,
    first: tl.tensor,
    last: tl.tensor,
    run: tl.tensor,
    TILE: tl.constexpr,
    SUM: tl.constexpr,
) -> tl.tensor:
    """The sum of a, or of a * b, over these tiles of the depth, in a fixed order, and `run` at a time if it is long."""
    if run is None:
        total = _run(a, b, depth, at, first, last, TILE, SUM)
    else:
        total = tl.full((TILE[0], TILE[1]), 0, SUM)
        for start in range(first, last, run):
            total += _run(a, b, depth, at, start, tl.minimum(start + run, last), TILE, SUM)
    return total


@triton.jit
def gather(
    a: Access,
    b: Access,
    output: Output,
    walks: tl.tuple,
    order: Order,
    steps: tl.tensor,
    run: tl.tensor,
    TILE: tl.constexpr,
    SUM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A block writes one tile of rows by columns. Loads run along the source's contiguous side and stores along the
    result's, so a change of layout passes through shared memory and both ends are coalesced.

    With `steps`, it sums that many tiles of the depth; the second grid axis numbers partial sums.
    """
    rows, columns = outline(walks, tl.program_id(0), order, TILE)
    at = (0, rows, columns)
    pdl_wait(PDL)
    if a is None:
        total = tl.full((TILE[0], TILE[1]), 0, SUM)
    elif steps is None:
        total = _term(a, b, at, 0, SUM)
    else:
        first = tl.program_id(1) * steps
        last = tl.minimum(first + steps, tl.cdiv(walks[2].length, TILE[2]))
        total = summed(a, b, walks[2], at, first, last, run, TILE, SUM)
    store(finished(total, output, at), output, at)
