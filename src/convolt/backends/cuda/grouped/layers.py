"""The layers that the kernels serve, and the tiles in which their tensors move."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ....problem import Conv, View, gcd, round_up
from ..depthwise.stencil import Reach, Rule, Stencil, reach
from .tables import Unit

MOST_OCTETS = 8  # of a unit


class Tensor(NamedTuple):
    """A `view` as (batch, channels, pixels), and the `rules` by which outputs meet its rows and columns."""

    view: View
    width: int
    rules: tuple[Rule, ...]
    planar: bool
    octets: int  # in one unit
    written: bool


class Band(NamedTuple):
    """Tiles of `pixels` pixels that start `advance` apart, and move `vector` elements at a time."""

    tensor: Tensor
    advance: int
    pixels: int
    vector: int
    flat: bool = False  # as in a `Layout`

    def pitch(self, units: int) -> int:
        """An odd number of 16-byte units spreads eight planes or pixels over all the banks."""
        if self.flat:
            return 2 * self.pixels
        return round_up(2 * self.pixels if self.tensor.planar else 16 * self.tensor.octets * units, 16) | 16

    def nbytes(self, units: int) -> int:
        lines = 8 * self.tensor.octets * units if self.tensor.planar else self.pixels
        return round_up(lines * self.pitch(units), 128)


class Patched(NamedTuple):
    """A tensor as patches meet it. `words` is as in a `Layout`; a plane is read `vector` elements at a time."""

    tensor: Tensor
    reaches: tuple[Reach, ...]
    words: bool
    vector: int

    def offsets(self, axis: int) -> list[int]:
        return sorted({i + self.reaches[axis].lead for *_, i in self.reaches[axis].terms})

    def band(self, down: int, across: int) -> Band:
        tensor, view, (rows, columns) = self.tensor, self.tensor.view, self.reaches
        advance, size = down * rows.ins * tensor.width, view.shape[2]
        pixels = ((down - 1) * rows.ins + rows.window - 1) * tensor.width + (across - 1) * columns.ins + columns.window
        if not tensor.planar:
            return Band(tensor, advance, advance if tensor.written else pixels, 8)
        if not tensor.written:
            return Band(tensor, advance, round_up(pixels + self.vector - 1, self.vector), self.vector)
        vector, slab = gcd(view.vector(2), advance, size), view.merge(1, 3)
        flat = vector < 8 and advance == size and slab is not None and slab.vector(1) == 8
        return Band(tensor, advance, advance, 8 if flat else vector, flat)


class Layer(NamedTuple):
    """The `source` is read through the filter's windows. The `dense` tensor is the result, or a weight gradient's y."""

    weight: bool
    source: Tensor
    dense: Tensor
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

    def patched(self, patch: tuple[int, ...]) -> Iterator[Patched]:
        for tensor in self.source, self.dense:
            reaches = tuple(map(reach, tensor.rules, patch))
            if not tensor.planar:
                words = not self.weight
            elif tensor.written:
                words = math.gcd(tensor.width, patch[1]) % 2 == 0 and self.source.rules[1].period == 1
            else:
                words = math.gcd(tensor.width, reaches[1].ins, tensor.view.vector(2)) % 2 == 0
            # Ragged copies are wider, but then a weight gradient's planes fight over the banks.
            aligned = tensor.view.vector(2)
            yield Patched(tensor, reaches, words, aligned if self.weight and aligned >= 4 else tensor.view.align // 2)


def _is_lines(problem: Conv) -> bool:
    return max(problem.axes[1][:3]) == 1 and not problem.before[1]


def flattened(view: View, problem: Conv) -> View:
    """Without the depth axis. A sequence becomes one column, so that bands can cut it."""
    view = view.select(len(view.shape) - 3, 0)
    return view.swap(-1, -2) if _is_lines(problem) else view


def _tensor(view: View, rules: tuple[Rule, ...], octets: int, written: bool) -> Tensor | None:
    flat = view.merge(2, 4)
    if flat is None or min(flat.strides) < 0 or flat.select(0, 0).reach[1] >= 2**28:
        return None
    planar = flat.vector(1) < 8
    if planar and (flat.vector(2) == 0 or (flat.align < 4 and not written)):
        return None
    return Tensor(flat, view.shape[3], rules, planar, octets, written)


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
    if problem.role == "dgrad" and any(a.taps < a.stride or math.gcd(a.stride, a.dilation) > 1 for a in axes):
        return False  # some outputs meet no tap
    return (
        problem.padding_mode == "zeros"
        and (depth.size, depth.out, depth.taps, depth.before) == (1, 1, 1, 0)
        and max(max(axis.span, axis.stride, abs(axis.before), abs(axis.after)) for axis in axes) <= 256
        and max(8 * problem.w.size, problem.x.size // problem.c, problem.pixels) < 2**30
    )


def layer_of(problem: Conv) -> Layer | None:
    """None for a layer that the kernels do not serve."""
    if not _is_served(problem):
        return None
    weight, (views, rules) = problem.role == "wgrad", Stencil.of(problem)
    c, k = (problem.k, problem.c) if problem.role == "dgrad" else (problem.c, problem.k)
    unit, rules = Unit(8 // math.gcd(8, c, k), c, k), rules[:0:-1] if _is_lines(problem) else rules[1:]
    if problem.groups % unit.merged or max(unit.octets) > MOST_OCTETS:
        return None
    source = _tensor(flattened(views[0], problem), rules, unit.octets[0], False)
    dense = _tensor(flattened(views[1], problem), (Rule(1, 1, 1, 0),) * 2, unit.octets[1], not weight)
    run = max(stride for stride, n in zip(problem.w.strides[1:], problem.w.shape[1:]) if n > 1)
    return source and dense and Layer(weight, source, dense, unit, problem.groups // unit.merged, len(views) > 2, run)
