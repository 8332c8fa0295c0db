"""Partial statistics, their combination, and one pass that normalises and activates.

Statistics come in `pieces` of each channel and row: a `Table` of four numbers each, which are the piece's size, its
mean, its sum of squares about that mean, and one unused. Pieces may be of any sizes, and all but a set's first may be
empty, so whatever kernel has the values at hand can supply them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import triton
import triton.language as tl

from ....planning import Algorithm, Planner, Schedule, chain
from ....problem import View
from ....problem.normalisation import Normalisation
from ..common.epilogue import activate
from ..common.pdl import pdl_wait
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Written
from .sweeps import DEPTH, Affine, Crossing, Sweep, Table, affine, launch, load, locate, members, opening, share

BLOCK = tl.constexpr(512)  # partial results that a block combines at once
MEETING = 6.0  # microseconds that a pass for the statistics loses while its threads meet


class Running(NamedTuple):
    """A kernel argument: a batch norm's running statistics, and what else of a `Normalisation` they need."""

    mean: Written | None = None
    variance: Written | None = None
    bias: View | None = None
    batches: View | None = None
    momentum: float | None = None


@triton.jit
def partial_statistics(x: tl.tensor, pieces: tl.tensor, sweep: Sweep, TILE: tl.constexpr, PDL: tl.constexpr) -> None:
    """Each thread sums its own elements, less the mean of the block's first tile: a large mean cancels before the
    squares are taken. Threads meet only at the start and the end."""
    mine = share(sweep, TILE, PDL)
    offsets, masks, count = locate(sweep, mine, mine.first, TILE)
    sample = tl.load(x + offsets[0], masks[0], 0.0).to(tl.float32)
    pivot = tl.sum(sample, 1, keep_dims=True) / tl.minimum(count, TILE[1])
    sums = tl.full((TILE[0], TILE[1]), 0, tl.float32)
    squares = tl.full((TILE[0], TILE[1]), 0, tl.float32)
    size = 0.0
    for step in range(mine.first, mine.last):
        offsets, masks, count = locate(sweep, mine, step, TILE)
        tiles = load(x, (offsets, masks))
        for i in tl.static_range(DEPTH):
            difference = tl.where(masks[i], tiles[i].to(tl.float32) - pivot, 0.0)
            sums += difference
            squares += difference * difference
        size += count
    total, piece = tl.sum(sums, 1, keep_dims=True), pieces + 4 * mine.slot
    tl.store(piece, size, mine.real)
    tl.store(piece + 1, pivot + total / size, mine.real)
    tl.store(piece + 2, tl.sum(squares, 1, keep_dims=True) - total / size * total, mine.real)


@triton.jit
def _blend(running: tl.tensor, value: tl.tensor, momentum: tl.tensor) -> None:
    tl.store(running, (1 - momentum) * tl.load(running).to(tl.float32) + momentum * value.to(tl.float32))


@triton.jit
def _track(running: Running, channel: tl.tensor, mean: tl.tensor, variance: tl.tensor) -> None:
    momentum = 1 / (tl.load(running.batches) + 1).to(tl.float32) if running.momentum is None else running.momentum
    if running.bias is not None:
        mean += tl.load(running.bias + channel).to(tl.float32)
    _blend(running.mean + channel, mean, momentum)
    _blend(running.variance + channel, variance, momentum)


@triton.jit
def combine_statistics(
    pieces: tl.tensor, table: Table, moments: tl.tensor, running: Running, eps: tl.tensor, PDL: tl.constexpr
) -> None:
    """A block for each set, in float64 and in a fixed order."""
    which = tl.program_id(0)
    pdl_wait(PDL)
    pivot = tl.load(pieces + 4 * members(table, which, 0)[1] + 1).to(tl.float64)
    counts = tl.zeros((BLOCK,), tl.float64)
    sums = tl.zeros((BLOCK,), tl.float64)
    squares = tl.zeros((BLOCK,), tl.float64)
    for start in range(0, table.width * table.parts, BLOCK):
        _, at, mask = members(table, which, start + tl.arange(0, BLOCK))
        count = tl.load(pieces + 4 * at, mask, 0.0).to(tl.float64)
        difference = tl.load(pieces + 4 * at + 1, mask, 0.0).to(tl.float64) - pivot
        counts += count
        sums += count * difference
        squares += tl.load(pieces + 4 * at + 2, mask, 0.0).to(tl.float64) + count * difference * difference
    size = tl.sum(counts)
    offset = tl.sum(sums) / size
    variance = tl.sum(squares) / size - offset * offset
    variance = tl.where(variance < 0, 0.0, variance)
    tl.store(moments + 2 * which.to(tl.int64), (pivot + offset).to(tl.float32))
    tl.store(moments + 2 * which.to(tl.int64) + 1, (1 / tl.sqrt(variance + eps)).to(tl.float32))
    if running.mean is not None:
        _track(running, which, pivot + offset, variance * size / (size - 1))


@triton.jit
def normalise(
    x: tl.tensor, y: tl.tensor, how: Affine, batches: tl.tensor, sweep: Sweep, TILE: tl.constexpr, PDL: tl.constexpr
) -> None:
    """It counts the batch too, now that the kernel before has finished with the count."""
    mine, terms = opening(how, sweep, TILE, PDL)
    for step in range(mine.first, mine.last):
        tiles = load(x, locate(sweep, mine, step, TILE))
        offsets, masks, _count = locate(sweep, mine, step, TILE, True)
        for i in tl.static_range(DEPTH):
            value = (tiles[i].to(tl.float32) - terms.mean) * terms.gain + terms.bias
            tl.store(y + offsets[i], activate(value, how.activation, how.slope), masks[i])
    if batches is not None:  # noqa: SIM102 (the first test is made at compile time)
        if tl.program_id(0) == 0:
            tl.store(batches, tl.load(batches) + 1)


def normalising(problem: Normalisation, pieces: View, gpu: Gpu) -> Schedule:
    """All that follows the partial statistics, whichever kernel wrote them."""
    call, x, bias, scale, shift, mean, variance, batches, y, moments = problem
    crossing, table = Crossing(call.sets, gpu, x, y), Table.of(pieces, call.sets)
    momentum = call.momentum if batches else call.momentum or 0.0
    running = Running(Written(mean), Written(variance), bias, batches, momentum) if mean and variance else Running()
    combining = {"pieces": pieces, "table": table, "moments": Written(moments), "running": running, "eps": call.eps}
    finishing = {"x": x, "y": Written(y), "how": affine(moments, scale, shift, call.activation)}
    steps = (
        launch(combine_statistics, table.rows * table.groups, gpu, None, **combining),
        crossing.sweeping(normalise, crossing.sweep(summing=False), batches=batches and Written(batches), **finishing),
    )
    return Schedule(steps, 2 * LAUNCH_COST + problem.bytes / gpu.bandwidth, tiles=crossing.tile._asdict())


def propose(problem: Normalisation, planner: Planner[Gpu]) -> Iterator[Schedule]:
    x, gpu = problem.x, planner.device
    crossing = Crossing(problem.call.sets, gpu, x, x)
    sweep = crossing.sweep(summing=True)
    pieces = crossing.partials(sweep, "statistics", 4)
    first = crossing.sweeping(partial_statistics, sweep, x=x, pieces=Written(pieces))
    reading = Schedule((first,), LAUNCH_COST + MEETING + x.nbytes / gpu.bandwidth)
    main = normalising(problem, pieces, gpu)
    yield chain(reading, main, main=main, why="one pass for the statistics, one to normalise and activate")


NORMALISATION = Algorithm("normalisation", Normalisation, propose)
