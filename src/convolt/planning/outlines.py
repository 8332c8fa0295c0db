"""A problem taken apart: its outline, which a layer keeps from one size to the next, and the numbers that change."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ..problem import Conv, Gather, Gemm, Together, View, round_up
from ..problem.passes import ConvPass, Pass
from ..problem.views import Shape

SPATIAL = (Conv, ConvPass, Pass, Gather, Together)
"""The problems that have an outline. The axes of their views from the third on are space, except in a filter. A GEMM
with two batch axes and a plain epilogue has one too, in which m, n and k stand for space."""


class Strides(NamedTuple):
    """The `fixed` ones, and for each of the `others`, innermost first: its axis, the axis that it steps over, and
    if it leaves a gap after that, its alignment."""

    fixed: Shape
    others: tuple[tuple[int, int, int], ...] = ()


@lru_cache(1024)
def _strides(shape: Shape, strides: Shape) -> Strides:
    fixed, others, inner, runs = list(strides), [], None, {}
    for stride, axis in sorted((stride, axis) for axis, stride in enumerate(strides) if stride > 0 and shape[axis] > 1):
        if inner is not None:
            others.append((axis, inner, 0 if runs.get(stride) == inner else math.gcd(stride, 8)))
            fixed[axis] = 0
        if inner is not None or axis >= 2:
            inner = runs[stride * shape[axis]] = axis
    for axis, stride in enumerate(strides):
        if shape[axis] == 1 and runs and stride >= min(runs):
            others += [(axis, runs[stride], 0)] if stride in runs else []
            fixed[axis] = 0
    return Strides(tuple(fixed), tuple(others))


def _changed(problem: Any, change: Any) -> Any:
    """Whatever this leaves as it is stays in the outline, where it is safe but tells sizes apart."""
    kind, view = type(problem), change.view
    if kind is Conv:
        return problem._replace(x=view(problem.x), y=view(problem.y), epilogue=problem.epilogue.map(view))
    if kind is ConvPass:
        return problem._replace(conv=_changed(problem.conv, change), after=_changed(problem.after, change))
    if kind is Pass:
        operands = tuple([view(x) if type(x) is View else change.number(x) for x in problem.operands])
        outputs = tuple([view(x) if type(x) is View else x for x in problem.outputs])
        return problem._replace(shape=change.shape(problem.shape), operands=operands, outputs=outputs)
    if kind is Gemm:
        return problem._replace(a=view(problem.a), b=view(problem.b), result=view(problem.result))
    if kind is Together:
        return Together(tuple([_changed(part, change) for part in problem.parts]))
    source, result, over = problem.source and view(problem.source), view(problem.result), problem.over
    over = change.shape(over, 1) if len(over) > 3 else over  # a bias gradient's: the batch, and space
    return problem._replace(source=source, result=result, over=over, epilogue=problem.epilogue.map(view))


class Apart:
    """In the `outline`, ~i stands for the i-th of the `sizes`, each of which is an axis, counted from the end, and its
    length. `numbers` has those lengths, and then the strides that leave gaps and a pass's own numbers."""

    def __init__(self, problem: Any) -> None:
        self.sizes: dict[tuple[int, int], int] = {}
        self._others: list[Any] = []
        self.outline: Any = type(problem), _changed(problem, self)
        self.numbers = [*(n for _, n in self.sizes), *self._others]

    def shape(self, shape: Shape, first: int = 2) -> Shape:
        sizes, space = self.sizes, enumerate(shape[first:], first - len(shape))
        return shape[:first] + tuple(
            [~sizes.setdefault(size, len(sizes)) if size[1] > 1 else size[1] for size in space]
        )

    def view(self, view: View) -> View:
        buffer, dtype, shape, given, offset = view
        strides = _strides(shape, given)
        self._others += [given[axis] for axis, _, gap in strides.others if gap]
        return View(buffer, dtype, self.shape(shape), strides, offset)  # type: ignore[arg-type]

    def number(self, number: float) -> type:
        self._others.append(number)
        return type(number)


class Filled:
    """The `problem` of an outline at these `sizes`. Without the `others` of its numbers, it gets typical ones."""

    def __init__(self, outline: Any, sizes: Sequence[int], others: Iterator[Any] | None = None) -> None:
        self._sizes, self._others = sizes, others
        self.problem = _changed(outline[1], self)

    def shape(self, shape: Shape, first: int = 2) -> Shape:
        return tuple([self._sizes[~n] if n < 0 else n for n in shape])

    def view(self, view: Any) -> View:
        shape, strides = self.shape(view.shape), list(view.strides.fixed)
        for axis, inner, gap in view.strides.others:
            strides[axis] = shape[inner] * strides[inner]
            if gap:
                strides[axis] = next(self._others) if self._others else round_up(strides[axis], 8) + gap
        return View(view.buffer, view.dtype, shape, tuple(strides), view.offset)

    def number(self, kind: type) -> float:
        return next(self._others) if self._others else kind(1)
