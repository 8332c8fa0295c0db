"""A convolution, its norm and their activation on our CUDA kernels: one autograd node, and going forward one call."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import runtime, settings
from ..backends import backend
from ..problem import ConvCall
from ..problem.blocks import BlockCall, ConvGradientCall, FoldedCall
from ..problem.normalisation import NormalisationGradientCall
from .autograd import activate, differentiable, ordinary

NAMES = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32"}
_UNLIMITED = settings.Options(workspace_limit=2**62)


def has_kernels(x: Tensor) -> bool:
    return x.is_cuda and x.dtype in NAMES


@cache
def _verified(ordinal: int) -> bool:
    cuda: Any = backend("cuda")
    return ordinal >= 0 and not cuda.unverified(cuda.device(f"cuda:{ordinal}", None, None))


def runs_whole(conv: ConvCall, x: Tensor) -> bool:
    """The convolution stays a call of its own where options govern it, where its kernels are checked before their
    first use, and in one dimension, where new lengths are planned quickly."""
    options = settings.current()
    governed = options.algorithm or options.backend or options.tune or options.workspace_limit is not None
    return conv.rank > 1 and not governed and _verified(x.get_device())


def _run_norm(call: Any, *tensors: Tensor | None) -> Any:
    """The options are about convolution: a norm has one algorithm, which needs room for its partial sums."""
    with settings.using(_UNLIMITED):
        return runtime.run(call, tensors)


def _forward(call: BlockCall, whole: bool, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Sequence[Tensor]:
    """The result, the moments, the convolution's output and its weight in the input's type."""
    if whole:
        return (*runtime.run(call, (x, weight, bias, *rest)), weight)[:4]
    added = None if bias is None or call.norm.sets.cancel_bias(len(bias)) else bias.to(x.dtype)
    y = runtime.run(call.conv, (x, weight := weight.to(x.dtype), None, added, None))
    return *_run_norm(call.norm, y, bias, *rest), y, weight


def _several(results: Any) -> Sequence[Tensor]:
    return results if isinstance(results, tuple) else [results]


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
    def forward(ctx: Any, setting: tuple[BlockCall, bool, bool, Any], *operands: Any) -> Tensor:
        ctx.call, ctx.whole, ctx.last, running = setting
        ctx.options = settings.current()
        result, *kept = _forward(ctx.call, ctx.whole, *operands, *running)
        ctx.save_for_backward(*kept, *operands)
        return result

    @staticmethod
    def backward(ctx: Any, change: Tensor) -> tuple[Tensor | None, ...]:
        with settings.using(ctx.options._replace(strict=False) if ctx.options.algorithm else ctx.options):
            plain = not torch.is_grad_enabled() and ordinary([change])
            made, found = (_gradients if plain else _differentiable_gradients)(ctx, change)
        each = iter(found)
        return None, *[next(each) if wanted else None for wanted in made]


def _gradients(ctx: Any, change: Tensor) -> tuple[Sequence[bool], Sequence[Tensor]]:
    """Which operands' gradients were made, and those."""
    moments, y, cast, x, weight, *small = ctx.saved_tensors
    (conv, norm, _), asked = ctx.call, ctx.needs_input_grad[1:3]
    if change.stride() != y.stride() and not change.is_contiguous():
        change = torch.empty_like(y, dtype=change.dtype).copy_(change)
    dy, *found = _several(_run_norm(NormalisationGradientCall(norm.sets, norm.activation), y, *small, moments, change))
    ctx.maybe_clear_saved_tensors()
    del y  # makes room for the input's gradient
    if wanted := ("input",) * asked[0] + ("weight",) * asked[1]:
        conv = conv._replace(wanted=wanted, channels_last=ctx.last)
        call, rest = (ConvGradientCall(conv), (weight,)) if ctx.whole else (conv, (None, None))
        found[:0] = _several(runtime.run(call, (x, cast, dy, *rest)))
    return (*asked, *[operand is not None for operand in small]), found


def _differentiable_gradients(ctx: Any, change: Tensor) -> tuple[Sequence[bool], Sequence[Tensor]]:
    """The same where the gradient is itself being differentiated or mapped."""
    operands, asked, deeper = ctx.saved_tensors[3:], ctx.needs_input_grad[1:], torch.is_grad_enabled()
    inputs = [operand for operand, needed in zip(operands, asked) if needed]
    with torch.enable_grad():
        return asked, torch.autograd.grad(_by_layers(ctx.call, *operands), inputs, change, create_graph=deeper)


def block(call: BlockCall, whole: bool, last: bool, operands: Sequence[Any], running: Sequence[Any]) -> Tensor:
    """The `operands` and the `running` statistics are the call's. `last` is the layout of the input's gradient."""
    if call.keeps:
        return _Block.apply((call, whole, last, running), *operands)
    return runtime.run(call, (*operands, *running)) if whole else _forward(call, False, *operands, *running)[0]


def frozen_block(call: FoldedCall, whole: bool, x: Tensor, *parameters: Tensor | None) -> Tensor:
    """With no gradient. The folded weight is made anew for every call."""
    if whole:
        return runtime.run(call, (x, *parameters))
    weight, bias = _run_norm(call.folding, *parameters)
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
