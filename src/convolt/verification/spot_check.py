"""Checks a program at its own size, however large for the reference: in guarded memory, by sampled elements."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..problem import Buffer, Conv, Gather, Spec, View, parts_of
from ..problem.sliding import resized
from ..problem.stream_call import StreamCall
from ..runtime import Program
from . import elements
from .buffers import Patterned, WrongResult, run_guarded

PRODUCTS, FEWEST_SAMPLES = 2**22, 2
LIVE_POSITIONS = 2048
JOINED = Buffer("joined")  # a stream's history followed by its chunk, which is nowhere in memory


def _joined(call: StreamCall, chunk: View) -> View:
    spec = Spec(resized(chunk.shape, call.rank, call.slide.held + call.slide.length))
    return View(JOINED, chunk.dtype, spec.shape, spec.strides)


def _streamed(call: StreamCall, named: Mapping[str, View], precision: str) -> list[Conv | Gather]:
    """A step as if its inputs were joined first: what it must leave in the history, and its outputs."""
    joined, (_, start, _, count, drop) = _joined(call, named["input"]), call.slide
    axis, total = len(joined.shape) - call.rank, joined.shape[-call.rank]
    kept = Gather.copy(joined.narrow(axis, drop, total - drop), named["history"].narrow(axis, 0, total - drop))
    if call.whole is None:
        return [kept]
    begin, stop = call.track.inputs(start, count, total)
    views = {**named, "input": joined.narrow(axis, begin, stop - begin)}
    return [kept, call.whole.over("output", named["output"], precision, **views)]


def thinned(part: Any) -> tuple[np.ndarray | None, dict[Buffer, np.ndarray]]:
    """A weight gradient's sums are short if y is zero at all but a few positions. Returns those, and their offsets."""
    positions = elements.summed(part)
    if getattr(part, "role", "") != "wgrad" or math.prod(positions) <= LIVE_POSITIONS or part.y.overlaps_itself:
        return None, {}
    terms = np.unique(elements.picks(positions, LIVE_POSITIONS))
    n, *outs = elements.unravel(terms[:, None], positions)
    return terms, {part.y.buffer: elements.offsets(part.y, [n, np.arange(part.y.shape[1]), *outs])}


def _check(program: Program, wholes: list[View], part: Any, written: set[Buffer]) -> None:
    (terms, live), operands = thinned(part), len(wholes) - len(program.results)
    arrays = {
        view.buffer: Patterned(program, view, seed if seed < operands else None, live.get(view.buffer))
        for seed, view in enumerate(wholes)
    }
    named = {view.buffer.name: view for view in wholes}
    workspace = Patterned.workspace(program, program.workspace_bytes)
    run_guarded(program.load(program.schedule.steps), arrays.values(), workspace)

    def fetch(view: View, offsets: np.ndarray) -> np.ndarray:
        if view.buffer is not JOINED:
            return arrays[view.buffer].given(offsets)
        call: Any = program.call
        at = elements.unravel(offsets, _joined(call, named["input"]).shape)
        axis, later = len(at) - call.rank, at.copy()
        later[axis] = at[axis] - call.slide.held
        history = named["history"].narrow(axis, 0, call.slide.held)
        return elements.read(np, fetch, history, at) + elements.read(np, fetch, named["input"], later)

    result, flat = part.result, elements.affordable(part, PRODUCTS, FEWEST_SAMPLES, terms)
    got = arrays[result.buffer].samples(elements.offsets(result, elements.unravel(flat, result.shape)))
    for buffer in arrays.keys() - {result.buffer}:
        arrays[buffer].inspect(buffer in written)
    if fault := elements.fault(np, fetch, part, flat, got, program.options.precision or "full", result.shape, terms):
        raise WrongResult(fault)


def verify(program: Program) -> None:
    """Raises `WrongResult` unless the samples of each result of the program's schedule are right."""
    wholes = program.views
    parts: Sequence[Any] = parts_of(program.problem)
    if isinstance(program.call, StreamCall):
        parts = _streamed(program.call, {v.buffer.name: v for v in wholes}, program.options.precision or "full")
    for part in parts:
        if part.result.size:
            _check(program, wholes, part, {other.result.buffer for other in parts})
