"""The stride phases of a data gradient: positions of x that are a stride apart meet the same taps of w.

A kernel takes them one at a time (`phases`), or side by side as the columns of one product (`all_phases`).
"""

import math
from typing import NamedTuple

from .records import Axis
from .views import cdiv


class Phase(NamedTuple):
    """Positions first, first + stride, ... of x are a stride-1 convolution of y.

    Its filter is `taps` taps of w, from `last_tap` downwards in steps of `tap_step`.
    """

    first: int
    positions: int
    last_tap: int
    tap_step: int
    taps: int
    dilation: int
    before: int

    def terms(self, stride: int) -> list[tuple[int, int, int]]:
        """Each of its products, as (position in x, tap of w, position in y)."""
        return [
            (self.first + p * stride, self.last_tap - t * self.tap_step, p + t * self.dilation - self.before)
            for p in range(self.positions)
            for t in range(self.taps)
        ]


def spacings(axis: Axis) -> tuple[int, int]:
    """How far apart the neighbouring taps of one phase lie in w, and in y."""
    shared = math.gcd(axis.stride, axis.dilation)
    return axis.stride // shared, axis.dilation // shared


def phases_reached(axis: Axis) -> int:
    """How many of the stride's phases some tap reaches, in an x that is long enough."""
    return min(spacings(axis)[0], axis.taps)


def phases(axis: Axis) -> list[Phase]:
    """The phases that some tap reaches."""
    (step, dilation), found = spacings(axis), []
    for last in range(max(axis.taps - step, 0), axis.taps):
        before, first = divmod(last * axis.dilation - axis.before, axis.stride)
        if first < axis.size:
            count = cdiv(axis.size - first, axis.stride)
            found.append(Phase(first, count, last, step, last // step + 1, dilation, before))
    return found


class Window(NamedTuple):
    """Along one axis, position p with tap j reads the source at p * stride + j * dilation - before.

    For phase r it multiplies by the filter's tap first_tap + r + j * tap_step, or by zero if there is none,
    and adds to the result at p * phases + r - shift.
    """

    size: int
    positions: int
    taps: int
    stride: int
    dilation: int
    before: int
    phases: int = 1
    shift: int = 0
    first_tap: int = 0
    tap_step: int = 1

    @classmethod
    def of(cls, a: Axis) -> "Window":
        return cls(a.size, a.out, a.taps, a.stride, a.dilation, a.before)

    @property
    def trivial(self) -> bool:
        return self.size == self.positions == self.taps == 1 and self.before == 0


def all_phases(axis: Axis, shift: int) -> Window:
    """One window onto y that serves every phase. The axis may be strided or dilated, but not both."""
    s, k = axis.stride, axis.taps
    if s == 1:
        return Window(axis.out, axis.size, k, 1, axis.dilation, axis.span - 1 - axis.before, 1, 0, k - 1, -1)
    before = (k - 1 + shift - axis.before) // s
    first = axis.before - shift + before * s
    return Window(axis.out, cdiv(axis.size + shift, s), (first + s - 1) // s + 1, 1, 1, before, s, shift, first, -s)
