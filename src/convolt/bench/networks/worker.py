"""What a worker does, in the order in which it is asked. Each process holds one step for all its life."""

import multiprocessing
import os
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from .. import measuring, timing
from .steps import Settings, Step
from .zoo import Job

GIB = 2**30
SAMPLED = 1 << 18  # elements of the outputs, and of the gradients
FEWEST_STEPS, TIMED_SECONDS, AMPLE_SECONDS = 3, 0.4, 2
SHARED, QUEUED_SECONDS = 1.5, 5  # a step on a shared GPU takes about twice as long; the longest wait for that to end
LISTED_KERNELS, NAME_LENGTH = 16, 60

_held: dict[str, Any] = {}


class Sample(NamedTuple):
    """Evenly spaced elements. `finite` speaks of all the outputs and gradients."""

    outputs: np.ndarray
    gradients: np.ndarray
    finite: bool


def free_gib() -> float:
    return torch.cuda.mem_get_info()[0] / GIB


def build(job: Job, mode: str, layout: str, settings: Settings, compile_threads: int) -> None:
    multiprocessing.current_process().daemon = False  # or it could not start processes that compile
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(compile_threads))
    measuring.keep_our_kernels()
    if precision := "full" if mode == "reference" else settings.precision:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "full"
    if settings.threads:
        torch.set_num_threads(settings.threads)
    _held["step"] = step = Step(job, mode, layout, settings)
    _held["context"] = step.context()
    _held["context"].__enter__()


def _step() -> list[torch.Tensor]:
    outputs = _held["step"]()
    measuring.probe()
    return outputs


def first_call(autotune: bool) -> None:
    """Whatever compiles does so here. cuDNN keeps its choices by `deterministic`, so an untuned one is not reused."""
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = autotune, not autotune
    _step()


def settle() -> None:
    """What compiles only at a second call must not do so during a turn. Memory is then left to the others."""
    _step()
    torch.backends.cudnn.deterministic = False
    torch.cuda.empty_cache()


def _spaced(tensors: Sequence[torch.Tensor]) -> np.ndarray:
    if not tensors:
        return np.empty(0)
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    return flat[:: len(flat) // SAMPLED | 1].double().cpu().numpy()


def warm(autotune: bool, gib: float) -> Sample:
    """cuDNN tries its algorithms, with a workspace that leaves the other workers their memory."""
    step = _held["step"]
    torch.backends.cudnn.benchmark = autotune
    if step.settings.place == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(gib * GIB / torch.cuda.mem_get_info()[1], 1.0))
    outputs = _step()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in step.parameters]
    finite = bool(torch.stack([tensor.isfinite().all() for tensor in outputs + gradients]).all())
    return Sample(_spaced(outputs), _spaced(gradients), finite)


def wall_clock() -> dict[str, float | None]:
    """The median step, each waited for. The first is not counted: paused workers may have left work on the GPU."""
    gpu = _held["step"].settings.place == "cuda"
    _step()
    if gpu:
        torch.cuda.reset_peak_memory_stats()
    times: list[float] = []
    with timing.steady_heap() as tidy:
        while sum(times) < (AMPLE_SECONDS if len(times) < FEWEST_STEPS else TIMED_SECONDS):
            tidy()
            times.append(timing.seconds(_step))
    peak = torch.cuda.max_memory_allocated() / GIB if gpu else None
    torch.cuda.empty_cache()
    _held["seconds"] = statistics.median(times)
    return {"ms": 1e3 * _held["seconds"], "peak_gib": peak}


def load_profiler() -> None:
    """Its first start is slow, and launches stay slower after it: so this follows the wall clock."""
    with profile(activities=[ProfilerActivity.CUDA]):
        torch.zeros(1, device="cuda").item()


def trace() -> None:
    """A paused worker's queued kernels still share the GPU, so this first waits for a step of the usual length."""
    deadline = time.monotonic() + QUEUED_SECONDS
    while timing.seconds(_step) > SHARED * _held["seconds"] and time.monotonic() < deadline:
        pass
    with profile(activities=[ProfilerActivity.CUDA]) as _held["trace"]:
        _step()
    torch.cuda.empty_cache()


def covered(spans: Sequence[tuple[float, float]]) -> float:
    """The length of their union. Kernels overlap on streams of their own, and by programmatic dependent launch."""
    total, reached = 0.0, -np.inf
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def gpu_time() -> dict[str, Any]:
    events = [e for e in _held["trace"].events() if e.device_type == DeviceType.CUDA and not e.is_user_annotation]
    if not events:
        raise RuntimeError("the profiler saw no kernel")
    spent, launches = Counter[str](), Counter[str]()
    for event in events:
        name = event.name.removeprefix("void ").replace("at::native::", "").replace("(anonymous namespace)::", "")
        spent[name[:NAME_LENGTH]] += event.time_range.elapsed_us()
        launches[name[:NAME_LENGTH]] += 1
    return {
        "gpu_ms": covered([(event.time_range.start, event.time_range.end) for event in events]) / 1e3,
        "launches": len(events),
        "kernels": " | ".join(f"{n} {us / 1e3:.2f}*{launches[n]}" for n, us in spent.most_common(LISTED_KERNELS)),
    }
