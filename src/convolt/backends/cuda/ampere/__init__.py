"""Kernels for sm_80, 86, 87, 89 and 120, on `cp.async`, `ldmatrix` and `mma.sync`, within 99 KiB of shared memory.

They take 16-bit operands, read channels-last activations, and copy others first.

    strands     the rows of both kernels' products, and the copies that fill a stage
    halo        the forward pass and dgrad
    wgrad       the weight gradient
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ....planning import Algorithm, Planner, Schedule, chain
from ....planning.planner import taking_expressions
from ....planning.rewrites.relayout import RELAYOUT
from ....planning.rewrites.space_to_depth import space_to_depth
from ....planning.rewrites.unfolding import unfolded_rows
from ....problem import Conv, Gather, WithStatistics
from ..common.store import statistics_plan
from ..device import Gpu
from . import halo_plan, wgrad_plan
from .strands_plan import serves

__all__ = ["ALGORITHMS"]

NAME = "mma_sync"
FEW_CHANNELS = 16  # from here on, a pixel fills an MMA's depth
REWRITES = {"stride phases become channels": space_to_depth, "taps along w become channels": unfolded_rows}


def _is_home(gpu: Gpu) -> bool:
    """Hopper and the larger Blackwell GPUs have faster instructions."""
    return not 90 <= gpu.sm < 120


def _direct(problem: Conv, planner: Planner[Gpu], to_repair: Conv | None, sets: int) -> Iterator[Schedule]:
    if problem.role == "wgrad":
        return wgrad_plan.schedules(problem, planner)
    return halo_plan.schedules(problem, planner, to_repair, sets)


def _rearranged(problem: Conv, planner: Planner[Gpu], sets: int) -> Iterator[Schedule]:
    """Layers of few channels, on a copy that has more."""
    for why, rewrite in REWRITES.items():
        deep = rewrite(problem) if problem.c < FEW_CHANNELS and planner.allows(why) else None
        if deep is None or (sets and (deep.after or (deep.sparse and not statistics_plan.survives_zero_taps(problem)))):
            continue
        inner = planner.beside(deep.problem.x, deep.problem.w)
        before, after = ([planner.best(part) for part in parts] for parts in (deep.before, deep.after))
        for main in _direct(deep.problem, inner, problem if deep.sparse else None, sets):
            yield planner.marked(chain(*before, main, *after, main=main, why=why), why)


def _propose(problem: Conv, planner: Planner[Gpu], at_home: bool = True, sets: int = 0) -> Iterator[Schedule]:
    if _is_home(planner.device) == at_home and serves(problem, planner.device):
        yield from _direct(problem, planner, None, sets)
        yield from _rearranged(problem, planner, sets)


def _with_statistics(problem: WithStatistics, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if conv := _is_home(planner.device) and statistics_plan.counted(problem):
        gathers = [algorithm for algorithm in planner.algorithms if algorithm.serves is Gather]
        counting = Algorithm(NAME, Conv, partial(_propose, sets=problem.sets))
        yield from replace(planner, algorithms=taking_expressions(*gathers, RELAYOUT, counting)).variants(conv)


ALGORITHMS = (
    Algorithm(NAME, Conv, _propose),
    Algorithm(NAME, Conv, partial(_propose, at_home=False), when="asked"),
    Algorithm("statistics", WithStatistics, _with_statistics, wraps=True),
)
