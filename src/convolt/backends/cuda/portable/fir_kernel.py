"""One filter over one channel, on the CUDA cores.

A warp's lanes are 32 neighbouring columns, so every load is coalesced and served by L1. A thread keeps `ROWS` outputs
of its column in registers and takes the filter a column at a time: T taps then need ROWS + T - 1 loads for ROWS * T
multiply-adds. A filter of one row is `FOLDED`: the signal and the filter are both read as rows of 32, which gives the
same reuse to taps that are 32 apart. No tap is ever multiplied by padding.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

LANES = tl.constexpr(32)
WARPS = tl.constexpr(4)
ROWS = tl.constexpr(8)


class Axis(NamedTuple):
    size: Any
    out: Any
    taps: Any
    before: Any
    x_stride: Any
    w_stride: Any
    y_stride: Any


class Column(NamedTuple):
    """A column of the input beside a column of the filter. Row i of it is at `position` + i * PITCH of `size`."""

    x: Any
    x_step: Any
    w: Any
    w_step: Any
    position: Any
    size: Any
    real: Any  # false for the lanes whose whole column is padding


@triton.jit
def _zeros(like: tl.tensor) -> tl.tuple:
    acc = ()
    for _ in tl.static_range(ROWS):
        acc = acc + (tl.zeros((LANES * WARPS,), like.dtype.element_ty),)
    return acc


@triton.jit
def _add_taps(
    acc: tl.tuple, column: Column, tap: tl.tensor, TAPS: tl.constexpr, PITCH: tl.constexpr, EDGE: tl.constexpr
) -> tl.tuple:
    """Add the products of `TAPS` rows of the filter's column, from `tap` on."""
    x, w = column.x + tap * column.x_step, column.w + tap * column.w_step
    values, real, weights, updated = (), (), (), ()
    for j in tl.static_range(ROWS + TAPS - 1):
        if EDGE:
            position = column.position + (tap + j) * PITCH
            real = real + (column.real & (position.to(tl.uint32) < column.size.to(tl.uint32)),)
            values = values + (tl.load(x + j * column.x_step, real[j]),)
        else:
            values = values + (tl.load(x + j * column.x_step),)
    for t in tl.static_range(TAPS):
        weights = weights + (tl.load(w + t * column.w_step),)
    for i in tl.static_range(ROWS):
        total = acc[i]
        for t in tl.static_range(TAPS):
            added = total + values[i + t] * weights[t]
            total = tl.where(real[i + t], added, total) if EDGE else added
        updated = updated + (total,)
    return updated


@triton.jit
def _add_column(acc: tl.tuple, column: Column, taps: tl.tensor, PITCH: tl.constexpr, EDGE: tl.constexpr) -> tl.tuple:
    """Each column has a subtotal, which keeps the rounding error of a long sum small."""
    subtotal, tap = _zeros(column.w), taps * 0
    for chunk in tl.static_range(7, 0, -2):  # filters are mostly of odd sizes
        while tap + chunk <= taps:
            subtotal = _add_taps(subtotal, column, tap, chunk, PITCH, EDGE)
            tap += chunk
    updated = ()
    for i in tl.static_range(ROWS):
        updated = updated + (acc[i] + subtotal[i],)
    return updated


@triton.jit
def _window_sums(
    x: tl.tensor, w: tl.tensor, axes: tl.tuple, place: tl.tuple, FOLDED: tl.constexpr, EDGE: tl.constexpr
) -> tl.tuple:
    deep, high, wide = axes
    front, top, left = place[0] - deep.before, place[1] - high.before, place[2] - wide.before
    acc = _zeros(w)
    for t in range(tl.maximum(-front, 0), tl.minimum(deep.size - front, deep.taps)):
        corner, plane = x + (front + t) * deep.x_stride + top * high.x_stride + left, w + t * deep.w_stride
        for s in range(tl.minimum(wide.taps, LANES) if FOLDED else wide.taps):
            weights = plane + s * wide.w_stride
            if FOLDED:
                real = (top >= 0) & (top < high.size)
                column = Column(corner + s, LANES, weights, LANES * wide.w_stride, left + s, wide.size, real)
                acc = _add_column(acc, column, tl.cdiv(wide.taps - s, LANES), LANES, EDGE)
            else:
                real = (left + s >= 0) & (left + s < wide.size)
                column = Column(corner + s, high.x_stride, weights, high.w_stride, top, high.size, real)
                acc = _add_column(acc, column, high.taps, 1, EDGE)
    return acc


@triton.jit
def _inside(axis: Axis, first: tl.tensor, count: tl.constexpr) -> tl.tensor:
    return (first >= axis.before) & (first - axis.before + count + axis.taps - 1 <= axis.size)


@triton.jit
def fir(
    x: tl.tensor, w: tl.tensor, y: tl.tensor, axes: tl.tuple, batch_strides: tl.tuple, FOLDED: tl.constexpr
) -> None:
    """A block writes 32 x 32 outputs of a plane or, if `FOLDED`, 1,024 of a row."""
    deep, high, wide = axes
    BLOCK_H: tl.constexpr = 1 if FOLDED else WARPS * ROWS
    BLOCK_W: tl.constexpr = LANES * WARPS * ROWS // BLOCK_H
    across, down = tl.cdiv(wide.out, BLOCK_W), tl.cdiv(high.out, BLOCK_H)
    band, plane = tl.program_id(0) // across, tl.program_id(0) // across // down
    n, d, top, left = plane // deep.out, plane % deep.out, band % down * BLOCK_H, tl.program_id(0) % across * BLOCK_W
    lane, warp = tl.arange(0, LANES * WARPS) % LANES, tl.arange(0, LANES * WARPS) // LANES
    row = top + warp * (0 if FOLDED else ROWS)
    column = left + lane + warp * (ROWS * LANES if FOLDED else 0)
    x += n * batch_strides[0]
    if _inside(high, top, BLOCK_H) & _inside(wide, left, BLOCK_W):
        acc = _window_sums(x, w, axes, (d, row, column), FOLDED, False)
    else:
        acc = _window_sums(x, w, axes, (d, row, column), FOLDED, True)
    y += n * batch_strides[1] + d * deep.y_stride
    for i in tl.static_range(ROWS):
        at_row, at_column = row + (0 if FOLDED else i), column + (i * LANES if FOLDED else 0)
        tl.store(y + at_row * high.y_stride + at_column, acc[i], (at_row < high.out) & (at_column < wide.out))
