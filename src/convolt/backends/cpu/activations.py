"""The activation functions, on vectors."""

import math

import numpy as np
from llvmlite import ir

from .jit.language import I32, Value, builder, intrinsic, maximum, minimum, select
from .jit.vectors import constant, fma, integers

_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4  # a small integer times the first is exact


def _double(x: Value) -> bool:
    return isinstance(x.type.element, ir.DoubleType)


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    """The constant term comes first."""
    result = constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _exponential(x: Value) -> tuple[Value, Value]:
    """s and p with exp(x) = s * (1 + p), for x <= 0. s is a power of two, or zero where that would underflow."""
    bits, fraction, bias, terms = (64, 52, 1023, 13) if _double(x) else (32, 23, 127, 7)
    x, magic = maximum(x, -bias * math.log(2)), 1.5 * 2.0**fraction
    shifted = fma(x, 1 / math.log(2), magic)  # the nearest integer, in the low bits
    n = shifted - magic
    rest = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    scale = (shifted.cast("bitcast", integers(bits, x.type.count)) + bias << fraction).cast("bitcast", x.type)
    return scale, rest * _polynomial(rest, [1 / math.factorial(i + 1) for i in range(terms)])


def _exp(x: Value) -> Value:
    scale, rest = _exponential(x)
    return fma(scale, rest, scale)


def _sigmoid(x: Value) -> Value:
    small = _exp(-abs(x))
    return select(x < 0, small, 1.0) / (small + 1.0)


def _tanh(x: Value) -> Value:
    scale, rest = _exponential(abs(x) * -2.0)
    below_one = fma(scale, rest, scale - 1.0)
    return select(x < 0, below_one, -below_one) / (below_one + 2.0)


def _erfc(x: Value) -> Value:
    """float64 by the C library; float32 as exp(-x^2) * t * P(t), with t = 2 / (2 + |x|) and P interpolated here."""
    if _double(x):
        result = x.ir
        for lane in map(I32, range(x.type.count)):
            one = intrinsic("erfc", x.type.element, builder().extract_element(x.ir, lane))
            result = builder().insert_element(result, one, lane)
        return Value(result)
    scaled = np.vectorize(lambda t: math.erfc(2 / t - 2) * math.exp((2 / t - 2) ** 2) / t)
    fit = np.polynomial.Chebyshev.interpolate(scaled, 10, (1 / 6, 1)).convert(kind=np.polynomial.Polynomial)
    size = minimum(abs(x), 10.0)
    t = 2.0 / (size + 2.0)
    tail = _exp(-size * size) * t * _polynomial(t, fit.coef.astype(float).tolist())
    return select(x < 0, 2.0 - tail, tail)


def activate(name: str, x: Value, slope: Value) -> Value:
    match name:
        case "relu":
            return maximum(x, 0.0)
        case "leaky_relu":
            return select(x < 0, x * slope, x)
        case "gelu":
            return x * 0.5 * _erfc(x * -math.sqrt(0.5))
        case "gelu_tanh":
            return x * _sigmoid(fma(x * x, 0.044715, 1.0) * x * math.sqrt(8 / math.pi))
        case "silu":
            return x * _sigmoid(x)
        case "sigmoid":
            return _sigmoid(x)
    return _tanh(x)
