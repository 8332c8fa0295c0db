"""Index arithmetic: the width of an integer argument, and division by a run-time constant with no divide."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..jit.launch import Const, Wide

NARROW = 2**30  # indices and offsets below this take 32 bits, with room for a tile's overhang


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def integer(value: int, reach: int | None = None) -> int:
    """A run-time argument, in 64 bits if what it helps to compute reaches that far."""
    return Wide(value) if abs(value if reach is None else reach) >= NARROW else value


class Divisor(NamedTuple):
    """n // size = (the high word of n * magic + n) >> shift. Unless it `multiplies`, the kernel divides."""

    size: Any
    magic: Any = Const(0)
    shift: Any = Const(0)
    multiplies: Const = Const(False)


def divisor(size: int) -> Divisor:
    shift = (size - 1).bit_length()
    magic = (2**32 * (2**shift - size)) // size + 1
    return Divisor(size, (magic + 2**31) % 2**32 - 2**31, shift, Const(True))


@triton.jit
def divide(n: tl.tensor, by: tl.tuple) -> tl.tuple:
    if not by.multiplies:
        quotient = n // by.size
    else:
        unsigned = tl.cast(n, tl.uint32)
        quotient = ((tl.umulhi(unsigned, by.magic.to(tl.uint32)) + unsigned) >> by.shift.to(tl.uint32)).to(tl.int32)
    return quotient, n - quotient * by.size
