"""The mainloop policy of the forward pass and dgrad: implicit GEMM through TMA's im2col mode.

A tile is block_m consecutive output positions by block_n output channels. A k-block is one tap of block_k input
channels: TMA gathers it from the channels-last input, with zeros for the padding, and reads the filter where it lies.
No thread computes an input address. Taps are the inner loop, so the pixels that they share come from L2, and those
that fall wholly in the padding are skipped.

Several taps along w can share a k-block, as shifted views of one gather. Each row of the image then has a few more
positions than outputs, and the input passes through L2 and into shared memory that many times less often.

A strided dgrad is one launch. Wide layers give each tile one phase and only that phase's taps; thin ones put all
phases side by side as columns, and read the input once for them all.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common import ptx
from ..common.integers import divide
from ..common.store.coords_kernel import OutputMap, map_output, unflatten
from .pipeline_kernel import Producer, TileCoord, acquire_stage, load_matrix
from .stages_kernel import PipelineState


class WindowGrid(NamedTuple):
    """The windows' counts along (d, h, w), and the rest for the axes that the tensor map has."""

    counts: tuple[Any, ...]
    strides: tuple[int, ...]
    befores: tuple[int, ...]
    dilations: tuple[int, ...]


class Taps(NamedTuple):
    """Along one axis, for phase r, tap j is the filter's (first + r + j * step) * pitch.

    Where tiles have a phase each, `phases` divides by their number and the filter has `length` taps.
    """

    count: int
    first: int
    step: int
    pitch: int
    phases: Any
    length: int


class Padding(NamedTuple):
    """What it takes to tell which taps of the outermost axis meet the input."""

    size: int
    dilation: Any


class Samples(NamedTuple):
    """For statistics by sample: tiles start afresh in each, which has `rows`, and `batch` divides by its phases."""

    batch: Any
    rows: int


class Im2colParams(NamedTuple):
    grid: WindowGrid
    taps: tuple[Taps, ...]
    padding: Any  # a Padding, where taps are skipped
    channels: int  # in a group
    channel_blocks: int
    row_sizes: tuple[Any, ...]  # for `unflatten`
    output: OutputMap
    samples: Any = None  # a Samples, where no tile may span two
    shared_step: Any = None  # between the filter's taps that share a k-block, if any do


class Im2colTile(NamedTuple):
    """It takes taps `low` to `high` - 1 along each axis; `filter_tap` is the filter's for j = 0 on all of them."""

    num_k_blocks: Any
    full_k_blocks: Any
    group: Any
    m: Any
    n: Any
    phase: Any
    low: Any
    high: Any
    filter_tap: Any
    m_end: Any  # only with `Samples`


@gluon.jit
def window_corner(grid: WindowGrid, flat: tl.tensor) -> tl.tuple:
    """The map's coordinates, less the channel, of the window with this flat index."""
    at = unflatten(flat, grid.counts)
    corner = (at[0],)
    for i in tl.static_range(len(grid.strides)):
        corner = corner + (at[4 - len(grid.strides) + i] * grid.strides[i] - grid.befores[i],)
    return corner


@gluon.jit
def _skip_padding(
    params: Im2colParams, coord: TileCoord, low: tl.tensor, high: tl.tensor, CLUSTER_M: tl.constexpr
) -> tl.tuple:
    """Narrow the outermost taps to those that some row of the cluster needs, but keep one."""
    first = window_corner(params.grid, coord.cluster_m)
    last = window_corner(params.grid, coord.cluster_m + CLUSTER_M - 1)
    if first[0] == last[0]:  # in one sample
        early, _ = divide(tl.maximum(params.padding.dilation.size - 1 - last[1], 0), params.padding.dilation)
        late, _ = divide(tl.maximum(params.padding.size - 1 - first[1], 0), params.padding.dilation)
        low = tl.minimum(tl.maximum(low, early), high - 1)
        high = tl.maximum(tl.minimum(high, late + 1), low + 1)
    return low, high


@gluon.jit
def get_tile(params: Im2colParams, coord: TileCoord, C: tl.constexpr) -> Im2colTile:
    """The batch index counts (group, phases), or (sample, phases)."""
    first_row = 0
    if params.samples is not None:
        sample, batch = divide(coord.batch, params.samples.batch)
        first_row = sample * params.samples.rows
        coord = TileCoord(batch, first_row + coord.m, coord.n, first_row + coord.cluster_m)
    m_end = 0 if params.samples is None else first_row + params.samples.rows
    group, phase, phases, num_taps, filter_tap = coord.batch, 0, 1, 1, 0
    lows, highs = (), ()
    for i in tl.static_range(len(params.grid.strides) - 1, -1, -1):
        low, high, first = 0, params.taps[i].count, params.taps[i].first
        if params.taps[i].phases is not None:
            stride = params.taps[i].phases
            r = stride - 1 - group % stride  # the phases with most taps tend to be the last, and should start first
            group, phase, phases, first = group // stride, phase + r * phases, phases * stride, first + r
            low = tl.maximum(first - params.taps[i].length + stride, 0) // stride
            high = tl.minimum(high, first // stride + 1)
        if i == 0 and params.padding is not None:
            low, high = _skip_padding(params, coord, low, high, C.cluster_size * C.block_m)
        lows, highs = (low,) + lows, (high,) + highs
        num_taps, filter_tap = num_taps * (high - low), filter_tap + first * params.taps[i].pitch
    k_blocks = num_taps * params.channel_blocks
    return Im2colTile(k_blocks, k_blocks - num_taps, group, coord.m, coord.n, phase, lows, highs, filter_tap, m_end)


@gluon.jit
def load_tile(
    params: Im2colParams,
    tile: Im2colTile,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    maps: tl.tuple,
    state: PipelineState,
    producer: Producer,
    C: tl.constexpr,
) -> PipelineState:
    """k-blocks count (channel block, taps). Only the first is found by division; an odometer gives the rest."""
    RANK: tl.constexpr = len(params.grid.strides)
    SHARED: tl.constexpr = C.block_k // C.a.slab
    corner, channel_block, taps = window_corner(params.grid, tile.m), k_begin, ()
    for i in tl.static_range(RANK - 1, -1, -1):
        count = tile.high[i] - tile.low[i]
        taps = (tile.low[i] + channel_block % count,) + taps
        channel_block //= count
    channel = channel_block * C.a.slab
    for _ in range(k_begin, k_end):
        stage, full_barrier, state = acquire_stage(state, producer, C)
        offsets, tap = (), tile.filter_tap
        for i in tl.static_range(RANK):
            offsets = offsets + (taps[i] * params.grid.dilations[i],)
            tap += taps[i] * (params.taps[i].step * params.taps[i].pitch)
        for piece in tl.static_range(tl.constexpr(C.pieces)):
            a = stage + piece * C.piece_bytes
            ptx.tma_load(maps[2 * piece], corner + (tile.group * params.channels + channel,), a, full_barrier, offsets)
            for j in tl.static_range(SHARED):
                b = a + C.a.nbytes + j * (C.b.nbytes // SHARED)
                at = tile.group, tap + j * params.shared_step if j else tap
                load_matrix(maps[2 * piece + 1], at, tile.n, channel, b, full_barrier, producer.cluster_rank, C, True)
        carry, following = 1, ()
        for i in tl.static_range(RANK - 1, -1, -1):
            wraps = taps[i] + carry == tile.high[i]
            following = (tl.where(wraps, tile.low[i], taps[i] + carry),) + following
            carry = wraps.to(tl.int32)
        taps, channel = following, channel + carry * C.a.slab
    return state


@gluon.jit
def output_coords(
    params: Im2colParams, tile: Im2colTile, row: tl.tensor, column: tl.tensor, within: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    column += tile.n
    if params.output.pitch is not None:
        column += tile.phase * params.output.pitch
    index, exists = map_output(params.output, tile.group, unflatten(tile.m + row, params.row_sizes), column, within)
    if params.samples is not None:
        exists = exists & (tile.m + row < tile.m_end)
    return index, exists
