"""Multiplies two boxes of any rank that are in the accumulator type, by writing the microkernel's tables."""

from functools import cache
from typing import Any, NamedTuple

from ...problem import ITEMSIZE
from .host import Isa
from .jit.compiler import routine
from .jit.language import WORD, Int, Rows, Value, Variable, either, loop, maximum, select, store, when
from .jit.records import Many
from .jit.vectors import integers, shuffle, splat
from .microkernels import Tile, microkernel
from .nests import Nest

BATCH, ROW, COLUMN, SUM, RUN = range(5)  # what an index is to the product; a RUN is a SUM that must be innermost
MOST_ENTRIES = 4096  # rows, vectors of columns, or steps of the sum in one box
_ENTRIES = MOST_ENTRIES + 16
TABLE_BYTES = 7 * WORD * _ENTRIES  # at the start of a thread's scratch


def _vectors(nest: Nest, table: Rows, lanes: Int, line: list[Int]) -> Int:
    """Write the offsets of every `lanes`-th element of `line`, inside the loops of `nest`; return how many."""
    count, one, two = line
    entries = Variable(0)
    for first, second in nest.offsets():
        for i in loop(count, step=lanes):
            table[entries.value] = first + i * one, second + i * two, count - i
            entries.value += 1
    return entries.value


def _offsets(nest: Nest, table: Rows) -> Int:
    """Write both offsets of every point of `nest`, four at a time and so up to three too many; return how many."""
    count, one, two = nest.pop()
    entries, steps = Variable(0), _alternating(one, two)
    ramp = steps * Value(integers(64, 8)([0, 0, 1, 1, 2, 2, 3, 3]))
    for first, second in nest.offsets():
        four = Variable(_alternating(first, second) + ramp)
        for i in loop(count, step=4):
            store(table.at(entries.value + i), four.value)
            four.value += steps << 2
        entries.value += count
    return entries.value


def _alternating(even: Int, odd: Int) -> Value:
    return shuffle(splat(even, 1), splat(odd, 1), [0, 1] * 4)


def _contiguous(nest: Nest, first: Int, second: Int) -> list[Int]:
    """Take out the loop that vectors can run along, given the sizes of both operands' elements."""
    _, one, two = nest.rows[nest.depth.value - 1]
    with when((one != first) | (two != second)):
        nest.append(1, first, second)
    return nest.pop()


@routine
def _product(
    kernels: Int, height: Int, width: Int, lanes: Int, dots: Int, size: Int, result_size: Int,
    a: Int, b: Int, c: Int, indices: Int, rank: Int, accumulate: Int, tables: Int,
) -> None:  # fmt: skip
    rows, columns, depth = Nest(), Nest(), Nest()
    batch, given, terms = Rows.local(1, 4), Rows.local(1, 3), Variable(1)
    batch[0], given[0] = (1, 0, 0, 0), (0, 0, 0)
    for i in loop(rank):
        role, count, in_a, in_b, in_c = Rows(indices, 5)[i]
        terms.value *= maximum(count, 0)
        for kind, nest, *steps in (ROW, rows, in_a, in_c), (COLUMN, columns, in_b, in_c), (SUM, depth, in_a, in_b):
            with when(role == kind):
                nest.insert(count, *steps)
        with when(role == BATCH):
            batch[0] = count, in_a, in_b, in_c
        with when(role == RUN):
            given[0] = count, in_a, in_b
    with when((terms.value > 0) | (accumulate == 0)):
        for nest in rows, columns, depth:
            nest.fuse()
        row_table, step_table = Rows(tables, 2), Rows(tables + 2 * WORD * _ENTRIES, 2)
        column_table = Rows(tables + 4 * WORD * _ENTRIES, 3)
        across, run = [[Variable(0) for _ in range(3)] for _ in range(2)]
        for dot in either(dots != 0):
            lines = columns.pop() + _contiguous(depth, size, size) if dot else _contiguous(columns, size, result_size)
            for variable, value in zip(across + run, lines if dot else lines + given[0]):
                variable.value = value
        with when(run[0].value == 0):
            for variable, value in zip(run, depth.pop(depth.best_loop())):
                variable.value = value
        row_count = _offsets(rows, row_table)
        column_count = _vectors(columns, column_table, lanes, [v.value for v in across])
        for i in loop(width):  # columns that fill the last tile load what is there and store nothing
            column_table[column_count + i] = *column_table[0][:2], 0
        step_count = Variable(0)
        with when(terms.value > 0):
            step_count.value = _offsets(depth, step_table)

        # Tiles of two heights, one apart, cover the rows: a last sliver would wait on its loads.
        row_tiles = (row_count + height - 1) // height
        low, taller = row_count // row_tiles, row_count % row_tiles
        members, in_a, in_b, in_c = batch[0]
        for m in loop(members):
            for j in loop(column_count, step=width):
                for part in loop(2, start=select(taller > 0, 0, 1)):
                    Rows(kernels, 1)[low - part][0](
                        a + m * in_a, b + m * in_b, c + m * in_c,
                        row_table.at(part * taller * (low + 1)), select(part == 0, taller, row_tiles - taller),
                        column_table.at(j), step_table.address, step_count.value, *(v.value for v in run), accumulate,
                    )  # fmt: skip


class Multiplier(NamedTuple):
    """The routines of one tile shape."""

    product: Int
    kernels: Any  # a `Many` of microkernels of 1, 2, ... rows
    width: Int
    lanes: Int  # columns to a vector
    dot: Int
    size: Int  # of a column in b
    result_size: Int

    def __call__(self, a: Int, b: Int, c: Int, indices: Rows, rank: Int, accumulate: Int, scratch: Int) -> None:
        """c (+)= a @ b. Each row of `indices` is (role, count, steps in a, b and c); at most one is a BATCH."""
        kernels = self.kernels.start, self.kernels.count
        self.product(*kernels, *self[2:], a, b, c, indices.address, rank, accumulate, scratch)


@cache
def multiplier(dtype: str, tile: Tile, isa: Isa, result: str) -> Multiplier:
    heights = [tile.rows] * tile.rows if tile.adjacent else range(1, tile.rows + 1)
    kernels = [microkernel(dtype, tile._replace(rows=rows), result) for rows in heights]
    lanes = 1 if tile.dot else isa.lanes(dtype) // tile.span
    return Multiplier(
        _product(), Many(kernels), tile.columns, lanes, tile.dot, ITEMSIZE[dtype] * tile.span, ITEMSIZE[result]
    )
