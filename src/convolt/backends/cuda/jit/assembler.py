"""Which ptxas assembles the kernels. A driver loads the output of any ptxas of its own major CUDA version, or older."""

import os
import re
import subprocess
from functools import cache
from typing import NamedTuple

from cuda.bindings import driver as cu

from ....errors import DeviceError
from ..device import restriction
from . import hooks

FIRST_DRIVER = {12: 525, 13: 580}  # of each major CUDA version
INDUCTORS = "/torch/bin/ptxas"  # Inductor puts this in TRITON_PTXAS_PATH when it first compiles


class Assembler(NamedTuple):
    path: str
    version: str  # such as "12.8.93"
    machine: int | None = None  # the architecture to assemble for, if it is newer than that of the PTX

    @property
    def release(self) -> str:
        return self.version.rpartition(".")[0]

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0])

    def knows(self, sm: int) -> bool:
        return f"'sm_{sm}'" in _output(self.path, "--help")


@cache
def _output(path: str, flag: str) -> str:
    return subprocess.check_output([path, flag], text=True)


def _at(path: str) -> Assembler:
    return Assembler(path, re.findall(r"\bV(\d+\.\d+\.\d+)", _output(path, "--version"))[0])


@cache
def driver_major() -> int | None:
    """The driver's major CUDA version; None on a machine that has none. This does not start the driver."""
    try:
        return cu.cuDriverGetVersion()[1] // 1000
    except (RuntimeError, OSError, TypeError):
        return None


def _loadable(assembler: Assembler) -> bool:
    return assembler.major <= (driver_major() or assembler.major)


@cache
def _chosen(sm: int, *environment: str | None) -> Assembler:
    paths = sorted(hooks.tritons_ptxas(sm), key=lambda path: path.endswith(INDUCTORS))
    if _loadable(first := _at(paths[0])):
        return first
    others = map(_at, filter(os.path.exists, paths[1:]))
    return next((other for other in others if _loadable(other) and other.knows(sm)), first)


def assembler(sm: int) -> Assembler:
    """Triton's choice, which the user may set, unless the driver only takes another that comes with Triton.

    Inductor's comes last: it would give the same kernels two names, before and after a `torch.compile`.
    """
    found = _chosen(sm, os.environ.get("TRITON_PTXAS_PATH"), os.environ.get("TRITON_PTXAS_BLACKWELL_PATH"))
    return found._replace(machine=90) if (older := restriction()) and older.sm == sm else found


def require_loadable(sm: int) -> None:
    if not _loadable(found := assembler(sm)):
        needed = f"driver {FIRST_DRIVER[found.major]}" if found.major in FIRST_DRIVER else "a newer driver"
        variable = "TRITON_PTXAS_BLACKWELL_PATH" if sm >= 100 else "TRITON_PTXAS_PATH"
        raise DeviceError(
            f"kernels for sm_{sm} come from ptxas {found.version} ({found.path}) and need {needed}, but this "
            f"driver is for CUDA {driver_major()}. Upgrade it, or name an older ptxas in {variable}"
        )
