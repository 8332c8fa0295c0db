"""The steps that follow a depthwise kernel."""

from ....planning import Planner, Schedule, chain
from ....problem import Conv, Gather, View
from ..device import Gpu
from ..portable.repair import repair


def repaired(problem: Conv, main: Schedule, flags: View | None, gpu: Gpu) -> Schedule:
    """A NaN that came of multiplying by a structural zero is replaced with the true sum."""
    return chain(main, repair(problem, flags, gpu), main=main)


def summed(problem: Conv, main: Schedule, partials: View, planner: Planner[Gpu]) -> Schedule:
    """`main` writes `partials`, whose axes are the part, the channel of y and the tap."""
    source = partials.permute(1, 2, 0).split(1, *problem.w.shape[3:]).split(0, *problem.w.shape[:3])
    adding = planner.beside(partials).best(Gather.copy(source, problem.w, problem.epilogue))
    return repaired(problem, chain(main, adding, main=main), None, planner.device)
