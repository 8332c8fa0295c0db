"""CuPy arrays, and cuFFT through CuPy's plans."""

import cmath
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import cupy
import numpy as np
from cupy.cuda import cufft
from cupyx.scipy.fft import get_fft_plan

from ...arrays import cupy as arrays
from ...problem.views import Shape
from ..costs import CUDA, Rates
from ..records import Place, Run
from . import whole_fft

__all__ = ["arrays"]

xp = cupy
circular = partial(whole_fft.circular, cupy.fft)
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


def cufft_forward(blocks: cupy.ndarray, is_real: bool) -> cupy.ndarray:
    """The dense spectrum of each block, unscaled."""
    shape = (*blocks.shape[:-1], blocks.shape[-1] // 2 + 1) if is_real else blocks.shape
    spectra = cupy.ndarray(shape, promote(blocks.dtype, np.complex64))
    return _transform(blocks, spectra, blocks.shape[1:], "R2C" if is_real else "C2C", cufft.CUFFT_FORWARD)


def cufft_inverse(spectra: cupy.ndarray, spare: cupy.ndarray, is_real: bool) -> cupy.ndarray:
    """Dense blocks of the shape of those in `spare`, unscaled. Both arrays may be overwritten."""
    out = spare[: len(spectra)]
    return _transform(spectra, out, out.shape[1:], "C2R" if is_real else "C2C", cufft.CUFFT_INVERSE)


def new_flag(like: cupy.ndarray) -> cupy.ndarray:
    return cupy.ndarray((), np.int32)
