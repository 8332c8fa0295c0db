"""`convolt refit`."""

from typing import Annotated

import typer
from typer import Argument, Option

from ..backends import backend
from ..bench import lists, report
from ..bench.cases import Setup, cases_of
from ..errors import ArgumentError
from .common import console, filtered, one_of, progress, require, words

Many = list[str] | None


def refit(
    source: Annotated[
        str, Argument(metavar="[LIST]", help="A JSON-lines file of layers, or a built-in list.")
    ] = "layers",
    family: Annotated[Many, Option(help="Such as volume,depthwise.")] = None,
    name: Annotated[Many, Option(help="Names, their beginnings or patterns with *.")] = None,
    dtype: str = "bfloat16",
    precision: Annotated[str, Option(help="For float32: full, or fast (TF32).")] = "fast",
    candidates: Annotated[int, Option(min=1, help="Schedules to time for each pass and layout of a layer.")] = 6,
    dry_run: Annotated[bool, Option("--dry-run", help="Report, and keep nothing.")] = False,
    reset: Annotated[bool, Option("--reset", help="Go back to the built-in rates.")] = False,
) -> None:
    """Time candidates on this GPU, and fit the planner's rates to them."""
    setup = Setup("layers", "cuda", lists.type_name(dtype), one_of("--precision", precision, ("full", "fast")))
    if reset and dry_run:
        raise ArgumentError("--reset deletes the fitted rates, so it cannot go with --dry-run")
    layers = filtered(lists.read(source), "--family", words(family), lambda layer: layer.family)
    layers = filtered(layers, "--name", words(name), lambda layer: layer.name)
    gpu = backend("cuda").device("cuda:0", None, None)
    from ..backends.cuda.rates import rates_file, write_rates

    path = rates_file(gpu.name, gpu.multiprocessors)
    if reset:
        path.unlink(missing_ok=True)
        return typer.echo(f"{gpu.name} has the built-in rates.")
    require("torch", "convolt refit", "torch")
    from ..bench import measuring, refitting

    measuring.describe(setup)  # raises unless PyTorch sees the GPU too
    cases = [measuring.settled(case, setup) for layer in layers for case in cases_of(layer, setup)]
    with progress() as bar:
        found = refitting.refit(
            cases, setup.precision, gpu, candidates, lambda items, text: bar.track(items, description=text)
        )
    table = report.table("rate", "before", "after", words=1)
    for rate, values in sorted(found.changes.items()):
        table.add_row(rate, *(f"{value:.4g}" for value in values))
    console.print(table)
    typer.echo(f"{gpu.name}: {found.timed} schedules of {len(cases)} rows were timed.")
    typer.echo("Error of the estimates on rows left out of the fit: {:.1%} before, {:.1%} after.".format(*found.error))
    typer.echo("The chosen schedules take {:.1f} us before, {:.1f} us after (geometric mean).".format(*found.chosen))
    if not found.better:
        typer.echo("That is no better, so the rates stay as they were.")
    elif not dry_run:
        write_rates(path, found.rates)
        typer.echo(f"Kept in {path}, for programs that start from now on.")
