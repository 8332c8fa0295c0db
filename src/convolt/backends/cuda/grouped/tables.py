"""Compile-time tables: the words that a thread reads from a tile, the fragments that it makes, and their products."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import triton.language as tl

from ..common.stencil import AxisRule, footprint
from ..common.tables import Constants, Table
from .copy_kernel import COPY, WHOLE

Pixel = tuple[int, ...]
Element = tuple[int, int, int]  # row, column and channel, counted from the thread's first
PLANES = 8  # of a channels-first tile, that a block copies at once


class Unit(NamedTuple):
    """`merged` groups, each of `c` input and `k` output channels, that together fill whole octets of channels."""

    merged: int
    c: int
    k: int

    @property
    def octets(self) -> tuple[int, int]:
        return self.merged * self.c // 8, self.merged * self.k // 8

    def pitch(self, taps: int) -> int:
        """The words for each channel of y when a weight gradient is totalled, so that a warp's hit different banks."""
        return self.c * taps + (4 - self.c * taps) % 8

    def warp_octets(self, parts: int, wgrad: bool) -> tuple[int, int]:
        """The input and output octets of one of `parts` warps."""
        inputs, outputs = self.octets
        return (inputs // parts, outputs) if wgrad else (inputs, outputs // parts)


class WarpRoles(NamedTuple):
    """A block's warps. Each of its `units` is cut into `parts` along the channels, and a `team` shares the pixels.
    `producers` do nothing but copy; without them, the consumers take turns at copying and multiplying."""

    units: int
    parts: int
    team: int
    producers: int

    @property
    def consumers(self) -> int:
        return self.units * self.parts * self.team

    @property
    def warps(self) -> int:
        return self.consumers + self.producers


class TileLayout(NamedTuple):
    """How a tile is copied and read. It moves `vector` elements at a time.

    With `words`, neighbouring elements are read together. `ragged` planes may start in the middle of a vector.
    A `flat` tile's planes follow each other with no gap, and move as one run.
    Patches are `steps` rows and columns apart. `edges` are the columns of one's window that can lie outside the image.
    """

    channels_first: bool
    channels: int
    vector: int
    ragged: bool
    flat: bool
    words: bool
    steps: tuple[int, ...]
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
class Fragment:
    """Two loads, and the `prmt` selector that takes a half from each. `alike` if both lie at one pixel."""

    low: int
    high: int
    selector: int
    alike: bool


class TileTable(Table):
    """A `TileLayout`, and what a thread reads of it in each stretch of its work."""

    def __init__(self, layout: TileLayout, threads: int) -> None:
        self.channels_first, self.channels, self.vector, self.ragged, self.flat, self.words, self.steps, self.edges = (
            layout
        )
        self.lanes = 1 if self.flat else PLANES if self.channels_first else self.channels // 8
        self.along, self.repeats = (
            threads // self.lanes,
            self.channels // PLANES if self.channels_first > self.flat else 1,
        )
        self.threads = threads
        self.loads: tuple[tuple[Load, ...], ...] = ()
        self.fragments: tuple[tuple[Fragment, ...], ...] = ()


class TileReader:
    """Fills in a `TileTable`, so that no word is loaded twice and no fragment is made twice."""

    def __init__(self, tile: TileTable) -> None:
        self.tile = tile
        self.loads: dict[Load, int] = {}
        self.fragments: dict[Fragment, int] = {}
        self.users: dict[tuple[Element, Element], int] = {}

    def _load(self, element: Element) -> tuple[int, int]:
        """The load that holds an element, and in which half."""
        tile, (row, column, channel) = self.tile, element
        half = (column if tile.channels_first else channel) % 2 * tile.words
        column, channel = (column - half, channel) if tile.channels_first else (column, channel - half)
        key = Load(row, column, channel, tile.ragged and row < 0, element[1] in tile.edges)
        return self.loads.setdefault(key, len(self.loads)), half

    def fragment(self, elements: Iterable[Element], user: int = 0) -> int:
        """Two elements in one register. A second `user` gets a copy, by a selector that differs only in unused bits:
        the assembler would move a register that two operands share into place before every product."""
        low, high = elements
        (first, a), (second, b) = self._load(low), self._load(high)
        selector = WHOLE.value if first == second else 0x5410 + 0x22 * a + 0x2200 * b  # half a, then half b
        selector += COPY.value * (self.users.setdefault((low, high), user) != user)
        return self.fragments.setdefault(Fragment(first, second, selector, low[:2] == high[:2]), len(self.fragments))

    def end_stretch(self) -> None:
        tile = self.tile
        tile.loads += (tuple(self.loads)[sum(map(len, tile.loads)) :],)
        tile.fragments += (tuple(self.fragments)[sum(map(len, tile.fragments)) :],)


def _twos(items: Sequence[Any]) -> list[tuple[Any, ...]]:
    return [tuple(items[i : i + 2]) for i in range(0, len(items), 2)]


def _pairs(patch: tuple[int, ...], rules: tuple[AxisRule, ...], apart: bool) -> Iterator[tuple[Pixel, ...]]:
    """A patch's outputs in twos that meet the same taps: neighbours, or ones half the patch `apart`."""
    periods = [rule.period for rule in rules]
    for phase in itertools.product(*map(range, periods)):
        pixels = list(itertools.product(*map(range, phase, patch, periods)))
        yield from zip(pixels, pixels[len(pixels) // 2 :]) if apart else _twos(pixels)


class GroupedTable(Table):
    """Everything that a kernel knows at compile time.

    A thread has a patch of outputs, taken in `pairs`. A warp has `inputs` octets of the source's channels and `outputs`
    of the dense tensor's. A chunk is one tap (row, column) of one input octet. Each stretch of work has its `terms`.
    """

    def __init__(
        self,
        wgrad: bool,
        dtype: str,
        rules: tuple[AxisRule, ...],
        unit: Unit,
        roles: WarpRoles,
        layouts: tuple[TileLayout, TileLayout],
        stages: int,
    ) -> None:
        self.dtype, self.stages, self.threads, patch = getattr(tl, dtype), stages, 32 * roles.warps, layouts[1].steps
        (self.merged, self.c, self.k), (self.units, self.parts, self.team, self.producers) = unit, roles
        self.wgrad, self.consumers = wgrad, roles.consumers
        (self.high, self.wide), (self.inputs, self.outputs) = (
            (r.taps for r in rules),
            unit.warp_octets(roles.parts, wgrad),
        )
        self.pitch, self.vector = unit.pitch(self.high * self.wide), math.gcd(unit.c * self.high * self.wide, 4)
        self.source, self.dense = (TileTable(layout, 32 * (roles.producers or roles.warps)) for layout in layouts)
        self.meets = [{(o, tap): i + r.lead for o, tap, i in r.terms} for r in map(footprint, rules, patch)]
        # In one column, neighbours would put every row into both halves of an operand.
        self.pairs = tuple(_pairs(patch, rules, patch[1] == 1 < self.wide and not wgrad))
        self.chunks = tuple(itertools.product(range(self.high), range(self.wide), range(self.inputs)))
        self.terms: tuple[Any, ...] = ()
        if wgrad:
            self._wgrad()
        else:
            self._forward()

    def _met(self, pixel: Pixel, chunk: int, channel: int = 0) -> Element:
        """The element of the source that an output meets in a chunk."""
        row, column, octet = self.chunks[chunk]
        return self.meets[0][pixel[0], row], self.meets[1][pixel[1], column], 8 * octet + channel

    def _depths(self, pixel: Pixel) -> list[tuple[int, ...]]:
        """An output's chunks in twos. Where they can, they share a filter row, so that all rows reuse an operand."""
        rows: dict[int, list[int]] = {}
        for i, (row, column, _) in enumerate(self.chunks):
            if (pixel[0], row) in self.meets[0] and (pixel[1], column) in self.meets[1]:
                rows.setdefault(row if self.wide * self.inputs > 1 else 0, []).append(i)
        return [two for chunks in rows.values() for two in _twos(chunks)]

    def _forward(self) -> None:
        """A product takes a pair of outputs through two chunks. A stretch is a source row, and `ends` some pairs."""
        stretches: dict[int, list[Any]] = {}
        for p, pair in enumerate(self.pairs):
            depths = sorted((self._met(pair[1], depth[-1]), depth) for depth in self._depths(pair[0]))
            for (row, *place), depth in depths:
                stretches.setdefault(row, []).append((place, p, depth, depth == depths[-1][1]))
        reader, count = TileReader(self.source), len(self.chunks)
        self.ends: tuple[Any, ...] = ()
        for _, products in sorted(stretches.items()):
            terms = []
            for _, p, depth, _ in sorted(products):
                met = [(o, i, half) for i in depth for half, o in enumerate(self.pairs[p])]
                a = [reader.fragment((self._met(o, i), self._met(o, i, 1)), half) for o, i, half in met]
                for n in range(self.outputs):
                    terms.append((4 * (p * self.outputs + n), tuple(a), tuple(n * count + i for i in depth)))
            reader.end_stretch()
            self.terms += (tuple(terms),)
            self.ends += (tuple(p for _, p, _, last in products if last),)

    def _wgrad(self) -> None:
        """A product takes two chunks through two pairs of outputs, which are a stretch."""
        source, dense = TileReader(self.source), TileReader(self.dense)
        for pairs in _twos(self.pairs):
            terms = []
            for m, two in enumerate(_twos(range(len(self.chunks)))):
                a = [source.fragment(self._met(o, i) for o in pair) for pair in pairs for i in (two[0], two[-1])]
                for n in range(self.outputs):
                    b = [dense.fragment((row, column, 8 * n) for row, column in pair) for pair in pairs]
                    terms.append((4 * (m * self.outputs + n), tuple(a), tuple(b)))
            source.end_stretch()
            dense.end_stretch()
            self.terms += (tuple(terms),)


@lru_cache(256)
def kernel_table(*arguments: Any) -> Constants:
    return Constants(GroupedTable(*arguments))
