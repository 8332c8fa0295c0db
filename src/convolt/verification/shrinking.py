"""Smaller tasks that are likely to keep the kernels of a large one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..errors import ArgumentError
from ..problem import Call, ConvCall, GemmCall, Spec, cdiv, parts_of
from ..problem.views import Shape, dense_strides
from .fused_tasks import FusedCall
from .tasks import Task

KEPT = 16  # a size is shrunk by multiples of this, so that whatever divides it still does
Cuts = Iterator[tuple[Call, tuple[Spec | None, ...]]]


def _resized(spec: Spec | None, shape: Shape, whole: Shape | None = None) -> Spec | None:
    """With the same order of axes. One that is broadcast to `whole` stays so."""
    if spec is None:
        return None
    if whole is not None:
        shape = tuple(new if n == old else n for n, old, new in zip(spec.shape[::-1], whole[::-1], shape[::-1]))[::-1]
    order = sorted(range(len(shape)), key=lambda axis: (-spec.strides[axis], spec.shape[axis] == 1))
    return Spec(shape, spec.dtype, dense_strides(shape, order), align=spec.align)


def halved(size: int) -> int:
    return size - size // (2 * KEPT) * KEPT if size >= 2 * KEPT else size


def _smaller_convolution(call: ConvCall, specs: Sequence[Any]) -> Cuts:
    x, w, dy, bias, residual = specs
    input: Any = x.shape if x else call.input_shape
    weight: Any = w.shape if w else call.weight_shape
    output, spatial = call.geometry(input, weight)[2], range(len(input) - call.rank, len(input))
    cuts = [(0, 2)] if len(input) > call.rank + 1 and input[0] > 2 else []
    # The innermost axis decides the most about a kernel, so it is cut last.
    cuts += [(a, cdiv(input[a], 2)) for a in sorted(spatial[:-1], key=lambda a: -input[a]) if input[a] > 8]
    for axis, size in [*cuts, (spatial[-1], halved(input[-1]))]:
        shape = (*input[:axis], size, *input[axis + 1 :])
        try:
            out = call.geometry(shape, weight)[2]
        except ArgumentError:
            continue
        if shape != input:
            third = dy if call.scale is None else _resized(dy, out)  # the scale, or the gradient
            arrays = _resized(x, shape), w, third, bias, _resized(residual, out, output)
            yield call._replace(input_shape=shape), arrays


def _smaller_product(call: GemmCall, specs: Sequence[Any]) -> Cuts:
    a, b, c, alpha, bias = specs
    whole = call.result_shape(a.shape, b.shape)
    sides = [*whole[-2:], a.shape[-2 if call.trans_a else -1]]
    longest = sides.index(max(sides))
    if (size := halved(sides[longest])) < sides[longest]:
        sides[longest] = size
        m, n, k = sides
        left = _resized(a, (*a.shape[:-2], *((k, m) if call.trans_a else (m, k))))
        right = _resized(b, (*b.shape[:-2], *((n, k) if call.trans_b else (k, n))))
        out = (*whole[:-2], m, n)
        yield call, (left, right, _resized(c, out, whole), alpha, _resized(bias, out, whole))


def _smaller_fused(call: FusedCall, specs: Sequence[Any]) -> Cuts:
    return ((call._replace(conv=conv), arrays) for conv, arrays in _smaller_convolution(call.conv, specs))  # type: ignore[arg-type]


_CUTS: dict[type, Callable[[Any, Sequence[Any]], Cuts]] = {
    ConvCall: _smaller_convolution,
    GemmCall: _smaller_product,
    FusedCall: _smaller_fused,
}


def effort(task: Task) -> float:
    """Roughly the reference's work, in operations: it reads each element once for every tap."""
    problem = task.call.resolve(task.specs).problem
    taps = max(getattr(part, "taps", 1) for part in parts_of(getattr(problem, "conv", problem)))
    return problem.flops + 10 * problem.bytes * (taps + 4)


def smaller(task: Task, most: float) -> Task:
    """Fewer samples and positions, or shorter sides, until its `effort` is at most `most` or nothing can be cut."""
    while type(task.call) in _CUTS and effort(task) > most:
        if (cut := next(_CUTS[type(task.call)](task.call, task.specs), None)) is None:
            break
        task = Task(*cut, task.precision)
    return task
