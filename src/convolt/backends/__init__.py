"""What a back end provides, and how it is found."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Protocol

from ..errors import MissingExtraError
from ..planning import Algorithm
from ..problem import Buffer

Slots = Mapping[Buffer, tuple[int, int]]
"""For each buffer, which of a run's addresses it lies at, and how many bytes past it."""

Runner = Callable[[Sequence[int], int], None]
"""Runs loaded steps, given the addresses and a stream."""


class Backend(Protocol):
    """What each package beside this file provides."""

    ALGORITHMS: Sequence[Algorithm]

    def device(self, place: str | None, target: str | None, threads: int | None) -> Any:
        """The hashable description of the device that serves arrays at `place` ("cpu", "cuda:0"), or of `target`."""

    def load(self, steps: Sequence[Any], slots: Slots, device: Any) -> Runner:
        """Compile what is not cached and prepare the launches. The runner may be called from several threads."""

    def source(self, steps: Sequence[Any], device: Any) -> str:
        """The text of the steps' kernels: PTX, assembly or WGSL."""

    def seconds(self, run: Callable[[], Any], device: Any, stream: int) -> float:
        """The device's time for one call of `run`."""


@cache
def backend(name: str) -> Backend:
    try:
        module: Any = importlib.import_module(f".{name}", __name__)
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("convolt"):
            raise
        raise MissingExtraError(f"the {name} back end", name) from error
    return module
