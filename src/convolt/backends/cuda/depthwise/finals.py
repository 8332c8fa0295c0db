"""The steps that follow a depthwise kernel."""

from ....planning import Planner, Schedule, chain
from ....problem import Conv, Epilogue, Gather, View, temporary
from ..common.repair_plan import repair
from ..device import Gpu


def repaired(problem: Conv, main: Schedule, flags: View | None, gpu: Gpu) -> Schedule:
    """A NaN that came of multiplying by a structural zero is replaced with the true sum."""
    return chain(main, repair(problem, flags, gpu), main=main)


def partial_sums(problem: Conv, parts: int, order: tuple[int, ...]) -> View:
    """Where a weight gradient's kernel writes, by part, channel of y and tap: the result itself, if one part is all."""
    rows = problem.w.merge(2, 6)
    whole = rows and rows.merge(0, 2)
    if parts == 1 and whole and problem.epilogue == Epilogue():
        return whole.insert(0, 1)
    return temporary("partials", (parts, problem.groups * problem.k, problem.taps), "float32", order)


def summed(problem: Conv, main: Schedule, partials: View, planner: Planner[Gpu]) -> Schedule:
    """Follow `main`, which writes `partial_sums`, with their total."""
    if partials.buffer is not problem.w.buffer:
        source = partials.permute(1, 2, 0).split(1, *problem.w.shape[3:]).split(0, *problem.w.shape[:3])
        main = chain(main, planner.beside(partials).best(Gather.copy(source, problem.w, problem.epilogue)), main=main)
    return repaired(problem, main, None, planner.device)
