"""The modes in which a network runs, and the row that each gives."""

from pathlib import Path
from typing import NamedTuple

from .. import tables

THEIRS = ("eager", "compile")
OURS = ("enable", "fuse", "frozen", "enable+compile")
MODES = THEIRS + OURS
REUSED = "reused from an earlier run"


class NetworkRow(NamedTuple):
    """`status` is "ok", "wrong", "failed" or "timeout", and `note` says why.

    `distance` and `grad_distance` are relative L2 distances from the run that `reference` names. `kernels` lists those
    that took longest, each with its milliseconds and launches.
    """

    model: str
    mode: str
    layout: str
    ms: float | None = None
    gpu_ms: float | None = None
    peak_gib: float | None = None
    first_call_s: float | None = None
    distance: float | None = None
    grad_distance: float | None = None
    launches: float | None = None
    status: str = "ok"
    use: str = ""
    dtype: str = ""
    precision: str = ""
    shape: str = ""
    reference: str = "eager"
    device: str = ""
    peer: str = ""
    note: str = ""
    kernels: str = ""

    @property
    def work(self) -> tuple[str, ...]:
        """Rows that agree in this can be compared."""
        return self.model, self.dtype, self.precision, self.shape

    @property
    def key(self) -> tuple[str, ...]:
        return *self.work, self.mode, self.layout


# Version 0.1.0 wrote only the needed columns and these two; the defaults above describe its rows.
TABLE = tables.Format(
    NetworkRow,
    needed=("model", "mode", "layout", "ms"),
    former={"peak gib": "peak_gib", "output differs by": "distance"},
    number="{:.5g}",
)


def is_table(path: Path) -> bool:
    return {"model", "mode"} <= set(tables.load(path).header)
