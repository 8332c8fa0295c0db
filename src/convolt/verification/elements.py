"""The sampled checker: single elements of a problem's result in float64, by gathering their terms.

`xp` is NumPy or torch. The index arithmetic is its own, so that it shares no mistake with the kernels' iteration space.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import reference
from ..problem import Axis, Conv, Gather, Gemm, Prologue, View
from . import intervals

Array = Any
Part = Conv | Gemm | Gather
Fetch = Callable[[View, Array], Array]
"""The float64 values of a view's array at these offsets from its first element."""

MOST_SAMPLES = 4096
CHUNK, HOST_CHUNK = 2**23, 2**16  # products gathered at a time; NumPy is quickest while its arrays stay in the L2
TYPICAL_SHARE = 2.0**-7  # of the root of the sum of the squared products
LONG = 1024  # terms; in so many, the operands' own roundings average out


def unravel(flat: Array, shape: Sequence[int]) -> list[Array]:
    return [flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def picks(shape: Sequence[int], count: int) -> np.ndarray:
    """Flat indices: the first and the last, then some at corners, on borders and anywhere."""
    rng = np.random.default_rng(0)
    on_border, flat = rng.choice([1, 0.4, 0], count), np.zeros(count, np.int64)
    for size in shape:
        ends, anywhere = rng.choice([0, size - 1], count), rng.integers(0, size, count)
        flat = flat * size + np.where(rng.random(count) < on_border, ends, anywhere)
    flat[:2] = 0, math.prod(shape) - 1
    return flat


def affordable(part: Part, products: int, fewest: int, terms: Array | None = None) -> np.ndarray:
    """As many `picks` of its result as take about so many `products`. `terms` lists the only ones that are not zero."""
    length = math.prod(summed(part)) if terms is None else len(terms)
    return picks(part.result.shape, min(max(products // max(length, 1), fewest), MOST_SAMPLES))


def summed(part: Part) -> tuple[int, ...]:
    """The axes over which one element of the result is summed."""
    if not isinstance(part, Conv):
        return (part.k,) if isinstance(part, Gemm) else part.over
    if part.role == "wgrad":
        return part.batch, *part.y.shape[2:]
    return part.c if part.role == "forward" else part.k, *part.w.shape[3:]


def _divided(xp: Any, index: Array, divisor: int) -> Array:
    return index if divisor == 1 else xp.where(index % divisor == 0, index // divisor, -1)


def _folded(xp: Any, index: Array, size: int, mode: str) -> Array:
    """The input position that a padded one shows."""
    if mode == "reflect":
        return size - 1 - abs(size - 1 - abs(index))
    return xp.clip(index, 0, size - 1) if mode == "replicate" else index % size if mode == "circular" else index


def _factors(xp: Any, part: Part, at: list[Array], term: list[Array]) -> list[tuple[View, list[Array]]]:
    """Where the factors of each term of each element lie. A coordinate out of range stands for zero."""
    if isinstance(part, Gemm):
        return [(part.a, [*at[:-1], *term]), (part.b, [*at[:-2], *term, at[-1]])]
    if isinstance(part, Gather):
        if part.source is None:
            return []
        reached = [i.start + sum(step * loop for step, loop in zip(i.steps, at + term)) for i in part.indices]
        indexed = zip(reached, part.indices, part.source.shape)
        place = [xp.where(r % i.divisor == 0, _folded(xp, r // i.divisor, n, i.mode), -1) for r, i, n in indexed]
        return [(part.source, place), *([(part.factor, at + term)] if part.factor else [])]
    if part.role == "wgrad":
        (group, k, c, *taps), (n, *outs) = at, term
    elif part.role == "forward":
        (n, channel, *outs), (c, *taps) = at, term
        group, k = channel // part.k, channel % part.k
    else:
        (n, channel, *ins), (k, *taps) = at, term
        group, c = channel // part.c, channel % part.c
        outs = [_divided(xp, i + a.before - t * a.dilation, a.stride) for a, i, t in zip(part.axes, ins, taps)]
    if part.role != "dgrad":
        ins = [o * a.stride + (t * a.dilation - a.before) for a, o, t in zip(part.axes, outs, taps)]
        ins = [_folded(xp, i, a.size, a.mode) for a, i in zip(part.axes, ins)]
    places = {"x": [n, group * part.c + c, *ins], "w": [group, k, c, *taps], "y": [n, group * part.k + k, *outs]}
    return [(getattr(part, name), place) for name, place in places.items() if name != part.written]


def offsets(view: View, place: Sequence[Array]) -> Array:
    return view.offset + sum(index * stride for index, stride in zip(place, view.strides))


def read(xp: Any, fetch: Fetch, view: View, place: Sequence[Array], prologue: Prologue | None = None) -> Array:
    """With a `prologue`, which needs NumPy, what that makes of the view's elements."""
    inside: Any = True
    for index, size in zip(place, view.shape):
        inside = (index >= 0) & (index < size) & inside
    values = fetch(view, offsets(view, place) * inside)
    if prologue:
        operands = values, *(read(xp, fetch, table, place[:2]) for table in prologue.operands)
        given = list(map(intervals.Interval.exactly, operands))
        values = intervals.evaluate(prologue.expression, prologue.expression.results, lambda op, _: given[op.detail])
        values = values[0].middle
    return xp.where(inside, values, 0)


def _showing(axis: Axis, index: int) -> list[int]:
    """The positions that show an input's, counted from the start of the padding."""
    padding = np.r_[-axis.before : 0, axis.size : axis.size + axis.after]
    return [
        int(at) + max(axis.before, 0) for at in (index, *padding[_folded(np, padding, axis.size, axis.mode) == index])
    ]


def _through_padding(xp: Any, fetch: Fetch, part: Conv, flat: Array, precision: str) -> tuple[np.ndarray, np.ndarray]:
    """A data gradient as sums of the padded input's gradient."""
    shape = (*part.x.shape[:2], *(max(a.before, 0) + a.size + max(a.after, 0) for a in part.axes))
    owners, places = [], []
    for owner, (n, channel, *ins) in enumerate(zip(*unravel(np.array(flat.tolist()), part.x.shape))):
        for place in itertools.product(*(_showing(a, i) for a, i in zip(part.axes, ins))):
            owners.append(owner)
            places.append(np.ravel_multi_index((n, channel, *place), shape))
    crops = tuple(min(before, 0) for before in part.before)
    padded = part._replace(x=part.x._replace(shape=shape), before=crops, padding_mode="zeros")
    values, tolerances = exact(xp, fetch, padded, xp.asarray(places, device=flat.device), precision)
    return np.bincount(owners, values), np.bincount(owners, tolerances)


def _winograd_spread(part: Part, precision: str) -> float:
    if not isinstance(part, Conv) or part.role == "wgrad":
        return 0
    return reference.winograd_spread(part.dtype, part.w.shape[3:], precision)


def exact(
    xp: Any, fetch: Fetch, part: Part, flat: Array, precision: str, terms: Array | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The values of these elements of a problem, and how far each may stray before it is rounded.

    `terms` lists the only terms that are not zero. The operands must be random with mean zero, because a long sum
    is also held to a small share of its typical size.
    """
    if isinstance(part, Conv) and part.role == "dgrad" and part.padding_mode != "zeros":
        return _through_padding(xp, fetch, part, flat, precision)
    at, axes, count = unravel(flat[:, None], part.result.shape), summed(part), math.prod(summed(part))
    terms = xp.arange(count, device=flat.device) if terms is None else terms
    totals = xp.zeros((3, len(flat)), dtype=xp.float64, device=flat.device)
    for start in range(0, len(terms), step := max((HOST_CHUNK if xp is np else CHUNK) // len(flat), 1)):
        factors = _factors(xp, part, at, unravel(terms[None, start : start + step], axes))
        prologues = getattr(part, "prologue", None), None  # x is the first factor
        products: Array = math.prod(read(xp, fetch, *factor, prologue) for factor, prologue in zip(factors, prologues))
        if factors:  # a gather without a source gives zeros
            totals += xp.stack([values.sum(1) for values in (products, abs(products), products * products)])
    total, size, squares = np.array(totals.tolist())
    dtype = getattr(part, "dtype", part.result.dtype)
    bound, typical = reference.spread(dtype, part.result.dtype, len(terms), precision) * size, np.sqrt(squares)
    if any(isinstance(view, View) and view.overlaps_itself for view in part):  # equal terms round the same way
        bound += len(terms) * reference.unit(dtype) / 2 * abs(total)
        typical += abs(total)
    tolerance = np.minimum(bound, TYPICAL_SHARE * typical)
    if share := _winograd_spread(part, precision):
        tolerance += share * typical.max()

    bias, residual, activation, alpha, beta, *_ = part.epilogue
    scale, *added = (
        np.array(read(xp, fetch, value, at)[:, 0].tolist()) if isinstance(value, View) else value or 0
        for value in (alpha, bias, residual)
    )
    addends: Any = scale * total, added[0], beta * added[1]
    tolerance = abs(scale) * tolerance + reference.spread(dtype, dtype, 0) * sum(map(abs, addends))
    with np.errstate(over="ignore"):
        total = np.asarray(sum(addends))
        return reference.activate(activation, total), reference.activated_tolerance(activation, total, tolerance, dtype)


def drift(part: Part, got: np.ndarray, expected: np.ndarray, precision: str) -> str:
    """`reference.drift`, if these elements of a problem's result are long sums of terms that differ."""
    if math.prod(summed(part)) < LONG or part.epilogue.activation:
        return ""
    if any(isinstance(view, View) and view.overlaps_itself for view in part):
        return ""
    dtype = getattr(part, "dtype", part.result.dtype)
    return reference.drift(got, expected, dtype, precision, _winograd_spread(part, precision))


def fault(
    xp: Any,
    fetch: Fetch,
    part: Part,
    flat: Array,
    got: np.ndarray,
    precision: str,
    shape: Sequence[int],
    terms: Array = None,
    steered: int = 0,
) -> str:
    """What is wrong with these sampled elements of a problem's result; nothing if they are right.

    The last `steered` were picked for their values, so their roundings may all fall one way, and show no drift.
    """
    expected, tolerance = exact(xp, fetch, part, flat, precision, terms)
    misfit = reference.misfit(got, expected, tolerance + reference.tiniest(got.dtype))
    if misfit[worst := misfit.argmax()] <= 1:
        _, once = np.unique(flat.tolist()[: len(flat) - steered], return_index=True)  # corners are picked many times
        return drift(part, got[once], expected[once], precision)
    return (
        f"{np.count_nonzero(misfit > 1)} of {len(got)} sampled elements are wrong; at "
        f"{tuple(unravel(int(flat[worst]), shape))} got {float(got[worst]):.7g}, "
        f"expected {expected[worst]:.7g}"
    )
