"""What the check before first use has shown of a set of kernels on one kind of GPU, kept beside them in the cache."""

import contextlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from ..backends.cuda.jit import compiler
from ..caches import digest
from ..settings import cache_folder

_known: dict[Path, str] = {}


def kernels_of(launches: Iterable[Any], gpu: Any) -> frozenset[str]:
    return frozenset(compiler.identity(launch, gpu.sm) for launch in launches)


def _record(gpu: Any, kernels: Collection[str]) -> Path:
    return cache_folder() / "cuda" / f"{digest((sorted(kernels), gpu.name, gpu.multiprocessors))}.verdict"


def find(gpu: Any, kernels: Collection[str]) -> str | None:
    """Why they must not be used; an empty text if they have passed; None if that is not known."""
    if (path := _record(gpu, kernels)) not in _known:
        with contextlib.suppress(OSError, ValueError):
            if (text := path.read_text()).endswith("\n"):  # not cut short
                _known[path] = text.strip()
    return _known.get(path)


def store(gpu: Any, kernels: Collection[str], fault: str, lasting: bool = True) -> None:
    """Unless it is `lasting`, for this process only."""
    _known[path := _record(gpu, kernels)] = fault
    with contextlib.suppress(OSError):
        if lasting:
            path.write_text(fault + "\n")
