"""Strided views of memory that has no address yet."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ..errors import ArgumentError, ArgumentTypeError
from .symbols import gcd

Shape = tuple[int, ...]
FLOATS = ("float16", "bfloat16", "float32", "float64")
FLOAT8S = ("float8_e4m3fn", "float8_e5m2")
ITEMSIZE = dict(zip(FLOATS + FLOAT8S, (2, 2, 4, 8, 1, 1)), int32=4, int64=8)
ALIGNMENT = 16  # the widest access a kernel makes, in bytes


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return -(-a // b) * b


def accumulator(dtype: str) -> str:
    """The type in which sums of `dtype` are kept."""
    return "float64" if dtype == "float64" else "float32"


def dtype_name(dtype: object) -> str:
    """Of any array library's type, or of its name."""
    return getattr(dtype, "__name__", str(dtype)).lower().removeprefix("torch.")


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps; `order` lists the axes from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def channels_last_order(ndim: int) -> Shape:
    return (0, *range(2, ndim), 1)


@dataclass(frozen=True, init=False)
class Spec:
    """An array without its values: `Spec((8, 64, 56, 56), "float16")`. Strides count elements."""

    shape: Shape
    dtype: str
    strides: Shape
    device: str | None
    align: int

    def __init__(
        self,
        shape: Sequence[int],
        dtype: object = "float32",
        strides: Sequence[int] | None = None,
        *,
        channels_last: bool = False,
        device: str | None = None,
        align: int = ALIGNMENT,
    ) -> None:
        if any(n < 0 for n in shape) or (strides is not None and len(strides) != len(shape)):
            raise ArgumentError(f"Spec: expected sizes of 0 or more and one stride each, got {shape} and {strides}")
        if isinstance(channels_last, str):
            raise ArgumentTypeError(f"Spec: channels_last must be True or False, got {channels_last!r}")
        if strides is None:
            strides = dense_strides(shape, channels_last_order(len(shape)) if channels_last else None)
        name = dtype_name(dtype)
        self.__dict__.update(shape=tuple(shape), dtype=name, strides=tuple(strides), device=device, align=align)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]

    @property
    def channels_last(self) -> bool:
        """PyTorch's rule, which settles the cases that size-1 axes leave open."""
        if 0 in self.shape or self.strides[1] == 0:
            return False
        least = 0
        for axis in reversed(channels_last_order(len(self.shape))):
            if self.strides[axis] < least or (axis == 0 and least == self.strides[1]):
                return False
            least = self.strides[axis] * self.shape[axis]
        return True


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """A call's array, or, when it has `nbytes`, a temporary that the plan places in its workspace."""

    name: str
    align: int = ALIGNMENT
    nbytes: int | None = None


@cache
def stand_in(name: str, align: int) -> Buffer:
    """One buffer for all problems, so that those of one layer differ from size to size in numbers only."""
    return Buffer(name, align)


class View(NamedTuple):
    """Offset and strides count elements; strides may be zero or negative."""

    buffer: Buffer
    dtype: str
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def of(cls, name: str, spec: Spec, buffer: Callable[[str, int], Buffer] = Buffer) -> "View":
        return cls(buffer(name, spec.align), spec.dtype, spec.shape, spec.strides)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def align(self) -> int:
        """The power of two, at most 16 bytes, that divides the first element's address."""
        return gcd(self.buffer.align, self.offset * self.itemsize)

    @property
    def reach(self) -> tuple[int, int]:
        """The lowest and the highest offset of any element, counted from the first."""
        ends = [(n - 1) * s for n, s in zip(self.shape, self.strides)]
        return sum(e for e in ends if e < 0), sum(e for e in ends if e > 0)

    @property
    def overlaps_itself(self) -> bool:
        """Whether two elements may share an address."""
        reach = 0
        for stride, size in sorted((abs(s), n) for s, n in zip(self.strides, self.shape) if n > 1):
            if stride <= reach:
                return self.size > 0
            reach += stride * (size - 1)
        return False

    def vector(self, axis: int) -> int:
        """The most elements along `axis` that every aligned access can take at once; 0 unless it is contiguous."""
        if self.strides[axis] != 1 and self.shape[axis] != 1:
            return 0
        axis %= len(self.shape)
        others = (s for i, (n, s) in enumerate(zip(self.shape, self.strides)) if i != axis and n > 1)
        return gcd(max(self.align // self.itemsize, 1), *others)

    def restrided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "View":
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + shift)

    def permute(self, *order: int) -> "View":
        return self.restrided([self.shape[i] for i in order], [self.strides[i] for i in order])

    def swap(self, a: int, b: int) -> "View":
        order = list(range(len(self.shape)))
        order[a], order[b] = order[b], order[a]
        return self.permute(*order)

    def narrow(self, axis: int, start: int, count: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self.restrided(shape, strides, start * self.strides[axis])

    def select(self, axis: int, index: int) -> "View":
        return self.narrow(axis, index, 1).split(axis)

    def split(self, axis: int, *sizes: int) -> "View":
        """Replace one axis by several, outermost first."""
        strides = [s * self.strides[axis] for s in dense_strides(sizes)]
        return self.restrided(
            (*self.shape[:axis], *sizes, *self.shape[axis + 1 :]),
            (*self.strides[:axis], *strides, *self.strides[axis + 1 :]),
        )

    def insert(self, axis: int, *sizes: int) -> "View":
        """New axes along which the elements repeat."""
        return self.restrided(
            (*self.shape[:axis], *sizes, *self.shape[axis:]),
            (*self.strides[:axis], *[0] * len(sizes), *self.strides[axis:]),
        )

    def merge(self, start: int, stop: int) -> "View | None":
        """Axes start to stop - 1 as one axis, if a single stride walks them."""
        size, stride = 1, 1
        for n, s in reversed(list(zip(self.shape, self.strides))[start:stop]):
            if size == 1:
                stride = s if n != 1 else stride
            elif n != 1 and s != size * stride:
                return None
            size *= n
        return self.restrided(
            (*self.shape[:start], size, *self.shape[stop:]), (*self.strides[:start], stride, *self.strides[stop:])
        )

    def broadcast(self, shape: Sequence[int]) -> "View":
        lifted = self.insert(0, *[1] * (len(shape) - len(self.shape)))
        return self.restrided(shape, [s if n == m else 0 for n, m, s in zip(lifted.shape, shape, lifted.strides)])


def temporary(name: str, shape: Sequence[int], dtype: str, order: Sequence[int] | None = None, pitch: int = 1) -> View:
    """A view of fresh workspace. `order` runs from the outermost axis to the innermost, whose rows are
    `pitch`-element aligned."""
    padded = list(shape)
    if padded:
        inner = order[-1] if order else -1
        padded[inner] = round_up(padded[inner], pitch)
    buffer = Buffer(name, nbytes=math.prod(padded) * ITEMSIZE[dtype])
    return View(buffer, dtype, tuple(shape), dense_strides(padded, order))
