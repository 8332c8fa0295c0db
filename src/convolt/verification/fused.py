"""Checks the steps of one of a fused graph's problems: in guarded memory, by sampled elements."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..planning import Step, lay_out
from ..problem import Buffer, Conv, View, parts_of, views_of
from ..problem.passes import ConvPass, Moments, Pass
from . import elements, passes
from .buffers import Patterned, Site, WrongResult, run_guarded
from .intervals import Interval
from .spot_check import thinned

PRODUCTS, FEWEST_SAMPLES = 2**20, 16
LIVE_TERMS = 8  # of a filter, when every pixel of a channel must be computed


def _parts(problem: Any) -> tuple[Sequence[Any], Pass | None]:
    """Its convolution or its gathers, and its pass."""
    if isinstance(problem, ConvPass):
        return [problem.conv], problem.after
    return ([], problem) if isinstance(problem, Pass) else (parts_of(problem), None)


def _results(problem: Any) -> dict[Buffer, View]:
    parts, after = _parts(problem)
    views = [part.result for part in parts]
    for output in after.outputs if after else ():
        views += [output] if isinstance(output, View) else output[:2] if isinstance(output, Moments) else output[:1]
    return {view.buffer: view for view in views}


def _positive(values: np.ndarray) -> np.ndarray:
    return 0.25 + abs(values) / 2


def _distributions(after: Pass) -> dict[Buffer, Callable[[np.ndarray], np.ndarray]]:
    """Where normal values would leave a branch untried. What each channel has one of is positive, as a variance must
    be, and what is tested for equality is a small whole number, as a pooling's winner is."""
    operands, ops = after.operands, after.expression.ops
    found: dict[Buffer, Any] = {view.buffer: _positive for view in views_of(operands) if math.prod(view.shape[2:]) == 1}
    for op in (ops[i] for test in ops if test.name == "eq" for i in test.inputs):
        if op.name == "take":
            found[operands[op.detail[0]].buffer] = lambda x: np.floor(3 * abs(x))  # type: ignore[union-attr]
    return found


def _filter_offsets(conv: Conv, terms: np.ndarray) -> np.ndarray:
    """Of these terms of every element's sum."""
    summed, *taps = elements.unravel(terms, elements.summed(conv))
    groups, other = np.ogrid[: conv.groups, : conv.k if conv.role == "forward" else conv.c]
    channels = (other[..., None], summed) if conv.role == "forward" else (summed, other[..., None])
    return elements.offsets(conv.w, [groups[..., None], *channels, *taps])


class _Trial:
    """One run of the steps. With `sparse`, a filter is zero but for a few terms."""

    def __init__(self, site: Site, problem: Any, steps: Sequence[Step], sparse: bool = False) -> None:
        self.parts, self.after = _parts(problem)
        self.terms, live = thinned(self.parts[0]) if self.parts else (None, {})
        shaping = _distributions(self.after) if self.after else {}
        for conv in (part for part in self.parts if isinstance(part, Conv) and part.role != "wgrad"):
            count = math.prod(elements.summed(conv))
            shaping |= {view.buffer: _positive for view in views_of(conv.prologue)}
            if sparse:
                self.terms = np.unique(np.random.default_rng(0).integers(0, count, LIVE_TERMS))
                live, count = {conv.w.buffer: _filter_offsets(conv, self.terms)}, len(self.terms)
            shaping[conv.w.buffer] = lambda x, count=count: x / math.sqrt(count)  # type: ignore[misc]

        results, written = _results(problem), {buffer for step in steps for buffer in step.writes}
        self.arrays = {buffer: Patterned(site, view) for buffer, view in results.items()}
        for seed, (buffer, view) in enumerate(_spans(problem, results).items()):
            self.arrays[buffer] = Patterned(site, view, seed, live.get(buffer), shaping.get(buffer))
        _run(site, steps, self.arrays)

        self.unwritten = None
        if isinstance(problem, ConvPass) and not problem.kept and problem.conv.result.buffer not in written:
            self.unwritten = problem.conv
            del results[problem.conv.result.buffer]
        tracked = [o.running for o in self.after.outputs if isinstance(o, Moments)] if self.after else []
        changed = {*results, *(view.buffer for view in views_of(tuple(tracked)))}
        # Random operands may leave a pass's function undefined, but never a convolution.
        finite = {part.result.buffer for part in self.parts}
        self.contents = {buffer: self.arrays[buffer].contents(buffer in finite) for buffer in changed}
        for buffer in self.arrays.keys() - changed:
            self.arrays[buffer].inspect(written=False)

    def given(self, view: View, offsets: np.ndarray) -> np.ndarray:
        return self.arrays[view.buffer].given(offsets)

    def left(self, view: View, place: passes.Place) -> np.ndarray:
        return self.contents[view.buffer][_offsets(view, place) - view.reach[0]]

    def read(self, view: View, place: passes.Place) -> Interval:
        """What the pass read. It is judged by the convolution's result as that was stored, if it was."""
        if self.arrays[view.buffer].values is not None:
            return Interval.exactly(self.given(view, _offsets(view, place)))
        if (conv := self.unwritten) is None:
            return Interval.exactly(self.left(view, place))
        flat = np.ravel_multi_index(np.broadcast_arrays(*place), conv.result.shape)
        exact = elements.exact(np, self.given, conv, flat.ravel(), conv.precision, self.terms)
        return Interval.around(*exact).rounded(view.dtype).map(lambda end: end.reshape(flat.shape))

    @property
    def memory(self) -> passes.Memory:
        return passes.Memory(self.read, lambda view, place: self.left(view, place).astype(np.float64))

    def samples(self, part: Any) -> np.ndarray:
        return elements.affordable(part, PRODUCTS, FEWEST_SAMPLES, self.terms)

    def fault(self, part: Any) -> str:
        flat, shape, precision = self.samples(part), part.result.shape, getattr(part, "precision", "full")
        got = self.left(part.result, elements.unravel(flat, shape))
        return elements.fault(np, self.given, part, flat, got, precision, shape, self.terms)


def _offsets(view: View, place: passes.Place) -> np.ndarray:
    """Axes of size 1 broadcast."""
    return elements.offsets(view, [index * (size > 1) for index, size in zip(place, view.shape)])


def _spans(problem: Any, results: Mapping[Buffer, View]) -> dict[Buffer, View]:
    """For each operand's buffer, a view that reaches as far as any of the problem's."""
    spans: dict[Buffer, View] = {}
    for view in (view for view in views_of(problem) if view.buffer not in results):
        (low, high), (lowest, highest) = view.reach, spans.get(view.buffer, view).reach
        spans[view.buffer] = view.restrided((2, 2), (min(low, lowest), max(high, highest)))
    return spans


def _run(site: Site, steps: Sequence[Step], arrays: Mapping[Buffer, Patterned]) -> None:
    offsets, nbytes = lay_out(steps)
    slots = {buffer: (i, 0) for i, buffer in enumerate(arrays)} | {b: (len(arrays), at) for b, at in offsets.items()}
    run_guarded(site.backend.load(steps, slots, site.device), arrays.values(), Patterned.workspace(site, nbytes))


def _faults(site: Site, problem: Any, steps: Sequence[Step]) -> Iterator[str]:
    trial = _Trial(site, problem, steps)
    yield from (trial.fault(part) for part in trial.parts if part is not trial.unwritten)
    if (after := trial.after) is None:
        return
    yield passes.stored_fault(after, trial.memory, trial.unwritten and trial.samples(trial.unwritten))
    if trial.unwritten and not all(isinstance(output, View) for output in after.outputs):
        del trial  # and its memory
        trial = _Trial(site, problem, steps, sparse=True)
    yield passes.reduced_fault(after, trial.memory)


def verify(site: Site, problem: Any, steps: Sequence[Step]) -> None:
    """Raises `WrongResult` unless the steps solve this `Conv`, `Gemm`, `Gather`, `Gathers`, `Pass` or `ConvPass`.

    Its views start at their buffers' first elements, and only a `ConvPass`'s pass reads what it writes.
    """
    if fault := next(filter(None, _faults(site, problem, steps)), ""):
        raise WrongResult(fault)
