"""The layer list through WebGPU, CuPy and JAX. Each row is checked and timed in a process that may be lost."""

import contextlib
import importlib
from collections.abc import Iterable, Sequence
from typing import Any

from ..verification.isolation import Failed
from . import measuring
from .cases import Case, Setup
from .results import Row
from .suite import Suite


def _in_worker(through: str, function: str, *arguments: Any) -> Any:
    """Only the measuring process loads the library."""
    return getattr(importlib.import_module(f".through_{through}", __package__), function)(*arguments)


class Interface(Suite):
    """`through` names a module beside this one, whose `measure` gives the fields of a row."""

    def __init__(self, through: str, setup: Setup, timeout: float, reused: Iterable[Row] = ()) -> None:
        super().__init__(setup, timeout, reused)
        self.through = through

    def call(self, function: str, *arguments: Any, timeout: float | None = None) -> Any:
        return self.worker.call(_in_worker, self.through, function, *arguments, self.setup, timeout=timeout)

    def start(self) -> None:
        self.device, self.peer = self.call("describe")

    def plan(self, cases: Sequence[Case]) -> list[Case]:
        if self.through != "webgpu":
            return super().plan(cases)
        settled = [self.worker.call(measuring.settled, case, self.setup) for case in cases]
        with contextlib.suppress(Failed):  # each row compiles what it lacks, and the one at fault says why
            self.call("compile_all", settled, timeout=self.timeout + len(cases))
        return settled

    def _peer(self, case: Case) -> None:
        """The module times it along with ours."""

    def _ours(self, case: Case, row: Row) -> Row:
        both = row.peer_us is None
        return row._replace(**self.call("measure", case, both, timeout=self.timeout * (2 if both else 1)))
