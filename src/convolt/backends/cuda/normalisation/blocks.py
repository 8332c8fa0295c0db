"""A convolution and its normalisation: statistics from the convolution's epilogue, or from a pass of their own."""

import contextlib
from collections.abc import Iterator

from ....planning import Algorithm, NoFit, Planner, Schedule, chain
from ....problem import Conv, WithStatistics
from ....problem.blocks import Block
from .. import hopper
from ..device import Gpu
from .forward import normalising


def _tallied(conv: Conv, sets: int, planner: Planner[Gpu]) -> list[Schedule]:
    with contextlib.suppress(NoFit):
        return planner.variants(WithStatistics(conv, sets == 1)) if conv.y.strides[1] == 1 else []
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
        after = normalising(norm, hopper.statistics_of(main), planner.device)
        yield chain(*before, main, after, main=main, why="statistics from the epilogue")


BLOCK = Algorithm("block", Block, propose, wraps=True)
