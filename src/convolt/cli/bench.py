"""`convolt bench`."""

import contextlib
import importlib.util
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..bench import lists, report
from ..bench.cases import Case, Layer, Setup, cases_of
from ..bench.networks import rows as networks
from ..bench.networks import scores
from ..bench.results import TABLE, Row
from ..errors import ArgumentError
from ..settings import Options
from .common import chosen_backend, console, earlier_rows, filtered, layout_name, one_of, progress, require, words

WHAT, WHICH, HOW, OUTPUT = "What to measure", "Filters", "How to run", "Output"
LISTS = {"layers": "layers", "gemm": "gemms", "filters": "filters"}
Many = list[str] | None


def bench(
    source: Annotated[
        str | None, typer.Argument(metavar="[LIST]", help="A JSON-lines file, or layers, unseen or drawn:SEED.")
    ] = None,
    gemm: Annotated[bool, Option("--gemm", help="Matrix products.", rich_help_panel=WHAT)] = False,
    scipy: Annotated[bool, Option("--scipy", help="Single-channel filters on a CPU.", rich_help_panel=WHAT)] = False,
    signal: Annotated[bool, Option("--signal", help="convolt.signal beside SciPy's.", rich_help_panel=WHAT)] = False,
    models: Annotated[bool, Option("--models", help="Whole networks.", rich_help_panel=WHAT)] = False,
    latency: Annotated[bool, Option("--latency", help="Host time of a call.", rich_help_panel=WHAT)] = False,
    show: Annotated[Path | None, Option(help="Only report on this CSV file.", rich_help_panel=WHAT)] = None,
    shared: Annotated[
        Path | None, Option("--report", help="Write a report on this device, to send us.", rich_help_panel=WHAT)
    ] = None,
    through: Annotated[str | None, Option(help="Layers by webgpu, cupy or jax.", rich_help_panel=WHAT)] = None,
    family: Annotated[Many, Option(help="Such as volume,depthwise.", rich_help_panel=WHICH)] = None,
    name: Annotated[Many, Option(help="Names, their beginnings or patterns with *.", rich_help_panel=WHICH)] = None,
    passes: Annotated[Many, Option("--pass", help="fwd, dgrad, wgrad.", rich_help_panel=WHICH)] = None,
    layout: Annotated[Many, Option(help="first, last.", rich_help_panel=WHICH)] = None,
    mode: Annotated[Many, Option(help=f"Of --models: {', '.join(networks.MODES)}.", rich_help_panel=WHICH)] = None,
    device: Annotated[str | None, Option(help="cuda or cpu; by default the best.", rich_help_panel=HOW)] = None,
    dtype: Annotated[str | None, Option(help="bfloat16 on a GPU, float32 on a CPU.", rich_help_panel=HOW)] = None,
    precision: Annotated[str | None, Option(help="full, fast (TF32) or fastest.", rich_help_panel=HOW)] = None,
    algorithm: Annotated[str | None, Option(help="Force it, on the rows it serves.", rich_help_panel=HOW)] = None,
    threads: Annotated[int | None, Option(min=1, help="CPU threads, on both sides.", rich_help_panel=HOW)] = None,
    workers: Annotated[int | None, Option(min=1, help="Of --models: prepared at once.", rich_help_panel=HOW)] = None,
    autotune: Annotated[str | None, Option(help="Of --models: alone, together, off.", rich_help_panel=HOW)] = None,
    peer: Annotated[Path | None, Option(help="Reuse the peer's times from this CSV.", rich_help_panel=HOW)] = None,
    timeout: Annotated[float | None, Option(min=1, help="Seconds a row may take.", rich_help_panel=HOW)] = None,
    time_limit: Annotated[float | None, Option(help="Start no row after so many seconds.", rich_help_panel=HOW)] = None,
    csv: Annotated[Path | None, Option(help="Write each row as it is measured.", rich_help_panel=OUTPUT)] = None,
    resume: Annotated[bool, Option("--resume", help="Keep the CSV file's right rows.", rich_help_panel=OUTPUT)] = False,
    chart: Annotated[
        Path | None, Option("--chart", "--plot", help="Draw a .png, .svg or .pdf chart.", rich_help_panel=OUTPUT)
    ] = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only the summary.", rich_help_panel=OUTPUT)] = False,
) -> None:
    """Check convolt on real layers, and time it beside PyTorch (cuDNN on a GPU)."""
    deadline = time.monotonic() + (time_limit or float("inf"))
    if chart:
        require("matplotlib", "--chart", "plot")
        one_of("the ending of --chart", chart.suffix, (".png", ".svg", ".pdf"))
        if not chart.parent.is_dir():
            raise ArgumentError(f"--chart: there is no folder {chart.parent}")
    if signal:
        from . import bench_signal

        others = source, gemm, scipy, models, latency, show, through, family, name, passes, layout, mode, precision
        if any((*others, algorithm, workers, autotune, peer, timeout, resume, chart, quiet)):
            raise ArgumentError("--signal takes only --device, --dtype, --threads, --time-limit and --csv")
        return bench_signal.compare(device, dtype and lists.type_name(dtype), threads, deadline, csv)
    if show and networks.is_table(show):
        return _report_networks(networks.TABLE.read(show), chart)
    if show:
        return _report(TABLE.read(show), chart)
    if gemm + scipy + models + latency > 1:
        raise ArgumentError("choose one of --gemm, --scipy, --models and --latency")
    unused: dict[str, object] = {} if models else {"--mode": mode, "--workers": workers, "--autotune": autotune}
    if models or latency:
        unused |= {"--family": family, "--pass": passes}
    if latency:
        unused |= {"LIST": source, "--name": name, "--layout": layout, "--peer": peer}
        unused |= {"--csv": csv, "--resume": resume, "--chart": chart}
    if shared:
        unused |= {"LIST": source, "--gemm": gemm, "--scipy": scipy, "--models": models, "--latency": latency}
        unused |= {"--through": through, "--peer": peer, "--algorithm": algorithm, "--csv": csv, "--chart": chart}
        if shared.exists():
            raise ArgumentError(f"{shared} exists; choose another file")
    if through:
        through = one_of("--through", through, ("webgpu", "cupy", "jax"))
        unused |= {"--gemm": gemm, "--scipy": scipy, "--models": models, "--algorithm": algorithm}
        unused |= {"--latency": latency and through != "cupy"}
        device, dtype = _interface_defaults(through, device, dtype)
    if option := next((option for option, value in unused.items() if value), None):
        raise ArgumentError(f"{option} does not apply to this benchmark")
    if resume and not csv:
        raise ArgumentError("--resume needs --csv, the file to go on with")
    if csv and csv.exists() and not resume:
        raise ArgumentError(f"{csv} exists; pass --resume to go on with it, or choose another file")
    require("torch", "convolt bench", "torch")
    place = chosen_backend(device or ("cpu" if scipy else None), ("cpu",) if scipy else ("cuda", "cpu"))
    options = Options().updated(precision=precision, algorithm=algorithm)
    dtype, layouts = dtype and lists.type_name(dtype), list(map(layout_name, words(layout)))
    if not gemm and dtype and dtype.startswith("float8"):
        raise ArgumentError("float8 is for --gemm only")

    if models:
        require("psutil", "--models", "bench")
        from ..bench.networks.steps import Settings
        from ..bench.networks.survey import AUTOTUNING, Survey
        from . import bench_models

        trials = bench_models.chosen(source, words(name), words(mode), layouts, bool(peer))
        tuning = one_of("--autotune", autotune or "alone", list(AUTOTUNING))
        theirs = networks.TABLE.read(peer) if peer else []
        settings = Settings(place, dtype, options.precision, options.algorithm, threads)
        survey = Survey(settings, timeout or 600, deadline, workers, tuning)
        return _report_networks(bench_models.measured(survey, trials, theirs, csv, quiet), chart)
    suite = "gemm" if gemm else "filters" if scipy else "layers"
    dtype = dtype or ("bfloat16" if place == "cuda" else "float32")
    setup = Setup(suite, place, dtype, options.precision or "full", options.algorithm, threads)
    timeout = timeout or (30 if place == "cuda" else 600)

    if latency:
        from . import bench_latency

        return (
            bench_latency.small_calls(through, setup, timeout) if through else bench_latency.latencies(setup, timeout)
        )
    cases = _cases(source, setup)
    cases = filtered(cases, "--family", words(family), lambda case: case.subject.family)
    cases = filtered(cases, "--name", words(name), lambda case: case.subject.name)
    cases = filtered(cases, "--pass", words(passes), lambda case: case.direction)
    cases = filtered(cases, "--layout", layouts, lambda case: case.layout)
    if shared:
        from . import bench_report

        def measure(deadline: float) -> list[Row]:
            return _measured(bench_report.spread(cases), setup, timeout, deadline, [], None, quiet, None)

        rows = bench_report.write(shared, setup, time_limit, measure)
        raise typer.Exit(0 if rows and all(row.speedup for row in rows) else 1)
    reused = TABLE.read(peer) if peer else []
    _report(_measured(cases, setup, timeout, deadline, reused, csv, quiet, through), chart)


def _interface_defaults(through: str, device: str | None, dtype: str | None) -> tuple[str | None, str | None]:
    if through != "cupy":
        require("wgpu" if through == "webgpu" else through, f"--through {through}", through)
        return device, dtype or ("float32" if through == "webgpu" else None)
    if importlib.util.find_spec("cupy") is None:
        raise ArgumentError("--through cupy needs CuPy; install the build for your CUDA, such as cupy-cuda13x")
    return one_of("with CuPy, --device", device or "cuda", ("cuda",)), dtype


def _cases(source: str | None, setup: Setup) -> list[Case]:
    if setup.suite == "filters":
        require("scipy", "--scipy", "test")
        if source:
            raise ArgumentError(f"--scipy has its own list, got {source!r}")
    subjects = lists.read(source := source or LISTS[setup.suite], setup.suite == "gemm")
    if setup.place == "cpu" and setup.suite != "filters" and lists.is_built_in(source):
        subjects = [s.for_cpu() for s in subjects if isinstance(s, Layer) or s.family != "float8"]
    cases = [case for subject in subjects for case in cases_of(subject, setup)]
    if setup.place == "cpu" and setup.suite != "layers":
        for case in cases:
            one_of(f"beside NumPy and SciPy, the type of {case.subject.name}", case.dtype, ("float32", "float64"))
    return cases


def _measured(
    cases: list[Case],
    setup: Setup,
    timeout: float,
    deadline: float,
    reused: list[Row],
    csv: Path | None,
    quiet: bool,
    through: str | None,
) -> list[Row]:
    from ..bench.interfaces import Interface
    from ..bench.suite import Suite

    chosen = Interface(through, setup, timeout, reused) if through else Suite(setup, timeout, reused)
    with contextlib.closing(chosen) as suite:
        suite.start()
        earlier, planned = earlier_rows(TABLE, csv, suite.device), suite.plan(cases)
        if not planned:
            raise ArgumentError(f"{setup.algorithm} serves none of the {len(cases)} rows")
        done = {row.key: row for row in earlier if row.speedup and setup.algorithm in (None, row.algorithm)}
        if csv:
            TABLE.append(csv)
        if len(planned) < len(cases):
            console.print(f"{setup.algorithm} serves {len(planned)} of the {len(cases)} rows.")
        if not quiet:
            console.print(f"{suite.device}: the time of {suite.peer}, then convolt's")
        rows = []
        with progress() as bar, contextlib.suppress(KeyboardInterrupt):
            task = bar.add_task("", total=len(planned))
            for case in planned:
                row = done.get(suite.blank(case).key)
                if row is None:
                    if time.monotonic() > deadline:
                        continue
                    bar.update(task, description=suite.compiler.progress if suite.compiler else case.subject.name)
                    row = suite.measure(case)
                    if csv:
                        TABLE.append(csv, [row])
                    if not quiet:
                        console.print(report.line(row), soft_wrap=True)
                rows.append(row)
                bar.advance(task)
    if len(rows) < len(planned):
        console.print(f"Stopped after {len(rows)} of {len(planned)} rows." + " Go on with --resume." * bool(csv))
    return rows


def _report(rows: list[Row], chart: Path | None) -> None:
    if not rows:
        raise ArgumentError("there are no measured rows")
    report.show(console, rows)
    if chart:
        report.chart(chart, rows)
    if any(row.speedup is None for row in rows):
        raise typer.Exit(1)


def _report_networks(rows: list[networks.NetworkRow], chart: Path | None) -> None:
    if not rows:
        raise ArgumentError("there are no measured rows")
    scores.show(console, rows := scores.judged(rows))
    if chart:
        scores.chart(chart, rows)
    if any(row.status != "ok" for row in rows):
        raise typer.Exit(1)
