"""The layers that the kernels serve, and the tiles in which their tensors move."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ....problem import Conv, View, gcd, round_up
from ....problem.phases import phases_reached
from ..common.integers import NARROW
from ..common.stencil import AxisRule, Footprint, Stencil, footprint
from .tables import Unit

MOST_OCTETS = 8  # of a unit: the filter of a wider one does not fit the registers
MOST_REACH = 256  # of a filter, stride or padding, in pixels: a tile must hold all the rows that they span
MOST_IMAGE = 2**28  # elements, so that byte offsets within an image fit 32 bits


class Operand(NamedTuple):
    """A `view` as (batch, channels, pixels), and the `rules` by which outputs meet its rows and columns."""

    view: View
    width: int
    rules: tuple[AxisRule, ...]
    channels_first: bool
    octets: int  # in one unit
    written: bool


class Band(NamedTuple):
    """Tiles of `pixels` pixels that start `advance` apart, and move `vector` elements at a time."""

    tensor: Operand
    advance: int
    pixels: int
    vector: int
    flat: bool = False  # as in a `TileLayout`

    def pitch(self, units: int) -> int:
        """An odd number of 16-byte units spreads eight planes or pixels over all the banks."""
        if self.flat:
            return 2 * self.pixels
        return round_up(2 * self.pixels if self.tensor.channels_first else 16 * self.tensor.octets * units, 16) | 16

    def nbytes(self, units: int) -> int:
        lines = 8 * self.tensor.octets * units if self.tensor.channels_first else self.pixels
        return round_up(lines * self.pitch(units), 128)


class PatchAccess(NamedTuple):
    """A tensor as patches meet it. `words` is as in a `TileLayout`; a plane is read `vector` elements at a time."""

    tensor: Operand
    footprints: tuple[Footprint, ...]
    words: bool
    vector: int

    def offsets(self, axis: int) -> list[int]:
        return sorted({i + self.footprints[axis].lead for *_, i in self.footprints[axis].terms})

    def band(self, down: int, across: int) -> Band:
        tensor, view, (rows, columns) = self.tensor, self.tensor.view, self.footprints
        advance, size = down * rows.ins * tensor.width, view.shape[2]
        pixels = ((down - 1) * rows.ins + rows.window - 1) * tensor.width + (across - 1) * columns.ins + columns.window
        if not tensor.channels_first:
            return Band(tensor, advance, advance if tensor.written else pixels, 8)
        if not tensor.written:
            return Band(tensor, advance, round_up(pixels + self.vector - 1, self.vector), self.vector)
        vector, slab = gcd(view.vector(2), advance, size), view.merge(1, 3)
        flat = vector < 8 and advance == size and slab is not None and slab.vector(1) == 8
        return Band(tensor, advance, advance, 8 if flat else vector, flat)


class Layer(NamedTuple):
    """The `source` is read through the filter's windows. The `dense` tensor is the result, or a weight gradient's y."""

    wgrad: bool
    source: Operand
    dense: Operand
    unit: Unit
    units: int
    residual: bool
    run: int  # elements in a row of the filter

    @property
    def taps(self) -> int:
        return math.prod(rule.taps for rule in self.source.rules)

    @property
    def sizes(self) -> tuple[int, int]:
        return self.dense.view.shape[2] // self.dense.width, self.dense.width

    @property
    def gap(self) -> int:
        """The elements after each `run` that spread the filter over the banks of shared memory."""
        return 8 * (self.run % 16 == 0)

    def accesses(self, patch: tuple[int, ...]) -> Iterator[PatchAccess]:
        for tensor in self.source, self.dense:
            footprints = tuple(map(footprint, tensor.rules, patch))
            if not tensor.channels_first:
                words = not self.wgrad
            elif tensor.written:
                words = math.gcd(tensor.width, patch[1]) % 2 == 0 and self.source.rules[1].period == 1
            else:
                words = math.gcd(tensor.width, footprints[1].ins, tensor.view.vector(2)) % 2 == 0
            # Ragged copies are wider, but then a weight gradient's planes fight over the banks.
            aligned = tensor.view.vector(2)
            yield PatchAccess(
                tensor, footprints, words, aligned if self.wgrad and aligned >= 4 else tensor.view.align // 2
            )


def _is_lines(problem: Conv) -> bool:
    return max(problem.axes[1][:3]) == 1 and not problem.before[1]


def flattened(view: View, problem: Conv) -> View:
    """Without the depth axis. A sequence becomes one column, so that bands can cut it."""
    view = view.select(len(view.shape) - 3, 0)
    return view.swap(-1, -2) if _is_lines(problem) else view


def _operand(view: View, rules: tuple[AxisRule, ...], octets: int, written: bool) -> Operand | None:
    flat = view.merge(2, 4)
    if flat is None or min(flat.strides) < 0 or flat.select(0, 0).reach[1] >= MOST_IMAGE:
        return None
    channels_first = flat.vector(1) < 8  # channels-last tiles move in whole, aligned octets
    if channels_first and (flat.vector(2) == 0 or (flat.align < 4 and not written)):
        return None
    return Operand(flat, view.shape[3], rules, channels_first, octets, written)


def _is_packed(w: View) -> bool:
    """Whether each group's filter fills an aligned run of memory, in any order, and the runs follow each other."""
    inner = sorted(range(1, len(w.shape)), key=lambda axis: -w.strides[axis])
    flat = w.permute(0, *inner).merge(0, len(w.shape))
    return flat is not None and flat.vector(0) == 8


def _is_served(problem: Conv) -> bool:
    (depth, *axes), bias = problem.axes, problem.epilogue.bias
    if min(problem.groups, problem.c, problem.taps) == 1 or problem.dtype not in ("float16", "bfloat16"):
        return False
    varying = bias is not None and any(bias.select(1, 0).reach)
    if problem.role != "wgrad" and (problem.result.dtype != problem.dtype or varying or not _is_packed(problem.w)):
        return False
    if problem.role == "dgrad" and any(phases_reached(axis) < axis.stride for axis in axes):
        return False  # some outputs meet no tap
    return (
        problem.padding_mode == "zeros"
        and (depth.size, depth.out, depth.taps, depth.before) == (1, 1, 1, 0)
        and max(max(axis.span, axis.stride, abs(axis.before), abs(axis.after)) for axis in axes) <= MOST_REACH
        and max(8 * problem.w.size, problem.x.size // problem.c, problem.pixels) < NARROW
    )


def layer_of(problem: Conv) -> Layer | None:
    """None for a layer that the kernels do not serve."""
    if not _is_served(problem):
        return None
    wgrad, (views, rules) = problem.role == "wgrad", Stencil.of(problem)
    c, k = (problem.k, problem.c) if problem.role == "dgrad" else (problem.c, problem.k)
    unit, rules = Unit(8 // math.gcd(8, c, k), c, k), rules[:0:-1] if _is_lines(problem) else rules[1:]
    if problem.groups % unit.merged or max(unit.octets) > MOST_OCTETS:
        return None
    source = _operand(flattened(views[0], problem), rules, unit.octets[0], False)
    dense = _operand(flattened(views[1], problem), (AxisRule(1, 1, 1, 0),) * 2, unit.octets[1], not wgrad)
    run = max(stride for stride, n in zip(problem.w.strides[1:], problem.w.shape[1:]) if n > 1)
    return source and dense and Layer(wgrad, source, dense, unit, problem.groups // unit.merged, len(views) > 2, run)
