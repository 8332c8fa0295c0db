"""The gradient in two passes over x and dy, both of which recompute the activation's input instead of reading it.

With g the gradient before the activation and n the normalised input, the first pass sums g and g * n. Those give the
parameters' gradients and, for each set, the two means in dx = (scale * g - mean(scale * g) - n * mean(scale * g * n))
/ deviation.
"""

from collections.abc import Iterator

import triton
import triton.language as tl

from ....planning import Algorithm, Planner, Schedule
from ....problem import temporary
from ....problem.normalisation import NormalisationGradient
from ..device import Gpu
from ..launch import LAUNCH_COST, Written
from ..portable.tiles import follow
from .forward import BLOCK, affine
from .sweeps import DEPTH, Crossing, Sweep, Table, launch, load, locate, members, of_sets, parameter, share, slot


@triton.jit
def _before_activation(dy: tl.tensor, z: tl.tensor, NAME: tl.constexpr, slope: tl.tensor) -> tl.tensor:
    """The gradient of the activation's input z."""
    if NAME == "relu":
        dy = tl.where(z <= 0, 0.0, dy)
    elif NAME == "leaky_relu":
        dy = tl.where(z > 0, dy, dy * slope)
    elif NAME == "gelu":
        dy *= 0.5 * (1 + tl.erf(z * 0.7071067811865476)) + z * 0.3989422804014327 * tl.exp(-0.5 * z * z)
    elif NAME == "gelu_tanh":
        s = tl.sigmoid(1.5957691216057308 * (z + 0.044715 * z * z * z))
        dy *= s + s * (1 - s) * 1.5957691216057308 * (z + 0.134145 * z * z * z)
    elif NAME == "silu":
        s = tl.sigmoid(z)
        dy *= s + s * (1 - s) * z
    elif NAME == "sigmoid":
        s = tl.sigmoid(z)
        dy *= s * (1 - s)
    elif NAME == "tanh":
        s = tl.sigmoid(2 * z)
        dy *= 4 * s * (1 - s)
    return dy


@triton.jit
def partial_gradients(
    x: tl.tensor,
    dy: tl.tensor,
    sums: tl.tuple,
    moments: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    slope: tl.tensor,
    sweep: Sweep,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
    WAITS: tl.constexpr,
) -> None:
    """The sums of g and of g * n over a block's share of each channel. Threads meet only at the end."""
    c, real, row, part, first, last = share(sweep, TILE)
    follow(WAITS)
    mean, inverse = of_sets(moments, sweep, c, real, row, TILE)
    gain, bias = inverse * parameter(scale, c, real, 1), parameter(shift, c, real, 0)
    plain = tl.full((TILE[0], TILE[1]), 0, tl.float32)
    weighted = tl.full((TILE[0], TILE[1]), 0, tl.float32)
    for step in range(first, last):
        offsets, masks, _count = locate(sweep, c, row, step, TILE)
        tiles = load((x, dy), offsets, masks)
        for i in tl.static_range(DEPTH):
            centred = tiles[i][0].to(tl.float32) - mean
            g = _before_activation(tiles[i][1].to(tl.float32), centred * gain + bias, ACTIVATION, slope)
            plain += g
            weighted += g * centred
    at = slot(sweep, c, row, part)
    tl.store(sums[0] + at, tl.sum(plain, 1, keep_dims=True), real)
    tl.store(sums[1] + at, tl.sum(weighted, 1, keep_dims=True) * inverse, real)


@triton.jit
def _totals(sums: tl.tuple, table: Table, which: tl.tensor, scale: tl.tensor) -> tl.tuple:
    plain = tl.zeros((BLOCK,), tl.float32)
    weighted = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, table.width * table.parts, BLOCK):
        c, at, mask = members(table, which, start + tl.arange(0, BLOCK))
        factor = parameter(scale, c, mask, 1)
        plain += factor * tl.load(sums[0] + at, mask, 0.0)
        weighted += factor * tl.load(sums[1] + at, mask, 0.0)
    return tl.sum(plain), tl.sum(weighted)


@triton.jit
def combine_gradients(
    sums: tl.tuple,
    by_set: Table,
    by_channel: Table,
    scale: tl.tensor,
    means: tl.tensor,
    dscale: tl.tensor,
    dshift: tl.tensor,
    size: tl.tensor,
    WAITS: tl.constexpr,
) -> None:
    """A block for each set, and after them one for each channel's parameters."""
    which = tl.program_id(0)
    channel = which - by_set.rows * by_set.groups
    follow(WAITS)
    if channel < 0:
        plain, weighted = _totals(sums, by_set, which, scale)
        tl.store(means + 2 * which.to(tl.int64), plain / size)
        tl.store(means + 2 * which.to(tl.int64) + 1, weighted / size)
    else:
        plain, weighted = _totals(sums, by_channel, channel, None)
        if dshift is not None:
            tl.store(dshift + channel, plain)
        if dscale is not None:
            tl.store(dscale + channel, weighted)


@triton.jit
def input_gradient(
    x: tl.tensor,
    dy: tl.tensor,
    dx: tl.tensor,
    means: tl.tensor,
    moments: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    slope: tl.tensor,
    sweep: Sweep,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
    WAITS: tl.constexpr,
) -> None:
    """Everything that depends on the channel alone is multiplied out first, which leaves two multiply-adds."""
    c, real, row, _, first, last = share(sweep, TILE)
    follow(WAITS)
    mean, inverse = of_sets(moments, sweep, c, real, row, TILE)
    gain, bias = inverse * parameter(scale, c, real, 1), parameter(shift, c, real, 0)
    plain, weighted = of_sets(means, sweep, c, real, row, TILE)
    level, tilt = -plain * inverse, -weighted * inverse * inverse
    for step in range(first, last):
        offsets, masks, _count = locate(sweep, c, row, step, TILE)
        tiles = load((x, dy), offsets, masks)
        for i in tl.static_range(DEPTH):
            centred = tiles[i][0].to(tl.float32) - mean
            g = _before_activation(tiles[i][1].to(tl.float32), centred * gain + bias, ACTIVATION, slope)
            tl.store(dx + offsets[i], g * gain + (centred * tilt + level), masks[i])


def propose(problem: NormalisationGradient, planner: Planner[Gpu]) -> Iterator[Schedule]:
    crossing = Crossing(problem.call.sets, planner.device, problem.x, problem.dy, problem.dx)
    summing, copying = crossing.sweep(summing=True), crossing.sweep(summing=False)
    sums, table = tuple(crossing.partials(summing, "sums", "weighted sums")), crossing.table(summing)
    means, sets = temporary("means", problem.moments.shape, "float32"), table.rows * table.groups
    reading = {"x": problem.x, "dy": problem.dy, "moments": problem.moments}
    reading |= affine(problem.scale, problem.shift, problem.call.activation)
    combining = launch(
        combine_gradients,
        sets + (crossing.channels if problem.dscale or problem.dshift else 0),
        planner.device,
        sums=sums,
        by_set=table,
        by_channel=Table(crossing.channels, 1, 1, table.rows * table.parts),
        scale=problem.scale,
        means=Written(means),
        dscale=problem.dscale and Written(problem.dscale),
        dshift=problem.dshift and Written(problem.dshift),
        size=problem.x.size / sets,
    )
    steps = (
        crossing.sweeping(partial_gradients, summing, sums=tuple(map(Written, sums)), **reading),
        combining,
        crossing.sweeping(input_gradient, copying, dx=Written(problem.dx), means=means, **reading),
    )
    cost = 3 * LAUNCH_COST + (2 * problem.bytes - problem.dx.nbytes) / planner.device.bandwidth
    yield Schedule(steps, cost, "one pass for the sums, one for the input's gradient", crossing.tile._asdict())


NORMALISATION_GRADIENT = Algorithm("normalisation", NormalisationGradient, propose)
