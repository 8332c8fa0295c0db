"""The convolution functions. Arguments mean what they mean in `torch.nn.functional`."""

import numbers
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from .autodiff import apply, compiling
from .autodiff.fx import leaf
from .problem import ConvCall
from .problem.arguments import real
from .problem.views import dtype_name

Array = Any
Ints = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
Activation = str | tuple[str, float] | None


def _immutable(value: Any) -> bool:
    return all(map(_immutable, value)) if isinstance(value, tuple) else isinstance(value, numbers.Number | str | None)


@lru_cache(maxsize=1024, typed=True)
def _remembered(*arguments: Any) -> ConvCall:
    if not _immutable(arguments):
        raise TypeError  # a tensor is hashed by its identity, and may hold another value next time
    return ConvCall.parse(*arguments)


def parse(*arguments: Any) -> ConvCall:
    try:
        return ConvCall.parse(*arguments) if compiling() else _remembered(*arguments)
    except TypeError:  # a list or an array cannot be a key; any other cause is raised again below
        pass
    return ConvCall.parse(*arguments)


def _scaled(call: ConvCall, scale: Any, out_dtype: Any) -> tuple[ConvCall, Array | None]:
    """The call with float8's arguments, and the scale if it is an array."""
    call = call._replace(out_dtype=None if out_dtype is None else dtype_name(out_dtype))
    if scale is None or isinstance(scale, numbers.Number | str):
        return call._replace(scale=1.0 if scale is None else real(call.name, "scale", scale)), None
    return call._replace(scale=None), scale


@leaf
def conv1d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: str | Sequence[str] = "zeros",
    activation: Activation = None,
    residual: Array | None = None,
    scale: float | Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """Convolve input (N, C, L) with weight (K, C / groups, S). See `conv2d`."""
    call = parse("conv1d", 1, False, stride, padding, dilation, groups, 0, padding_mode, activation)
    if scale is not None or out_dtype is not None:
        call, scale = _scaled(call, scale, out_dtype)
    return apply(call, (input, weight, scale, bias, residual))


@leaf
def conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: str | Sequence[str] = "zeros",
    activation: Activation = None,
    residual: Array | None = None,
    scale: float | Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """activation(input * weight + bias + residual), for input (N, C, H, W) and weight (K, C / groups, R, S).

    The filter is not flipped. N may be left out. The result is channels-last if the input or the weight is.

    padding: an int, an int or a (before, after) pair for each axis, "valid", "same" or "causal".
        A negative number crops the input.
    padding_mode: "zeros", "reflect", "replicate" or "circular", or one of them for each axis.
    activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "leaky_relu" or ("leaky_relu", slope).
    scale: for float8 (e4m3) input and weight, what multiplies their sums before the bias is added: a number, or an
        array of one element or of shape (K,).
    out_dtype: for those too, the type of the result, bias and residual; bfloat16 by default.
    """
    call = parse("conv2d", 2, False, stride, padding, dilation, groups, 0, padding_mode, activation)
    if scale is not None or out_dtype is not None:
        call, scale = _scaled(call, scale, out_dtype)
    return apply(call, (input, weight, scale, bias, residual))


@leaf
def conv3d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: str | Sequence[str] = "zeros",
    activation: Activation = None,
    residual: Array | None = None,
    scale: float | Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """Convolve input (N, C, D, H, W) with weight (K, C / groups, T, R, S). See `conv2d`."""
    call = parse("conv3d", 3, False, stride, padding, dilation, groups, 0, padding_mode, activation)
    if scale is not None or out_dtype is not None:
        call, scale = _scaled(call, scale, out_dtype)
    return apply(call, (input, weight, scale, bias, residual))


@leaf
def depthwise_conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    *,
    padding_mode: str | Sequence[str] = "zeros",
    activation: Activation = None,
    residual: Array | None = None,
    scale: float | Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """`conv2d` with one group for each input channel: weight is (C * multiplier, 1, R, S)."""
    call = parse("depthwise_conv2d", 2, False, stride, padding, dilation, 1, 0, padding_mode, activation)
    call = call._replace(groups=None)
    if scale is not None or out_dtype is not None:
        call, scale = _scaled(call, scale, out_dtype)
    return apply(call, (input, weight, scale, bias, residual))


@leaf
def conv_transpose1d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    activation: Activation = None,
    residual: Array | None = None,
) -> Array:
    """Transposed convolution of input (N, C, L) with weight (C, K / groups, S). See `conv_transpose2d`."""
    call = parse("conv_transpose1d", 1, True, stride, padding, dilation, groups, output_padding, "zeros", activation)
    return apply(call, (input, weight, None, bias, residual))


@leaf
def conv_transpose2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    activation: Activation = None,
    residual: Array | None = None,
) -> Array:
    """Transposed convolution of input (N, C, H, W) with weight (C, K / groups, R, S).

    `padding` crops the output, or if negative extends it. "same" and "causal" give input * stride; "causal" crops
    only the end of the first spatial axis. `activation` and `residual` are as in `conv2d`.
    """
    call = parse("conv_transpose2d", 2, True, stride, padding, dilation, groups, output_padding, "zeros", activation)
    return apply(call, (input, weight, None, bias, residual))


@leaf
def conv_transpose3d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    activation: Activation = None,
    residual: Array | None = None,
) -> Array:
    """Transposed convolution of input (N, C, D, H, W) with weight (C, K / groups, T, R, S). See `conv_transpose2d`."""
    call = parse("conv_transpose3d", 3, True, stride, padding, dilation, groups, output_padding, "zeros", activation)
    return apply(call, (input, weight, None, bias, residual))
