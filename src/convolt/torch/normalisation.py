"""A norm layer and its activation on our CUDA kernels, and an evaluating batch norm as part of a convolution."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .. import runtime, settings
from ..autodiff.torch import activate, ordinary, records
from ..problem import Activation
from ..problem.normalisation import FoldingCall, NormalisationCall, NormalisationGradientCall, Sets

_NAMES = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32"}
_AUTOMATIC = settings.Options()


def has_kernels(x: Tensor) -> bool:
    return x.is_cuda and x.dtype in _NAMES


def _run(call: Any, *tensors: Tensor | None) -> Any:
    """The options are about convolution: these calls have one algorithm, which needs room for its partial sums."""
    with settings.using(_AUTOMATIC):
        return runtime.run(call, tensors)


def _by_torch(call: NormalisationCall, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    scale, shift = (None if p is None else p.float() for p in (scale, shift))
    if call.sets.pooled:
        y = F.batch_norm(x.float(), None, None, scale, shift, True, 0.0, call.eps)
    else:
        y = F.group_norm(x.float().contiguous(), call.sets.groups, scale, shift, call.eps)
    return activate(call.activation, y).to(getattr(torch, call.out_dtype))


class _Normalise(torch.autograd.Function):
    """Saves x and two numbers for each set. `cancelled` is a bias in x that the mean removes: its gradient is zero."""

    @staticmethod
    def forward(ctx: Any, call: NormalisationCall, running: tuple[Any, Any], cancelled: Any, *operands: Any) -> Tensor:
        y, moments = _run(call, *operands, *running)
        ctx.call = call
        ctx.save_for_backward(cancelled, moments, *operands)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        cancelled, moments, *operands = ctx.saved_tensors
        call, x = ctx.call, operands[0]
        if torch.is_grad_enabled() or not ordinary([dy]):  # the gradient is itself being differentiated or mapped
            asked, deeper = ctx.needs_input_grad[3:], torch.is_grad_enabled()
            inputs = [operand for operand, needed in zip(operands, asked) if needed]
            with torch.enable_grad():
                found = inputs and torch.autograd.grad(_by_torch(call, *operands), inputs, dy, create_graph=deeper)
        else:
            asked = [operand is not None for operand in operands]
            dy = dy if dy.stride() == x.stride() else torch.empty_like(x, dtype=dy.dtype).copy_(dy)
            found = _run(NormalisationGradientCall(call.sets, call.activation), *operands, moments, dy)
        each = iter([found] if isinstance(found, Tensor) else found)
        zero = torch.zeros_like(cancelled) if ctx.needs_input_grad[2] else None
        return None, None, zero, *[next(each) if needed else None for needed in asked]


def is_frozen(norm: nn.Module) -> bool:
    """Whether the layer normalises by its running statistics."""
    return isinstance(norm, _BatchNorm) and not norm.training and norm.running_mean is not None


def sets_of(norm: Any) -> Sets:
    if isinstance(norm, nn.GroupNorm):
        return Sets(norm.num_groups, pooled=False)
    return Sets(norm.num_features, pooled=isinstance(norm, _BatchNorm))


def normalise(norm: Any, activation: Activation | None, x: Tensor, cancelled: Tensor | None) -> Tensor:
    """activation(norm(x)) for a dense, batched x that `has_kernels`, with a norm that is not frozen."""
    sets, running, momentum, dtype = sets_of(norm), (None, None), 0.0, _NAMES[x.dtype]
    if sets.pooled and norm.training and norm.track_running_stats:
        running, count = (norm.running_mean, norm.running_var), norm.num_batches_tracked
        count = None if count is None else count.add_(1)
        momentum = norm.momentum if norm.momentum is not None else 0.0 if count is None else 1 / float(count)
    if isinstance(norm, nn.GroupNorm) and torch.is_autocast_enabled("cuda"):
        dtype = "float32"  # as PyTorch's
    call = NormalisationCall(sets, activation, norm.eps, momentum, dtype)
    return _Normalise.apply(call, running, cancelled, x, norm.weight, norm.bias)


def folded(conv: Any, norm: Any) -> tuple[Tensor, Tensor]:
    """The weight and bias with which `conv` computes norm(conv(x)) for a frozen norm. Made anew for every call."""
    operands = conv.weight, conv.bias, norm.weight, norm.bias, norm.running_mean, norm.running_var
    weight, bias, scale, shift, mean, variance = operands
    dense = weight.is_contiguous() or weight.movedim(1, -1).is_contiguous()
    if has_kernels(weight) and dense and not conv.transposed and ordinary(operands) and not records(operands):
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else weight.dtype
        return _run(FoldingCall(norm.eps, _NAMES[dtype]), *operands)
    wide = torch.promote_types(weight.dtype, torch.float32)
    gain = (variance.to(wide) + norm.eps).rsqrt() * (1 if scale is None else scale)
    bias = ((0 if bias is None else bias) - mean.to(wide)) * gain + (0 if shift is None else shift)
    taps = [1] * (weight.ndim - 2)
    if conv.transposed:
        gain = gain.view(conv.groups, -1).repeat_interleave(weight.shape[0] // conv.groups, 0)
    return (weight * gain.view(weight.shape[0], -1, *taps)).to(weight.dtype), bias.to(weight.dtype)
