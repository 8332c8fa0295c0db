"""Audio meets a new length on every call. Lengths fall into classes, and one member is searched for them all."""

import math

from ..problem import Call, ConvCall, Operands, Spec, round_up
from ..problem.views import dense_strides

Similar = tuple[ConvCall, tuple[Spec | None, ...], Spec | None]
SHORTEST = 64  # shorter convolutions differ too much from their neighbours
RANGES = 2  # of lengths in an octave; a power of two


def _alignment(length: int) -> int:
    """What kernels make of a length: whole vectors of up to 8 elements, or whole boxes of 64."""
    return 64 if length % 64 == 0 else math.gcd(length, 8)


def _longest(length: int) -> int:
    """The end of the range that holds a length."""
    return round_up(length, max((1 << length.bit_length()) // (2 * RANGES), 1))


def _stretched(spec: Spec, length: int) -> Spec | None:
    """The array with its last axis this long, if it has no gaps."""
    order = sorted(range(len(spec.shape)), key=lambda axis: (-spec.strides[axis], -spec.shape[axis]))
    if any(n > 1 and s != d for n, s, d in zip(spec.shape, spec.strides, dense_strides(spec.shape, order))):
        return None
    shape = (*spec.shape[:-1], length)
    return Spec(shape, spec.dtype, dense_strides(shape, order), device=spec.device, align=spec.align)


def representative(call: Call, specs: Operands, out: Spec | None) -> Similar | None:
    """A valid 1-D convolution at the longest length of its class, which is a little longer and aligned alike."""
    if not isinstance(call, ConvCall) or call.rank != 1:
        return None
    input, weight = (s.shape if s else shape or () for s, shape in zip(specs, (call.input_shape, call.weight_shape)))
    (axis,), _, _ = call.geometry(input, weight)
    if axis.out < SHORTEST or input[-1] == _longest(input[-1]):  # such round lengths seldom vary
        return None
    if not call.transposed and axis.after < 0:  # how much input is left over matters little
        axis = axis._replace(size=axis.size - (-axis.after - 1) // 8 * 8)
    for count in range(_longest(axis.out), axis.out - 1, -1):
        size = axis.size + (count - axis.out) * axis.stride
        if _alignment(count) == _alignment(axis.out) and _alignment(size) == _alignment(axis.size):
            break
    before, after = (count, size) if call.transposed else (size, count)
    lengths = {"input": before, "output": after, "grad_output": after, "residual": after}
    found = [*specs, out]
    for i, name in enumerate((*call.operands, call.wanted[0])):
        if name in lengths and (spec := found[i]) and spec.shape[-1:] > (1,):
            found[i] = _stretched(spec, lengths[name])
            if found[i] is None:
                return None
    return call._replace(input_shape=call.input_shape and (*input[:-1], before)), tuple(found[:-1]), found[-1]
