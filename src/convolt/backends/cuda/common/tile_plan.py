"""Groups an iteration space's axes into the sides of a tile, and describes its operands to the kernels in those terms.

Two limits of Triton 3.6 shape these records. It cannot take the length of a tuple that holds None or a string,
and inside a loop it loses a nested tuple's constants unless a record that has any of its own ends with one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ....problem import View, cdiv, gcd
from ....problem.iteration_space import extremes
from ....problem.views import ALIGNMENT, Shape
from ..jit.launch import Const, Wide, Written
from .epilogue import EpilogueParams, ExpressionParams, epilogue_params, without_scales
from .expression import function_of
from .integers import NARROW, Divisor, divisor, integer
from .iteration_space import Bound, Operand, StridedSpace

MASK_BITS = 31  # of an int32, less its sign
BAND = 8  # tiles
MODES = ("zeros", "reflect", "replicate", "circular")
BATCH, M, N, K = range(4)  # a tile's sides: its one batch index, its rows, its columns, and its depth


class Walk(NamedTuple):
    """A flat index over several axes, innermost first. Each aligned `run` of indices shares the outer ones.

    `tiled` is 0 where one tile is known to hold it all.
    """

    length: Any
    divisors: tuple[Divisor, ...]
    run: Const
    tiled: Const = Const(1)


class Walks(NamedTuple):
    m: Walk
    n: Walk
    k: Walk


@dataclass(frozen=True)
class TileShape:
    """A compile-time argument."""

    block_m: int
    block_n: int
    block_k: int


class TileScheduler(NamedTuple):
    """Consecutive tiles run `down` the rows or along the columns, `across` of them, in bands 2 ** `band` wide."""

    across: Divisor
    band: Any
    down: Const


class Limit(NamedTuple):
    """A `Bound`, with steps by side. Where the window is short, it owns `span` bits of a mask from `bit` on."""

    steps: Any
    start: int
    size: int
    divisor: Const
    stride: Any
    bit: Const
    span: Const
    mode: Const


class Access(NamedTuple):
    """An `Operand`. For each side, `strides` is empty or has one stride for each coordinate and for the flat index.

    Threads run along side `along` and take `width` elements at once; 0 if the address does not move along it.
    `window` is the side that holds the taps, or 0.
    `varies` has a bit for each side that moves the address or a bound. `literal` is a side whose coordinates
    the compiler knows in every thread, or 0.
    """

    pointer: View | Written
    shift: Any
    strides: Any
    varies: Const
    along: Const
    width: Const
    limits: tuple[Limit, ...]
    window: Const
    literal: Const


class Output(NamedTuple):
    """The result and its epilogue, whose scales, bias and residual are read by tiles.

    `partial` sums are numbered by the second grid axis, and lie `pitch` apart.
    """

    result: Access
    scales: Access | None
    bias: Access | None
    residual: Access | None
    epilogue: EpilogueParams
    expression: ExpressionParams
    pitch: Any
    partial: Const


class Tiling:
    """`sides` are groups of loop axes, outermost first. A kernel walks each with one flat index.

    Neighbouring axes that every array steps through evenly are merged. The sizes of the `fixed` side,
    which holds a small filter, are compile-time.
    """

    def __init__(self, space: StridedSpace, sides: Sequence[Sequence[int]], fixed: int | None = None) -> None:
        self.space, self.fixed = space, fixed
        self.result = space.placed(space.result)
        self.counts = [space.count(side) for side in sides]
        arrays = (self.result, *map(space.placed, space.epilogue.views), *space.operands)
        vectors = [a.strides for a in arrays] + [b.steps for a in arrays for b in a.bounds]
        self.sides: list[list[tuple[int, int]]] = []  # (axis, size), innermost first
        for side in sides:
            merged: list[tuple[int, int]] = []
            for axis in (axis for axis in reversed(side) if space.sizes[axis] > 1):
                if merged and all(v[axis] == v[merged[-1][0]] * merged[-1][1] for v in vectors):
                    merged[-1] = merged[-1][0], merged[-1][1] * space.sizes[axis]
                else:
                    merged.append((axis, space.sizes[axis]))
            self.sides.append(merged)

    def stretch(self, operand: Operand, side: int) -> tuple[int, list[int]]:
        """How many consecutive indices of a side are adjacent in memory, and the axes that they run over."""
        length, axes = 1, list[int]()
        for axis, size in self.sides[side]:
            if operand.strides[axis] != length or any(b.steps[axis] for b in operand.bounds if axes or b.stride):
                break
            length *= size
            axes.append(axis)
        return length, axes

    def width(self, operand: Operand, side: int) -> int:
        """The elements in one access along a side: 16 or 8 bytes of them where all are aligned, else one."""
        (length, axes), view = self.stretch(operand, side), operand.view
        if not axes:
            return 1
        others = [axis for merged in self.sides for axis, _ in merged if axis not in axes]
        multiples = [length, view.offset + operand.shift, *(operand.strides[axis] for axis in others)]
        for bound in operand.bounds:
            multiples.append(bound.stride)
            if bound.steps[axes[0]]:
                if bound.steps[axes[0]] != 1 or bound.divisor != 1 or operand.folds:
                    return 1
                multiples += [bound.start, bound.size, self.sides[side][0][1], *(bound.steps[a] for a in others)]
        width = gcd(max(view.buffer.align // view.itemsize, 1), *multiples)
        return width if width * view.itemsize >= ALIGNMENT // 2 else 1

    def distance(self, operand: Operand, side: int) -> float:
        """The gap in memory between the first neighbours on a side; infinite where they are one element."""
        return (operand.distance(self.sides[side][0][0]) if self.sides[side] else 0) or math.inf

    def lanes(self, operand: Operand, among: Sequence[int]) -> tuple[int, int]:
        """The side along which threads read `operand` best, and the width of each access."""
        width, _, _, side = max((self.width(operand, s), -self.distance(operand, s), self.counts[s], s) for s in among)
        return side, width

    def walk(self, side: int, block: int) -> Walk:
        """Runs of `block` indices, or else of a vector's, share their outer coordinates if the sizes allow."""
        count, sizes = self.counts[side], [size for _, size in self.sides[side][:-1]]
        run = next((n for n in (block, min(block, 8)) if sizes and sizes[0] % n == 0), 1)
        if sizes:
            sizes[0] //= run
        if side == self.fixed:
            return Walk(
                Const(count), tuple(Divisor(Const(size)) for size in sizes), Const(run), Const(int(count > block))
            )
        divisors = (Divisor(Wide(size)) if count >= NARROW else divisor(size) for size in sizes)
        return Walk(integer(count), tuple(divisors), Const(run))

    def scheduler(self, tile: Sequence[int], down: bool, banded: bool = False) -> TileScheduler:
        """Bands keep the operands that a wave of blocks reads few enough for the cache."""
        rows, columns = cdiv(self.counts[M], tile[0]), cdiv(self.counts[N], tile[1])
        fast, slow = (rows, columns) if down else (columns, rows)
        band = gcd(slow, BAND if fast > BAND else 1).bit_length() - 1
        return TileScheduler(divisor(fast), band if banded else Const(0), Const(down))

    def _by_side(self, vector: Shape, reach: int, steps: bool = False) -> Any:
        def argument(value: int, side: int) -> Any:
            constant = value == 0 or (reach < NARROW and (value == 1 or (steps and side == self.fixed)))
            return Const(value) if constant else integer(value, reach)

        found = []
        for side, merged in enumerate(self.sides):
            values = [vector[axis] for axis, _ in merged]
            even = all(outer == inner * size for outer, inner, (_, size) in zip(values[1:], values, merged))
            chosen = [0] * len(values) + values[:1] if even else [*values, 0]
            found.append(tuple(argument(value, side) for value in chosen) if any(values) else ())
        return tuple(found)

    def _reach(self, vector: Shape, extra: int) -> int:
        low, high = extremes(vector, self.space.sizes)
        return high - low + extra

    def spans(self, operand: Operand, window: int) -> list[int] | None:
        """How many bits each bound needs to list the taps that are inside it, if one word holds them all."""
        if not window or operand.folds or any(b.divisor != 1 for b in operand.bounds):
            return None
        if any(min(b.steps) < 0 or self._reach(b.steps, b.size) >= NARROW for b in operand.bounds):
            return None
        spans = [1 + sum(b.steps[axis] * (size - 1) for axis, size in self.sides[window]) for b in operand.bounds]
        return spans if 0 < sum(spans) < MASK_BITS else None

    def _limit(self, bound: Bound, far: int, bit: int, span: int) -> Limit:
        reach = self._reach(bound.steps, abs(bound.start) + bound.size)
        start, size = integer(bound.start, reach), integer(bound.size, reach)
        stride = integer(bound.stride, far) if bound.stride else Const(0)
        steps = self._by_side(bound.steps, reach, steps=True)
        return Limit(
            steps, start, size, Const(bound.divisor), stride, Const(bit), Const(span), Const(MODES.index(bound.mode))
        )

    def access(self, operand: Operand, lanes: tuple[int, int], window: int = 0, literal: bool = False) -> Access:
        reach = self._reach(operand.strides, abs(operand.shift) + sum(abs(b.stride) * b.size for b in operand.bounds))
        spans = self.spans(operand, window)
        bits = spans or [0] * len(operand.bounds)
        limits = tuple(self._limit(bound, reach, sum(bits[:i]), bits[i]) for i, bound in enumerate(operand.bounds))
        strides = self._by_side(operand.strides, reach)
        vectors = (operand.strides, *(bound.steps for bound in operand.bounds))
        varies = sum(any(v[axis] for v in vectors for axis, _ in merged) << i for i, merged in enumerate(self.sides))
        return Access(
            operand.view,
            integer(operand.shift, reach) if operand.shift or limits else Const(0),
            strides,
            Const(varies),
            Const(lanes[0]),
            Const(lanes[1] if any(operand.distance(axis) for axis, _ in self.sides[lanes[0]]) else 0),
            limits,
            Const(window if spans else 0),
            Const(window if literal and strides[window][:1] not in ((), (Const(0),)) else 0),
        )

    @cached_property
    def result_lanes(self) -> tuple[int, int]:
        return self.lanes(self.result, (M, N))

    def output(self, partials: View | None = None) -> Output:
        """With `partials`, the iteration space's result is the first of them."""

        def read(view: View | None) -> Access | None:
            operand = view and self.space.placed(view)
            return operand and self.access(operand, self.lanes(operand, (M, N)))

        epilogue, scales = without_scales(self.space.epilogue)
        result = self.access(self.result, self.result_lanes)._replace(pointer=Written(partials or self.space.result))
        params = epilogue_params(epilogue._replace(bias=None, residual=None), self.space.dtype)
        pitch = integer(partials.strides[-1], partials.size) if partials else Const(0)
        expression = ExpressionParams()
        if epilogue.expression:
            skip = (access := read(epilogue.skip)) and epilogue.skip and access._replace(pointer=Written(epilogue.skip))
            function = Const(function_of(epilogue.expression))
            expression = ExpressionParams(tuple(map(read, epilogue.operands)), skip, function)
        by_tiles = read(scales), read(epilogue.bias), read(epilogue.residual)
        return Output(result, *by_tiles, params, expression, pitch, Const(bool(partials)))
