"""Where a tile's rows and columns land in a result of coordinates (group, batch, d, h, w, channel)."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..integers import divide


class OutputMap(NamedTuple):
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
    interleaved: Any = None


@gluon.jit
def unflatten(flat: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """A flat index as (batch, d, h, w)."""
    inner = ()
    for i in tl.static_range(2, -1, -1):
        coordinate = flat * 0
        if sizes[i] is not None:
            flat, coordinate = divide(flat, sizes[i])
        inner = (coordinate,) + inner
    return (flat,) + inner


@gluon.jit
def _divmod(n: tl.tensor, BY: tl.constexpr) -> tl.tuple:
    quotient = (tl.cast(n, tl.uint32) // BY).to(tl.int32)
    return quotient, n - quotient * BY


@gluon.jit
def map_output(layout: OutputMap, group: tl.tensor, at: tl.tuple, column: tl.tensor, within: tl.tensor) -> tl.tuple:
    """What OUTPUT_COORDS returns, for the row at (batch, d, h, w)."""
    if layout.pitch is None:
        k = column + within
        exists = k < layout.sizes[4]
    else:
        if layout.interleaved:
            rest, w = _divmod(within, layout.phases[2])
            rest, k = _divmod(rest + _divmod(column, layout.phases[2])[0], layout.pitch)
        elif layout.pitch % 8 == 0:  # 8 columns share a phase, so all lanes share the division
            rest, k = _divmod(column, layout.pitch)
            rest, w = _divmod(rest, layout.phases[2])
            k += within
        else:
            rest, k = _divmod(column + within, layout.pitch)
            rest, w = _divmod(rest, layout.phases[2])
        rest, h = _divmod(rest, layout.phases[1])
        rest, d = _divmod(rest, layout.phases[0])
        exists = (k < layout.sizes[4]) & (rest < layout.groups)
        group += rest
        d += at[1] * layout.phases[0] - layout.shifts[0]
        h += at[2] * layout.phases[1] - layout.shifts[1]
        w += at[3] * layout.phases[2] - layout.shifts[2]
        at = at[0], d, h, w
    for i in tl.static_range(4):
        if layout.sizes[i] is not None:  # unsigned, so that one comparison rules out negatives too
            exists = exists & (at[i].to(tl.uint32) < layout.sizes[i].to(tl.uint32))
    index = (group,) + at + (k,)  # the assignment makes tensors of constants, which Triton 3.9 cannot return
    return index, exists
