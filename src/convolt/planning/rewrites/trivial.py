"""Problems with nothing to write, or nothing to sum."""

from collections.abc import Iterator

from ...problem import Conv, Gather, Gemm
from ..planner import Algorithm, Planner, Schedule, chain


def propose(problem: Conv | Gemm | Gather, planner: Planner) -> Iterator[Schedule]:
    if problem.result.size == 0:
        yield Schedule((), 0, "the result is empty")
        return
    if isinstance(problem, Gather):
        operands = [problem.source] if problem.source else []
    else:
        operands = [problem.x, problem.w, problem.y] if isinstance(problem, Conv) else [problem.a]
    if any(view.size == 0 for view in operands):
        fill = planner.unforced.best(Gather(None, problem.result, epilogue=problem.epilogue))
        yield chain(fill, main=fill, why="every sum is empty")


TRIVIAL = Algorithm(
    "nothing",
    (Conv, Gemm, Gather),
    propose,
    wraps=True,
    when="instead",
    takes_expressions=True,
    takes_channel_sums=True,
)
