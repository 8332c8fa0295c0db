"""A convolution and its normalisation: statistics from the convolution's epilogue, or from a pass of their own."""

from collections.abc import Iterator
from dataclasses import replace

from ....planning import Algorithm, Planner, Schedule, chain
from ....planning.matrices import AS_GEMM
from ....planning.relayout import RELAYOUT
from ....problem import Gather
from ....problem.blocks import Normalised
from .. import hopper
from ..device import Gpu
from ..hopper.ledgers import pieces_of
from ..hopper.precision import serves
from .forward import normalising


def _apart(problem: Normalised, planner: Planner[Gpu]) -> Iterator[Schedule]:
    main = planner.best(problem.conv)
    yield chain(main, planner.best(problem.normalisation), main=main, why="statistics in a pass of their own")


def _from_epilogue(problem: Normalised, planner: Planner[Gpu]) -> Iterator[Schedule]:
    """The convolution is planned among the kernels that keep a tally, and the rewrites that leave its result whole."""
    conv, norm = problem
    if conv.role == "forward" and conv.y.itemsize == 2 and conv.y.strides[1] == 1 and serves(conv, planner.device):
        copying = (algorithm for algorithm in planner.algorithms if algorithm.serves is Gather)
        rewrites = (RELAYOUT, AS_GEMM) if conv.groups == 1 else (RELAYOUT,)
        algorithms = (*copying, *rewrites, *hopper.tallying(norm.call.sets.rows(conv.batch)))
        for main in replace(planner, algorithms=algorithms).variants(conv):
            rest = normalising(norm, pieces_of(main), planner.device)
            yield chain(main, rest, main=main, why="statistics from the epilogue")


APART = Algorithm("statistics_pass", Normalised, _apart, wraps=True)
FROM_EPILOGUE = Algorithm("epilogue_statistics", Normalised, _from_epilogue, wraps=True)
