"""The gradient in two passes over x and dy, both of which recompute the activation's input instead of reading it.

With g the gradient before the activation and n the normalised input, the first pass sums g and g * n. Those give the
parameters' gradients and, for each set, the two means in dx = (scale * g - mean(scale * g) - n * mean(scale * g * n))
/ deviation.
"""

from collections.abc import Iterator

import triton
import triton.language as tl

from ....planning import Algorithm, Planner, Schedule, chain
from ....problem import Gather, temporary
from ....problem.normalisation import NormalisationGradient
from ..common.pdl import pdl_wait
from ..device import Gpu
from ..jit.launch import LAUNCH_COST, Written
from .forward import BLOCK
from .sweeps import (
    DEPTH,
    Affine,
    Crossing,
    Sweep,
    Table,
    Terms,
    affine,
    launch,
    load,
    locate,
    members,
    of_sets,
    opening,
    parameter,
)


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
def _recomputed(x: tl.tensor, dy: tl.tensor, terms: Terms, how: Affine) -> tl.tuple:
    """x less its mean, and g."""
    centred = x.to(tl.float32) - terms.mean
    return centred, _before_activation(dy.to(tl.float32), centred * terms.gain + terms.bias, how.activation, how.slope)


@triton.jit
def partial_gradients(
    x: tl.tensor, dy: tl.tensor, how: Affine, sums: tl.tuple, sweep: Sweep, TILE: tl.constexpr, PDL: tl.constexpr
) -> None:
    """The sums of g and of g * n over a block's share of each channel. Threads meet only at the end."""
    mine, terms = opening(how, sweep, TILE, PDL)
    plain = tl.full((TILE[0], TILE[1]), 0, tl.float32)
    weighted = tl.full((TILE[0], TILE[1]), 0, tl.float32)
    for step in range(mine.first, mine.last):
        xs, dys = load(x, locate(sweep, mine, step, TILE)), load(dy, locate(sweep, mine, step, TILE, True))
        for i in tl.static_range(DEPTH):
            centred, g = _recomputed(xs[i], dys[i], terms, how)
            plain += g
            weighted += g * centred
    tl.store(sums[0] + mine.slot, tl.sum(plain, 1, keep_dims=True), mine.real)
    tl.store(sums[1] + mine.slot, tl.sum(weighted, 1, keep_dims=True) * terms.inverse, mine.real)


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
    zeros: tl.tensor,
    size: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """A block for each set, and after them one for each channel's parameters. A cancelled bias gets `zeros`."""
    which = tl.program_id(0)
    channel = which - by_set.rows * by_set.groups
    pdl_wait(PDL)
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
        if zeros is not None:
            tl.store(zeros + channel, 0.0)


@triton.jit
def input_gradient(
    x: tl.tensor,
    dy: tl.tensor,
    how: Affine,
    means: tl.tensor,
    dx: tl.tensor,
    totals: tl.tensor,
    sweep: Sweep,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Everything that depends on the channel alone is multiplied out first, which leaves two multiply-adds.

    The `totals` of a block's share of dx, if wanted, are parts of the bias gradient.
    """
    mine, terms = opening(how, sweep, TILE, PDL)
    plain, weighted = of_sets(means, sweep, mine, TILE)
    level, tilt = -plain * terms.inverse, -weighted * terms.inverse * terms.inverse
    total = tl.full((TILE[0], TILE[1]), 0, tl.float32)
    for step in range(mine.first, mine.last):
        offsets, masks, _count = locate(sweep, mine, step, TILE)
        xs, dys = load(x, (offsets, masks)), load(dy, locate(sweep, mine, step, TILE, True))
        for i in tl.static_range(DEPTH):
            centred, g = _recomputed(xs[i], dys[i], terms, how)
            value = g * terms.gain + (centred * tilt + level)
            tl.store(dx + offsets[i], value, masks[i])
            total += tl.where(masks[i], value, 0.0)
    if totals is not None:
        tl.store(totals + mine.slot, tl.sum(total, 1, keep_dims=True), mine.real)


def propose(problem: NormalisationGradient, planner: Planner[Gpu]) -> Iterator[Schedule]:
    call, x, _, scale, shift, moments, dy, dx, dbias, dscale, dshift = problem
    crossing = Crossing(call.sets, planner.device, x, dy)
    zeros, dbias = (dbias, None) if call.sets.cancel_bias(crossing.channels) else (None, dbias)
    summing, copying = crossing.sweep(summing=True), crossing.sweep(summing=dbias is not None)
    sums = crossing.partials(summing, "sums"), crossing.partials(summing, "weighted sums")
    table, totals = Table.of(sums[0], call.sets), dbias and crossing.partials(copying, "bias sums")
    means, sets = temporary("means", moments.shape, "float32"), table.rows * table.groups
    reading = {"x": x, "dy": dy, "how": affine(moments, scale, shift, call.activation)}
    combining = launch(
        combine_gradients,
        sets + (crossing.channels if dscale or dshift or zeros else 0),
        planner.device,
        sums=sums,
        by_set=table,
        by_channel=Table(crossing.channels, 1, 1, table.rows * table.parts),
        scale=scale,
        means=Written(means),
        dscale=dscale and Written(dscale),
        dshift=dshift and Written(dshift),
        zeros=zeros and Written(zeros),
        size=x.size / sets,
    )
    steps = (
        crossing.sweeping(partial_gradients, summing, sums=tuple(map(Written, sums)), **reading),
        combining,
        crossing.sweeping(
            input_gradient, copying, means=means, dx=Written(dx), totals=totals and Written(totals), **reading
        ),
    )
    cost = 3 * LAUNCH_COST + (2 * problem.bytes - dx.nbytes) / planner.device.bandwidth
    main = Schedule(steps, cost, "one pass for the sums, one for the input's gradient", crossing.tile._asdict())
    yield chain(main, planner.best(Gather.copy(totals, dbias)), main=main) if totals and dbias else main


NORMALISATION_GRADIENT = Algorithm("normalisation", NormalisationGradient, propose)
