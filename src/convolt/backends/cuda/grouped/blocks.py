"""How a block takes its share of the work.

It keeps one slab of groups and steps through bands of rows, whose copies run ahead of the arithmetic. Issuing those
copies takes about as long as the products do, so some warps can be set aside for it.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.integers import Divisor, divide
from .staging import Item, Side, move

RESERVED = tl.constexpr(128)  # bytes at the start of shared memory


class Share(NamedTuple):
    """A kernel argument: how the work is dealt out.

    The `units` are cut into `slabs`. For each, `workers` blocks take turns at the `items`, which are `bands` in each
    image. A band has `down` x `across` patches, and an image has `rows` of them. A stage takes `stage` bytes, and
    each of the two tiles of results takes `result`.
    """

    units: int
    slabs: Divisor
    workers: int
    items: int
    bands: Divisor
    down: int
    across: Divisor
    rows: int
    stage: int
    result: int


class Warp(NamedTuple):
    """`unit` is counted within the slab; `idle` if the last slab has fewer. `mover` counts the threads that copy."""

    worker: Any
    steps: Any
    slab: Any
    member: Any
    unit: Any
    part: Any
    idle: Any
    mover: Any


@gluon.jit
def assigned(share: Share, P: tl.constexpr) -> Warp:
    worker, slab = divide(tl.program_id(0), share.slabs)
    warp = ptx.warp_id()
    steps, unit = tl.cdiv(share.items - worker, share.workers), warp // P.parts % P.units
    idle, mover = slab * P.units + unit >= share.units, ptx.thread_id() - (32 * P.multipliers if P.movers else 0)
    return Warp(worker, steps, slab, warp // (P.parts * P.units), unit, warp % P.parts, idle, mover)


@gluon.jit
def item_of(share: Share, me: Warp, index: tl.tensor) -> Item:
    image, band = divide(index, share.bands)
    return Item(me.slab, image, band)


@gluon.jit
def _fetch(x: Side, y: Side, stage: tl.tensor, share: Share, me: Warp, index: tl.tensor, P: tl.constexpr) -> None:
    if index < share.items:
        move(x, stage, item_of(share, me, index), me.mover, True, P.source)
        if P.weight:
            move(y, stage + y.offset, item_of(share, me, index), me.mover, True, P.dense)
    ptx.effect("cp.async.commit_group;")


@gluon.jit
def prefetch(x: Side, y: Side, shared: tl.tensor, share: Share, me: Warp, P: tl.constexpr) -> None:
    for early in range(P.stages - 1):
        _fetch(x, y, shared + early * share.stage, share, me, me.worker + early * share.workers, P)


@gluon.jit
def _exchange(x: Side, y: Side, shared: tl.tensor, share: Share, me: Warp, step: tl.tensor, P: tl.constexpr) -> None:
    """The block meets once a step's tiles are in. The step before has then freed its stage, and finished its result."""
    ptx.copies_wait(P.stages - 2)
    ptx.sync(0, P.threads)
    ahead = step + (P.stages - 1)
    _fetch(x, y, shared + ahead % P.stages * share.stage, share, me, me.worker + ahead * share.workers, P)
    if not P.weight and step > 0:
        done = item_of(share, me, me.worker + (step - 1) * share.workers)
        move(y, shared + y.offset + (step - 1) % 2 * share.result, done, me.mover, False, P.dense)


@gluon.jit
def supply(x: Side, y: Side, shared: tl.tensor, share: Share, me: Warp, P: tl.constexpr) -> None:
    """All that a mover does."""
    prefetch(x, y, shared, share, me, P)
    if not P.weight:  # where the filter arrives: racecheck misreads all that follows a barrier which movers skip
        ptx.sync(0, P.threads)
    for step in range(me.steps + 1):
        _exchange(x, y, shared, share, me, step, P)


@gluon.jit
def meet(x: Side, y: Side, shared: tl.tensor, share: Share, me: Warp, step: tl.tensor, P: tl.constexpr) -> None:
    if P.movers:
        ptx.sync(0, P.threads)
    else:
        _exchange(x, y, shared, share, me, step, P)


@gluon.jit
def patch_count(share: Share, me: Warp, item: Item, step: tl.tensor) -> tl.tensor:
    rows = tl.minimum(share.down, share.rows - item.band * share.down)
    return tl.where(me.idle | (step == me.steps), 0, rows * share.across.size)
