"""How every normalisation kernel crosses a dense tensor, in either layout.

A tile is channels by positions and gives each thread 16 bytes. A step is `DEPTH` tiles, all loaded before any is
used, which keeps enough bytes in flight to saturate memory. A block keeps to one tile of channels and one row (a
sample, or the whole batch where it is pooled), so the channels' parameters and sums stay in registers.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ....problem import View, cdiv, temporary
from ....problem.normalisation import Sets
from ..device import Gpu
from ..launch import Launch

DEPTH = tl.constexpr(4)
THREADS = 128
REGISTERS = 128  # told of no limit, ptxas saves registers by delaying each load until the one before has been used
BLOCKS = 16  # for each multiprocessor: enough to even out the last wave, and few partial sums
MOST_STEPS = 4  # of a block that sums nothing: enough to repay its start


class Tile(NamedTuple):
    """`vector` elements are aligned and contiguous: along the channels if `last`, otherwise along the positions."""

    channels: int
    positions: int
    vector: int
    last: bool


class Sweep(NamedTuple):
    """A kernel argument. The size of the contiguous axis is counted in vectors, so that the compiler knows of them."""

    channels: int
    positions: Any  # of one sample
    samples: int  # of one row
    rows: int
    width: int  # channels of one group
    across: int  # tiles of channels
    along: int  # steps of one sample
    parts: int  # blocks that share a row's channels
    steps: int  # of one block


class Table(NamedTuple):
    """A kernel argument: the shape of partial results, (groups * width, rows, parts)."""

    groups: int
    width: int
    rows: int
    parts: int


class Crossing:
    """The tile and the sweeps for tensors of one shape and layout."""

    def __init__(self, sets: Sets, gpu: Gpu, *views: View) -> None:
        x = views[0]
        batch, self.channels, *sizes = x.shape
        self.sets, self.gpu, self.rows = sets, gpu, sets.rows(batch)
        self.samples, self.positions = batch // self.rows, math.prod(sizes)
        last = self.channels > 1 and x.strides[1] == 1
        if last:
            self.samples, self.positions = 1, self.samples * self.positions
        widest = 16 // x.itemsize
        vector = math.gcd(widest, self.channels if last else self.positions)
        area = THREADS * widest
        if last:
            channels = min(triton.next_power_of_2(self.channels), 8 * widest)
        else:
            channels = area // next((n for n in (16, 32) if self.positions <= n * DEPTH.value), 32 * widest)
        self.tile = Tile(channels, area // channels, vector if all(v.align == 16 for v in views) else 1, last)

    def sweep(self, summing: bool) -> Sweep:
        tile = self.tile
        across, along = cdiv(self.channels, tile.channels), cdiv(self.positions, DEPTH.value * tile.positions)
        total = self.samples * along
        steps = cdiv(total, cdiv(BLOCKS * self.gpu.multiprocessors, across * self.rows))
        steps = max(steps, 2) if summing else min(steps, MOST_STEPS)
        channels = self.channels // (tile.vector if tile.last else 1)
        positions = self.positions // (1 if tile.last else tile.vector)
        width = self.channels // self.sets.groups
        return Sweep(channels, positions, self.samples, self.rows, width, across, along, cdiv(total, steps), steps)

    def table(self, sweep: Sweep) -> Table:
        return Table(self.sets.groups, sweep.width, self.rows, sweep.parts)

    def partials(self, sweep: Sweep, *names: str) -> list[View]:
        return [temporary(name, (self.channels, self.rows, sweep.parts), "float32") for name in names]

    def sweeping(self, kernel: Any, sweep: Sweep, **arguments: Any) -> Launch:
        blocks, registers = sweep.across * sweep.parts * sweep.rows, REGISTERS if self.tile.vector >= 4 else None
        return launch(kernel, blocks, self.gpu, registers, sweep=sweep, TILE=tuple(self.tile), **arguments)


def launch(kernel: Any, blocks: int, gpu: Gpu, registers: int | None = None, **arguments: Any) -> Launch:
    waits = gpu.sm >= 90
    return Launch(kernel, (blocks,), arguments | {"WAITS": waits}, THREADS // 32, registers=registers, waits=waits)


@triton.jit
def _extent(sweep: Sweep, TILE: tl.constexpr) -> tl.tuple:
    if TILE[3]:
        return sweep.channels * TILE[2], sweep.positions.to(tl.int64)
    else:
        return sweep.channels, sweep.positions.to(tl.int64) * TILE[2]


@triton.jit
def share(sweep: Sweep, TILE: tl.constexpr) -> tl.tuple:
    """This block's channels, which of them exist, its row and part, and its first step and the one past its last."""
    rest = tl.program_id(0) // sweep.across
    c = tl.program_id(0) % sweep.across * TILE[0] + tl.arange(0, TILE[0])[:, None]
    first = rest % sweep.parts * sweep.steps
    last = tl.minimum(first + sweep.steps, sweep.samples * sweep.along)
    return c, c < _extent(sweep, TILE)[0], rest // sweep.parts, rest % sweep.parts, first, last


@triton.jit
def locate(sweep: Sweep, c: tl.tensor, row: tl.tensor, step: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The offsets and masks of a step's tiles, and how many positions it has."""
    channels, positions = _extent(sweep, TILE)
    begin = (step % sweep.along).to(tl.int64) * (DEPTH * TILE[1])
    count = tl.minimum(positions - begin, DEPTH * TILE[1]).to(tl.int32)
    origin = (row * sweep.samples + step // sweep.along) * positions * channels
    offsets: tl.tuple = ()
    masks: tl.tuple = ()
    for i in tl.static_range(DEPTH):
        s = i * TILE[1] + tl.arange(0, TILE[1])[None, :]
        if TILE[3]:
            offsets += (origin + begin * channels + (s.to(tl.int64) * channels + c),)
        else:
            offsets += (origin + begin + (c * positions + s),)
        masks += ((c < channels) & (s < count),)
    return offsets, masks, count


@triton.jit
def load(pointers: tl.tuple, offsets: tl.tuple, masks: tl.tuple) -> tl.tuple:
    """For each of a step's tiles, its values in each tensor."""
    tiles: tl.tuple = ()
    for i in tl.static_range(DEPTH):
        tiles += ([tl.load(pointer + offsets[i], masks[i], 0.0) for pointer in pointers],)
    return tiles


@triton.jit
def parameter(pointer: tl.tensor, c: tl.tensor, real: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    if pointer is None:
        return tl.full(c.shape, ABSENT, tl.float32)
    else:
        return tl.load(pointer + c, real, 0.0).to(tl.float32)


@triton.jit
def of_sets(
    pairs: tl.tensor, sweep: Sweep, c: tl.tensor, real: tl.tensor, row: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """For each channel, its set's two numbers in an array (rows, groups, 2)."""
    at = pairs + 2 * (row.to(tl.int64) * (_extent(sweep, TILE)[0] // sweep.width) + c // sweep.width)
    return tl.load(at, real, 0.0), tl.load(at + 1, real, 0.0)


@triton.jit
def slot(sweep: Sweep, c: tl.tensor, row: tl.tensor, part: tl.tensor) -> tl.tensor:
    """Where a block's results go in a `Table`."""
    return (c.to(tl.int64) * sweep.rows + row) * sweep.parts + part


@triton.jit
def members(table: Table, which: tl.tensor, i: tl.tensor) -> tl.tuple:
    """The channels, the places in a `Table` and the mask of these partial results of set number `which`."""
    c = which % table.groups * table.width + i // table.parts
    at = (c.to(tl.int64) * table.rows + which // table.groups) * table.parts + i % table.parts
    return c, at, i < table.width * table.parts
