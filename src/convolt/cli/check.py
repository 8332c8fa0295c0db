"""`convolt check`."""

import contextlib
import importlib.metadata
import platform
import time
from collections import Counter
from concurrent.futures import wait
from typing import Annotated, NamedTuple

import typer
from rich.console import Console
from typer import Option

import convolt

from ..backends import backend
from ..bench import report
from ..bench.lists import type_name
from ..errors import ArgumentError
from ..problem.views import FLOAT8S, FLOATS
from ..verification import fused_tasks, tasks
from ..verification.checker import Checker, Outcome
from ..verification.coverage import Coverage
from .common import chosen_backend, console, progress, words

TARGETS = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120")
PACKAGES = ("numpy", "llvmlite", "triton", "cuda-bindings", "torch", "wgpu")
LISTED_FAILURES = 8  # for each algorithm
Many = list[str] | None


class Checked(NamedTuple):
    """`missed` counts the cases that are offered only at sizes too large to check."""

    outcomes: list[Outcome]
    offered: int
    missed: int


def check(
    device: Annotated[str | None, Option(help="cuda, cpu or webgpu; by default the best present.")] = None,
    only_compile: Annotated[bool, Option("--compile", help="Only compile the CUDA kernels; needs no GPU.")] = False,
    target: Annotated[Many, Option(help=f"For --compile; by default {', '.join(TARGETS)}.")] = None,
    one_tile: Annotated[bool, Option("--one-tile", help="One tile of each algorithm.")] = False,
    chosen: Annotated[bool, Option("--chosen", help="Only the tile that each algorithm picks: much quicker.")] = False,
    algorithm: Annotated[Many, Option(help="Only these.")] = None,
    dtype: Annotated[Many, Option(help="Only these.")] = None,
    problems: Annotated[int, Option(min=1, help="How many seeded problems to plan.")] = 300,
    seed: int = 0,
    timeout: Annotated[float, Option(min=1, help="Seconds that one check may take.")] = 60,
    time_limit: Annotated[float | None, Option(help="Start no check after so many seconds.")] = None,
) -> None:
    """Run every algorithm and tile that the planner offers on this device against the float64 reference."""
    deadline = time.monotonic() + (time_limit or float("inf"))
    if (target and not only_compile) or (device and only_compile):
        raise ArgumentError("--target goes with --compile, and --device without it")
    name = "cuda" if only_compile else chosen_backend(device)
    if only_compile:
        devices = [backend(name).device(None, text, None) for text in dict.fromkeys(words(target) or TARGETS)]
    else:
        devices = [backend(name).device("cuda:0" if name == "cuda" else "cpu", None, None)]
    dtypes = [type_name(word) for word in words(dtype)] or [*FLOATS, *FLOAT8S]
    seeded = [*tasks.seeded(problems, dtypes, seed), *fused_tasks.seeded(problems, dtypes, seed)]
    names = [word.replace("-", "_") for word in words(algorithm)]
    coverages = [
        Coverage(name, described, names, "one" if one_tile else "chosen" if chosen else "every")
        for described in devices
    ]
    console.print(versions(), soft_wrap=True)
    found = checked(coverages, seeded, not only_compile, timeout, deadline)
    if not found.offered:
        raise ArgumentError("the planner offers nothing for these problems; allow more algorithms or types")
    console.print(*(repr(described) for described in devices), sep="\n", soft_wrap=True)
    summarise(console, found, "compile" if only_compile else "are right")
    if len(found.outcomes) < found.offered or any(outcome.fault for outcome in found.outcomes):
        raise typer.Exit(1)


def checked(coverages: list[Coverage], seeded: list[tasks.Task], run: bool, timeout: float, deadline: float) -> Checked:
    """Run, or only compile, what each coverage finds new in these problems."""
    checker = Checker(coverages[0].backend == "cuda", run, timeout, deadline)
    offered, batches = 0, []
    with contextlib.closing(checker), progress() as bar, contextlib.suppress(KeyboardInterrupt):
        planning = [(covering, task) for task in seeded for covering in coverages]
        for covering, task in bar.track(planning, description="planning"):
            if time.monotonic() > deadline:
                console.print("The time limit came before all problems were planned.")
                break
            new = covering.to_run(task) if run else covering.to_compile(task)
            if batch := [Outcome(check, check.schedule) for check in new]:
                offered += len(batch)
                batches.append(checker.submit(batch))
        checking = bar.add_task("checking" if run else "compiling", total=offered)
        while wait(batches, timeout=0.5).not_done:
            bar.update(checking, completed=len(checker.outcomes))
        for finished in batches:
            finished.result()
    return Checked(list(checker.outcomes), offered, sum(len(covering.missed) for covering in coverages))


def versions() -> str:
    system = " ".join(
        [platform.system(), platform.machine(), *platform.libc_ver()]
    )  # a kernel's release may name its owner
    installed = [f"convolt {convolt.__version__}", f"Python {platform.python_version()}", system.strip()]
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            installed.append(f"{package} {importlib.metadata.version(package)}")
    return ", ".join(installed)


def summarise(console: Console, found: Checked, verdict: str = "are right") -> None:
    def key(outcome: Outcome) -> tuple[str, str]:
        return outcome.device.target, outcome.schedule.algorithm

    outcomes, offered, missed = found
    failures = [outcome for outcome in outcomes if outcome.fault]
    tried, failed, listed = Counter(map(key, outcomes)), Counter(map(key, failures)), Counter[tuple[str, str]]()
    table = report.table("target", "algorithm", "checked", "failed", words=2)
    for pair in sorted(tried):
        table.add_row(*pair, str(tried[pair]), str(failed[pair]))
    console.print(table)
    for outcome in failures:
        listed[key(outcome)] += 1
        if listed[key(outcome)] <= LISTED_FAILURES:
            setting = outcome.check.setting
            room = f", planned for {setting.device.multiprocessors} SMs" if setting.backend == "cuda" else ""
            lines = (
                f"FAILED {' '.join(key(outcome))} {report.tiles(outcome.schedule)}{room}",
                setting.task,
                outcome.fault,
            )
            console.print("\n  ".join(map(str, lines)), soft_wrap=True)
    console.print(f"{len(outcomes) - len(failures)} of {offered} schedules {verdict}; {len(failures)} failed.")
    if len(outcomes) < offered:
        console.print(f"{offered - len(outcomes)} were not reached.")
    if missed:
        console.print(f"{missed} more cases are offered only at sizes too large to check.")
