"""`convolt run`. The program gets an interpreter of its own, which `startup/sitecustomize.py` puts on convolt."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from typer import Argument, Option

import convolt

from ..bench import tally
from ..errors import ArgumentError
from ..settings import Options
from .common import console, require

STARTUP = Path(__file__).absolute().parent / "startup"
PYTHON_FILES = (".py", ".pyw", ".pyc", ".pyz")
FROM_TERMINAL = ("SIGINT", "SIGQUIT")  # these reach the program by themselves
PASSED_ON = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def run(
    program: Annotated[str, Argument(help="A Python file, a command on the PATH, or with -m a module.")],
    arguments: Annotated[list[str] | None, Argument(help="Passed on to it, options included.")] = None,
    module: Annotated[bool, Option("-m", "--module", help="Run a module, as python -m does.")] = False,
    report: Annotated[bool, Option("--report", help="List its convolutions, timed beside PyTorch's.")] = False,
    precision: Annotated[str | None, Option(help="full, fast or fastest.")] = None,
    algorithm: Annotated[str | None, Option(help="Use it wherever it applies.")] = None,
) -> None:
    """Run an unedited PyTorch program, and the Python processes that it starts, on convolt's kernels."""
    arguments = list(arguments or ())
    if arguments[:1] == ["--report"]:
        report, arguments = True, arguments[1:]
    if arguments[:1] == ["--"]:
        del arguments[0]
    command = [*([*_python(), "-m", program] if module else _command(program)), *arguments]
    require("torch", "convolt run", "torch")
    Options().updated(precision=precision)
    if algorithm:  # only this check is worth the seconds that PyTorch takes to load
        with convolt.torch.enable(algorithm=algorithm):
            pass
    options = {name: value for name, value in (("precision", precision), ("algorithm", algorithm)) if value}

    def environment(folder: str | None) -> dict[str, str]:
        paths = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
        return os.environ | {"PYTHONPATH": paths, "CONVOLT_RUN": json.dumps(options | {"report": folder})}

    if not report and os.name == "posix":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which a shell script would inherit
        os.execve(command[0], command, environment(None))
    with tempfile.TemporaryDirectory(prefix="convolt-", ignore_cleanup_errors=True) as folder:
        status = _wait_for(command, environment(folder if report else None))
        if report:
            errors = Console(stderr=True, markup=False, emoji=False, highlight=False, width=max(console.width, 140))
            tally.show(errors, tally.read(Path(folder)))
    raise typer.Exit(status if status >= 0 else 128 - status)  # as a shell reports a signal


def _python() -> list[str]:
    """This interpreter and its flags, less those that would keep it from reading PYTHONPATH."""
    flags = [flag for flag in subprocess._args_from_interpreter_flags() if flag not in ("-E", "-I", "-S")]  # type: ignore[attr-defined]
    return [sys.executable, *flags, *["-u"] * getattr(sys.stdout, "write_through", False)]


def _command(program: str) -> list[str]:
    path = Path(program)
    is_python = path.suffix.lower() in PYTHON_FILES
    if path.is_file() and not is_python and os.access(path, os.X_OK):
        with path.open("rb") as file:
            if file.read(4).startswith((b"#!", b"\x7fELF")):
                return [str(path.absolute())]
    if path.is_file() or (path / "__main__.py").is_file():
        return [*_python(), "--", program]
    if found := shutil.which(program) or shutil.which(program, path=sysconfig.get_path("scripts")):
        return [found]
    hint = "" if is_python or os.sep in program else ", and no such command on the PATH; a module needs -m"
    raise ArgumentError(f"run: there is no file {program}{hint}")


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    """Signals are the program's to handle: a scheduler's warning must reach it, and Ctrl-C still gets its report."""
    with subprocess.Popen(command, env=environment, close_fds=False) as child:
        for name in FROM_TERMINAL + PASSED_ON:
            if number := getattr(signal, name, None):
                signal.signal(number, signal.SIG_IGN if name in FROM_TERMINAL else lambda n, _: child.send_signal(n))
        return child.wait()
