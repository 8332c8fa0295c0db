"""Reflect, replicate and circular padding from kernels that pad with zeros: only thin slabs at the borders differ.

The forward and weight passes gather each slab of x with its padding. The data pass is in `border_gradient.py`. Slabs
are too thin to repay a copy into the other layout, so none is planned.
"""

import contextlib
from collections.abc import Iterator

from ...problem import Conv, Gather, Index, temporary
from ..planner import Algorithm, NoFit, Planner, Schedule, chain
from .border_gradient import data_gradient
from .pieces import Box, cut, extents, fitted, halvings, joined, layout, shell
from .strips import inner_outputs


def _gathered(slab: Conv, planner: Planner) -> Schedule:
    """Zero padding is left to the convolution."""
    sizes = [a.size if a.mode == "zeros" else a.before + a.size + a.after for a in slab.axes]
    padded = temporary("border", (*slab.x.shape[:2], *sizes), slab.dtype, layout(slab.x))
    left = tuple(a.before if a.mode == "zeros" else 0 for a in slab.axes)
    reads = [(0, "zeros")] * 2 + [(before - a.before, a.mode) for before, a in zip(left, slab.axes)]
    indices = tuple(Index(tuple(int(i == j) for j in range(5)), at, 1, mode) for i, (at, mode) in enumerate(reads))
    room = planner.beside(padded)
    copy = room.unforced.best(Gather(slab.x, padded, indices))
    main = room.best(slab._replace(x=padded, before=left, padding_mode="zeros"))
    return chain(copy, main, main=main)


def _solved(part: Conv, planner: Planner) -> Schedule:
    if part.padding_mode == "zeros":
        return planner.best(part)
    return fitted(part, planner.without("chunks", "relayout"), _gathered, halvings(part))


def _bulks(problem: Conv, inner: Box) -> list[Conv]:
    """Zero-padded problems that cover the inner outputs. The whole is more work, but keeps its views dense."""
    zeros = problem._replace(padding_mode="zeros")
    if not all(inner):
        return []
    return [cut(zeros, inner)] + [zeros] * (problem.role == "forward")


def propose(problem: Conv, planner: Planner) -> Iterator[Schedule]:
    if problem.padding_mode == "zeros":
        return
    if problem.role == "dgrad":
        yield data_gradient(problem, planner)
        return
    why = f"zero padding for the bulk, and {problem.padding_mode} borders gathered in slabs"
    inner = [range(problem.batch), *map(inner_outputs, problem.axes)]
    slabs = [cut(problem, box) for box in shell(extents(problem), inner)]
    bulks = _bulks(problem, inner)
    if problem.role == "wgrad" or not bulks:
        yield joined([*bulks, *slabs], planner, _solved, why)
        return
    redone = [_solved(slab, planner) for slab in slabs]
    for bulk in bulks:
        with contextlib.suppress(NoFit):
            main = planner.best(bulk)
            yield chain(main, *redone, main=main, why=why)


BORDERS = Algorithm("borders", Conv, propose, wraps=True, takes_expressions=True)
