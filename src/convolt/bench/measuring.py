"""Checks and times one row. This runs in a process of its own, the only one that holds tensors."""

import itertools
import os
import platform
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import convolt

from ..errors import DeviceError
from ..problem import Spec
from ..torch import aten
from ..verification import sampling
from . import timing
from .cases import Case, Layer, Product, Setup
from .timing import Side

_seeds = itertools.count()


class Measured(NamedTuple):
    convolt_us: float
    peer_us: float | None
    fault: str


def probe() -> None:
    """Raises if a kernel has spoiled the CUDA context."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def keep_our_kernels() -> None:
    """They are what is measured, so `enable()` must hand no layer to PyTorch for being faster."""
    os.environ["CONVOLT_MEASURED"] = "1"


def configure(setup: Setup, autotune: bool = True) -> None:
    keep_our_kernels()
    backends: Any = torch.backends
    backends.cudnn.benchmark = autotune
    if setup.place == "cuda":
        mode = "ieee" if setup.precision == "full" else "tf32"
        backends.cudnn.conv.fp32_precision = backends.cuda.matmul.fp32_precision = mode
    if setup.threads:
        torch.set_num_threads(setup.threads)


def describe(setup: Setup) -> tuple[str, str]:
    """The device and the peer, in words."""
    configure(setup)
    if setup.place == "cuda":
        if not torch.cuda.is_available():
            raise DeviceError(f"PyTorch {torch.__version__} sees no CUDA GPU; pass --device cpu")
        library = "cuBLAS" if setup.suite == "gemm" else f"cuDNN {torch.backends.cudnn.version()}"
        return torch.cuda.get_device_name(), f"{library} in PyTorch {torch.__version__}"
    threads = torch.get_num_threads()
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {threads} thread{'s' * (threads > 1)}"
    if setup.suite == "filters":
        import scipy

        return cpu, f"SciPy {scipy.__version__}"
    return cpu, f"NumPy {np.__version__}" if setup.suite == "gemm" else f"PyTorch {torch.__version__}"


def settled(case: Case, setup: Setup) -> Case:
    """The case with the layout in which PyTorch answers it."""
    if setup.suite != "layers":
        return case
    dtype, specs = getattr(torch, case.dtype), [spec for spec in case.specs()[:2] if spec]
    x, w = (torch.empty_strided(spec.shape, spec.strides, dtype=dtype, device=setup.place) for spec in specs)
    call = aten.forward(x, w, None, *case.layer.geometry)
    return case._replace(output_last=bool(call and call.channels_last))


def random_operands(specs: Sequence[Spec | None], place: str) -> list[Any]:
    """New values every time, so that memory left from an earlier call cannot pass for a result."""
    torch.manual_seed(next(_seeds))

    def filled(spec: Spec) -> torch.Tensor:
        dtype = getattr(torch, spec.dtype)
        drawn = torch.bfloat16 if dtype.itemsize == 1 else dtype
        return torch.empty_strided(spec.shape, spec.strides, dtype=drawn, device=place).normal_().to(dtype)

    return [spec and filled(spec) for spec in specs]


def through_torch(case: Case, setup: Setup, x: Any, w: Any, dy: Any) -> list[Side]:
    geometry, wanted = case.layer.geometry, [case.direction == "dgrad", case.direction == "wgrad", False]

    def run() -> torch.Tensor:
        if dy is None:
            return torch.convolution(x, w, None, *geometry)
        return torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, wanted)[wanted.index(True)]

    return [Side(run, partial(convolt.torch.enable, **setup.options)), Side(run)]


def _product(product: Product, setup: Setup, a: Any, b: Any) -> list[Side]:
    if setup.place == "cpu":
        a, b = a.numpy(), b.numpy()
    left, right = a.T if product.trans_a else a, b.T if product.trans_b else b
    ours = partial(convolt.gemm, a, b, trans_a=product.trans_a, trans_b=product.trans_b)
    peer: Any = partial(np.matmul if setup.place == "cpu" else torch.matmul, left, right)
    if a.itemsize == 1:
        scale = torch.ones((), device=a.device)
        ours = partial(ours, alpha=scale)
        peer = partial(torch._scaled_mm, left, right, scale, scale, out_dtype=torch.bfloat16)
    return [Side(ours, partial(convolt.options, **setup.options)), Side(peer)]


def _filter(layer: Layer, setup: Setup, x: Any, w: Any) -> list[Side]:
    """SciPy's direct, FFT and overlap-add filters. The fastest of them is the peer."""
    from scipy import ndimage, signal

    x, w = x.numpy(), w.numpy()
    ours = partial(getattr(convolt, layer.call.name), x, w, padding=layer.padding)
    peers = [partial(ndimage.correlate, x[0, 0], w[0, 0], mode="constant")]
    peers += [partial(method, x[0, 0], np.flip(w[0, 0]), "same") for method in (signal.fftconvolve, signal.oaconvolve)]
    return [Side(ours, partial(convolt.options, **setup.options)), *map(Side, peers)]


def _sides(case: Case, setup: Setup, operands: Sequence[Any]) -> list[Side]:
    """Ours, then the peer's ways to compute the same."""
    if isinstance(case.subject, Product):
        return _product(case.subject, setup, *operands[:2])
    if setup.suite == "filters":
        return _filter(case.subject, setup, *operands[:2])
    return through_torch(case, setup, *operands[:3])


def time_peer(case: Case, setup: Setup) -> float:
    """The peer's GPU time, after it has autotuned."""
    configure(setup)
    peer_us = timing.on_gpu(_sides(case, setup, random_operands(case.specs(), setup.place))[1])
    if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0]:  # leave the next autotuning room to work in
        torch.cuda.empty_cache()
    return peer_us


def measure(case: Case, setup: Setup) -> Measured:
    """Check our result, then time it: on a GPU alone, on a CPU in turns with the peer."""
    configure(setup, autotune=False)
    operands = random_operands(case.specs(), setup.place)
    sides = _sides(case, setup, operands)
    served: list[Any] = []
    with convolt.torch.observe(served.append):
        got, other = (torch.as_tensor(side.once()) for side in sides[:2])
    if setup.suite == "layers" and (count := sum(not seen.handed_back for seen in served)) != 1:
        raise DeviceError(f"convolt served {count} of the two calls, expected its own only")
    fault = sampling.fault(case.call, operands, got, setup.precision, other.reshape(got.shape))
    del got, other
    if setup.place == "cuda":
        return Measured(timing.on_gpu(sides[0]), None, fault)
    ours, *peers = timing.in_turns(sides)
    return Measured(ours, min(peers), fault)
