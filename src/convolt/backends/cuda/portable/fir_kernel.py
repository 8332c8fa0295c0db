"""One filter over one channel, on the CUDA cores.

A warp's lanes are 32 neighbouring columns, so every load is coalesced and served by L1. A thread keeps `ROWS` outputs
of its column in registers and takes the filter a column at a time: T taps then need ROWS + T - 1 loads for ROWS * T
multiply-adds. No tap is ever multiplied by padding.

That is the `WALK` "columns". A filter of one row is "folded": the signal and the filter are both read as rows of 32,
which gives the same reuse to taps that are 32 apart. One too short for that goes "along" its taps, with no reuse.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

LANES = tl.constexpr(32)
WARPS = tl.constexpr(4)


class Axis(NamedTuple):
    size: Any
    out: Any
    taps: Any
    before: Any
    x_stride: Any
    w_stride: Any
    y_stride: Any


class Column(NamedTuple):
    """A column of the input beside a column of the filter. It starts at `position` of an axis of `size`."""

    x: Any
    x_step: Any
    w: Any
    w_step: Any
    position: Any
    size: Any
    real: Any  # false for the lanes whose whole column is padding


@triton.jit
def _zeros(like: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    acc = ()
    for _ in tl.static_range(ROWS):
        acc = acc + (tl.zeros((LANES * WARPS,), like.dtype.element_ty),)
    return acc


@triton.jit
def _add_taps(
    acc: tl.tuple,
    column: Column,
    tap: tl.tensor,
    TAPS: tl.constexpr,
    WALK: tl.constexpr,
    ROWS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:
    """Add the products of `TAPS` taps from `tap` on. Output i meets tap t in value i * APART + t."""
    PITCH: tl.constexpr = LANES if WALK == "folded" else 1
    APART: tl.constexpr = TAPS if WALK == "along" else 1
    x, w = column.x + tap * column.x_step, column.w + tap * column.w_step
    values, real, weights, updated = (), (), (), ()
    for j in tl.static_range((ROWS - 1) * APART + TAPS):
        steps = j // TAPS * LANES + j % TAPS if WALK == "along" else j
        if EDGE:
            position = column.position + (tap + steps) * PITCH
            real = real + (column.real & (position.to(tl.uint32) < column.size.to(tl.uint32)),)
            values = values + (tl.load(x + steps * column.x_step, real[j]),)
        else:
            values = values + (tl.load(x + steps * column.x_step),)
    for t in tl.static_range(TAPS):
        weights = weights + (tl.load(w + t * column.w_step),)
    for i in tl.static_range(ROWS):
        total = acc[i]
        for t in tl.static_range(TAPS):
            added = total + values[i * APART + t] * weights[t]
            total = tl.where(real[i * APART + t], added, total) if EDGE else added
        updated = updated + (total,)
    return updated


@triton.jit
def _add_column(
    acc: tl.tuple, column: Column, taps: tl.tensor, WALK: tl.constexpr, ROWS: tl.constexpr, EDGE: tl.constexpr
) -> tl.tuple:
    """Each column has a subtotal, which keeps the rounding error of a long sum small."""
    subtotal, tap = _zeros(column.w, ROWS), taps * 0
    for chunk in tl.static_range(7, 0, -2):  # filters are mostly of odd sizes
        while tap + chunk <= taps:
            subtotal = _add_taps(subtotal, column, tap, chunk, WALK, ROWS, EDGE)
            tap += chunk
    updated = ()
    for i in tl.static_range(ROWS):
        updated = updated + (acc[i] + subtotal[i],)
    return updated


@triton.jit
def _window_sums(
    x: tl.tensor,
    w: tl.tensor,
    axes: tl.tuple,
    place: tl.tuple,
    WALK: tl.constexpr,
    ROWS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:
    deep, high, wide = axes
    front, top, left = place[0] - deep.before, place[1] - high.before, place[2] - wide.before
    acc, real_row = _zeros(w, ROWS), (top >= 0) & (top < high.size)
    for t in range(tl.maximum(-front, 0), tl.minimum(deep.size - front, deep.taps)):
        corner, plane = x + (front + t) * deep.x_stride + top * high.x_stride + left, w + t * deep.w_stride
        if WALK == "along":
            column = Column(corner, 1, plane, wide.w_stride, left, wide.size, real_row)
            acc = _add_column(acc, column, wide.taps, WALK, ROWS, EDGE)
        elif WALK == "folded":
            for s in range(tl.minimum(wide.taps, LANES)):
                weights = plane + s * wide.w_stride
                column = Column(corner + s, LANES, weights, LANES * wide.w_stride, left + s, wide.size, real_row)
                acc = _add_column(acc, column, tl.cdiv(wide.taps - s, LANES), WALK, ROWS, EDGE)
        else:
            for s in range(wide.taps):
                real = (left + s >= 0) & (left + s < wide.size)
                column = Column(
                    corner + s, high.x_stride, plane + s * wide.w_stride, high.w_stride, top, high.size, real
                )
                acc = _add_column(acc, column, high.taps, WALK, ROWS, EDGE)
    return acc


@triton.jit
def _inside(axis: Axis, first: tl.tensor, count: tl.constexpr) -> tl.tensor:
    return (first >= axis.before) & (first - axis.before + count + axis.taps - 1 <= axis.size)


@triton.jit
def fir(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    axes: tl.tuple,
    batch_strides: tl.tuple,
    WALK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A block writes 32 columns of a plane or, for a filter of one row, as many outputs of one row."""
    ONE_ROW: tl.constexpr = WALK != "columns"
    deep, high, wide = axes
    BLOCK_H: tl.constexpr = 1 if ONE_ROW else WARPS * ROWS
    BLOCK_W: tl.constexpr = LANES * WARPS * ROWS // BLOCK_H
    across, down = tl.cdiv(wide.out, BLOCK_W), tl.cdiv(high.out, BLOCK_H)
    band, plane = tl.program_id(0) // across, tl.program_id(0) // across // down
    n, d, top, left = plane // deep.out, plane % deep.out, band % down * BLOCK_H, tl.program_id(0) % across * BLOCK_W
    lane, warp = tl.arange(0, LANES * WARPS) % LANES, tl.arange(0, LANES * WARPS) // LANES
    row = top + warp * (0 if ONE_ROW else ROWS)
    column = left + lane + warp * (ROWS * LANES if ONE_ROW else 0)
    x += n * batch_strides[0]
    if _inside(high, top, BLOCK_H) & _inside(wide, left, BLOCK_W):
        acc = _window_sums(x, w, axes, (d, row, column), WALK, ROWS, False)
    else:
        acc = _window_sums(x, w, axes, (d, row, column), WALK, ROWS, True)
    y += n * batch_strides[1] + d * deep.y_stride
    for i in tl.static_range(ROWS):
        at_row, at_column = row + (0 if ONE_ROW else i), column + (i * LANES if ONE_ROW else 0)
        tl.store(y + at_row * high.y_stride + at_column, acc[i], (at_row < high.out) & (at_column < wide.out))
