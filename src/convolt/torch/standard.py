"""Calls in PyTorch's own operators, from which its ONNX exporters make standard ones."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import ArgumentError
from ..problem import Activation, Axis, ConvCall, GemmCall, UnfoldCall

Pairs = Sequence[tuple[int, int]]


def activate(activation: Activation | None, x: Tensor) -> Tensor:
    match activation:
        case None:
            return x
        case ("leaky_relu", slope):
            return F.leaky_relu(x, slope)
        case ("gelu_tanh", _):
            return F.gelu(x, approximate="tanh")
    return getattr(F, activation.name)(x)


def _zero(amount: Any) -> bool:
    return isinstance(amount, int) and amount == 0


def _padded(x: Tensor, pairs: Pairs, modes: Sequence[str] = ()) -> Tensor:
    """The last axes padded, once for each mode, and then cropped where an amount is negative."""
    modes = modes or ["zeros"] * len(pairs)
    crops = [[min(n, 0) if isinstance(n, int) else 0 for n in pair] for pair in pairs]
    pads = [[n - crop for n, crop in zip(*both)] for both in zip(pairs, crops)]
    for mode in dict.fromkeys(modes):
        amounts = [n if own == mode else 0 for pair, own in zip(pads[::-1], modes[::-1]) for n in pair]
        x = x if all(map(_zero, amounts)) else F.pad(x, amounts, mode.replace("zeros", "constant"))
    return x[(..., *(slice(-before or None, after or None) for before, after in crops))]


def _pairs(call: ConvCall | UnfoldCall, axes: Sequence[Axis]) -> Pairs:
    """Stated padding stays constant where sizes are traced, and so does that of a stride of 1."""
    if not isinstance(call.padding, str):
        return call.padding
    return [(int(a.before), int(a.after)) if a.stride == 1 else (a.before, a.after) for a in axes]


def _forward(call: ConvCall, x: Tensor, w: Tensor, bias: Tensor | None, axes: Sequence[Axis], groups: int) -> Tensor:
    pairs, modes = _pairs(call, axes), [a.mode for a in axes]
    even = [mode == "zeros" and type(a) is type(b) is int and a == b > 0 for (a, b), mode in zip(pairs, modes)]
    x = _padded(x, [(0, 0) if own else pair for pair, own in zip(pairs, even)], modes)
    padding = [pair[0] if own else 0 for pair, own in zip(pairs, even)]
    return getattr(F, f"conv{call.rank}d")(x, w, bias, call.stride, padding, call.dilation, groups)


def _transposed(call: ConvCall, y: Tensor, w: Tensor, axes: Sequence[Axis], groups: int) -> Tensor:
    full = getattr(F, f"conv_transpose{call.rank}d")(y, w, stride=call.stride, groups=groups, dilation=call.dilation)
    return _padded(full, [(-int(a.before), -int(a.after)) if call.transposed else (-a.before, -a.after) for a in axes])


def _weight_gradient(call: ConvCall, x: Tensor, y: Tensor, axes: Sequence[Axis], groups: int) -> Tensor:
    """A convolution that sums over the batch, with y as its filter, and with stride and dilation exchanged."""
    x = _padded(x, _pairs(call, axes), [a.mode for a in axes])
    x = x.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
    w = getattr(F, f"conv{call.rank}d")(x, y.transpose(0, 1), None, call.dilation, 0, call.stride, groups)
    return w.transpose(0, 1)[(..., *(slice(a.taps) for a in axes))]


def _convolution(call: ConvCall, x: Any, w: Any, y: Any, bias: Any, residual: Any) -> Tensor:
    shapes: Any = (call.input_shape if x is None else x.shape), (call.weight_shape if w is None else w.shape)
    axes, groups, _ = call.geometry(tuple(shapes[0]), tuple(shapes[1]))
    batched = len(shapes[0]) == call.rank + 2
    x, y = (tensor if tensor is None or batched else tensor[None] for tensor in (x, y))
    match call.wanted, call.transposed, call.padding_mode:
        case ("output",), False, _:
            result = _forward(call, x, w, bias, axes, int(groups))
        case ("output",), True, _:
            result = _transposed(call, x, w, axes, int(groups))
            result = result if bias is None else result + bias.reshape(-1, *[1] * call.rank)
        case ("input",), False, "zeros":
            result = _transposed(call, y, w, axes, int(groups))
        case ("weight",), False, _:
            return _weight_gradient(call, x, y, axes, int(groups))
        case _:
            raise ArgumentError(
                f"{call.name}: a backward pass cannot be exported to ONNX; use convolt.grad's functions"
            )
    result = result if batched else result[0]
    return result if residual is None else result + residual


def _float8_convolution(call: ConvCall, x: Any, w: Any, scale: Any, bias: Any, residual: Any) -> Tensor:
    """In float32, so that the result is still rounded once."""
    total = _convolution(call, x.float(), w.float(), None, None, None)
    per_channel = (-1, *[1] * call.rank)
    total = total * (scale.reshape(per_channel) if call.scale is None else call.scale)
    total = total if bias is None else total + bias.reshape(per_channel)
    total = activate(call.activation, total if residual is None else total + residual)
    return total.to(getattr(torch, call.out_dtype or "bfloat16"))


def _gemm(call: GemmCall, a: Any, b: Any, c: Any, alpha: Any, bias: Any) -> Tensor:
    """Operands of another type than the result are widened, so that it is still rounded once."""
    dtype = getattr(torch, call.out_dtype) if call.out_dtype else torch.bfloat16 if a.dtype.itemsize == 1 else a.dtype
    if a.dtype != dtype or alpha is not None:
        a, b = (m.to(torch.float64 if torch.float64 in (a.dtype, dtype) else torch.float32) for m in (a, b))
    total = (a.transpose(-1, -2) if call.trans_a else a) @ (b.transpose(-1, -2) if call.trans_b else b)
    total = total * alpha.reshape(()) if alpha is not None else total if call.alpha == 1 else total * call.alpha
    total = total if c is None or call.beta == 0 else total + (c if call.beta == 1 else c * call.beta)
    return activate(call.activation, total if bias is None else total + bias).to(dtype)


def _columns(call: UnfoldCall, array: Tensor) -> Tensor:
    """Both ways go through the flat position, in the padded image, of each tap of each window."""
    axes, shape = call.geometry(tuple(array.shape))
    sizes, rank = [a.before + a.size + a.after for a in axes], len(axes)
    index = torch.zeros((1, 1), dtype=torch.int64, device=array.device)
    for a, size in zip(axes, sizes):
        taps, outs = (torch.arange(n, device=array.device) for n in (a.taps, a.out))
        index = (index[:, None, :, None] * size + taps[:, None, None] * a.dilation + outs * a.stride).flatten(2)
        index = index.flatten(0, 1)
    if call.output_size is None:
        image = _padded(array, [(a.before, a.after) for a in axes]).flatten(-rank)
        return image.index_select(-1, index.flatten()).reshape(shape)
    columns = array.reshape(*shape[:-rank], -1)
    image = columns.new_zeros(*shape[:-rank], math.prod(sizes))
    image = image.scatter_add(-1, index.flatten().expand_as(columns), columns).reshape(*shape[:-rank], *sizes)
    return _padded(image, [(-a.before, -a.after) for a in axes])


def apply(call: Any, arrays: Sequence[Any]) -> Tensor:
    if isinstance(call, GemmCall):
        return _gemm(call, *arrays)
    if isinstance(call, UnfoldCall):
        return _columns(call, *arrays)
    if arrays[0] is not None and arrays[0].dtype.itemsize == 1:
        return _float8_convolution(call, *arrays)
    return activate(call.activation, _convolution(call, *arrays))
