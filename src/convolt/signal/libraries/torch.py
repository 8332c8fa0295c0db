"""PyTorch tensors, and `torch.fft`."""

import cmath
import math
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ...arrays import torch as arrays
from ...problem.views import Shape
from ..autograd import Convolve
from ..costs import CUDA, Rates
from ..records import Place, Run
from . import whole_fft

__all__ = ["arrays"]

xp = torch
circular = partial(whole_fft.circular, torch.fft)
traits = attrgetter("shape", "dtype", "device")
device_name = str
promote, permute, conjugate = torch.promote_types, torch.permute, torch.conj_physical
address, contiguous, quietly = Tensor.data_ptr, Tensor.contiguous, nullcontext
_CPU = Rates(6, 14e3, 50e3, 2**19, 0.12, 0, 2**23, 256)


def rates(place: Place) -> Rates:
    """On a CPU, PyTorch spreads each operation over its own threads, which gain about the root of their number."""
    if place.device != "cpu":
        return CUDA
    gain = math.sqrt(place.threads)
    return _CPU._replace(bandwidth=_CPU.bandwidth * gain, butterflies=_CPU.butterflies * gain)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def array(value: Any, other: Any) -> Tensor:
    if not isinstance(value, Tensor):  # Python's floats are read at the precision of the tensor beside them
        made = torch.as_tensor(value, device=other.device)
        wide = other.dtype in (torch.float64, torch.complex128) and (made.is_floating_point() or made.is_complex())
        return torch.as_tensor(value, dtype=promote(made.dtype, torch.float64), device=other.device) if wide else made
    return arrays.plain(value.resolve_conj() if value.is_conj() else value)


def call(run: Run, in1: Tensor, in2: Tensor, arguments: tuple[str, str, str]) -> Tensor:
    if not _is_followed(in1, in2):
        return run(in1, in2)
    op, mode, method = arguments
    return Convolve.apply(in1, flip(in2).conj() if op == "correlate" else in2, mode.strip().lower(), method)


def _is_followed(in1: Tensor, in2: Tensor) -> bool:
    if (in1.requires_grad or in2.requires_grad) and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(a).tangent is not None for a in (in1, in2))


def flip(a: Tensor) -> Tensor:
    """PyTorch does not flip its wider unsigned types, so those go as signed ones."""
    signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}.get(a.dtype)
    return flip(a.view(signed)).view(a.dtype) if signed else a.flip(tuple(range(a.ndim)))


def cast(a: Tensor, dtype: str) -> Tensor:
    return a.to(getattr(torch, dtype))


def empty(shape: Shape, like: Tensor) -> Tensor:
    return like.new_empty(shape)


def zeros(shape: Shape, like: Tensor) -> Tensor:
    return like.new_zeros(shape)


blank_blocks = zeros


def sliding(a: Tensor, count: int, length: int, step: int) -> Tensor:
    return a.as_strided((count, length, *a.shape[1:]), (step * a.stride(0), *a.stride()))


def is_finite(a: Tensor) -> bool:
    """It also says no where the values are so large that their sum overflows."""
    return cmath.isfinite(a.sum().item())


def cufft_forward(blocks: Tensor, is_real: bool) -> Tensor:
    return (torch.fft.rfftn if is_real else torch.fft.fftn)(blocks, dim=tuple(range(1, blocks.ndim))).contiguous()


def cufft_inverse(spectra: Tensor, spare: Tensor, is_real: bool) -> Tensor:
    inverse = torch.fft.irfftn if is_real else torch.fft.ifftn
    return inverse(spectra, spare.shape[1:], tuple(range(1, spare.ndim)), "forward").contiguous()


def new_flag(like: Tensor) -> Tensor:
    return like.new_empty((), dtype=torch.int32)
