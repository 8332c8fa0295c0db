"""The kernel that applies Winograd's transforms along three axes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ...problem.winograd import Matrix, Minimal, matrix_of
from .jit.compiler import routine
from .jit.language import Int, Rows, Value, loop, select, stack
from .jit.vectors import constant, fma, prefetch, read, vector, write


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


class Edge(NamedTuple):
    """A tile's elements along one axis: the first one's coordinate, how far apart they are, and the array's size."""

    first: Int
    spacing: Int
    size: Int
    step: Int  # bytes between them

    def holds(self, n: Int) -> Value:
        return (self.first + self.spacing * n).below(self.size)


@routine
def transform(
    tensor: str, back: bool, axes: tuple[Minimal, ...], /,
    spatial: Int, points: Int, channels: Int, point_step: Int, where: Int, ahead: Int,
) -> None:  # fmt: skip
    """One tile of `tensor` into its points, or `back`, a vector of channels and an axis at a time, by way of L1.

    `where` is a table of three `Edge`s. Elements outside the array are read from a vector of zeros, or written to it.
    The tile that lies `ahead` bytes further is prefetched.
    """
    wide, edges = vector("float32"), [Edge(*Rows(where, len(Edge._fields))[i]) for i in range(3)]
    nbytes, sizes = 4 * wide.count, [axis.points for axis in axes]
    dense = [math.prod(sizes[i + 1 :]) for i in range(3)]
    active = [i for i in range(3) if sizes[i] > 1]
    between, outside = stack(nbytes * math.prod(sizes)), stack(nbytes)
    write(outside, "float32", constant(0, wide))

    def line(start: Int, steps: Sequence[Int], i: int, count: int, at: dict[int, Int]) -> list[Int]:
        start = sum((steps[j] * n for j, n in at.items()), start)
        return [start + steps[i] * n for n in range(count)]

    def in_array(lane: Int, i: int, count: int, at: dict[int, Int]) -> list[Int]:
        u, v = (edges[j].holds(n) for j, n in at.items())
        edge = edges[i]._replace(size=select(u & v, edges[i].size, 0))
        addresses = line(spatial + lane, [edge.step for edge in edges], i, count, at)
        for address in addresses:
            prefetch(address + ahead, 2)
        return [select(edge.holds(n), address, outside) for n, address in enumerate(addresses)]

    for lane in loop(channels * 4, step=nbytes):
        ends = [partial(in_array, lane), partial(line, points + lane, [point_step * step for step in dense])]
        places = [
            ends[back],
            *[partial(line, between, [nbytes * s for s in dense])] * (len(active) - 1),
            ends[not back],
        ]
        shape = list(sizes) if back else [len(matrix_of(axis, tensor)[0]) for axis in axes]
        for i, source, target in zip(active, places, places[1:]):
            matrix, (u, v) = matrix_of(axes[i], tensor), (j for j in range(3) if j != i)
            for p in loop(shape[u]) if shape[u] > 1 else [0]:
                for q in loop(shape[v]) if shape[v] > 1 else [0]:
                    values = [read(at, "float32", wide) for at in source(i, shape[i], {u: p, v: q})]
                    results = (_out_of_points if back else _into_points)(matrix, values)
                    for at, result in zip(target(i, len(results), {u: p, v: q}), results):
                        write(at, "float32", result)
            shape[i] = len(results)
