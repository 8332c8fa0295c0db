"""What the commands share: the console, progress bars, errors and the choice of a device."""

import functools
import importlib.util
import io
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ..backends import backend
from ..bench.tables import Format
from ..errors import ArgumentError, Error, MissingExtraError

T = TypeVar("T")
console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 120)


def plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Report what the user can put right in one line, with exit status 2."""

    @functools.wraps(command)
    def wrapped(*args: Any, **kwargs: Any) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # names come from users' files, and the locale may be ASCII
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            command(*args, **kwargs)
        except BrokenPipeError:
            raise
        except (Error, OSError) as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(2) from None

    return wrapped


def progress() -> Progress:
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    return Progress(*columns, console=console, transient=True, refresh_per_second=2)


def require(module: str, purpose: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise MissingExtraError(purpose, extra)


def words(values: Iterable[str] | None) -> list[str]:
    """The values of an option that may be repeated or hold several, in lower case."""
    return [word.strip().lower() for value in values or () for word in re.split("[,;]", value) if word.strip()]


def one_of(option: str, value: str, allowed: Sequence[str]) -> str:
    if (word := value.strip().lower()) not in allowed:
        raise ArgumentError(f"{option} must be one of {', '.join(allowed)}, got {value!r}")
    return word


def filtered(
    items: list[T], option: str, patterns: Sequence[str], field: Callable[[T], str], exact_first: bool = False
) -> list[T]:
    """The items whose field is one of the patterns, matches one, or goes on from one after a dot.

    With `exact_first`, a pattern that is a whole field picks only that.
    """
    present = dict.fromkeys(field(item).lower() for item in items)
    kept: set[str] = set()
    for pattern in patterns:
        found = {text for text in present if f"{text}.".startswith(f"{pattern}.") or fnmatchcase(text, pattern)}
        if not found:
            raise ArgumentError(f"{option} {pattern!r} matches none of {', '.join(present)}")
        kept |= {pattern} if exact_first and pattern in found else found
    return [item for item in items if not patterns or field(item).lower() in kept]


def earlier_rows(table: Format, csv: Path | None, device: str) -> list[Any]:
    """What the file that a run goes on with holds already."""
    rows = table.read(csv) if csv and csv.exists() else []
    if other := next((row.device for row in rows if row.device != device), None):
        raise ArgumentError(f"{csv} was measured on {other}, and this is {device}; choose another file")
    return rows


def layout_name(text: str) -> str:
    return one_of("--layout", text.strip().lower().removeprefix("channels").strip("_- "), ("first", "last"))


def chosen_backend(device: str | None, allowed: Sequence[str] = ("cuda", "cpu", "webgpu")) -> str:
    """The back end asked for; by default CUDA if it has a GPU to run on, and else the CPU."""
    if device is not None:
        return one_of("--device", device, allowed)
    try:
        backend("cuda").device("cuda:0", None, None)
    except Error:
        return "cpu"
    return "cuda"
