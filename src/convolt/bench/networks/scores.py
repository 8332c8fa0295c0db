"""Ratios, tables and a chart from the rows of whole networks."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from rich.console import Console

from ..report import grouped, table, times
from .rows import MODES, REUSED, THEIRS, NetworkRow

# Sound modes differ from float32 by much the same; the floor allows for a float32 peer, which may not differ at all.
TIMES_AS_FAR, DISTANCE_FLOOR = 3, 2e-3
LABELS = {"eager": "eager PyTorch", "compile": "torch.compile"}


def _distances(row: NetworkRow) -> dict[str, float]:
    found = {"outputs": row.distance, "gradients": row.grad_distance}
    return {what: far for what, far in found.items() if far is not None and row.reference == "float32"}


def judged(rows: Sequence[NetworkRow]) -> list[NetworkRow]:
    """Marks a row of ours as wrong if it is much further from float32 than any of PyTorch's."""

    def verdict(row: NetworkRow) -> NetworkRow:
        peers = [_distances(r) for r in rows if r.work == row.work and r.mode in THEIRS and r.status == "ok"]
        for what, far in _distances(row).items():
            theirs = [peer[what] for peer in peers if what in peer]
            if theirs and far > max(TIMES_AS_FAR * max(theirs), DISTANCE_FLOOR):
                note = f"{what} are {far:.1e} from float32, and PyTorch's {max(theirs):.1e}"
                return row._replace(status="wrong", note=note)
        return row

    return list(map(verdict, rows))


def fastest(rows: Iterable[NetworkRow], modes: Sequence[str], clock: str = "ms") -> NetworkRow | None:
    timed = [row for row in rows if row.mode in modes and row.status == "ok" and getattr(row, clock)]
    return min(timed, key=lambda row: getattr(row, clock), default=None)


def ratio(rows: Sequence[NetworkRow], modes: Sequence[str], clock: str = "ms") -> float | None:
    """PyTorch's best time for one network over the best of `modes`, each in its faster layout."""
    theirs, ours = fastest(rows, THEIRS, clock), fastest(rows, modes, clock)
    return getattr(theirs, clock) / getattr(ours, clock) if theirs and ours else None


def _our_modes(rows: Iterable[NetworkRow]) -> list[str]:
    return list(dict.fromkeys(row.mode for row in sorted(rows, key=_order) if row.mode not in THEIRS))


def _order(row: NetworkRow) -> tuple[int, str]:
    return MODES.index(row.mode) if row.mode in MODES else len(MODES), row.layout


def _networks(rows: Iterable[NetworkRow]) -> list[list[NetworkRow]]:
    groups = [sorted(group, key=_order) for group in grouped(rows, lambda row: row.work).values()]
    return sorted(groups, key=lambda group: (group[0].use != "train", group[0].use, group[0].work))


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def line(row: NetworkRow) -> str:
    start = f"{row.model:<16} {row.mode:<14} {row.layout:<5}"
    if row.status != "ok":
        return f"{start} {row.status.upper()} {row.note}"
    return f"{start} {_figure(row.ms, '.2f'):>9} ms, GPU {_figure(row.gpu_ms, '.2f'):>9}  {row.note}".rstrip()


def heading(rows: Sequence[NetworkRow]) -> str:
    return "; ".join(dict.fromkeys(f"{row.device}, beside {row.peer}" for row in rows if row.device))


def _means(networks: Sequence[Sequence[NetworkRow]], modes: Sequence[str]) -> list[str]:
    cells = []
    for clock in "ms", "gpu_ms":
        found = [value for rows in networks if (value := ratio(rows, modes, clock))]
        count = f" ({len(found)})" * (0 < len(found) < len(networks))
        cells.append(times(geometric_mean(found) if found else None) + count)
    return cells


def show(console: Console, rows: Sequence[NetworkRow]) -> None:
    networks = _networks(rows)
    headers = "ms", "GPU ms", "ratio", "by GPU", "peak GiB", "first s", "distance", "of grads"
    each = table("network", "mode", "layout", *headers, words=3)
    for group in networks:
        peers = [row for row in group if row.mode in THEIRS]
        for row in group:
            ratios = (times(ratio([*peers, row._replace(mode="")], [""], clock)) for clock in ("ms", "gpu_ms"))
            figures = zip(row[5:9], (".2f", ".0f", ".1e", ".1e"))
            cells = _figure(row.ms, ".2f") if row.status == "ok" else row.status, _figure(row.gpu_ms, ".2f"), *ratios
            each.add_row(*row[:3], *cells, *(_figure(*pair) for pair in figures), end_section=row is group[-1])
    means = table("geometric mean", "networks", "mode", "ratio", "by GPU", words=3)
    for use, chosen in grouped(networks, lambda group: group[0].use or "all").items():
        present = _our_modes(row for group in chosen for row in group)
        for name, modes in *((mode, [mode]) for mode in present), ("best of ours", present):
            means.add_row(str(use), str(len(chosen)), name, *_means(chosen, modes))
        means.add_section()
    console.print(f"\n{heading(rows)}", each, means, sep="\n")
    console.print("A ratio is the time of PyTorch's best mode and layout over this one's.")
    if lacking := [group[0].model for group in networks if not fastest(group, ["compile"])]:
        console.print(f"torch.compile has no time for {', '.join(lacking)}.")
    for note in dict.fromkeys(row.note for row in rows if row.note.startswith(REUSED)):
        console.print(f"PyTorch's times are {note}.")
    if any(row.reference != "float32" for row in rows):
        console.print("This file's distances are from eager PyTorch's output, not from float32.")
    for row in rows:
        if row.status != "ok" or (row.note and not row.note.startswith(REUSED)):
            console.print(line(row), soft_wrap=True)


def chart(path: Path, rows: Sequence[NetworkRow]) -> None:
    """For each network a bar for eager PyTorch, `torch.compile` and our best mode, as speed over PyTorch's best."""
    from matplotlib.figure import Figure

    networks = [group for group in _networks(rows) if fastest(group, THEIRS)]
    figure = Figure(figsize=(8, 1.4 + 0.62 * len(networks)), layout="constrained")
    axes = figure.subplots()
    series = (["eager"], "#d0d0d0"), (["compile"], "#8c8c8c"), (_our_modes(rows), "#08519c")
    for offset, (modes, colour) in enumerate(series, -1):
        found = [(y, group, row) for y, group in enumerate(networks) if (row := fastest(group, modes))]
        if not found:
            continue
        speeds = [ratio(group, modes) or 0 for _, group, _ in found]
        label = LABELS.get(modes[0], "convolt")
        bars = axes.barh([y + 0.28 * offset for y, *_ in found], speeds, 0.27, color=colour, label=label)
        labels = [
            f"{row.ms:.3g} ms" + f", {times(speed)} ({row.mode})" * (row.mode not in THEIRS)
            for (*_, row), speed in zip(found, speeds)
        ]
        axes.bar_label(bars, labels, padding=3, fontsize=7.5, parse_math=False)
    names = [f"{first.model}\n{first.use} {first.dtype}".strip() for first, *_ in networks]
    axes.set_yticks(range(len(networks)), names, fontsize=9, parse_math=False)
    axes.set_ylim(len(networks) - 0.4, -0.6)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.3)  # room for the labels
    axes.axvline(1, color="black", linewidth=0.6, zorder=0)
    axes.xaxis.set_major_formatter("{x:.3g}x")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("speed over PyTorch's best mode and layout, by the wall clock")
    axes.set_title(heading(rows), fontsize=9, wrap=True, parse_math=False)
    if networks:
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=150)
