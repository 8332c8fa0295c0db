"""The kernel for whatever needs no tensor cores: copies, gathers, reductions and direct products."""

import triton
import triton.language as tl

from .tiles import divide, finished, follow, load, place, store
from .tiling import Access, Divisor, Output


@triton.jit
def outline(walks: tl.tuple, tile: tl.tensor, across: Divisor, TILE: tl.constexpr, DOWN: tl.constexpr) -> tl.tuple:
    """The rows and columns of a numbered tile. Consecutive tiles run `DOWN` the rows, or along the columns."""
    slow, fast = divide(tile, across)
    rows = place(walks[0], fast if DOWN else slow, tl.arange(0, TILE[0])[:, None], TILE[0])
    columns = place(walks[1], slow if DOWN else fast, tl.arange(0, TILE[1])[None, :], TILE[1])
    return rows, columns


@triton.jit
def summed(
    a: Access,
    b: Access,
    walks: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    first: tl.tensor,
    last: tl.tensor,
    TILE: tl.constexpr,
    SUM: tl.constexpr,
) -> tl.tensor:
    """The sum of a, or of a * b, over these tiles of the depth, in a fixed order."""
    total = tl.full((TILE[2], TILE[0], TILE[1]), 0, SUM)
    for step in range(first, last):
        depth = place(walks[2], step, tl.arange(0, TILE[2])[:, None, None], TILE[2])
        term = load(a, (0, rows, columns, depth), (0, -2, -1, -3), 8).to(SUM)
        if b is not None:
            term = term * load(b, (0, rows, columns, depth), (0, -2, -1, -3), 8).to(SUM)
        total += term
    return tl.sum(total, 0)


@triton.jit
def gather(
    a: Access,
    b: Access,
    output: Output,
    walks: tl.tuple,
    across: Divisor,
    steps: tl.tensor,
    TILE: tl.constexpr,
    DOWN: tl.constexpr,
    SUM: tl.constexpr,
    WAITS: tl.constexpr,
) -> None:
    """A block writes one tile of rows by columns. Loads run along the source's contiguous side and stores along the
    result's, so a change of layout passes through shared memory and both ends are coalesced.

    With `steps`, it sums that many tiles of the depth; the second grid axis numbers partial sums.
    """
    rows, columns = outline(walks, tl.program_id(0), across, TILE, DOWN)
    at = (0, rows, columns)
    follow(WAITS)
    if a is None:
        total = tl.full((TILE[0], TILE[1]), 0, SUM)
    elif steps is None:
        total = load(a, at, (0, -2, -1))
        if SUM is not None:
            total = total.to(SUM)
        if b is not None:
            total = total * load(b, at, (0, -2, -1)).to(SUM)
    else:
        first = tl.program_id(1) * steps
        last = tl.minimum(first + steps, tl.cdiv(walks[2].length, TILE[2]))
        total = summed(a, b, walks, rows, columns, first, last, TILE, SUM)
    store(finished(total, output, at), output, at)
