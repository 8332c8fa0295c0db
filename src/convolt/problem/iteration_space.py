"""Every problem as one iteration space: result = epilogue(the sum, over some loops, of a product of factors).

Kernels that serve any problem are planned against this form: WebGPU's shaders, and CUDA's portable kernels.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from .records import Conv, Epilogue, Gather, Gemm, Index
from .views import Shape, View, temporary

# The loops of a convolution.
GROUP, BATCH, OUTS, FILTER, CHANNEL, TAPS = 0, 1, (2, 3, 4), 5, 6, (7, 8, 9)


def extremes(steps: Shape, sizes: Shape) -> tuple[int, int]:
    """The least and the greatest value of steps . loop indices."""
    ends = [step * (size - 1) for step, size in zip(steps, sizes) if step]
    return sum(e for e in ends if e < 0), sum(e for e in ends if e > 0)


def _folded(low: int, high: int, size: int, mode: str) -> tuple[int, int]:
    """The range of the positions that coordinates from `low` to `high` read."""
    ends = [min(max(c, 0), size - 1) for c in (low, high)]
    if mode in ("reflect", "circular"):
        ends = [c for c in (max(low, 0), min(high, size - 1)) if low < size and high >= 0]
        below = [c for c in (low, min(high, -1)) if low < 0]
        above = [c for c in (max(low, size), high) if high >= size]
        ends += [-c for c in below] + [2 * size - 2 - c for c in above] if mode == "reflect" else []
        ends += [c % size for c in below + above] if mode == "circular" else []
    return max(min(ends), 0), min(max(ends), size - 1)


class Access(NamedTuple):
    """A view with one `Index` for each of its axes, as the source of a `Gather` has."""

    view: View
    indices: tuple[Index, ...]

    @classmethod
    def over(cls, view: View, loops: Iterable[int], count: int) -> "Access":
        """Axis i of the view follows loops[i], out of `count` loops."""
        return cls(view, tuple(Index.of(count, {loop: 1}) for loop in loops))

    @property
    def strides(self) -> Shape:
        """The view's, with 0 for axes of one element."""
        return tuple(s if n > 1 else 0 for n, s in zip(self.view.shape, self.view.strides))

    def stride(self, loop: int) -> int:
        """The elements passed in one step of a loop."""
        return sum(index.steps[loop] * stride for index, stride in zip(self.indices, self.strides))

    def ranges(self, sizes: Shape) -> list[tuple[int, int]]:
        """The lowest and the highest coordinate on each axis."""
        found = []
        for steps, start, divisor, _ in self.indices:
            low, high = extremes(steps, sizes)
            found.append(((start + low) // divisor, (start + high) // divisor))
        return found

    def bounded(self, sizes: Shape) -> list[int]:
        """The axes on which a coordinate can leave the view."""
        ranges = enumerate(zip(self.ranges(sizes), self.view.shape))
        return [axis for axis, ((low, high), n) in ranges if low < 0 or high >= n]

    def checked(self, sizes: Shape) -> set[int]:
        """The loops that move along bounded axes."""
        return {loop for axis in self.bounded(sizes) for loop, step in enumerate(self.indices[axis].steps) if step}

    def span(self, sizes: Shape) -> tuple[int, int]:
        """The first byte touched and the one past the last, counted from the buffer's address."""
        low = high = self.view.offset
        for ends, n, stride, index in zip(self.ranges(sizes), self.view.shape, self.strides, self.indices):
            offsets = [c * stride for c in _folded(*ends, n, index.mode)]
            low, high = low + min(offsets), high + max(offsets)
        return low * self.view.itemsize, (high + 1) * self.view.itemsize

    def vector_axis(self) -> int | None:
        """The axis, if any, that consists of aligned groups of four elements."""
        view = self.view
        return next((a for a, n in enumerate(view.shape) if n % 4 == 0 and view.vector(a) >= 4), None)


class IterationSpace(NamedTuple):
    """The epilogue's views take the result's indices."""

    sizes: Shape
    summed: frozenset[int]
    factors: tuple[Access, ...]
    result: Access
    epilogue: Epilogue = Epilogue()

    @property
    def accesses(self) -> tuple[Access, ...]:
        return (self.result, *self.factors, *map(self.beside_result, self.epilogue.views))

    @property
    def free(self) -> list[int]:
        """The loops over the result that have more than one step."""
        return [loop for loop, n in enumerate(self.sizes) if n > 1 and loop not in self.summed]

    @property
    def depth(self) -> list[int]:
        """The summed loops that have more than one step."""
        return [loop for loop, n in enumerate(self.sizes) if n > 1 and loop in self.summed]

    @property
    def bytes(self) -> int:
        spans = ((access.view, access.span(self.sizes)) for access in self.accesses)
        return sum(min(view.nbytes, high - low) for view, (low, high) in spans)

    def count(self, loops: Iterable[int]) -> int:
        return math.prod(self.sizes[loop] for loop in loops)

    def beside_result(self, view: View) -> Access:
        return Access(view, self.result.indices)

    def _reindexed(self, sizes: Sequence[int], change: Callable[[Index], Index]) -> "IterationSpace":
        result, *factors = (a._replace(indices=tuple(map(change, a.indices))) for a in (self.result, *self.factors))
        return self._replace(sizes=tuple(sizes), factors=tuple(factors), result=result)

    def resized(self, loop: int, size: int) -> Shape:
        return (*self.sizes[:loop], size, *self.sizes[loop + 1 :])

    def narrow(self, loop: int, start: int, count: int) -> "IterationSpace":
        return self._reindexed(self.resized(loop, count), lambda i: i._replace(start=i.start + start * i.steps[loop]))

    def split(self, loop: int, inner: int) -> "IterationSpace":
        """The loop takes steps of `inner`, and a new last loop walks each of them."""

        def change(index: Index) -> Index:
            steps = [step * inner if i == loop else step for i, step in enumerate(index.steps)]
            return index._replace(steps=(*steps, index.steps[loop]))

        space = self._reindexed((*self.resized(loop, self.sizes[loop] // inner), inner), change)
        return space._replace(summed=self.summed | {len(self.sizes)}) if loop in self.summed else space

    def extended(self, *sizes: int) -> "IterationSpace":
        """With new last loops that nothing follows yet."""
        return self._reindexed(self.sizes + sizes, lambda i: i._replace(steps=i.steps + (0,) * len(sizes)))

    def temporary(self, name: str, loops: Sequence[int], dtype: str = "float32") -> Access:
        """Dense workspace over these loops, outermost first."""
        return Access.over(temporary(name, [self.sizes[loop] for loop in loops], dtype), loops, len(self.sizes))


def _convolution(problem: Conv) -> IterationSpace:
    """OUTS are the positions of y, with windows onto x. In the data gradient x and y change places."""

    def grouped(view: View) -> View:
        return view.split(1, problem.groups, view.shape[1] // problem.groups)

    loops = list(zip(OUTS, TAPS, problem.axes))
    if problem.role == "dgrad":
        assert problem.padding_mode == "zeros"
        image, dense, summed, kept = problem.y, problem.x, FILTER, CHANNEL
        windows = [Index.of(10, {out: 1, tap: -a.dilation}, a.before, a.stride) for out, tap, a in loops]
    else:
        image, dense, summed, kept = problem.x, problem.y, CHANNEL, FILTER
        windows = [Index.of(10, {out: a.stride, tap: a.dilation}, -a.before, 1, a.mode) for out, tap, a in loops]
    sizes = (problem.groups, problem.batch, *dense.shape[2:], *problem.w.shape[1:])
    read = Access(grouped(image), (*(Index.of(10, {loop: 1}) for loop in (BATCH, GROUP, summed)), *windows))
    w = Access.over(problem.w, (GROUP, FILTER, CHANNEL, *TAPS), 10)
    own = Access.over(grouped(dense), (BATCH, GROUP, kept, *OUTS), 10)
    if problem.role == "wgrad":
        return IterationSpace(sizes, frozenset((BATCH, *OUTS)), (read, own), w, problem.epilogue)
    return IterationSpace(sizes, frozenset((summed, *TAPS)), (read, w), own, problem.epilogue.map(grouped))


def iteration_space(problem: Conv | Gemm | Gather) -> IterationSpace:
    """The loops of a GEMM are (*batch, m, n, k). A data gradient must be that of zero padding."""
    if isinstance(problem, Conv):
        return _convolution(problem)
    rank = len(problem.result.shape)
    sizes = problem.result.shape + (problem.over if isinstance(problem, Gather) else (problem.k,))
    if isinstance(problem, Gather):
        factors = [Access(problem.source, problem.indices)] if problem.source else []
        factors += [Access.over(problem.factor, range(len(sizes)), len(sizes))] if problem.factor else []
    else:
        *batch, m, n, k = range(rank + 1)
        factors = [Access.over(problem.a, (*batch, m, k), k + 1), Access.over(problem.b, (*batch, k, n), k + 1)]
    result = Access.over(problem.result, range(rank), len(sizes))
    return IterationSpace(sizes, frozenset(range(rank, len(sizes))), tuple(factors), result, problem.epilogue)
