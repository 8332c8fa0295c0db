"""A strided data gradient into very few channels, where taps give the vectors their width: all of them, in a GEMM, or
a block at a time. col2im then puts them in place."""

from collections.abc import Iterator

from ...planning import Planner, Schedule
from ...planning.rewrites import depth_to_space
from ...planning.rewrites.explicit import COL2IM
from ...problem import Conv
from .host import Host

FEW = 4


def _thin(problem: Conv) -> bool:
    strided = problem.role == "dgrad" and max(problem.stride) > 1
    return strided and problem.c <= FEW and not depth_to_space.suits(problem)


def _all_taps(problem: Conv, planner: Planner[Host]) -> Iterator[Schedule]:
    if _thin(problem) and problem.k > FEW:
        yield from COL2IM.propose(problem, planner)


def _in_blocks(problem: Conv, planner: Planner[Host]) -> Iterator[Schedule]:
    if _thin(problem) and problem.padding_mode == "zeros" and problem.c * problem.groups <= FEW:
        yield from depth_to_space.in_blocks(problem, planner)


THIN = COL2IM._replace(propose=_all_taps, when="always"), depth_to_space.DEPTH_TO_SPACE._replace(propose=_in_blocks)
