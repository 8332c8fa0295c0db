"""The transform of F(4, 3) out of the points, with the epilogue. Threads hold tiles as in `transforms_kernel`.

A norm over channels needs all of a pixel's, and a thread has registers for only four channels of a tile. So a block
then takes whole tiles, stores their values as usual, and reads them back from L2 in another thread map, in which eight
lanes hold a pixel. The norm's results replace them before they have reached memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.epilogue import EpilogueParams, ExpressionParams, combine
from ..common.integers import divide
from ..common.pdl import pdl_wait
from .ranges_kernel import factors_of
from .transforms_kernel import OUTS, POINTS, Tiles, dot, locate, outer_entry, plus, transformed, zeros
from .vectors import Vectors, evaluate, operand, vector_address


class Norm(NamedTuple):
    """A block takes `tiles` whole tiles in `steps` of the form's rows. It then normalises `pixels` at a time, whose
    `channels` come in chunks of `width`."""

    channels: int
    tiles: int
    steps: int
    pixels: int
    width: int


@triton.jit
def _out_of_points(m: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """Even outputs take a pair's sum and odd ones its difference; the matrix has one column for each pair."""
    pairs = (m[0], m[1] + m[2], m[3] + m[4], m[5]), (m[0], m[1] - m[2], m[3] - m[4], m[5])
    outputs = ()
    for i in tl.static_range(OUTS):
        outputs += (dot(pairs[i % 2], i, 0, 1, F),)
    return outputs


@triton.jit
def _load_points(m: tl.tuple, index: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    first, tile = vector_address(m, index), ()
    for point in tl.static_range(COUNT):
        tile += (tl.load(first + point * m.strides[5] * m.unit).to(tl.float32),)
    return tile


@triton.jit
def _pixel(tile: tl.tuple, plane: tl.tensor, i: tl.tensor, extent: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """The (d, h, w) of a tile's `i`th output, and whether it exists. One that does not repeats one that does."""
    d = tile[0] * F.steps[0] + plane + i // (F.shape[1] * F.shape[2])
    h, w = tile[1] * F.steps[1] + i // F.shape[2] % F.shape[1], tile[2] * F.steps[2] + i % F.shape[2]
    at = tl.minimum(d, extent[0] - 1), tl.minimum(h, extent[1] - 1), tl.minimum(w, extent[2] - 1)
    return at, (d < extent[0]) & (h < extent[1]) & (w < extent[2])


@triton.jit
def _values(
    m: tl.tuple,
    tiles: tl.tuple,
    scales: tl.tuple,
    epilogue: tl.tuple,
    place: tl.tuple,
    DTYPE: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    """The indices, masks and rounded values of the outputs of one (sample, block of rows, plane).

    All are loaded before the caller's first store, which the compiler could not move a load past.
    """
    sample, block, plane = place
    c, d, h, w, exists = locate(block, tiles, F)
    high, low = factors_of(tl.load(scales[0] + 2 * sample + 1) + tl.load(scales[1] + c) + F.shift)
    if F.outer is None:
        tile = _load_points(
            m, (sample, c, d, h, w), POINTS if F.shape[0] * F.shape[1] * F.shape[2] == OUTS else POINTS**2
        )
    else:
        tile = zeros(POINTS**2, F)
        for i in range(POINTS):
            factor = outer_entry(plane, i, F)
            if factor != 0:
                tile = plus(tile, factor, _load_points(m, (sample, c, d, h, w, i * POINTS**2), POINTS**2))
    sums = transformed(tile, _out_of_points, POINTS, F)
    indices, masks, values = (), (), ()
    for i in tl.static_range(len(sums)):
        at, inside = _pixel((d, h, w), plane, i, tiles.extent, F)
        index = (sample, c) + at
        value = combine(
            sums[i] * high * low,
            epilogue,
            None if epilogue.bias is None else operand(epilogue.bias, index),
            None if epilogue.residual is None else operand(epilogue.residual, index),
        )
        indices, masks, values = indices + (index,), masks + (exists & inside,), values + (value.to(DTYPE),)
    return indices, masks, values


@triton.jit
def _normalise(
    source: tl.tuple,
    y: tl.tuple,
    expression: tl.tuple,
    sample: tl.tensor,
    at: tl.tuple,
    exists: tl.tensor,
    N: tl.constexpr,
) -> None:
    indices, reals, chunks = (), (), ()
    for first in tl.static_range(0, tl.constexpr(N.channels), tl.constexpr(N.width)):
        c = first + tl.arange(0, N.width)[None, :]
        indices, reals = indices + ((sample, c) + at,), reals + (c < N.channels,)
        chunks += (operand(source, (sample, c) + at, c < N.channels),)
    sums, results = (), ()
    for i in tl.static_range(len(expression.terms)):
        total = tl.where(reals[0], expression.terms[i]((chunks[0],) + sums)[0], 0.0)
        for j in tl.static_range(1, len(chunks)):
            total += tl.where(reals[j], expression.terms[i]((chunks[j],) + sums)[0], 0.0)
        sums += (tl.sum(total, 1, keep_dims=True),)
    shared = expression.per_pixel(sums)
    for j in tl.static_range(len(chunks)):
        results += (evaluate(expression, chunks[j], indices[j], reals[j], shared).to(y.pointer.dtype.element_ty),)
    for j in tl.static_range(len(chunks)):
        tl.store(vector_address(y, indices[j]), results[j], exists & reals[j])


@triton.jit
def winograd_output(
    m: Vectors,
    y: Vectors,
    tiles: Tiles,
    scales: tl.tuple,
    blocks: tl.tensor,
    epilogue: EpilogueParams,
    expression: ExpressionParams,
    F: tl.constexpr,
    N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The products back into pixels, by the `scales` of the samples and the filter. A sample has `blocks` blocks."""
    DTYPE: tl.constexpr = y.pointer.dtype.element_ty
    sample, block, plane = tl.program_id(0) // blocks, tl.program_id(0) % blocks, 0
    if F.outer is not None:
        block, plane = block // OUTS, block % OUTS
    pdl_wait(PDL)
    if N is None:
        indices, masks, values = _values(m, tiles, scales, epilogue, (sample, block, plane), DTYPE, F)
        results = ()
        for i in tl.static_range(len(values)):
            results += (evaluate(expression, values[i], indices[i], None, ()),)
        for i in tl.static_range(len(values)):
            if expression.skip is not None:
                tl.store(vector_address(expression.skip, indices[i]), values[i], masks[i])
            tl.store(vector_address(y, indices[i]), results[i], masks[i])
    else:
        kept = y if expression.skip is None else expression.skip
        for step in range(N.steps):
            place = sample, block * N.steps + step, plane
            indices, masks, values = _values(m, tiles, scales, epilogue, place, DTYPE, F)
            for i in tl.static_range(len(values)):
                tl.store(vector_address(kept, indices[i]), values[i], masks[i])
        tl.debug_barrier()  # for the other threads' values
        AREA: tl.constexpr = F.shape[0] * F.shape[1] * F.shape[2]
        count = divide(tiles.rows, tiles.vectors)[0]
        for first in range(0, N.tiles * AREA, N.pixels):
            pixel = first + tl.arange(0, N.pixels)[:, None]
            tile = block * N.tiles + pixel // AREA
            rest, w = divide(tl.minimum(tile, count - 1), tiles.along_w)
            at, inside = _pixel(divide(rest, tiles.along_h) + (w,), plane, pixel % AREA, tiles.extent, F)
            _normalise(kept, y, expression, sample, at, inside & (tile < count), N)
