"""What every portable kernel does with a tile: find its coordinates, load it and store it.

The tuple arguments are the records of `tile_plan`, as the compiler sees them.
`at` holds, for each side, what `side_coords` returned, shaped so that the sides broadcast against each other; 0 for
a batch that plays no part. `AXES` says which axis of the tile, counted from the end, each side runs along.
Addresses and bounds are sums of one term for each side, so nearly all index arithmetic is done once a row or column.
"""

import triton
import triton.language as tl

from .epilogue import combine
from .integers import divide
from .tile_plan import MODES

ZEROS, REFLECT, REPLICATE, CIRCULAR = map(tl.constexpr, range(len(MODES)))
# Sets of sides, with bit `side` for each. An access is masked along those that it varies on, and the `MASKED` ones.
MN, MK, NK, K_ONLY, ALL_SIDES = map(tl.constexpr, (0b0110, 0b1010, 0b1100, 0b1000, 0b1111))
MN_AXES = tl.constexpr((0, -2, -1))  # a tile of shape (block_m, block_n)
MNK_AXES = tl.constexpr((0, -2, -1, -3))  # and of shape (block_k, block_m, block_n)


@triton.jit
def side_coords(walk: tl.tuple, tile: tl.tensor, lanes: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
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
def tile_coords(walks: tl.tuple, tile: tl.tensor, scheduler: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """The rows and columns of a numbered tile."""
    slow, fast = divide(tile >> scheduler.band, scheduler.across)
    slow = (slow << scheduler.band) + (tile & (((tile * 0 + 1) << scheduler.band) - 1))
    rows = side_coords(walks.m, fast if scheduler.down else slow, tl.arange(0, TILE.block_m)[:, None], TILE.block_m)
    columns = side_coords(walks.n, slow if scheduler.down else fast, tl.arange(0, TILE.block_n)[None, :], TILE.block_n)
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
def _existing(mask: tl.tensor, access: tl.tuple, at: tl.tuple, SIDES: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    for side in tl.static_range(1, len(at)):
        if ((SIDES & (access.varies | MASKED)) >> side) % 2 == 1:
            mask = mask & at[side][1]
    return mask


@triton.jit
def _coordinate(zero: tl.tensor, limit: tl.tuple, at: tl.tuple, MODE: tl.constexpr) -> tl.tuple:
    """A bounded coordinate, folded back by the padding mode, and where it is inside."""
    p = _linear(zero + limit.start, limit.steps, at, ALL_SIDES)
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
def _inside_window(zero: tl.tensor, access: tl.tuple, at: tl.tuple, MASKED: tl.constexpr) -> tl.tensor:
    """All bounds in one instruction an element: a position lists its taps that are inside, a tap those it needs."""
    TAPS: tl.constexpr = 1 << access.window
    have, need = zero, zero
    for i in tl.static_range(len(access.limits)):
        first = _linear(zero + access.limits[i].start, access.limits[i].steps, at, ALL_SIDES - TAPS)
        low = tl.minimum(tl.maximum(-first, 0), access.limits[i].span)
        high = tl.minimum(tl.maximum(access.limits[i].size - first, 0), access.limits[i].span)
        have = have | (((zero + 1) << high) - ((zero + 1) << low)) << access.limits[i].bit
        need = need | (zero + 1) << _linear(zero + access.limits[i].bit, access.limits[i].steps, at, TAPS)
    have = tl.where(_existing(zero == 0, access, at, ALL_SIDES - TAPS, MASKED), have, 0)
    need = tl.where(_existing(zero == 0, access, at, TAPS, MASKED), need, -1)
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
def locate(access: tl.tuple, at: tl.tuple, AXES: tl.constexpr, MASKED: tl.constexpr, extra: tl.tensor) -> tl.tuple:
    """Pointers and a mask, which covers the sides that the operand varies along and those set in `MASKED`."""
    zero = tl.zeros((1, 1), tl.int32)
    SIDES: tl.constexpr = ALL_SIDES - (1 << access.literal if access.literal != 0 else 0)
    offset = _linear(zero + (access.shift + extra), access.strides, at, SIDES)
    if access.window != 0:
        mask = _inside_window(zero, access, at, MASKED)
    else:
        mask = _existing(zero == 0, access, at, ALL_SIDES, MASKED)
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
def load(access: tl.tuple, at: tl.tuple, AXES: tl.constexpr, MASKED: tl.constexpr = 0) -> tl.tensor:
    pointers, mask = locate(access, at, AXES, MASKED, 0)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def apply_epilogue(acc: tl.tensor, output: tl.tuple, at: tl.tuple) -> tl.tensor:
    """A tile of rows by columns, through the epilogue and rounded. An expression's skip is stored on the way."""
    if output.scales is not None:
        acc *= load(output.scales, at, MN_AXES).to(acc.dtype)
    bias = None if output.bias is None else load(output.bias, at, MN_AXES)
    residual = None if output.residual is None else load(output.residual, at, MN_AXES)
    values = combine(acc, output.epilogue, bias, residual).to(output.result.pointer.dtype.element_ty)
    if output.expression.function is not None:
        if output.expression.skip is not None:
            pointers, mask = locate(output.expression.skip, at, MN_AXES, MN, 0)
            tl.store(pointers, values, mask)
        operands = (values.to(acc.dtype),)  # type: tuple[tl.tensor, ...]
        for i in tl.static_range(len(output.expression.operands)):
            operands = operands + (load(output.expression.operands[i], at, MN_AXES).to(acc.dtype),)
        values = output.expression.function(operands)[0].to(values.dtype)
    return values


@triton.jit
def store(values: tl.tensor, output: tl.tuple, at: tl.tuple) -> None:
    part = tl.program_id(1) * output.pitch if output.partial else 0
    pointers, mask = locate(output.result, at, MN_AXES, MN, part)
    tl.store(pointers, values, mask)
