"""Compile-time tables for the channels-last kernels: the pixels that one thread loads, and its products."""

import itertools
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import triton.language as tl

from ....problem.views import ITEMSIZE
from ..common.stencil import AxisRule, footprint
from ..common.tables import Constants, Table
from .costs import THREADS

Pixel = tuple[int, ...]


class VectorPatch(NamedTuple):
    """What a thread produces in one step: so many pixels along each axis, for `groups` channels of x."""

    planes: int
    rows: int
    columns: int
    groups: int


def undilated(rule: AxisRule) -> tuple[AxisRule, int]:
    """With a stride of 1, dilation only interleaves that many separate sequences. Returns their rule and number."""
    return (rule._replace(dilation=1), rule.dilation) if rule.stride == 1 and rule.taps > 1 else (rule, 1)


class PixelWindow(Table):
    """The pixels of one tensor that a step meets, with `channels` of each. Its queue starts at byte `base`."""

    def __init__(self, dtype: str, channels: int, steps: Pixel, pixels: Iterable[Pixel], base: int = 0) -> None:
        self.dtype, self.bytes, self.base = getattr(tl, dtype), channels * ITEMSIZE[dtype], base
        self.steps, self.pixels = steps, tuple(pixels)
        self.longest = max(range(3), key=lambda axis: len({pixel[axis] for pixel in self.pixels}))


def members(role: str, k: int) -> tuple[int, int]:
    """The channels that a group has in the source, and in the dense tensor."""
    return (k, 1) if role == "dgrad" else (1, k)


class ChannelsLastTable(Table):
    """Everything that a kernel knows at compile time. `dtypes` are the source's, dense tensor's and residual's.

    Outputs are held as `lag` + 1 sets of `outputs` registers, the newest first, ordered by pixel and channel.
    The `other` tensor that is read, y or a residual, is needed `late` steps after the source.
    The filter is held, or summed, in the order of tap and channel.
    """

    def __init__(
        self, rules: tuple[AxisRule, ...], patch: VectorPatch, role: str, k: int, dtypes: tuple[str, ...], stages: int
    ) -> None:
        sliding, self.spacing = undilated(rules[0])
        footprints = tuple(map(footprint, (sliding, *rules[1:]), patch[:3]))
        wgrad, sizes = role == "wgrad", [rule.taps for rule in rules]
        read, self.vector = (patch.groups * n for n in members(role, k))
        self.groups, self.stages = patch.groups, stages
        self.advance, self.lag = footprints[0].ins * self.spacing, footprints[0].lag
        self.outputs, self.late = math.prod(patch[:3]) * self.vector, 0 if wgrad else self.lag
        self.wgrad, self.dtype, self.narrow = wgrad, getattr(tl, dtypes[1]), ITEMSIZE[dtypes[1]] == 2
        self.window, held = (footprints[0].window - 1) * self.spacing + 1, patch.groups * k
        self.k, self.taps, (_, self.high, self.wide) = k, math.prod(sizes), sizes

        met: dict[Pixel, list[tuple[int, int, int]]] = {}
        for picks in itertools.product(*(r.terms for r in footprints)):
            (plane, row, column), taps, (first, *rest) = zip(*picks)
            age, first = divmod(first, footprints[0].ins)
            output = (((age * patch.planes + plane) * patch.rows + row) * patch.columns + column) * self.vector
            tap = ((taps[0] * sizes[1] + taps[1]) * sizes[2] + taps[2]) * held
            for j in range(held):
                term = (output + j * self.vector // held, j * read // held, tap + j)
                met.setdefault((first * self.spacing, *rest), []).append(term[::-1] if wgrad else term)
        self.terms = tuple(tuple(met[pixel]) for pixel in sorted(met))

        steps = (patch.planes * self.spacing, patch.rows, patch.columns)
        own = list(itertools.product(range(0, steps[0], self.spacing), *map(range, steps[1:])))
        self.source = PixelWindow(dtypes[0], read, (self.advance, footprints[1].ins, footprints[2].ins), sorted(met))
        self.dense = PixelWindow(dtypes[1], self.vector, steps, own)
        self.other = PixelWindow(dtypes[-1], self.vector, steps, own, stages * len(met) * THREADS * self.source.bytes)


@lru_cache(256)
def kernel_table(
    rules: tuple[AxisRule, ...], patch: VectorPatch, role: str, k: int, dtypes: tuple[str, ...], stages: int
) -> Constants:
    return Constants(ChannelsLastTable(rules, patch, role, k, dtypes, stages))
