"""The classes into which the GEMM dispatcher sorts its problems."""

from ...problem import Gemm, cdiv, round_up
from .device import Gpu

SKINNY = 32  # rows or columns
DEEP = 1024  # terms in a sum
TILE = 128  # the side of the tiles by which waves are counted
IDLE = 0.15  # the share of the multiprocessors' time that a last, partial wave may waste
RATES = {1: 2, 2: 1, 4: 1 / 2, 8: 1 / 16}  # by the operands' bytes, over the rate of 16-bit operands


def category(problem: Gemm, gpu: Gpu) -> str:
    """The first class that fits."""
    m, n, k = problem.m, problem.n, problem.k
    if min(m, n) < SKINNY:
        return "skinny"
    if k >= DEEP and k > 4 * max(m, n):
        return "split_k"
    if problem.flops * gpu.bandwidth < problem.bytes * gpu.flops * RATES[problem.a.itemsize]:
        return "bandwidth_limited"
    tiles = problem.batch * cdiv(m, TILE) * cdiv(n, TILE)
    if gpu.sm >= 90 and tiles < (1 - IDLE) * round_up(tiles, gpu.multiprocessors):
        return "stream_k"
    return "warp_specialized" if gpu.sm == 90 else "standard"
