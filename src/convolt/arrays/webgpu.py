"""Arrays that stay on the WebGPU device between calls."""

import math
from collections.abc import Hashable
from typing import Any, NoReturn

import numpy as np

from ..errors import ArgumentTypeError
from ..problem import Spec
from .adapter import Block
from .defaults import capturing, plain, precision, stream, touch, writable  # noqa: F401 (parts of a Library)


class Array:
    """A dense array on the WebGPU device. convolt's functions take and return it; `numpy()` fetches the values."""

    def __init__(self, spec: Spec) -> None:
        self.spec = Spec(spec.shape, spec.dtype, spec.strides, device="webgpu")
        self.shape, self.ndim, self.dtype = spec.shape, len(spec.shape), np.dtype(spec.dtype)
        self.nbytes = math.prod(spec.shape) * self.dtype.itemsize
        self.block = Block(self.nbytes)

    def numpy(self) -> np.ndarray:
        """Wait for the device and copy the values to the host, in the same layout."""
        strides = [s * self.dtype.itemsize for s in self.spec.strides]
        return np.ndarray(self.shape, self.dtype, self.block.read(0, self.nbytes), 0, strides)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles get memory of their own. Raw bytes keep the layout, which a NumPy pickle does not."""
        return Array, (self.spec,), self.block.read(0, self.nbytes)

    def __setstate__(self, data: np.ndarray) -> None:
        self.block.write(0, data)

    def __getitem__(self, index: Any) -> NoReturn:
        raise ArgumentTypeError("a convolt.webgpu.Array cannot be indexed or streamed; fetch it with .numpy()")

    def __repr__(self) -> str:
        return f"convolt.webgpu.Array(shape={self.shape}, dtype={self.dtype})"


def from_numpy(values: np.ndarray) -> Array:
    """A copy on the device, with the axes in the same order in memory."""
    values = values if values.flags.c_contiguous else values.copy(order="K")
    array = Array(Spec(values.shape, values.dtype.name, [s // values.itemsize for s in values.strides]))
    array.block.write(0, values.ravel(order="K").view(np.uint8))
    return array


def inspect(array: Array) -> tuple[Hashable, int]:
    return array.spec, array.block.address


def spec(array: Array) -> Spec:
    return array.spec


def copy(array: Array) -> Array:
    return from_numpy(array.numpy())


def empty(spec: Spec, like: Array) -> tuple[Array, int]:
    array = Array(spec)
    return array, array.block.address


def scratch(nbytes: int, like: Array) -> tuple[Block, int]:
    block = Block(nbytes)
    return block, block.address


def to_numpy(array: Array) -> np.ndarray:
    return array.numpy()
