"""Copies of a convolution's arrays in the other layout, where a faster kernel pays for them."""

from collections.abc import Iterator

from ...problem import Conv, Gather, SummedCopy, Together, View, cdiv, temporary
from ..planner import Algorithm, Planner, Schedule, chain
from .pieces import extents, fitted

FEW_CHANNELS = 32  # below this a weight gradient is too small for its layout to matter
LARGEST_RESULT = 1 << 29  # bytes; a batch with a larger copy goes in chunks, which is as fast
LAST, FIRST = (0, 2, 3, 4, 1), (0, 1, 2, 3, 4)


def arranged(view: View, order: tuple[int, ...]) -> View:
    """The view itself if the last axis in `order` is contiguous, and aligned for channels; else a temporary that is."""
    if order == FIRST:
        return view if view.strides[4] == 1 else temporary(f"{view.buffer.name} first", view.shape, view.dtype)
    if view.shape[1] == 1 or view.vector(1) * view.itemsize == 16:
        return view
    return temporary(f"{view.buffer.name} last", view.shape, view.dtype, order, 16 // view.itemsize)


def _may_pay(problem: Conv, changes: dict[str, View], planner: Planner) -> bool:
    copying = sum(2 * view.nbytes for view in changes.values()) / planner.device.bandwidth
    return copying + planner.device.floor(problem) < planner.ceiling


def _staged(problem: Conv, changes: dict[str, View], planner: Planner) -> Iterator[Schedule]:
    copies = tuple(view.buffer.name for view in changes.values())
    if not (planner.allows(copies) and _may_pay(problem, changes, planner)):
        return
    inner, before, after = planner.beside(*changes.values()).without("relayout"), [], []
    for name, view in changes.items():
        if name == problem.written:
            after.append(planner.unforced.best(Gather.copy(view, problem.result)))
        else:
            before.append(planner.unforced.best(Gather.copy(getattr(problem, name), view)))
    why = " and ".join(copies).replace(" last", " channels-last")
    for main in inner.variants(problem._replace(**changes)):  # type: ignore[arg-type]
        main = planner.marked(main, copies)
        yield chain(*before, main, *after, main=main, why="through copies: " + why.replace(" first", " channels-first"))


def propose(problem: Conv, planner: Planner) -> Iterator[Schedule]:
    w = problem.w
    if problem.role == "wgrad" and w.strides[2] != 1 and problem.c >= FEW_CHANNELS:
        yield from _staged(problem, {"w": temporary("gradient last", w.shape, w.dtype, (0, 1, 3, 4, 5, 2))}, planner)
    for order in (LAST, FIRST) if problem.c == 1 < problem.groups else (LAST,):
        copies = {name: arranged(getattr(problem, name), order) for name in "xy"}
        changes = {name: view for name, view in copies.items() if view is not getattr(problem, name)}
        operands = {name: view for name, view in changes.items() if name != problem.written}
        if operands:
            yield from _staged(problem, operands, planner)
        if changes != operands:
            most = max(LARGEST_RESULT * problem.batch // problem.result.nbytes, 1)
            if problem.batch <= most:
                yield from _staged(problem, changes, planner)
            elif _may_pay(problem, changes, planner):
                shape = cdiv(problem.batch, cdiv(problem.batch, most)), *extents(problem)[1:]
                yield fitted(problem, planner, lambda part, room: room.best(part), [shape])


def propose_shared(problem: Together, planner: Planner) -> Iterator[Schedule]:
    """One channels-last copy of the incoming gradient serves all the passes, and making it gives the bias gradient."""
    passes = [part for part in problem.parts if isinstance(part, Conv)]
    bias = next((part for part in problem.parts if isinstance(part, Gather)), None)
    transposed = any(part.role == "forward" for part in passes)  # its input gradient is a forward pass that reads dy
    if bias and bias.source:
        transposed = passes[0].x.buffer is bias.source.buffer
    shared = passes[0].x if transposed else passes[0].y
    copy = arranged(shared, LAST)
    if copy is not shared and copy.size:
        parts = tuple(part._replace(x=copy) if transposed else part._replace(y=copy) for part in reversed(passes))
        inner = planner.beside(copy)
        copying = inner.unforced.best(SummedCopy(shared, copy, bias.result) if bias else Gather.copy(shared, copy))
        main = inner.best(Together(parts) if len(parts) > 1 else parts[0])
        why = "one shared copy of dy" + ", which also sums the bias gradient" * bool(bias)
        yield chain(copying, main, main=main, why=why)


RELAYOUT = Algorithm("relayout", Conv, propose, wraps=True)
RELAYOUT_ONCE = Algorithm("relayout_once", Together, propose_shared, wraps=True)
