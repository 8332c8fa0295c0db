"""Times one step of a whole network by the wall clock: training under autocast, or inference."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

import convolt

from ..errors import DeviceError
from ..problem.views import Shape
from ..runtime import Program
from . import measuring, models, timing
from .cases import LAYOUTS, Setup

MODES = ("eager", "enable", "fuse", "stream", "compile")
OURS = ("enable", "fuse", "stream")
SAMPLED_OUTPUTS = 4096
ROUNDS = 5


class Workload(NamedTuple):
    """`more` is the mode that this network offers beyond `enable`, if any."""

    build: Callable[..., torch.nn.Module]
    on_gpu: Shape
    on_cpu: Shape
    more: str | None = None


WORKLOADS = {
    "unet3d.train": Workload(models.UNet3d, (2, 1, 128, 128, 128), (1, 1, 32, 64, 64), "fuse"),
    "unet3d.infer": Workload(models.UNet3d, (1, 1, 128, 128, 128), (1, 1, 32, 64, 64), "fuse"),
    "resnet50.train": Workload(models.resnet50, (128, 3, 224, 224), (4, 3, 224, 224), "fuse"),
    "resnet50.infer": Workload(models.resnet50, (1, 3, 224, 224), (1, 3, 224, 224), "fuse"),
    "resnet18.train": Workload(models.resnet18, (128, 3, 224, 224), (8, 3, 224, 224), "fuse"),
    "resnet18.infer": Workload(models.resnet18, (1, 3, 224, 224), (1, 3, 224, 224), "fuse"),
    "convnext.train": Workload(models.convnext_tiny, (128, 3, 224, 224), (4, 3, 224, 224)),
    "convnext.infer": Workload(models.convnext_tiny, (1, 3, 224, 224), (1, 3, 224, 224)),
    "video.infer": Workload(models.VideoDecoder, (1, 16, 3, 60, 104), (1, 16, 2, 6, 8), "stream"),
    "vocoder.train": Workload(models.vocoder, (16, 80, 32), (1, 80, 32)),
    "vocoder.infer": Workload(models.vocoder, (1, 80, 800), (1, 80, 100)),
}


class Trial(NamedTuple):
    name: str
    mode: str
    layout: str


class Timed(NamedTuple):
    """`outputs` is a sample of the first step's result, to compare between modes."""

    ms: float
    peak_bytes: int | None
    outputs: np.ndarray


def trials() -> Iterator[Trial]:
    for name, workload in WORKLOADS.items():
        layouts = LAYOUTS if len(workload.on_gpu) > 3 else LAYOUTS[:1]  # PyTorch has no channels-last conv1d
        modes = (mode for mode in MODES if mode in ("eager", "enable", "compile", workload.more))
        yield from (Trial(name, mode, layout) for mode in modes for layout in layouts)


@cache
def _network(build: Callable[..., torch.nn.Module], **variant: bool) -> torch.nn.Module:
    torch.manual_seed(0)
    return build(**variant)


def _step(trial: Trial, setup: Setup) -> timing.Side:
    workload, dtype = WORKLOADS[trial.name], getattr(torch, setup.dtype)
    training = trial.name.endswith(".train")
    mixed = training and dtype.itemsize == 2
    shape = workload.on_gpu if setup.place == "cuda" else workload.on_cpu
    last = torch.channels_last_3d if len(shape) == 5 else torch.channels_last
    placed: dict[str, Any] = {"device": setup.place, "dtype": torch.float32 if mixed else dtype}
    if trial.layout == "last":
        placed["memory_format"] = last
    variant = {"streaming": True} if trial.mode == "stream" else {}
    model: Any = copy.deepcopy(_network(workload.build, **variant)).to(**placed).train(training)
    torch.manual_seed(1)
    x = torch.randn(shape, device=setup.place).to(**placed, copy=True)
    if trial.mode == "fuse":
        model = convolt.torch.fuse(model)
    elif trial.mode == "compile":
        model = torch.compile(model, dynamic=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9) if training else None

    def step() -> torch.Tensor:
        with torch.autocast(setup.place, dtype if mixed else None, mixed), torch.set_grad_enabled(training):
            output = model(x)
        if optimizer:
            output.float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        measuring.probe()
        return output.detach()

    return timing.Side(step, partial(convolt.torch.enable, **setup.options) if trial.mode in OURS else nullcontext)


def rehearse(trial: Trial, setup: Setup) -> list[Any]:
    """The launches of one step, noted instead of run, so that they can all compile at once. cuDNN autotunes."""
    from ..backends.cuda.jit import pickling  # noqa: F401 (lets launches be sent)

    launches: list[Any] = []

    def noted(program: Program) -> Callable[..., None]:
        launches.extend(program.schedule.steps)
        return lambda *_: None

    measuring.configure(setup)
    with mock.patch.object(Program, "runner", property(noted)):
        _step(trial, setup).once()
    return list({id(launch): launch for launch in launches}.values())


def _prepared(trial: Trial, setup: Setup) -> tuple[timing.Side, int | None, np.ndarray]:
    """A trial after its first two steps. Its peak memory leaves out what the trials before it hold."""
    gpu = setup.place == "cuda"
    held = torch.cuda.memory_allocated() if gpu else 0
    side = _step(trial, setup)
    first = side.once().flatten()
    outputs = first[:: len(first) // SAMPLED_OUTPUTS | 1].double().cpu().numpy()
    del first
    if gpu:
        torch.cuda.reset_peak_memory_stats()
    if not side.once().isfinite().all():
        raise DeviceError(f"in mode {trial.mode}, the second step's output is not finite")
    return side, torch.cuda.max_memory_allocated() - held if gpu else None, outputs


def measure(trials: Sequence[Trial], setup: Setup) -> list[Timed]:
    """The trials of one network take turns, since a step at batch 1 drifts with the speed of the host."""
    measuring.configure(setup)
    torch.compiler.reset()
    sides, peaks, outputs = zip(*(_prepared(trial, setup) for trial in trials))
    return list(map(Timed, [us / 1e3 for us in timing.in_turns(sides, rounds=ROUNDS)], peaks, outputs))
