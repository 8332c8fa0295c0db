"""The kernel that changes a layout and sums each channel on the way."""

import triton
import triton.language as tl

from ..common.integers import divide
from ..common.pdl import pdl_wait
from ..common.tile_kernel import MN, MN_AXES, load, store, tile_coords
from ..common.tile_plan import Access, Output, TileScheduler, Walks


@triton.jit
def copy_and_sum(
    a: Access,
    output: Output,
    walks: Walks,
    scheduler: TileScheduler,
    partials: tl.tensor,
    pitch: tl.tensor,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A block copies one tile, as `gather` does, and while the values are in registers sums each of its columns.

    `partials` has a row, `pitch` long, for each row of tiles.
    """
    rows, columns = tile_coords(walks, tl.program_id(0), scheduler, TILE)
    at = (0, rows, columns)
    pdl_wait(PDL)
    values = load(a, at, MN_AXES, MN)
    store(values, output, at)
    slow, fast = divide(tl.program_id(0), scheduler.across)
    sums = tl.sum(values.to(partials.dtype.element_ty), 0, keep_dims=True)
    tl.store(partials + (fast if scheduler.down else slow) * pitch + columns[0][-1], sums, columns[1])
