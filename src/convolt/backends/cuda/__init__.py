"""The CUDA back end: Triton and Gluon kernels, launched through the driver."""

import os
from collections.abc import Sequence

import triton

from .algorithms import ALGORITHMS
from .device import Gpu, described
from .jit import driver
from .jit.assembler import assembler
from .jit.compiler import compiled, is_cold, variant
from .jit.device_buffer import DeviceBuffer as allocate
from .jit.launch import Launch
from .jit.runner import join, load
from .jit.timing import seconds

__all__ = [
    "ALGORITHMS",
    "allocate",
    "device",
    "is_cold",
    "join",
    "load",
    "seconds",
    "source",
    "unmeasured",
    "unverified",
]
VERIFIED = {(90, "3.6", "12.8")}  # the architectures, and the versions of Triton and ptxas, on which the tests have run


def device(place: str | None, target: str | None, threads: int | None) -> Gpu:
    if target is not None:
        return described(target)
    return driver.present(int((place or "").partition(":")[2] or 0))


def unverified(gpu: Gpu) -> bool:
    """Whether kernels are checked before their first use. CONVOLT_FIRST_USE_CHECK, 0 or 1, overrides that."""
    known = (gpu.sm, ".".join(triton.__version__.split(".")[:2]), assembler(gpu.sm).release) in VERIFIED
    return gpu.ordinal is not None and os.environ.get("CONVOLT_FIRST_USE_CHECK", str(int(not known))) != "0"


def unmeasured(gpu: Gpu) -> bool:
    """Whether `enable()` races our plans against PyTorch's kernels. CONVOLT_MEASURED, 0 or 1, overrides that."""
    return gpu.ordinal is not None and os.environ.get("CONVOLT_MEASURED", str(int("H100" in gpu.name))) == "0"


def source(steps: Sequence[Launch], gpu: Gpu) -> str:
    distinct = {variant(step, gpu.sm): step for step in steps}
    return "\n".join(compiled(step, gpu.sm).ptx for step in distinct.values())
