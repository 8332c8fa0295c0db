"""Moves tiles between global and shared memory, and reads them as tensor-core fragments.

A tile is a run of consecutive pixels, in a slab of channels. It keeps the tensor's own layout, so it moves in wide
copies; pixels above and below the image arrive as zeros, and columns beside it are masked as they are read.

Elements are 2 bytes. `L` is the tensor's `TileTable`.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx

WHOLE = tl.constexpr(0x3210)  # the `prmt` selector for a word that is a fragment already: its four bytes in order
COPY = tl.constexpr(0x10000)  # added to a selector, in bits that `prmt` ignores, to ask for a register of its own


class TensorParams(NamedTuple):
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


class TileCoord(NamedTuple):
    slab: Any
    image: Any
    band: Any


@gluon.jit
def inside(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.cast(index, tl.uint32) < tl.cast(size, tl.uint32)


@gluon.jit
def tile_offset(tensor: TensorParams, pixel: tl.tensor, channel: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Bytes from a tile's start."""
    return channel * tensor.pitch + pixel * 2 if L.channels_first else pixel * tensor.pitch + channel * 2


@gluon.jit
def _offset(tensor: TensorParams, pixel: tl.tensor, channel: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Elements from an image's start."""
    return channel * tensor.stride + pixel if L.channels_first else pixel * tensor.stride + channel


@gluon.jit
def _skew(tensor: TensorParams, coord: TileCoord, channel: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """The pixels that a plane's copy takes before the tile's first, so as to start on a whole vector."""
    first = coord.band * tensor.advance + tensor.lead
    if L.ragged:
        first += coord.image * tl.cast(tensor.batch_stride, tl.int32) + channel * tensor.stride
    return first & (L.vector - 1 if L.channels_first else 0)


@gluon.jit
def copy_tile(
    tensor: TensorParams, tile: tl.tensor, coord: TileCoord, thread: tl.tensor, IN: tl.constexpr, L: tl.constexpr
) -> None:
    """Start copying a tile in, or copy it out. Threads lie `lanes` across the channels and `along` the pixels."""
    RUN: tl.constexpr = L.vector if L.channels_first else 1
    if L.channels_first:
        lane, place = thread // L.along, thread % L.along * RUN
    else:
        lane, place = thread % L.lanes * 8, thread // L.lanes
    channel = coord.slab * L.channels + lane
    first = coord.band * tensor.advance + tensor.lead - _skew(tensor, coord, lane, L)
    pointer = tensor.pointer + coord.image * tensor.batch_stride
    pointer += _offset(tensor, (first + place).to(tl.int64), channel, L)
    count = tensor.pixels if IN else tl.minimum(tensor.pixels, tensor.size - first)
    if L.flat:
        count *= tl.minimum(tensor.channels - coord.slab * L.channels, L.channels)
    if L.along * L.lanes < L.threads:
        channel = tl.where(thread < L.along * L.lanes, channel, tensor.channels)
    for start in range(0, count, L.along * RUN):
        pixel, wanted = first + place + start, place + start < count
        if L.channels_first:
            kept = tl.where(pixel > -L.vector, tl.minimum(tl.maximum(tensor.size - pixel, 0), L.vector) * 2, 0)
        else:
            kept = tl.where(inside(pixel, tensor.size), 16, 0)
        smem = tile + tile_offset(tensor, tl.minimum(place + start, count - RUN), lane, L)
        for i in tl.static_range(0, L.repeats * L.lanes, L.lanes):
            gmem, mask = pointer + _offset(tensor, 0, i, L), wanted & (channel + i < tensor.channels)
            if IN:
                ptx.copy_in(smem + tile_offset(tensor, 0, i, L), gmem, 2 * L.vector, mask, kept)
            else:
                ptx.copy_out(gmem, smem + tile_offset(tensor, 0, i, L), 2 * L.vector, mask)
        pointer += _offset(tensor, tl.cast(L.along * RUN, tl.int64), 0, L)


class Window(NamedTuple):
    """What one thread sees of a tile: the addresses of its first pixel in two channels, and its place in the image."""

    corners: Any
    row: Any
    column: Any


@gluon.jit
def corners(tensor: TensorParams, tile: tl.tensor, coord: TileCoord, channel: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """The addresses of a band's first pixel, in a channel of the slab and in the next."""
    even = tile_offset(tensor, _skew(tensor, coord, channel, L) - tensor.lead, channel, L)
    return tile + even, tile + tile_offset(tensor, _skew(tensor, coord, channel + 1, L) - tensor.lead, channel + 1, L)


# Column -(2**30) is left of any image, whatever tap is added to it.
@gluon.jit
def patch_window(
    tensor: TensorParams, start: tl.tuple, top: tl.tensor, patch: tl.tuple, live: tl.tensor, L: tl.constexpr
) -> Window:
    """Of a patch in a band that has `top` rows of patches above it. Unless it is `live`, it lies beside the image."""
    row, column = patch[0] * L.steps[0], patch[1] * L.steps[1]
    shift = tile_offset(tensor, row * tensor.width + column, 0, L)
    return Window(ptx.added(start, shift), top * L.steps[0] + row, tl.where(live, column, -(2**30)))


@gluon.jit
def element_address(
    tensor: TensorParams,
    window: Window,
    ROW: tl.constexpr,
    COLUMN: tl.constexpr,
    CHANNEL: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """An element's address. The row's is opaque to the compiler, which would keep a register for each row of each
    plane."""
    row = ptx.instruction(
        "mad.lo.s32 {0}, {1}, {2}, {3};",
        tl.int32,
        tensor.width,
        ROW * (2 if L.channels_first else tensor.pitch),
        window.corners[CHANNEL % 2],
    )
    return row + tile_offset(tensor, COLUMN, CHANNEL // 2 * 2, L)


@gluon.jit
def read_fragments(
    tensor: TensorParams, window: Window, held: tl.tuple, STRETCH: tl.constexpr, L: tl.constexpr
) -> tl.tuple:
    """Add a stretch's to the words loaded so far, whether each lies in the image, and the fragments made of them."""
    words, exist, fragments = held
    for i in tl.static_range(len(L.loads[STRETCH])):
        word, exists = _load(tensor, window, tl.constexpr(L.loads[STRETCH][i]), L)
        words, exist = words + (word,), exist + (exists,)
    for i in tl.static_range(len(L.fragments[STRETCH])):
        low, has_low = words[L.fragments[STRETCH][i].low], exist[L.fragments[STRETCH][i].low]
        high, has_high = words[L.fragments[STRETCH][i].high], exist[L.fragments[STRETCH][i].high]
        fragments += (
            _fragment(low, has_low, high, has_high, L.fragments[STRETCH][i].selector, L.fragments[STRETCH][i].alike, L),
        )
    return words, exist, fragments


@gluon.jit
def _load(tensor: TensorParams, window: Window, AT: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    address = element_address(tensor, window, AT.row, AT.column, AT.channel, L)
    exists = inside(window.column + AT.column, tensor.width) if AT.beside else True
    if AT.above:
        exists &= window.row + AT.row >= 0
    word = ptx.load_shared(address, 4)[0] if L.words else ptx.load_shared(address, 2)[0].to(tl.uint16).to(tl.int32)
    return word, exists


@gluon.jit
def _fragment(
    low: tl.tensor,
    has_low: tl.tensor,
    high: tl.tensor,
    has_high: tl.tensor,
    SELECTOR: tl.constexpr,
    ALIKE: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Two halves in one register, with zeros for those outside the image. A selector's digits pick bytes: 0 to 3 of
    `low`, 4 to 7 of `high`."""
    PRMT: tl.constexpr = "prmt.b32 {0}, {1}, {2}, {3};"
    if not L.words:  # the upper bytes are zero, so a mask only picks byte 2 instead
        selector = tl.where(has_low, 0x10, 0x22) + tl.where(has_high, SELECTOR - 0x10, 0x2200)
        return ptx.instruction(PRMT, tl.int32, low, high, selector)
    elif SELECTOR == WHOLE:
        return tl.where(has_low, low, 0)
    elif SELECTOR % COPY == WHOLE:  # a copy, by a condition that the assembler cannot see through
        return ptx.instruction(
            PRMT, tl.int32, low, 0, tl.where(has_low & (tl.program_id(0) < tl.num_programs(0)), SELECTOR, 0x4444)
        )
    elif ALIKE:
        return tl.where(has_low, ptx.instruction(PRMT, tl.int32, low, high, SELECTOR), 0)
    else:
        return ptx.instruction(PRMT, tl.int32, tl.where(has_low, low, 0), tl.where(has_high, high, 0), SELECTOR)
