"""Kernels for sm_80, 86, 87, 89 and 120, on `cp.async`, `ldmatrix` and `mma.sync`, within 99 KiB of shared memory.

They take 16-bit operands, read channels-last activations, and copy others first.

    strands     the rows of both kernels' products, and the copies that fill a stage
    halo        the forward pass and dgrad
    wgrad       the weight gradient
"""

from collections.abc import Iterator
from functools import partial

from ....planning import Algorithm, Planner, Schedule, chain
from ....planning.rewrites.space_to_depth import space_to_depth
from ....problem import Conv
from ..common.store import statistics_plan
from ..device import Gpu
from . import halo_plan, wgrad_plan
from .strands_plan import serves

__all__ = ["ALGORITHMS"]

NAME = "mma_sync"
FEW_CHANNELS = 16  # from here on, a pixel fills an MMA's depth without space-to-depth


def _is_home(gpu: Gpu) -> bool:
    """Hopper and the larger Blackwell GPUs have faster instructions."""
    return not 90 <= gpu.sm < 120


def _direct(problem: Conv, planner: Planner[Gpu], to_repair: Conv | None, sets: int) -> Iterator[Schedule]:
    if problem.role == "wgrad":
        return wgrad_plan.schedules(problem, planner)
    return halo_plan.schedules(problem, planner, to_repair, sets)


def _folded(problem: Conv, planner: Planner[Gpu], sets: int) -> Iterator[Schedule]:
    """Strided layers of few channels."""
    deep = space_to_depth(problem) if problem.c < FEW_CHANNELS and planner.allows("space to depth") else None
    if deep is None or (sets and (deep.after or (deep.sparse and not statistics_plan.survives_zero_taps(problem)))):
        return
    inner = planner.beside(deep.problem.x, deep.problem.w)
    before, after = ([planner.best(part) for part in parts] for parts in (deep.before, deep.after))
    for main in _direct(deep.problem, inner, problem if deep.sparse else None, sets):
        main = planner.marked(main, "space to depth")
        yield chain(*before, main, *after, main=main, why="stride phases become channels")


def _propose(problem: Conv, planner: Planner[Gpu], at_home: bool = True, sets: int = 0) -> Iterator[Schedule]:
    if _is_home(planner.device) == at_home and serves(problem, planner.device):
        yield from _direct(problem, planner, None, sets)
        yield from _folded(problem, planner, sets)


ALGORITHMS = (
    Algorithm(NAME, Conv, _propose, when="asked"),
    Algorithm(NAME, Conv, partial(_propose, at_home=False), when="asked"),
)
