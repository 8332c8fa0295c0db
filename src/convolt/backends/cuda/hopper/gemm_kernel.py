"""GEMM's mainloop policy: a k-block of either operand is a plain TMA box, K-major or MN-major.

A tile is block_m x block_n of one product of the batch. Each element of a that it loads serves block_n columns and
each of b serves block_m rows, or twice that in a cluster, so large tiles keep the tensor cores ahead of L2.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon

from ..common.integers import divide
from ..common.store.coords_kernel import OutputMap, map_output
from .pipeline_kernel import Producer, TileCoord, acquire_stage, load_matrix
from .stages_kernel import PipelineState


class GemmParams(NamedTuple):
    """`varies` says, for a and b, along which of the two batch axes it does not repeat."""

    inner_batch: Any
    num_k_blocks: int
    varies: tuple[tuple[Any, ...], ...]
    output: OutputMap


class GemmTile(NamedTuple):
    num_k_blocks: Any
    full_k_blocks: Any
    batch: Any
    m: Any
    n: Any


@gluon.jit
def get_tile(params: GemmParams, coord: TileCoord, C: tl.constexpr) -> GemmTile:
    batch = divide(coord.batch, params.inner_batch)
    return GemmTile(params.num_k_blocks, params.num_k_blocks - 1, batch, coord.m, coord.n)


@gluon.jit
def load_tile(
    params: GemmParams,
    tile: GemmTile,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    maps: tl.tuple,
    state: PipelineState,
    producer: Producer,
    C: tl.constexpr,
) -> PipelineState:
    a_batch = tile.batch[0] * params.varies[0][0], tile.batch[1] * params.varies[0][1]
    b_batch = tile.batch[0] * params.varies[1][0], tile.batch[1] * params.varies[1][1]
    for k_block in range(k_begin, k_end):
        stage, full_barrier, state = acquire_stage(state, producer, C)
        k = k_block * C.block_k
        for piece in tl.static_range(tl.constexpr(C.pieces)):
            a = stage + piece * C.piece_bytes
            load_matrix(maps[2 * piece], a_batch, tile.m, k, a, full_barrier, 0, C, False)
            b = a + C.a.nbytes
            load_matrix(maps[2 * piece + 1], b_batch, tile.n, k, b, full_barrier, producer.cluster_rank, C, True)
    return state


@gluon.jit
def output_coords(
    params: GemmParams, tile: GemmTile, row: tl.tensor, column: tl.tensor, within: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    return map_output(params.output, tile.batch[0], (tile.batch[1], 0, 0, tile.m + row), tile.n + column, within)
