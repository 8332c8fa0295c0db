"""The grouped kernels' tile scheduler and cp.async pipeline.

A block keeps one slab of groups and steps through bands of rows, whose copies run ahead of the arithmetic. Issuing
those copies takes about as long as the products do, so producer warps can be set aside for it. Each step has one
barrier, and one more step with no patches lets the last results out.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.integers import Divisor, divide
from .copy_kernel import TensorParams, TileCoord, copy_tile

RESERVED = tl.constexpr(128)  # bytes at the start of shared memory: `ptx.shared_base` takes 16, and tiles stay aligned


class TileScheduler(NamedTuple):
    """A kernel argument: which tiles each block takes."""

    units: int
    slabs: Divisor  # that the units are cut into
    workers: int  # blocks that take turns at the tiles of one slab
    tiles: int  # of a slab
    bands: Divisor  # tiles in an image
    down: int  # rows of patches in a band
    across: Divisor  # patches in a row
    rows: int  # of patches in an image
    stage: int  # bytes of a stage
    result: int  # bytes of each of the two tiles of results


class WarpContext(NamedTuple):
    worker: Any
    steps: Any
    slab: Any
    member: Any  # of its team; a producer's is past the team's end
    unit: Any  # within the slab
    part: Any
    idle: Any  # if the last slab has no such unit
    copy_thread: Any  # this thread's number among those that copy


@gluon.jit
def warp_context(sched: TileScheduler, P: tl.constexpr) -> WarpContext:
    worker, slab = divide(tl.program_id(0), sched.slabs)
    warp = ptx.warp_id()
    steps, unit = tl.cdiv(sched.tiles - worker, sched.workers), warp // P.parts % P.units
    idle = slab * P.units + unit >= sched.units
    copy_thread = ptx.thread_id() - (32 * P.consumers if P.producers else 0)
    return WarpContext(worker, steps, slab, warp // (P.parts * P.units), unit, warp % P.parts, idle, copy_thread)


@gluon.jit
def tile_coord(sched: TileScheduler, ctx: WarpContext, index: tl.tensor) -> TileCoord:
    image, band = divide(index, sched.bands)
    return TileCoord(ctx.slab, image, band)


@gluon.jit
def _fetch(
    x: TensorParams,
    y: TensorParams,
    stage: tl.tensor,
    sched: TileScheduler,
    ctx: WarpContext,
    index: tl.tensor,
    P: tl.constexpr,
) -> None:
    if index < sched.tiles:
        copy_tile(x, stage, tile_coord(sched, ctx, index), ctx.copy_thread, True, P.source)
        if P.wgrad:
            copy_tile(y, stage + y.offset, tile_coord(sched, ctx, index), ctx.copy_thread, True, P.dense)
    ptx.effect("cp.async.commit_group;")


@gluon.jit
def prologue(
    x: TensorParams, y: TensorParams, shared: tl.tensor, sched: TileScheduler, ctx: WarpContext, P: tl.constexpr
) -> None:
    for early in range(P.stages - 1):
        _fetch(x, y, shared + early * sched.stage, sched, ctx, ctx.worker + early * sched.workers, P)


@gluon.jit
def _advance(
    x: TensorParams,
    y: TensorParams,
    shared: tl.tensor,
    sched: TileScheduler,
    ctx: WarpContext,
    step: tl.tensor,
    P: tl.constexpr,
) -> None:
    """Wait for a step's tile, refill the stage of the step before, and copy that step's results out."""
    ptx.copies_wait(P.stages - 2)  # this thread's copies for the step have landed
    ptx.sync(0, P.threads)  # everyone's have; the step before has freed its stage and stored its results
    ahead = step + (P.stages - 1)
    _fetch(x, y, shared + ahead % P.stages * sched.stage, sched, ctx, ctx.worker + ahead * sched.workers, P)
    if not P.wgrad and step > 0:
        done = tile_coord(sched, ctx, ctx.worker + (step - 1) * sched.workers)
        copy_tile(y, shared + y.offset + (step - 1) % 2 * sched.result, done, ctx.copy_thread, False, P.dense)


@gluon.jit
def producer_loop(
    x: TensorParams, y: TensorParams, shared: tl.tensor, sched: TileScheduler, ctx: WarpContext, P: tl.constexpr
) -> None:
    prologue(x, y, shared, sched, ctx, P)
    if not P.wgrad:  # racecheck misreads all that follows a barrier which producers skip
        ptx.sync(0, P.threads)  # the consumers' filter is in shared memory
    for step in range(ctx.steps + 1):
        _advance(x, y, shared, sched, ctx, step, P)


@gluon.jit
def wait_for_tile(
    x: TensorParams,
    y: TensorParams,
    shared: tl.tensor,
    sched: TileScheduler,
    ctx: WarpContext,
    step: tl.tensor,
    P: tl.constexpr,
) -> None:
    if P.producers:
        ptx.sync(0, P.threads)  # the producers' barrier in `_advance`: the step's tile has landed
    else:
        _advance(x, y, shared, sched, ctx, step, P)


@gluon.jit
def patch_count(sched: TileScheduler, ctx: WarpContext, coord: TileCoord, step: tl.tensor) -> tl.tensor:
    rows = tl.minimum(sched.down, sched.rows - coord.band * sched.down)
    return tl.where(ctx.idle | (step == ctx.steps), 0, rows * sched.across.size)
