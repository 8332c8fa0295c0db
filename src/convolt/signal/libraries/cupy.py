"""CuPy arrays, and cuFFT through CuPy's plans."""

import cmath
import math
from collections.abc import Callable
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import cupy
import numpy as np
from cupy.cuda import cufft
from cupyx.scipy.fft import get_fft_plan

from ...arrays import cupy as arrays
from ...problem.views import Shape
from ..costs import CUDA, Rates
from ..records import Place, Run, box

__all__ = ["arrays"]

CUFFT_RANK = 3
xp = cupy
traits = attrgetter("shape", "dtype", "data.device_id")
type_name = attrgetter("name")
address = attrgetter("data.ptr")
device_name = "cuda:{}".format
promote, permute, flip = np.promote_types, cupy.transpose, cupy.flip
conjugate, contiguous, quietly = cupy.conjugate, cupy.ascontiguousarray, nullcontext


def rates(place: Place) -> Rates:
    return CUDA


def array(value: Any, other: Any) -> cupy.ndarray:
    if isinstance(value, cupy.ndarray):
        return value
    with other.device:
        return cupy.asarray(value)


def call(run: Run, in1: cupy.ndarray, in2: cupy.ndarray, arguments: tuple[str, str, str]) -> cupy.ndarray:
    if in1.data.device_id == cupy.cuda.runtime.getDevice():
        return run(in1, in2)
    with in1.device:
        return run(in1, in2)


def cast(a: cupy.ndarray, dtype: str) -> cupy.ndarray:
    return a.astype(dtype, copy=False)


def empty(shape: Shape, like: cupy.ndarray) -> cupy.ndarray:
    return cupy.ndarray(shape, like.dtype)


def zeros(shape: Shape, like: cupy.ndarray) -> cupy.ndarray:
    return cupy.zeros(shape, like.dtype)


blank_blocks = zeros


def sliding(a: cupy.ndarray, count: int, length: int, step: int) -> cupy.ndarray:
    return cupy.lib.stride_tricks.as_strided(a, (count, length, *a.shape[1:]), (step * a.strides[0], *a.strides))


def is_finite(a: cupy.ndarray) -> bool:
    """It also says no where the values are so large that their sum overflows."""
    return cmath.isfinite(a.sum().item())


def _transform(a: cupy.ndarray, out: cupy.ndarray, lengths: Shape, kind: str, direction: int) -> cupy.ndarray:
    """Unscaled, over all axes but the first; `a` may be overwritten.

    `cupy.fft` would copy the input, and take several times as long on the host. The plans still live in CuPy's cache,
    which has a size that the user can set, and is kept for each thread and device.
    """
    cache, key = cupy.fft.config.get_plan_cache(), (len(a), lengths, kind, a.dtype, arrays.stream(a), "convolt")
    if (plan := cache.get(key)) is None:
        plan = cache[key] = get_fft_plan(a, lengths, tuple(range(1, a.ndim)), kind)
    plan.fft(a, out, direction)
    return out


def circular(w: cupy.ndarray, block: Shape, kept: tuple[slice, ...], threads: int) -> Callable[[Any, int], Any]:
    real, lengths = w.dtype.kind != "c", tuple(n for n in block if n > 1)
    shape, axes = (*lengths[:-1], lengths[-1] // 2 + 1 if real else lengths[-1]), tuple(range(1, len(lengths) + 1))
    spectral = np.promote_types(w.dtype, np.complex64)

    def forward(a: cupy.ndarray) -> cupy.ndarray:
        a = a.reshape(-1, *lengths)
        if len(lengths) > CUFFT_RANK:
            return (cupy.fft.rfftn if real else cupy.fft.fftn)(a, lengths, axes)
        out = cupy.ndarray((len(a), *shape), spectral)
        return _transform(a, out, lengths, "R2C" if real else "C2C", cufft.CUFFT_FORWARD)

    padded = zeros(block, w)
    cupy.multiply(w, 1 / math.prod(block), out=padded[box((0,) * w.ndim, w.shape)])
    response = forward(padded)

    def filtered(blocks: cupy.ndarray, threads: int) -> cupy.ndarray:
        spectrum = forward(blocks)
        spectrum *= response
        if len(lengths) > CUFFT_RANK:
            blocks = (cupy.fft.irfftn if real else cupy.fft.ifftn)(spectrum, lengths, axes, "forward").reshape(
                blocks.shape
            )
        else:
            _transform(spectrum, blocks, lengths, "C2R" if real else "C2C", cufft.CUFFT_INVERSE)
        return blocks[(..., *kept)]

    return filtered
