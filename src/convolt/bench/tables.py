"""CSV files of measured rows. People open them in spreadsheets and add to them, so we only ever append."""

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ArgumentError

_FORMULA = ("=", "+", "-", "@", "'")  # a spreadsheet would not show text that starts so
_NEXT = "the next row"


class Sheet(NamedTuple):
    """`records` holds the cells below the header, by line. `ending` is what the file lacks before another row."""

    header: list[str]
    delimiter: str = ","
    records: Sequence[tuple[int, list[str]]] = ()
    ending: str = ""


def load(path: Path) -> Sheet:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ArgumentError(f'{path} is not UTF-8 text; in a spreadsheet, save it as "CSV UTF-8"') from None
    ending = "" if text.endswith(("\n", "\r")) or not text else "\r\n"
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text + ending + _NEXT, newline=""), delimiter=delimiter)
    try:
        *records, (_, last) = [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except csv.Error as error:
        raise ArgumentError(f"{path}, line {reader.line_num}: {error}") from None
    if last != [_NEXT]:  # the file was cut inside quotes, which would swallow all that follows
        ending = '"\r\n'
    header = [name.strip().lower() for name in records[0][1]] if records else []
    return Sheet(header, delimiter, records[1:], ending)


@dataclass(frozen=True)
class Format:
    """`row` is a named tuple of texts and optional floats, with a `key` that says what was measured.

    A file may lack all but the `needed` columns. `renamed` maps a field to its column, and `former` a column that we
    no longer write to its field.
    """

    row: Any
    needed: Sequence[str] | None = None
    renamed: Mapping[str, str] = field(default_factory=dict)
    former: Mapping[str, str] = field(default_factory=dict)
    number: str = "{:.2f}"

    @property
    def columns(self) -> dict[str, str]:
        return {self.renamed.get(name, name): name for name in self.row._fields}

    def _places(self, path: Path, sheet: Sheet, needed: Iterable[str]) -> dict[str, int]:
        """Where each field stands. Any other column is the user's."""
        if missing := [column for column in needed if column not in sheet.header]:
            raise ArgumentError(f"{path} has no column {missing[0]!r} in its first line; expected this benchmark's CSV")
        known = {**self.former, **self.columns}
        if twice := [column for column in known if sheet.header.count(column) > 1]:
            raise ArgumentError(f"{path} has two columns called {twice[0]!r}; rename the one that was added")
        return {known[column]: i for i, column in enumerate(sheet.header) if column in known}

    def _value(self, name: str, cell: str, sheet: Sheet) -> str | float | None:
        if self.row.__annotations__[name] is str:
            return cell.strip().removeprefix("'")
        if cell.strip() in ("", "-"):
            return None
        # A spreadsheet that separates by semicolons writes decimal commas.
        number = float(cell.replace(",", ".") if sheet.delimiter == ";" else cell)
        return number if math.isfinite(number) else None

    def read(self, path: Path) -> list[Any]:
        """A line cut short is left out, and of two measurements the later one counts."""
        sheet, rows = load(path), {}
        places = self._places(path, sheet, self.needed or self.columns)
        for line, cells in sheet.records:
            if len(cells) <= max(places.values()) or not all(cells[places[name]] for name in self.row._fields[:3]):
                continue
            try:
                row = self.row(**{name: self._value(name, cells[i], sheet) for name, i in places.items()})
            except ValueError as error:
                raise ArgumentError(f"{path}, line {line}: {error}") from None
            rows[row.key] = row
        return list(rows.values())

    def _cell(self, value: str | float | None, sheet: Sheet) -> str:
        if isinstance(value, str):
            return f"'{value}" if value.startswith(_FORMULA) else value
        text = "" if value is None else self.number.format(value)
        return text.replace(".", ",") if sheet.delimiter == ";" else text

    def text(self, rows: Iterable[Any], below: Sheet | None = None) -> str:
        """A whole file; or what goes on `below` one, in its own order of columns and with its separator."""
        sheet, text = below or Sheet(list(self.columns)), io.StringIO()
        fields = [self.columns.get(column) for column in sheet.header]
        writer = csv.writer(text, delimiter=sheet.delimiter)
        writer.writerows([] if below else [sheet.header])
        writer.writerows([self._cell(getattr(row, name) if name else None, sheet) for name in fields] for row in rows)
        return sheet.ending + text.getvalue()

    def append(self, path: Path, rows: Iterable[Any] = ()) -> None:
        if sheet := load(path) if path.exists() and path.stat().st_size else None:
            self._places(path, sheet, self.columns)
        with path.open("a", newline="", encoding="utf-8") as file:
            file.write(self.text(rows, sheet))
