"""Whether the pass before a convolution runs as its own kernel or in Winograd's input transform."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from ....planning import NoFit, Planner, Schedule, chain
from ....planning.rewrites.relayout import LAST
from ....problem import Conv, WithStatistics, temporary
from ....problem.passes import Pass
from ..device import Gpu
from . import layer_plan


def propose(problem: Conv | WithStatistics, planner: Planner[Gpu]) -> Iterator[Schedule]:
    """No other algorithm sees a prologue."""
    conv = problem if isinstance(problem, Conv) else problem.conv
    if conv.prologue is None:
        return
    rides = conv is problem and planner.forced in (None, "winograd")
    if planner.allows("pass first") or not rides:
        x = temporary("activated", conv.x.shape, conv.x.dtype, LAST)
        first = planner.unforced.best(Pass(x.shape, conv.prologue.expression, (conv.x, *conv.prologue.operands), (x,)))
        plain = conv._replace(x=x, prologue=None)
        main = planner.beside(x).best(plain if isinstance(problem, Conv) else problem._replace(conv=plain))
        whole = planner.marked(chain(first, main, main=main, why="a pass comes first"), "pass first")
        planner = replace(planner, ceiling=min(planner.ceiling, whole.cost))
        yield whole
    if rides and planner.allows("in the transform"):
        with contextlib.suppress(NoFit):
            for main in layer_plan.propose(conv, planner.unforced):
                whole = chain(main, main=main, why="the input transform does the pass's work")
                yield planner.marked(replace(whole, algorithm="winograd"), "in the transform")
