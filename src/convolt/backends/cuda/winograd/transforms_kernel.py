"""The transforms of F(4, 3), into the points and back.

A thread holds a whole tile, 6 or 6 x 6, of a few neighbouring channels in registers, and its warp's other threads hold
the channels beside those. So nothing passes between threads, every access fills whole lines, and all of a tile's loads
are in flight together. The rows that tiles share come from L1 and L2.

6 x 6 x 6 values do not fit in registers. There a block makes one plane of the outermost axis, from the planes that its
row of the `outer` matrix names, and its neighbours make the others while those are still in L2.

A tile is a tuple of (rows, vector) tensors in row-major order, and a row is one thread's share.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.integers import Divisor, divide
from ..common.pdl import pdl_wait
from .ranges_kernel import exponent_of, factors_of, larger_finite, two_to
from .vectors import PrologueParams, Vectors, evaluate, vector_address

POINTS, OUTS = tl.constexpr(6), tl.constexpr(4)


class Form(NamedTuple):
    """A transform's constants. `matrix` is applied along the axes that a tile of pixels of this `shape` spans, and
    tiles lie `steps` apart. `shift` is the constant part of the power of two that it scales by."""

    matrix: Any
    outer: Any
    shape: tuple[int, ...]
    steps: tuple[int, ...]
    shift: int
    rows: int
    vector: int
    registers: int


class Tiles(NamedTuple):
    """One sample's `rows` run through (d, h, w, vector of channels). `extent` and `before` are in pixels."""

    vectors: Divisor
    along_w: Divisor
    along_h: Divisor
    rows: int
    extent: tuple[int, ...]
    before: tuple[int, ...]


@triton.jit
def locate(block: tl.tensor, tiles: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """Each row's channels and tile, and whether it exists. One that does not repeats the last, so that it can load."""
    row = block * F.rows + tl.arange(0, F.rows)[:, None]
    rest, vector = divide(tl.minimum(row, tiles.rows - 1), tiles.vectors)
    rest, w = divide(rest, tiles.along_w)
    d, h = divide(rest, tiles.along_h)
    return vector * F.vector + tl.arange(0, F.vector)[None, :], d, h, w, row < tiles.rows


@triton.jit
def outer_entry(row: tl.tensor, column: tl.tensor, F: tl.constexpr) -> tl.tensor:
    entry = 0.0
    for i in tl.static_range(len(F.outer)):
        for j in tl.static_range(len(F.outer[0])):
            if F.outer[i][j] != 0:
                entry = tl.where(row * POINTS + column == i * POINTS + j, F.outer[i][j], entry)
    return entry


@triton.jit
def dot(line: tl.tuple, ROW: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    """Of every `STEP`th term. Zero factors are left out, and with them any NaN that they would meet."""
    terms = ()
    for i in tl.static_range(FIRST, len(line), STEP):
        if F.matrix[ROW][i] != 0:
            terms += (line[i] * F.matrix[ROW][i],)
    total = terms[len(terms) - 1]
    for i in tl.static_range(len(terms) - 1):
        total += terms[i]
    return total


@triton.jit
def _into_points(line: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """The points are 0, two pairs of opposite sign, and infinity. A pair shares its even and its odd terms."""
    points = (dot(line, 0, 0, 1, F),)
    for i in tl.static_range(1, 5, 2):
        even, odd = dot(line, i, 0, 2, F), dot(line, i, 1, 2, F)
        points += (even + odd, even - odd)
    return points + (dot(line, 5, 0, 1, F),)


@triton.jit
def transformed(tile: tl.tuple, LINE: tl.constexpr, SPAN: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    """`LINE` along each axis of a tile of `SPAN` or `SPAN` x `SPAN` values."""
    if len(tile) == SPAN:
        return LINE(tile, F)
    else:
        rows, columns, result = (), (), ()
        for i in tl.static_range(SPAN):
            rows += (LINE(tile[i * SPAN : (i + 1) * SPAN], F),)
        for j in tl.static_range(len(F.matrix)):
            column = ()
            for i in tl.static_range(SPAN):
                column += (rows[i][j],)
            columns += (LINE(column, F),)
        for i in tl.static_range(len(F.matrix)):
            for j in tl.static_range(len(F.matrix)):
                result += (columns[j][i],)
        return result


@triton.jit
def _load_pixels(x: tl.tuple, prologue: tl.tuple, corner: tl.tuple, extent: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """A box of pixels through the prologue, if there is one, with zeros outside the image."""
    first, tile = vector_address(x, corner), ()
    for i in tl.static_range(tl.constexpr(F.shape[0])):
        in_d = (corner[2] + i).to(tl.uint32) < extent[0].to(tl.uint32)
        for j in tl.static_range(tl.constexpr(F.shape[1])):
            in_h = in_d & ((corner[3] + j).to(tl.uint32) < extent[1].to(tl.uint32))
            for k in tl.static_range(tl.constexpr(F.shape[2])):
                inside = in_h & ((corner[4] + k).to(tl.uint32) < extent[2].to(tl.uint32))
                step = (i * x.strides[2] + j * x.strides[3] + k * x.strides[4]) * x.unit
                value = tl.load(first + step, inside, 0).to(tl.float32)
                if prologue is not None:
                    value = tl.where(inside, evaluate(prologue, value, corner[:2], None, ()), 0.0)
                tile += (value,)
    return tile


@triton.jit
def zeros(COUNT: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    tile = ()
    for _ in tl.static_range(COUNT):
        tile += (tl.zeros((tl.constexpr(F.rows), tl.constexpr(F.vector)), tl.float32),)
    return tile


@triton.jit
def plus(tile: tl.tuple, factor: tl.tensor, other: tl.tuple) -> tl.tuple:
    total = ()
    for i in tl.static_range(len(tile)):
        total += (tile[i] + factor * other[i],)
    return total


@triton.jit
def _block_to_points(
    x: tl.tuple,
    prologue: tl.tuple,
    v: tl.tuple,
    tiles: tl.tuple,
    sample: tl.tensor,
    block: tl.tensor,
    factors: tl.tuple,
    F: tl.constexpr,
) -> tl.tensor:
    """Returns the largest finite magnitude that it scaled by the `factors`."""
    c, d, h, w, exists = locate(block if F.outer is None else block // POINTS, tiles, F)
    front, top, left = (
        d * F.steps[0] - tiles.before[0],
        h * F.steps[1] - tiles.before[1],
        w * F.steps[2] - tiles.before[2],
    )
    if F.outer is None:
        plane = 0
        tile = _load_pixels(x, prologue, (sample, c, front, top, left), tiles.extent, F)
    else:
        plane = block % POINTS
        tile = zeros(F.shape[1] * F.shape[2], F)
        for i in range(len(F.outer[0])):
            factor = outer_entry(plane, i, F)
            if factor != 0:
                tile = plus(tile, factor, _load_pixels(x, prologue, (sample, c, front + i, top, left), tiles.extent, F))

    scaled, largest = (), tl.zeros_like(tile[0])
    for i in tl.static_range(len(tile)):
        value = tile[i]
        largest = larger_finite(largest, value)
        for j in tl.static_range(len(factors)):
            value *= factors[j]
        scaled += (value,)
    points = transformed(scaled, _into_points, len(F.matrix[0]), F)
    first = vector_address(v, (sample, c, d, h, w, plane * len(points)))
    for i in tl.static_range(len(points)):
        tl.store(first + i * v.strides[5] * v.unit, points[i].to(tl.float16), exists)
    return largest


@triton.jit
def winograd_filter(
    x: Vectors, v: Vectors, tiles: Tiles, exponents: tl.tensor, blocks: tl.tensor, F: tl.constexpr, PDL: tl.constexpr
) -> None:
    """The samples are the filter's output channels, and each has `blocks` blocks."""
    sample, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    pdl_wait(PDL)
    _block_to_points(x, None, v, tiles, sample, block, factors_of(F.shift - tl.load(exponents + sample)), F)


@triton.jit
def winograd_input(
    x: Vectors,
    prologue: PrologueParams | None,
    v: Vectors,
    tiles: Tiles,
    exponents: tl.tensor,
    blocks: tl.tensor,
    F: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Scales by each sample's guess, and raises its bound to any value beyond that."""
    sample, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    pdl_wait(PDL)
    guess = tl.load(exponents + 2 * sample)
    found = exponent_of(tl.max(_block_to_points(x, prologue, v, tiles, sample, block, (two_to(F.shift - guess),), F)))
    if found > guess:
        tl.atomic_max(exponents + 2 * sample + 1, found, sem="relaxed")


@triton.jit
def winograd_input_again(
    x: Vectors,
    prologue: PrologueParams | None,
    v: Vectors,
    tiles: Tiles,
    exponents: tl.tensor,
    blocks: tl.tensor,
    programs: tl.tensor,
    F: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Redoes each sample whose guess was too low. That is rare, so a few `programs` share a sample's `blocks`."""
    sample, first = tl.program_id(0) // programs, tl.program_id(0) % programs
    pdl_wait(PDL)
    bound = tl.load(exponents + 2 * sample + 1)
    if bound != tl.load(exponents + 2 * sample):
        for block in range(first, blocks, programs):
            _block_to_points(x, prologue, v, tiles, sample, tl.cast(block, tl.int32), (two_to(F.shift - bound),), F)
