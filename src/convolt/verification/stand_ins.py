"""Smaller versions of a fused graph's problems. Layouts and alignments stay, so that their kernels may too."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ..problem import Conv, Gather, Gemm, View, cdiv
from ..problem.passes import ConvPass, Gathers, Moments, Pass, Sums, conv_of
from .shrinking import halved

SMALL = 2**20  # bytes of activations; enough for several tiles on each of a few multiprocessors
SHORT = 4  # an outer axis is cut no further than this


def _cut(view: View, axis: int, size: int) -> View:
    """With the room that this frees taken out of the strides around it."""
    whole, freed = (n * abs(view.strides[axis]) for n in (view.shape[axis], view.shape[axis] - size))
    strides = [s - s // whole * freed if s >= whole > 0 and i != axis else s for i, s in enumerate(view.strides)]
    return view.restrided(view.narrow(axis, 0, size).shape, strides)


def _next_cut(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """An axis of (batch, channels, D, H, W) and its new size. The innermost decides the most, and so is cut last."""
    outer = max(2, 3, key=shape.__getitem__)
    if shape[0] > 2:
        return 0, cdiv(shape[0], 2)
    if shape[outer] >= 2 * SHORT:
        return outer, cdiv(shape[outer], 2)
    return (4, halved(shape[4])) if halved(shape[4]) < shape[4] else None


def _cut_conv(conv: Conv, axis: int, size: int) -> Conv:
    """`size` is y's. x loses as many strides, so the padding stays."""
    lost = (conv.y.shape[axis] - size) * (conv.stride[axis - 2] if axis else 1)
    cut = conv._replace(x=_cut(conv.x, axis, conv.x.shape[axis] - lost), y=_cut(conv.y, axis, size))
    if conv.role == "wgrad":
        return cut
    if conv.prologue:
        cut = cut._replace(prologue=conv.prologue.of_samples(0, cut.batch))
    return cut._replace(epilogue=conv.epilogue.map(lambda view: _cut(view, axis, cut.result.shape[axis])))


def _cut_pass(problem: Pass, axis: int, size: int) -> Pass:
    """A view that is taken from by index has a size of its own, and is cut in proportion."""

    def cut(item: Any) -> Any:
        if isinstance(item, View):
            return _cut(item, axis, cdiv(item.shape[axis] * size, problem.shape[axis]))
        if isinstance(item, Sums) and axis == 0:
            return item._replace(result=cut(item.result))
        if isinstance(item, Moments) and axis == 0:
            return item._replace(mean=cut(item.mean), rstd=cut(item.rstd))
        return item

    shape = (*problem.shape[:axis], size, *problem.shape[axis + 1 :])
    return Pass(shape, problem.expression, tuple(map(cut, problem.operands)), tuple(map(cut, problem.outputs)))


def _smaller_gather(gather: Gather, small: int) -> Gather | None:
    source, result = gather[:2]
    if result.nbytes <= small or gather.factor:
        return None
    for axis in sorted(range(len(result.shape)), key=lambda axis: -abs(result.strides[axis])):
        n, outermost = result.shape[axis], result.shape[axis] * result.strides[axis] >= result.size
        size = cdiv(n, 2) if outermost and 2 < n < 32 else halved(n)
        if size < n and all(index.steps[axis] >= 0 for index in gather.indices):
            for i, index in enumerate(gather.indices):
                assert source
                source = _cut(source, i, max(source.shape[i] - index.steps[axis] * (n - size) // index.divisor, 1))
            epilogue = gather.epilogue.map(lambda view: _cut(view, axis, size))  # noqa: B023
            return gather._replace(source=source, result=_cut(result, axis, size), epilogue=epilogue)
    return None


def _smaller_gemm(gemm: Gemm) -> Gemm | None:
    """The longer side of its result is cut. An epilogue's operands lie as the result does."""
    axis = len(gemm.result.shape) - 1 - (gemm.m > gemm.n)
    size = halved(gemm.result.shape[axis])
    if gemm.result.nbytes <= SMALL or size == gemm.result.shape[axis]:
        return None
    cut = partial(_cut, axis=axis, size=size)
    a, b = (cut(gemm.a), gemm.b) if gemm.m > gemm.n else (gemm.a, cut(gemm.b))
    return gemm._replace(a=a, b=b, result=cut(gemm.result), epilogue=gemm.epilogue.map(cut))


def _smaller(problem: Any) -> Any:
    """About half of it, or None."""
    if isinstance(problem, Gather):
        return _smaller_gather(problem, SMALL)
    if isinstance(problem, Gemm):
        return _smaller_gemm(problem)
    if isinstance(problem, Gathers):
        parts = tuple(_smaller_gather(part, SMALL // len(problem.parts)) or part for part in problem.parts)
        return Gathers(parts) if parts != problem.parts else None
    if isinstance(problem, Pass):
        cut = _next_cut(problem.shape)
        return _cut_pass(problem, *cut) if cut and problem.bytes > SMALL else None
    conv = conv_of(problem)
    if conv.x.nbytes + conv.y.nbytes <= SMALL or not (cut := _next_cut(conv.y.shape)):
        return None
    axis, small = cut[0], _cut_conv(conv, *cut)
    if axis and small.x.shape[axis] <= max(small.axes[axis - 2].before, small.axes[axis - 2].after, 0):
        return None
    if conv is problem:
        return small
    return ConvPass(small, _cut_pass(problem.after, axis, small.result.shape[axis]), problem.kept)


def shrinking(problem: Any) -> Iterator[Any]:
    """Ever smaller problems, after the problem itself."""
    while problem:
        yield problem
        problem = _smaller(problem)
