"""SciPy's arguments, checked and brought to one form: a window of the convolution of a signal with a filter."""

import math
from functools import lru_cache
from typing import Any

from ..backends.cpu.host import cores
from ..errors import ArgumentError
from ..problem import arguments
from ..problem.calls import check_size
from ..problem.views import Shape
from . import choice
from .records import Array, Place, Run, Window, box

MODES, METHODS = ("full", "same", "valid"), ("auto", "direct", "fft")
MOST_PLANS = 256
SHORT_ROW = 16  # elements; rows as short as this leave most of a vector or a warp idle


def words(op: str, mode: Any, method: Any) -> tuple[str, str]:
    return arguments.choice(op, "mode", mode, MODES), arguments.choice(op, "method", method, METHODS)


def window_of(op: str, first: Shape, second: Shape, mode: str) -> Window:
    if len(first) != len(second):
        raise ArgumentError(f"{op}: in1 and in2 must have the same number of axes, got shapes {first} and {second}")
    if 0 in first or 0 in second:
        raise ArgumentError(f"{op}: in1 and in2 must not be empty, got shapes {first} and {second}")
    if mode == "full":
        return Window(first, second, (0,) * len(first), tuple(n + k - 1 for n, k in zip(first, second)))
    if mode == "same":
        return Window(first, second, tuple((k - 1) // 2 for k in second), first)
    smaller = tuple(map(min, first, second))
    if smaller not in (first, second):
        raise ArgumentError(
            f"{op}: for mode 'valid', one of in1 and in2 must be at least as large as the other along every axis, "
            f"got shapes {first} and {second}"
        )
    return Window(first, second, tuple(k - 1 for k in smaller), tuple(abs(n - k) + 1 for n, k in zip(first, second)))


@lru_cache(MOST_PLANS)
def planned(op: str, library: Any, first: Any, second: Any, mode: str, method: str, threads: int | None) -> Run:
    """The whole call, for arrays of these `library.traits`."""
    mode, method = words(op, mode, method)
    window = window_of(op, tuple(first[0]), tuple(second[0]), mode)._replace(reversed=op == "correlate")
    for name, shape in ("in1", window.sizes), ("in2", window.taps), ("the result", window.outs):
        check_size(op, name, shape)
    if first[2] != second[2]:
        raise ArgumentError(f"{op}: expected both arrays on one device, got in1 on {first[2]} and in2 on {second[2]}")
    place = Place(library, library.device_name(first[2]), min(threads or cores(), cores()), threads is not None)
    types = choice.Types.of(op, library, first[1], second[1])
    run = _ordered(window, mode, types, method, place)
    if op == "correlate" and types.w.startswith("complex"):
        return lambda in1, in2: run(in1, library.conjugate(in2))
    return run


def _ordered(window: Window, mode: str, types: choice.Types, method: str, place: Place) -> Run:
    """The smaller array becomes the filter or, for "same", in2 loses the taps that meet nothing."""
    sizes, taps, start, outs, backwards = window
    unreversed = place.library.flip if backwards else lambda w: w
    if mode != "same" and math.prod(taps) > math.prod(sizes):
        run = _arranged(Window(taps, sizes, start, outs), types.swapped(), method, place)
        return lambda in1, in2: run(unreversed(in2), in1)
    if any(k >= 2 * n for n, k in zip(sizes, taps)) and mode == "same":
        skipped = tuple(max(first - n + 1, 0) for first, n in zip(start, sizes))
        kept = tuple(min(k, 2 * n - 1) for n, k in zip(sizes, taps))
        start = tuple(first - skip for first, skip in zip(start, skipped))
        run = _arranged(Window(sizes, kept, start, outs), types, method, place)
        return lambda in1, in2: run(in1, unreversed(in2)[box(skipped, kept)])
    return _arranged(window, types, method, place)


def _arranged(window: Window, types: choice.Types, method: str, place: Place) -> Run:
    """Axes of one element go, and a short last axis, such as an image's colours, moves to the front."""
    rank, library = len(window.sizes), place.library
    axes = [axis for axis in range(rank) if window.sizes[axis] * window.taps[axis] > 1]
    if axes and window.sizes[axes[-1]] < SHORT_ROW < max(window.sizes):
        axes.sort(key=window.sizes.__getitem__)
    if rank and axes == list(range(rank)):
        return choice.chosen(window, types, method, place)
    inner = window.over(tuple(axes)) if axes else Window((1,), (1,), (0,), (1,))
    run = choice.chosen(inner, types, method, place)
    order = (*axes, *(axis for axis in range(rank) if axis not in axes))
    shape, back = window.over(order).outs, tuple(map(order.index, range(rank)))

    def rearranged(x: Array, w: Array) -> Array:
        y = run(library.permute(x, order).reshape(inner.sizes), library.permute(w, order).reshape(inner.taps))
        return library.contiguous(library.permute(y.reshape(shape), back)) if rank else y[0]

    return rearranged
