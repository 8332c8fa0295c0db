"""CuPy arrays: its memory pool and its current stream."""

import math
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import cupy
import ml_dtypes  # noqa: F401 (registers the type names)
import numpy as np

from ..errors import ArgumentError, DeviceError
from ..problem import ITEMSIZE, Spec
from .defaults import plain, precision, touch, writable  # noqa: F401 (parts of a Library)


def inspect(array: cupy.ndarray) -> tuple[Hashable, int]:
    data = array.data
    address = data.ptr
    return (array.shape, array.strides, array.dtype, data.device_id, address & 15), address


def spec(array: cupy.ndarray) -> Spec:
    if cupy.cuda.runtime.is_hip:
        raise DeviceError("convolt does not serve ROCm arrays; use NumPy arrays with options(backend='webgpu')")
    size, data = max(array.itemsize, 1), array.data
    if math.gcd(data.ptr, *array.strides) % size:
        raise ArgumentError(f"convolt needs arrays whose elements are aligned to their {size} bytes; call .copy()")
    strides, device = [s // size for s in array.strides], f"cuda:{data.device_id}"
    return Spec(array.shape, array.dtype.name, strides, device=device, align=math.gcd(data.ptr, 16))


def copy(array: cupy.ndarray) -> cupy.ndarray:
    with array.device:
        return array.copy(order="K")


@lru_cache(maxsize=1024)
def _layout(spec: Spec) -> tuple[int, np.dtype, tuple[int, ...]]:
    return spec.nbytes, np.dtype(spec.dtype), tuple(s * ITEMSIZE[spec.dtype] for s in spec.strides)


def empty(spec: Spec, like: cupy.ndarray) -> tuple[cupy.ndarray, int]:
    nbytes, dtype, strides = _layout(spec)
    memory, address = scratch(nbytes, like)
    return cupy.ndarray(spec.shape, dtype, memory, strides), address


def scratch(nbytes: int, like: cupy.ndarray) -> tuple[Any, int]:
    """The pool hands freed memory only to later work on the same stream."""
    if like.data.device_id != cupy.cuda.runtime.getDevice():
        with like.device:
            return scratch(nbytes, like)
    memory = cupy.cuda.alloc(nbytes)
    return memory, memory.ptr


def stream(array: cupy.ndarray) -> int:
    return cupy.cuda.get_current_stream(array.data.device_id).ptr


def capturing(array: cupy.ndarray) -> bool:
    return cupy.cuda.get_current_stream(array.data.device_id).is_capturing()


def to_numpy(array: cupy.ndarray) -> np.ndarray:
    return array.get(order="A")
