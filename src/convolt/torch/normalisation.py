"""A convolution, its norm and their activation on our CUDA kernels: one autograd node, and going forward one call."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import runtime, settings
from ..autodiff.torch import activate, differentiable, ordinary
from ..backends import backend
from ..problem import ConvCall
from ..problem.blocks import BlockCall, ConvGradientCall, FoldedCall
from ..problem.normalisation import NormalisationGradientCall

NAMES = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32"}
_AUTOMATIC = settings.Options()


def has_kernels(x: Tensor) -> bool:
    return x.is_cuda and x.dtype in NAMES


def _automatic() -> bool:
    options = settings.current()
    return options.workspace_limit is None and not (options.algorithm or options.backend or options.tune)


@cache
def _verified(ordinal: int) -> bool:
    cuda: Any = backend("cuda")
    return ordinal >= 0 and not cuda.unverified(cuda.device(f"cuda:{ordinal}", None, None))


def _together(conv: ConvCall, x: Tensor) -> bool:
    """The convolution stays a call of its own where options govern it, where its kernels are checked before their
    first use, and in one dimension, where new lengths are planned quickly."""
    return conv.rank > 1 and _automatic() and _verified(x.get_device())


def _run(call: Any, *tensors: Tensor | None) -> Any:
    """The options are about convolution: a norm has one algorithm, which needs room for its partial sums."""
    if _automatic():
        return runtime.run(call, tensors)
    with settings.using(_AUTOMATIC):
        return runtime.run(call, tensors)


def _forward(call: BlockCall, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Sequence[Tensor]:
    """The result, the moments, the convolution's output and its weight in the input's type."""
    if _together(call.conv, x):
        return (*_run(call, x, weight, bias, *rest), weight)[:4]
    added = None if bias is None or call.norm.sets.cancel_bias(len(bias)) else bias.to(x.dtype)
    y = runtime.run(call.conv, (x, weight := weight.to(x.dtype), None, added, None))
    return *_run(call.norm, y, bias, *rest), y, weight


def _through_convolution(conv: ConvCall, x: Tensor, cast: Tensor, dy: Tensor, weight: Tensor) -> Sequence[Tensor]:
    if _together(conv, x):
        found = _run(ConvGradientCall(conv), x, cast, dy, weight)
    else:
        found = runtime.run(conv, (x, cast, dy, None, None))
    return found if len(conv.wanted) > 1 else [found]


def _by_layers(call: BlockCall, x: Tensor, weight: Tensor, bias: Any, scale: Any, shift: Any) -> Tensor:
    """The same block from operations that have derivatives of any order."""
    bias = None if bias is None else bias.to(x.dtype)
    y, norm = differentiable(call.conv, (x, weight.to(x.dtype), None, bias, None)).float(), call.norm
    scale, shift = (None if p is None else p.float() for p in (scale, shift))
    if norm.sets.pooled:
        y = F.batch_norm(y, None, None, scale, shift, True, 0.0, norm.eps)
    else:
        y = F.group_norm(y.contiguous(), norm.sets.groups, scale, shift, norm.eps)
    return activate(norm.activation, y).to(getattr(torch, norm.out_dtype))


class _Block(torch.autograd.Function):
    """Beyond what a convolution saves, it keeps that one's output and two numbers for each set."""

    @staticmethod
    def forward(ctx: Any, setting: tuple[BlockCall, bool, Any], *operands: Any) -> Tensor:
        ctx.call, ctx.last, running = setting
        ctx.options = settings.current()
        result, *kept = _forward(ctx.call, *operands, *running)
        ctx.save_for_backward(*kept, *operands)
        return result

    @staticmethod
    def backward(ctx: Any, change: Tensor) -> tuple[Tensor | None, ...]:
        moments, y, cast, *operands = ctx.saved_tensors
        (conv, norm, _), asked, deeper = ctx.call, ctx.needs_input_grad[1:], torch.is_grad_enabled()
        with settings.using(ctx.options._replace(strict=False) if ctx.options.algorithm else ctx.options):
            if deeper or not ordinary([change]):  # the gradient is itself being differentiated or mapped
                inputs = [operand for operand, needed in zip(operands, asked) if needed]
                with torch.enable_grad():
                    found = [*torch.autograd.grad(_by_layers(ctx.call, *operands), inputs, change, create_graph=deeper)]
            else:
                x, weight, *small = operands
                if change.stride() != y.stride() and not change.is_contiguous():
                    change = torch.empty_like(y, dtype=change.dtype).copy_(change)
                given = _run(NormalisationGradientCall(norm.sets, norm.activation), y, *small, moments, change)
                dy, *found = given if isinstance(given, tuple) else [given]
                ctx.maybe_clear_saved_tensors()
                del y  # makes room for the input's gradient
                if wanted := ("input",) * asked[0] + ("weight",) * asked[1]:
                    conv = conv._replace(wanted=wanted, channels_last=ctx.last)
                    found[:0] = _through_convolution(conv, x, cast, dy, weight)
                asked = *asked[:2], *[operand is not None for operand in small]
        each = iter(found)
        return None, *[next(each) if needed else None for needed in asked]


def block(call: BlockCall, last: bool, operands: Sequence[Any], running: Sequence[Any]) -> Tensor:
    """The `operands` and the `running` statistics are the call's. `last` is the layout of the input's gradient."""
    if call.keeps:
        return _Block.apply((call, last, running), *operands)
    if _together(call.conv, operands[0]):
        return _run(call, *operands, *running)
    return _forward(call, *operands, *running)[0]


def frozen_block(call: FoldedCall, x: Tensor, *parameters: Tensor | None) -> Tensor:
    """With no gradient. The folded weight is made anew for every call."""
    if _together(call.conv, x):
        return _run(call, x, *parameters)
    weight, bias = _run(call.folding, *parameters)
    return runtime.run(call.conv, (x, weight, None, bias, None))


def folded(conv: Any, eps: float, *parameters: Any) -> tuple[Tensor, Tensor]:
    """The weight and bias with which `conv` computes norm(conv(x)) for a frozen norm, by PyTorch's operations."""
    weight, bias, scale, shift, mean, variance = parameters
    wide = torch.promote_types(weight.dtype, torch.float32)
    gain = (variance.to(wide) + eps).rsqrt() * (1 if scale is None else scale)
    bias = ((0 if bias is None else bias) - mean.to(wide)) * gain + (0 if shift is None else shift)
    taps = [1] * (weight.ndim - 2)
    if conv.transposed:
        gain = gain.view(conv.groups, -1).repeat_interleave(weight.shape[0] // conv.groups, 0)
    return (weight * gain.view(weight.shape[0], -1, *taps)).to(weight.dtype), bias.to(weight.dtype)
