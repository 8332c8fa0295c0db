"""Places a schedule's temporaries in one workspace, reusing the room of those that are dead."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from ..problem import Buffer, round_up

GRAIN = 256  # bytes between the starts of temporaries


class Step(Protocol):
    """One kernel launch; `str(step)` describes it in a line."""

    @property
    def reads(self) -> Collection[Buffer]: ...

    @property
    def writes(self) -> Collection[Buffer]: ...


class Layout(NamedTuple):
    offsets: dict[Buffer, int]
    nbytes: int


def lay_out(steps: Sequence[Step], skip: Collection[Buffer] = ()) -> Layout:
    """First fit, in the order of first use."""
    lives: dict[Buffer, list[int]] = {}
    for i, step in enumerate(steps):
        for buffer in (*step.reads, *step.writes):
            if buffer.nbytes is not None and buffer not in skip:
                lives.setdefault(buffer, [i, i])[1] = i
    offsets, total = {}, 0
    taken: list[tuple[int, int, int]] = []
    for buffer, (first, last) in lives.items():
        taken = sorted(block for block in taken if block[2] >= first)
        start, size = 0, buffer.nbytes or 0
        for begin, end, _ in taken:
            if start + size > begin:
                start = max(start, round_up(end, GRAIN))
        offsets[buffer], total = start, max(total, start + size)
        taken.append((start, start + size, last))
    return Layout(offsets, total)


def hoist(steps: Sequence[Step], constants: Collection[Buffer]) -> tuple[list[Step], list[Step]]:
    """Split off the steps that only turn `constants` into temporaries, so that they can run once."""
    varying = {b for step in steps for b in (*step.reads, *step.writes) if b.nbytes is None and b not in constants}
    while True:
        each_call = [step for step in steps if not varying.isdisjoint((*step.reads, *step.writes))]
        written = {b for step in each_call for b in step.writes}
        if written <= varying:
            chosen = set(map(id, each_call))
            return [step for step in steps if id(step) not in chosen], each_call
        varying |= written
