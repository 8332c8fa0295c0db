"""Keeps data on the WebGPU device between calls."""

from typing import Any

from .arrays import library_of
from .errors import MissingExtraError

try:
    from .arrays.adapter import opened
    from .arrays.webgpu import Array, from_numpy
except ModuleNotFoundError as error:
    raise MissingExtraError("convolt.webgpu", "webgpu") from error

__all__ = ["Array", "adapter", "asarray"]


def asarray(array: Any) -> Array:
    """A copy of `array` on the device, in the same layout. Calls on such arrays run there and return such arrays."""
    if isinstance(array, Array):
        return array
    library = library_of("webgpu.asarray", "array", array)
    return from_numpy(library.to_numpy(library.plain(array)))


def adapter() -> str:
    """The name of the adapter in use. Raises `DeviceError` if there is none."""
    return opened().adapter.summary
