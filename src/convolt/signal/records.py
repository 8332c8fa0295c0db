"""What to compute, where, and the ways to do it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..problem.views import Shape

Array = Any
Run = Callable[[Array, Array], Array]


class Window(NamedTuple):
    """`outs` elements of the full convolution of x (`sizes`) and w (`taps`), from `start` on.

    With `reversed`, w is given back to front, as a correlation has it.
    """

    sizes: Shape
    taps: Shape
    start: Shape
    outs: Shape
    reversed: bool = False

    @property
    def terms(self) -> int:
        """The most products in one sum."""
        return math.prod(map(min, self.sizes, self.taps))

    def over(self, axes: Shape) -> "Window":
        sizes, taps, start, outs = (tuple(field[axis] for axis in axes) for field in self[:4])
        return Window(sizes, taps, start, outs, self.reversed)


class Place(NamedTuple):
    """`library` is a module of `libraries`, and `device` is "cpu" or "cuda:0".

    Work is cut up for `threads`. Unless the user `asked` for them, PyTorch's count caps those that run.
    """

    library: Any
    device: str
    threads: int
    asked: bool = False


class Method(NamedTuple):
    """`run(x, w)` takes arrays of the type that it was planned for, and is estimated to take `cost` microseconds.

    On whole numbers, its results round to the exact ones while max|x| * max|w| <= 2 ** `exact_bits`.
    """

    run: Run
    cost: float
    exact_bits: int = 0


def box(start: Shape, counts: Shape) -> tuple[slice, ...]:
    return tuple(slice(first, first + count) for first, count in zip(start, counts))
