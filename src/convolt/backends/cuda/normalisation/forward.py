"""Partial statistics, their combination, and one pass that normalises and activates."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ....planning import Algorithm, Planner, Schedule
from ....problem import Activation, View
from ....problem.normalisation import Normalisation
from ..device import Gpu
from ..epilogue import activate
from ..launch import LAUNCH_COST, Launch, Written
from ..portable.tiles import follow
from .sweeps import DEPTH, Crossing, Sweep, Table, launch, load, locate, members, of_sets, parameter, share, slot

BLOCK = tl.constexpr(512)  # partial results that a block combines at once


class Statistics(NamedTuple):
    """For pieces of each channel and row, in a `Table`: their sizes, means, and sums of squares about those means.

    The pieces may be of any sizes, so whatever kernel has the values at hand can supply them.
    """

    counts: Any
    means: Any
    squares: Any


@triton.jit
def partial_statistics(x: tl.tensor, found: Statistics, sweep: Sweep, TILE: tl.constexpr, WAITS: tl.constexpr) -> None:
    """Each thread sums its own elements, less the mean of the block's first tile: a large mean cancels before the
    squares are taken. Threads meet only at the start and the end."""
    c, real, row, part, first, last = share(sweep, TILE)
    follow(WAITS)
    offsets, masks, count = locate(sweep, c, row, first, TILE)
    sample = tl.load(x + offsets[0], masks[0], 0.0).to(tl.float32)
    pivot = tl.sum(sample, 1, keep_dims=True) / tl.minimum(count, TILE[1])
    sums = tl.full((TILE[0], TILE[1]), 0, tl.float32)
    squares = tl.full((TILE[0], TILE[1]), 0, tl.float32)
    size = 0.0
    for step in range(first, last):
        offsets, masks, count = locate(sweep, c, row, step, TILE)
        tiles = load((x,), offsets, masks)
        for i in tl.static_range(DEPTH):
            difference = tl.where(masks[i], tiles[i][0].to(tl.float32) - pivot, 0.0)
            sums += difference
            squares += difference * difference
        size += count
    total = tl.sum(sums, 1, keep_dims=True)
    at = slot(sweep, c, row, part)
    tl.store(found.counts + at, size, real)
    tl.store(found.means + at, pivot + total / size, real)
    tl.store(found.squares + at, tl.sum(squares, 1, keep_dims=True) - total / size * total, real)


@triton.jit
def _blend(running: tl.tensor, value: tl.tensor, momentum: tl.tensor) -> None:
    tl.store(running, (1 - momentum) * tl.load(running).to(tl.float32) + momentum * value.to(tl.float32))


@triton.jit
def combine_statistics(
    found: Statistics,
    table: Table,
    moments: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    WAITS: tl.constexpr,
) -> None:
    """A block for each set, in float64 and in a fixed order."""
    which = tl.program_id(0)
    follow(WAITS)
    pivot = tl.load(found.means + members(table, which, 0)[1]).to(tl.float64)
    counts = tl.zeros((BLOCK,), tl.float64)
    sums = tl.zeros((BLOCK,), tl.float64)
    squares = tl.zeros((BLOCK,), tl.float64)
    for start in range(0, table.width * table.parts, BLOCK):
        _, at, mask = members(table, which, start + tl.arange(0, BLOCK))
        count = tl.load(found.counts + at, mask, 0.0).to(tl.float64)
        difference = tl.load(found.means + at, mask, 0.0).to(tl.float64) - pivot
        counts += count
        sums += count * difference
        squares += tl.load(found.squares + at, mask, 0.0).to(tl.float64) + count * difference * difference
    size = tl.sum(counts)
    offset = tl.sum(sums) / size
    variance = tl.sum(squares) / size - offset * offset
    variance = tl.where(variance < 0, 0.0, variance)
    tl.store(moments + 2 * which.to(tl.int64), (pivot + offset).to(tl.float32))
    tl.store(moments + 2 * which.to(tl.int64) + 1, (1 / tl.sqrt(variance + eps)).to(tl.float32))
    if running_mean is not None:
        _blend(running_mean + which, pivot + offset, momentum)
        _blend(running_variance + which, variance * size / (size - 1), momentum)


@triton.jit
def normalise(
    x: tl.tensor,
    y: tl.tensor,
    moments: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    slope: tl.tensor,
    sweep: Sweep,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
    WAITS: tl.constexpr,
) -> None:
    """The mean is subtracted first, not folded into the shift, so that nothing is lost when it is large."""
    c, real, row, _, first, last = share(sweep, TILE)
    follow(WAITS)
    mean, inverse = of_sets(moments, sweep, c, real, row, TILE)
    gain, bias = inverse * parameter(scale, c, real, 1), parameter(shift, c, real, 0)
    for step in range(first, last):
        offsets, masks, _count = locate(sweep, c, row, step, TILE)
        tiles = load((x,), offsets, masks)
        for i in tl.static_range(DEPTH):
            value = activate((tiles[i][0].to(tl.float32) - mean) * gain + bias, ACTIVATION, slope)
            tl.store(y + offsets[i], value, masks[i])


def affine(scale: View | None, shift: View | None, activation: Activation | None) -> dict[str, Any]:
    """The arguments that turn a normalised value into the result."""
    name, slope = activation or (None, 0.0)
    return {"scale": scale, "shift": shift, "slope": float(slope), "ACTIVATION": name}


def normalising(problem: Normalisation, crossing: Crossing, found: Statistics, table: Table) -> tuple[Launch, Launch]:
    """All that follows the partial statistics, whichever kernel wrote them."""
    call, x, scale, shift, running_mean, running_variance, y, moments = problem
    combining = launch(
        combine_statistics,
        table.rows * table.groups,
        crossing.gpu,
        found=found,
        table=table,
        moments=Written(moments),
        running_mean=running_mean and Written(running_mean),
        running_variance=running_variance and Written(running_variance),
        eps=float(call.eps),
        momentum=float(call.momentum),
    )
    sweep, finishing = crossing.sweep(summing=False), affine(scale, shift, call.activation)
    return combining, crossing.sweeping(normalise, sweep, x=x, y=Written(y), moments=moments, **finishing)


def propose(problem: Normalisation, planner: Planner[Gpu]) -> Iterator[Schedule]:
    crossing = Crossing(problem.call.sets, planner.device, problem.x, problem.y)
    sweep = crossing.sweep(summing=True)
    found = Statistics(*crossing.partials(sweep, *Statistics._fields))
    first = crossing.sweeping(partial_statistics, sweep, x=problem.x, found=Statistics(*map(Written, found)))
    cost = 3 * LAUNCH_COST + (problem.bytes + problem.x.nbytes) / planner.device.bandwidth
    steps = first, *normalising(problem, crossing, found, crossing.table(sweep))
    yield Schedule(steps, cost, "one pass for the statistics, one to normalise and activate", crossing.tile._asdict())


NORMALISATION = Algorithm("normalisation", Normalisation, propose)
