"""Exact integer convolution out of floating-point ones.

Each method is exact up to some size of operand. Larger operands are cut into limbs that are small enough, and their
convolutions are shifted and added in int64. A result that does not fit its type wraps round, as in NumPy.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from ..problem import cdiv
from .direct import direct
from .fourier import fourier
from .records import Array, Method, Place, Run, Window

MEASURED_BYTES = 4  # types this wide are mostly far from full, so it pays to look at their values


class _Way(NamedTuple):
    method: Method
    dtype: str
    rounds: bool


class _Split(NamedTuple):
    """The bits of one limb of each operand, and the shifts of the pairs of limbs that reach the result."""

    way: _Way
    widths: tuple[int, int]
    pairs: list[tuple[int, int]]


def exact(window: Window, x_type: str, w_type: str, result: str, method: str, place: Place) -> Run:
    library, cast, ways = place.library, place.library.cast, []
    if method != "fft":
        ways += [_Way(direct(window, dtype, place), dtype, False) for dtype in ("float32", "float64")]
    if method != "direct":
        ways.append(_Way(fourier(window, "float64", place), "float64", True))
    result_bits, moving = 8 * np.dtype(result).itemsize, library.rates(place).passes(np.prod(window.outs).item(), 8)

    @cache  # of at most 64 x 64 sizes
    def cheapest(x_bits: int, w_bits: int) -> _Split:
        splits = []
        for way in ways:
            for x_width in {cdiv(x_bits, limbs) for limbs in range(1, x_bits + 1)}:
                if (w_width := min(way.method.exact_bits - x_width, w_bits)) > 0:
                    shifts = ((i, j) for i in range(0, x_bits, x_width) for j in range(0, w_bits, w_width))
                    splits.append(_Split(way, (x_width, w_width), [s for s in shifts if sum(s) < result_bits]))
        return min(splits, key=lambda split: len(split.pairs) * (split.way.method.cost + 3 * moving))

    def sized(array: Array, dtype: str) -> tuple[Array, int]:
        """The array, and b such that no element is over 2^b in size. uint64 may wrap: the result does as well."""
        if (size := np.dtype(dtype).itemsize) < MEASURED_BYTES:
            return array, 1 if dtype == "bool" else 8 * size
        array = cast(array, "int64") if dtype.startswith("u") else array
        return array, max(-int(array.min()), int(array.max()), 1).bit_length()

    def limb(array: Array, bits: int, shift: int, width: int) -> Array:
        """The highest limb keeps the sign."""
        if width >= bits:
            return array
        shifted = cast(array, "int64") >> shift
        return shifted if shift + width >= bits else shifted & (1 << width) - 1

    def run(x: Array, w: Array) -> Array:
        (x, x_bits), (w, w_bits) = sized(x, x_type), sized(w, w_type)
        way, (x_width, w_width), pairs = cheapest(x_bits, w_bits)
        total = None
        for i, j in pairs:
            y = way.method.run(
                cast(limb(x, x_bits, i, x_width), way.dtype), cast(limb(w, w_bits, j, w_width), way.dtype)
            )
            whole = "int32" if way.dtype == "float32" and len(pairs) == 1 else "int64"
            y = cast(library.xp.round(y) if way.rounds else y, whole)
            total = y if total is None else total + (y << i + j)
        return cast(total, result)

    return run
