"""What a call costs the host: a small call that is repeated, and a call of a size not seen before."""

import statistics
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import convolt

from . import measuring, timing
from .cases import Setup

BURST = 100  # calls queued at a time: too few to fill a GPU's launch queue
LENGTHS = 1000


class NewLengths(NamedTuple):
    """`kernels` counts distinct CUDA kernels. `growth` is the resident memory that each thousand lengths added."""

    median_ms: float
    worst_ms: float
    kernels: int
    growth: list[int]


def host_us(side: timing.Side) -> float:
    def burst() -> float:
        measuring.probe()
        return timing.seconds(lambda: [side.run() for _ in range(BURST)]) / BURST

    with side.context():
        return 1e6 * statistics.median(burst() for _ in range(21))


def _random(setup: Setup, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=setup.place, dtype=getattr(torch, setup.dtype))


def small_call(setup: Setup, layout: str) -> dict[str, float]:
    """Microseconds of host time for each way to make one small 3x3 convolution. On a CPU that includes the sums."""
    measuring.configure(setup)
    channels, side = (32, 16) if setup.place == "cuda" else (8, 8)
    memory_format = torch.channels_last if layout == "last" else torch.contiguous_format
    x, w = _random(setup, 1, channels, side, side), _random(setup, channels, channels, 3, 3)
    arguments = x.to(memory_format=memory_format), w.to(memory_format=memory_format), None, 1, 1
    sides = {
        "PyTorch": timing.Side(partial(F.conv2d, *arguments)),
        "convolt.conv2d": timing.Side(partial(convolt.conv2d, *arguments), partial(convolt.options, **setup.options)),
        "enable()": timing.Side(partial(F.conv2d, *arguments), partial(convolt.torch.enable, **setup.options)),
    }
    return {name: host_us(side) for name, side in sides.items()}


def _resident() -> int:
    """Bytes, where the system tells."""
    status = Path("/proc/self/status")
    return 1024 * int(status.read_text().partition("VmRSS:")[2].split()[0]) if status.exists() else 0


def _kernel_counter(kernels: set[str]) -> Callable[[Any], None]:
    from ..backends.cuda.jit.compiler import variant

    return lambda program: kernels.update(variant(step, program.device.sm) for step in program.schedule.steps)


def new_lengths(setup: Setup, ours: bool) -> NewLengths:
    """The first call at each of 1,000 lengths; ours goes on for 2,000 more, to show whether memory stays flat."""
    measuring.configure(setup, autotune=False)  # autotuning would make each new length far dearer for cuDNN
    gpu = setup.place == "cuda"
    channels, shortest = (128, 8000) if gpu else (8, 100)
    lengths = shortest + np.random.default_rng(0).permutation(3 * LENGTHS).reshape(3, -1)
    samples, w = _random(setup, channels * int(lengths.max())), _random(setup, channels, channels, 7)
    kernels: set[str] = set()
    count, seen = _kernel_counter(kernels) if gpu else id, list[Any]()
    times, growth = [], []
    with convolt.torch.enable(**setup.options) if ours else nullcontext(), convolt.torch.observe(seen.append):
        F.conv1d(samples[: channels * (shortest - 1)].view(1, channels, -1), w, None, 1, 3)
        for thousand in lengths[: 3 if ours else 1].tolist():
            before = _resident()
            for length in thousand:
                x = samples[: channels * length].view(1, channels, length)
                measuring.probe()
                times.append(1e3 * timing.seconds(partial(F.conv1d, x, w, None, 1, 3)))
                while seen:
                    count(seen.pop().program)
            growth.append(_resident() - before)
    return NewLengths(statistics.median(times[:LENGTHS]), max(times), len(kernels), growth)
