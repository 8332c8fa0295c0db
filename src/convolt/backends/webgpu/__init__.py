"""The WebGPU back end: WGSL written from Python and run through wgpu, for any vendor's GPU."""

from collections.abc import Sequence

from ...arrays.adapter import Block
from ...planning.rewrites import REWRITES
from .device import Adapter, present
from .direct import DIRECT, GATHER
from .dispatch import Dispatch
from .runner import Runner as load
from .runner import seconds
from .tiled import GEMM, IMPLICIT_GEMM

__all__ = ["ALGORITHMS", "allocate", "device", "load", "seconds", "source"]

ALGORITHMS = (*REWRITES, IMPLICIT_GEMM, DIRECT, GEMM, GATHER)


def device(place: str | None, target: str | None, threads: int | None) -> Adapter:
    return present() if target is None else Adapter()


def allocate(adapter: Adapter, nbytes: int) -> Block:
    return Block(nbytes)


def source(steps: Sequence[Dispatch], adapter: Adapter) -> str:
    return "\n".join(dict.fromkeys(step.code.text() for step in steps))
