"""The one main loop of GEMM and of the three passes of convolution.

A block stays on its multiprocessor and takes tile after tile. Producer warps copy both operands by TMA into a
ring of stages; one to three consumer warpgroups multiply them, each on rows of its own, and store their sums while
the ring fills for the next tile. Two blocks may form a cluster that shares each copy of the second operand.

A client supplies three functions. FIND(work, spot, P) gives a tile: a tuple whose sum takes `steps` stages, of which
the first `whole` are full and the rest `tail` deep. LOAD(work, tile, first, last, maps, ring, loader, P) fills
a range of those stages. PLACE is as in `drain`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.epilogue import Strided
from ..common.integers import divide
from . import ring as rings
from .drain import Crew, Drain, Target, Where, drain, prefetch_epilogue, store_nan_flag
from .operands import STEP, Operand
from .ring import Ring, advanced, await_full, begin, claim, descriptor_address, init_ring, open_ring
from .tally import blank, enter, part_of


@dataclass(frozen=True)
class Pipe:
    """Each consumer has `tiles` x 64 rows. Each operand comes in `pieces` that add up to it.

    With `promotes`, each stage's product is added to the sums by an ordinary, rounded addition: tensor cores
    truncate theirs, and keep only 14 bits for float8. `arriving` is what one piece's copies bring to a stage.
    """

    a: Operand
    b: Operand
    consumers: int
    tiles: int
    columns: int
    stages: int
    tail: int
    arriving: int
    drain: Drain
    cluster: int = 1
    pieces: int = 1
    promotes: bool = False
    producers: int = 1
    pdl_early: bool = True

    @property
    def rows(self) -> int:
        return 64 * self.tiles * self.consumers

    @property
    def depth(self) -> int:
        """wgmmas along the summed axis in a stage."""
        return len(self.a.steps)

    @property
    def elements(self) -> int:
        """Of the summed axis in a stage."""
        return self.depth * STEP // self.a.itemsize

    @property
    def piece_bytes(self) -> int:
        return self.a.nbytes + self.b.nbytes

    @property
    def stage_bytes(self) -> int:
        return self.pieces * self.piece_bytes

    @property
    def staging(self) -> int:
        return rings.HEADER + self.stages * self.stage_bytes

    @property
    def shared(self) -> int:
        return self.staging + self.consumers * self.drain.nbytes

    @property
    def roles(self) -> rings.Roles:
        return rings.ROLES[self.consumers]

    @property
    def products(self) -> int:
        return self.pieces * (self.pieces + 1) // 2

    def offset(self, operand: int, index: int, depth: int) -> int:
        """Where the `index`th wgmma of a stage finds an operand, over 16. The smallest products come first."""
        pairs = [(i, rank - i) for rank in reversed(range(self.pieces)) for i in range(rank + 1)]
        start = pairs[index // depth][operand] * self.piece_bytes + operand * self.a.nbytes
        return (start + (self.a, self.b)[operand].steps[index % depth]) // 16


class Order(NamedTuple):
    """A kernel argument: `count` items of (batch, rows, columns), in bands of columns so that the cache serves both
    operands. Items of a batch from `banded` on are in the `narrow` last band, which starts at column `rest`."""

    count: int
    per_batch: Any
    row_tiles: Any
    band: Any
    narrow: Any
    banded: int
    rest: int
    splits: "Splits | None"
    turns: Any = None  # the `tally.Turns` of a kernel that takes statistics


class Splits(NamedTuple):
    """The items repeat for each part of the sums, `steps` stages long, whose results lie `pitch` elements apart."""

    items: Any
    steps: int
    pitch: int


class Spot(NamedTuple):
    """An item: its batch index, its first row and column, and the first row of its cluster."""

    batch: Any
    row: Any
    column: Any
    cluster_row: Any


class Loader(NamedTuple):
    """A producer warp: which of them, its block's rank in the cluster, and whether this lane announces stages."""

    warp: Any
    rank: Any
    announces: Any


@gluon.jit
def _find(
    work: tl.tuple, order: Order, item: tl.tensor, rank: tl.tensor, P: tl.constexpr, FIND: tl.constexpr
) -> tl.tuple:
    """An item's tile, which part of the sum it is, and that part's stages."""
    split = 0
    if order.splits is not None:
        split, item = divide(item, order.splits.items)
    batch, item = divide(item, order.per_batch)
    if item < order.banded:
        rest, column = divide(item, order.band)
        band, row = divide(rest, order.row_tiles)
        column += band * order.band.size
    else:
        row, column = divide(item - order.banded, order.narrow)
        column += order.rest
    row *= P.cluster * P.rows
    tile = FIND(work, Spot(batch, row + rank * P.rows, column * P.columns, row), P)
    first, last = split, tile.steps
    if order.splits is not None:
        first = split * order.splits.steps
        last = tl.minimum(first + order.splits.steps, last)
    return tile, split, first, last


@gluon.jit
def next_stage(ring: Ring, loader: Loader, P: tl.constexpr) -> tl.tuple:
    """For LOAD: the address of an empty stage, the barrier for its copies, and the ring after it."""
    barrier = claim(ring, P.pieces * P.arriving, loader.announces)
    return ring.stages + ring.index * P.stage_bytes, barrier, advanced(ring, P.stages)


@gluon.jit
def _start(sums: tl.tuple, ring: Ring, crew: Crew, keep: tl.tensor, DEPTH: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """Issue one stage's products."""
    b = descriptor_address(ring.stages) + ring.index * (P.stage_bytes // 16)
    a = b + crew.consumer * (P.tiles * P.a.tile_stride // 16)
    sums = ptx.wgmma_fence(sums)
    for i in tl.static_range(P.products * DEPTH):
        issued = ()
        for m in tl.static_range(tl.constexpr(P.tiles)):
            left = a + (P.offset(0, i, DEPTH) + m * P.a.tile_stride // 16)
            mine = ptx.part(sums, m * P.columns // 2, P.columns // 2)
            issued = issued + ptx.wgmma(mine, left, b + P.offset(1, i, DEPTH), keep if i == 0 else True, P)
        sums = issued
    ptx.effect("wgmma.commit_group.sync.aligned;")
    return sums


@gluon.jit
def _multiply(state: tl.tuple, count: tl.tensor, crew: Crew, DEPTH: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """`held` is the barrier of the stage whose products may still be running, or 0 at a tile's start."""
    sums, scratch, ring, held = state
    for _ in range(count):
        empty = await_full(ring)
        if P.promotes:
            scratch = ptx.wgmma_wait(_start(scratch, ring, crew, False, DEPTH, P), 0)
            ptx.barrier_arrive(empty, crew.lane, P.cluster)
            sums = ptx.added(sums, scratch)
        else:
            sums = ptx.wgmma_wait(_start(sums, ring, crew, held != 0, DEPTH, P), 1)
            ptx.barrier_arrive(held, tl.where(held != 0, crew.lane, 32), P.cluster)
            held = empty
        ring = advanced(ring, P.stages)
    return sums, scratch, ring, held


@gluon.jit
def pipeline(
    maps: tl.tuple,
    work: tl.tuple,
    order: Order,
    out: Target,
    P: tl.constexpr,
    FIND: tl.constexpr,
    LOAD: tl.constexpr,
    PLACE: tl.constexpr,
) -> None:
    """`maps` holds those of a and b for each piece, then the result's if it leaves by TMA."""
    maps = ptx.tensor_maps(maps)
    base, warp, lane = ptx.shared_base(), ptx.warp_id(), ptx.thread_id() & 31
    if warp == 0:
        init_ring(base + 16, P.stages, 4 * P.consumers * P.cluster)
    begin(maps, warp, P.cluster, P.roles.warps, P.pdl_early)
    ring = open_ring(base + 16, base + P.staging - P.stages * P.stage_bytes)
    rank, first, stride = tl.program_id(0) % P.cluster, tl.program_id(0) // P.cluster, tl.num_programs(0) // P.cluster
    if warp < 4 * P.consumers:
        ptx.set_registers(P.roles.consumer)
        crew = Crew(warp >> 2, warp & 3, lane, base + P.staging + (warp >> 2) * P.drain.nbytes)
        COUNT: tl.constexpr = P.tiles * P.columns // 2
        sums, scratch, nan_probe = ptx.filled(COUNT, 0.0), ptx.filled(COUNT if P.promotes else 1, 0.0), 0.0
        tally = blank(P.columns, P)
        for item in range(first, order.count, stride):
            tile, split, start, stop = _find(work, order, item, rank, P, FIND)
            prefetch_epilogue(out, ptx.named(Where, work, tile, crew.consumer * P.tiles * 64), crew, P, PLACE)
            # Sums that start afresh leave their registers to the epilogue as they are stored.
            state = ptx.filled(COUNT, 0.0) if P.promotes or not P.drain.plain else sums, scratch, ring, base * 0
            if P.tail < P.depth:
                state = _multiply(state, tl.minimum(tile.whole, stop) - start, crew, P.depth, P)
                start = tl.maximum(start, tile.whole)
            state = _multiply(state, stop - start, crew, P.tail, P)
            sums, scratch, ring, held = state
            if not P.promotes:
                sums = ptx.wgmma_wait(sums, 0)
                ptx.barrier_arrive(held, lane, P.cluster)
            if out.flags is not None:
                nan_probe += ptx.total(sums)
            pointer = out.result.pointer
            if order.splits is not None:
                pointer += split * order.splits.pitch
            for m in tl.static_range(tl.constexpr(P.tiles)):
                tally = drain(
                    ptx.part(sums, m * P.columns // 2, P.columns // 2),
                    tally,
                    ptx.named(Target, ptx.named(Strided, pointer, out.result.strides), out.epilogue, out.flags),
                    maps[len(maps) - 1],
                    ptx.named(Where, work, tile, (crew.consumer * P.tiles + m) * 64),
                    crew,
                    m,
                    P,
                    PLACE,
                )
            if P.drain.tallies:
                part, ends = part_of(order.turns, item)
                if ends:
                    entry = (part * P.cluster + rank) * P.consumers + crew.consumer
                    enter(tally, order.turns.ledger, entry, ptx.named(Where, work, tile, 0), crew, P.columns, P, PLACE)
                    tally = blank(P.columns, P)
        store_nan_flag(out, nan_probe, crew, P.consumers)
        if P.drain.bulk:
            ptx.stores_wait(0)
    else:
        ptx.set_registers(P.roles.producer)
        if warp < 4 * P.consumers + P.producers:
            loader = Loader(warp & 3, rank, ptx.thread_id() == 128 * P.consumers)
            for item in range(first, order.count, stride):
                tile, _, start, stop = _find(work, order, item, rank, P, FIND)
                ring = LOAD(work, tile, start, stop, maps, ring, loader, P)
            if P.cluster > 1:  # the other block must be done with this one's barriers before it leaves
                for _stage in range(P.stages):
                    ptx.barrier_wait(ring.barriers + 16 * ring.index + 8, ring.parity ^ 1)
                    ring = advanced(ring, P.stages)


@gluon.jit
def load_matrix(
    tensor: tl.tensor,
    outer: tl.tuple,
    side: tl.tensor,
    depth: tl.tensor,
    to: tl.tensor,
    barrier: tl.tensor,
    rank: tl.tensor,
    P: tl.constexpr,
    SECOND: tl.constexpr,
) -> None:
    """One stage of an operand whose map is (*outer, side, depth), or (*outer, depth, side) if it is transposed.

    Each block of a cluster copies its part of the `SECOND` operand to all of them. See `clients.matrix_map`.
    """
    LAYOUT: tl.constexpr = P.b if SECOND else P.a
    EXTENT: tl.constexpr = P.columns if SECOND else P.rows
    BLOCKS: tl.constexpr = P.cluster if SECOND else 1
    if LAYOUT.transposed:
        PART: tl.constexpr = LAYOUT.slab_stride // LAYOUT.width // BLOCKS
        for i in tl.static_range((EXTENT + LAYOUT.slab - 1) // LAYOUT.slab):
            at = outer + (depth + rank * PART, side + i * LAYOUT.slab)
            ptx.tma_load(tensor, at, to + i * LAYOUT.slab_stride + rank * (PART * LAYOUT.width), barrier, (), BLOCKS)
    else:
        BOXES: tl.constexpr = (EXTENT + 255) // 256
        PART: tl.constexpr = EXTENT // BOXES // BLOCKS
        for i in tl.static_range(BOXES):
            row = (i * BLOCKS + rank) * PART
            ptx.tma_load(tensor, outer + (side + row, depth), to + row * LAYOUT.width, barrier, (), BLOCKS)
