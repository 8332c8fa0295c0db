"""Which epilogue stores can take statistics, what that costs, and the workspace that their pieces go to."""

from dataclasses import replace
from typing import Any

from ....planning import Schedule
from ....problem import View, cdiv, temporary
from ..jit.launch import Written
from .costs import PIECES_MEGABYTE, STORE_CLOCKS
from .epilogue_kernel import StoreConfig
from .statistics_kernel import StatisticsWorkspace

NAME = "statistics"


def with_statistics(store: StoreConfig) -> StoreConfig | None:
    if not store.staged or store.m_major:
        return None
    return replace(store, statistics=True, clocks=store.clocks + STORE_CLOCKS.statistics)


def registers(store: StoreConfig, block_n: int) -> int:
    """The count with its `Rows`, and four for each chunk."""
    return 4 + 4 * cdiv(block_n, store.chunk_n) if store.statistics else 0


def pieces(store: StoreConfig, channels: int, sets: int, entries: int) -> View:
    """Room for this many `entries` of warpgroups in each set. A warpgroup's 128 threads hold two columns each."""
    return temporary(NAME, (channels, sets, entries * 256 // store.chunk_n, 4), "float32")


def cost(pieces: View) -> float:
    return PIECES_MEGABYTE * pieces.nbytes / 1e6 if pieces.size < 2**31 else float("inf")


def workspace(pieces: View) -> StatisticsWorkspace:
    return StatisticsWorkspace(Written(pieces), pieces.shape[0], pieces.shape[1] * pieces.shape[2])


def pieces_of(schedule: Schedule) -> View:
    """What the one kernel of a schedule that takes statistics leaves for the normalisation."""
    steps: Any = schedule.steps
    written = (value for step in steps for value in step.flat.passed if isinstance(value, Written))
    return next(value.view for value in written if value.view.buffer.name == NAME)
