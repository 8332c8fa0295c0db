"""Gradients of convolution, with the arguments of `torch.nn.grad`."""

from collections.abc import Sequence
from typing import Any

from .autodiff import apply
from .autodiff.fx import leaf
from .convolution import Array, Ints, Padding, parse
from .problem import arguments


def _input(rank: int, size: Sequence[int], weight: Array, grad_output: Array, *geometry: Any) -> Array:
    call = parse(f"grad.conv{rank}d_input", rank, False, *geometry)
    call = call._replace(wanted=("input",), input_shape=arguments.shape(call.name, "input_size", size))
    return apply(call, (None, weight, grad_output, None, None))


def _weight(rank: int, input: Array, size: Sequence[int], grad_output: Array, *geometry: Any) -> Array:
    call = parse(f"grad.conv{rank}d_weight", rank, False, *geometry)
    call = call._replace(wanted=("weight",), weight_shape=arguments.shape(call.name, "weight_size", size))
    return apply(call, (input, None, grad_output, None, None))


@leaf
def conv1d_input(
    input_size: Sequence[int],
    weight: Array,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Array:
    """The gradient of `conv1d` with respect to its input."""
    return _input(1, input_size, weight, grad_output, stride, padding, dilation, groups)


@leaf
def conv1d_weight(
    input: Array,
    weight_size: Sequence[int],
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Array:
    """The gradient of `conv1d` with respect to its weight."""
    return _weight(1, input, weight_size, grad_output, stride, padding, dilation, groups)


@leaf
def conv2d_input(
    input_size: Sequence[int],
    weight: Array,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Array:
    """The gradient of `conv2d` with respect to its input."""
    return _input(2, input_size, weight, grad_output, stride, padding, dilation, groups)


@leaf
def conv2d_weight(
    input: Array,
    weight_size: Sequence[int],
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Array:
    """The gradient of `conv2d` with respect to its weight."""
    return _weight(2, input, weight_size, grad_output, stride, padding, dilation, groups)


@leaf
def conv3d_input(
    input_size: Sequence[int],
    weight: Array,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Array:
    """The gradient of `conv3d` with respect to its input."""
    return _input(3, input_size, weight, grad_output, stride, padding, dilation, groups)


@leaf
def conv3d_weight(
    input: Array,
    weight_size: Sequence[int],
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Array:
    """The gradient of `conv3d` with respect to its weight."""
    return _weight(3, input, weight_size, grad_output, stride, padding, dilation, groups)
