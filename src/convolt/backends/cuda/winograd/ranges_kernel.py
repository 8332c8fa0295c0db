"""Powers of two that keep float16's range from showing.

An exponent e, as float32 stores it, stands for a bound of 2^(e - 126). Each sample of the input has one on its values,
and each output channel of the filter one on the sum of its magnitudes. Scaled by both, no sum can overflow float16.

Finding a sample's largest value would take a pass of its own. So its bound is guessed from a few values, the transform
notes any value that passes the guess, and only then is that sample transformed again.
"""

import triton
import triton.language as tl

from ..common.epilogue import Strided, address
from ..common.pdl import pdl_wait
from .vectors import PrologueParams, Vectors, evaluate, vector_address

BIAS = tl.constexpr(126)
HEADROOM = tl.constexpr(5)  # binades over the largest value seen: more would cost the small values their precision
LOWEST = tl.constexpr(16)  # a smaller exponent would need a scale beyond float32
PROBES = tl.constexpr(512)
# 2^32 over the powers of the root of x^5 = x + 1, whose multiples spread evenly over four axes.
STEPS = tl.constexpr((3679390609, 3152041523, 2700274805, 2313257647))
SHRINK = tl.constexpr(24)  # binades by which a filter's magnitudes are lowered, so that their sum is finite


# A float32 has 23 bits of mantissa, and above them 8 of exponent, biased by 127.
@triton.jit
def exponent_of(magnitude: tl.tensor) -> tl.tensor:
    return (magnitude.to(tl.int32, bitcast=True) >> 23) & 255


@triton.jit
def two_to(shift: tl.tensor) -> tl.tensor:
    return ((shift + 127) << 23).to(tl.float32, bitcast=True)


# Each factor is a normal float32, whose exponent runs from -126 to 127.
@triton.jit
def factors_of(shift: tl.tensor) -> tl.tuple:
    """2^shift as two factors, since it may be beyond float32 itself."""
    shift = tl.minimum(tl.maximum(shift, -252), 254)
    return two_to(shift >> 1), two_to(shift - (shift >> 1))


@triton.jit
def larger_finite(magnitude: tl.tensor, value: tl.tensor) -> tl.tensor:
    """A NaN or an infinity spoils its own tile, and must not set the scale of the others. The multiply-add turns an
    infinity into a NaN, which the maximum ignores."""
    return tl.maximum(magnitude, tl.abs(value * 0.0 + value))


@triton.jit
def winograd_guess(
    x: Strided, prologue: PrologueParams | None, sizes: tl.tuple, exponents: tl.tensor, PDL: tl.constexpr
) -> None:
    """A block probes one sample. Its two `exponents` are the guess, and the bound that the transform may raise."""
    sample, probe = tl.program_id(0), tl.arange(0, PROBES).to(tl.int64)
    index = (sample,)
    for axis in tl.static_range(4):
        index += ((((probe * STEPS[axis]) & 0xFFFFFFFF) * sizes[axis]) >> 32,)
    pdl_wait(PDL)
    values = tl.load(address(x, index)).to(tl.float32)
    if prologue is not None:
        values = evaluate(prologue, values, index[:2], None, ())
    largest = tl.max(larger_finite(0.0, values))
    tl.store(exponents + 2 * sample + tl.arange(0, 2), tl.maximum(exponent_of(largest) + HEADROOM, LOWEST))


# It reads tiles of 32 taps by 256 channels, each value once.
@triton.jit
def winograd_filter_norm(
    w: Vectors, channels: tl.tensor, taps: tl.tensor, direct_taps: tl.tensor, exponents: tl.tensor, PDL: tl.constexpr
) -> None:
    """A block bounds one output channel of w (k, c, taps). No point of a filter is larger than its largest tap."""
    total = tl.zeros((256,), tl.float32)
    pdl_wait(PDL)
    for first_channel in range(0, channels, 256):
        largest = tl.zeros((256,), tl.float32)
        for first_tap in range(0, taps, 32):
            c, tap = first_channel + tl.arange(0, 256)[None, :], first_tap + tl.arange(0, 32)[:, None]
            inside = (c < channels // 8 * 8) & (tap < taps)
            values = tl.load(vector_address(w, (tl.program_id(0), c, tap)), inside, 0)
            largest = tl.maximum(largest, tl.max(tl.abs(values.to(tl.float32)), 0))
        total += largest * 2.0**-SHRINK
    tl.store(exponents + tl.program_id(0), exponent_of(tl.sum(total) * direct_taps) + SHRINK)
