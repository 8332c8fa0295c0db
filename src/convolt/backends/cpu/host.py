"""The processor that kernels are planned and compiled for."""

import os
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from ...problem import ITEMSIZE


class Isa(NamedTuple):
    """An instruction set, in LLVM's words."""

    triple: str
    cpu: str
    features: str

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        return 16 if self.triple.startswith("x86") and self.vector_bytes < 64 else 32

    @property
    def converts_float16(self) -> bool:
        return self.has("f16c") or self.triple.startswith(("aarch64", "arm64"))

    @cache  # noqa: B019 (a process has one or two of these)
    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def lanes(self, dtype: str) -> int:
        return self.vector_bytes // ITEMSIZE[dtype]


class Host(NamedTuple):
    """Work is cut up for `threads` threads. Unless the user `asked` for them, PyTorch's count caps those that run."""

    isa: Isa
    threads: int
    asked: bool
    target: str = "cpu"


@cache
def native() -> Isa:
    return Isa(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
