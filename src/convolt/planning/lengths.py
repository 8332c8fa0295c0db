"""Audio meets a new length on every call. Lengths fall into classes, and one member is searched for them all."""

import itertools
from collections.abc import Iterator
from typing import Any

from ..problem import Call, ConvCall, Operands, Spec, gcd, round_up
from ..problem.views import dense_strides

Similar = tuple[ConvCall, tuple[Spec | None, ...], Spec | None]
SHORTEST = 64  # shorter convolutions differ too much from their neighbours
RANGES = 2  # of lengths in an octave; a power of two
_LONG = ("input", "output", "grad_output", "residual")  # the arrays whose last axis is the length


def _alignment(length: int) -> int:
    """What kernels make of a length: whole vectors of up to 8 elements, or whole boxes of 64."""
    return 64 if length % 64 == 0 else int(gcd(length, 8))


def _longest(length: int) -> int:
    """The end of the range that holds a length."""
    return int(round_up(length, max((1 << length.bit_length()) // (2 * RANGES), 1)))


def _stretched(spec: Spec, length: int) -> Spec | None:
    """An array like this one, with its last axis this long. A slice's rows get gaps that align them alike."""
    strides = [stride for n, stride in zip(spec.shape, spec.strides) if n > 1]
    if min(strides) != 1:
        return None
    order = sorted(range(len(spec.shape)), key=lambda axis: (-spec.strides[axis], -spec.shape[axis]))
    padded = list(shape := (*spec.shape[:-1], length))
    if any(n > 1 and s != d for n, s, d in zip(spec.shape, spec.strides, dense_strides(spec.shape, order))):
        inner = next(axis for axis in reversed(order) if shape[axis] > 1)
        padded[inner] = round_up(shape[inner], 8) + int(gcd(8, *(stride for stride in strides if stride > 1)))
    return Spec(shape, spec.dtype, dense_strides(padded, order), device=spec.device, align=spec.align)


def representative(call: Call, specs: Operands, out: Spec | None) -> Similar | None:
    """A valid 1-D convolution at the longest length of its class, which is a little longer and aligned alike."""
    if not isinstance(call, ConvCall) or call.rank != 1:
        return None
    input, weight = (s.shape if s else shape or () for s, shape in zip(specs, (call.input_shape, call.weight_shape)))
    (axis,), _, _ = call.geometry(input, weight)
    if axis.out < SHORTEST or input[-1] == _longest(input[-1]):  # such round lengths seldom vary
        return None
    if axis.size + axis.after < 1:  # every window ends before the input begins
        return None
    if not call.transposed and axis.after < 0:  # how much input is left over matters little
        axis = axis._replace(size=axis.size - (-axis.after - 1) // 8 * 8)
    rest, alignments = int(axis.size - axis.out * axis.stride), (_alignment(axis.out), _alignment(axis.size))
    for count in itertools.count(_longest(axis.out), -1):
        size = count * axis.stride + rest
        if (_alignment(count), _alignment(size)) == alignments:
            break
    before, after = (count, size) if call.transposed else (size, count)
    found = [*specs, out]
    for i, name in enumerate((*call.operands, call.wanted[0])):
        if name in _LONG and (spec := found[i]) and spec.shape[-1:] > (1,):
            found[i] = _stretched(spec, before if name == "input" else after)
            if found[i] is None:
                return None
    return call._replace(input_shape=call.input_shape and (*input[:-1], before)), tuple(found[:-1]), found[-1]


def taken_apart(call: ConvCall, specs: Operands) -> tuple[tuple[Any, ...], list[int]]:
    """What the calls of one layer have in common, and the numbers in which they differ.

    A stride is (m, n) for m lengths and n elements, one of which is 0. Any other, as in a slice, is such a number.
    """
    numbers, arrays = [], list[Any]()
    for name, spec in zip(call.operands, specs):
        if spec and name in _LONG and spec.shape[-1:] > (1,):
            numbers.append(length := spec.shape[-1])
            strides: list[Any] = [divmod(stride, length) for stride in spec.strides]
            for i, (lengths, elements) in enumerate(strides):
                if lengths and elements:
                    numbers.append(spec.strides[i])
                    strides[i] = None
            arrays.append((spec.shape[:-1], tuple(strides), spec.dtype, spec.device, spec.align))
        else:
            arrays.append(spec)
    if call.input_shape:
        numbers.append(call.input_shape[-1])
        call = call._replace(input_shape=(*call.input_shape[:-1], 0))
    return (call, *arrays), numbers


def put_together(layer: tuple[Any, ...], numbers: Iterator[int]) -> tuple[ConvCall, list[Spec | None]]:
    """The inverse of `taken_apart`."""
    call, *specs = layer
    for i, array in enumerate(specs):
        if type(array) is tuple:
            (shape, strides, dtype, device, align), length = array, next(numbers)
            strides = [stride[0] * length + stride[1] if stride else next(numbers) for stride in strides]
            specs[i] = Spec((*shape, length), dtype, strides, device=device, align=align)
    return call._replace(input_shape=call.input_shape and (*call.input_shape[:-1], next(numbers))), specs
