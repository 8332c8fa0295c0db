"""NumPy arrays, and whatever NumPy can read."""

from contextlib import AbstractContextManager
from ctypes import addressof, c_char
from operator import attrgetter
from typing import Any

import numpy as np

from ...arrays import numpy as arrays
from ...problem.views import Shape
from ..costs import Rates
from ..records import Place, Run
from .numpy_fft import circular, scratch

__all__ = ["arrays", "circular"]

xp = np
traits = attrgetter("shape", "dtype", "device")
type_name = attrgetter("name")
device_name = str
promote, permute, flip, conjugate = np.promote_types, np.transpose, np.flip, np.conjugate
contiguous = np.ascontiguousarray
_first_byte: Any = c_char.from_buffer
_RATES = Rates(4, 14e3, 32e3, 2**19, 0.12, 0, 2**20, 256)


def rates(place: Place) -> Rates:
    return _RATES._replace(threads=place.threads)


def array(value: Any, other: Any) -> np.ndarray:
    """`value` as an array whose memory holds its values plainly, on the device of `other` if it has none itself."""
    return arrays.plain(np.asarray(value))


def call(run: Run, in1: np.ndarray, in2: np.ndarray, arguments: tuple[str, str, str]) -> np.ndarray:
    """`run(in1, in2)` as the library needs it: on their device, or through autograd with the op, mode and method."""
    return run(in1, in2)


def address(a: np.ndarray) -> int:
    """Of a contiguous array. The first way takes a third of the time."""
    try:
        return addressof(_first_byte(a))
    except TypeError:  # it is read-only
        return a.ctypes.data


def cast(a: np.ndarray, dtype: str) -> np.ndarray:
    return a.astype(dtype, copy=False)


def empty(shape: Shape, like: np.ndarray) -> np.ndarray:
    return np.empty(shape, like.dtype)


def zeros(shape: Shape, like: np.ndarray) -> np.ndarray:
    return np.zeros(shape, like.dtype)


def blank_blocks(shape: Shape, like: np.ndarray) -> np.ndarray:
    """Zeros that last until this thread's next run of blocks."""
    return scratch("blocks", shape, like.dtype, cleared=True)


def sliding(a: np.ndarray, count: int, length: int, step: int) -> np.ndarray:
    """A view of `count` overlapping pieces of the first axis."""
    return np.lib.stride_tricks.as_strided(a, (count, length, *a.shape[1:]), (step * a.strides[0], *a.strides))


def is_finite(a: np.ndarray) -> bool:
    return bool(np.isfinite(a).all())


def quietly() -> AbstractContextManager[Any]:
    """A context in which NaN and overflow give no warning."""
    return np.errstate(all="ignore")
