"""NumPy arrays; bfloat16 and float8 are ml_dtypes' types."""

import math
from collections.abc import Hashable
from typing import Any

import ml_dtypes  # noqa: F401 (registers the type names)
import numpy as np

from ..problem import ITEMSIZE, Spec
from .defaults import capturing, precision, stream, touch  # noqa: F401 (parts of a Library)

_LINE = 64  # bytes; vector stores that straddle cache lines are slow


def inspect(array: np.ndarray) -> tuple[Hashable, int]:
    address = array.ctypes.data
    return (array.shape, array.strides, array.dtype, address & 15), address


def spec(array: np.ndarray) -> Spec:
    strides = [s // max(array.itemsize, 1) for s in array.strides]
    return Spec(array.shape, array.dtype.name, strides, device="cpu", align=math.gcd(array.ctypes.data, 16))


def plain(array: np.ndarray) -> np.ndarray:
    return array if array.flags.aligned and array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def copy(array: np.ndarray) -> np.ndarray:
    return np.array(plain(array), order="K")


def writable(array: np.ndarray) -> bool:
    return array.flags.writeable and plain(array) is array


def empty(spec: Spec, like: Any) -> tuple[np.ndarray, int]:
    memory, address = scratch(spec.nbytes, like)
    size = ITEMSIZE[spec.dtype]
    return np.ndarray(spec.shape, spec.dtype, memory, 0, [s * size for s in spec.strides]), address


def scratch(nbytes: int, like: Any) -> tuple[np.ndarray, int]:
    memory = np.empty(nbytes + _LINE, np.uint8)
    address = memory.ctypes.data
    skip = -address % _LINE
    return memory[skip:], address + skip


def to_numpy(array: np.ndarray) -> np.ndarray:
    return array
