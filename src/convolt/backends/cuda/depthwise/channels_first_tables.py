"""Compile-time tables for the channels-first kernels: what one thread loads, and which registers it multiplies."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import triton.language as tl

from ....problem import cdiv
from ....problem.views import ITEMSIZE
from ..common.stencil import AxisRule, Footprint, footprint
from ..common.tables import Constants, Table

BLOCK = 8  # the side of the matrices that make up a tensor-core operand


class RowFormat(NamedTuple):
    """A tensor's type, and the power of two that divides its width and the offset of every row."""

    dtype: str
    alignment: int


def loads(columns: list[int], alignment: int, least: int) -> list[tuple[int, int]]:
    """Aligned (first column, count) pieces that cover `columns`, each as short as it can be inside its alignment."""
    pieces = []
    for base in sorted({column // alignment for column in columns}):
        inside = [column for column in columns if column // alignment == base]
        count = min(least, alignment)
        while min(inside) // count != max(inside) // count:
            count *= 2
        pieces.append((min(inside) // count * count, count))
    return pieces


class Window(Table):
    """How a patch meets one tensor. `columns` are counted from the thread's first; a load lies wholly inside a row
    or wholly outside it. In a `banded` patch they come in pairs, and each pair stays in one register."""

    def __init__(self, form: RowFormat, footprints: tuple[Footprint, ...], columns: list[int], banded: bool) -> None:
        depth, height, width = footprints
        self.dtype, self.itemsize, self.banded = getattr(tl, form.dtype), ITEMSIZE[form.dtype], banded
        self.planes, self.rows, self.height = depth.ins, height.ins, height.window
        self.columns, self.left, self.width = width.ins, width.lead, width.window
        self.edge = math.gcd(form.alignment, width.ins) * self.itemsize  # the bytes that divide both ends of every run
        self.ragged = self.edge < 16  # a run may start or end inside a 16-byte piece
        alignment = math.gcd(form.alignment, 2 if banded else width.ins)
        self.loads = tuple(loads(columns, alignment, 4 // self.itemsize))
        self.halves = min(alignment, 4 // self.itemsize)  # values in each register that is loaded
        held = [first + i for first, count in self.loads for i in range(count)]
        self.held = tuple(held[:: 2 if banded else 1])  # the column of each value that the loads give
        self.low, self.high = min(held), max(held) + 1 + 6 * banded  # a patch's fourth thread is 6 columns further on
        if banded:  # what meets the band's zeros must be numbers too
            self.left, self.width = self.low, self.high - self.low
        self.chunks = cdiv(height.ins * width.ins * self.itemsize, 16 * (4 if banded else 1))  # pieces for each thread


class WindowRow(Table):
    """One row of the window, and the products that use it."""

    def __init__(self, plane: int, row: int, terms: list[Any]) -> None:
        self.plane, self.row, self.terms = plane, row, tuple(terms)


class PatchShape(NamedTuple):
    """A patch of `rows` x `columns` outputs belongs to one thread, or if `banded` to four neighbouring threads."""

    rows: int
    columns: int
    banded: bool = False

    def footprints(self, rules: tuple[AxisRule, ...]) -> tuple[Footprint, ...]:
        return tuple(map(footprint, rules, (rules[0].period, self.rows, self.columns)))

    @property
    def threads(self) -> int:
        return 4 if self.banded else 1


class Band(NamedTuple):
    """Eight outputs are `blocks` blocks of eight inputs, from column `first` on, times a banded matrix."""

    first: int
    blocks: int
    step: int  # the inputs from these eight outputs to the next

    @classmethod
    def of(cls, rule: AxisRule) -> "Band":
        eight = footprint(rule, BLOCK)
        first = eight.lead // 2 * 2  # even, since a register holds two columns
        return cls(first, cdiv(eight.lead + eight.window - first, BLOCK), eight.ins)

    def pairs(self, columns: int) -> list[int]:
        """The first column of each pair that the first of a patch's four threads loads."""
        starts = (self.first + half * self.step for half in range(columns // BLOCK))
        return sorted({start + BLOCK * block for start in starts for block in range(self.blocks)})


@lru_cache(1024)
def windows(
    rules: tuple[AxisRule, ...], shape: PatchShape, formats: tuple[RowFormat | None, ...]
) -> tuple[Window, Window, Window | None]:
    """For the source, the dense tensor and the residual."""
    footprints = shape.footprints(rules)
    read, own = sorted({footprints[2].lead + i for *_, i in footprints[2].terms}), list(range(shape.columns))
    if shape.banded:
        read, own = (
            [c + i for c in starts for i in (0, 1)] for starts in (Band.of(rules[2]).pairs(len(own)), own[::BLOCK])
        )
    plain = tuple(Footprint.plain(r.outs) for r in footprints)
    source, dense, residual = (
        form and Window(form, met, columns, shape.banded)
        for form, met, columns in zip(formats, (footprints, plain, plain), (read, own, own))
    )
    assert source and dense
    return source, dense, residual


class ChannelsFirstTable(Table):
    """Everything that a kernel knows at compile time.

    Outputs are held as `lag` + 1 sets of `outputs` registers, the newest first, ordered by plane, row and column.
    The `other` tensor that is read, y or a residual, is needed `late` steps after the source.
    The filter is held, or summed, as `filter_rows` rows of `per_row` registers.
    """

    def __init__(
        self, rules: tuple[AxisRule, ...], shape: PatchShape, formats: tuple[RowFormat | None, ...], wgrad: bool
    ) -> None:
        depth, _, width = footprints = shape.footprints(rules)
        source, dense, residual = windows(rules, shape, formats)
        self.source, self.dense, self.other = source, dense, dense if wgrad else residual
        self.wgrad, self.late = wgrad, 0 if wgrad else depth.lag
        self.banded, self.threads, self.lag = shape.banded, shape.threads, depth.lag
        self.operand = source.dtype if shape.banded else None
        self.taps_high, self.filter_rows = rules[1].taps, rules[0].taps * rules[1].taps
        self.taps, self.stride, self.dilation, self.before, self.transposed = rules[2]
        self.across = shape.columns // shape.threads
        self.outputs = depth.outs * shape.rows * self.across
        self.copies: tuple[int, ...] = ()
        if not shape.banded:
            self.first, self.per_row, across = 0, self.taps, self.across
            at = {column - width.lead: n for n, column in enumerate(source.held)}
            inner = [(t, at[i], o) if wgrad else (o, at[i], t) for o, t, i in sorted(width.terms, key=lambda m: m[2])]
        else:
            self.first, blocks, _ = band = Band.of(rules[2])
            self.per_row, across = (cdiv(blocks, 2) * 4, self.across // 2) if wgrad else (blocks, self.across)
            inner, self.copies = _apart(_matrix_products(band, shape.columns, source.held, wgrad), len(source.held))
        self.rows = tuple(self._rows(footprints, inner, across, wgrad))

    def _rows(self, footprints: tuple[Footprint, ...], inner: list[Any], across: int, wgrad: bool) -> list[WindowRow]:
        """`inner` multiplies one row by one row of the filter; here it is repeated for every pair that meets."""
        depth, height, _ = footprints
        met: dict[tuple[int, int], list[Any]] = {}
        for out_plane, tap_plane, plane in depth.terms:
            for out_row, tap_row, row in height.terms:
                output = ((plane // depth.ins * depth.outs + out_plane) * height.outs + out_row) * across
                taps = (tap_plane * self.taps_high + tap_row) * self.per_row
                summed, other = (taps, output) if wgrad else (output, taps)
                terms = met.setdefault((plane % depth.ins, row), [])
                terms += [
                    (summed + s, i, tuple(other + n for n in j) if self.banded else other + j) for s, i, j in inner
                ]
        return [WindowRow(*place, terms) for place, terms in sorted(met.items())]


def _matrix_products(band: Band, columns: int, held: tuple[int, ...], wgrad: bool) -> list[Any]:
    """A warp has eight patches. Two neighbouring blocks of each make the sixteen rows of a matrix operand."""
    terms: list[Any] = []
    for block in range(0, band.blocks, 2):
        both = range(block, min(block + 2, band.blocks))
        for half in range(0, columns // BLOCK, 2):
            at = [[held.index(band.first + h * band.step + BLOCK * b) for h in (half, half + 1)] for b in both]
            if wgrad:  # transposed; a block past the band's end repeats the last, and its sums go unread
                terms.append((2 * block, (at[0][0], at[-1][0], at[0][1], at[-1][1]), (half, half + 1)))
            else:
                terms.append((2 * half, tuple(i for pair in at for i in pair), tuple(both)))
    return terms


def _apart(terms: list[Any], count: int) -> tuple[list[Any], tuple[int, ...]]:
    """A matrix operand is a group of adjacent registers, so a value that two of them hold must be copied.

    Returns the terms over the `count` loaded registers and the copies that follow them, and what each is a copy of.
    """
    copies: list[int] = []
    latest: dict[int, int] = {}

    def unused(value: int) -> int:
        if value in latest:
            copies.append(latest[value])
        latest[value] = count + len(copies) - 1 if value in latest else value
        return latest[value]

    operands = {operand: tuple(map(unused, operand)) for operand in dict.fromkeys(i for _, i, _ in terms)}
    return [(s, operands[i], j) for s, i, j in terms], tuple(copies)


@lru_cache(256)
def kernel_table(
    rules: tuple[AxisRule, ...], shape: PatchShape, formats: tuple[RowFormat | None, ...], wgrad: bool
) -> Constants:
    return Constants(ChannelsFirstTable(rules, shape, formats, wgrad))
