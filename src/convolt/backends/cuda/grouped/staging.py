"""Moves tiles between global and shared memory, and reads them as tensor-core fragments.

A tile is a run of consecutive pixels, in a slab of channels. It keeps the tensor's own layout, so it moves in wide
copies; pixels above and below the image arrive as zeros, and columns beside it are masked as they are read.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from . import tables

WHOLE = tl.constexpr(tables.WHOLE)


class Side(NamedTuple):
    """A kernel argument: one tensor. `stride` separates its planes, or its pixels, and `pitch` bytes do in a tile.

    The tile of band b has `pixels` pixels from b * `advance` + `lead` on, and lies `offset` bytes into a stage.
    """

    pointer: Any
    batch_stride: int
    stride: int
    channels: int
    size: int
    width: Any
    lead: int
    advance: int
    pixels: int
    pitch: Any
    offset: int


class Item(NamedTuple):
    slab: Any
    image: Any
    band: Any


@gluon.jit
def inside(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.cast(index, tl.uint32) < tl.cast(size, tl.uint32)


@gluon.jit
def spot(side: Side, pixel: tl.tensor, channel: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Bytes from a tile's start."""
    return channel * side.pitch + pixel * 2 if L.planar else pixel * side.pitch + channel * 2


@gluon.jit
def _offset(side: Side, pixel: tl.tensor, channel: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Elements from an image's start."""
    return channel * side.stride + pixel if L.planar else pixel * side.stride + channel


@gluon.jit
def _skew(side: Side, item: Item, channel: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """The pixels that a plane's copy takes before the tile's first, so as to start on a whole vector."""
    first = item.band * side.advance + side.lead
    if L.ragged:
        first += item.image * tl.cast(side.batch_stride, tl.int32) + channel * side.stride
    return first & (L.vector - 1 if L.planar else 0)


@gluon.jit
def move(side: Side, tile: tl.tensor, item: Item, thread: tl.tensor, IN: tl.constexpr, L: tl.constexpr) -> None:
    """Start copying a tile in, or copy it out. Threads lie `lanes` across the channels and `along` the pixels."""
    RUN: tl.constexpr = L.vector if L.planar else 1
    if L.planar:
        lane, place = thread // L.along, thread % L.along * RUN
    else:
        lane, place = thread % L.lanes * 8, thread // L.lanes
    channel, first = item.slab * L.channels + lane, item.band * side.advance + side.lead - _skew(side, item, lane, L)
    pointer = side.pointer + item.image * side.batch_stride + _offset(side, (first + place).to(tl.int64), channel, L)
    count = side.pixels if IN else tl.minimum(side.pixels, side.size - first)
    if L.flat:
        count *= tl.minimum(side.channels - item.slab * L.channels, L.channels)
    if L.along * L.lanes < L.threads:
        channel = tl.where(thread < L.along * L.lanes, channel, side.channels)
    for start in range(0, count, L.along * RUN):
        pixel, wanted = first + place + start, place + start < count
        if L.planar:
            kept = tl.where(pixel > -L.vector, tl.minimum(tl.maximum(side.size - pixel, 0), L.vector) * 2, 0)
        else:
            kept = tl.where(inside(pixel, side.size), 16, 0)
        near = tile + spot(side, tl.minimum(place + start, count - RUN), lane, L)
        for i in tl.static_range(0, L.repeats * L.lanes, L.lanes):
            far, mask = pointer + _offset(side, 0, i, L), wanted & (channel + i < side.channels)
            if IN:
                ptx.copy_in(near + spot(side, 0, i, L), far, 2 * L.vector, mask, kept)
            else:
                ptx.copy_out(far, near + spot(side, 0, i, L), 2 * L.vector, mask)
        pointer += _offset(side, tl.cast(L.along * RUN, tl.int64), 0, L)


class Window(NamedTuple):
    """What one thread sees of a tile: the addresses of its first pixel in two channels, and its place in the image."""

    corners: Any
    row: Any
    column: Any


@gluon.jit
def corners(side: Side, tile: tl.tensor, item: Item, channel: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """The addresses of a band's first pixel, in a channel of the slab and in the next."""
    even = spot(side, _skew(side, item, channel, L) - side.lead, channel, L)
    return tile + even, tile + spot(side, _skew(side, item, channel + 1, L) - side.lead, channel + 1, L)


@gluon.jit
def window(side: Side, start: tl.tuple, top: tl.tensor, patch: tl.tuple, live: tl.tensor, L: tl.constexpr) -> Window:
    """Of a patch in a band that has `top` rows of patches above it. Unless it is `live`, it lies beside the image."""
    row, column = patch[0] * L.steps[0], patch[1] * L.steps[1]
    shift = spot(side, row * side.width + column, 0, L)
    return Window(ptx.added(start, shift), top * L.steps[0] + row, tl.where(live, column, -(2**30)))


@gluon.jit
def located(
    side: Side, seen: Window, ROW: tl.constexpr, COLUMN: tl.constexpr, CHANNEL: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    """An element's address. The row's is opaque to the compiler, which would keep a register for each row of each
    plane."""
    row = ptx.instruction(
        "mad.lo.s32 {0}, {1}, {2}, {3};",
        tl.int32,
        side.width,
        ROW * (2 if L.planar else side.pitch),
        seen.corners[CHANNEL % 2],
    )
    return row + spot(side, COLUMN, CHANNEL // 2 * 2, L)


@gluon.jit
def read(side: Side, seen: Window, held: tl.tuple, STRETCH: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    """Add a stretch's to the words loaded so far, whether each lies in the image, and the fragments made of them."""
    words, exist, fragments = held
    for i in tl.static_range(len(L.loads[STRETCH])):
        word, exists = _load(side, seen, tl.constexpr(L.loads[STRETCH][i]), L)
        words, exist = words + (word,), exist + (exists,)
    for i in tl.static_range(len(L.joins[STRETCH])):
        low, has_low = words[L.joins[STRETCH][i].low], exist[L.joins[STRETCH][i].low]
        high, has_high = words[L.joins[STRETCH][i].high], exist[L.joins[STRETCH][i].high]
        fragments += (_join(low, has_low, high, has_high, L.joins[STRETCH][i].selector, L.joins[STRETCH][i].alike, L),)
    return words, exist, fragments


@gluon.jit
def _load(side: Side, seen: Window, AT: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    address = located(side, seen, AT.row, AT.column, AT.channel, L)
    exists = inside(seen.column + AT.column, side.width) if AT.beside else True
    if AT.above:
        exists &= seen.row + AT.row >= 0
    return ptx.load_shared(address, 4)[0] if L.words else ptx.load_shared(address, 2)[0].to(tl.uint16).to(
        tl.int32
    ), exists


@gluon.jit
def _join(
    low: tl.tensor,
    has_low: tl.tensor,
    high: tl.tensor,
    has_high: tl.tensor,
    SELECTOR: tl.constexpr,
    ALIKE: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    PRMT: tl.constexpr = "prmt.b32 {0}, {1}, {2}, {3};"
    if not L.words:  # the upper bytes are zero, so masking costs nothing
        selector = tl.where(has_low, 0x10, 0x22) + tl.where(has_high, SELECTOR - 0x10, 0x2200)
        return ptx.instruction(PRMT, tl.int32, low, high, selector)
    elif SELECTOR == WHOLE:
        return tl.where(has_low, low, 0)
    elif SELECTOR % 0x10000 == WHOLE:  # a copy, by a condition that the assembler cannot see through
        return ptx.instruction(
            PRMT, tl.int32, low, 0, tl.where(has_low & (tl.program_id(0) < tl.num_programs(0)), SELECTOR, 0x4444)
        )
    elif ALIKE:
        return tl.where(has_low, ptx.instruction(PRMT, tl.int32, low, high, SELECTOR), 0)
    else:
        return ptx.instruction(PRMT, tl.int32, tl.where(has_low, low, 0), tl.where(has_high, high, 0), SELECTOR)
