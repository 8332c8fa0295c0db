"""JAX arrays. They can be described here, but only XLA may touch their memory: see `convolt.jax.kernel`."""

from typing import Any, NoReturn

import jax
import numpy as np

from ..errors import ArgumentTypeError
from ..problem import Spec


def spec(array: jax.Array) -> Spec:
    traced = isinstance(array, jax.core.Tracer)
    platform = jax.default_backend() if traced else next(iter(array.devices())).platform
    return Spec(array.shape, array.dtype.name, device="cuda:0" if platform == "gpu" else platform)


def plain(array: jax.Array) -> jax.Array:
    return array


def writable(array: jax.Array) -> bool:
    return False


def _refuse(*_: Any) -> NoReturn:
    raise ArgumentTypeError(
        "a plan cannot run on JAX arrays, whose memory XLA manages; call the function under jax.jit"
    )


inspect = empty = scratch = stream = _refuse


def precision(array: jax.Array, gemm: bool) -> str:
    return "full"


def to_numpy(array: jax.Array) -> np.ndarray:
    return np.asarray(array)
