"""The CPU back end: vector kernels traced from Python and compiled by LLVM. docs/cpu.md has the design."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from ...planning.rewrites import REWRITES
from .depthwise import DEPTHWISE
from .fir import FIR
from .gather import GATHER
from .gemm import GEMM
from .host import Host, cores, native
from .implicit_gemm import IMPLICIT_GEMM
from .jit.compiler import assembly
from .launch import Launch, routines
from .launch import load_steps as load
from .thin import THIN
from .winograd import WINOGRAD

__all__ = ["ALGORITHMS", "device", "load", "seconds", "source"]

ALGORITHMS = (*REWRITES, GATHER, GEMM, IMPLICIT_GEMM, DEPTHWISE, WINOGRAD, *THIN, FIR)


def device(place: str | None, target: str | None, threads: int | None) -> Host:
    return Host(native(), min(threads or cores(), cores()), asked=threads is not None)


def source(steps: Sequence[Launch], device: Host) -> str:
    return "\n".join(assembly(routine, device.isa) for routine in routines(steps))


def seconds(run: Callable[[], Any], device: Host, stream: int) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
