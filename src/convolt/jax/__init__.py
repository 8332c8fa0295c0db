"""The convolutions for JAX. They work under `jit`, `grad` and `vmap`, and run on XLA's buffers and stream."""

from collections.abc import Callable
from typing import Any

from .. import convolution
from ..errors import MissingExtraError
from ..matmul import gemm
from ..problem import Spec

try:
    import jax.numpy as jnp
except ModuleNotFoundError as error:
    raise MissingExtraError("convolt.jax", "jax") from error

from .autodiff import apply
from .lax import conv_general_dilated

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_general_dilated",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "depthwise_conv2d",
    "gemm",
]

_NOTE = """

    This form also takes NumPy arrays. With `channels_last`, the kernels read and write channels-last memory. Shapes
    stay (N, C, ...), and under `jit` XLA cancels the transpositions to and from (N, ..., C) around the call.
    """


def _for_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    def convolve(input: Any, weight: Any, *args: Any, channels_last: bool = False, **arguments: Any) -> Any:
        call, (_, *others) = function(Spec(()), weight, *args, **arguments)
        arrays = [jnp.asarray(array) if hasattr(array, "shape") else array for array in (input, *others)]
        return apply(call._replace(channels_last=channels_last), arrays)

    convolve.__name__ = convolve.__qualname__ = function.__name__
    convolve.__doc__ = (function.__doc__ or "").rstrip() + _NOTE
    return convolve


conv1d = _for_jax(convolution.conv1d)
conv2d = _for_jax(convolution.conv2d)
conv3d = _for_jax(convolution.conv3d)
conv_transpose1d = _for_jax(convolution.conv_transpose1d)
conv_transpose2d = _for_jax(convolution.conv_transpose2d)
conv_transpose3d = _for_jax(convolution.conv_transpose3d)
depthwise_conv2d = _for_jax(convolution.depthwise_conv2d)
