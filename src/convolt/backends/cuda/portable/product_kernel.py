"""The tensor-core kernel: a GEMM whose operands are gathered tile by tile, and so also a convolution."""

from dataclasses import dataclass

import triton
import triton.language as tl

from ..common.integers import Divisor, divide
from ..common.pdl import pdl_wait
from ..common.tile_kernel import (
    MK,
    NK,
    apply_epilogue,
    load,
    locate,
    side_coords,
    store,
    tile_coords,
)
from ..common.tile_plan import Access, Output, TileScheduler, Walk, Walks

A_AXES = tl.constexpr((0, -2, 0, -1))  # a tile of shape (block_m, block_k)
B_AXES = tl.constexpr((0, 0, -1, -2))  # and of shape (block_k, block_n)
ROUNDS_TO_INFINITY = tl.constexpr(3.4e38)
LIFT = tl.constexpr(1024.0)  # keeps the low parts of tiny numbers clear of underflow


@dataclass(frozen=True)
class Mma:
    """How tiles of `dtype` are multiplied. An operand that the kernel `decodes` is float8 e4m3 in bytes."""

    method: str  # "plain", "tf32" or "split"
    dtype: tl.dtype
    decodes_a: bool
    decodes_b: bool


@triton.jit
def _tf32(x: tl.tensor) -> tl.tensor:
    """Round to the nearest TF32; tensor cores would truncate. The very largest numbers stay finite."""
    half = tl.where(tl.abs(x) < ROUNDS_TO_INFINITY, 0x1000, 0)  # of the last place: TF32 drops 13 bits
    return ((x.to(tl.int32, bitcast=True) + half) & -0x2000).to(tl.float32, bitcast=True)


# In e4m3, seven bits that are all ones mean NaN.
@triton.jit
def _e4m3(x: tl.tensor) -> tl.tensor:
    """The float16 values of bytes that hold float8 e4m3, for targets that have no such type."""
    bits = x.to(tl.uint8, bitcast=True).to(tl.uint16)
    # The sign and the other 7 bits go to their places; 256 makes up for the exponents' biases, 7 and 15.
    value = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
    return tl.where(bits & 0x7F == 0x7F, float("nan"), value)


@triton.jit
def _factor(access: tl.tuple, at: tl.tuple, AXES: tl.constexpr, TYPE: tl.constexpr, E4M3: tl.constexpr) -> tl.tensor:
    """A tile of one operand, zero wherever it has no element."""
    SIDES: tl.constexpr = MK if AXES[1] != 0 else NK
    if access.width > 1:
        tile = load(access, at, AXES, SIDES)
    else:
        # In a shape of its own: Triton gives accesses of one shape one layout, that of the widest.
        pointers, mask = locate(access, at, AXES, SIDES, tl.zeros((1, 1, 1), tl.int32))
        tile = tl.load(pointers, mask, 0.0).reshape(mask.shape[1], mask.shape[2])
    return (_e4m3(tile) if E4M3 else tile).to(TYPE)


@triton.jit
def _add_product(acc: tl.tensor, a: tl.tensor, b: tl.tensor, MMA: tl.constexpr) -> tl.tensor:
    if MMA.method == "tf32":
        return tl.dot(_tf32(a), _tf32(b), acc, input_precision="tf32")
    elif MMA.method == "split":
        # Three TF32 products of high and low parts. An infinity has no low part, and the tensor cores,
        # which truncate their sums, only ever add up one tile.
        a_high, b_high = _tf32(a), _tf32(b)
        cross = tl.dot((a - a_high) * LIFT, b_high, input_precision="tf32")
        cross = tl.dot(a_high, (b - b_high) * LIFT, cross, input_precision="tf32")
        cross = tl.where(tl.abs(cross) < float("inf"), cross * (1 / LIFT), 0)
        return acc + tl.dot(a_high, b_high, cross, input_precision="tf32")
    else:
        return tl.dot(a, b, acc, input_precision="ieee", out_dtype=acc.dtype)


@triton.jit
def _k_block(
    acc: tl.tensor,
    a: Access,
    b: Access,
    at: tl.tuple,
    k_walk: Walk,
    k_block: tl.tensor,
    BLOCK_K: tl.constexpr,
    MMA: tl.constexpr,
) -> tl.tensor:
    lanes = tl.arange(0, BLOCK_K)
    left = _factor(a, at + (side_coords(k_walk, k_block, lanes[None, :], BLOCK_K),), A_AXES, MMA.dtype, MMA.decodes_a)
    right = _factor(b, at + (side_coords(k_walk, k_block, lanes[:, None], BLOCK_K),), B_AXES, MMA.dtype, MMA.decodes_b)
    return _add_product(acc, left, right, MMA)


@triton.jit
def product(
    a: Access,
    b: Access,
    output: Output,
    walks: Walks,
    batch: Walk,
    scheduler: TileScheduler,
    batches: Divisor,
    k_blocks: tl.tensor,
    run: tl.tensor,
    TILE: tl.constexpr,
    MMA: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A block keeps block_m x block_n accumulators in registers, and streams `k_blocks` tiles of both operands, each
    block_k deep, through shared memory, several in flight where they are aligned. Each element loaded serves a whole
    row or column. The second grid axis numbers split-K parts.

    Without `k_blocks`, k is a small filter's window: the loop is unrolled, so each tap's coordinates are constants and
    an element costs one test and one load. `INTERLEAVED` batches, such as the groups of a channels-last image, share
    cache lines and so run side by side.

    A long sum goes `run` k-blocks at a time into a second accumulator (see `accumulation`).
    """
    slow, fast = divide(tl.program_id(0), batches)
    rows, columns = tile_coords(walks, slow if INTERLEAVED else fast, scheduler, TILE)
    at = (side_coords(batch, fast if INTERLEAVED else slow, 0, 1), rows, columns)
    acc = tl.full((TILE.block_m, TILE.block_n), 0, tl.float64 if MMA.dtype == tl.float64 else tl.float32)
    pdl_wait(PDL)
    if k_blocks is None:
        for k_block in tl.static_range((walks.k.length + TILE.block_k - 1) // TILE.block_k):
            acc = _k_block(acc, a, b, at, walks.k, k_block, TILE.block_k, MMA)
    else:
        first = tl.program_id(1) * k_blocks
        last = tl.minimum(first + k_blocks, tl.cdiv(walks.k.length, TILE.block_k))
        if run is None:
            for k_block in range(first, last):
                acc = _k_block(acc, a, b, at, walks.k, k_block, TILE.block_k, MMA)
        else:
            for start in range(first, last, run):
                run_acc = tl.full(acc.shape, 0, acc.dtype)
                for k_block in range(start, tl.minimum(start + run, last)):
                    run_acc = _k_block(run_acc, a, b, at, walks.k, k_block, TILE.block_k, MMA)
                acc += run_acc
    store(apply_epilogue(acc, output, at), output, at)
