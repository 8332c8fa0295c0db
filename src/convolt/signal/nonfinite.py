"""Keeps NaN and infinity in their own windows, at the FFT's cost.

The finite values are convolved alone. Convolutions of indicators then count, for each output, its terms that are not
finite, and the sum of their signs: only if all are infinities of one sign is the output that infinity and not a NaN.
"""

import math

from .fourier import fourier
from .records import Array, Method, Place, Window

CONVOLUTIONS = 5  # about as long as the mending takes, counted in the first one


def mended(window: Window, dtype: str, direct: Method, place: Place, x: Array, w: Array) -> Array:
    """For real operands on which the FFT gave a result that is not finite."""
    library, xp, transformed = place.library, place.library.xp, fourier(window, dtype, place, checked=True)
    if direct.cost < CONVOLUTIONS * transformed.cost:
        return direct.run(x, w)
    x_finite, w_finite = xp.isfinite(x), xp.isfinite(w)
    x_clean, w_clean = xp.where(x_finite, x, 0), xp.where(w_finite, w, 0)
    if (y := transformed.run(x_clean, w_clean)) is None:  # finite values so large that their spectrum overflows
        return direct.run(x, w)
    counting = fourier(window, "float64", place)

    def count(a: Array, b: Array) -> Array:
        if not (a.any() and b.any()):
            return library.cast(xp.zeros_like(y), "float64")
        return xp.round(counting.run(library.cast(a, "float64"), library.cast(b, "float64")))

    def sign(a: Array) -> Array:
        """0 for a NaN."""
        return library.cast(a > 0, "int8") - library.cast(a < 0, "int8")

    terms = count(~x_finite, xp.ones_like(w)) + count(x_finite, ~w_finite)
    signs = count(sign(x) * ~x_finite, sign(w)) + count(sign(x_clean), sign(w) * ~w_finite)
    spoilt = terms > 0
    y[spoilt] = math.nan
    y[spoilt & (signs == terms)] = math.inf
    y[spoilt & (signs == -terms)] = -math.inf
    return y
