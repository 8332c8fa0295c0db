"""The shader without workgroup memory: copies, reductions, and depthwise or thin convolution.

A thread owns a block of the space, unrolled in full: say 8 x 4 outputs and a 7 x 7 filter. Windows overlap, so each
value in the block is loaded once, four at a time where alignment allows, and feeds many multiplications from a
register. Neighbouring threads touch neighbouring addresses, and the cache serves the overlap between blocks.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from ...problem import cdiv
from ...problem.iteration_space import Access, IterationSpace
from .accumulation import Accumulators
from .code import Code, times, total
from .epilogue import Finisher

THREADS = 128
Point = Mapping[int, int]
"""A place in a thread's block: a step for each unrolled loop."""

_FOLDS = {
    "replicate": "clamp({0}, 0, {1} - 1)",
    "reflect": "{1} - 1 - abs({1} - 1 - abs({0}))",
    "circular": "select(select({0}, {0} - {1}, {0} >= {1}), {0} + {1}, {0} < 0)",
}


class Block(NamedTuple):
    """How threads share an iteration space.

    `unroll` is the block's size along some loops. `order` lists the free loops, neighbouring threads differing in
    the first. `parts` gives, for a summed loop that threads share, the free loop that numbers them.
    """

    unroll: Mapping[int, int]
    order: Sequence[int]
    parts: Mapping[int, int]

    def steps(self, space: IterationSpace, loop: int) -> int:
        """The blocks along a loop."""
        return cdiv(space.sizes[loop], self.unroll.get(loop, 1))

    def threads(self, space: IterationSpace) -> int:
        return math.prod(self.steps(space, loop) for loop in self.order)

    def summed(self, space: IterationSpace) -> int:
        """The blocks that one thread sums."""
        shares = {loop: space.sizes[part] for loop, part in self.parts.items()}
        return math.prod(cdiv(self.steps(space, loop), shares.get(loop, 1)) for loop in space.depth)

    def points(self, loops: Sequence[int]) -> Iterator[Point]:
        unrolled = [loop for loop in loops if loop in self.unroll]
        return (dict(zip(unrolled, at)) for at in itertools.product(*(range(self.unroll[i]) for i in unrolled)))

    def vector_axis(self, space: IterationSpace, access: Access) -> int | None:
        """The axis along which the block can load by fours: it spans several, and every block is aligned alike."""
        axis = access.vector_axis() if self.unroll else None
        if axis is None:
            return None
        steps = access.indices[axis].steps
        moves = (step * self.unroll.get(loop, 1) for loop, step in enumerate(steps) if self.steps(space, loop) > 1)
        return axis if any(steps[loop] for loop in self.unroll) and all(move % 4 == 0 for move in moves) else None


class _Cursor:
    """Offsets and range checks of an access, for each point of the block that starts at `corner`."""

    def __init__(
        self, code: Code, access: Access, origin: int, corner: Mapping[int, str], vector_axis: int | None = None
    ) -> None:
        self.code, self.access, self.vector_axis = code, access, vector_axis
        width = 1 if vector_axis is None else 4
        self.phase = 0 if vector_axis is None else access.indices[vector_axis].start % 4
        self.strides = [code.factor(1 if a == vector_axis else s // width) for a, s in enumerate(access.strides)]
        self.limits: dict[int, tuple[str, str]] = {}
        self.guards: list[str] = []
        terms, bounded = [code.number(origin // width)], access.bounded(code.space.sizes)
        for axis, (steps, start, divisor, mode) in enumerate(access.indices):
            start -= self.phase * (axis == vector_axis)
            moves = (times(at, code.factor(steps[loop])) for loop, at in corner.items())
            at = code.let(total([code.number(start) if start else "0", *moves]))
            if divisor != 1:
                self.guards.append(code.let(f"{at} % {divisor} == 0"))
                at = code.let(f"{at} / {divisor}")
            if axis in bounded and mode != "zeros":
                at = code.let(_FOLDS[mode].format(at, code.number(access.view.shape[axis])))
            elif axis in bounded:
                self.limits[axis] = at, code.number(access.view.shape[axis])
            terms.append(f"({at} >> 2)" if axis == vector_axis and at != "0" else times(at, self.strides[axis]))
        self.base = code.let(total(terms))

    def _shifts(self, point: Point) -> list[int]:
        shifts = [sum(index.steps[loop] * at for loop, at in point.items()) for index in self.access.indices]
        return [shift + self.phase * (axis == self.vector_axis) for axis, shift in enumerate(shifts)]

    def offset(self, point: Point) -> str:
        offset = self.base
        for axis, (shift, stride) in enumerate(zip(self._shifts(point), self.strides)):
            offset = self.code.let(
                total([offset, times(str(shift // 4 if axis == self.vector_axis else shift), stride)])
            )
        return offset

    def load(self, name: str, point: Point) -> str:
        code, shifts, kind, part = self.code, self._shifts(point), "f32", ""
        if self.vector_axis is not None:
            kind, part = "vec4f", "." + "xyzw"[shifts[self.vector_axis] % 4]
            shifts[self.vector_axis] &= -4
        guards = [code.let(f"u32({at} + {shifts[axis]}) < u32({size})") for axis, (at, size) in self.limits.items()]
        value, guards = f"{kind}({name}[{self.offset(point)}])", self.guards + guards
        return code.let(f"select({kind}(), {value}, {' & '.join(guards)})" if guards else value) + part


def _corner(code: Code, block: Block) -> dict[int, str]:
    """Where this thread's block starts along each free loop."""
    rest, corner = code.let(f"group * {THREADS} + lane"), {}
    code.line(f"if u32({rest}) >= u32({code.number(block.threads(code.space))}) {{ return; }}")
    loops = [loop for loop in block.order if block.steps(code.space, loop) > 1]
    for loop in loops:
        rest, at = (rest, rest) if loop == loops[-1] else code.divide(rest, code.number(block.steps(code.space, loop)))
        corner[loop] = code.let(times(at, str(block.unroll.get(loop, 1))))
    return corner


def _guards(code: Code, corner: Mapping[int, str], ends: Mapping[int, str], point: Point) -> list[str]:
    """What holds if a point of a block at the edge is inside the iteration space."""
    return [code.let(f"{corner[loop]} + {at} < {ends[loop]}") for loop, at in point.items() if at and loop in ends]


def _accumulate(
    code: Code, block: Block, corner: dict[int, str], sums: Sequence[tuple[str, Point]], acc: Accumulators
) -> None:
    space, ends = code.space, dict[int, str]()
    axes = [block.vector_axis(space, factor) for factor in space.factors]
    bound = [code.bind(factor, axis is not None) for factor, axis in zip(space.factors, axes)]
    depth = sorted(space.depth, key=lambda loop: -abs(space.factors[0].stride(loop)))
    with ExitStack() as loops:
        for loop in (loop for loop in depth if block.steps(space, loop) > 1):
            unroll, end = block.unroll.get(loop, 1), code.number(space.sizes[loop])
            first, step = "0", str(unroll)
            if (part := block.parts.get(loop)) is not None:
                first, step = times(corner[part], step), code.number(unroll * space.sizes[part])
            loops.enter_context(code.block(f"for (var i{loop} = {first}; i{loop} < {end}; i{loop} += {step})"))
            corner = corner | {loop: f"i{loop}"}
            ends |= {loop: end} if space.sizes[loop] % unroll else {}
        cursors = [_Cursor(code, f, b.origin, corner, axis) for f, b, axis in zip(space.factors, bound, axes)]
        for term in block.points(depth):
            updates = []
            for name, point in sums:
                values = [cursor.load(b.name, {**point, **term}) for cursor, b in zip(cursors, bound)]
                updates.append(
                    f"{name} = fma({', '.join(values)}, {name});" if values[1:] else f"{name} += {values[0]};"
                )
            guards, text = _guards(code, corner, ends, term), " ".join(updates)
            code.line(f"if {' & '.join(guards)} {{ {text} }}" if guards else text)
        acc.end_step()
    acc.finish()


def write(space: IterationSpace, block: Block) -> Code:
    code = Code(space, THREADS)
    corner = _corner(code, block)
    axis = block.vector_axis(space, space.result)
    wide = [i for i in block.unroll if axis is not None and space.result.indices[axis].steps[i]]
    vector = (
        axis is not None and len(wide) == 1 and space.sizes[wide[0]] % 4 == space.result.indices[axis].start % 4 == 0
    )
    loops = sorted(space.free, key=lambda loop: vector and loop in wide)
    sums = [(f"s{i}", point) for i, point in enumerate(block.points(loops))]
    terms = math.prod(block.unroll.get(loop, 1) for loop in space.depth)
    acc = Accumulators(code, [name for name, _ in sums], block.summed(space), terms)
    if space.factors:
        _accumulate(code, block, corner, sums, acc)

    finisher, width = Finisher(code, vector), 4 if vector else 1
    cursors = [_Cursor(code, access, origin, corner) for access, origin in finisher.places]
    ends = {loop: code.number(space.sizes[loop]) for loop in block.unroll if loop in corner}
    for start in range(0, len(sums), width):
        names, points = zip(*sums[start : start + width])
        offsets = [[cursor.offset(point) for point in points] for cursor in cursors]
        finisher.store(_guards(code, corner, ends, points[0]), names, offsets)
    return code
