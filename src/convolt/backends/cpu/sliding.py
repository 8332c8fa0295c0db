"""The depthwise microkernel: a filter row slides along an image row."""

from collections.abc import Iterable, Iterator

from ...problem import ITEMSIZE
from .jit.compiler import routine
from .jit.language import Int, Rows, Variable, either, isa, loop, maximum, minimum, opaque, when
from .jit.vectors import constant, first_lanes, fma, prefetch, read, vector, write

Pattern = tuple[tuple[int, int, int], ...]
"""For each tap: the phase of the outputs that it meets, its column in the image and its place in the filter's row."""


def _columns(at: Int, step: Int, offsets: Iterable[int]) -> Iterator[tuple[int, Int]]:
    """Each offset with its address, in order and through one register."""
    before = 0
    for offset in sorted(offsets):
        at, before = opaque(at + step * (offset - before)), offset
        yield offset, at


@routine
def slide(
    dtypes: tuple[str, str, str], weight: bool, few: bool, width: int, phases: int, move: int, pattern: Pattern, /,
    x: Int, w: Int, y: Int, x_step: Int, w_step: Int, y_step: Int, column: Int, size: Int, tiles: Int,
    rows: Int, row_count: Int, new_rows: Int, channels: Int,
) -> None:  # fmt: skip
    """A tile is `width` times `phases` neighbouring outputs of one vector of channels, held in registers.

    For each of the filter's `rows` (offsets in x and w), up to eight taps are held too, and each column of the image
    is loaded once for every output and tap that meet there. Columns in the padding are skipped. The next tile's are
    prefetched in the last `new_rows`, which no earlier line has read. With `weight`, the outputs are read and the taps
    are summed into. With `few`, the channels do not fill a vector, and the other lanes are masked off.
    """
    x_type, dtype, y_type = dtypes
    wide, count = vector(dtype), width * phases
    used = first_lanes(channels, wide.count) if few else None
    together = min(8, isa().registers - count - 1)
    met = {r * move + shift for r in range(width) for _, shift, _ in pattern}
    upcoming = {offset + width * move for offset in met} - met
    for tile in loop(tiles):
        first = column + tile * (width * move)
        for channel in loop(channels, step=wide.count):
            # A last, partial vector steps back and stays within the array. Outputs can be written twice, and sums not.
            lane = maximum(minimum(channel, channels - wide.count), 0)
            y_at = [y + lane * ITEMSIZE[y_type] + tile * count * y_step]
            for _ in range(count - 1):
                y_at.append(y_at[-1] + y_step)
            for _, at in _columns(y_at[0], y_step, range(count, 2 * count)) if weight else ():
                prefetch(at)
            outs = [Variable(read(at, y_type, wide, used) if weight else constant(0, wide)) for at in y_at]
            for row in loop(row_count):
                in_x, in_w = Rows(rows, 2)[row]
                corner = x + lane * ITEMSIZE[x_type] + in_x + first * x_step
                with when(row >= row_count - new_rows):
                    for _, at in _columns(corner, x_step, upcoming):
                        prefetch(at)
                for start in range(0, len(pattern), together):
                    taps = pattern[start : start + together]
                    w_at = [w + lane * ITEMSIZE[dtype] + in_w + w_step * place for *_, place in taps]
                    held = [Variable(read(at, dtype, wide)) for at in w_at]
                    meetings: dict[int, list[tuple[Variable, Variable]]] = {}
                    for (phase, shift, _), tap in zip(taps, held):
                        for r, out in enumerate(outs[phase::phases]):
                            meetings.setdefault(r * move + shift, []).append((tap, out) if weight else (out, tap))
                    for offset, at in _columns(corner, x_step, meetings):
                        with when((first + offset).below(size)):
                            value = read(at, x_type, wide, used)
                            for summed, factor in meetings[offset]:
                                summed.value = fma(value, factor.value, summed.value)
                    for whole in either(lane == channel) if weight else ():
                        for at, tap in zip(w_at, held):
                            write(at, dtype, tap.value, None if whole else ~first_lanes(channel - lane, wide.count))
            for at, out in () if weight else zip(y_at, outs):
                write(at, y_type, out.value, used)
