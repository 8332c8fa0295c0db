"""The sampled checker's part for a `Pass`: some pixels of what it stores, and some channels of what it reduces."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .. import reference
from ..problem import View
from ..problem.expression import Op
from ..problem.passes import Moments, Pass, Sums
from . import elements, intervals
from .intervals import Interval

Place = Sequence[np.ndarray]
STORED = 2**14  # elements of each stored result that are compared
REDUCED = 2**16  # elements that are evaluated for each table, unless one of its sums has more
CHUNK = 2**18  # elements evaluated at a time
SUMMING = 2.0**-16  # of the sum of the terms' sizes, besides what grows with their count


class Memory(NamedTuple):
    """`before` bounds a view's elements as the pass read them, and `after` gives those that it left."""

    before: Callable[[View, Place], Interval]
    after: Callable[[View, Place], np.ndarray]


def _summed(terms: Interval, axis: int | tuple[int, ...], count: int) -> Interval:
    error = (SUMMING + reference.spread("float32", "float32", count)) * np.maximum(-terms.low, terms.high).sum(axis)
    return Interval(terms.low.sum(axis) - error, terms.high.sum(axis) + error)


def _evaluated(problem: Pass, memory: Memory, results: Sequence[int], at: Place) -> list[Interval]:
    """A row for each pixel and a column for each channel; a sum over channels needs all of them there."""
    shape = np.broadcast_shapes(*(index.shape for index in at))

    def spread(value: Interval) -> Interval:
        return value.map(lambda end: np.broadcast_to(end, shape))

    def taken(operand: int, axes: Sequence[int], fill: str, indices: list[Interval]) -> Interval:
        view, place, inside, sure = problem.operands[operand], list(at), np.True_, np.True_
        assert isinstance(view, View)
        for axis, (low, high) in zip(axes, indices):
            here = (low >= 0) & (low < view.shape[axis])
            place[axis], inside, sure = np.where(here, low, 0).astype(np.int64), inside & here, sure & (low == high)
        return memory.before(view, place).map(lambda end: np.where(inside, end, float(fill))).only_if(sure)

    def step(op: Op, inputs: list[Interval]) -> Interval:
        if op.name == "coordinate":
            return Interval.exactly(at[op.detail])
        if op.name == "channel_sum":
            return _summed(spread(inputs[0]), 1, shape[1]).map(lambda end: end[:, None])
        if op.name == "channel_max":
            return spread(inputs[0]).map(lambda end: end.max(1, keepdims=True))
        if op.name == "take":
            return taken(*op.detail, inputs)  # type: ignore[call-arg]
        operand = problem.operands[op.detail]
        return memory.before(operand, at) if isinstance(operand, View) else intervals.number(operand)

    return list(map(spread, intervals.evaluate(problem.expression, results, step)))


def _place(problem: Pass, pixels: np.ndarray, channels: np.ndarray) -> Place:
    n, *space = elements.unravel(pixels[:, None], (problem.shape[0], *problem.shape[2:]))
    return [n, channels, *space]


def _compared(memory: Memory, view: View, at: Place, bounds: Interval) -> Iterator[str]:
    got, (low, high), at = memory.after(view, at), bounds.rounded(view.dtype), np.broadcast_arrays(*at)
    got, low, high, _ = np.broadcast_arrays(got, low, high, at[0])
    if (wrong := Interval(low, high).excludes(got)).any():
        i = np.unravel_index(wrong.argmax(), wrong.shape)
        yield (
            f"{np.count_nonzero(wrong)} of {wrong.size} sampled elements of {view.buffer.name} are wrong; at "
            f"{tuple(int(index[i]) for index in at)} got {got[i]:.7g}, expected {low[i]:.7g} to {high[i]:.7g}"
        )


@np.errstate(all="ignore")
def stored_fault(problem: Pass, memory: Memory, flat: np.ndarray | None = None) -> str:
    """What is wrong with the results that it stores: in all channels of some pixels, or else in the `flat` elements.

    A sum over channels needs whole pixels, so about as many elements are then taken in that form.
    """
    stores = [pair for pair in zip(problem.expression.results, problem.outputs) if isinstance(pair[1], View)]
    if flat is None or problem.expression.sums_channels:
        (batch, channels, *space), count = problem.shape, STORED if flat is None else len(flat)
        at = _place(problem, elements.picks((batch, *space), max(count // channels, 4)), np.arange(channels)[None])
    else:
        at = elements.unravel(flat[:, None], problem.shape)
    values = _evaluated(problem, memory, [result for result, _ in stores], at)
    views = [view for _, view in stores if isinstance(view, View)]
    return next((fault for view, value in zip(views, values) for fault in _compared(memory, view, at, value)), "")


def _terms(problem: Pass, memory: Memory, result: int, pixels: np.ndarray, channels: np.ndarray) -> Interval:
    """(pixels, groups, width), for `channels` of (groups, width)."""
    every = problem.expression.sums_channels
    columns = np.arange(problem.shape[1]) if every else channels.ravel()
    kept = channels if every else np.arange(channels.size).reshape(channels.shape)
    chunks = np.array_split(pixels, min(math.ceil(pixels.size * columns.size / CHUNK), pixels.size))
    values = (_evaluated(problem, memory, [result], _place(problem, chunk, columns[None]))[0] for chunk in chunks)
    return Interval(*map(np.concatenate, zip(*(value.map(lambda end: end[:, kept]) for value in values))))


def _moments_faults(memory: Memory, moments: Moments, terms: Interval, at: Place) -> Iterator[str]:
    count, axes = terms.low[:, 0].size, (0, 2)
    mean = _summed(terms, axes, count).map(lambda end: end[:, None] / count)
    distance = abs(terms.middle - mean.middle)
    reach = terms.radius + mean.radius
    squares = Interval(np.maximum(distance - reach, 0) ** 2, (distance + reach) ** 2)
    variance = _summed(squares, axes, count).map(lambda end: end[:, None] / count)
    rstd = Interval.hull(*(1 / np.sqrt(end + moments.eps) for end in variance))
    yield from _compared(memory, moments.mean, at, mean)
    yield from _compared(memory, moments.rstd, at, rstd.widened(intervals.APPROXIMATION))
    if running := moments.running:
        for view, value in zip(running[:2], (mean, variance.map(lambda end: end * count / (count - 1)))):
            old = (1 - running.momentum) * memory.before(view, at[1:]).middle
            error = abs(running.momentum) * value.radius + SUMMING * (abs(old) + abs(value.middle))
            yield from _compared(memory, view, at[1:], Interval.around(old + running.momentum * value.middle, error))


def _table_faults(problem: Pass, memory: Memory, result: int, output: Sums | Moments) -> Iterator[str]:
    """In its first and last rows."""
    rows, width = output[0].shape[0], output.width
    length, groups = math.prod(problem.shape) // (problem.shape[1] * rows), problem.shape[1] // width
    count = min(max(REDUCED // (length * width * min(rows, 2)), 1), groups)
    others = np.random.default_rng(0).permutation(groups - 1)[: count - 1]
    channels = np.append(others, groups - 1)[:, None] * width + np.arange(width)
    for row in sorted({0, rows - 1}):
        terms, at = (
            _terms(problem, memory, result, row * length + np.arange(length), channels),
            [np.array(row), channels],
        )
        if isinstance(output, Moments):
            yield from _moments_faults(memory, output, terms, at)
            continue
        if output.weight:
            terms = intervals.product(terms, memory.before(output.weight, at))
        yield from _compared(memory, output.result, at, _summed(terms, (0, 2), length).map(lambda end: end[:, None]))


@np.errstate(all="ignore")
def reduced_fault(problem: Pass, memory: Memory) -> str:
    """What is wrong with its sums and statistics."""
    tables = (pair for pair in zip(problem.expression.results, problem.outputs) if not isinstance(pair[1], View))
    return next((fault for result, output in tables for fault in _table_faults(problem, memory, result, output)), "")  # type: ignore[arg-type]
