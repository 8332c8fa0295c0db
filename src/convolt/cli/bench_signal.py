"""`convolt bench --signal`."""

import importlib.util
import statistics
import time
from pathlib import Path

from ..bench import report, signal, tables
from ..errors import ArgumentError
from ..settings import options
from .common import chosen_backend, console, one_of, progress, require

TABLE = tables.Format(signal.Row)


def compare(device: str | None, dtype: str | None, threads: int | None, deadline: float, csv: Path | None) -> None:
    has_cupy = importlib.util.find_spec("cupy") is not None
    place = chosen_backend(device or (None if has_cupy else "cpu"), ("cuda", "cpu"))
    if place == "cpu":
        require("scipy", "--signal", "test")
    elif not has_cupy:
        raise ArgumentError("--signal on a GPU needs CuPy; install the build for your CUDA, such as cupy-cuda13x")
    if csv and csv.exists():
        raise ArgumentError(f"{csv} exists; choose another file")
    dtypes = [one_of("with --signal, --dtype", dtype, signal.DTYPES)] if dtype else signal.DTYPES
    cases, rows = [case for case in signal.cases(place) if case.dtype in dtypes], []
    with options(threads=threads), progress() as bar:
        for case in bar.track(cases, description="measuring"):
            rows.append(signal.measure(case, place))
            if csv:
                TABLE.append(csv, rows[-1:])
            if time.monotonic() > deadline:
                break
    table = report.table("input", "filter", "type", "mode", "convolt us", "peer us", "its method", "speed-up", words=4)
    for row in rows:
        table.add_row(*map(str, row))
    speedups = [row.speedup for row in rows]
    console.print(table)
    console.print(
        f"{len(rows)} of {len(cases)} rows beside {signal.libraries(place)[1].__name__}: "
        f"geometric mean {statistics.geometric_mean(speedups):.2f}x, worst {min(speedups):.2f}x."
    )
