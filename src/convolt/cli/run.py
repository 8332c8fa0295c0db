"""`convolt run`."""

import runpy
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

import convolt

from ..errors import ArgumentError
from .common import console, plain_errors, require


def run(
    script: Annotated[Path, Argument(help="A Python file.")],
    arguments: Annotated[list[str] | None, Argument(help="Passed on to it, options included.")] = None,
    report: Annotated[bool, Option("--report", help="List its convolutions, timed beside PyTorch's.")] = False,
    precision: Annotated[str | None, Option(help="For float32: full or fast.")] = None,
    algorithm: Annotated[str | None, Option(help="Use it wherever it applies.")] = None,
) -> None:
    """Run an unedited PyTorch script with its convolutions on convolt's kernels."""
    arguments = list(arguments or ())
    if arguments[:1] == ["--report"]:
        report, arguments = True, arguments[1:]
    if arguments[:1] == ["--"]:
        del arguments[0]
    with ExitStack() as stack:
        plain_errors(_prepare)(stack, script, report, precision=precision, algorithm=algorithm)
        stack.callback(setattr, sys, "argv", sys.argv)
        sys.argv = [str(script), *arguments]
        sys.path.insert(0, str(script.resolve().parent))
        runpy.run_path(str(script), run_name="__main__")  # its own errors keep their tracebacks


def _prepare(stack: ExitStack, script: Path, report: bool, **options: str | None) -> None:
    if not script.is_file():
        raise ArgumentError(f"run: expected a Python file, but there is no file {script}")
    require("torch", "convolt run", "torch")
    stack.enter_context(convolt.torch.enable(**options))
    if report:
        from ..bench.observer import Tally

        stack.enter_context(convolt.torch.observe(tally := Tally()))
        stack.callback(tally.show, Console(stderr=True, markup=False, highlight=False, width=max(console.width, 140)))
