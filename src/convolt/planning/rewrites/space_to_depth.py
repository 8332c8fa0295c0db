"""Space to depth: a strided convolution of few channels is a stride-1 one of more, on a rearranged copy."""

import itertools
import math
from typing import Any, NamedTuple

from ...problem import Axis, Conv, Epilogue, Gather, Index, View, accumulator, cdiv, temporary


class Rearranged(NamedTuple):
    """`problem` with the gathers to run around it. If it is `sparse`, its filter has taps of zero."""

    before: tuple[Gather, ...]
    problem: Conv
    after: tuple[Gather, ...]
    sparse: bool


def _size(a: Axis) -> int:
    return a.size if a.stride == 1 else a.out + cdiv(a.taps, a.stride) - 1


def space_to_depth(problem: Conv) -> Rearranged | None:
    """A data gradient is served only where the windows tile the input."""
    axes, (groups, k, c, *_), x, w = problem.axes, problem.w.shape, problem.x, problem.w
    if max(problem.stride) == 1 or any(a.stride > 1 and (a.dilation > 1 or a.taps < a.stride) for a in axes):
        return None
    tiles = all(a.stride == 1 or (a.before, a.taps, a.size) == (0, a.stride, a.out * a.stride) for a in axes)
    if problem.padding_mode != "zeros" or (problem.role == "dgrad" and not tiles):
        return None
    phases = math.prod(problem.stride)
    padded = next(n for n in itertools.count(c) if n * phases % 8 == 0)
    inner = (0, 1, 2, 3) if abs(x.strides[1]) > abs(x.strides[4]) else (1, 2, 3, 0)  # keeps the input's runs

    def dense(
        name: str, outer: tuple[int, ...], spatial: list[int], dtype: str, order: tuple[int, ...]
    ) -> tuple[View, View]:
        """A view (*outer, *spatial, channel, three phases), and the same with those last four as one axis."""
        view = temporary(name, (*outer, *spatial, padded, *problem.stride), dtype, (*order, *(5 + i for i in inner)))
        return view, view.restrided((*view.shape[:5], padded * phases), (*view.strides[:5], 1))

    image, x_flat = dense("rearranged", (problem.batch, groups), [_size(a) for a in axes], x.dtype, (0, 2, 3, 4, 1))
    dtype = accumulator(w.dtype) if problem.role == "wgrad" else w.dtype
    filter, w_flat = dense(
        "rearranged filter", (groups, k), [cdiv(a.taps, a.stride) for a in axes], dtype, (0, 1, 2, 3, 4)
    )
    channels = x_flat.permute(0, 1, 5, 2, 3, 4).merge(1, 3)
    assert channels is not None
    before = tuple(a.before * (a.stride == 1) for a in axes)
    result = problem._replace(x=channels, w=w_flat.permute(0, 1, 5, 2, 3, 4), stride=(1, 1, 1), before=before)
    if problem.role == "wgrad":
        result = result._replace(epilogue=Epilogue())

    def spread(source: View, into: View, starts: list[int]) -> Gather:
        spatial = (Index.of(9, {2 + i: s, 6 + i: 1}, start) for i, (s, start) in enumerate(zip(problem.stride, starts)))
        return Gather(source, into, (*(Index.of(9, {axis: 1}) for axis in (0, 1, 5)), *spatial))

    def split(view: View) -> View:
        for i, s in enumerate(problem.stride):
            view = view.split(3 + 2 * i, view.shape[3 + 2 * i] // s, s)
        return view.permute(0, 1, 3, 5, 7, 2, 4, 6, 8)

    rearranging = spread(x.split(1, groups, c), image, [b - a.before for a, b in zip(axes, before)])
    packing, sparse = spread(w, filter, [0, 0, 0]), any(a.taps % a.stride for a in axes)
    if problem.role == "forward":
        return Rearranged((packing, rearranging), result, (), sparse)
    if problem.role == "dgrad":
        if problem.epilogue.views or problem.epilogue.activation or problem.epilogue.expression:
            return None
        return Rearranged(
            (packing,), result, (Gather.copy(image.narrow(5, 0, c), split(x.split(1, groups, c))),), False
        )
    taps = (Index.of(9, {3 + i: 1, 6 + i: -1}, divisor=s) for i, s in enumerate(problem.stride))
    indices = (*(Index.of(9, {axis: 1}) for axis in (0, 1)), *taps, *(Index.of(9, {axis: 1}) for axis in (2, 6, 7, 8)))
    unpacking = Gather(filter, w, indices, problem.stride, epilogue=problem.epilogue)
    if not sparse:
        unpacking = Gather.copy(filter.narrow(5, 0, c), split(w), problem.epilogue.map(split))
    return Rearranged((rearranging,), result, (unpacking,), False)


def paired_pixels(problem: Conv) -> Rearranged | None:
    """A weight gradient's last axis alone, with no copy: dense channels-last neighbours already are one pixel."""
    x, w, a, (groups, k, c, *taps) = problem.x, problem.w, problem.axes[2], problem.w.shape
    dense = x.strides[1] == 1 and x.strides[4] == c and a.size % a.stride == 0
    if not dense or groups > 1 or problem.role != "wgrad" or a.dilation > 1 or not 1 < a.stride <= a.taps:
        return None
    before, shift = cdiv(a.before, a.stride), -a.before % a.stride
    count = cdiv(a.taps + shift, a.stride)
    filter = temporary(
        "paired filter", (1, k, c, *taps[:2], count * a.stride), accumulator(w.dtype), (0, 1, 3, 4, 5, 2)
    )
    paired = problem._replace(
        x=x.restrided((problem.batch, a.stride * c, *x.shape[2:4], a.size // a.stride), (*x.strides[:4], a.stride * c)),
        w=filter.restrided((1, k, a.stride * c, *taps[:2], count), (*filter.strides[:5], a.stride * c)),
        stride=(*problem.stride[:2], 1),
        before=(*problem.before[:2], before),
        epilogue=Epilogue(),
    )
    return Rearranged((), paired, (Gather.copy(filter.narrow(5, shift, a.taps), w, problem.epilogue),), False)


def flat_rows(problem: Conv) -> Conv | None:
    """The opposite, with no copy: a dense channels-last row is one channel, with as many times the taps and stride."""
    x, c, along = problem.x, problem.c, problem.axes[2]

    def flat(view: View) -> View | None:
        """For views that end in (channels, d, h, w)."""
        rank = len(view.shape)
        merged = view.permute(*range(rank - 4), rank - 3, rank - 2, rank - 1, rank - 4).merge(rank - 2, rank)
        return merged and merged.insert(rank - 4, 1)

    views = x, problem.w, *(problem.epilogue.views if problem.role == "wgrad" else ())
    if c == 1 or problem.groups > 1 or along.dilation > 1 or x.strides[1] != 1 or not all(map(flat, views)):
        return None
    changes: dict[str, Any] = {"x": flat(x), "w": flat(problem.w)}
    if problem.role == "wgrad":
        changes["epilogue"] = problem.epilogue.map(lambda view: flat(view) or view)
    stride, before = (*problem.stride[:2], along.stride * c), (*problem.before[:2], along.before * c)
    return problem._replace(stride=stride, before=before, **changes)


def long_rows(problem: Conv) -> Conv:
    """Channels-first planes that the filter does not move across, each as one row; or else the problem as it is."""
    pointwise = all(a.taps == a.stride == 1 and a.before == 0 and a.size == a.out for a in problem.axes[1:])
    views = problem.x, problem.y, *(() if problem.role == "wgrad" else problem.epilogue.views)
    if not pointwise or problem.x.strides[4] != 1 or not all(view.merge(3, 5) for view in views):
        return problem

    def merged(view: View) -> View:
        return (view.merge(3, 5) or view).insert(3, 1)

    epilogue = problem.epilogue if problem.role == "wgrad" else problem.epilogue.map(merged)
    return problem._replace(x=merged(problem.x), y=merged(problem.y), epilogue=epilogue)
