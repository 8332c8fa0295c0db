"""A layer on CuPy arrays, beside convolt itself on PyTorch tensors in the same memory."""

from functools import partial
from typing import Any

import cupy
import ml_dtypes  # noqa: F401 (registers the type names)
import numpy as np
import torch

import convolt

from .. import autodiff
from . import latency, measuring, timing
from .cases import Case, Setup
from .timing import Side


def describe(setup: Setup) -> tuple[str, str]:
    return f"{measuring.describe(setup)[0]}, CuPy {cupy.__version__}", f"convolt on PyTorch {torch.__version__} tensors"


def _shared(tensor: torch.Tensor) -> cupy.ndarray:
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, tensor, tensor.device.index)
    dtype, strides = np.dtype(str(tensor.dtype).removeprefix("torch.")), [s * tensor.itemsize for s in tensor.stride()]
    return cupy.ndarray(tuple(tensor.shape), dtype, cupy.cuda.MemoryPointer(memory, 0), tuple(strides))


def measure(case: Case, time_peer: bool, setup: Setup) -> dict[str, Any]:
    """Both libraries work on the default stream, so PyTorch's events time either."""
    tensors = case.read(measuring.random_operands(case.specs(), setup.place))
    ours, peer = (
        Side(partial(autodiff.apply, case.call, arrays), partial(convolt.options, **setup.options))
        for arrays in ([None if tensor is None else _shared(tensor) for tensor in tensors], tensors)
    )
    got, expected = ours.once(), _shared(peer.once())
    same = bool((got.view(f"u{got.itemsize}") == expected.view(f"u{got.itemsize}")).all())
    found = {"convolt_us": timing.on_gpu(ours), "note": "" if same else "the bits differ from those with PyTorch"}
    cupy.get_default_memory_pool().free_all_blocks()
    return found | ({"peer_us": timing.on_gpu(peer)} if time_peer else {})


def small_call(layout: str, setup: Setup) -> float:
    """Microseconds of host time for one small 3x3 convolution."""
    shapes = (1, 32, 16, 16), (32, 32, 3, 3)
    specs = [convolt.Spec(shape, setup.dtype, channels_last=layout == "last") for shape in shapes]
    x, w = map(_shared, measuring.random_operands(specs, setup.place))
    run = partial(convolt.conv2d, x, w, None, 1, 1)
    return latency.host_us(Side(run, partial(convolt.options, **setup.options)))
