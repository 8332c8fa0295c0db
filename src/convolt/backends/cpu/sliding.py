"""The depthwise microkernel: a filter row slides along an image row."""

from ...problem import ITEMSIZE
from .jit.compiler import routine
from .jit.language import Int, Rows, Variable, isa, loop, maximum, minimum, opaque, when
from .jit.vectors import constant, fma, prefetch, read, vector, write


@routine
def slide(
    dtype: str, weight: bool, width: int, taps: int, move: int, reach: int, /,
    x: Int, w: Int, y: Int, x_step: Int, w_step: Int, y_step: Int, column: Int, size: Int, tiles: Int,
    rows: Int, row_count: Int, channels: Int,
) -> None:  # fmt: skip
    """A tile is `width` neighbouring outputs of one vector of channels, held in registers.

    For each of the filter's `rows` (offsets in x and w), up to eight taps are held too, and each column of the image
    is loaded once for every output and tap that meet there. Columns in the padding are skipped, and the next
    tile's are prefetched. With `weight`, the outputs are read and the taps are summed into.
    """
    wide = vector(dtype)
    together = min(8, isa().registers - width - 1)
    for tile in loop(tiles):
        first = column + tile * (width * move)
        for channel in loop(channels, step=wide.count):
            # Outputs can be written twice, so a last, partial vector steps back and stays within the array.
            lane = (channel if weight else maximum(minimum(channel, channels - wide.count), 0)) * ITEMSIZE[dtype]
            y_at = [y + lane + tile * width * y_step]
            for _ in range(width - 1):
                y_at.append(y_at[-1] + y_step)
            for at in y_at:
                prefetch(at + y_step * width, 2)
            outs = [Variable(read(at, dtype, wide) if weight else constant(0, wide)) for at in y_at]
            for row in loop(row_count):
                in_x, in_w = Rows(rows, 2)[row]
                for start in range(0, taps, together):
                    w_at = {t: w + lane + in_w + w_step * t for t in range(start, min(start + together, taps))}
                    held = {t: Variable(read(at, dtype, wide)) for t, at in w_at.items()}
                    meetings: dict[int, list[tuple[Variable, Variable]]] = {}
                    for t, tap in held.items():
                        for r, out in enumerate(outs):
                            pair = (tap, out) if weight else (out, tap)
                            meetings.setdefault(r * move + t * reach, []).append(pair)
                    at, where, before = x + lane + in_x + first * x_step, first, 0
                    for offset in sorted(meetings):
                        at, before = opaque(at + x_step * (offset - before)), offset
                        with when((where + offset).below(size)):
                            value = read(at, dtype, wide)
                            prefetch(at + x_step * (width * move), 2)
                            for summed, factor in meetings[offset]:
                                summed.value = fma(value, factor.value, summed.value)
                    for t in held if weight else ():
                        write(w_at[t], dtype, held[t].value)
            for at, out in () if weight else zip(y_at, outs):
                write(at, dtype, out.value)
