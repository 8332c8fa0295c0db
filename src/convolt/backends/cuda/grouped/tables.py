"""Compile-time tables: the words that a thread reads from a tile, the fragments that it makes, and their products."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import triton.language as tl

from ..depthwise.stencil import Constants, Rule, Table

Element = tuple[int, int, int]  # row, column and channel, counted from the thread's first
WHOLE = 0x3210  # the selector for a word that is a fragment already
PLANES = 8  # of a channels-first tile, that a block copies at once


class Unit(NamedTuple):
    """`merged` groups, each of `c` channels of x and `k` of y, that together fill whole octets of channels."""

    merged: int
    c: int
    k: int

    @property
    def inputs(self) -> int:
        return self.merged * self.c // 8

    @property
    def outputs(self) -> int:
        return self.merged * self.k // 8


class Crew(NamedTuple):
    """A block's warps. Each of its `units` is cut into `parts` along the channels, and a `team` shares the pixels."""

    units: int
    parts: int
    team: int

    @property
    def threads(self) -> int:
        return 32 * self.units * self.parts * self.team


class Layout(NamedTuple):
    """How a tile is copied and read. It is `planar` if channels come first, and moves `vector` elements at a time.

    With `words`, neighbouring elements are read together. `ragged` planes may start in the middle of a vector.
    `edges` are the columns of a thread's window that can lie outside the image.
    """

    planar: bool
    channels: int
    vector: int
    ragged: bool
    words: bool
    edges: tuple[int, ...]


@dataclass(frozen=True)
class Load:
    """One read, which may lie `above` the image or `beside` it."""

    row: int
    column: int
    channel: int
    above: bool
    beside: bool


@dataclass(frozen=True)
class Join:
    """A fragment: two loads, and the `prmt` selector that takes a half from each. `alike` if both lie
    at one pixel."""

    low: int
    high: int
    selector: int
    alike: bool


class Tile(Table):
    """A `Layout`, and what a thread reads of it in each stretch of its work."""

    def __init__(self, layout: Layout, threads: int) -> None:
        self.planar, self.channels, self.vector, self.ragged, self.words, self.edges = layout
        self.lanes = PLANES if self.planar else self.channels // 8
        self.along, self.repeats = threads // self.lanes, self.channels // PLANES if self.planar else 1
        self.loads: tuple[tuple[Load, ...], ...] = ()
        self.joins: tuple[tuple[Join, ...], ...] = ()


class Reader:
    """Fills in a `Tile`, so that no word is loaded twice and no fragment is made twice."""

    def __init__(self, tile: Tile) -> None:
        self.tile = tile
        self.loads: dict[Load, int] = {}
        self.joins: dict[Join, int] = {}

    def _load(self, element: Element) -> tuple[int, int]:
        """The load that holds an element, and in which half."""
        tile, (row, column, channel) = self.tile, element
        half = (column if tile.planar else channel) % 2 * tile.words
        column, channel = (column - half, channel) if tile.planar else (column, channel - half)
        key = Load(row, column, channel, tile.ragged and row < 0, element[1] in tile.edges)
        return self.loads.setdefault(key, len(self.loads)), half

    def fragment(self, low: Element, high: Element, copy: int = 0) -> int:
        """Each `copy` is made anew, by a selector that differs only in unused bits. The assembler would otherwise
        move a fragment that two operands share into place before every product."""
        (first, a), (second, b) = self._load(low), self._load(high)
        selector = WHOLE if first == second else 0x5410 + 0x22 * a + 0x2200 * b + 0x10000 * copy
        return self.joins.setdefault(Join(first, second, selector, low[:2] == high[:2]), len(self.joins))

    def end_stretch(self) -> None:
        tile = self.tile
        tile.loads += (tuple(self.loads)[sum(map(len, tile.loads)) :],)
        tile.joins += (tuple(self.joins)[sum(map(len, tile.joins)) :],)


def _twos(items: Sequence[Any]) -> list[tuple[Any, ...]]:
    return [tuple(items[i : i + 2]) for i in range(0, len(items), 2)]


class Plan(Table):
    """Everything that a kernel knows at compile time.

    A thread has a `patch` of outputs, taken in `pairs`. A warp has `inputs` octets of x's channels and `outputs` of
    y's. A chunk is one tap (row, column) of one octet of x. Each stretch of the work has its `terms`.
    """

    def __init__(
        self,
        weight: bool,
        dtype: str,
        rules: tuple[Rule, Rule],
        patch: tuple[int, int],
        unit: Unit,
        crew: Crew,
        layouts: tuple[Layout, Layout],
        stages: int,
    ) -> None:
        self.kind, self.stages, self.threads = getattr(tl, dtype), stages, crew.threads
        (self.merged, self.c, self.k), (self.units, self.parts, self.team) = unit, crew
        (self.rows, self.columns), (self.row_stride, self.column_stride) = patch, (rule.stride for rule in rules)
        self.high, self.wide, self.rules = rules[0].taps, rules[1].taps, rules
        self.inputs, self.outputs = unit.inputs, unit.outputs // crew.parts
        if weight:
            self.inputs, self.outputs = unit.inputs // crew.parts, unit.outputs
        self.source, self.dense = (Tile(layout, crew.threads) for layout in layouts)
        self.pairs = tuple(_twos(list(itertools.product(*map(range, patch)))))
        if self.columns == 1 < self.wide and not weight:  # few rows are then in both halves of an operand
            self.pairs = tuple(((row, 0), (row + self.rows // 2, 0)) for row in range(self.rows // 2))
        self.chunks = tuple(itertools.product(range(self.high), range(self.wide), range(self.inputs)))
        self.terms: tuple[Any, ...] = ()
        if weight:
            self._weight()
        else:
            self._forward()

    def _met(self, pixel: tuple[int, int], chunk: int, channel: int = 0) -> Element:
        """The element of x that an output meets in a chunk."""
        *taps, octet = self.chunks[chunk]
        row, column = (o * r.stride + tap * r.dilation - r.before for o, tap, r in zip(pixel, taps, self.rules))
        return row, column, 8 * octet + channel

    def _forward(self) -> None:
        """A product takes a pair of outputs through two chunks. A stretch is a row of x, and `ends` some pairs."""
        count, reader = len(self.chunks), Reader(self.source)
        run = count // self.high if count > self.high else count  # every filter row then reuses the same operands
        depths = [two for first in range(0, count, run) for two in _twos(range(first, first + run))]
        stretches: dict[int, list[Any]] = {}
        for (p, pair), depth in itertools.product(enumerate(self.pairs), depths):
            stretches.setdefault(self._met(pair[1], depth[-1])[0], []).append((p, depth))
        self.ends: tuple[Any, ...] = ()
        for _, products in sorted(stretches.items()):
            terms = []
            for p, depth in sorted(products, key=lambda product: product[1][0] % run):
                met = [(o, i, half) for i in depth for half, o in enumerate(self.pairs[p])]
                a = [reader.fragment(self._met(o, i), self._met(o, i, 1), half) for o, i, half in met]
                for n in range(self.outputs):
                    terms.append((4 * (p * self.outputs + n), tuple(a), tuple(n * count + i for i in depth)))
            reader.end_stretch()
            self.terms += (tuple(terms),)
            self.ends += (tuple(p for p, depth in products if depth == depths[-1]),)

    def _weight(self) -> None:
        """A product takes two chunks through two pairs of outputs, which are a stretch."""
        source, dense = Reader(self.source), Reader(self.dense)
        for pairs in _twos(self.pairs):
            terms = []
            for m, two in enumerate(_twos(range(len(self.chunks)))):
                a = [source.fragment(*(self._met(o, i) for o in pair)) for pair in pairs for i in (two[0], two[-1])]
                for n in range(self.outputs):
                    b = [dense.fragment(*((*o, 8 * n) for o in pair)) for pair in pairs]
                    terms.append((4 * (m * self.outputs + n), tuple(a), tuple(b)))
            source.end_stretch()
            dense.end_stretch()
            self.terms += (tuple(terms),)


@lru_cache(256)
def plan(*arguments: Any) -> Constants:
    return Constants(Plan(*arguments))
