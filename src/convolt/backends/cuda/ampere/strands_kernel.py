"""Strands, the rows of the Ampere kernels' products, and how their inputs come into shared memory.

A strand is a few output positions that follow each other along one axis, the slide. Strands are numbered like the
pixels of an image, with the `outer` and `inner` axes as its rows and columns, and a tile is any run of them, so no
width of image leaves a tile partly empty. The 16 rows of an MMA are the same position of 16 strands.

A stage holds a block of channels of all that a tile's strands read. It has a line for each input position along the
slide, and in each line a slot for each pixel of the inner axis, with the halo. So a tap along the inner axis is a
shifted `ldmatrix` address, and a tap along the slide is a fragment that the warp has in its registers already.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.integers import divide

BANK_ROW = tl.constexpr(128)  # bytes of shared memory that hold each bank once


@dataclass(frozen=True)
class LineLayout:
    """A slot is `channels` wide. A strand has `length` outputs, `stride` lines apart, that each read `taps` lines.
    Neighbouring strands are `slot_stride` slots apart, and read `inner_taps` slots."""

    channels: int
    length: int
    stride: int = 1
    taps: int = 1
    slot_stride: int = 1
    inner_taps: int = 1

    @property
    def lines(self) -> int:
        return (self.length - 1) * self.stride + self.taps

    @property
    def slot_bytes(self) -> int:
        return 2 * self.channels

    @property
    def swizzle(self) -> int:
        """Any 8 strands of a row then meet 8 different groups of banks, whatever the tap."""
        return min(self.slot_bytes * (self.slot_stride & -self.slot_stride), BANK_ROW.value)

    def output(self, line: int, tap: int) -> int:
        """Which of a strand's outputs reads this line with this tap, or -1."""
        output, between = divmod(line - tap, self.stride)
        return output if 0 <= output < self.length and not between else -1


class StrandGrid(NamedTuple):
    """Strands count (sample, segment, residue, outer, inner). A strand's outputs are `residues` apart, which is the
    dilation, so that their windows overlap; a segment is as many strands, which interleave. The middle two are None for
    a size of 1."""

    segments: Any
    residues: Any
    outer: Any
    inner: Any


class Source(NamedTuple):
    """A channels-last operand. Its `sizes` and `strides` are for (sample, slide, outer, inner), and the next three
    for the last three of those: position p with the stage's tap t is at p * step + t * dilation - before.

    A row of strands takes `row_slots`, and a tile at most `slots`. `channels` are those of one group.
    """

    pointer: Any
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    steps: tuple[int, ...]
    dilations: tuple[int, ...]
    befores: tuple[int, ...]
    line_step: int
    channels: int
    row_slots: Any
    slots: int


@gluon.jit
def below(n: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Unsigned, so that one comparison rules out negatives too."""
    return n.to(tl.uint32) < size.to(tl.uint32)


@gluon.jit
def split_off(n: tl.tensor, by: tl.tuple) -> tl.tuple:
    """`divide`, where the divisor may be None for 1."""
    return (n, n * 0) if by is None else divide(n, by)


@gluon.jit
def row_coords(grid: StrandGrid, row: tl.tensor, output: tl.tensor, LENGTH: tl.constexpr) -> tl.tuple:
    """For an `output` of the strands in this row: the sample, the position along the slide, and the outer one."""
    rest, outer = split_off(row, grid.outer)
    rest, residue = split_off(rest, grid.residues)
    sample, segment = divide(rest, grid.segments)
    slide = segment * LENGTH + output
    return sample, slide if grid.residues is None else slide * grid.residues.size + residue, outer


@gluon.jit
def slot_of(grid: StrandGrid, source: Source, first: tl.tensor, strand: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """The slot of the first inner tap of a tile's `strand`th strand, where the tile starts at strand `first`."""
    _, start = divide(first, grid.inner)
    row, inner = divide(start + strand, grid.inner)
    return row * source.row_slots.size + (inner - start) * L.slot_stride


@gluon.jit
def slot_offset(slot: tl.tensor, vector: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Where a slot of the first line keeps its `vector`th 8 channels. For another vector, XOR this with the difference.

    The lines take turns at the bank rows, so that the next line is `BANK_ROW` bytes on however many slots there are.
    """
    offset = ptx.swizzled(slot * L.slot_bytes + 16 * vector, L.swizzle)
    return offset + (offset >> 7) * ((L.lines - 1) * BANK_ROW)


@gluon.jit
def load_stage(
    stage: tl.tensor,
    grid: StrandGrid,
    source: Source,
    first: tl.tensor,
    group: tl.tensor,
    channel: tl.tensor,
    taps: tl.tuple,
    warp: tl.tensor,
    lane: tl.tensor,
    WARPS: tl.constexpr,
    L: tl.constexpr,
) -> None:
    """Start the copies for the tile at strand `first`, given the stage's outer and inner `taps`.

    A lane takes 16 bytes of one slot in every line, so it finds its pixel once for them all, and keeps nothing in
    registers between stages. Padding, and channels past the last, are filled with zeros.
    """
    VECTORS: tl.constexpr = L.channels // 8
    first_row, start = divide(first, grid.inner)
    for item in range(32 * warp, source.slots * VECTORS, 32 * WARPS):
        slot, vector = ((item + lane).to(tl.uint32) // VECTORS).to(tl.int32), lane & (VECTORS - 1)
        row, inner = divide(start * L.slot_stride + slot, source.row_slots)
        sample, slide, outer = row_coords(grid, first_row + row, 0, L.length)
        slide = slide * source.steps[0] - source.befores[0]
        outer = outer * source.steps[1] + (taps[0] * source.dilations[1] - source.befores[1])
        inner = inner * source.steps[2] + (taps[1] * source.dilations[2] - source.befores[2])
        inside = (sample < source.sizes[0]) & below(outer, source.sizes[2]) & below(inner, source.sizes[3])
        size = tl.where(inside & (channel + 8 * vector < source.channels), source.sizes[1], 0)
        offset = sample * source.strides[0] + slide * source.strides[1] + outer * source.strides[2]
        offset += inner * source.strides[3] + (group * source.channels + channel + 8 * vector)
        to, pointer = stage + slot_offset(slot, vector, L), source.pointer + offset
        for line in tl.static_range(tl.constexpr(L.lines)):
            kept = tl.where(below(slide + line * source.line_step, size), 16, 0)
            # The next stages want the rest of the cache line.
            ptx.copy_in(to + line * BANK_ROW, pointer, 16, slot < source.slots, kept, line=True)
            pointer += source.line_step * source.strides[1]


@gluon.jit
def first_stage(PDL: tl.constexpr) -> tl.tensor:
    """The address of the first of two stages. The kernel before this one has finished when it returns."""
    if PDL:
        ptx.pdl_wait()
    return ptx.shared_base() + BANK_ROW


@gluon.jit
def await_stage(WARPS: tl.constexpr) -> None:
    ptx.effect("cp.async.wait_all;")  # for this thread's copies
    ptx.sync(0, 32 * WARPS)  # for the others', and for every warp to finish with the other stage
