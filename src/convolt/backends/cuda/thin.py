"""A data gradient into very few channels as a GEMM and col2im: the taps fill the tile that the channels cannot."""

from collections.abc import Iterator

from ...planning import Planner, Schedule
from ...planning.explicit import COL2IM, is_thin
from ...problem import Conv
from .device import Gpu


def propose(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    """16-bit types have the halo kernel. Columns are written once and read once."""
    columns = problem.pixels * problem.groups * problem.c * problem.taps * problem.x.itemsize
    cheap = (problem.bytes + 2 * columns) / planner.device.bandwidth < planner.ceiling
    if problem.x.itemsize > 2 and is_thin(problem) and cheap:
        yield from COL2IM.propose(problem, planner)


THIN = COL2IM._replace(propose=propose, when="always")
