"""A copy from channels-last to channels-first planes of an odd size, which stores whole sectors.

Such planes start anywhere in a sector, so a tile of the same pixels for all channels would write part of a sector at
both ends of every store, and that halves the memory's speed. Here each channel's run of pixels starts earlier by just
enough to be aligned. A block loads one line of channels for a tile's pixels and a sector's worth before them.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.integers import divide

THREADS, PIXELS = tl.constexpr(128), tl.constexpr(128)
LINE, SECTOR = tl.constexpr(128), tl.constexpr(32)  # bytes
START = tl.constexpr(128)  # of the tile in shared memory, past Gluon's own bytes


class Planes(NamedTuple):
    """Blocks count (sample, tile of pixels, line of channels). Steps are in elements."""

    lines: Any
    tiles: Any
    channels: int
    pixels: int
    source_steps: tuple[int, ...]  # sample, pixel
    result_steps: tuple[int, ...]  # sample, channel


@gluon.jit
def _staged(row: tl.tensor, byte: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Lanes that read rows one vector apart meet different banks."""
    return row * LINE + (byte ^ ((row.to(tl.uint32) // VECTOR & 7) << 4).to(tl.int32))


@gluon.jit
def _store_vector(pointer: tl.tensor, values: tl.tuple, pixel: tl.tensor, pixels: tl.tensor) -> None:
    """`pointer` is that of `pixel`. At a plane's two ends, the elements that exist leave one by one."""
    words = values
    if len(values) == 8:
        words = ()
        for i in tl.static_range(0, 8, 2):
            words = words + (ptx.joined(values[i], values[i + 1]),)
    whole = (pixel >= 0) & (pixel + len(values) <= pixels)
    ptx.store(pointer, words, whole)
    partial = ~whole & (pixel > -len(values)) & (pixel < pixels)
    if ptx.any_lane(partial):
        for i in tl.static_range(len(values)):
            ptx.store(pointer + i, (values[i],), partial & (pixel + i >= 0) & (pixel + i < pixels))


@gluon.jit
def realign(source: tl.tensor, result: tl.tensor, planes: Planes, ITEMSIZE: tl.constexpr) -> None:
    VECTOR: tl.constexpr = 16 // ITEMSIZE
    EARLY: tl.constexpr = SECTOR // ITEMSIZE
    PER_WORD: tl.constexpr = 4 // ITEMSIZE
    smem, thread = ptx.shared_base() + START, ptx.thread_id()
    rest, line = divide(tl.program_id(0), planes.lines)
    sample, tile = divide(rest, planes.tiles)
    first_channel, first_pixel = line * (LINE // ITEMSIZE), tile * PIXELS - EARLY
    source += sample.to(tl.int64) * planes.source_steps[0]
    result += sample.to(tl.int64) * planes.result_steps[0]
    ptx.pdl_wait()
    for first in tl.static_range(0, PIXELS + EARLY, THREADS // 8):
        row, channel = first + (thread >> 3), first_channel + (thread & 7) * VECTOR
        pixel = first_pixel + row
        exists = (row < PIXELS + EARLY) & (pixel >= 0) & (pixel < planes.pixels) & (channel < planes.channels)
        pointer = source + pixel.to(tl.int64) * planes.source_steps[1] + channel
        ptx.copy_in(smem + _staged(row, (thread & 7) * 16, VECTOR), pointer, 16, exists)
    ptx.effect("cp.async.wait_all;")
    ptx.sync(0, THREADS)
    for turn in range(2 * PER_WORD):  # a warp takes 8 vectors from each of four channels, which are a word apart
        own = ((thread >> 5) * 8 + turn // PER_WORD * 4 + ((thread >> 3) & 3)) * PER_WORD + turn % PER_WORD
        plane = result + (first_channel + own).to(tl.int64) * planes.result_steps[1]
        early = ((plane.to(tl.int64) & (SECTOR - 1)).to(tl.int32)) // ITEMSIZE
        pixels = tl.where(first_channel + own < planes.channels, planes.pixels, -EARLY)
        for start in tl.static_range(0, PIXELS, 8 * VECTOR):
            row, values = EARLY - early + start + (thread & 7) * VECTOR, ()
            for i in tl.static_range(VECTOR):
                values = values + ptx.load_shared(smem + _staged(row + i, own * ITEMSIZE, VECTOR), ITEMSIZE)
            _store_vector(plane + (first_pixel + row), values, first_pixel + row, pixels)
