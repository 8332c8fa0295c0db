"""The row that a layer or a product gives."""

from typing import NamedTuple

from . import tables


class Row(NamedTuple):
    """`status` is "ok", "wrong" or "failed", and `note` says why. `estimate_us` is the planner's own."""

    family: str
    name: str
    direction: str
    layout: str
    dtype: str
    precision: str
    shape: str
    floor_us: float | None = None
    peer_us: float | None = None
    convolt_us: float | None = None
    estimate_us: float | None = None
    status: str = "failed"
    algorithm: str = ""
    category: str = ""
    tiles: str = ""
    kernels: str = ""
    device: str = ""
    peer: str = ""
    note: str = ""

    @property
    def key(self) -> tuple[str, ...]:
        """What was measured."""
        return self.name, self.direction, self.layout, self.dtype, self.precision, self.shape

    @property
    def speedup(self) -> float | None:
        return self.peer_us / self.convolt_us if self.status == "ok" and self.peer_us and self.convolt_us else None


TABLE = tables.Format(Row, renamed={"direction": "pass"})
