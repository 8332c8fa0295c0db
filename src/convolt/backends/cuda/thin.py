"""A data gradient into one channel as a GEMM and col2im: the taps fill the tile that the channels cannot."""

from collections.abc import Iterator

from ...planning import Planner, Schedule
from ...planning.rewrites import depth_to_space
from ...planning.rewrites.explicit import COL2IM
from ...problem import Conv
from .device import Gpu


def propose(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    """16-bit types have the halo kernel, and three channels are faster on the pipeline.

    Columns are written once and read once.
    """
    columns = problem.pixels * problem.taps * problem.x.itemsize
    cheap = (problem.bytes + 2 * columns) / planner.device.bandwidth < planner.ceiling
    if problem.x.itemsize > 2 and problem.x.shape[1] == 1 < problem.k and cheap and not depth_to_space.suits(problem):
        yield from COL2IM.propose(problem, planner)


THIN = COL2IM._replace(propose=propose, when="always")
