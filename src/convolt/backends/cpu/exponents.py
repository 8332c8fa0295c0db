"""Tells whether `vdpbf16ps` is exact on two boxes of bfloat16 pairs, from the smallest exponent in each."""

from functools import reduce

from .jit.compiler import routine
from .jit.language import I64, Int, Rows, Value, Variable, either, load, loop, maximum, minimum, select, store, when
from .jit.vectors import constant, everywhere, first_lanes, integers, read_bits, total
from .moves import Mover, visitor
from .nests import Nest

# A bfloat16 with the biased exponent e is a multiple of 2^(e - 134). Where two such exponents add up to this, every
# product and every rounded sum is a multiple of 2^-126: zero or normal.
SAFE = 2 * 134 - 126
_LANES, _LARGEST, _INFINITY = 32, 0x7FFF, 0x7F80


@routine
def _extremes(
    read_at: Int, found: Int, lines: Int, read_pitch: Int, _: Int, count: Int, read_step: Int, __: Int, ___: Int
) -> None:
    """Update two vectors at `found`: the least of each lane's magnitudes less one, and the most. Zero wraps round."""
    kind = integers(16, _LANES)
    least, most = Variable(load(found, kind)), Variable(load(found + 2 * _LANES, kind))

    def note(*vectors: Value) -> None:
        least.value = minimum(least.value, reduce(minimum, [bits - 1 & _LARGEST for bits in vectors]))
        most.value = maximum(most.value, reduce(maximum, [bits & _LARGEST for bits in vectors]))

    for dense in either(read_step == 4):
        whole, rest = count & -16, first_lanes(count & 15, 16)
        for line in loop(lines):
            at = read_at + line * read_pitch
            if dense:
                for i in loop(count - 31, step=32):
                    note(load(at + i * 4, kind), load(at + i * 4 + 64, kind))
                with when(count & 16 != 0):
                    note(load(at + whole * 4 - 64, kind))
                with when(whole < count):
                    note(read_bits(at + whole * 4, integers(32, 16), rest).cast("bitcast", kind))
            for i in () if dense else loop(count):
                note(everywhere(load(at + i * read_step, integers(32, 1)), 16).cast("bitcast", kind))
    store(found, least.value)
    store(found + 2 * _LANES, most.value)


def scanner() -> Mover:
    return visitor(_extremes(), 4)


def least_exponent(scan: Mover, start: Int, nest: Nest) -> Value:
    """Of the values other than zero, or one less. A subnormal gives a number that is never safe. So does a NaN or an
    infinity, which must not meet the zero that completes an odd pair."""
    kind, found = integers(16, _LANES), Rows.local(2, 8)
    store(found.at(0), constant(_LARGEST, kind))
    store(found.at(1), constant(0, kind))
    scan(start, found.address, nest)
    least, most = (
        total(load(found.at(i), kind), join).cast("bitcast", integers(16, 1).element).cast("zext", I64)
        for i, join in enumerate((minimum, maximum))
    )
    return select((least >> 7 == 0) | (most >= _INFINITY), -256, least >> 7)
