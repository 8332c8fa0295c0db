"""A strided data gradient into very few channels as a GEMM and col2im, where the taps give the vectors their width."""

from collections.abc import Iterator

from ...planning import Planner, Schedule
from ...planning.rewrites import depth_to_space
from ...planning.rewrites.explicit import COL2IM
from ...problem import Conv
from .host import Host

FEW = 4


def propose(problem: Conv, planner: Planner[Host]) -> Iterator[Schedule]:
    if problem.c <= FEW < problem.k and max(problem.stride) > 1 and not depth_to_space.suits(problem):
        yield from COL2IM.propose(problem, planner)


THIN = COL2IM._replace(propose=propose, when="always")
