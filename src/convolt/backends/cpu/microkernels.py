"""The register tiles that do all the multiplying.

Both kinds find their operands through tables of byte offsets, so that neither knows of ranks, strides or padding:
`rows` holds (in a, in c), `columns` (in b, in c, lanes in use) and `steps` (in a, in b). Each step starts a run of
`count` more, `a_step` and `b_step` apart.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from ...problem import ITEMSIZE, cdiv
from .host import Isa
from .jit.compiler import routine
from .jit.language import Int, Rows, Value, Variable, either, loop, opaque, when
from .jit.vectors import (
    broadcast,
    constant,
    first_lanes,
    fma,
    fma_pairs,
    half_of_pairs,
    prefetch,
    read,
    rounded_normals,
    totals,
    vector,
    write,
    write_bits,
)

LONG_SUM = 24  # steps that give a prefetch of the results time to arrive


class Tile(NamedTuple):
    """`rows` x `columns` accumulators. With `dot` their lanes lie along the sum, and otherwise along the columns."""

    rows: int
    columns: int
    dot: bool = False
    adjacent: bool = False  # its rows are neighbours in a, so one address serves them all
    words: Literal["floats", "pairs", "halves"] = "floats"  # bfloat16 pairs are multiplied whole, or a half a step
    span: int = 1  # neighbouring lanes that hold terms of one sum


# Rows and columns that fill so many vector registers without running out of address registers.
_SHAPES = {
    32: [(10, 1), (8, 2), (8, 3), (6, 4), (5, 5), (4, 6), (3, 8)],
    16: [(10, 1), (6, 2), (4, 3), (3, 4), (2, 6), (1, 8)],
}


def _step_cycles(rows: float, columns: int, unaligned: bool) -> float:
    """Two multiply-adds and two loads a cycle, a latency of four, and a little for each stream from L2."""
    return max(rows * columns / 2, (rows + columns * (1 + unaligned)) / 2, 4) + rows / 32 + columns / 16


def best_tile(isa: Isa, rows: int, columns: int, dot: bool = False, unaligned: bool = False) -> tuple[Tile, float]:
    """The quickest tile for so many rows and column vectors, and its cycles for one step of them all."""

    def cycles(shape: tuple[int, int]) -> float:
        down = cdiv(rows, shape[0])
        return down * cdiv(columns, shape[1]) * _step_cycles(rows / down, shape[1], unaligned)

    height, width = shape = min(_SHAPES[isa.registers], key=cycles)
    return Tile(min(height, rows), width, dot), cycles(shape) * (1.4 if dot else 1)  # a dot's rows are vectors too


def _multiply(sums: list[list[Variable]], left: list, right: list, add: Callable[..., Value]) -> None:
    """Add an outer product. The operands are loaded on demand: the fewer stay in registers while the others pass."""
    if len(left) < len(right):
        return _multiply([list(column) for column in zip(*sums)], right, left, add)
    held = [get() for get in right]
    for row, get in zip(sums, left):
        passing = get()
        for accumulator, value in zip(row, held):
            accumulator.value = add(passing, value, accumulator.value)


@routine
def microkernel(
    dtype: str, tile: Tile, result: str, /,
    a: Int, b: Int, c: Int, rows: Int, row_tiles: Int, columns: Int, steps: Int, step_count: Int,
    count: Int, a_step: Int, b_step: Int, accumulate: Int,
) -> None:  # fmt: skip
    """c (+)= a @ b for one tile of columns and `row_tiles` tiles of rows.

    Each step loads one value for each row and one vector for each column, and uses every pair of them, so the
    multipliers and not the loads set the pace.
    """
    wide, size = vector(dtype), ITEMSIZE[dtype]
    row_table, column_table, lanes = Rows(rows, 2), Rows(columns, 3), wide.count
    span = lanes if tile.dot else tile.span
    for first in loop(row_tiles * tile.rows, step=tile.rows):
        with when(step_count * count >= (2**62 if tile.dot else LONG_SUM)):
            across = [column_table[j][1] for j in range(tile.columns)]
            for line in (c + row_table[first + i][1] for i in range(tile.rows)):
                for in_c in across:
                    prefetch(line + in_c, 2)
        sums = [[Variable(constant(0, wide)) for _ in range(tile.columns)] for _ in range(tile.rows)]
        left = [a + row_table[first + i][0] for i in range(tile.rows)]
        left = [left[0] + i * size for i in range(tile.rows)] if tile.adjacent else left
        right = [b + column_table[j][0] for j in range(tile.columns)]

        def step(in_a: Int, in_b: Int, mask: Value | None = None, half: Value | None = None) -> None:
            def operand(at: Int, span: int) -> Value:
                v = read(at, dtype, wide, mask) if span == lanes else broadcast(at, dtype, wide, span)
                return v if half is None else half_of_pairs(v, half)

            from_a = [partial(operand, at + in_a, span) for at in left]  # noqa: B023
            from_b = [partial(operand, at + in_b, lanes) for at in right]  # noqa: B023
            _multiply(sums, from_a, from_b, fma_pairs if tile.words == "pairs" else fma)  # noqa: B023

        for s in loop(step_count):
            in_a, in_b = map(Variable, Rows(steps, 2)[s])
            if tile.dot:
                for _ in loop(count - (lanes - 1), step=lanes):
                    step(opaque(in_a.value), opaque(in_b.value))
                    in_a.value += lanes * size
                    in_b.value += lanes * size
                with when(count & lanes - 1 != 0):
                    step(in_a.value, in_b.value, first_lanes(count & lanes - 1, lanes))
            elif tile.words == "halves":
                for term in loop(count):
                    step(in_a.value + (term >> 1) * a_step, in_b.value + (term >> 1) * b_step, half=term & 1)
            else:
                with when(count >= 8):  # the next tile's rows, which may lie anywhere
                    for i in range(1 if tile.adjacent else tile.rows):
                        prefetch(a + row_table[first + tile.rows + i][0] + in_a.value, 2)
                for _ in loop(count):
                    step(in_a.value, in_b.value)
                    in_a.value = opaque(in_a.value + a_step)
                    in_b.value = opaque(in_b.value + b_step)

        targets = [c + row_table[first + i][1] for i in range(tile.rows)]
        for j in range(tile.columns):
            _, in_c, used = column_table[j]
            results = [totals(row[j].value, span) for row in sums]
            _store([at + in_c for at in targets], results, result, used, accumulate, tile.words == "pairs")


def _store(targets: list[Int], results: list[Value], dtype: str, used: Int, accumulate: Int, normal: bool) -> None:
    """A smaller type than the sums' is only ever written once. `normal` sums are never subnormal."""
    kind, small = results[0].type, ITEMSIZE[dtype] < 4
    with when(used > 0):
        for full in either(used >= kind.count) if kind.count > 1 else [True]:
            mask = None if full else first_lanes(used, kind.count)
            for adding in [False] if small else either(accumulate != 0):
                for at, result in zip(targets, results):
                    if small and normal and kind.count == 16:
                        write_bits(at, rounded_normals(result), mask)
                    else:
                        write(at, dtype, result + read(at, dtype, kind, mask) if adding else result, mask)
