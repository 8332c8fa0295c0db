"""The one epilogue of every CUDA kernel. It works alike on a tile and on one thread's scalar."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

from ....problem import Epilogue, View
from ..jit.launch import Const, Wide, Written
from .integers import NARROW


class Strided(NamedTuple):
    """A kernel argument: an address, and a stride for each coordinate. Strides of 0 and 1 are compile-time."""

    pointer: Any
    strides: tuple[Any, ...]


class EpilogueParams(NamedTuple):
    """A kernel argument: an `Epilogue`. Whatever is absent is None and costs nothing."""

    bias: Strided | None
    residual: Strided | None
    alpha: float | None
    scale: View | None
    beta: Any
    activation: Const
    slope: Any


class ExpressionParams(NamedTuple):
    """A kernel argument: an `Epilogue`'s expression, with views in whatever form the kernel addresses them.

    `function` is a constant, or None if there is no expression. It takes a tuple of the rounded value and the
    `operands`' elements, and gives a tuple. An expression that sums over channels has its `terms` and its
    `per_pixel` steps taken out of that function: see `store.channel_sums_plan`.
    """

    operands: tuple[Any, ...] = ()
    skip: Any = None
    function: Any = None
    terms: Any = None
    per_pixel: Any = None


def strided(view: View, written: bool = False) -> Strided:
    """Offsets come out in 64 bits only for a view that needs them."""
    low, high = view.reach
    wide = max(-low, high) >= NARROW
    strides = tuple(
        Const(0) if n == 1 or s == 0 else Const(1) if s == 1 else Wide(s) if wide else s
        for n, s in zip(view.shape, view.strides)
    )
    return Strided(Written(view) if written else view, strides)


def _scalar(value: float, exact: bool) -> Any:
    """A float32 argument, or for float64 results the number's 64 bits."""
    return Wide(*struct.unpack("q", struct.pack("d", value))) if exact else float(value)


def without_scales(epilogue: Epilogue) -> tuple[Epilogue, View | None]:
    """The rest of an epilogue, and its alpha if that varies: a kernel loads those itself, and multiplies first."""
    alpha = epilogue.alpha
    if isinstance(alpha, View) and any(stride and n > 1 for n, stride in zip(alpha.shape, alpha.strides)):
        return epilogue._replace(alpha=1.0), alpha
    return epilogue, None


def epilogue_params(epilogue: Epilogue, dtype: str, cut: Callable[[View], View] = lambda view: view) -> EpilogueParams:
    """For operands of `dtype`. `cut` turns a view of the result's shape into one over the kernel's coordinates."""
    assert without_scales(epilogue)[1] is None, "`combine` takes one scale for all sums"
    bias, residual, activation, alpha, beta, *_ = epilogue.map(cut)
    exact = dtype == "float64"
    return EpilogueParams(
        bias and strided(bias),
        residual and strided(residual),
        None if isinstance(alpha, View) or alpha == 1 else _scalar(alpha, exact),
        alpha if isinstance(alpha, View) else None,
        None if beta == 1 else _scalar(beta, exact),
        Const(activation and activation.name),
        _scalar(activation.slope, exact) if activation and activation.name == "leaky_relu" else None,
    )


@triton.jit
def address(view: tl.tuple, index: tl.tuple) -> tl.tensor:
    """Where a `Strided` holds the element at a tuple of coordinates."""
    offset = index[0] * view.strides[0]
    for i in tl.static_range(1, len(view.strides)):
        offset = offset + index[i] * view.strides[i]
    return view.pointer + offset


@triton.jit
def _number(value: tl.tensor) -> tl.tensor:
    if value.dtype == tl.int64:
        return value.to(tl.float64, bitcast=True)
    else:
        return value


@triton.jit
def _logistic(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


# 0.7071 is 1 / sqrt(2), and 0.7213 is log2(e) / 2. The polynomial was fitted for this t.
@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    """1 + erf would cancel in the negative tail. In float32 that is exp(-x^2 / 2) times a minimax polynomial in t."""
    if x.dtype == tl.float64:
        return 0.5 * libdevice.erfc(x * -0.7071067811865476)
    else:
        t = libdevice.fast_dividef(1.0, 1 + 0.3125 * tl.abs(x))
        series = ((0.029905286 * t - 0.11193139) * t + 0.09673338) * t + 0.038206473
        series = (((series * t + 0.0812885) * t + 0.1174703) * t + 0.12357348) * t + 0.124754004
        tail = tl.exp2(x * x * -0.7213475204444817) * t * series
        return tl.where(x < 0, tail, 1 - tail)


# tanh x = 1 - 2 / (1 + exp(2x)), and 2.8854 is 2 log2(e). The polynomial serves |x| < 0.6.
@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The exponential's formula cancels near zero, where a minimax polynomial takes over. libdevice's would branch."""
    if x.dtype == tl.float64:
        return libdevice.tanh(x)
    else:
        s = x * x
        near = x + x * s * (((0.015640317 * s - 0.05223101) * s + 0.13313518) * s - 0.33332622)
        return tl.where(s < 0.36, near, 1 - libdevice.fast_dividef(2.0, 1 + tl.exp2(x * 2.8853900817779268)))


# GELU's tanh form is x * logistic(2u), for u = sqrt(2 / pi) (x + 0.044715 x^3); 1.5958 is 2 sqrt(2 / pi).
@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr, slope: tl.tensor) -> tl.tensor:
    if NAME == "relu":
        x = tl.where(x < 0, 0, x)
    elif NAME == "leaky_relu":
        x = tl.where(x < 0, x * _number(slope), x)
    elif NAME == "gelu":
        x = x * _normal_cdf(x)
    elif NAME == "gelu_tanh":
        cubic = x + 0.044715 * x * x * x
        x = x * _logistic(1.5957691216057308 * cubic)
    elif NAME == "silu":
        x = x * _logistic(x)
    elif NAME == "sigmoid":
        x = _logistic(x)
    elif NAME == "tanh":
        x = _tanh(x)
    return x


@triton.jit
def combine(acc: tl.tensor, epilogue: tl.tuple, bias: tl.tensor, residual: tl.tensor) -> tl.tensor:
    """Apply an `EpilogueParams` to sums, given the values of its bias and residual, or None."""
    if epilogue.alpha is not None:
        acc *= _number(epilogue.alpha)
    if epilogue.scale is not None:
        acc *= tl.load(epilogue.scale).to(acc.dtype)
    if bias is not None:
        acc += bias.to(acc.dtype)
    if residual is not None:
        residual = residual.to(acc.dtype)
        if epilogue.beta is not None:
            residual *= _number(epilogue.beta)
        acc += residual
    if epilogue.activation is not None:
        acc = activate(acc, epilogue.activation, epilogue.slope)
    return acc


@triton.jit
def finish(acc: tl.tensor, epilogue: tl.tuple, index: tl.tuple, mask: tl.tensor) -> tl.tensor:
    """Apply an `EpilogueParams` to sums at these coordinates; the caller rounds and stores."""
    return combine(
        acc,
        epilogue,
        None if epilogue.bias is None else tl.load(address(epilogue.bias, index), mask, 0),
        None if epilogue.residual is None else tl.load(address(epilogue.residual, index), mask, 0),
    )
