"""Direct convolution for thin layers: the filter stays in shared memory, and each input row is loaded once.

A warpgroup marches along one axis with a patch of the plane across it. The patch arrives with its halo, and the
taps within the plane are the same shared memory at shifted addresses. The taps along the march are extra columns
of one wide wgmma, so each plane feeds all the outputs that need it; then the oldest is stored and the rest move
down. Warpgroups are independent, with a ring each, so one stores while the others multiply.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ....problem import cdiv, round_up
from ..common import ptx
from ..common.integers import divide
from . import ring as rings
from .columns import Spots, land
from .drain import Crew, Drain, Target, Where, drain, store_nan_flag
from .operands import STEP, Operand
from .ring import Ring, advanced, await_full, begin, claim, descriptor_address, init_ring, open_ring
from .tally import Ledger, blank, enter

UNROLLED = 7  # taps along w


@dataclass(frozen=True)
class Halo:
    """`axes` names which of (batch, d, h) is the outer axis, the march and the patch's height; `taps` and
    `dilations` are along the last two and w. A warpgroup has `tiles` side by side, each `height` x 64 / `height`.

    A thread block serves `blocks` diagonal blocks of the filter, which start `channels` input channels apart, read
    `depth` wgmma steps of them and write `columns` each. Input rows are `width` bytes.
    """

    dtype: str
    itemsize: int
    axes: tuple[int, ...]
    taps: tuple[int, ...]
    dilations: tuple[int, ...]
    consumers: int
    height: int
    tiles: int
    blocks: int
    channels: int
    depth: int
    columns: int
    width: int
    drain: Drain
    stages: int = 2

    @property
    def run(self) -> int:
        return 64 // self.height

    @property
    def box(self) -> tuple[int, int]:
        """The patch with its halo."""
        sides = zip((self.height, self.tiles * self.run), self.taps[1:], self.dilations[1:])
        height, width = (side + (taps - 1) * dilation for side, taps, dilation in sides)
        return height, width

    @property
    def chunks(self) -> int:
        """The copies that bring a plane's channels."""
        return cdiv((self.blocks - 1) * self.channels * self.itemsize + self.depth * STEP, self.width)

    @property
    def box_bytes(self) -> int:
        return self.box[0] * self.box[1] * self.width

    @property
    def chunk_bytes(self) -> int:
        return round_up(self.box_bytes, 8 * self.width)

    @property
    def stage_bytes(self) -> int:
        return self.chunks * self.chunk_bytes

    @property
    def wide(self) -> int:
        """The columns of one wgmma."""
        return self.taps[0] * self.columns

    @property
    def tap_bytes(self) -> int:
        return self.depth * STEP * self.wide

    @property
    def block_bytes(self) -> int:
        return self.taps[1] * self.taps[2] * self.tap_bytes

    @property
    def header(self) -> int:
        return rings.HEADER

    @property
    def staging(self) -> int:
        return rings.HEADER + round_up(self.blocks * self.block_bytes, 1024)

    @property
    def first_stage(self) -> int:
        return self.staging + self.consumers * self.drain.nbytes

    @property
    def shared(self) -> int:
        return self.first_stage + self.consumers * self.stages * self.stage_bytes

    @property
    def roles(self) -> rings.Roles:
        return rings.ROLES[self.consumers]

    @property
    def a(self) -> Operand:
        return Operand(self.dtype, self.width, False, (8 if self.height == 1 else self.box[1]) * self.width)

    @property
    def b(self) -> Operand:
        return Operand(self.dtype, 16, False, 128, 16 * self.wide)

    @property
    def loops(self) -> tuple[int, int, int]:
        """The plane's taps as a loop around an unrolled one: both counts, and the rows that an outer turn shifts."""
        if self.taps[1] == 1 and self.taps[2] > UNROLLED:
            return self.taps[2], 1, self.dilations[2]
        return self.taps[1], self.taps[2], self.dilations[1] * self.box[1]

    def a_offset(self, tile: int, block: int, tap: int, step: int) -> int:
        chunk, within = divmod(block * self.channels * self.itemsize + step * STEP, self.width)
        return (chunk * self.chunk_bytes + (tile * self.run + tap * self.dilations[2]) * self.width + within) // 16

    def b_offset(self, block: int, tap: int, step: int) -> int:
        return (block * self.block_bytes + tap * self.tap_bytes + step * STEP * self.wide) // 16


class March(NamedTuple):
    """A kernel argument. Thread blocks take turns at the filter's `slices`; each `parts` of those read the same
    channels. A slice's `items` count (outer, segment, patch row, patch column), and a segment has `length` of the
    `positions` along the march. `nothing` is -0.0."""

    slices: Any
    parts: Any
    workers: int
    items: int
    across: Any
    down: Any
    segments: Any
    length: int
    positions: int
    befores: tuple[int, ...]
    nothing: float
    spots: Spots
    ledger: Ledger | None = None


class Patch(NamedTuple):
    outer: Any
    plane: Any
    top: Any
    left: Any
    column: Any


@gluon.jit
def _item(march: March, item: tl.tensor, column: tl.tensor, H: tl.constexpr) -> tl.tuple:
    """An item's patch at its first output, and the input planes that it takes. Those before the input add nothing."""
    item, left = divide(item, march.across)
    item, top = divide(item, march.down)
    outer, segment = divide(item, march.segments)
    start = segment * march.length
    first = start - march.befores[0]
    last = tl.minimum(start + march.length, march.positions) - march.befores[0] + (H.taps[0] - 1)
    patch = Patch(outer, start, top * H.height, left * (H.tiles * H.run), column)
    return patch, tl.minimum(tl.maximum(first, 0), first + (H.taps[0] - 1)), last


@gluon.jit
def _place(
    spots: Spots, patch: Patch, row: tl.tensor, column: tl.tensor, within: tl.tensor, H: tl.constexpr
) -> tl.tuple:
    own = patch.outer, patch.plane, patch.top + ((row & 63) >> (3 if H.height == 8 else 6))
    left = patch.left + (row >> 6) * H.run + (row & (H.run - 1))
    at = own[H.axes.index(0)], own[H.axes.index(1)], own[H.axes.index(2)], left
    return land(spots, 0, at, patch.column + column, within)


@gluon.jit
def _multiply(sums: tl.tuple, a: tl.tensor, b: tl.tensor, H: tl.constexpr) -> tl.tuple:
    sums = ptx.wgmma_fence(sums)
    for _ in range(H.loops[0]):
        for i in tl.static_range(tl.constexpr(H.loops[1] * H.depth)):
            issued = ()
            for j in tl.static_range(tl.constexpr(H.tiles * H.blocks)):
                left = a + H.a_offset(j // H.blocks, j % H.blocks, i // H.depth, i % H.depth)
                right = b + H.b_offset(j % H.blocks, i // H.depth, i % H.depth)
                issued = issued + ptx.wgmma(ptx.part(sums, j * H.wide // 2, H.wide // 2), left, right, True, H)
            sums = issued
        a += H.loops[2] * H.width // 16
        b += H.loops[1] * H.tap_bytes // 16
    ptx.effect("wgmma.commit_group.sync.aligned;")
    return ptx.wgmma_wait(sums, 0)


@gluon.jit
def _moved_down(sums: tl.tuple, nothing: tl.tensor, H: tl.constexpr) -> tl.tuple:
    """By additions that the assembler cannot see through: ptxas 12.8 hoists plain copies above the wgmma wait."""
    moved = ()
    for j in tl.static_range(tl.constexpr(H.tiles * H.blocks)):
        kept = ptx.part(sums, (j * H.wide + H.columns) // 2, (H.wide - H.columns) // 2)
        moved = moved + ptx.added(kept, nothing) + ptx.filled(H.columns // 2, 0.0)
    return moved


@gluon.jit
def _consume(
    march: March,
    out: Target,
    ring: Ring,
    crew: Crew,
    first: tl.tensor,
    column: tl.tensor,
    filter: tl.tensor,
    H: tl.constexpr,
) -> None:
    nan_probe = 0.0
    for item in range(first, march.items, march.workers * H.consumers):
        patch, start, stop = _item(march, item, column, H)
        sums = ptx.filled(H.tiles * H.blocks * H.wide // 2, 0.0)
        tally = blank(H.blocks * H.columns, H)
        for plane in range(start, stop):
            empty = await_full(ring)
            sums = _multiply(sums, descriptor_address(ring.stages) + ring.index * (H.stage_bytes // 16), filter, H)
            ptx.barrier_arrive(empty, crew.lane, 1)
            ring = advanced(ring, H.stages)
            done = plane + march.befores[0] - (H.taps[0] - 1)
            if done >= patch.plane:
                for m in tl.static_range(tl.constexpr(H.tiles)):
                    oldest = ()
                    for j in tl.static_range(tl.constexpr(H.blocks)):
                        oldest = oldest + ptx.part(sums, (m * H.blocks + j) * H.wide // 2, H.columns // 2)
                    if out.flags is not None:
                        nan_probe += ptx.total(oldest)
                    at = Patch(patch.outer, done, patch.top, patch.left, column)
                    tally = drain(oldest, tally, out, 0, ptx.named(Where, march.spots, at, 64 * m), crew, m, H, _place)
            sums = _moved_down(sums, march.nothing, H)
        if H.drain.tallies:
            enter(
                tally,
                march.ledger,
                item,
                ptx.named(Where, march.spots, patch, 0),
                crew,
                H.blocks * H.columns,
                H,
                _place,
            )
    store_nan_flag(out, nan_probe, crew, H.consumers)


@gluon.jit
def _produce(
    march: March, tensor: tl.tensor, ring: Ring, lane: tl.tensor, first: tl.tensor, channel: tl.tensor, H: tl.constexpr
) -> None:
    for item in range(first, march.items, march.workers * H.consumers):
        patch, start, stop = _item(march, item, 0, H)
        for plane in range(start, stop):
            barrier = claim(ring, H.chunks * H.box_bytes, lane == 0)
            for i in tl.static_range(tl.constexpr(H.chunks)):
                corner = patch.outer, plane, patch.top - march.befores[1], patch.left - march.befores[2]
                to = ring.stages + ring.index * H.stage_bytes + i * H.chunk_bytes
                ptx.tma_load(tensor, corner + (channel + i * H.width // H.itemsize,), to, barrier)
            ring = advanced(ring, H.stages)


@gluon.jit
def halo(maps: tl.tuple, march: March, out: Target, H: tl.constexpr) -> None:
    """`maps` are the input's, (outer, march, height, w, channels), and the packed filter's."""
    maps = ptx.tensor_maps(maps)
    base, warp, lane = ptx.shared_base(), ptx.warp_id(), ptx.thread_id() & 31
    loaded, filter = base + 16, base + H.header
    if warp == 0:
        ptx.barrier_init(loaded, 1)
        init_ring(base + 32, H.consumers * H.stages, 4)
    begin(maps, warp, 1, H.roles.warps, True)
    worker, slice = divide(tl.program_id(0), march.slices)
    consumer = tl.where(warp < 4 * H.consumers, warp >> 2, warp - 4 * H.consumers)
    ring = open_ring(
        base + 32 + consumer * (16 * H.stages), base + H.first_stage + consumer * (H.stages * H.stage_bytes)
    )
    first, column = consumer * march.workers + worker, slice * (H.blocks * H.columns)
    if warp < 4 * H.consumers:
        ptx.set_registers(H.roles.consumer)
        ptx.barrier_wait(loaded, 0)
        crew = Crew(consumer, warp & 3, lane, base + H.staging + consumer * H.drain.nbytes)
        _consume(march, out, ring, crew, first, column, descriptor_address(filter), H)
    else:
        ptx.set_registers(H.roles.producer)
        if consumer < H.consumers:
            _produce(march, maps[0], ring, lane, first, divide(slice, march.parts)[0] * (H.blocks * H.channels), H)
        elif consumer == H.consumers:
            ptx.barrier_expect(loaded, H.blocks * H.block_bytes, lane == 0)
            for i in tl.static_range(tl.constexpr(H.blocks)):
                for tap in range(H.taps[1] * H.taps[2]):
                    at = tap * (2 * H.depth), 0, (column + i * H.columns) // 8, 0
                    ptx.tma_load(maps[1], at, filter + i * H.block_bytes + tap * H.tap_bytes, loaded)
