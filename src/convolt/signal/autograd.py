"""PyTorch's derivatives. Convolution is bilinear, so they are convolutions too, and take the same `method`."""

from typing import Any

import torch
from torch import Tensor

from . import convolve, correlate
from .arguments import window_of
from .records import box


class Convolve(torch.autograd.Function):
    @staticmethod
    def forward(in1: Tensor, in2: Tensor, mode: str, method: str) -> Tensor:
        return convolve(in1.detach(), in2.detach(), mode, method).detach()  # not a view, so that it may be changed

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *operands, ctx.mode, ctx.method = inputs
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        in1, in2 = ctx.saved_tensors
        window = window_of("convolve", in1.shape, in2.shape, ctx.mode)
        full = grads[0].new_zeros([n + k - 1 for n, k in zip(in1.shape, in2.shape)])
        full[box(window.start, window.outs)] = grads[0]
        found: list[Tensor | None] = [None] * 4
        for i, (own, other) in enumerate(((in1, in2), (in2, in1))):
            if ctx.needs_input_grad[i]:
                gradient = correlate(full, other, "valid", ctx.method)
                found[i] = gradient if own.is_complex() else gradient.real
        return tuple(found)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        in1, in2 = ctx.saved_tensors
        pairs = (tangents[0], in2), (in1, tangents[1])
        return sum(convolve(a, b, ctx.mode, ctx.method) for a, b in pairs if a is not None and b is not None)
