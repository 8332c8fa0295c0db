"""Runs a compiled worker on several threads at once, and keeps their scratch memory."""

import contextlib
import ctypes
import os
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...problem import round_up
from ...settings import IMPORTING_PROCESS
from .host import cores

Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # calls release the GIL
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
POOL_WORTH = 100  # microseconds of work that repay waking one of our own threads
_kept = threading.local()


def scratch(nbytes: int) -> int:
    """The address of page-aligned memory that belongs to the calling thread and is reused by its next launch."""
    if getattr(_kept, "nbytes", -1) < nbytes:
        _kept.memory = np.zeros(nbytes + 4096, np.uint8)
        _kept.nbytes, _kept.address = nbytes, round_up(_kept.memory.ctypes.data, 4096)
    return _kept.address


def allowed() -> int:
    """PyTorch's thread count, where the program uses PyTorch."""
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch else cores()


def _forked() -> bool:
    """gVisor leaves the kernel's flag clear. A child's auxiliary vector, full of random addresses, is its parent's."""
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    if flags & _FORKED_WITHOUT_EXEC or os.getpid() != IMPORTING_PROCESS:
        return True
    try:
        return Path("/proc/self/auxv").read_bytes() == Path(f"/proc/{os.getppid()}/auxv").read_bytes()
    except OSError:  # the parent is another user's, or outside the container
        return False


class _OpenMp(NamedTuple):
    parallel: Any
    thread_number: int


@cache
def _openmp(pid: int) -> _OpenMp | None:
    """PyTorch's OpenMP entry points. Its threads spin between operators, and would take the cores of any others.

    A forked child inherits OpenMP's record of those threads but not the threads, and would wait for them for ever.
    """
    if sys.platform != "linux" or _forked():
        return None
    library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
    if not hasattr(library, "GOMP_parallel"):
        return None
    return _OpenMp(library.GOMP_parallel, ctypes.cast(library.omp_get_thread_num, ctypes.c_void_p).value or 0)


def _team() -> _OpenMp | None:
    return _openmp(os.getpid()) if "torch" in sys.modules else None


def numbering() -> int:
    """The address of a C function that numbers the threads of `together`, or zero if there is none."""
    return team.thread_number if (team := _team()) else 0


@cache
def pool(pid: int) -> ThreadPoolExecutor:
    """One for each process, so that a forked child starts its own."""
    return ThreadPoolExecutor(os.cpu_count(), "convolt")


def together(worker: Any, frame: int, count: int, microseconds: float) -> None:
    """Call `worker(frame)` on this thread and others, of which it uses `count` at most, and wait for them all."""
    if team := _team():  # a smaller one than PyTorch's would end the spare threads
        team.parallel(worker, ctypes.c_void_p(frame), max(count, allowed()), 0)
        return
    helpers: list[Future[None]] = []
    try:
        with contextlib.suppress(RuntimeError):  # no thread can start, as at exit: this one takes every task
            for _ in range(min(count, int(microseconds / POOL_WORTH)) - 1):
                helpers.append(pool(os.getpid()).submit(worker, frame))
        worker(frame)
        wait(helpers)
    except BaseException:  # even on Ctrl-C, the caller's memory must outlive the helpers' work
        wait(helpers)
        raise


def wait(helpers: list[Future[None]]) -> None:
    for helper in helpers:
        if not helper.cancel():
            helper.result()
