"""How every normalisation kernel crosses a dense tensor, in either layout.

A tile is channels by positions and gives each thread 16 bytes. A step is `DEPTH` tiles, all loaded before any is
used, which keeps enough bytes in flight to saturate memory. A block keeps to one tile of channels and one row (a
sample, or the whole batch where it is pooled), so the channels' parameters and sums stay in registers. Where the
result is channels-first and the input is not, tiles are square and turn in shared memory.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ....problem import Activation, View, cdiv, temporary
from ....problem.normalisation import Sets
from ..common.pdl import pdl_wait
from ..device import Gpu
from ..jit.launch import Const, Launch

DEPTH = tl.constexpr(4)
THREADS = 128
REGISTERS = 128  # told of no limit, ptxas saves registers by delaying each load until the one before has been used
BLOCKS = 16  # for each multiprocessor: enough to even out the last wave, and few partial sums
MOST_STEPS = 4  # of a block that sums nothing: enough to repay its start


class Tile(NamedTuple):
    """Along each axis, a `vector` of elements is aligned, and contiguous in any tensor that runs along that axis.

    `last` says whether the normalisation's input is channels-last, and `result_last` whether its result is.
    """

    channels: int
    positions: int
    channel_vector: int
    position_vector: int
    last: bool
    result_last: bool


class Sweep(NamedTuple):
    """A kernel argument. Channels and positions are counted in vectors, so that the compiler knows of them."""

    channels: int
    positions: Any  # of one sample
    samples: int  # of one row
    rows: int
    width: int  # channels of one group
    across: int  # tiles of channels
    along: int  # steps of one sample
    parts: int  # blocks that share a row's channels
    steps: int  # of one block
    backwards: Const  # a sweep that sums nothing starts where the kernel before ended, which is still cached


class Table(NamedTuple):
    """A kernel argument: the shape of partial results, (groups * width, rows, parts)."""

    groups: int
    width: int
    rows: int
    parts: int

    @classmethod
    def of(cls, partials: View, sets: Sets) -> "Table":
        channels, rows, parts = partials.shape[:3]
        return cls(sets.groups, channels // sets.groups, rows, parts)


class Affine(NamedTuple):
    """A kernel argument: what turns an input into a result."""

    moments: View
    scale: View | None
    shift: View | None
    activation: Const
    slope: float


def affine(moments: View, scale: View | None, shift: View | None, activation: Activation | None) -> Affine:
    name, slope = activation or (None, 0.0)
    return Affine(moments, scale, shift, Const(name), float(slope))


class Crossing:
    """The tile and the sweeps for a normalisation's input `x`, and `y`, which is its result or that one's gradient."""

    def __init__(self, sets: Sets, gpu: Gpu, x: View, y: View) -> None:
        batch, self.channels, *sizes = x.shape
        self.sets, self.gpu, self.rows = sets, gpu, sets.rows(batch)
        self.samples, self.positions = batch // self.rows, math.prod(sizes)
        last, result_last = (self.channels > 1 and view.strides[1] == 1 for view in (x, y))
        if last and result_last:
            self.samples, self.positions = 1, self.samples * self.positions
        widest = 16 // x.itemsize
        area, aligned = THREADS * widest, widest if x.align == y.align == 16 else 1
        if last:
            channels = min(triton.next_power_of_2(self.channels), 8 * widest if result_last else 32)
        else:
            channels = area // next((n for n in (16, 32) if self.positions <= n * DEPTH.value), 32 * widest)
        vectors = (
            math.gcd(aligned, self.channels) if last else 1,
            1 if result_last else math.gcd(aligned, self.positions),
        )
        self.tile = Tile(channels, area // channels, *vectors, last, result_last)

    def sweep(self, summing: bool) -> Sweep:
        tile = self.tile
        across, along = cdiv(self.channels, tile.channels), cdiv(self.positions, DEPTH.value * tile.positions)
        total = self.samples * along
        steps = cdiv(total, cdiv(BLOCKS * self.gpu.multiprocessors, across * self.rows))
        steps = max(steps, 2) if summing else min(steps, MOST_STEPS)
        channels, positions = self.channels // tile.channel_vector, self.positions // tile.position_vector
        width = self.channels // self.sets.groups
        sizes = channels, positions, self.samples, self.rows, width, across, along, cdiv(total, steps), steps
        return Sweep(*sizes, backwards=Const(not summing))

    def partials(self, sweep: Sweep, name: str, *numbers: int) -> View:
        return temporary(name, (self.channels, self.rows, sweep.parts, *numbers), "float32")

    def sweeping(self, kernel: Any, sweep: Sweep, **arguments: Any) -> Launch:
        tile, blocks = self.tile, sweep.across * sweep.parts * sweep.rows
        vector = tile.channel_vector if tile.result_last else tile.position_vector
        registers = REGISTERS if vector >= 4 else None
        return launch(kernel, blocks, self.gpu, registers, sweep=sweep, TILE=tuple(tile), **arguments)


def launch(kernel: Any, blocks: int, gpu: Gpu, registers: int | None = None, **arguments: Any) -> Launch:
    pdl = gpu.sm >= 90
    return Launch(kernel, (blocks,), arguments | {"PDL": pdl}, THREADS // 32, registers=registers, pdl=pdl)


class Share(NamedTuple):
    """A block's channels, which of them exist, its row, where its sums go in a `Table`, and its first step and the
    one past its last."""

    c: Any
    real: Any
    row: Any
    slot: Any
    first: Any
    last: Any


class Terms(NamedTuple):
    """For each of a block's channels, the activation's input is (x - mean) * gain + bias. `inverse` is one over the
    deviation."""

    mean: Any
    inverse: Any
    gain: Any
    bias: Any


@triton.jit
def share(sweep: Sweep, TILE: tl.constexpr, PDL: tl.constexpr) -> Share:
    """Every sweep starts with this, which also waits for the kernel before."""
    block = tl.num_programs(0) - 1 - tl.program_id(0) if sweep.backwards else tl.program_id(0)
    rest = block // sweep.across
    c = block % sweep.across * TILE[0] + tl.arange(0, TILE[0])[:, None]
    row, part = rest // sweep.parts, rest % sweep.parts
    slot = (c.to(tl.int64) * sweep.rows + row) * sweep.parts + part
    last = tl.minimum((part + 1) * sweep.steps, sweep.samples * sweep.along)
    pdl_wait(PDL)
    return Share(c, c < sweep.channels * TILE[2], row, slot, part * sweep.steps, last)


@triton.jit
def locate(sweep: Sweep, mine: Share, step: tl.tensor, TILE: tl.constexpr, RESULT: tl.constexpr = False) -> tl.tuple:
    """The offsets of a step's tiles in the input, or in the `RESULT`; their masks; and how many positions it has."""
    channels, positions = sweep.channels * TILE[2], sweep.positions.to(tl.int64) * TILE[3]
    begin = (step % sweep.along).to(tl.int64) * (DEPTH * TILE[1])
    count = tl.minimum(positions - begin, DEPTH * TILE[1]).to(tl.int32)
    origin = (mine.row * sweep.samples + step // sweep.along) * positions * channels
    offsets: tl.tuple = ()
    masks: tl.tuple = ()
    for i in tl.static_range(DEPTH):
        s = i * TILE[1] + tl.arange(0, TILE[1])[None, :]
        if TILE[4 + RESULT]:
            offsets += (origin + begin * channels + (s.to(tl.int64) * channels + mine.c),)
        else:
            offsets += (origin + begin + (mine.c * positions + s),)
        masks += (mine.real & (s < count),)
    return offsets, masks, count


@triton.jit
def load(pointer: tl.tensor, located: tl.tuple) -> tl.tuple:
    tiles: tl.tuple = ()
    for i in tl.static_range(DEPTH):
        tiles += (tl.load(pointer + located[0][i], located[1][i], 0.0),)
    return tiles


@triton.jit
def parameter(pointer: tl.tensor, c: tl.tensor, real: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    if pointer is None:
        return tl.full(c.shape, ABSENT, tl.float32)
    else:
        return tl.load(pointer + c, real, 0.0).to(tl.float32)


@triton.jit
def of_sets(pairs: tl.tensor, sweep: Sweep, mine: Share, TILE: tl.constexpr) -> tl.tuple:
    """For each channel, its set's two numbers in an array (rows, groups, 2)."""
    at = pairs + 2 * (mine.row.to(tl.int64) * (sweep.channels * TILE[2] // sweep.width) + mine.c // sweep.width)
    return tl.load(at, mine.real, 0.0), tl.load(at + 1, mine.real, 0.0)


@triton.jit
def opening(how: Affine, sweep: Sweep, TILE: tl.constexpr, PDL: tl.constexpr) -> tl.tuple:
    """A block's `Share` and its `Terms`. The mean is not folded into the bias, so nothing is lost when it is large."""
    mine = share(sweep, TILE, PDL)
    mean, inverse = of_sets(how.moments, sweep, mine, TILE)
    scale, shift = parameter(how.scale, mine.c, mine.real, 1), parameter(how.shift, mine.c, mine.real, 0)
    return mine, Terms(mean, inverse, inverse * scale, shift)


@triton.jit
def members(table: Table, which: tl.tensor, i: tl.tensor) -> tl.tuple:
    """The channels, the places in a `Table` and the mask of these partial results of set number `which`."""
    c = which % table.groups * table.width + i // table.parts
    at = (c.to(tl.int64) * table.rows + which // table.groups) * table.parts + i % table.parts
    return c, at, i < table.width * table.parts
