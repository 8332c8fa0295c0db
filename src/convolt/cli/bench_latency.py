"""`convolt bench --latency`."""

import contextlib
from typing import Any

from ..bench import latency, measuring, report
from ..bench.cases import LAYOUTS, Setup
from ..bench.interfaces import Interface
from ..bench.suite import worker_for
from .common import console

COMPILE_SECONDS = 300  # allowed on top of the timeout, since kernels may compile


def small_calls(through: str, setup: Setup, timeout: float) -> None:
    with contextlib.closing(Interface(through, setup, timeout)) as interface:
        for layout in LAYOUTS:
            console.print(f"a small channels-{layout} call: {interface.call('small_call', layout):.1f} us of host time")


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
