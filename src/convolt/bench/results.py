"""Measured rows, and the CSV files that hold them."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..errors import ArgumentError

_FORMULA = ("=", "+", "-", "@", "'")  # a spreadsheet would not show text that starts so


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


COLUMNS = ["pass" if field == "direction" else field for field in Row._fields]


def _cell(value: str | float | None) -> str:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_FORMULA) else value
    return "" if value is None else f"{value:.2f}"


def write(path: Path, rows: Iterable[Row], append: bool = False) -> None:
    with path.open("a" if append else "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([*([] if append else [COLUMNS]), *(map(_cell, row) for row in rows)])


def read(path: Path) -> list[Row]:
    """The rows of an earlier run. A line cut short is left out, and of two measurements the later one counts."""
    rows = {}
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        records = csv.DictReader(file)
        if missing := [column for column in COLUMNS if column not in (records.fieldnames or ())]:
            raise ArgumentError(f"{path} has no column {missing[0]!r}; expected a CSV file that convolt bench wrote")
        for record in records:
            if None in record.values() or not record["name"]:
                continue
            try:
                cells = [
                    (float(record[c]) if record[c] else None) if c.endswith("_us") else record[c].removeprefix("'")
                    for c in COLUMNS
                ]
            except ValueError as error:
                raise ArgumentError(f"{path}, line {records.line_num}: {error}") from None
            row = Row._make(cells)
            rows[row.key] = row
    return list(rows.values())
