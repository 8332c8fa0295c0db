"""JAX arrays. They can be described here, but only XLA may touch their memory: see `convolt.jax.kernel`."""

from typing import Any, NoReturn

import jax
import numpy as np

from ..errors import ArgumentTypeError
from ..problem import Spec
from .defaults import plain, precision  # noqa: F401 (parts of a Library)


def place_of(device: Any) -> str:
    """A process of a cluster often has one GPU, which CUDA need not count as the first."""
    return f"cuda:{device.local_hardware_id}" if device.platform == "gpu" else device.platform


def spec(array: jax.Array) -> Spec:
    held = () if isinstance(array, jax.core.Tracer) else array.sharding.addressable_devices
    device = min(held or jax.local_devices(), key=lambda device: device.id)
    return Spec(array.shape, array.dtype.name, device=place_of(device))


def copy(array: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(jax.numpy.copy(array))


def writable(array: jax.Array) -> bool:
    return False


def _refuse(*_: Any) -> NoReturn:
    raise ArgumentTypeError(
        "a plan cannot run on JAX arrays, whose memory XLA manages; call the function under jax.jit"
    )


inspect = touch = empty = scratch = stream = capturing = _refuse


def to_numpy(array: jax.Array) -> np.ndarray:
    return np.asarray(array)
