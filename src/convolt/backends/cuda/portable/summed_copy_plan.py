"""A change of layout that also sums each channel, so that the bias gradient needs no read of its own."""

from collections.abc import Iterator

from ....planning import Algorithm, Planner, Schedule, chain
from ....problem import Gather, SummedCopy, cdiv, temporary
from ..common.gather_plan import Sum, Tile
from ..common.integers import integer
from ..common.iteration_space import nest_of
from ..common.tile_plan import COLUMNS, ROWS
from ..device import Gpu
from ..jit.launch import Launch, Written
from .summed_copy_kernel import copy_and_sum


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
    launch = Launch(copy_and_sum, (tiled.blocks(tile),), arguments, pdl=arguments["PDL"])
    main = Schedule((launch,), cost(tile), tiles=tile._asdict())
    yield chain(main, planner.beside(partials).best(Gather.copy(partials.swap(0, 1), problem.sums)), main=main)


SUMMED_COPY = Algorithm("gather", SummedCopy, propose)
