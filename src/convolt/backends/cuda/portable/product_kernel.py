"""The tensor-core kernel: a GEMM whose operands are gathered tile by tile, and so also a convolution."""

import triton
import triton.language as tl

from ..common.integers import Divisor, divide
from ..common.pdl import pdl_wait
from ..common.tile_kernel import finished, load, locate, outline, place, store
from ..common.tile_plan import Access, Order, Output

ROUNDS_TO_INFINITY = tl.constexpr(3.4e38)
LIFT = tl.constexpr(1024.0)  # keeps the low parts of tiny numbers clear of underflow


@triton.jit
def _tf32(x: tl.tensor) -> tl.tensor:
    """Round to the nearest TF32; tensor cores would truncate. The very largest numbers stay finite."""
    half = tl.where(tl.abs(x) < ROUNDS_TO_INFINITY, 0x1000, 0)
    return ((x.to(tl.int32, bitcast=True) + half) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _e4m3(x: tl.tensor) -> tl.tensor:
    """The float16 values of bytes that hold float8 e4m3, for targets that have no such type."""
    bits = x.to(tl.uint8, bitcast=True).to(tl.uint16)
    value = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
    return tl.where(bits & 0x7F == 0x7F, float("nan"), value)


@triton.jit
def _factor(access: tl.tuple, at: tl.tuple, AXES: tl.constexpr, TYPE: tl.constexpr, E4M3: tl.constexpr) -> tl.tensor:
    """A tile of one operand, zero wherever it has no element."""
    SIDES: tl.constexpr = 10 if AXES[1] != 0 else 12
    if access.width > 1:
        tile = load(access, at, AXES, SIDES)
    else:
        # In a shape of its own: Triton gives accesses of one shape one layout, that of the widest.
        pointers, mask = locate(access, at, AXES, SIDES, tl.zeros((1, 1, 1), tl.int32))
        tile = tl.load(pointers, mask, 0.0).reshape(mask.shape[1], mask.shape[2])
    return (_e4m3(tile) if E4M3 else tile).to(TYPE)


@triton.jit
def _add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    if HOW[0] == "tf32":
        return tl.dot(_tf32(a), _tf32(b), total, input_precision="tf32")
    elif HOW[0] == "split":
        # Three TF32 products of high and low parts. An infinity has no low part, and the tensor cores,
        # which truncate their sums, only ever add up one tile.
        a_high, b_high = _tf32(a), _tf32(b)
        cross = tl.dot((a - a_high) * LIFT, b_high, input_precision="tf32")
        cross = tl.dot(a_high, (b - b_high) * LIFT, cross, input_precision="tf32")
        cross = tl.where(tl.abs(cross) < float("inf"), cross * (1 / LIFT), 0)
        return total + tl.dot(a_high, b_high, cross, input_precision="tf32")
    else:
        return tl.dot(a, b, total, input_precision="ieee", out_dtype=total.dtype)


@triton.jit
def _step(
    total: tl.tensor,
    a: Access,
    b: Access,
    at: tl.tuple,
    depth: tl.tuple,
    step: tl.tensor,
    BLOCK: tl.constexpr,
    HOW: tl.constexpr,
) -> tl.tensor:
    lanes = tl.arange(0, BLOCK)
    left = _factor(a, at + (place(depth, step, lanes[None, :], BLOCK),), (0, -2, 0, -1), HOW[1], HOW[2])
    right = _factor(b, at + (place(depth, step, lanes[:, None], BLOCK),), (0, 0, -1, -2), HOW[1], HOW[3])
    return _add_product(total, left, right, HOW)


@triton.jit
def product(
    a: Access,
    b: Access,
    output: Output,
    walks: tl.tuple,
    order: Order,
    batches: Divisor,
    steps: tl.tensor,
    run: tl.tensor,
    TILE: tl.constexpr,
    HOW: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A block keeps one tile of rows by columns in registers and streams `steps` tiles of both operands through
    shared memory, several in flight where they are aligned. Each element loaded serves a whole row or column.

    Without `steps` the depth is a small filter's window: the loop is unrolled, so each tap's coordinates are
    constants and an element costs one test and one load. `INTERLEAVED` batches, such as the groups of a
    channels-last image, share cache lines and so run side by side. `HOW` holds the method, the tiles' type,
    and for each operand whether it is float8 e4m3 that the kernel must decode.

    A long sum goes `run` steps at a time into a second accumulator (see `accumulation`).
    """
    slow, fast = divide(tl.program_id(0), batches)
    rows, columns = outline(walks, slow if INTERLEAVED else fast, order, TILE)
    at = (place(walks[3], fast if INTERLEAVED else slow, 0, 1), rows, columns)
    total = tl.full((TILE[0], TILE[1]), 0, tl.float64 if HOW[1] == tl.float64 else tl.float32)
    pdl_wait(PDL)
    if steps is None:
        for step in tl.static_range((walks[2].length + TILE[2] - 1) // TILE[2]):
            total = _step(total, a, b, at, walks[2], step, TILE[2], HOW)
    else:
        first = tl.program_id(1) * steps
        last = tl.minimum(first + steps, tl.cdiv(walks[2].length, TILE[2]))
        if run is None:
            for step in range(first, last):
                total = _step(total, a, b, at, walks[2], step, TILE[2], HOW)
        else:
            for start in range(first, last, run):
                part = tl.full(total.shape, 0, total.dtype)
                for step in range(start, tl.minimum(start + run, last)):
                    part = _step(part, a, b, at, walks[2], step, TILE[2], HOW)
                total += part
    store(finished(total, output, at), output, at)
