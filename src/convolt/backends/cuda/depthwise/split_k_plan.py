"""The split-K reduction of a depthwise weight gradient: blocks write partial sums, and a gather adds them in order."""

from ....planning import Planner, Schedule, chain
from ....problem import Conv, Epilogue, Gather, View, temporary
from ..common.repair_plan import repaired
from ..device import Gpu


def split_k_partials(problem: Conv, parts: int, order: tuple[int, ...]) -> View:
    """Where a weight gradient's kernel writes, by part, channel of y and tap: the result itself, if one part is all."""
    rows = problem.w.merge(2, 6)
    whole = rows and rows.merge(0, 2)
    if parts == 1 and whole and problem.epilogue == Epilogue():
        return whole.insert(0, 1)
    return temporary("partials", (parts, problem.groups * problem.k, problem.taps), "float32", order)


def reduced(problem: Conv, main: Schedule, partials: View, planner: Planner[Gpu]) -> Schedule:
    """Follow `main`, which writes `split_k_partials`, with their total.

    Patches overhang the image, and an infinity times the zero of an output that does not exist needs the NaN repair.
    """
    if partials.buffer is not problem.w.buffer:
        source = partials.permute(1, 2, 0).split(1, *problem.w.shape[3:]).split(0, *problem.w.shape[:3])
        main = chain(main, planner.beside(partials).best(Gather.copy(source, problem.w, problem.epilogue)), main=main)
    return repaired(problem, main, None, planner)
