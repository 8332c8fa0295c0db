"""A normalisation with fixed statistics, folded into the weight and bias of the convolution before it."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from ....planning import Algorithm, Planner, Schedule
from ....problem import cdiv
from ....problem.normalisation import Folding
from ..common.pdl import pdl_wait
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Written
from .sweeps import launch, parameter

BLOCK = tl.constexpr(1024)


@triton.jit
def fold(
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    new_weight: tl.tensor,
    new_bias: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    eps: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """A block scales and casts a piece of one output channel's `length` weights. One launch replaces eight of torch.

    To change the layout, the new weight's `inner` axis is read as the outer one.
    """
    pieces = tl.cdiv(length, BLOCK)
    k, i = tl.program_id(0) // pieces, tl.program_id(0) % pieces * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    gain = parameter(scale, k, k >= 0, 1) / tl.sqrt_rn(parameter(variance, k, k >= 0, 0) + eps)
    start, old = k.to(tl.int64) * length, i if inner is None else i % inner * (length // inner) + i // inner
    tl.store(new_weight + start + i, tl.load(weight + start + old, i < length, 0.0).to(tl.float32) * gain, i < length)
    centred = parameter(bias, k, k >= 0, 0) - parameter(mean, k, k >= 0, 0)
    tl.store(new_bias + k, centred * gain + parameter(shift, k, k >= 0, 0), tl.program_id(0) % pieces == 0)


def propose(problem: Folding, planner: Planner[Gpu]) -> Iterator[Schedule]:
    (count, channels, *_), gpu = problem.weight.shape, planner.device
    length, (old, new) = problem.weight.size // count, (w.strides[1] == 1 for w in (problem.weight, problem.new_weight))
    inner = None if old == new else channels if new else length // channels
    arguments: dict[str, Any] = problem._asdict()
    arguments |= {"new_weight": Written(problem.new_weight), "new_bias": Written(problem.new_bias)}
    eps = float(arguments.pop("call").eps)
    step = launch(fold, count * cdiv(length, BLOCK.value), gpu, length=length, inner=inner, eps=eps, **arguments)
    yield Schedule((step,), LAUNCH_COST + problem.bytes / gpu.bandwidth)


FOLDING = Algorithm("normalisation", Folding, propose)
