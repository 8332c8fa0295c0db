"""A GEMM whose last wave of tiles would leave the GPU partly idle.

Whole waves take whole tiles. The rows left over are a GEMM of their own, which is split along k until it fills
the GPU too, and whose parts are added in a fixed order.
"""

from collections.abc import Iterator
from dataclasses import replace

from ...planning import Algorithm, Planner, Schedule, chain
from ...planning.rewrites.pieces import cut, extents
from ...problem import Gemm, cdiv
from .categories import category
from .device import Gpu


def _rows(problem: Gemm, rows: range) -> Gemm:
    *batch, _, n, k = map(range, extents(problem))
    return cut(problem, (*batch, rows, n, k))


def propose(problem: Gemm, planner: Planner[Gpu]) -> Iterator[Schedule]:
    if problem.batch > 1 or category(problem, planner.device) != "stream_k":
        return
    planner = planner.without(STREAM_K.name)
    tiles = planner.best(problem).tiles
    rows, columns, cluster = (int(str(tiles.get(name, 1))) for name in ("rows", "columns", "cluster"))
    across, wave = cdiv(problem.n, columns) * cluster, planner.device.multiprocessors
    head = cdiv(problem.m, rows * cluster) * across // wave * wave // across * rows * cluster
    if 0 < head < problem.m:
        whole, rest = (planner.best(_rows(problem, part)) for part in (range(head), range(head, problem.m)))
        joined = chain(whole, rest, main=whole, why=f"the last {problem.m - head} rows are split along k")
        yield replace(joined, category="stream_k")


STREAM_K = Algorithm("stream_k", Gemm, propose, wraps=True)
