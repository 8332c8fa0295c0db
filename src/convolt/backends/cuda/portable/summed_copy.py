"""A change of layout that also sums each channel, so that the bias gradient needs no read of its own."""

from collections.abc import Iterator

import triton
import triton.language as tl

from ....planning import Algorithm, Planner, Schedule, chain
from ....problem import Gather, SummedCopy, cdiv, temporary
from ..device import Gpu
from ..launch import Launch, Written
from .gathers import Sum, Tile
from .nests import nest_of
from .tiles import divide, follow, load, outline, store
from .tiling import COLUMNS, ROWS, Access, Order, Output, integer


@triton.jit
def copy_and_sum(
    a: Access,
    output: Output,
    walks: tl.tuple,
    order: Order,
    partials: tl.tensor,
    pitch: tl.tensor,
    TILE: tl.constexpr,
    WAITS: tl.constexpr,
) -> None:
    """A block copies one tile, as `gather` does, and while the values are in registers sums each of its columns.

    `partials` has a row, `pitch` long, for each row of tiles.
    """
    rows, columns = outline(walks, tl.program_id(0), order, TILE)
    at = (0, rows, columns)
    follow(WAITS)
    values = load(a, at, (0, -2, -1), 6)
    store(values, output, at)
    slow, fast = divide(tl.program_id(0), order.across)
    sums = tl.sum(values.to(partials.dtype.element_ty), 0, keep_dims=True)
    tl.store(partials + (fast if order.down else slow) * pitch + columns[0][-1], sums, columns[1])


def propose(problem: SummedCopy, planner: Planner[Gpu]) -> Iterator[Schedule]:
    """The result is channels-last, so the tiles' columns count channels, perhaps of several positions."""
    tiled = Sum(nest_of(Gather.copy(problem.source, problem.result)), planner.device)
    rows, columns, channels = tiled.tiling.counts[ROWS], tiled.tiling.counts[COLUMNS], problem.sums.size

    def cost(tile: Tile) -> float:
        return tiled.cost(tile) + 4 * cdiv(rows, tile.rows) * columns / planner.device.bandwidth

    tile = min(tiled.tiles(), key=cost)
    partials = temporary("channel sums", (cdiv(rows, tile.rows) * columns // channels, channels), tiled.nest.dtype)
    arguments = tiled.arguments(tile, tiled.tiling)
    arguments |= {"partials": Written(partials), "pitch": integer(columns, partials.size)}
    arguments = {name: arguments[name] for name in copy_and_sum.arg_names}
    launch = Launch(copy_and_sum, (tiled.blocks(tile),), arguments, waits=arguments["WAITS"])
    main = Schedule((launch,), cost(tile), tiles=tile._asdict())
    yield chain(main, planner.beside(partials).best(Gather.copy(partials.swap(0, 1), problem.sums)), main=main)


SUMMED_COPY = Algorithm("gather", SummedCopy, propose)
