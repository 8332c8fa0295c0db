"""Circular convolution by `numpy.fft`, an axis at a time, so that passes can skip rows and be shared among threads.

pocketfft is over twice as fast on several short lines, which fill its vectors and stay in cache, as on one long one.
So a long 1-D block is transformed as a matrix, by the four-step algorithm: columns, twiddle factors, rows. The spectrum
comes out transposed, which a product of two spectra does not mind.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ...problem.views import Shape
from ..parallel import spread

LONG = 2**13  # elements of a 1-D block, from which on it is folded
SLAB_BYTES = 2**18  # that repay one more thread for one pass
# NumPy takes its float64 loop for float32 unless the scale factor is a float32, as it is with this norm.
_fft, _ifft, _rfft, _irfft = (
    partial(transform, norm="ortho") for transform in (np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft)
)


def _in_slabs(function: Callable[..., Any], arrays: tuple[np.ndarray, ...], axis: int | None, threads: int) -> None:
    """`function(*arrays)` in slabs that leave `axis` whole. The last array is the result, and the others broadcast."""
    out = arrays[-1]
    slabs = min(threads, out.nbytes // SLAB_BYTES)
    if slabs < 2:
        function(*arrays)
        return
    free = [i for i in range(-out.ndim, 0) if i != axis]
    across = next((i for i in free if out.shape[i] >= 4 * slabs), max(free, key=out.shape.__getitem__))
    size = out.shape[across]
    step = max(-(-size // slabs // 4) * 4, 1) if size >= 4 * slabs else -(-size // slabs)  # whole vectors of lines
    cuts = ((..., slice(i, i + step), *[slice(None)] * (-1 - across)) for i in range(0, size, step))
    spread(function, [tuple(a[cut] if a.shape[across] == size else a for a in arrays) for cut in cuts], slabs)


def _pass(transform: Callable[..., Any], a: np.ndarray, out: np.ndarray, axis: int, threads: int) -> None:
    length = max(a.shape[axis], out.shape[axis])
    if length > 1:
        _in_slabs(lambda a, out: transform(a, length, axis, out=out), (a, out), axis, threads)


def _scale(a: np.ndarray, factors: np.ndarray, threads: int) -> None:
    _in_slabs(np.multiply, (a, factors, a), None, threads)


@lru_cache(16)
def _twiddle_factors(rows: int, columns: int, points: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """exp(-2 pi i * row * column / points) as a product of two tables that are small enough to keep."""
    inner = _near_root(columns)
    row = np.arange(rows)[:, None, None] * (-2j * np.pi / points)
    return np.exp(row * np.arange(0, columns, inner)[:, None]).astype(dtype), np.exp(row * np.arange(inner)).astype(
        dtype
    )


def _near_root(n: int) -> int:
    return next(factor for factor in range(math.isqrt(n), 0, -1) if n % factor == 0)


def circular(w: np.ndarray, block: Shape, kept: tuple[slice, ...], threads: int) -> Callable[[np.ndarray, int], Any]:
    """A function of a run of blocks, which it may overwrite, and of a number of threads.

    It gives the `kept` part of each block's circular convolution with w.
    """
    real, spectral = w.dtype.kind != "c", np.promote_types(w.dtype, np.complex64)
    first, last = (_rfft, _irfft) if real else (_fft, _ifft)
    folded = len(block) == 1 and block[0] >= LONG and spectral.itemsize <= 16
    make = _folded if folded else _axis_by_axis
    forward, inverse = make(block, kept, first, last, spectral)
    padded = np.zeros((1, *w.shape[:-1], block[-1]), w.dtype)
    padded[..., : w.shape[-1]] = w * np.sqrt(w.real.dtype.type(math.prod(block)))  # makes up for the three norms
    response = forward(padded, threads)

    def filtered(blocks: np.ndarray, threads: int) -> np.ndarray:
        spectrum = forward(blocks, threads)
        _scale(spectrum, response, threads)
        return inverse(spectrum, blocks, threads)

    return filtered


def _axis_by_axis(block: Shape, kept: tuple[slice, ...], first: Any, last: Any, spectral: np.dtype) -> tuple[Any, Any]:
    rank, shape = len(block), (*block[:-1], block[-1] // 2 + 1 if first is _rfft else block[-1])

    def forward(a: np.ndarray, threads: int) -> np.ndarray:
        """`a` may be short along all but its last axis; its missing rows are zeros, and are not transformed."""
        spectrum = (np.empty if a.shape[1:] == block else np.zeros)((len(a), *shape), spectral)
        for axis in range(-1, -rank - 1, -1):
            filled = spectrum[tuple(map(slice, a.shape[:axis]))]
            _pass(first if axis == -1 else _fft, a if axis == -1 else filled, filled, axis, threads)
        return spectrum

    def inverse(spectrum: np.ndarray, out: np.ndarray, threads: int) -> np.ndarray:
        for axis in range(-rank, -1):
            _pass(_ifft, spectrum, spectrum, axis, threads)
            rows = (..., kept[axis], *[slice(None)] * (-1 - axis))
            spectrum, out = spectrum[rows], out[rows]
        _pass(last, spectrum, out, -1, threads)
        return out[..., kept[-1]]

    return forward, inverse


def _folded(block: Shape, kept: tuple[slice, ...], first: Any, last: Any, spectral: np.dtype) -> tuple[Any, Any]:
    height = _near_root(block[0])
    rows, columns = height // 2 + 1 if first is _rfft else height, block[0] // height
    twiddles = np.multiply(*_twiddle_factors(rows, columns, block[0], spectral)).reshape(1, rows, columns)
    untwiddles = twiddles.conj()

    def forward(a: np.ndarray, threads: int) -> np.ndarray:
        spectrum = np.empty((len(a), rows, columns), spectral)
        _pass(first, a.reshape(-1, height, columns), spectrum, -2, threads)
        _scale(spectrum, twiddles, threads)
        _pass(_fft, spectrum, spectrum, -1, threads)
        return spectrum

    def inverse(spectrum: np.ndarray, out: np.ndarray, threads: int) -> np.ndarray:
        _pass(_ifft, spectrum, spectrum, -1, threads)
        _scale(spectrum, untwiddles, threads)
        _pass(last, spectrum, out.reshape(-1, height, columns), -2, threads)
        return out[:, kept[0]]

    return forward, inverse
