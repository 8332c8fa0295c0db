"""The host's side of `tally`: which drains can keep one, what that costs, and where its pieces go."""

from dataclasses import replace
from typing import Any

from ....planning import Schedule
from ....problem import View, cdiv, temporary
from ..jit.launch import Written
from .drain import Drain
from .tally import Ledger

NAME = "statistics"
CLOCKS = 3.5  # that a tally adds to `Drain.clocks`
MICROSECONDS = 1.0  # to write a megabyte of pieces and read it again


def tallying(drain: Drain) -> Drain | None:
    return replace(drain, tallies=True, clocks=drain.clocks + CLOCKS) if drain.staged and not drain.across else None


def registers(drain: Drain, columns: int) -> int:
    return 4 + 4 * cdiv(columns, drain.chunk) if drain.tallies else 0


def pieces(drain: Drain, channels: int, sets: int, entries: int) -> View:
    """Room for this many `entries` of warpgroups in each set."""
    return temporary(NAME, (channels, sets, entries * 256 // drain.chunk, 4), "float32")


def cost(pieces: View) -> float:
    return MICROSECONDS * pieces.nbytes / 1e6 if pieces.size < 2**31 else float("inf")


def ledger(pieces: View) -> Ledger:
    return Ledger(Written(pieces), pieces.shape[0], pieces.shape[1] * pieces.shape[2])


def pieces_of(schedule: Schedule) -> View:
    """What the one kernel of a schedule that tallies leaves for the normalisation."""
    steps: Any = schedule.steps
    written = (value for step in steps for value in step.flat.passed if isinstance(value, Written))
    return next(value.view for value in written if value.view.buffer.name == NAME)
