"""The options in force for a call, and where compiled kernels are kept."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from .errors import ArgumentError, ArgumentTypeError
from .problem.arguments import choice, flag, integer

IMPORTING_PROCESS = os.getpid()  # any other is a forked child

PRECISIONS = ("full", "fast", "fastest")


class Options(NamedTuple):
    """None means automatic. With `strict` off, an `algorithm` that cannot serve a call gives way to one that can.

    `frozen` tells the planner that the weights are packed once. Users set neither of those two.
    """

    precision: str | None = None
    algorithm: str | None = None
    backend: str | None = None
    workspace_limit: int | None = None
    threads: int | None = None
    tune: bool = False
    strict: bool = True
    frozen: bool = False

    def updated(self, **changes: Any) -> "Options":
        """These options with the user's changes, validated."""
        return self._replace(**{name: _checked(name, value) for name, value in changes.items()})


def _checked(name: str, value: Any) -> Any:
    if name not in (known := Options._fields[:-2]):
        raise ArgumentTypeError(f"options: unknown option {name!r}; expected one of {', '.join(known)}")
    if name == "tune":
        return flag("options", name, value)
    if value is None:
        return None
    if name == "precision":
        return choice("options", name, value, PRECISIONS)
    if name == "backend":
        return choice("options", name, value, ("cuda", "cpu", "webgpu"))
    if name == "algorithm":
        if not isinstance(value, str):
            raise ArgumentError(f"options: algorithm must be a name such as 'implicit_gemm', got {value!r}")
        return value.strip().lower().replace("-", "_")
    return integer("options", name, value, least=int(name == "threads"), most=2**63 - 1)


_options = ContextVar("convolt.options", default=Options())  # noqa: B039 (immutable)
current = _options.get
before_blocks: list[Callable[[], None]] = []  # the package's `__init__` hands these in


@contextmanager
def using(chosen: Options) -> Iterator[None]:
    """Put exactly these options in force."""
    token = _options.set(chosen)
    try:
        yield
    finally:
        _options.reset(token)


def options(**changes: Any) -> AbstractContextManager[None]:
    """Change options for the calls inside a `with` block, and for their backward passes.

    precision: for float32, "full" or "fast" (TF32 on a GPU, Winograd on a CPU). "fastest" adds Winograd on
        a GPU's tensor cores, for 16-bit types too.
    algorithm: the name of the algorithm to run, as `plan(...).algorithm` gives it.
    backend: "cuda", "cpu" or "webgpu"; by default, where the arrays are.
    workspace_limit: the most bytes of scratch memory a call may take.
    threads: the most CPU threads a call may use.
    tune: time the candidates once and save the winner for later runs.
    """
    for prepare in before_blocks:
        prepare()
    return using(current().updated(**changes))


def cache_folder() -> Path:
    """The per-user folder of compiled kernels; CONVOLT_CACHE overrides it."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("CONVOLT_CACHE") or caches / "convolt")
