"""The convolutions of a run, counted by each of its processes in a shared folder, and the report on them."""

import json
import mmap
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from . import report

MOST_KINDS = 500  # in a process; a program that meets a new size on every call is not slowed without end
LISTED = 60
PYTORCH = "PyTorch"  # begins the algorithm of a layer that was handed back
FUSED = "fused"  # stands for the algorithm of a layer in a fused region
NOTICEABLE = 0.05  # of the time in convolutions


class Words(NamedTuple):
    layer: str
    direction: str
    dtype: str
    algorithm: str
    place: str


OTHERS = Words("further kinds", "", "", "", "")


@dataclass
class Kind:
    """The times are sums over the calls that have one."""

    words: Words
    calls: int = 0
    timed: int = 0
    ours_us: float = 0
    theirs_us: float = 0


@dataclass
class Tally:
    """One process's records. Counts live in a mapped file, so they are whole however the process ends."""

    folder: str
    slots: dict[object, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".counts", delete=False) as file:
            file.truncate(8 * (MOST_KINDS + 1))
            self.counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self.notes = Path(file.name).with_suffix(".jsonl").open("w", encoding="utf-8", buffering=1)
        self.describe(MOST_KINDS, OTHERS)

    def count(self, key: object) -> int:
        """Returns the kind's slot, which is MOST_KINDS for all that come too late."""
        slot = self.slots.get(key, min(len(self.slots), MOST_KINDS))
        if slot < MOST_KINDS:
            self.slots[key] = slot
        self.counts[slot] += 1
        return slot

    def describe(self, slot: int, words: Words, ours_us: float = 0, theirs_us: float = 0) -> None:
        print(json.dumps([slot, words, ours_us, theirs_us]), file=self.notes)


def read(folder: Path) -> list[Kind]:
    kinds: dict[Words, Kind] = {}
    for path in folder.glob("*.jsonl"):
        counts = memoryview(path.with_suffix(".counts").read_bytes()).cast("q")
        whole_lines = path.read_text(encoding="utf-8").split("\n")[:-1]
        for slot, (words, ours_us, theirs_us) in {n[0]: n[1:] for n in map(json.loads, whole_lines)}.items():
            kind = kinds.setdefault(words := Words(*words), Kind(words))
            kind.calls += counts[slot]
            kind.timed += counts[slot] if ours_us else 0
            kind.ours_us += counts[slot] * ours_us
            kind.theirs_us += counts[slot] * theirs_us
    return sorted((kind for kind in kinds.values() if kind.calls), key=lambda kind: -kind.theirs_us)


def _duration(us: float) -> str:
    return f"{us / 1e6:,.1f} s" if us >= 1e6 else f"{us / 1e3:.2f} ms"


def advice(kinds: Sequence[Kind]) -> list[str]:
    total = sum(kind.ours_us for kind in kinds)
    found = ["model = convolt.torch.fuse(model) also takes over the norms and activations between the convolutions."]
    found = [] if any(kind.words.algorithm == FUSED for kind in kinds) else found
    if sum(k.ours_us for k in kinds if (k.words.dtype, k.words.place) == ("float32", "cuda")) > total / 2:
        found.append(
            "Most of this time is in float32; torch.autocast halves the bytes and doubles the tensor cores' rate."
        )
    if sum(max(kind.ours_us - kind.theirs_us, 0) for kind in kinds) > NOTICEABLE * total:
        found.append(
            "Some layers are slower than PyTorch's; convolt.torch.enable(tune=True) times other tiles for them."
        )
    return found


def show(console: Console, kinds: Sequence[Kind]) -> None:
    if not kinds:
        return console.print("enable() served no convolution. Direct calls are not counted.")
    table = report.table("convolution", "pass", "type", "algorithm", "calls", "torch us", "ours us", "", words=4)
    for kind in kinds[:LISTED]:
        cells = [f"{us / kind.timed:.1f}" for us in (kind.theirs_us, kind.ours_us) if kind.timed]
        ratio = report.times(kind.theirs_us / kind.ours_us if kind.timed else None)
        table.add_row(*kind.words[:4], str(kind.calls), *(cells or ["-", "-"]), ratio)
    console.print(table)
    if kinds[LISTED:]:
        console.print(f"and {len(kinds) - LISTED} more kinds")
    if handed_back := [kind for kind in kinds if kind.words.algorithm.startswith(PYTORCH)]:
        console.print(
            f"{sum(kind.calls for kind in handed_back)} calls went to PyTorch's deterministic kernel, because that is "
            "faster here or ours is unchecked. Their time under 'ours' is that kernel's."
        )
    if any(kind.words.algorithm == FUSED for kind in kinds):
        console.print("A fused layer is timed alone, channels-last; what fusing saves around it comes on top.")
    ours, theirs = sum(kind.ours_us for kind in kinds), sum(kind.theirs_us for kind in kinds)
    if ours:
        console.print(
            f"{sum(kind.timed for kind in kinds)} timed calls: {_duration(theirs)} with PyTorch's kernels, "
            f"{_duration(ours)} with convolt's ({report.times(theirs / ours)})",
            f"Time {'saved' if ours <= theirs else 'lost'}: {_duration(abs(theirs - ours))} in kernels, "
            "not counting compiles and this report's own timing.",
            sep="\n",
        )
    if steps := advice(kinds):
        console.print("To try next:", *steps, sep="\n- ")
