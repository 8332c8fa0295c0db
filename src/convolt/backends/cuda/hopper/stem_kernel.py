"""The mainloop policy of the forward pass from a few channels, such as a network's first layer.

A tile is a patch of output pixels by block_n channels. A k-block brings the pixels of x that the patch meets, as they
lie, and the packed filter, for all the taps along d or for one. Threads gather each pixel's window into registers
(see `fragments_kernel`), so taps fill the depth that the channels cannot, and nothing is rearranged beforehand.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ....problem import ITEMSIZE
from ..common import ptx
from ..common.integers import divide
from ..common.store.coords_kernel import OutputMap, map_output
from .fragments_kernel import multiply_stages
from .pipeline_kernel import Producer, TileCoord, acquire_stage
from .stages_kernel import PipelineState


@dataclass(frozen=True)
class WindowLayout:
    """Rows count the `patch`: boxes side by side along w, their height and their width. k runs through a window in
    runs of 16 bytes, each a `brick` of channels, taps along h and taps along w.

    The steps and offsets are in bytes. Each run has an offset, and a bit in `real` for each element that is a tap.
    """

    transposed: ClassVar[bool] = False
    descriptor: ClassVar[int] = 0  # fragments need none

    dtype: str
    patch: tuple[int, ...]
    patch_steps: tuple[int, ...]
    brick: tuple[int, ...]
    brick_steps: tuple[int, ...]
    run_offsets: tuple[int, ...]
    real: tuple[int, ...]
    nbytes: int

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def k_offsets(self) -> tuple[int, ...]:
        return self.run_offsets[::2]

    @property
    def num_rows(self) -> int:
        return self.patch[0] * self.patch[1] * self.patch[2]

    @property
    def pair_step(self) -> int:
        """From a register's first 16-bit element to its second."""
        return [step for n, step in zip(self.brick, self.brick_steps) if n > 1][-1]

    @property
    def in_words(self) -> bool:
        """Whether one load fills a register."""
        aligned = all(offset % 4 == 0 for offset in (*self.patch_steps, *self.run_offsets))
        return self.itemsize == 4 or (self.pair_step == 2 and aligned)


class StemParams(NamedTuple):
    """An m-block counts (batch, d, down, across). The geometry is along (d, h, w)."""

    patch_counts: tuple[Any, ...]  # d, down, across
    num_k_blocks: int
    strides: tuple[int, ...]
    befores: tuple[int, ...]
    dilation: int  # along d
    output: OutputMap


class StemTile(NamedTuple):
    num_k_blocks: Any
    full_k_blocks: Any
    corner: Any
    n: Any


@gluon.jit
def _unflattened(index: tl.tensor, MIDDLE: tl.constexpr, INNER: tl.constexpr) -> tl.tuple:
    index = index.to(tl.uint32)
    outer, middle, inner = index // (MIDDLE * INNER), index // INNER % MIDDLE, index % INNER
    return outer.to(tl.int32), middle.to(tl.int32), inner.to(tl.int32)


@gluon.jit
def get_tile(params: StemParams, coord: TileCoord, C: tl.constexpr) -> StemTile:
    rest, left = divide(coord.m // C.block_m, params.patch_counts[2])
    rest, top = divide(rest, params.patch_counts[1])
    corner = divide(rest, params.patch_counts[0]) + (top * C.a.patch[1], left * (C.a.patch[0] * C.a.patch[2]))
    return StemTile(params.num_k_blocks, params.num_k_blocks, corner, coord.n)


@gluon.jit
def load_tile(
    params: StemParams,
    tile: StemTile,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    maps: tl.tuple,
    state: PipelineState,
    producer: Producer,
    C: tl.constexpr,
) -> PipelineState:
    """The maps are x's, (batch, d, h, channels, w), and the filter's, (k-block, run, columns / 8, 8 columns' runs)."""
    first = ()
    for i in tl.static_range(3):
        first = first + (tile.corner[1 + i] * params.strides[i] - params.befores[i],)
    for k_block in range(k_begin, k_end):
        stage, full_barrier, state = acquire_stage(state, producer, C)
        for box in tl.static_range(tl.constexpr(C.a.patch[0])):
            left = first[2] + box * C.a.patch[2] * params.strides[2]
            at = tile.corner[0], first[0] + k_block * params.dilation, first[1], 0, left
            ptx.tma_load(maps[0], at, stage + box * C.a.patch_steps[0], full_barrier)
        ptx.tma_load(maps[1], (k_block, 0, tile.n // 8, 0), stage + C.a.nbytes, full_barrier)
    return state


@gluon.jit
def _load_run(address: tl.tensor, lane: tl.tensor, RUN: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Elements that are no taps become zeros, so an infinity beside a window stays out of it."""
    PER_WORD: tl.constexpr = 4 // C.a.itemsize
    word = lane * 0
    if C.a.real[RUN] != 0:
        address += C.a.run_offsets[RUN]
        if C.a.in_words:
            word = ptx.load_shared(address, 4)[0]
        else:
            word = ptx.joined(ptx.load_shared(address, 2)[0], ptx.load_shared(address + C.a.pair_step, 2)[0])
        if C.a.real[RUN] != 2 ** (4 * PER_WORD) - 1:
            bits = tl.cast(C.a.real[RUN], tl.int32) >> (lane & 3) * PER_WORD
            word &= -(bits & 1) if PER_WORD == 1 else (bits & 1) * 0xFFFF | -(bits >> 1 & 1) << 16
    return word


@gluon.jit
def _load_fragment(
    stage: tl.tensor, offsets: tl.tuple, lane: tl.tensor, K_STEP: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    fragment = ()
    for i in tl.static_range(4):
        fragment = fragment + (_load_run(stage + offsets[i % 2], lane, 2 * K_STEP + i // 2, C),)
    return fragment


@gluon.jit
def sum_run(
    acc: tl.tuple,
    stage_acc: tl.tuple,
    state: PipelineState,
    tile: StemTile,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    ctx: tl.tuple,
    C: tl.constexpr,
) -> tl.tuple:
    """Rows past the patch, whose sums are not stored, read its first pixel's window."""
    at, offsets = _unflattened((ctx.lane & 3) * (4 // C.a.itemsize), C.a.brick[1], C.a.brick[2]), ()
    own = at[0] * C.a.brick_steps[0] + at[1] * C.a.brick_steps[1] + at[2] * C.a.brick_steps[2]
    for m in tl.static_range(tl.constexpr(C.m_tiles)):
        rows = ()
        for half in tl.static_range(2):
            row = (ctx.consumer * C.m_tiles + m) * 64 + 16 * ctx.warp + 8 * half + (ctx.lane >> 2)
            at = _unflattened(tl.where(row < C.a.num_rows, row, 0), C.a.patch[1], C.a.patch[2])
            rows = rows + (own + at[0] * C.a.patch_steps[0] + at[1] * C.a.patch_steps[1] + at[2] * C.a.patch_steps[2],)
        offsets = offsets + (rows,)
    acc, state = multiply_stages(acc, state, k_end - k_begin, offsets, ctx, C, _load_fragment, None)
    return acc, stage_acc, state


@gluon.jit
def output_coords(
    params: StemParams, tile: StemTile, row: tl.tensor, column: tl.tensor, within: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    box, down, along = _unflattened(row, C.a.patch[1], C.a.patch[2])
    at = tile.corner[0], tile.corner[1], tile.corner[2] + down, tile.corner[3] + box * C.a.patch[2] + along
    index, exists = map_output(params.output, 0, at, tile.n + column, within)
    if C.a.num_rows < C.block_m:
        exists = exists & (row < C.a.num_rows)
    return index, exists
