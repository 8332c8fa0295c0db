"""Winograd's minimal filtering in one dimension, for every back end.

m outputs of an r-tap filter take n = m + r - 1 products: outputs = A' ((G filter) * (B image)), where A and G evaluate
polynomials at n - 1 points and at infinity, and B interpolates.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from .views import View

Matrix = tuple[tuple[float, ...], ...]
# For each n. Pairs of opposite sign share their arithmetic; sizes near one keep the rounding error small.
_POINTS = {
    1: (),
    3: (1, -1),
    4: (0, 1, -1),
    5: (0.5, -0.5, 1.5, -1.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.5, -0.5, 1, -1, 2, -2),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
    10: (0, 0.375, -0.375, 0.875, -0.875, 1.25, -1.25, 2, -2),
    12: (0, 0.375, -0.375, 0.75, -0.75, 1, -1, 1.25, -1.25, 3, -3),
}


class Minimal(NamedTuple):
    outs: int
    taps: int

    @property
    def points(self) -> int:
        return self.outs + self.taps - 1


F23, F43 = Minimal(2, 3), Minimal(4, 3)


@cache
def matrix_of(minimal: Minimal, tensor: str) -> Matrix:
    """B for the "image", G for the "filter" or A for the "outputs"."""
    points = _POINTS[minimal.points]
    others = [[q for q in points if q != p] for p in points]
    if tensor == "image":
        rows = [[*np.atleast_1d(np.poly(roots))[::-1], 0][: minimal.points] for roots in (*others, points)]
    else:
        size = minimal.taps if tensor == "filter" else minimal.outs
        scales = [math.prod(p - q for q in rest) if tensor == "filter" else 1 for p, rest in zip(points, others)]
        rows = [[p**i / scale for i in range(size)] for p, scale in zip(points, scales)] + [[0] * (size - 1) + [1]]
    return tuple(tuple(map(float, row)) for row in rows)


class FilterTransform(NamedTuple):
    """A filter `source` (k, c, taps...) at the points of F(4, 3) along its spatial `axes`, in float16.

    `result` is (k, c, taps..., points), with one tap left on each of those axes. Each output channel is scaled by a
    power of two of its own, which the int32 `exponents` (k) record. They lie in the result's buffer.

    Without `exponents` it is F(2, 3) along w, in the source's type, packed as sm_90's fused main loop takes it.
    """

    source: View
    result: View
    exponents: View | None
    axes: tuple[int, ...]

    @property
    def flops(self) -> int:
        return 0

    @property
    def bytes(self) -> int:
        return self.source.nbytes + self.result.nbytes
