"""A long sum into a small result, cut into parts for the threads and added up in order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ...planning import Planner, Schedule, chain
from ...problem import Conv, Epilogue, Gather, Gemm, accumulator, temporary
from .host import Host
from .launch import useful_threads
from .staging import Operand

Attempt = Callable[[Operand, Epilogue, int, int], Schedule | None]
"""Plans for a result and its epilogue, given the number of parts and the bytes between their results."""


def whole_or_split(
    attempt: Attempt,
    result: Operand,
    epilogue: Epilogue,
    order: Sequence[int],
    problem: Conv | Gemm,
    planner: Planner[Host],
) -> Iterator[Schedule]:
    """The sum whole, which needs no workspace, and in as many parts as is cheap beside the problem's own bytes.

    Each part has its axes in `order`.
    """
    whole, view = attempt(result, epilogue, 1, 0), result.view
    if whole is None:
        return
    yield whole
    parts = useful_threads(whole.steps[0].cycles, min(planner.device.threads, problem.bytes // (2 * view.nbytes)))  # type: ignore[attr-defined]
    if parts < 2:
        return
    dtype = accumulator(problem.dtype)
    partials = temporary("partials", (parts, *view.shape), dtype, (0, *(axis + 1 for axis in order)))
    main = attempt(result._replace(view=partials.select(0, 0)), Epilogue(), parts, partials.nbytes // parts)
    if main:
        total = planner.best(Gather.copy(partials.permute(*range(1, len(partials.shape)), 0), view, epilogue))
        why = f"the sum is cut into {parts} parts, added in order"
        yield chain(main, total, main=replace(main, category="split_k"), why=why)
