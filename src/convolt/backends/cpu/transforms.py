"""The kernel that applies Winograd's transforms along three axes."""

import math
from collections.abc import Sequence

from ...problem.winograd import Matrix, Minimal, matrix_of
from .jit.compiler import routine
from .jit.language import Int, Value, loop, stack
from .jit.vectors import fma, read, vector, write


def _combination(factors: Sequence[float], values: Sequence[Value]) -> Value | None:
    result = None
    for factor, value in sorted(zip(factors, values), key=lambda term: term[0] != 1):
        if factor and result is None:
            result = value if factor == 1 else value * factor
        elif factor:
            result = result + value if factor == 1 else result - value if factor == -1 else fma(value, factor, result)
    return result


def _mirrored(matrix: Matrix) -> list[tuple[int, int]]:
    """Pairs of rows that agree in their even places and are opposite in their odd ones, or the other way round."""
    flipped = [[tuple(f * (-1) ** (i + odd) for i, f in enumerate(row)) for odd in (0, 1)] for row in matrix]
    return [(i, i + 1) for i in range(len(matrix) - 1) if matrix[i + 1] in flipped[i] and any(matrix[i][1::2])]


def _into_points(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    out = [_combination(row, values) for row in matrix]
    for i, j in _mirrored(matrix):
        even, odd = (_combination(matrix[i][side::2], values[side::2]) for side in (0, 1))
        if even is not None and odd is not None:
            out[i], out[j] = even + odd, even - odd if matrix[i][::2] == matrix[j][::2] else odd - even
    return out  # type: ignore[return-value]


def _out_of_points(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """The product with the matrix's transpose."""
    out = []
    merged = {(i, j): (values[i] + values[j], values[i] - values[j]) for i, j in _mirrored(matrix)}
    for column in map(list, zip(*matrix)):
        terms = list(values)
        for (i, j), (total, difference) in merged.items():
            terms[i], column[j] = total if column[i] == column[j] else difference, 0
        out.append(_combination(column, terms))
    return out  # type: ignore[return-value]


@routine
def transform(
    tensor: str, back: bool, axes: tuple[Minimal, ...], /,
    spatial: Int, points: Int, channels: Int, point_step: Int, d_step: Int, h_step: Int, w_step: Int,
) -> None:  # fmt: skip
    """One tile of `tensor` into its points, or `back`, a vector of channels and an axis at a time, by way of L1."""
    wide = vector("float32")
    nbytes, sizes = 4 * wide.count, [axis.points for axis in axes]
    dense = [math.prod(sizes[i + 1 :]) for i in range(3)]
    active = [i for i in range(3) if sizes[i] > 1]
    between = stack(nbytes * math.prod(sizes)), [nbytes * step for step in dense]
    for lane in loop(channels * 4, step=nbytes):
        ends = [(spatial + lane, [d_step, h_step, w_step]), (points + lane, [point_step * step for step in dense])]
        places = [ends[back], *[between] * (len(active) - 1), ends[not back]]
        shape = list(sizes) if back else [len(matrix_of(axis, tensor)[0]) for axis in axes]
        for i, (source, reads), (target, writes) in zip(active, places, places[1:]):
            matrix, (u, v) = matrix_of(axes[i], tensor), (j for j in range(3) if j != i)
            for p in loop(shape[u]) if shape[u] > 1 else [0]:
                for q in loop(shape[v]) if shape[v] > 1 else [0]:
                    at = source + reads[u] * p + reads[v] * q
                    values = [read(at + reads[i] * n, "float32", wide) for n in range(shape[i])]
                    results = (_out_of_points if back else _into_points)(matrix, values)
                    at = target + writes[u] * p + writes[v] * q
                    for n, result in enumerate(results):
                        write(at + writes[i] * n, "float32", result)
            shape[i] = len(results)
