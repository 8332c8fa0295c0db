"""From the arguments of PyTorch's convolution operators to our calls and programs."""

import warnings
from collections.abc import Sequence
from functools import cache
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..arrays import torch as tensors
from ..backends import backend
from ..convolution import parse
from ..errors import ArgumentError, Error
from ..planning import names_of
from ..problem import ConvCall
from ..runtime import Program
from ..settings import Options

GRADIENTS = ("input", "weight", "bias")


@cache
def serves(device: torch.device) -> bool:
    """Whether our kernels should stand in on this device; says so once where they should not."""
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)):
        name = torch.cuda.get_device_name(device)
        warnings.warn(f"convolt needs an NVIDIA GPU of sm_80 or newer; {name} keeps PyTorch's kernels", stacklevel=1)
        return False
    return True


def check_algorithm(options: Options) -> None:
    """An algorithm that cannot serve a layer gives way in silence, so a misspelt name must be caught here."""
    if options.algorithm:
        backends = {"cpu", options.backend or "cpu", "cuda" if torch.cuda.is_available() else "cpu"}
        names = names_of(algorithm for name in backends for algorithm in backend(name).ALGORITHMS)
        if options.algorithm not in names:
            raise ArgumentError(f"enable: algorithm must be one of {', '.join(names)}, got {options.algorithm!r}")


def _channels_last(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> bool:
    """The layout in which PyTorch's own kernel would answer; compiled graphs rely on it."""
    if weight.ndim == 3 and not input.is_contiguous():
        input = input.new_empty(input.shape)  # PyTorch would copy it
    kernel = torch._C._select_conv_backend(input, weight, bias, *geometry)  # type: ignore[attr-defined]
    if weight.ndim == 3:
        input, weight = input.unsqueeze(2), weight.unsqueeze(2)
    return torch._C._conv_determine_backend_memory_format(input, weight, kernel) != torch.contiguous_format


def _call(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> ConvCall | None:
    stride, padding, dilation, transposed, output_padding, groups = geometry
    rank = weight.ndim - 2
    if not 1 <= rank <= 3 or input.itemsize == 1:  # PyTorch has no float8 convolution to stand in for
        return None
    name = f"conv{'_transpose' if transposed else ''}{rank}d"
    try:
        extra = tuple(output_padding) if transposed else 0
        call = parse(name, rank, transposed, tuple(stride), tuple(padding), tuple(dilation), groups, extra)
        return call._replace(channels_last=_channels_last(input, weight, bias, *geometry))
    except (Error, RuntimeError):  # PyTorch's kernel raises its own error
        return None


def forward(*arguments: Any) -> ConvCall | None:
    """The call for the arguments of `aten::_convolution`, or None if they are not valid."""
    return _call(*arguments[:9])


def backward(grad: Tensor, input: Tensor, weight: Tensor, bias_sizes: Any, *arguments: Any) -> ConvCall | None:
    """The one call that gives all the gradients asked of `aten::convolution_backward`."""
    *geometry, mask = arguments
    wanted = tuple(name for name, asked in zip(GRADIENTS, mask) if asked)
    call = _call(input, weight, None, *geometry) if wanted else None
    return call and call._replace(wanted=wanted, input_shape=tuple(input.shape), weight_shape=tuple(weight.shape))


def gradients_to_come(*tensors: Tensor | None) -> list[str]:
    """Of a forward pass on this input, weight and bias."""
    needed = (tensor is not None and tensor.requires_grad for tensor in tensors)
    return list(compress(GRADIENTS, needed)) if torch.is_grad_enabled() else []


def program(call: ConvCall, operands: Sequence[Tensor | None], options: Options) -> Program | None:
    """None for a type or shapes that we do not serve. A valid call that cannot be planned is an error."""
    like = next(tensor for tensor in operands if tensor is not None)
    options = options._replace(precision=options.precision or tensors.precision(like, gemm=False))
    if like.is_cuda:  # `backend` says where host tensors go
        options = options._replace(backend=None)
    if like.is_cpu:
        options = options._replace(threads=options.threads or torch.get_num_threads())
    specs = [None if tensor is None else tensors.spec(tensor) for tensor in operands]
    try:
        return Program(call, specs, options)
    except Error:
        try:
            call.resolve(specs)
        except Error:
            return None
        raise
