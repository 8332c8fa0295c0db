"""Checks a program at its own size, however large for the reference: in guarded memory, by sampled elements."""

import math
from typing import Any

import numpy as np

from ..problem import Conv, Gather, Gemm, Spec, Together, View
from ..runtime import Program
from . import elements, guarded

MOST_BYTES = 2**30  # of a problem; the host holds it a few times over
PRODUCTS, MOST_SAMPLES = 2**22, 4096
PERIOD = 65521  # of the random values; a prime, so that no stride repeats them
LIVE_POSITIONS = 2048


def _parts(program: Program) -> list[Any]:
    return list(program.problem.parts) if isinstance(program.problem, Together) else [program.problem]


def _served(part: Any) -> bool:
    known = isinstance(part, Conv | Gemm | Gather) and getattr(part, "padding_mode", "zeros") == "zeros"
    return known and part.result.size > 0


def serves(program: Program) -> bool:
    return program.problem.bytes <= MOST_BYTES and any(map(_served, _parts(program)))


def _strided(memory: np.ndarray, view: View, low: int) -> np.ndarray:
    strides = [stride * view.itemsize for stride in view.strides]
    return np.ndarray(view.shape, view.dtype, memory, (view.offset - low) * view.itemsize, strides)


def _thinned(y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Zero all but a few positions, so that a weight gradient's sums are short. Returns their flat indices."""
    positions = y.shape[0], *y.shape[2:]
    live = np.unique(elements.picks(positions, LIVE_POSITIONS))
    y[...] = 0
    np.moveaxis(y, 1, -1)[np.unravel_index(live, positions)] = rng.standard_normal((len(live), y.shape[1]))
    return live


def _check(program: Program, index: int, part: Any) -> None:
    rng = np.random.default_rng(0)
    given: list[Spec] = list(filter(None, program.specs))
    wholes = {buffer: View.of("", spec) for buffer, spec in zip(program.buffers, given)}
    lows = {buffer: view.reach[0] for buffer, view in wholes.items()}
    memories = {
        buffer: np.resize(rng.standard_normal(PERIOD).astype(view.dtype), view.reach[1] - lows[buffer] + 1)
        for buffer, view in wholes.items()
    }
    terms, length = None, math.prod(elements.summed(part))
    repeats = isinstance(part, Conv) and any(n > 1 and not s for n, s in zip(part.y.shape, part.y.strides))
    if getattr(part, "role", "") == "weight" and length > LIVE_POSITIONS and not repeats:
        terms = _thinned(_strided(memories[part.y.buffer], part.y, lows[part.y.buffer]), rng)
        length = len(terms)
    count = min(PRODUCTS // max(length, 1), MOST_SAMPLES)
    if count < 2:
        return

    def fetch(view: View, offsets: np.ndarray) -> np.ndarray:
        return memories[view.buffer][offsets - lows[view.buffer]].astype(np.float64)

    got = guarded.run(program, [_strided(memories[b], view, lows[b]) for b, view in wholes.items()])[index]
    if np.isnan(got).any():
        raise guarded.WrongResult(f"{np.count_nonzero(np.isnan(got))} of {got.size} elements are NaN or unwritten")
    flat = elements.picks(got.shape, count)
    expected, tolerance = elements.exact(np, fetch, part, flat, program.options.precision or "full", terms)
    if fault := elements.fault(got.reshape(-1)[flat], expected, tolerance, flat, got.shape):
        raise guarded.WrongResult(fault)


def verify(program: Program) -> None:
    """Raises `WrongResult` unless the samples of each result of the program's schedule are right."""
    for index, part in enumerate(_parts(program)):
        if _served(part):
            _check(program, index, part)
