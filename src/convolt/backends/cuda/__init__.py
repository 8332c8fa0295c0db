"""The CUDA back end: Triton and Gluon kernels, launched through the driver."""

from collections.abc import Sequence

from . import driver
from .algorithms import ALGORITHMS
from .compiler import compiled, variant
from .device import Gpu, described
from .driver import seconds
from .hosted import Block as allocate
from .launch import Launch
from .runner import Runner as load

__all__ = ["ALGORITHMS", "allocate", "device", "load", "seconds", "source"]


def device(place: str | None, target: str | None, threads: int | None) -> Gpu:
    if target is not None:
        return described(target)
    return driver.present(int((place or "").partition(":")[2] or 0))


def source(steps: Sequence[Launch], gpu: Gpu) -> str:
    distinct = {variant(step, gpu.sm): step for step in steps}
    return "\n".join(compiled(step, gpu.sm).ptx for step in distinct.values())
