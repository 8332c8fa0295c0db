"""Where a tile's rows and columns land in a result of coordinates (group, batch, d, h, w, channel)."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ....planning.correlation import Correlation
from ....problem import View
from ..common.integers import Divisor, divide, divisor
from ..jit.launch import Const


class Spots(NamedTuple):
    """A kernel argument. `sizes` are those of the last five coordinates, or None where a row cannot pass one.

    With a `pitch`, columns count (group, phase, `pitch` channels): a row's position p stands for the `phases`
    positions from p * phases - shift on. If they are `interleaved`, the phase along w comes last, after the
    channel. Without a `pitch`, they count channels. The last four are constants.
    """

    sizes: tuple[Any, ...]
    groups: Any = None
    pitch: Any = None
    phases: Any = None
    shifts: Any = None
    interleaved: Const | None = None


def spots(result: View, *checked: int) -> Spots:
    """For a result with no phases; `checked` are the axes of (batch, d, h, w) that rows may pass the end of."""
    return Spots((*(n if i in checked else None for i, n in enumerate(result.shape[1:5])), result.shape[5]))


def phased_spots(result: View, form: Correlation, pitch: int, groups: int) -> Spots:
    """For columns that span phases, or up to `groups` groups."""
    phases, shifts = tuple(Const(w.phases) for w in form.windows), tuple(Const(w.shift) for w in form.windows)
    return Spots(result.shape[1:], groups, Const(pitch), phases, shifts, Const(form.interleaved))


def divisors(sizes: tuple[int, ...]) -> tuple[Divisor | None, ...]:
    """For `position`: the sizes of (d, h, w)."""
    return tuple(divisor(n) if n > 1 else None for n in sizes)


@gluon.jit
def position(flat: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """A flat index as (batch, d, h, w)."""
    inner = ()
    for i in tl.static_range(2, -1, -1):
        coordinate = flat * 0
        if sizes[i] is not None:
            flat, coordinate = divide(flat, sizes[i])
        inner = (coordinate,) + inner
    return (flat,) + inner


@gluon.jit
def _split(n: tl.tensor, BY: tl.constexpr) -> tl.tuple:
    quotient = (tl.cast(n, tl.uint32) // BY).to(tl.int32)
    return quotient, n - quotient * BY


@gluon.jit
def land(spots: Spots, group: tl.tensor, at: tl.tuple, column: tl.tensor, within: tl.tensor) -> tl.tuple:
    """What PLACE returns, for the row at (batch, d, h, w)."""
    if spots.pitch is None:
        k = column + within
        exists = k < spots.sizes[4]
    else:
        if spots.interleaved:
            rest, w = _split(within, spots.phases[2])
            rest, k = _split(rest + _split(column, spots.phases[2])[0], spots.pitch)
        elif spots.pitch % 8 == 0:
            rest, k = _split(column, spots.pitch)
            rest, w = _split(rest, spots.phases[2])
            k += within
        else:
            rest, k = _split(column + within, spots.pitch)
            rest, w = _split(rest, spots.phases[2])
        rest, h = _split(rest, spots.phases[1])
        rest, d = _split(rest, spots.phases[0])
        exists = (k < spots.sizes[4]) & (rest < spots.groups)
        group += rest
        d += at[1] * spots.phases[0] - spots.shifts[0]
        h += at[2] * spots.phases[1] - spots.shifts[1]
        w += at[3] * spots.phases[2] - spots.shifts[2]
        at = at[0], d, h, w
    for i in tl.static_range(4):
        if spots.sizes[i] is not None:
            exists = exists & (at[i].to(tl.uint32) < spots.sizes[i].to(tl.uint32))
    index = (group,) + at + (k,)  # the assignment makes tensors of constants, which Triton 3.9 cannot return
    return index, exists
