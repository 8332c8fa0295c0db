"""Computes one block: reads its layers, settles the layouts and picks the way to run it.

The kernels are fastest on channels-last tensors. So in a channels-first model, tensors that only blocks see are
`turned`: the convolution's output, and a result that goes straight to another block.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ..convolution import parse
from ..problem import ConvCall, Spec
from ..problem.blocks import BlockCall, FoldedCall
from ..problem.normalisation import FoldingCall, NormalisationCall, Sets
from ..problem.views import Shape
from . import autograd as differentiation
from . import normalisation
from .blocks import Block
from .normalisation import NAMES

MOST_PIECES = 2**20  # of statistics, one for each channel and sample, that fit a call's spare workspace


class Layouts(NamedTuple):
    """Whether the result would be channels-last in PyTorch, and whether it is here. `conv` is the call with its
    output in the layout that suits it, and `folded` with its output in the result's, where a kernel can fold it."""

    natural: bool
    result: bool
    conv: ConvCall
    folded: ConvCall | None
    shape: Shape


@lru_cache(1024)
def _layouts(call: ConvCall, input: Any, weight: Any, turned: bool, followed: bool, activation: Any) -> Layouts:
    """`input` and `weight` are shapes and strides. In one dimension PyTorch's results are always channels-first."""
    x, w = (Spec(shape, strides=strides) for shape, strides in (input, weight))
    _, groups, shape = call.geometry(x.shape, w.shape)
    natural = call.rank > 1 and (w.channels_last or (x.channels_last and not turned))
    inner = natural or turned or (call.rank > 1 and groups == 1 and shape[1] % 8 == 0)
    result = natural or (inner and followed)
    dense = Spec(w.shape, channels_last=w.channels_last).strides
    folds = not call.transposed and all(n == 1 or s == d for n, s, d in zip(w.shape, w.strides, dense))
    folded = call._replace(channels_last=result, activation=activation) if folds else None
    return Layouts(natural, result, call._replace(channels_last=inner), folded, shape)


def _tensors(layer: Any, *names: str) -> list[Any]:
    """A module's `__getattr__` takes a microsecond for each."""
    own = layer._parameters | layer._buffers
    return [own[name] if name in own else getattr(layer, name) for name in names]


def _running(norm: Any) -> Sequence[Any]:
    """The running mean, variance and count of batches, if this call reads or updates them."""
    if isinstance(norm, _BatchNorm) and (norm.track_running_stats or not norm.training):
        found = _tensors(norm, "running_mean", "running_var", "num_batches_tracked")
        if norm.training or found[0] is not None:
            return found
    return None, None, None


def _working_type(x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """What the convolution computes in, unless its operands' types clash."""
    types = {x.dtype, weight.dtype, x.dtype if bias is None else bias.dtype}
    if torch.is_autocast_enabled("cuda"):
        return torch.get_autocast_dtype("cuda") if types <= NAMES.keys() else None
    return x.dtype if len(types) == 1 else None


def _normalisation(block: Block, layouts: Layouts, dtype: torch.dtype) -> NormalisationCall | None:
    """None for sets of one element, which PyTorch refuses."""
    norm, shape = block.layers[1], layouts.shape
    grouped, pooled = type(norm) is torch.nn.GroupNorm, isinstance(norm, _BatchNorm)
    sets = Sets(norm.num_groups if grouped else shape[1], pooled)
    if math.prod(shape) == sets.rows(shape[0]) * sets.groups:
        return None
    momentum = float(norm.momentum) if pooled and norm.momentum is not None else None
    name = "float32" if grouped and torch.is_autocast_enabled("cuda") else NAMES[dtype]  # as PyTorch's
    return NormalisationCall(sets, block.activation, float(norm.eps), momentum, name, not layouts.result)


def execute(block: Block, x: Tensor, turned: bool, followed: bool) -> tuple[Tensor, bool]:
    """The block's result and whether it is turned, which it can be only if another block has `followed`."""
    conv, norm = block.layers[:2]
    rank = len(conv.kernel_size)
    if x.ndim != rank + 2 or not x.is_floating_point() or x.numel() == 0:
        return block.unfused(x), False
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups, conv.output_padding, conv.padding_mode
    call = parse(type(conv).__name__, rank, conv.transposed, *geometry)
    parameters = weight, bias, _, _ = *_tensors(conv, "weight", "bias"), *_tensors(norm, "weight", "bias")
    running = _running(norm)
    frozen = running[0] is not None and not norm.training

    served = normalisation.has_kernels(x) and differentiation.ordinary((*parameters, *running))
    if served and (dtype := _working_type(x, weight, bias)):
        layouts = _layouts(
            call, (x.shape, x.stride()), (weight.shape, weight.stride()), turned, followed, block.activation
        )
        turns, x = layouts.result and not layouts.natural, x if x.dtype is dtype else x.to(dtype)
        recorded, whole = differentiation.records((x, *parameters)), normalisation.runs_whole(call, x)
        if frozen:
            if layouts.folded and not recorded:
                folding = FoldingCall(float(norm.eps), NAMES[dtype], layouts.result or conv.groups == 1 < rank)
                both = FoldedCall(layouts.folded, folding)
                return normalisation.frozen_block(both, whole, x, *parameters, *running[:2]), turns
        elif after := _normalisation(block, layouts, dtype):
            whole = whole and after.sets.rows(layouts.shape[0]) * layouts.shape[1] <= MOST_PIECES
            last, operands = layouts.natural or turned, (x, *parameters)
            return normalisation.block(BlockCall(layouts.conv, after, recorded), whole, last, operands, running), turns

    call, x = call._replace(channels_last=False) if rank == 1 else call, x.contiguous() if turned else x
    if frozen:
        weight, bias = normalisation.folded(conv, norm.eps, *parameters, *running[:2])
        return differentiation.apply(call._replace(activation=block.activation), (x, weight, None, bias, None)), False
    return block.unfused(differentiation.apply(call, (x, weight, None, bias, None)), first=1), False
