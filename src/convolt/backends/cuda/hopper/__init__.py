"""Kernels for sm_90, on TMA and wgmma. They read activations where they lie if they can, or else copy them.

Each `x_kernel.py` is device code, and `x_plan.py` beside it chooses its tiles and makes its arguments.

    pipeline    the persistent main loop, with its mainloop policies: gemm, im2col, im2col_wgrad, halo_wgrad, rs_wgrad
                and winograd
    halo        a sliding window for thin layers, with the filter resident in shared memory
    transposer  its channels-first planes; fragments gathers rs_wgrad's operand into registers
    realign     a copy into channels-first planes of an odd size
    stages      the ring of stages and its barriers, for both
    operands    layouts in shared memory; precision cuts float32 into bfloat16 pieces

The epilogue and the tile scheduler are in `common`.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ....planning import Algorithm, Planner, Schedule, chain
from ....planning.planner import taking_expressions
from ....planning.rewrites.matrices import AS_GEMM
from ....planning.rewrites.relayout import RELAYOUT
from ....planning.rewrites.space_to_depth import long_rows, paired_pixels, space_to_depth
from ....problem import Conv, Gather, Gemm, WithStatistics
from ....problem.views import FLOAT8S
from ....problem.winograd import FilterTransform
from ..common.store import statistics_plan
from ..device import Gpu
from . import (
    gemm_plan,
    halo_plan,
    halo_wgrad_plan,
    im2col_plan,
    im2col_wgrad_plan,
    realign_plan,
    rs_wgrad_plan,
    stem_plan,
    winograd_plan,
)
from .precision_plan import pieces_for, serves

__all__ = ["ALGORITHMS"]

FEW_CHANNELS = 32  # from here on, a pixel fills enough of a TMA row without space-to-depth
LINE = 128  # bytes


def _serves(problem: Conv, gpu: Gpu) -> bool:
    """A sum over channels needs a tile whose columns are all of a pixel's and no others, and no repair afterwards."""
    whole = problem.groups == 1 and problem.role == "forward" and pieces_for(problem) == 1
    return serves(problem, gpu) and (whole or not problem.epilogue.sums_channels)


def _pipeline(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if _serves(problem, planner.device):
        yield from (im2col_wgrad_plan if problem.role == "wgrad" else im2col_plan).schedules(problem, planner)


def _halo(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if _serves(problem, planner.device) and problem.dtype not in FLOAT8S:  # it cannot promote its sums
        if problem.role == "wgrad":
            yield from halo_wgrad_plan.schedules(problem, planner)
        elif pieces_for(problem) == 1:
            yield from halo_plan.schedules(long_rows(problem), planner)
            yield from stem_plan.schedules(long_rows(problem), planner)


def _rs_wgrad(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if problem.role == "wgrad" and _serves(problem, planner.device):
        yield from rs_wgrad_plan.schedules(long_rows(problem), planner)


def _space_to_depth(problem: Conv, planner: Planner[Gpu], sets: int = 0) -> Iterator[Schedule]:
    """Strided layers of few channels, and patch layers. Only the halo kernel can take a filter with zero taps."""
    deep = space_to_depth(problem) if serves(problem, planner.device) and problem.c < FEW_CHANNELS else None
    if deep is None or problem.dtype in FLOAT8S or (deep.sparse and pieces_for(problem) > 1):
        return
    if sets and (problem.role != "forward" or (deep.sparse and not statistics_plan.survives_zero_taps(problem))):
        return
    if (problem.bytes + 2 * deep.problem.x.nbytes) / planner.device.bandwidth > planner.ceiling:
        return
    inner = planner.beside(deep.problem.x, deep.problem.w).without("relayout")
    before, after = ([planner.best(part) for part in parts] for parts in (deep.before, deep.after))
    mains = halo_plan.schedules(deep.problem, inner, problem, sets) if deep.sparse else inner.variants(deep.problem)
    for main in mains:
        yield chain(*before, main, *after, main=main, why="stride phases become channels")


def _paired(problem: Conv, planner: Planner[Gpu]) -> Iterator[Schedule]:
    """TMA takes nearly as long over a short row as over a whole line, so thin strided layers read pixels in pairs."""
    thin = problem.c * problem.stride[2] * problem.x.itemsize <= LINE and problem.dtype != "float32"
    if thin and (paired := paired_pixels(problem)):
        after = [planner.best(part) for part in paired.after]
        for main in _pipeline(paired.problem, planner.beside(paired.problem.w)):
            yield chain(main, *after, main=main, why="neighbours along w are read as one pixel")


def _prepares(algorithm: Algorithm) -> bool:
    """Whether it serves the steps that prepare a convolution's operands."""
    return algorithm.serves in (Gather, FilterTransform, (Gather, FilterTransform))


def _with_statistics(problem: WithStatistics, planner: Planner[Gpu]) -> Iterator[Schedule]:
    """The convolution is planned among the kernels that take statistics, and the rewrites that leave it whole."""
    conv, result, sets = statistics_plan.counted(problem), problem.conv.result, problem.sets
    if conv is None or not serves(conv, planner.device):
        return
    algorithms = [
        *(algorithm for algorithm in planner.algorithms if _prepares(algorithm)),
        RELAYOUT,
        Algorithm("pipeline", Gemm, partial(gemm_plan.schedules_with_statistics, sets=sets)),
        Algorithm("pipeline", Conv, partial(im2col_plan.schedules, sets=sets)),
        Algorithm("halo", Conv, partial(halo_plan.schedules, sets=sets)),
        Algorithm("halo", Conv, partial(stem_plan.schedules, sets=sets)),
        Algorithm("folded", Conv, partial(_space_to_depth, sets=sets)),
        Algorithm("winograd", Conv, partial(winograd_plan.schedules, sets=sets)),
    ]
    samples_in_turn = sets == 1 or all(
        n == 1 or abs(s) <= result.strides[0] for n, s in zip(result.shape, result.strides)
    )
    if conv.role == "forward" and conv.groups == 1 and samples_in_turn:
        algorithms.append(AS_GEMM)
    yield from replace(planner, algorithms=taking_expressions(*algorithms)).variants(conv)


ALGORITHMS = (
    Algorithm("pipeline", Gemm, gemm_plan.schedules),
    Algorithm("halo", Conv, _rs_wgrad),  # first, since its cost saves the others from planning their copies
    Algorithm("pipeline", Conv, _pipeline, takes_channel_sums=True),
    Algorithm("halo", Conv, _halo, takes_channel_sums=True),
    Algorithm("folded", Conv, _space_to_depth),
    Algorithm("folded", Conv, _paired),
    Algorithm("winograd", Conv, winograd_plan.schedules, takes_channel_sums=True),
    Algorithm("winograd", FilterTransform, winograd_plan.propose_filter),
    Algorithm("gather", Gather, realign_plan.schedules),
    Algorithm("statistics", WithStatistics, _with_statistics, wraps=True),
)
