"""`convolt bench --report`: one file that says how convolt does on a device, fit to be sent to strangers."""

import contextlib
import getpass
import io
import itertools
import platform
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from rich.console import Console

from ..backends import backend
from ..bench import report
from ..bench.cases import Case, Setup
from ..bench.results import TABLE, Row
from ..verification import tasks
from ..verification.coverage import Coverage
from . import check
from .common import console

SECONDS = 300
CHECKING = 1 / 3  # of that time, at most
PROBLEMS, CHECK_TIMEOUT = 40, 60
LAYERS_A_FAMILY = 3
DRIVER_FACTS = "name,driver_version,memory.total,power.limit,clocks.max.sm,clocks.max.memory"  # no serial or UUID
PATH = re.compile(r"""(?<![\w)\]])(?:[A-Za-z]:\\|~?/)(?=[\w.])[^'"\n]*""")  # a folder's name may hold spaces


def spread(cases: Sequence[Case]) -> list[Case]:
    """Evenly spaced layers of each family. The families take turns, so a run that is cut short still has them all."""
    families = []
    for family in report.grouped(cases, lambda case: case.subject.family).values():
        layers = list(report.grouped(family, lambda case: case.subject).values())
        count = min(LAYERS_A_FAMILY, len(layers))
        families.append([layers[(2 * i + 1) * len(layers) // (2 * count)] for i in range(count)])
    return [case for turn in itertools.zip_longest(*families, fillvalue=[]) for layer in turn for case in layer]


def anonymous(message: str) -> str:
    """Compilers and drivers name files and machines in their messages. All else in a report is our own text."""
    names = [platform.node(), platform.node().partition(".")[0]]
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    message = PATH.sub("<path>", message)
    for name in filter(None, names):
        message = re.sub(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", "<name>", message, flags=re.IGNORECASE)
    return message


def _driver() -> str:
    if not shutil.which("nvidia-smi"):
        return "There is no nvidia-smi to ask for the driver's version."
    command = "nvidia-smi", f"--query-gpu={DRIVER_FACTS}", "--format=csv"
    return anonymous(subprocess.run(command, capture_output=True, encoding="utf-8").stdout.strip())


def write(path: Path, setup: Setup, seconds: float | None, measure: Callable[[float], list[Row]]) -> list[Row] | None:
    """`measure` times the layers until a deadline. Returns its rows, or None if a check failed."""
    start, seconds = time.monotonic(), seconds or SECONDS
    device = backend(setup.place).device("cuda:0" if setup.place == "cuda" else "cpu", None, None)
    with path.open("x", encoding="utf-8") as file:

        def section(title: str, fill: Callable[[Console], object]) -> None:
            fill(Console(file=(text := io.StringIO()), markup=False, emoji=False, highlight=False, width=120))
            lines = "\n".join(map(str.rstrip, text.getvalue().strip("\n").splitlines()))
            print(f"## {title}\n\n```\n{lines}\n```\n", file=file, flush=True)

        print("# convolt on one device\n", file=file)
        machine = [check.versions(), *([_driver()] if setup.place == "cuda" else []), repr(device)]
        section("Machine", lambda out: out.print(*machine, sep="\n", soft_wrap=True))

        coverage = Coverage(setup.place, device, [], "chosen")
        problems = list(tasks.seeded(PROBLEMS, list(dict.fromkeys([setup.dtype, "float32"])), 0))
        checked = check.checked([coverage], problems, True, CHECK_TIMEOUT, start + CHECKING * seconds)
        checked = checked._replace(outcomes=[o._replace(fault=anonymous(o.fault)) for o in checked.outcomes])
        check.summarise(console, checked)
        section("Checks against float64", lambda out: check.summarise(out, checked))

        rows = [row._replace(note=anonymous(row.note)) for row in measure(start + seconds)]
        section("Layers", lambda out: report.show(out, rows) if rows else out.print("None was reached."))
        section("Rows", lambda out: out.print(TABLE.text(rows), soft_wrap=True))
    if rows:
        report.show(console, rows)
    console.print(f"Wrote {path}. It names no path, host or user; attach it to an issue.", soft_wrap=True)
    return None if any(outcome.fault for outcome in checked.outcomes) else rows
