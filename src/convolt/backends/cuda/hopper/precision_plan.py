"""Which problems the Hopper kernels serve, and their operands as the tensor cores take them: aligned for TMA, and
float32 in bfloat16 pieces."""

from collections.abc import Sequence

from ....planning import Planner, Schedule
from ....problem import Conv, Gather, Gemm, View, temporary
from ....problem.views import FLOAT8S
from ..common.gather_plan import GatherPlan
from ..common.iteration_space import strided_space
from ..device import HOST_CALL, HOST_LAUNCH, Gpu
from ..jit.launch import Launch, tma_addressable
from .precision_kernel import split

MAX_POSITIONS = 2**31 - 2**12  # rows and stages are counted in 32 bits, with room for a tile's overhang


def serves(problem: Conv | Gemm, gpu: Gpu) -> bool:
    """What all the Hopper kernels ask for."""
    if problem.dtype in FLOAT8S and problem.result.itemsize > 2:  # float8 wgmma keeps too few bits for these
        return False
    if isinstance(problem, Gemm):
        rows = problem.batch * max(problem.m, problem.n, problem.k)
    elif problem.padding_mode == "zeros":
        rows = max(problem.x.size // problem.x.shape[1], problem.pixels)
    else:
        return False
    return gpu.sm == 90 and "float64" not in (problem.dtype, problem.result.dtype) and rows < MAX_POSITIONS


def host_bound(planner: Planner[Gpu]) -> bool:
    """Whether a schedule is known that ends before the host can make the next call. A kernel that saves a little
    traffic, for another launch that packs or sums, then only makes the call slower."""
    return planner.ceiling < HOST_CALL + HOST_LAUNCH


def pieces_for(problem: Conv | Gemm, transposed: bool = False) -> int:
    if problem.dtype != "float32":
        return 1
    return 3 if problem.precision == "full" else 2 if transposed else 1


def prepared(
    view: View, order: Sequence[int], pieces: int, planner: Planner[Gpu], in_place: bool = True
) -> tuple[list[View], tuple[Schedule, ...]]:
    """The operand's pieces, contiguous along the last axis in `order`, and the steps that make them."""
    if pieces == 1:
        if in_place and tma_addressable(view.permute(*order)):
            return [view], ()
        copy = temporary(f"{view.buffer.name} aligned", view.shape, view.dtype, order, 16 // view.itemsize)
        return [copy], (planner.unforced.best(Gather.copy(view, copy)),)
    rank = len(view.shape)
    stacked = temporary(f"{view.buffer.name} pieces", (*view.shape, pieces), "bfloat16", (rank, *order), 8)
    views = [stacked.select(rank, i) for i in range(pieces)]
    tiled = GatherPlan(strided_space(Gather.copy(view, views[0])), planner.device)
    tile = min(tiled.tiles(), key=tiled.cost)
    arguments = tiled.arguments(tile, tiled.tiling, stacked) | {"PIECES": pieces}
    launch = Launch(split, (tiled.blocks(tile),), {name: arguments[name] for name in split.arg_names}, pdl=True)
    cost = tiled.cost(tile) + (pieces - 1) * views[0].nbytes / planner.device.bandwidth
    return views, (Schedule((launch,), cost),)
