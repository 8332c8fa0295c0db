"""The WebGPU back end's step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from ...problem import Buffer
from ...problem.iteration_space import IterationSpace
from .code import Code


@dataclass(frozen=True)
class Dispatch:
    """`workgroups` of one shader, whose text is written only when it is needed."""

    name: str
    space: IterationSpace
    workgroups: int
    write: Callable[[], Code]

    @cached_property
    def code(self) -> Code:
        return self.write()

    @property
    def reads(self) -> list[Buffer]:
        return [access.view.buffer for access in self.space.accesses[1:]]

    @property
    def writes(self) -> list[Buffer]:
        return [self.space.result.view.buffer]

    def __str__(self) -> str:
        reads = ", ".join(sorted({buffer.name for buffer in self.reads}))
        return f"{self.name}: {reads or 'nothing'} -> {self.writes[0].name}; {self.workgroups} workgroups"
