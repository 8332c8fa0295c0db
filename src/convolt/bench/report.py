"""Scores, tables and a chart from measured rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple, TypeVar

from rich import box
from rich.console import Console
from rich.table import Table

from ..planning import Schedule
from .results import Row

T = TypeVar("T")
WORST_ROWS, LISTED_FAILURES = 10, 30


class Contest(NamedTuple):
    """One pass of one layer: each side's time in its faster layout, and our row that set it."""

    peer_us: float
    convolt_us: float
    row: Row

    @property
    def speedup(self) -> float:
        return self.peer_us / self.convolt_us


def grouped(rows: Iterable[T], key: Callable[[T], object]) -> dict[object, list[T]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def contests(rows: Iterable[Row], layout: str | None = None) -> list[Contest]:
    """A wrong or failed row gives us no time, but its peer's time still counts."""
    found = []
    chosen = (row for row in rows if layout in (None, row.layout))
    for group in grouped(chosen, lambda row: row._replace(layout="").key).values():
        if right := [(row.convolt_us, row) for row in group if row.speedup and row.convolt_us]:
            found.append(Contest(min(row.peer_us for row in group if row.peer_us), *min(right, key=lambda r: r[0])))
    return found


def _alike(rows: Iterable[Row]) -> list[Contest]:
    """Each row against the peer in the same layout, where no loss can hide behind the other layout."""
    return [contest for row in rows for contest in contests([row])]


def score(rows: Iterable[Row], layout: str | None = None) -> float | None:
    """The geometric mean of the peer's time over ours: in one layout, or each side in its faster one."""
    found = contests(rows, layout)
    return geometric_mean(contest.speedup for contest in found) if found else None


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def tiles(schedule: Schedule) -> str:
    return " ".join(f"{name}={value}" for name, value in schedule.tiles.items())


def table(*headers: str, words: int = 1) -> Table:
    """The first `words` columns hold text and the others numbers."""
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for i, header in enumerate(headers):
        made.add_column(header, justify="left" if i < words else "right", overflow="fold")
    return made


def _layouts(rows: Iterable[Row]) -> list[str]:
    """The layouts that get a score of their own."""
    return ["first", "last"] if any(row.layout == "last" for row in rows) else []


def _by_family(rows: Sequence[Row]) -> Table:
    layouts, floored = _layouts(rows), any(row.floor_us for row in rows)
    totals = "worst", "peer ms", "ours ms", "in total"
    made = table("family", "rows", "best" if layouts else "mean", *layouts, *totals, *["over floor"] * floored)
    passes = grouped(rows, lambda row: f"all {row.direction}")
    sections: list[dict[object, list[Row]]] = [
        grouped(rows, lambda row: row.family),
        passes if len(passes) > 1 else {},
        {"all": list(rows)},
    ]
    for section in sections:
        for name, group in section.items():
            cells = [str(name), str(len(group)), *(times(score(group, layout)) for layout in (None, *layouts))]
            if found := contests(group):
                peer, ours = sum(c.peer_us for c in found), sum(c.convolt_us for c in found)
                cells += times(min(c.speedup for c in _alike(group))), f"{peer / 1e3:.2f}", f"{ours / 1e3:.2f}"
                cells.append(times(peer / ours))
                if floors := [c.convolt_us / c.row.floor_us for c in found if c.row.floor_us]:
                    cells.append(times(geometric_mean(floors)))
            made.add_row(*cells)
        made.add_section()
    return made


def _worst(rows: Sequence[Row]) -> Table:
    made = table("weakest rows", "pass", "layout", "algorithm", "peer us", "ours us", "speed-up", words=4)
    for c in sorted(_alike(rows), key=lambda contest: contest.speedup)[:WORST_ROWS]:
        words = c.row.name, c.row.direction, c.row.layout, c.row.algorithm
        made.add_row(*words, f"{c.peer_us:.1f}", f"{c.convolt_us:.1f}", times(c.speedup))
    return made


def line(row: Row) -> str:
    """One row, as it is measured."""
    start = f"{row.name:<20} {row.direction:<5} {row.layout:<5}"
    if row.speedup is None:
        return f"{start} {row.status.upper()} {row.algorithm}: {row.note}"
    return f"{start} {row.peer_us:10.1f} {row.convolt_us:10.1f} us {times(row.speedup):>7}  {row.algorithm}"


def heading(rows: Sequence[Row]) -> str:
    def distinct(texts: Iterable[str]) -> str:
        return ", ".join(dict.fromkeys(texts))

    types = distinct(
        row.dtype + f" ({row.precision})" * (row.dtype == "float32" or row.precision == "fastest") for row in rows
    )
    return f"{distinct(row.device for row in rows)}; {types}; beside {distinct(row.peer for row in rows)}"


def show(console: Console, rows: Sequence[Row]) -> None:
    bad = [row for row in rows if row.speedup is None]
    console.print(f"\n{heading(rows)}", _by_family(rows), _worst(rows), sep="\n")
    for row in bad[:LISTED_FAILURES]:
        console.print(line(row), soft_wrap=True)
    if bad:
        console.print(f"{len(bad)} of {len(rows)} rows are wrong or failed. The scores leave them out.")
    else:
        console.print(f"All {len(rows)} rows are right.")
    if _layouts(rows):
        console.print(f"best  {times(score(rows))}  (each side in its faster layout)")
        console.print(f"first {times(score(rows, 'first'))}  (both channels-first)")
    else:
        for dtype, group in grouped(rows, lambda row: row.dtype).items():
            console.print(f"{dtype}: {times(score(group))}")


def chart(path: Path, rows: Sequence[Row]) -> None:
    """A dot for each pass of each layer and a bar for each family's geometric mean, on a logarithmic axis."""
    from matplotlib.figure import Figure

    families = {name: group for name, group in grouped(rows, lambda row: row.family).items() if score(group)}
    figure = Figure(figsize=(8, 1.6 + 0.45 * len(families)), layout="constrained")
    axes = figure.subplots()
    for y, group in enumerate(families.values()):
        mean, ratios = score(group) or 1, [contest.speedup for contest in contests(group)]
        axes.barh(y, mean - 1, left=1, color="#9ecae1")
        axes.scatter(ratios, [y] * len(ratios), s=12, color="#08519c", zorder=2)
    labels = [f"{name}  {times(score(group))}" for name, group in families.items()]
    axes.set_yticks(range(len(families)), labels, parse_math=False)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.3g}x")
    axes.set_xlabel("speed-up" + ", each side in its faster layout" * bool(_layouts(rows)))
    axes.set_title(heading(rows), fontsize=9, wrap=True, parse_math=False)
    figure.savefig(path, dpi=150)
