"""PyTorch tensors: its allocator, its current stream and its TF32 settings."""

import math
from collections.abc import Hashable

import ml_dtypes  # noqa: F401 (registers the type names)
import numpy as np
import torch

from ..errors import ArgumentTypeError, DeviceError
from ..problem import Spec


def inspect(array: torch.Tensor) -> tuple[Hashable, int]:
    return (array.shape, array.stride(), array.dtype, array.device), array.data_ptr()


def spec(array: torch.Tensor) -> Spec:
    if array.is_cuda and torch.version.hip:
        raise DeviceError("convolt does not serve ROCm tensors; use CPU tensors with options(backend='webgpu')")
    return Spec(
        array.shape, array.dtype, array.stride(), device=str(array.device), align=math.gcd(array.data_ptr(), 16)
    )


def plain(array: torch.Tensor) -> torch.Tensor:
    if array.layout is not torch.strided:
        raise ArgumentTypeError(f"convolt needs strided tensors, got layout {array.layout}; call .to_dense()")
    return array.resolve_neg() if array.is_neg() else array


def writable(array: torch.Tensor) -> bool:
    return not (array.is_neg() or array.requires_grad)


def empty(spec: Spec, like: torch.Tensor) -> tuple[torch.Tensor, int]:
    array = torch.empty_strided(spec.shape, spec.strides, dtype=getattr(torch, spec.dtype), device=like.device)
    return array, array.data_ptr()


def scratch(nbytes: int, like: torch.Tensor) -> tuple[torch.Tensor, int]:
    array = torch.empty(nbytes, dtype=torch.uint8, device=like.device)
    return array, array.data_ptr()


def stream(array: torch.Tensor) -> int:
    return torch._C._cuda_getCurrentRawStream(array.get_device()) if array.is_cuda else 0


def precision(array: torch.Tensor, gemm: bool) -> str:
    if array.dtype is not torch.float32 or not array.is_cuda:
        return "full"
    settings = torch.backends.cuda.matmul if gemm else torch.backends.cudnn.conv  # type: ignore[attr-defined]
    return "fast" if settings.fp32_precision == "tf32" else "full"


def to_numpy(array: torch.Tensor) -> np.ndarray:
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[array.itemsize]
    return plain(array).detach().cpu().view(bits).numpy().view(str(array.dtype).removeprefix("torch."))
