"""`convolt demo`."""

import importlib.util
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer

import convolt

from .. import reference
from ..arrays import library_of
from .common import chosen_backend, console

SIZES = {"cuda": (32, 128, "float16"), "cpu": (16, 48, "float32"), "webgpu": (16, 48, "float32")}
CORNER = 24  # the side of the two opposite corners that are checked


def _volume(channels: int, side: int, dtype: str) -> np.ndarray:
    """Ripples around the centre, of another wavelength in each channel; channels-last."""
    z, y, x = np.ogrid[:side, :side, :side]
    radius = np.sqrt((z - side / 2) ** 2 + (y - side / 3) ** 2 + (x - side / 4) ** 2).astype(np.float32)
    waves = np.sin(radius[None, ..., None] * np.linspace(0.2, 2, channels, dtype=np.float32))
    return np.moveaxis(waves.astype(dtype), -1, 1)


def _mover(backend: str) -> tuple[Callable[[np.ndarray], Any], str]:
    """How to put an array where the back end computes, and what it is then."""
    if backend == "cuda" and importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return lambda array: torch.from_numpy(array).cuda(), "PyTorch tensors"
    if backend == "cuda" and importlib.util.find_spec("cupy"):
        import cupy

        return lambda a: cupy.moveaxis(cupy.asarray(np.moveaxis(a, 1, -1)), -1, 1), "CuPy arrays"
    return np.asarray, "NumPy arrays" + ", copied to the device and back in each call" * (backend != "cpu")


def _worst_misfit(plan: convolt.Plan, x: np.ndarray, w: np.ndarray, got: np.ndarray) -> float:
    worst = 0.0
    for read, kept in (slice(CORNER + 1), slice(CORNER)), (slice(-CORNER - 1, None), slice(-CORNER, None)):
        call, arrays, corner = plan.program.call, [x[..., read, read, read], w, None, None, None], (..., *[kept] * 3)
        (expected,), (tolerance,) = reference.evaluate(call, arrays), reference.tolerances(call, arrays, x.dtype.name)
        worst = max(worst, reference.misfit(got[corner], expected[corner], tolerance[corner]).max())
    return worst


def demo(
    device: Annotated[str | None, typer.Option(help="cuda, cpu or webgpu; by default the best present.")] = None,
) -> None:
    """Convolve a generated volume, check it against the float64 reference, and print the plan and the speed."""
    backend = chosen_backend(device)
    channels, side, dtype = SIZES[backend]
    x = _volume(channels, side, dtype)
    w = (np.random.default_rng(0).standard_normal((channels, channels, 3, 3, 3)) / channels).astype(dtype)
    move, kind = _mover(backend)
    operands = move(x), move(w)
    library, convolve = library_of("demo", "input", operands[0]), partial(convolt.conv3d, *operands, padding=1)
    with convolt.options(backend=backend):
        plan = convolt.plan(convolt.conv3d, *operands, padding=1)
        console.print(f"convolt.conv3d(x, w, padding=1) on {kind}\n\n{plan}\n", soft_wrap=True)
        with console.status("Compiling; later runs load the kernels from the cache"):
            start = time.perf_counter()
            got = library.to_numpy(convolve())
        console.print(f"first call {time.perf_counter() - start:.2f} s")
        program, stream = plan.program, library.stream(operands[0])
        seconds = statistics.median(program.backend.seconds(convolve, program.device, stream) for _ in range(7))
    console.print(f"speed      {seconds * 1e3:.3g} ms a call, {plan.flops / seconds / 1e9:,.0f} GFLOP/s")
    worst, checked = _worst_misfit(plan, x, w, got), 2 * channels * CORNER**3
    verdict = "right" if worst <= 1 else "WRONG"
    console.print(
        f"check      {verdict}: in {checked:,} elements beside float64, the worst error is {worst:.2f} of the bound"
    )
    if worst > 1:
        raise typer.Exit(1)
