"""PyTorch tensors: its allocator, its current stream and its TF32 settings."""

import math
import os
from collections.abc import Hashable, Sequence
from typing import Any

import ml_dtypes  # noqa: F401 (registers the type names)
import numpy as np
import torch
from torch import _C

from ..errors import ArgumentError, ArgumentTypeError, DeviceError
from ..problem import ITEMSIZE, Spec

DTYPES = {name: getattr(torch, name) for name in ITEMSIZE}
PLAIN = (torch.Tensor, torch.nn.Parameter)
_guards: Any = _C._dynamo.guards


def inspect(array: torch.Tensor) -> tuple[Hashable, int]:
    address = array.data_ptr()
    if not address and array.numel():
        raise ArgumentError(f"convolt needs tensors that have memory, got one on {array.device} with none")
    return (array.shape, array.stride(), array.dtype, array.get_device(), array.is_neg(), address & 15), address


def survey(arrays: Sequence[Any], key: list[Any]) -> tuple[torch.Tensor | None, list[int]]:
    """`inspect` for all of a call's arrays in one pass: their traits go to `key`. Gives the first and the addresses.

    The first is None unless all are plain tensors with memory, none of which autograd is following.
    """
    addresses: list[int] = []
    like, recording = None, _C.is_grad_enabled()
    try:
        for array in arrays:
            if array is None:
                key.append(None)
                continue
            if type(array) not in PLAIN or (recording and array.requires_grad):
                return None, addresses
            if not (address := array.data_ptr()) or array.is_neg():
                return None, addresses
            key.append((array.shape, array.stride(), array.dtype, array.get_device(), False, address & 15))
            addresses.append(address)
            like = array if like is None else like
    except RuntimeError:  # no storage, or no strides
        return None, addresses
    return like, addresses


def spec(array: torch.Tensor) -> Spec:
    if array.is_cuda and torch.version.hip:
        raise DeviceError("convolt does not serve ROCm tensors; use CPU tensors with options(backend='webgpu')")
    return Spec(
        array.shape, array.dtype, array.stride(), device=str(array.device), align=math.gcd(array.data_ptr(), 16)
    )


def check_layout(array: torch.Tensor) -> None:
    if array.layout is not torch.strided or array.is_nested:
        got = "a nested tensor" if array.is_nested else f"layout {array.layout}; call .to_dense()"
        raise ArgumentTypeError(f"convolt needs strided tensors, got {got}")


def plain(array: torch.Tensor) -> torch.Tensor:
    if type(array) not in PLAIN and type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ArgumentTypeError(f"a plan needs tensors that have memory of their own, got a {type(array).__name__}")
    check_layout(array)
    return array.resolve_neg() if array.is_neg() else array


def copy(array: torch.Tensor) -> torch.Tensor:
    return array.detach().clone()


def touch(array: torch.Tensor) -> None:
    """Autograd then refuses a backward pass that saved the old values."""
    torch.autograd.graph.increment_version(array)


def writable(array: torch.Tensor) -> bool:
    return not (array.is_neg() or array.requires_grad)


def _allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, like: torch.Tensor) -> torch.Tensor:
    """Through Inductor's allocation calls, which take a third of the time of `torch.empty_strided`."""
    device = like.get_device()
    if device < 0:
        return _guards._empty_strided_cpu(shape, strides, dtype)
    if device == _C._cuda_getDevice():
        return _guards._empty_strided_cuda(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=like.device)


def empty(spec: Spec, like: torch.Tensor) -> tuple[torch.Tensor, int]:
    array = _allocate(spec.shape, spec.strides, DTYPES[spec.dtype], like)
    return array, array.data_ptr()


def scratch(nbytes: int, like: torch.Tensor) -> tuple[torch.Tensor, int]:
    array = _allocate((nbytes,), (1,), torch.uint8, like)
    return array, array.data_ptr()


def stream(array: torch.Tensor) -> int:
    device = array.get_device()
    return 0 if device < 0 else _C._cuda_getCurrentRawStream(device)


def capturing(array: torch.Tensor) -> bool:
    return array.is_cuda and torch.cuda.is_current_stream_capturing()


def float32_precision(gemm: bool = False) -> str:
    """ "fast" if PyTorch's switches, as they are now, allow TF32 in a convolution or GEMM on CUDA, and else "full"."""
    tf32 = (
        _C._get_fp32_precision_getter("cuda", "matmul" if gemm else "conv") == "tf32"  # set by every `allow_tf32` too
        and (gemm or _C._get_cudnn_enabled())
        and os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() != "0"  # cuDNN and cuBLAS read this themselves
    )
    return "fast" if tf32 else "full"


def precision(array: torch.Tensor, gemm: bool) -> str:
    return float32_precision(gemm) if array.dtype is torch.float32 and array.is_cuda else "full"


def settings(array: torch.Tensor) -> Hashable:
    """PyTorch's switches that bear on how it would convolve this tensor."""
    if array.is_cuda:
        return _C._get_cudnn_enabled(), precision(array, gemm=False)
    return _C._get_mkldnn_enabled(), torch.get_num_threads()


def to_numpy(array: torch.Tensor) -> np.ndarray:
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[array.itemsize]
    return plain(array).detach().cpu().view(bits).numpy().view(str(array.dtype).removeprefix("torch."))
