"""What every portable kernel does with a tile: find its coordinates, load it and store it.

The tuple arguments are the records of `tiling`, as the compiler sees them.
`at` holds, for each side, what `place` returned, shaped so that the sides broadcast against each other; 0 for
a batch that plays no part. `AXES` says which axis of the tile, counted from the end, each side runs along.
Addresses and bounds are sums of one term for each side, so nearly all index arithmetic is done once a row or column.
"""

import triton
import triton.language as tl

from .epilogue import combine
from .integers import divide
from .tile_plan import MODES

ZEROS, REFLECT, REPLICATE, CIRCULAR = map(tl.constexpr, range(len(MODES)))


@triton.jit
def place(walk: tl.tuple, tile: tl.tensor, lanes: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The coordinates of a tile's indices followed by the flat index, and which of them exist."""
    tile = tile * walk.tiled + walk.length * 0  # takes the length's width
    flat = tile * BLOCK + lanes
    coordinates = ()  # type: tuple[tl.tensor, ...]
    rest = tile * (BLOCK // walk.run) + lanes // walk.run
    for i in tl.static_range(len(walk.divisors)):
        rest, coordinate = divide(rest, walk.divisors[i])
        if i == 0:
            coordinate = coordinate * walk.run + lanes % walk.run
        coordinates = coordinates + (coordinate,)
    return coordinates + (rest, flat), flat < walk.length


@triton.jit
def outline(walks: tl.tuple, tile: tl.tensor, order: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """The rows and columns of a numbered tile."""
    slow, fast = divide(tile >> order.band, order.across)
    slow = (slow << order.band) + (tile & (((tile * 0 + 1) << order.band) - 1))
    rows = place(walks[0], fast if order.down else slow, tl.arange(0, TILE[0])[:, None], TILE[0])
    columns = place(walks[1], slow if order.down else fast, tl.arange(0, TILE[1])[None, :], TILE[1])
    return rows, columns


@triton.jit
def _linear(total: tl.tensor, strides: tl.tuple, at: tl.tuple, SIDES: tl.constexpr) -> tl.tensor:
    """Add coordinates times strides for the sides whose bits are set."""
    for side in tl.static_range(len(strides)):
        if (SIDES >> side) % 2 == 1 and len(strides[side]) > 0:
            term = at[side][0][0] * strides[side][0]
            for i in tl.static_range(1, len(strides[side])):
                term = term + at[side][0][i] * strides[side][i]
            total = total + term
    return total


@triton.jit
def _existing(mask: tl.tensor, access: tl.tuple, at: tl.tuple, SIDES: tl.constexpr, ALL: tl.constexpr) -> tl.tensor:
    for side in tl.static_range(1, len(at)):
        if ((SIDES & (access.varies | ALL)) >> side) % 2 == 1:
            mask = mask & at[side][1]
    return mask


@triton.jit
def _coordinate(zero: tl.tensor, limit: tl.tuple, at: tl.tuple, MODE: tl.constexpr) -> tl.tuple:
    """A bounded coordinate, folded back by the padding mode, and where it is inside."""
    p = _linear(zero + limit.start, limit.steps, at, 15)
    exact = p % limit.divisor == 0
    p = p // limit.divisor
    if MODE == REFLECT:
        p = tl.abs(p)
        p = tl.where(p < limit.size, p, 2 * (limit.size - 1) - p)
    elif MODE == REPLICATE:
        p = tl.minimum(tl.maximum(p, 0), limit.size - 1)
    elif MODE == CIRCULAR:
        p = tl.where(p < 0, p + limit.size, tl.where(p < limit.size, p, p - limit.size))
    if p.dtype == tl.int32:
        return p, exact & (p.to(tl.uint32) < limit.size.to(tl.uint32))
    else:
        return p, exact & (p >= 0) & (p < limit.size)


@triton.jit
def _inside_window(zero: tl.tensor, access: tl.tuple, at: tl.tuple, ALL: tl.constexpr) -> tl.tensor:
    """All bounds in one instruction an element: a position lists its taps that are inside, a tap those it needs."""
    TAPS: tl.constexpr = 1 << access.window
    have, need = zero, zero
    for i in tl.static_range(len(access.limits)):
        first = _linear(zero + access.limits[i].start, access.limits[i].steps, at, 15 - TAPS)
        low = tl.minimum(tl.maximum(-first, 0), access.limits[i].span)
        high = tl.minimum(tl.maximum(access.limits[i].size - first, 0), access.limits[i].span)
        have = have | (((zero + 1) << high) - ((zero + 1) << low)) << access.limits[i].bit
        need = need | (zero + 1) << _linear(zero + access.limits[i].bit, access.limits[i].steps, at, TAPS)
    have = tl.where(_existing(zero == 0, access, at, 15 - TAPS, ALL), have, 0)
    need = tl.where(_existing(zero == 0, access, at, TAPS, ALL), need, -1)
    return need & ~have == 0


@triton.jit
def _hinted(
    pointer: tl.tensor, offset: tl.tensor, mask: tl.tensor, AXIS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Tell the compiler along which axis threads run, and how many elements each access takes.

    A contiguity of 2 with the alignment of one element sets the axis alone. A hint belongs to an operation,
    so the mask passes through one that only LLVM can remove. Triton crashes on a hint for a tile of equal values.
    """
    offset, mask = tl.broadcast(offset, mask)
    pointers, mask = tl.broadcast(pointer + offset, mask)
    BYTES: tl.constexpr = pointers.type.scalar.element_ty.primitive_bitwidth // 8
    RUN: tl.constexpr = min(max(WIDTH, 2), mask.shape[AXIS])
    FIRST: tl.constexpr = 3 - len(mask.shape)
    if WIDTH > 0 and RUN > 1:
        pointers = tl.max_contiguous(pointers, [RUN if i == AXIS else 1 for i in (-3, -2, -1)[FIRST:]])
        pointers = tl.multiple_of(
            pointers, [BYTES * (min(WIDTH, RUN) if i == AXIS else 1) for i in (-3, -2, -1)[FIRST:]]
        )
    if WIDTH > 1 and RUN > 1:
        mask = tl.max_constancy(mask & (tl.program_id(0) >= 0), [RUN if i == AXIS else 1 for i in (-3, -2, -1)[FIRST:]])
    return pointers, mask


@triton.jit
def locate(access: tl.tuple, at: tl.tuple, AXES: tl.constexpr, ALL: tl.constexpr, extra: tl.tensor) -> tl.tuple:
    """Pointers and a mask, which covers the sides that the operand varies along and those set in `ALL`."""
    zero = tl.zeros((1, 1), tl.int32)
    offset = _linear(
        zero + (access.shift + extra), access.strides, at, 15 - (1 << access.literal if access.literal != 0 else 0)
    )
    if access.window != 0:
        mask = _inside_window(zero, access, at, ALL)
    else:
        mask = _existing(zero == 0, access, at, 15, ALL)
        for i in tl.static_range(len(access.limits)):
            coordinate, inside = _coordinate(zero, access.limits[i], at, access.limits[i].mode)
            offset, mask = offset + coordinate * access.limits[i].stride, mask & inside
    pointer = access.pointer
    if access.literal != 0:
        # One axis at a time, outermost first, so that a row of taps shares an address and differs by constants.
        for i in tl.static_range(len(access.strides[access.literal]) - 1, -1, -1):
            pointer, offset = pointer + offset, at[access.literal][0][i] * access.strides[access.literal][i]
    return _hinted(pointer, offset, mask, AXES[access.along], access.width)


@triton.jit
def load(access: tl.tuple, at: tl.tuple, AXES: tl.constexpr, ALL: tl.constexpr = 0) -> tl.tensor:
    pointers, mask = locate(access, at, AXES, ALL, 0)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def finished(total: tl.tensor, output: tl.tuple, at: tl.tuple) -> tl.tensor:
    """A tile of rows by columns, through the epilogue and rounded. An expression's skip is stored on the way."""
    bias = None if output.bias is None else load(output.bias, at, (0, -2, -1))
    residual = None if output.residual is None else load(output.residual, at, (0, -2, -1))
    values = combine(total, output.epilogue, bias, residual).to(output.result.pointer.dtype.element_ty)
    if output.expression.function is not None:
        if output.expression.skip is not None:
            pointers, mask = locate(output.expression.skip, at, (0, -2, -1), 6, 0)
            tl.store(pointers, values, mask)
        operands = (values.to(total.dtype),)  # type: tuple[tl.tensor, ...]
        for i in tl.static_range(len(output.expression.operands)):
            operands = operands + (load(output.expression.operands[i], at, (0, -2, -1)).to(total.dtype),)
        values = output.expression.function(operands)[0].to(values.dtype)
    return values


@triton.jit
def store(values: tl.tensor, output: tl.tuple, at: tl.tuple) -> None:
    part = tl.program_id(1) * output.pitch if output.partial else 0
    pointers, mask = locate(output.result, at, (0, -2, -1), 6, part)
    tl.store(pointers, values, mask)
