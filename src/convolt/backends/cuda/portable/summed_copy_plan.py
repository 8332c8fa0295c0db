"""A change of layout that also sums each channel, so that the bias gradient needs no read of its own."""

from collections.abc import Iterator

from ....planning import Algorithm, Planner, Schedule, chain
from ....problem import Gather, SummedCopy, cdiv, temporary
from ..common import tile_costs as costs
from ..common.gather_plan import GatherPlan, GatherTile
from ..common.integers import integer
from ..common.iteration_space import strided_space
from ..common.tile_plan import M, N
from ..device import Gpu
from ..jit.launch import Launch, Written
from .summed_copy_kernel import copy_and_sum


def propose(problem: SummedCopy, planner: Planner[Gpu]) -> Iterator[Schedule]:
    """The result is channels-last, so the tiles' columns count channels, perhaps of several positions."""
    tiled = GatherPlan(strided_space(Gather.copy(problem.source, problem.result)), planner.device)
    rows, columns, channels = tiled.tiling.counts[M], tiled.tiling.counts[N], problem.sums.size

    def cost(tile: GatherTile) -> float:
        return tiled.cost(tile) + 4 * cdiv(rows, tile.block_m) * columns / planner.device.bandwidth

    tile = planner.shortlist([*tiled.tiles(planner.allows)] or tiled.tiles(), cost)[0]
    partials = temporary("channel sums", (cdiv(rows, tile.block_m) * columns // channels, channels), tiled.space.dtype)
    arguments = tiled.arguments(tile, tiled.tiling)
    arguments |= {"partials": Written(partials), "pitch": integer(columns, partials.size)}
    arguments = {name: arguments[name] for name in copy_and_sum.arg_names}
    launch = Launch(copy_and_sum, (tiled.blocks(tile),), arguments, pdl=arguments["PDL"])
    main = Schedule((launch,), cost(tile), tiles=costs.described(tile), route=planner.chose(tile[:-1]))
    yield chain(main, planner.beside(partials).best(Gather.copy(partials.swap(0, 1), problem.sums)), main=main)


SUMMED_COPY = Algorithm("gather", SummedCopy, propose)
