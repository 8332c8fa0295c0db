"""The passes around cuFFT in overlap-save: cutting blocks out, multiplying spectra, and joining the kept parts.

A block takes one dense tile, of rows of a plane or of a spectrum's bins. Each element is read and written once, so
nothing is reused but the filter's spectrum, which all blocks read from L2.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Axis(NamedTuple):
    """Element p of block j is element `origin` + j * `step` + p of the array, if `low` <= p < `high`."""

    size: Any
    length: Any
    blocks: Any
    origin: Any
    step: Any
    low: Any
    high: Any


@triton.jit
def _place(axis: Axis, block: tl.tensor, p: tl.tensor) -> tl.tuple:
    at = axis.origin + block.to(tl.int64) * axis.step + p
    return at, (p >= axis.low) & (p < axis.high) & (at >= 0) & (at < axis.size)


@triton.jit
def move_blocks(
    array: tl.tensor,
    blocks: tl.tensor,
    flag: tl.tensor,
    axes: tl.tuple,
    BLOCK_H: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """Copies a dense array into blocks, with zeros around it. Given a `flag`, copies back, and sets that to 1 if a
    value is not finite. A thread block moves a tile of one plane of one block, so only scalars are divided.
    """
    deep, high, wide = axes
    across, down = tl.cdiv(wide.length, BLOCK_W), tl.cdiv(high.length, BLOCK_H)
    band = tl.program_id(0) // across
    plane, block = band // down, band // down // deep.length
    h = band % down * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    w = tl.program_id(0) % across * BLOCK_W + tl.arange(0, BLOCK_W)[None, :]
    front, deep_real = _place(deep, block // wide.blocks // high.blocks, plane % deep.length)
    row, high_real = _place(high, block // wide.blocks % high.blocks, h)
    column, wide_real = _place(wide, block % wide.blocks, w)
    array += (front * high.size + row) * wide.size + column
    blocks += (plane.to(tl.int64) * high.length + h) * wide.length + w
    real = deep_real & high_real & wide_real
    if flag is None:
        tl.store(blocks, tl.load(array, real, 0), (h < high.length) & (w < wide.length))
    else:
        values = tl.load(blocks, real, 0)
        tl.store(array, values, real)
        if tl.max((values - values != 0).to(tl.int32)) > 0:
            tl.store(flag, 1)


@triton.jit
def multiply_spectra(
    spectra: tl.tensor, response: tl.tensor, flag: tl.tensor, bins: tl.tensor, points: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Each block's spectrum times the filter's, over the `points` that cuFFT does not divide by. Clears the flag."""
    pieces = tl.cdiv(bins, BLOCK)
    at = tl.program_id(0) % pieces * BLOCK + tl.arange(0, BLOCK)[:, None]
    parts, inside = 2 * at + tl.arange(0, 2)[None, :], at < bins
    spectra += tl.program_id(0) // pieces * 2 * bins + parts
    scale = 1 / points.to(spectra.dtype.element_ty)
    a, b = tl.split(tl.load(spectra, inside))
    c, d = tl.split(tl.load(response + parts, inside))
    tl.store(spectra, tl.join(a * c - b * d, a * d + b * c) * scale, inside)
    if tl.program_id(0) == 0:
        tl.store(flag, 0)
