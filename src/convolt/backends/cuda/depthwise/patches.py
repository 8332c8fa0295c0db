"""Compile-time tables for the channels-first kernels: what one thread loads, and which registers it multiplies."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import triton.language as tl

from ....problem import cdiv
from ....problem.views import ITEMSIZE
from .stencil import Constants, Reach, Rule, Table, reach

BLOCK = 8  # the side of the matrices that make up a tensor-core operand


class Format(NamedTuple):
    """A tensor's type, and the power of two that divides its width and the offset of every row."""

    dtype: str
    grain: int


def loads(columns: list[int], grain: int, least: int) -> list[tuple[int, int]]:
    """Aligned (first column, count) pieces that cover `columns`, each as short as it can be inside its grain."""
    pieces = []
    for base in sorted({column // grain for column in columns}):
        inside = [column for column in columns if column // grain == base]
        count = min(least, grain)
        while min(inside) // count != max(inside) // count:
            count *= 2
        pieces.append((min(inside) // count * count, count))
    return pieces


class Window(Table):
    """How a patch meets one tensor. `columns` are counted from the thread's first; a load lies wholly inside a row
    or wholly outside it. In a `banded` patch they come in pairs, and each pair stays in one register."""

    def __init__(self, form: Format, reaches: tuple[Reach, ...], columns: list[int], banded: bool) -> None:
        depth, height, width = reaches
        self.kind, self.size, self.banded = getattr(tl, form.dtype), ITEMSIZE[form.dtype], banded
        self.planes, self.rows, self.height = depth.ins, height.ins, height.window
        self.columns, self.left, self.width = width.ins, width.lead, width.window
        self.edge = math.gcd(form.grain, width.ins) * self.size  # the bytes that divide both ends of every run
        self.ragged = self.edge < 16
        grain = math.gcd(form.grain, 2 if banded else width.ins)
        self.loads = tuple(loads(columns, grain, 4 // self.size))
        self.halves = min(grain, 4 // self.size)
        held = [first + i for first, count in self.loads for i in range(count)]
        self.held = tuple(held[:: 2 if banded else 1])  # the column of each value that the loads give
        self.low, self.high = min(held), max(held) + 1 + 6 * banded
        if banded:  # what meets the band's zeros must be numbers too
            self.left, self.width = self.low, self.high - self.low
        self.chunks = cdiv(height.ins * width.ins * self.size, 64 if banded else 16)  # of 16 bytes, for each thread


class Row(Table):
    """One row of the window, and the products that use it."""

    def __init__(self, plane: int, row: int, terms: list[Any]) -> None:
        self.plane, self.row, self.terms = plane, row, tuple(terms)


class Shape(NamedTuple):
    """A patch of `rows` x `columns` outputs belongs to one thread, or if `banded` to four neighbouring threads."""

    rows: int
    columns: int
    banded: bool = False

    def reaches(self, rules: tuple[Rule, ...]) -> tuple[Reach, ...]:
        return tuple(map(reach, rules, (rules[0].period, self.rows, self.columns)))

    @property
    def threads(self) -> int:
        return 4 if self.banded else 1


class Band(NamedTuple):
    """Eight outputs are `blocks` blocks of eight inputs, from column `first` on, times a banded matrix."""

    first: int
    blocks: int
    step: int  # the inputs from these eight outputs to the next

    @classmethod
    def of(cls, rule: Rule) -> "Band":
        eight = reach(rule, BLOCK)
        first = eight.lead // 2 * 2
        return cls(first, cdiv(eight.lead + eight.window - first, BLOCK), eight.ins)

    def pairs(self, columns: int) -> list[int]:
        """The first column of each pair that the first of a patch's four threads loads."""
        starts = (self.first + half * self.step for half in range(columns // BLOCK))
        return sorted({start + BLOCK * block for start in starts for block in range(self.blocks)})


@lru_cache(1024)
def windows(
    rules: tuple[Rule, ...], shape: Shape, formats: tuple[Format | None, ...]
) -> tuple[Window, Window, Window | None]:
    """For the source, the dense tensor and the residual."""
    reaches = shape.reaches(rules)
    read, own = sorted({reaches[2].lead + i for *_, i in reaches[2].terms}), list(range(shape.columns))
    if shape.banded:
        read, own = (
            [c + i for c in starts for i in (0, 1)] for starts in (Band.of(rules[2]).pairs(len(own)), own[::8])
        )
    plain = tuple(Reach.plain(r.outs) for r in reaches)
    source, dense, residual = (
        form and Window(form, met, columns, shape.banded)
        for form, met, columns in zip(formats, (reaches, plain, plain), (read, own, own))
    )
    assert source and dense
    return source, dense, residual


class Patch(Table):
    """Everything that a kernel knows at compile time.

    Outputs are held as `lag` + 1 sets of `outputs` registers, the newest first, ordered by plane, row and column.
    The `other` tensor that is read, y or a residual, is needed `late` steps after the source.
    The filter is held, or summed, as `filter_rows` rows of `per_row` registers.
    """

    def __init__(self, rules: tuple[Rule, ...], shape: Shape, formats: tuple[Format | None, ...], weight: bool) -> None:
        depth, _, width = reaches = shape.reaches(rules)
        source, dense, residual = windows(rules, shape, formats)
        self.source, self.dense, self.other = source, dense, dense if weight else residual
        self.weight, self.late = weight, 0 if weight else depth.lag
        self.banded, self.threads, self.lag = shape.banded, shape.threads, depth.lag
        self.operand = source.kind if shape.banded else None
        self.taps_high, self.filter_rows = rules[1].taps, rules[0].taps * rules[1].taps
        self.taps, self.stride, self.dilation, self.before, self.transposed = rules[2]
        self.across = shape.columns // shape.threads
        self.outputs = depth.outs * shape.rows * self.across
        self.copies: tuple[int, ...] = ()
        if not shape.banded:
            self.first, self.per_row, across = 0, self.taps, self.across
            at = {column - width.lead: n for n, column in enumerate(source.held)}
            inner = [(t, at[i], o) if weight else (o, at[i], t) for o, t, i in sorted(width.terms, key=lambda m: m[2])]
        else:
            self.first, blocks, _ = band = Band.of(rules[2])
            self.per_row, across = (cdiv(blocks, 2) * 4, self.across // 2) if weight else (blocks, self.across)
            inner, self.copies = _apart(_matrix_products(band, shape.columns, source.held, weight), len(source.held))
        self.rows = tuple(self._rows(reaches, inner, across, weight))

    def _rows(self, reaches: tuple[Reach, ...], inner: list[Any], across: int, weight: bool) -> list[Row]:
        """`inner` multiplies one row by one row of the filter; here it is repeated for every pair that meets."""
        depth, height, _ = reaches
        met: dict[tuple[int, int], list[Any]] = {}
        for out_plane, tap_plane, plane in depth.terms:
            for out_row, tap_row, row in height.terms:
                output = ((plane // depth.ins * depth.outs + out_plane) * height.outs + out_row) * across
                taps = (tap_plane * self.taps_high + tap_row) * self.per_row
                summed, other = (taps, output) if weight else (output, taps)
                terms = met.setdefault((plane % depth.ins, row), [])
                terms += [
                    (summed + s, i, tuple(other + n for n in j) if self.banded else other + j) for s, i, j in inner
                ]
        return [Row(*place, terms) for place, terms in sorted(met.items())]


def _matrix_products(band: Band, columns: int, held: tuple[int, ...], weight: bool) -> list[Any]:
    """A warp has eight patches. Two neighbouring blocks of each make the sixteen rows of a matrix operand."""
    terms: list[Any] = []
    for block in range(0, band.blocks, 2):
        both = range(block, min(block + 2, band.blocks))
        for half in range(0, columns // BLOCK, 2):
            at = [[held.index(band.first + h * band.step + BLOCK * b) for h in (half, half + 1)] for b in both]
            if weight:  # transposed; a block past the band's end repeats the last, and its sums go unread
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
def patch(rules: tuple[Rule, ...], shape: Shape, formats: tuple[Format | None, ...], weight: bool) -> Constants:
    return Constants(Patch(rules, shape, formats, weight))
