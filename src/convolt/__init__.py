"""Convolution, and the GEMM beneath it, as CUDA, CPU and WebGPU kernels written in Python."""

import importlib
from types import ModuleType

from . import grad, runtime, settings, verification
from .autodiff import checkpoints
from .columns import col2im, im2col
from .convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d, depthwise_conv2d
from .errors import ArgumentError, ArgumentTypeError, DeviceError, Error, MissingExtraError
from .matmul import gemm
from .plans import Plan, plan
from .problem import Spec
from .settings import options
from .streaming import Stream, stream

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "DeviceError",
    "Error",
    "MissingExtraError",
    "Plan",
    "Spec",
    "Stream",
    "col2im",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "depthwise_conv2d",
    "gemm",
    "grad",
    "im2col",
    "options",
    "plan",
    "stream",
]

runtime.Program.checker = verification.vet
settings.before_blocks.append(checkpoints.follow)


def __getattr__(name: str) -> ModuleType:
    if name in ("torch", "jax", "webgpu", "signal"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module 'convolt' has no attribute {name!r}")
