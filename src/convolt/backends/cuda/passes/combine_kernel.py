"""Finishes the sums and statistics that a pass or an epilogue left in parts: in float64, and in a fixed order.

A set is a group of channels in one sample, or in the whole batch. A tile is `BLOCK_S` sets by `BLOCK_K` of their parts.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.epilogue import Strided, address
from ..common.pdl import pdl_wait


class Sets(NamedTuple):
    """A kernel argument. The parts are (groups * width, rows, span), and there is a set for each row and group."""

    groups: int
    width: int
    rows: int
    span: int


class SumsJob(NamedTuple):
    partials: Any
    pitch: int  # from one part to the next
    sets: Sets
    weight: Strided | None
    result: Strided


class RunningParams(NamedTuple):
    mean: Strided
    variance: Strided
    momentum: float


@triton.jit
def _own_sets(sets: Sets, BLOCK_S: tl.constexpr) -> tl.tuple:
    """The row and first channel of each of the block's sets, and whether it exists."""
    which = tl.program_id(0) * BLOCK_S + tl.arange(0, BLOCK_S)[:, None]
    return (which // sets.groups).to(tl.int64), which % sets.groups * sets.width, which < sets.rows * sets.groups


@triton.jit
def _members(sets: Sets, own: tl.tuple, start: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tuple:
    """The channel, the place and the mask of each set's next parts."""
    i = start + tl.arange(0, BLOCK_K)[None, :]
    c = own[1] + i // sets.span
    return c, (c.to(tl.int64) * sets.rows + own[0]) * sets.span + i % sets.span, own[2] & (i < sets.width * sets.span)


@triton.jit
def _spread(result: Strided, value: tl.tensor, sets: Sets, own: tl.tuple, BLOCK_K: tl.constexpr) -> None:
    """Each channel gets its set's value."""
    for start in range(0, sets.width, BLOCK_K):
        j = start + tl.arange(0, BLOCK_K)[None, :]
        tl.store(address(result, (own[0], own[1] + j)), value.to(tl.float32), own[2] & (j < sets.width))


@triton.jit
def combine_sums(
    jobs: tl.tuple, JOBS: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr
) -> None:
    """The grid's second axis picks the job."""
    pdl_wait(PDL)
    for i in tl.static_range(JOBS):
        if tl.program_id(1) == i:
            _combine_sums(jobs[i], BLOCK_S, BLOCK_K)


@triton.jit
def _combine_sums(job: SumsJob, BLOCK_S: tl.constexpr, BLOCK_K: tl.constexpr) -> None:
    own = _own_sets(job.sets, BLOCK_S)
    acc = tl.zeros((BLOCK_S, BLOCK_K), tl.float64)
    for start in range(0, job.sets.width * job.sets.span, BLOCK_K):
        c, at, mask = _members(job.sets, own, start, BLOCK_K)
        term = tl.load(job.partials + at * job.pitch, mask, 0.0)
        if job.weight is not None:
            term *= tl.load(address(job.weight, (0, c)), mask, 0.0).to(tl.float32)
        acc += term.to(tl.float64)
    _spread(job.result, tl.sum(acc, 1, keep_dims=True), job.sets, own, BLOCK_K)


@triton.jit
def _blend(running: Strided, value: tl.tensor, momentum: tl.tensor, own: tl.tuple) -> None:
    at = address(running, (own[1],))
    old = tl.load(at, own[2], 0.0).to(tl.float32)
    tl.debug_barrier()  # several warps may hold one channel; all must have read it before one writes it
    tl.store(at, (1 - momentum) * old + momentum * value.to(tl.float32), own[2])


@triton.jit
def combine_moments(
    pieces: tl.tensor,
    sets: Sets,
    mean: Strided,
    rstd: Strided,
    eps: tl.tensor,
    running: RunningParams,
    BLOCK_S: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A piece is (count, mean, squares about that mean, unused). Means are taken less the first piece's."""
    own = _own_sets(sets, BLOCK_S)
    pdl_wait(PDL)
    pivot = tl.load(pieces + 4 * _members(sets, own, 0, 1)[1] + 1, own[2], 0.0).to(tl.float64)
    counts = tl.zeros((BLOCK_S, BLOCK_K), tl.float64)
    sums = tl.zeros((BLOCK_S, BLOCK_K), tl.float64)
    squares = tl.zeros((BLOCK_S, BLOCK_K), tl.float64)
    for start in range(0, sets.width * sets.span, BLOCK_K):
        _, at, mask = _members(sets, own, start, BLOCK_K)
        count = tl.load(pieces + 4 * at, mask, 0.0).to(tl.float64)
        difference = tl.load(pieces + 4 * at + 1, mask, 0.0).to(tl.float64) - pivot
        counts += count
        sums += count * difference
        squares += tl.load(pieces + 4 * at + 2, mask, 0.0).to(tl.float64) + count * difference * difference
    size = tl.sum(counts, 1, keep_dims=True)
    offset = tl.sum(sums, 1, keep_dims=True) / size
    variance = tl.sum(squares, 1, keep_dims=True) / size - offset * offset
    variance = tl.where(variance < 0, 0.0, variance)
    _spread(mean, pivot + offset, sets, own, BLOCK_K)
    _spread(rstd, 1 / tl.sqrt(variance + eps), sets, own, BLOCK_K)
    if running is not None:
        _blend(running.mean, pivot + offset, running.momentum, own)
        _blend(running.variance, variance * size / (size - 1), running.momentum, own)
