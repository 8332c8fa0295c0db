"""Offers the kernels of both layouts, with a filter that is too large for their registers cut into slices."""

from collections.abc import Iterator

from ....planning import Algorithm, Planner, Schedule, chain
from ....problem import Conv, Epilogue, cdiv
from ..device import Gpu
from . import channels_first_plan, channels_last_plan

SLICES = (2, 3, 4, 6, 8, 11)  # the counts to try
MOST_CHANNELS_LAST_SLICES = 3  # with more, a change of layout costs less
MOST_STRIDE = 16  # a patch holds whole strides, and is unrolled
MOST_EXTENT = 2**28  # coordinates are 32-bit, with room for a patch's overhang


def _is_depthwise(problem: Conv) -> bool:
    """Whether the kernels of this package can serve it in some layout."""
    bias = problem.epilogue.bias
    varying = [n > 1 and s != 0 for n, s in zip(bias.shape, bias.strides)] if bias else [False] * 5
    return (
        problem.c == 1
        and problem.dtype in ("float16", "bfloat16", "float32")
        and problem.padding_mode == "zeros"
        and max(*problem.stride) <= MOST_STRIDE
        and max(*problem.x.shape, *problem.y.shape, *(a.span + abs(a.before) for a in problem.axes)) < MOST_EXTENT
        and (problem.role == "wgrad" or not any(varying[:1] + varying[2:]))
    )


def whole(problem: Conv, planner: Planner[Gpu]) -> list[Schedule]:
    return [*channels_first_plan.propose(problem, planner), *channels_last_plan.propose(problem, planner)]


def slices(problem: Conv, axis: int, count: int) -> Iterator[Conv]:
    """Passes over `count` taps of a spatial axis each. Unless they write the filter, each adds to the one before."""
    taps, whole_epilogue = problem.w.shape[3 + axis], problem.epilogue
    for first in range(0, taps, count):
        before, kept = list(problem.before), min(count, taps - first)
        before[axis] -= first * problem.dilation[axis]
        if problem.role == "wgrad":
            epilogue = whole_epilogue.map(lambda view: view.narrow(3 + axis, first, kept))  # noqa: B023
        else:
            epilogue = Epilogue(residual=problem.result, alpha=whole_epilogue.alpha) if first else whole_epilogue
            epilogue = epilogue._replace(activation=whole_epilogue.activation if first + kept == taps else None)
        yield problem._replace(w=problem.w.narrow(3 + axis, first, kept), before=tuple(before), epilogue=epilogue)


def sliced(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    """The fewest slices of the filter's outermost axis that fit, and one step more."""
    axis = 0 if problem.w.shape[3] > 1 else 1
    taps, offered, most = (
        problem.w.shape[3 + axis],
        0,
        MOST_CHANNELS_LAST_SLICES if problem.x.strides[1] == 1 else SLICES[-1],
    )
    for count in sorted({cdiv(taps, n) for n in SLICES if n <= most} - {taps}, reverse=True):
        solved = []
        for part in slices(problem, axis, count):
            if not (found := whole(part, planner)):
                break
            solved.append(min(found, key=lambda schedule: schedule.cost))
        else:
            yield chain(*solved, main=solved[0], why=f"the filter in {len(solved)} slices")
            if (offered := offered + 1) == 2:
                return


def propose(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if planner.device.sm < 80 or not _is_depthwise(problem):
        return
    yield from (found := whole(problem, planner))
    if not found and (problem.role == "wgrad" or problem.result.dtype == "float32"):  # or each slice would round
        yield from sliced(problem, planner)


DEPTHWISE = Algorithm("depthwise", Conv, propose)
