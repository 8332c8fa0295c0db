"""Counts the convolutions that a program runs under `enable()`, and times each kind once on both sides."""

from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console

from ..torch import Observation
from . import report, timing

MOST_TIMED = 500  # kinds; a program that meets a new size on every call is not slowed without end
LISTED = 60


@dataclass
class Kind:
    words: tuple[str, ...]
    calls: int = 0
    ours_us: float = 0
    theirs_us: float = 0


def _words(program: Any) -> tuple[str, ...]:
    call, (input, weight, *_) = program.call, program.specs
    shapes = getattr(input, "shape", call.input_shape), getattr(weight, "shape", call.weight_shape)
    layer = " by ".join("x".join(map(str, shape)) for shape in shapes)
    if set(call.stride) != {1}:
        layer += f" stride {'x'.join(map(str, call.stride))}"
    wanted = "forward" if call.wanted == ("output",) else "grad " + "+".join(call.wanted)
    return f"{call.name} {layer}", wanted, program.results[0].dtype, program.schedule.algorithm


class Tally:
    def __init__(self) -> None:
        self.kinds: dict[Any, Kind] = {}

    def __call__(self, seen: Observation) -> None:
        key, gpu = (seen.program.call, seen.program.specs), seen.program.device.target.startswith("sm_")
        kind = self.kinds.get(key) or self.kinds.setdefault(key, Kind(_words(seen.program)))
        kind.calls += 1
        if kind.ours_us or len(self.kinds) > MOST_TIMED or (gpu and torch.cuda.is_current_stream_capturing()):
            return
        sides = [timing.Side(seen.ours), timing.Side(seen.theirs)]
        for side in sides:
            side.once()
        kind.ours_us, kind.theirs_us = map(timing.on_gpu, sides) if gpu else timing.in_turns(sides, 0.005)

    def show(self, console: Console) -> None:
        if not self.kinds:
            return console.print("convolt served no convolution.")
        kinds = sorted(self.kinds.values(), key=lambda kind: -kind.calls * kind.theirs_us)
        table = report.table("convolution", "pass", "type", "algorithm", "calls", "torch us", "ours us", "", words=4)
        for kind in kinds[:LISTED]:
            times = kind.theirs_us, kind.ours_us
            cells = [*(f"{t:.1f}" for t in times), report.times(times[0] / times[1])] if kind.ours_us else []
            table.add_row(*kind.words, str(kind.calls), *cells)
        console.print(table)
        if kinds[LISTED:]:
            console.print(f"and {len(kinds) - LISTED} more kinds")
        if timed := [kind for kind in kinds if kind.ours_us]:
            ours, theirs = (sum(k.calls * getattr(k, side) for k in timed) / 1e3 for side in ("ours_us", "theirs_us"))
            console.print(
                f"{sum(kind.calls for kind in timed)} timed calls: {theirs:.2f} ms with PyTorch's kernels, "
                f"{ours:.2f} ms with convolt's ({report.times(theirs / ours)})"
            )
