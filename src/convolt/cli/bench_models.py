"""`convolt bench --models` and `--latency`."""

import contextlib
import csv
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..backends import backend
from ..bench import latency, measuring, report, steps
from ..bench.cases import LAYOUTS, Setup
from ..bench.steps import Timed, Trial
from ..bench.suite import worker_for
from ..verification.isolation import Failed, Isolated
from .common import console, progress

GIB = 2**30
COMPILE_SECONDS = 300  # allowed on top of the timeout wherever kernels may compile or autotune


def _compile_first(worker: Isolated, trials: Sequence[Trial], setup: Setup) -> None:
    """All must be compiled before any clock starts: a busy host would slow the steps."""
    from ..runtime.pool import Pool

    sm = backend("cuda").device("cuda:0", None, None).sm
    with contextlib.closing(Pool()) as compiler, progress() as bar:
        ordered = sorted((t for t in trials if t.mode != "compile"), key=lambda trial: trial.mode == "eager")
        for trial in bar.track(ordered, description="rehearsing"):
            with contextlib.suppress(Failed):  # it fails again, and is reported, when it is measured
                compiler.submit(worker.call(steps.rehearse, trial, setup, timeout=COMPILE_SECONDS), sm)
        for future in bar.track(list(compiler.futures.values()), description="compiling"):
            future.result()


def _cells(trial: Trial, timed: Timed, done: dict[Trial, Timed]) -> list[str]:
    """The time, the speed-up over eager PyTorch's faster layout, peak memory, and the distance from its output."""
    eager = [t for other, t in done.items() if other.name == trial.name and other.mode == "eager"]
    speedup = min(t.ms for t in eager) / timed.ms if eager else None
    distance = np.linalg.norm(timed.outputs - eager[0].outputs) / np.linalg.norm(eager[0].outputs) if eager else np.nan
    peak = "-" if timed.peak_bytes is None else f"{timed.peak_bytes / GIB:.2f}"
    return [f"{timed.ms:.2f}", report.times(speedup), peak, f"{distance:.1e}"]


def models(trials: Sequence[Trial], setup: Setup, timeout: float, deadline: float, path: Path | None) -> bool:
    """Measure and print. Returns whether every trial ran."""
    headers = ["model", "mode", "layout", "ms", "speed-up", "peak GiB", "output differs by"]
    done: dict[Trial, Timed] = {}
    with contextlib.closing(worker_for(setup)) as worker:
        device, peer = worker.call(measuring.describe, setup)
        console.print(f"{device}; {setup.dtype}; beside {peer}")
        if setup.place == "cuda":
            _compile_first(worker, trials, setup)
        with progress() as bar, contextlib.suppress(KeyboardInterrupt):
            for name in bar.track(list(dict.fromkeys(trial.name for trial in trials)), description="measuring"):
                if time.monotonic() > deadline:
                    break
                own = [trial for trial in trials if trial.name == name]
                allowed = sum(timeout + COMPILE_SECONDS * (trial.mode not in steps.OURS) for trial in own)
                try:
                    for trial, timed in zip(own, worker.call(steps.measure, own, setup, timeout=allowed)):
                        done[trial] = timed
                        console.print(f"{name:<15} {trial.mode:<8} {trial.layout:<5} {timed.ms:10.2f} ms")
                except Failed as error:
                    console.print(f"{name:<15} FAILED {error}", soft_wrap=True)
    rows = [[*trial, *_cells(trial, timed, done)] for trial, timed in done.items()]
    table = report.table(*headers, words=3)
    for row, following in zip(rows, [*rows[1:], [""]]):
        table.add_row(*row, end_section=row[0] != following[0])
    console.print(table, "The speed-up is over eager PyTorch in its faster layout.", sep="\n")
    if path:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([headers, *rows])
    return len(done) == len(trials)


def latencies(setup: Setup, timeout: float) -> None:
    with contextlib.closing(worker_for(setup)) as worker:

        def measured(function: Any, *arguments: Any) -> Any:
            return worker.call(function, setup, *arguments, timeout=timeout + COMPILE_SECONDS)

        device, peer = measured(measuring.describe)
        console.print(f"{device}; {setup.dtype}; beside {peer}")
        small = {layout: measured(latency.small_call, layout) for layout in LAYOUTS}
        table = report.table("a small call, host us", *small["first"])
        for layout, times in small.items():
            table.add_row(f"channels-{layout}", *(f"{t:.1f}" for t in times.values()))
        console.print(table)
        table = report.table("a new length", "median ms", "worst ms", "kernels", "MiB added by each 1,000")
        for name, ours in ("PyTorch", False), ("enable()", True):
            median, worst, kernels, growth = measured(latency.new_lengths, ours)
            added = ", ".join(f"{nbytes / 2**20:.0f}" for nbytes in growth)
            table.add_row(name, f"{median:.3f}", f"{worst:.1f}", str(kernels or "-"), added)
        console.print(table)
