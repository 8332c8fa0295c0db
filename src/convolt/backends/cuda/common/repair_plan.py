"""Plans the NaN repair that follows a kernel which multiplies by structural zeros."""

from ....planning import NoFit, Planner, Schedule, chain
from ....problem import Conv, Gemm, View
from ..costs.portable import PortableRates
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Launch
from .gather_plan import GatherPlan
from .iteration_space import strided_space
from .repair_kernel import recompute

WARPS = 8


def repair(problem: Conv | Gemm, flags: View | None, planner: Planner[Gpu]) -> Schedule:
    """One launch, with no workspace, that recomputes exactly those elements of the result that are NaN.

    It does nothing if all the `flags`, a contiguous int32 vector, are zero. Without flags it always reads the result.
    """
    if problem.epilogue.residual == problem.result:  # the first kernel has overwritten what would be added again
        raise NoFit(over_workspace=False)
    gpu = planner.device
    tiled = GatherPlan(strided_space(problem), gpu)
    tiles = list(tiled.whole_tiles())
    tile = planner.shortlist([tile for tile in tiles if planner.allows(("repair", tile))] or tiles, tiled.cost)[0]
    arguments = tiled.arguments(tile, tiled.tiling)
    arguments |= {"tiles": tiled.blocks(tile), "flags": flags, "flag_count": flags and flags.size}
    grid = (min(tiled.blocks(tile), gpu.multiprocessors),)
    launch = Launch(recompute, grid, arguments, WARPS, pdl=arguments["PDL"])
    rounds = 1 if flags else 1 + tiled.blocks(tile) // (tile.block_k * grid[0])
    cost = LAUNCH_COST / 2 + rounds * gpu.rates[PortableRates].latency
    return Schedule((launch,), cost, route=planner.chose(("repair", tile)))


def repaired(problem: Conv, main: Schedule, flags: View | None, planner: Planner[Gpu]) -> Schedule:
    """`main`, after which a NaN that came of multiplying by a structural zero is replaced with the true sum."""
    return chain(main, repair(problem, flags, planner), main=main)
