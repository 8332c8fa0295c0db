"""A layer on arrays that stay on the WebGPU device, beside PyTorch."""

import contextlib
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from .. import runtime, webgpu
from ..arrays.adapter import locate, opened
from ..errors import Error
from ..problem import Spec, round_up
from ..settings import Options
from . import measuring, report, timing
from .cases import Case, Setup

PERIOD = 2 * 1_000_003  # operands repeat this many random values, so that gigabytes need not cross the bus
SLICES, SLICE = 8, 1 << 15  # of the result, compared with the peer's
TIMINGS = 3  # the first may pay for clearing new buffers
TOLERANCE = {"float32": 1e-3, "float16": 3e-2}  # of the root mean square


def describe(setup: Setup) -> tuple[str, str]:
    device, peer = measuring.describe(setup)
    return webgpu.adapter(), f"{peer} on {device}"


def _program(case: Case) -> runtime.Program:
    return runtime.Program(case.call, case.read(case.specs("webgpu")), Options())


def compile_all(cases: Sequence[Case], setup: Setup) -> None:
    def load(case: Case) -> None:
        with contextlib.suppress(Error):
            _program(case).runner  # noqa: B018

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(load, cases))


@cache
def _period(dtype: str, place: str, seed: int) -> tuple[torch.Tensor, webgpu.Array]:
    values = np.random.default_rng(seed).standard_normal(PERIOD).astype(dtype)
    return torch.from_numpy(values).to(place), webgpu.asarray(values)


def _operand(spec: Spec, place: str, seed: int) -> tuple[torch.Tensor, webgpu.Array]:
    """The same values for PyTorch and for WebGPU."""
    tensor, period = _period(spec.dtype, place, seed)
    array, encoder = webgpu.Array(spec), opened().create_command_encoder()
    source, target = (locate(a.block.address)[0] for a in (period, array))
    for start in range(0, array.nbytes, period.nbytes):
        encoder.copy_buffer_to_buffer(source, 0, target, start, round_up(min(period.nbytes, array.nbytes - start), 4))
    opened().queue.submit([encoder.finish()])
    return tensor.repeat(array.nbytes // period.nbytes + 1).as_strided(spec.shape, spec.strides), array


def _fault(got: webgpu.Array, expected: torch.Tensor) -> str:
    laid_out = expected.new_empty_strided(got.shape, got.spec.strides).copy_(expected)
    flat, size = laid_out.as_strided([expected.numel()], [1]), got.dtype.itemsize
    count = min(SLICE, len(flat))
    starts = np.unique(np.linspace(0, len(flat) - count, SLICES).astype(int)).tolist()
    ours = np.concatenate([got.block.read(start * size, count * size).view(got.dtype) for start in starts])
    theirs = torch.cat([flat[start : start + count] for start in starts]).double().cpu().numpy()
    error = np.abs(ours - theirs).max() / np.sqrt(np.mean(theirs**2))
    return "" if error <= TOLERANCE[got.dtype.name] else f"differs from the peer by {error:.2g} of a typical value"


def measure(case: Case, time_peer: bool, setup: Setup) -> dict[str, Any]:
    program = _program(case)
    measuring.configure(setup, autotune=time_peer)
    pairs = [_operand(spec, setup.place, seed) if spec else (None, None) for seed, spec in enumerate(case.specs())]
    peer = measuring.through_torch(case, setup, *(tensor for tensor, _ in pairs[:3]))[1]
    ours = partial(runtime.run, case.call, [spec and array for spec, (_, array) in zip(program.specs, pairs)])
    found: dict[str, Any] = {"note": _fault(ours(), peer.once())}
    if time_peer:
        found["peer_us"] = timing.on_gpu(peer) if setup.place == "cuda" else timing.in_turns([peer])[0]
    measuring.probe()  # waits, so that the two do not share the GPU
    if setup.place == "cuda" and torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0]:
        torch.cuda.empty_cache()
    schedule = program.schedule
    found |= {"algorithm": schedule.algorithm, "category": schedule.category, "tiles": report.tiles(schedule)}
    seconds = statistics.median(program.backend.seconds(ours, program.device, 0) for _ in range(TIMINGS))
    return found | {"convolt_us": 1e6 * seconds, "estimate_us": schedule.cost}
