"""Padding, upsampling and pooling, as arithmetic on elements taken by index. So they ride in a norm pass.

Each is described one axis at a time, by the taps of an output position. A gradient gathers, never scatters: an input
position looks at the few outputs that may have read it, so no sum needs atomics.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add, and_, mul
from typing import NamedTuple

from ...problem import cdiv
from ...problem.views import Shape
from ..autodiff import Variable, derived
from ..values import Graph, Unsupported, Value, resized
from .convolution import Padded, Upsampled

MOST_TAPS = 32  # that a kernel unrolls
MOST_GRADIENT_TAPS = 16  # in one pass; beyond that, a pass for each axis reads less
Taps = list[tuple[Value, Value | float]]  # indices and their weights


class Resampling(NamedTuple):
    """One axis with `size` outputs. `taps(o)` is what output o reads. Input i is read by none but the `readers`
    outputs from `first_reader(i)` on."""

    size: int
    taps: Callable[[Value], Taps]
    first_reader: Callable[[Value], Value]
    readers: int

    def transposed_taps(self, i: Value) -> Taps:
        outputs = [self.first_reader(i) + j for j in range(self.readers)]
        return [
            (o, reduce(add, (at.apply("eq", i).where(weight, 0.0) for at, weight in self.taps(o)))) for o in outputs
        ]


def _combinations(axes: dict[int, list]) -> list[dict]:
    if math.prod(map(len, axes.values())) > MOST_TAPS:
        raise Unsupported(f"a window has more than {MOST_TAPS} elements")
    return [dict(zip(axes, choice)) for choice in itertools.product(*axes.values())]


def _weighted(x: Value, axes: dict[int, Taps], shape: Shape, dtype: str, guarded: bool = False) -> Value:
    """With `guarded`, a weight of zero marks an element outside the window, whose NaN must not spread."""
    terms = []
    for choice in _combinations(axes):
        weight = reduce(mul, (weight for _, weight in choice.values()))
        term = x.take({axis: index for axis, (index, _) in choice.items()}) * weight
        terms.append(weight.apply("ne", 0).where(term, 0) if guarded else term)
    return reduce(add, terms).to(dtype).broadcast(shape)


def _resampled(x: Variable, axes: Sequence[Resampling], dtype: str, origin: object = None) -> Variable:
    graph, shape = x.value.graph, (*x.shape[:2], *(axis.size for axis in axes))
    numbered = dict(enumerate(axes, -len(axes)))

    def rule(dy: Value) -> list[Value]:
        together = math.prod(axis.readers for axis in axes) <= MOST_GRADIENT_TAPS
        for group in [list(numbered)] if together else [[i] for i in numbered]:
            target = reduce(lambda shape, i: resized(shape, i, x.shape[i]), group, dy.shape)
            taps = {i: numbered[i].transposed_taps(graph.coordinate(target, i)) for i in group}
            dy = _weighted(dy, taps, target, x.dtype if -1 in group else "float32", guarded=True)
        return [dy]

    taps = {i: axis.taps(graph.coordinate(shape, i)) for i, axis in numbered.items()}
    return derived(_weighted(x.value, taps, shape, dtype), [x], rule, origin)


def nearest(x: Variable, factors: Shape, dtype: str) -> Variable:
    def axis(size: int, factor: int) -> Resampling:
        return Resampling(size * factor, lambda o: [(o // factor, 1.0)], lambda i: i * factor, factor)

    return _resampled(x, list(map(axis, x.shape[2:], factors)), dtype, Upsampled(x, factors))


def linear(x: Variable, sizes: Shape, steps: Sequence[float], align_corners: bool, dtype: str) -> Variable:
    """`steps` are the distances between neighbouring outputs, in input pixels."""
    graph = x.value.graph

    def axis(size: int, outputs: int, step: float) -> Resampling:
        half, scale, last = 0.0 if align_corners else 0.5, graph.number(step), graph.number(size - 1)
        if size == 1 or not step or max(size, outputs) > 2**20:  # float32 positions must be exact to a small margin
            raise Unsupported("an interpolated axis has one element, or over 2^20")

        def taps(o: Value) -> Taps:
            position = ((o.apply("to_float") + half) * scale - half).apply("maximum", 0)
            left = position.apply("to_int").apply("minimum", last)
            fraction = position - left.apply("to_float")
            return [(left, 1 - fraction), ((left + 1).apply("minimum", last), fraction)]

        # Input i is read by the outputs whose positions lie between i - 1 and i + 1.
        factor = outputs // size
        if not align_corners and factor % 2 == 0 and step * factor == 1:
            return Resampling(outputs, taps, lambda i: i * factor - factor // 2, 2 * factor)
        stretch = graph.number(1 / step)

        def first_reader(i: Value) -> Value:
            return ((i.apply("to_float") - (1 - half)) * stretch - half).apply("floor").apply("to_int")

        return Resampling(outputs, taps, first_reader, math.ceil(2 / step) + 2)

    return _resampled(x, list(map(axis, x.shape[2:], sizes, steps)), dtype)


class Window(NamedTuple):
    """One axis of a pooling with `size` outputs."""

    size: int
    taps: int
    stride: int
    padding: int

    def indices(self, o: Value) -> list[Value]:
        return [o * self.stride + (tap - self.padding) for tap in range(self.taps)]

    @property
    def readers(self) -> int:
        return cdiv(self.taps, self.stride)

    def first_reader(self, i: Value) -> Value:
        return (i + self.padding) // self.stride - (self.readers - 1)


def average_pool(x: Variable, windows: Sequence[Window], count_padding: bool, dtype: str) -> Variable:
    graph = x.value.graph

    def axis(size: int, window: Window) -> Resampling:
        margin = window.padding * count_padding
        end = graph.number(size + margin)

        def taps(o: Value) -> Taps:
            indices = window.indices(o)
            count = (indices[-1] + 1).apply("minimum", end) - indices[0].apply("maximum", -margin)
            return [(index, 1 / count.apply("maximum", 1).apply("to_float")) for index in indices]

        return Resampling(window.size, taps, window.first_reader, window.readers)

    return _resampled(x, list(map(axis, x.shape[2:], windows)), dtype)


def max_pool(x: Variable, windows: Sequence[Window]) -> Variable:
    graph, shape = x.value.graph, (*x.shape[:2], *(window.size for window in windows))
    numbered = dict(enumerate(windows, -len(windows)))
    choices = _combinations({i: window.indices(graph.coordinate(shape, i)) for i, window in numbered.items()})
    best, winner = graph.constant(-math.inf), graph.constant(-1.0)
    for tap, choice in enumerate(choices):
        # As in PyTorch, the first of equals wins, and the last NaN.
        element, inside = x.value.take(choice, -math.inf), reduce(and_, (index >= 0 for index in choice.values()))
        better = (element > best) | element.apply("ne", element) | ((winner < 0) & inside)
        best, winner = better.where(element, best), better.where(tap, winner)
    winners = winner.to("float16").broadcast(shape)  # the narrowest type that a view can have, and exact for a tap

    def rule(dy: Value) -> list[Value]:
        here, terms = {i: x.value.coordinate(i) for i in numbered}, []
        readers = {i: [w.first_reader(here[i]) + j for j in range(w.readers)] for i, w in numbered.items()}
        for outputs in _combinations(readers):
            offsets = [here[i] + w.padding - outputs[i] * w.stride for i, w in numbered.items()]
            tap = reduce(lambda tap, i: tap * windows[i].taps + offsets[i], range(1, len(windows)), offsets[0])
            inside = reduce(and_, (offset < w.taps for offset, w in zip(offsets, windows)))
            won = winners.take(outputs, -1.0).apply("eq", tap.apply("to_float"))
            terms.append((won & inside).where(dy.take(outputs), 0))
        return [reduce(add, terms).to(x.dtype).broadcast(x.shape)]

    return derived(best.to(x.dtype).broadcast(shape), [x], rule)


def _padded_index(graph: Graph, at: Value, size: int, mode: str) -> Value:
    last = graph.number(size - 1)
    if mode == "replicate":
        return at.apply("maximum", 0).apply("minimum", last)
    if mode == "reflect":
        return last - (last - at.apply("abs")).apply("abs")
    return (at < 0).where(at + last + 1, (at > last).where(at - last - 1, at)) if mode == "circular" else at


def pad(x: Variable, padding: tuple[tuple[int, int], ...], mode: str, fill: float = 0.0) -> Variable:
    """`padding` has a pair for each spatial axis; a negative amount crops."""
    graph, padded = x.value.graph, {i: pair for i, pair in enumerate(padding, -len(padding)) if any(pair)}
    if not padded:
        return x
    shape = (*x.shape[:2], *(n + sum(pair) for n, pair in zip(x.shape[2:], padding)))
    shifted = {i: graph.coordinate(shape, i) - graph.number(before) for i, (before, _) in padded.items()}
    result = x.value.take({i: _padded_index(graph, at, x.shape[i], mode) for i, at in shifted.items()}, fill)

    def rule(dy: Value) -> list[Value]:
        for i, (before, after) in padded.items():
            target = resized(dy.shape, i, x.shape[i])
            at, start, last = graph.coordinate(target, i), graph.number(before), graph.number(x.shape[i] - 1)
            terms = [dy.take({i: at + start})]
            # Each element of a border adds to the one that it copies.
            border = [graph.constant(-1 - j) for j in range(before)] + [last + (1 + j) for j in range(after)]
            for outside in border if mode != "zeros" else ():
                copies = _padded_index(graph, outside, x.shape[i], mode).apply("eq", at)
                terms.append(dy.take({i: copies.where(outside + start, -1)}))
            dy = reduce(add, terms).to(x.dtype).broadcast(target)
        return [dy]

    absorbable = fill == 0 and min(map(min, padding)) >= 0
    if mode != "zeros" and x.needs_gradient and (not absorbable or max(map(sum, padding)) > MOST_TAPS):
        raise Unsupported(f"{mode} padding crops, or adds more than {MOST_TAPS} elements")
    return derived(result.broadcast(shape), [x], rule, Padded(x, padding, mode) if absorbable else None)
