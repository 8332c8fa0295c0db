"""Compile-time tables for the channels-last kernels: the pixels that one thread loads, and its products."""

import itertools
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import triton.language as tl

from ....problem.views import ITEMSIZE
from .stencil import Constants, Rule, Table, reach
from .timing import THREADS

Pixel = tuple[int, ...]


class Stack(NamedTuple):
    """What a thread produces in one step: so many pixels along each axis, for `groups` channels of x."""

    planes: int
    rows: int
    columns: int
    groups: int


def undilated(rule: Rule) -> tuple[Rule, int]:
    """With a stride of 1, dilation only interleaves that many separate sequences. Returns their rule and number."""
    return (rule._replace(dilation=1), rule.dilation) if rule.stride == 1 and rule.taps > 1 else (rule, 1)


class Pixels(Table):
    """The pixels of one tensor that a step meets, with `channels` of each. Its queue starts at byte `base`."""

    def __init__(self, dtype: str, channels: int, steps: Pixel, pixels: Iterable[Pixel], base: int = 0) -> None:
        self.kind, self.bytes, self.base = getattr(tl, dtype), channels * ITEMSIZE[dtype], base
        self.steps, self.pixels = steps, tuple(pixels)
        self.longest = max(range(3), key=lambda axis: len({pixel[axis] for pixel in self.pixels}))


def members(role: str, k: int) -> tuple[int, int]:
    """The channels that a group has in the source, and in the dense tensor."""
    return (k, 1) if role == "dgrad" else (1, k)


class Slide(Table):
    """Everything that a kernel knows at compile time. `dtypes` are the source's, dense tensor's and residual's.

    Outputs are held as `lag` + 1 sets of `outputs` registers, the newest first, ordered by pixel and channel.
    The `other` tensor that is read, y or a residual, is needed `late` steps after the source.
    The filter is held, or summed, in the order of tap and channel.
    """

    def __init__(
        self, rules: tuple[Rule, ...], stack: Stack, role: str, k: int, dtypes: tuple[str, ...], stages: int
    ) -> None:
        sliding, self.spacing = undilated(rules[0])
        reaches, weight, sizes = (
            tuple(map(reach, (sliding, *rules[1:]), stack[:3])),
            role == "wgrad",
            [rule.taps for rule in rules],
        )
        read, self.vector = (stack.groups * n for n in members(role, k))
        self.groups, self.stages, self.advance, self.lag = (
            stack.groups,
            stages,
            reaches[0].ins * self.spacing,
            reaches[0].lag,
        )
        self.outputs, self.late = math.prod(stack[:3]) * self.vector, 0 if weight else self.lag
        self.weight, self.kind, self.narrow = weight, getattr(tl, dtypes[1]), ITEMSIZE[dtypes[1]] == 2
        self.window, held = (reaches[0].window - 1) * self.spacing + 1, stack.groups * k
        self.k, self.taps, (_, self.high, self.wide) = k, math.prod(sizes), sizes

        met: dict[Pixel, list[tuple[int, int, int]]] = {}
        for picks in itertools.product(*(r.terms for r in reaches)):
            (plane, row, column), taps, (first, *rest) = zip(*picks)
            age, first = divmod(first, reaches[0].ins)
            output = (((age * stack.planes + plane) * stack.rows + row) * stack.columns + column) * self.vector
            tap = ((taps[0] * sizes[1] + taps[1]) * sizes[2] + taps[2]) * held
            for j in range(held):
                term = (output + j * self.vector // held, j * read // held, tap + j)
                met.setdefault((first * self.spacing, *rest), []).append(term[::-1] if weight else term)
        self.terms = tuple(tuple(met[pixel]) for pixel in sorted(met))

        steps = (stack.planes * self.spacing, stack.rows, stack.columns)
        own = list(itertools.product(range(0, steps[0], self.spacing), *map(range, steps[1:])))
        self.source = Pixels(dtypes[0], read, (self.advance, reaches[1].ins, reaches[2].ins), sorted(met))
        self.dense = Pixels(dtypes[1], self.vector, steps, own)
        self.other = Pixels(dtypes[-1], self.vector, steps, own, stages * len(met) * THREADS * self.source.bytes)


@lru_cache(256)
def slide(rules: tuple[Rule, ...], stack: Stack, role: str, k: int, dtypes: tuple[str, ...], stages: int) -> Constants:
    return Constants(Slide(rules, stack, role, k, dtypes, stages))
