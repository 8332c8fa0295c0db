"""A convolution and its normalisation: statistics from the convolution's epilogue, or from a pass of their own."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from ....planning import Algorithm, NoFit, Planner, Schedule, chain
from ....planning.rewrites.matrices import AS_GEMM
from ....planning.rewrites.relayout import RELAYOUT
from ....problem import Conv, Gather
from ....problem.blocks import Block
from .. import hopper
from ..device import Gpu
from ..hopper.precision_plan import serves
from ..hopper.statistics_plan import pieces_of
from .forward import normalising


def _tallied(conv: Conv, sets: int, planner: Planner[Gpu]) -> list[Schedule]:
    """The convolution, planned among the kernels that keep a tally and the rewrites that leave its result whole.

    Where those would have to pad a pixel to 16 bytes, other kernels gain more than a pass costs.
    """
    staged = conv.role == "forward" and conv.y.itemsize == 2 and conv.y.strides[1] == 1
    if staged and conv.c >= 8 and serves(conv, planner.device):
        copying = (algorithm for algorithm in planner.algorithms if algorithm.serves is Gather)
        rewrites = (RELAYOUT, AS_GEMM) if conv.groups == 1 else (RELAYOUT,)
        with contextlib.suppress(NoFit):
            return replace(planner, algorithms=(*copying, *rewrites, *hopper.with_statistics(sets))).variants(conv)
    return []


def propose(problem: Block, planner: Planner[Gpu]) -> Iterator[Schedule]:
    preparations, conv, norm = problem
    planner = planner.beside(*(view for view in (conv.w, conv.y, *conv.epilogue.views) if view.buffer.nbytes))
    before, main = [planner.best(part) for part in preparations], planner.best(conv)
    if norm is None:
        yield chain(*before, main, main=main)
        return
    yield chain(*before, main, planner.best(norm), main=main, why="statistics in a pass of their own")
    for main in _tallied(conv, norm.call.sets.rows(conv.batch), planner):
        after = normalising(norm, pieces_of(main), planner.device)
        yield chain(*before, main, after, main=main, why="statistics from the epilogue")


BLOCK = Algorithm("block", Block, propose, wraps=True)
