"""`convolt bench --models`."""

import contextlib
import signal
from collections.abc import Sequence
from pathlib import Path

from ..bench.networks import scores, zoo
from ..bench.networks.rows import MODES, OURS, REUSED, TABLE, THEIRS, NetworkRow
from ..bench.networks.survey import Survey, Trial
from ..errors import ArgumentError
from .common import console, earlier_rows, filtered, one_of, progress, require

LISTS = {"main": zoo.MAIN, "unseen": zoo.UNSEEN, "all": zoo.MAIN + zoo.UNSEEN}


def chosen(
    source: str | None, names: Sequence[str], modes: Sequence[str], layouts: Sequence[str], reusing: bool
) -> list[Trial]:
    """Unless `modes` names one of PyTorch's, or its times are reused, both of them are added."""
    jobs = LISTS[one_of("with --models, LIST", source or ("all" if names else "main"), list(LISTS))]
    jobs = filtered(jobs, "--name", names, lambda job: job.name, exact_first=True)
    for job in jobs:
        require(job.package, job.name, "bench")
    modes = [one_of("--mode", mode.replace(" ", ""), MODES) for mode in modes] or list(OURS)
    if not reusing and not set(modes) & set(THEIRS):
        modes += THEIRS
    trials = [
        Trial(job, mode, layout)
        for job in jobs
        for mode in sorted(set(modes), key=lambda mode: (not mode.endswith("compile"), mode))  # the slowest first
        for layout in dict.fromkeys(layouts or ("first", "last")[: 2 if mode in THEIRS else 1])
        if (mode != "frozen" or job.use != "train") and (layout == "first" or len(job.on_gpu) > 3)
    ]
    if not trials:
        raise ArgumentError("nothing to measure: frozen is for inference, and 1-D networks have no channels-last")
    return trials


def measured(
    survey: Survey, trials: Sequence[Trial], reused: Sequence[NetworkRow], csv: Path | None, quiet: bool
) -> list[NetworkRow]:
    """The rows of these networks: kept in the file, reused, or measured now."""
    earlier = earlier_rows(TABLE, csv, survey.device)
    blanks = [survey.blank(trial) for trial in trials]
    works, keys = {row.work for row in blanks}, {row.key for row in blanks}
    rows = {row.key: row for row in scores.judged(earlier) if row.work in works and row.status == "ok"}
    borrowed = [
        row._replace(note=f"{REUSED} on {row.device}")
        for row in reused
        if row.work in works and row.mode in THEIRS and row.status == "ok" and row.key not in keys | rows.keys()
    ]
    rows |= {row.key: row for row in borrowed}
    if csv:
        TABLE.append(csv, [row._replace(device=survey.device) for row in borrowed])
    left = [trial for trial, blank in zip(trials, blanks) if blank.key not in rows]
    if not quiet:
        console.print(f"{survey.device}: {len(left)} trials, prepared by up to {survey.workers} workers at once")
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # no worker may be left paused
    try:
        with progress() as bar, contextlib.suppress(KeyboardInterrupt), contextlib.closing(survey.rows(left)) as found:
            for row in bar.track(found, total=len(left), description=""):
                rows[row.key] = row
                if csv:
                    TABLE.append(csv, [row])
                if not quiet:
                    console.print(scores.line(row), soft_wrap=True)
    finally:
        signal.signal(signal.SIGTERM, before)
    if missing := len(keys - rows.keys()):
        console.print(f"{missing} of {len(keys)} trials were not reached." + " Go on with --resume." * bool(csv))
    return list(rows.values())
