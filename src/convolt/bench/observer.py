"""Counts the convolutions that a program runs under `enable()`, and times each kind once on both sides."""

import os
import threading
from contextlib import ExitStack, suppress
from typing import Any

import torch

from ..torch.dropin import Observation, observe
from . import timing
from .tally import FUSED, MOST_KINDS, PYTORCH, Tally, Words

_for_good = ExitStack()


def _words(seen: Observation, place: str) -> Words:
    program: Any = seen.program
    call, (input, weight, *_) = program.call, program.specs
    shapes = getattr(input, "shape", call.input_shape), getattr(weight, "shape", call.weight_shape)
    layer = " by ".join("x".join(map(str, shape)) for shape in shapes)
    if set(call.stride) != {1}:
        layer += f" stride {'x'.join(map(str, call.stride))}"
    wanted = "forward" if call.wanted == ("output",) else "grad " + "+".join(call.wanted)
    ours = FUSED if seen.fused else program.schedule.algorithm
    algorithm = f"{PYTORCH} ({seen.handed_back})" if seen.handed_back else ours
    return Words(f"{call.name} {layer}", wanted, program.results[0].dtype, algorithm, place)


class Observer:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.tally: Tally | None = None
        self.timed: dict[int, bool] = {}
        self.lock = threading.Lock()

    def __call__(self, seen: Observation) -> None:
        # The folder goes when the program ends, which a process that it left behind must survive.
        with self.lock, suppress(FileNotFoundError):
            self.tally = self.tally or Tally(self.folder)
            slot = self.tally.count((seen.program.call, seen.program.specs, seen.fused))
            if slot < MOST_KINDS and not self.timed.get(slot):
                self._describe(self.tally, slot, seen)

    def _describe(self, tally: Tally, slot: int, seen: Observation) -> None:
        gpu = seen.program.device.target.startswith("sm_")
        words = _words(seen, "cuda" if gpu else "cpu")
        if slot not in self.timed:
            tally.describe(slot, words)
        self.timed[slot] = not (gpu and torch.cuda.is_current_stream_capturing())
        if self.timed[slot]:
            sides = [timing.Side(seen.ours), timing.Side(seen.theirs)]
            with suppress(torch.OutOfMemoryError):  # the program had room for its own work, so it goes on
                for side in sides:
                    side.once()
                tally.describe(slot, words, *(map(timing.on_gpu, sides) if gpu else timing.in_turns(sides, 0.005)))


def start(folder: str) -> None:
    """Observe this process until it ends."""
    _for_good.enter_context(observe(Observer(folder)))
