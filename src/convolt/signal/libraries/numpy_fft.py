"""Circular convolution by `numpy.fft`, an axis at a time, so that passes can skip rows and be shared among threads.

pocketfft is over twice as fast on several short lines, which fill its vectors and stay in cache, as on one long one.
So a long 1-D block is transformed as a matrix, by the four-step algorithm: columns, twiddle factors, rows. The spectrum
comes out transposed, which a product of two spectra does not mind.
"""

import math
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ...problem.views import Shape, cdiv, round_up
from ..parallel import spread

LONG = 2**13  # elements of a 1-D block, from which on it is folded
SLAB_BYTES = 2**20  # that repay one more thread for one pass
KEPT_BYTES = 2**24  # of the largest array that is kept between calls
_kept = threading.local()
# NumPy takes its float64 loop for float32 unless the scale factor is a float32, as it is with this norm.
_fft, _ifft, _rfft, _irfft = (
    partial(transform, norm="ortho") for transform in (np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft)
)


def _along(axis: int, part: slice) -> Any:
    """An index for an axis that is counted from the end."""
    return (..., part, *[slice(None)] * (-1 - axis))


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
    step = round_up(cdiv(size, slabs), 4 if size >= 4 * slabs else 1)  # whole vectors of lines
    cuts = (_along(across, slice(i, i + step)) for i in range(0, size, step))
    spread(function, [tuple(a[cut] if a.shape[across] == size else a for a in arrays) for cut in cuts], slabs)


def _pass(transform: Callable[..., Any], a: np.ndarray, out: np.ndarray, axis: int, threads: int) -> None:
    length = max(a.shape[axis], out.shape[axis])
    if length > 1 and threads == 1:
        transform(a, length, axis, out=out)
    elif length > 1:
        _in_slabs(lambda a, out: transform(a, length, axis, out=out), (a, out), axis, threads)


def _scale(a: np.ndarray, factors: np.ndarray, threads: int) -> None:
    _in_slabs(np.multiply, (a, factors, a), None, threads)


def scratch(role: str, shape: Shape, dtype: np.dtype, cleared: bool = False) -> np.ndarray:
    """An array that lasts until this thread asks for the same role again. Fresh pages cost as much as a transform."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > KEPT_BYTES:
        return np.zeros(shape, dtype)
    memory = getattr(_kept, role, None)
    if memory is None or memory.size < nbytes:
        setattr(_kept, role, memory := np.empty(nbytes, np.uint8))
    array = np.ndarray(shape, dtype, memory)
    if cleared:
        array.fill(0)
    return array


def _twiddles(rows: int, columns: int, points: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """exp(-2 pi i * row * column / points) and its conjugate, from two small tables of exponentials."""
    inner = next(factor for factor in range(math.isqrt(columns), 0, -1) if columns % factor == 0)
    row = np.arange(rows)[:, None, None] * (-2j * np.pi / points)
    table = np.exp(row * np.arange(0, columns, inner)[:, None]) * np.exp(row * np.arange(inner))
    table = table.astype(dtype, copy=False).reshape(1, rows, columns)
    return table, table.conj()


_kept_twiddles = lru_cache(4)(_twiddles)


def circular(w: np.ndarray, block: Shape, kept: tuple[slice, ...], threads: int) -> Callable[[np.ndarray, int], Any]:
    """A function of a run of blocks and of a number of threads.

    It gives the `kept` part of each block's circular convolution with w. Blocks that are short are padded.
    """
    real, spectral = w.dtype.kind != "c", np.promote_types(w.dtype, np.complex64)
    first, last = (_rfft, _irfft) if real else (_fft, _ifft)
    folded = len(block) == 1 and block[0] >= LONG and spectral.itemsize <= 16
    make = _folded if folded else _axis_by_axis
    forward, inverse = make(block, kept, first, last, spectral)
    padded = scratch("blocks", (1, *w.shape[:-1], block[-1]), w.dtype, cleared=True)
    scale = np.sqrt(w.real.dtype.type(math.prod(block)))  # makes up for the three transforms' norms
    np.multiply(w, scale, padded[0, ..., : w.shape[-1]])
    response = forward(padded, "response", threads)

    def filtered(blocks: np.ndarray, threads: int) -> np.ndarray:
        room = scratch("blocks", (len(blocks), *block), w.dtype)  # where `blank_blocks` lie already
        if blocks.shape != room.shape:
            short, blocks = blocks, room[tuple(map(slice, blocks.shape[:-1]))]
            blocks[..., : short.shape[-1]], blocks[..., short.shape[-1] :] = short, 0
        spectrum = forward(blocks, "spectrum", threads)
        _scale(spectrum, response, threads)
        return inverse(spectrum, room, threads)

    return filtered


def _axis_by_axis(block: Shape, kept: tuple[slice, ...], first: Any, last: Any, spectral: np.dtype) -> tuple[Any, Any]:
    rank, shape = len(block), (*block[:-1], block[-1] // 2 + 1 if first is _rfft else block[-1])

    def forward(a: np.ndarray, role: str, threads: int) -> np.ndarray:
        """`a` may be short along all but its last axis; its missing rows are zeros, and are not transformed."""
        spectrum = scratch(role, (len(a), *shape), spectral, cleared=a.shape[1:] != block)
        for axis in range(-1, -rank - 1, -1):
            filled = spectrum[tuple(map(slice, a.shape[:axis]))]
            _pass(first if axis == -1 else _fft, a if axis == -1 else filled, filled, axis, threads)
        return spectrum

    def inverse(spectrum: np.ndarray, out: np.ndarray, threads: int) -> np.ndarray:
        for axis in range(-rank, -1):
            _pass(_ifft, spectrum, spectrum, axis, threads)
            rows = _along(axis, kept[axis])
            spectrum, out = spectrum[rows], out[rows]
        _pass(last, spectrum, out, -1, threads)
        return out[..., kept[-1]]

    return forward, inverse


def _folded(block: Shape, kept: tuple[slice, ...], first: Any, last: Any, spectral: np.dtype) -> tuple[Any, Any]:
    # Columns are short because their elements, a power of two apart, share a cache set. A block is a power of two times
    # a factor under 128, so this divides it.
    height = max(64, 1 << (block[0] // LONG).bit_length())
    rows, columns = height // 2 + 1 if first is _rfft else height, block[0] // height
    is_small = rows * columns * spectral.itemsize <= KEPT_BYTES
    twiddles, untwiddles = (_kept_twiddles if is_small else _twiddles)(rows, columns, block[0], spectral)

    def forward(a: np.ndarray, role: str, threads: int) -> np.ndarray:
        spectrum = scratch(role, (len(a), rows, columns), spectral)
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
