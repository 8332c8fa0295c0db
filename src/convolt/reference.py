"""The slow, obvious float64 oracle, and the error that rounding may leave beside it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from .problem import ITEMSIZE, Activation, Axis, Call, ConvCall, GemmCall, UnfoldCall, accumulator

Array = np.ndarray
_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_LOWEST = {"gelu": -0.7517915, "gelu_tanh": -0.7524614, "silu": -1.2784645}  # where each turns from falling to rising
_erfc = np.vectorize(math.erfc, otypes=[np.float64])
SHRINKAGE = 2.0**-12  # the share of a sum of random terms that tensor cores may lose, however long it is
FEWEST_SUMS = 32  # whose norm is sure to be near its typical size


def activate(activation: Activation | None, x: Array) -> Array:
    match activation:
        case None:
            return x
        case ("relu", _):
            return np.maximum(x, 0)
        case ("leaky_relu", slope):
            return np.where(x < 0, slope * x, x)
        case ("gelu", _):
            return x / 2 * _erfc(-x / math.sqrt(2))
        case ("gelu_tanh", _):
            return x / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))
        case ("silu", _):
            return x / (1 + np.exp(-x))
        case ("sigmoid", _):
            return 1 / (1 + np.exp(-x))
    return np.tanh(x)


def _windows(axes: Sequence[Axis]) -> Iterator[tuple[Any, Any, Any]]:
    """For each tap: its index, the outputs at which it meets the input, and the input positions that it meets."""
    per_axis = []
    for a in axes:
        pairs = []
        for t in range(a.taps):
            outs = np.arange(a.out)
            ins = outs * a.stride + t * a.dilation - a.before
            if a.mode != "zeros":
                pads = max(a.before, 0), max(a.after, 0)
                ins = np.pad(np.arange(a.size), pads, _NUMPY_MODES[a.mode])[ins + pads[0]]  # type: ignore[call-overload]
            inside = (ins >= 0) & (ins < a.size)
            pairs.append((t, outs[inside], ins[inside]))
        per_axis.append(pairs)
    for picks in itertools.product(*per_axis):
        tap, met, read = zip(*picks)
        yield (..., *tap), (..., *np.ix_(*met)), (..., *np.ix_(*read))


def _convolve(call: ConvCall, want: str, input: Any, weight: Any, output: Any) -> tuple[Array, int]:
    shapes: Any = [getattr(input, "shape", call.input_shape), getattr(weight, "shape", call.weight_shape)]
    axes, groups, output_shape = call.geometry(*shapes)
    if want == "bias":
        total = np.moveaxis(output, -call.rank - 1, 0).reshape(output_shape[-call.rank - 1], -1)
        return total.sum(1), total.shape[1]
    result = np.zeros({"input": shapes[0], "weight": shapes[1], "output": output_shape}[want])
    tensors = {"input": input, "weight": weight, "output": output, want: result}

    def grouped(t: Array) -> Array:
        return t.reshape(
            math.prod(t.shape[: -call.rank - 1]), groups, t.shape[-call.rank - 1] // groups, *t.shape[-call.rank :]
        )

    x, y = (grouped(tensors[name]) for name in (("output", "input") if call.transposed else ("input", "output")))
    w = tensors["weight"].reshape(groups, -1, *shapes[1][1:])
    s = "dhw"[: call.rank]
    for tap, outs, ins in _windows(axes):
        if want == "weight":
            w[tap] = np.einsum(f"ngk{s},ngc{s}->gkc", y[outs], x[ins], optimize=True)
        elif (want == "input") != call.transposed:
            np.add.at(x, ins, np.einsum(f"ngk{s},gkc->ngc{s}", y[outs], w[tap], optimize=True))
        else:
            y[outs] += np.einsum(f"ngc{s},gkc->ngk{s}", x[ins], w[tap], optimize=True)
    return result, y.size * w[0, 0].size // max(result.size, 1) + 1


def _unfold(call: UnfoldCall, array: Array) -> tuple[Array, int]:
    axes, shape = call.geometry(array.shape)
    result = np.zeros(shape)
    image, columns = (array, result) if call.output_size is None else (result, array)
    columns = columns.reshape(*image.shape[: -len(axes)], *call.kernel_size, *(a.out for a in axes))
    for tap, outs, ins in _windows(axes):
        column = columns[(*tap, *[slice(None)] * len(axes))]
        if call.output_size is None:
            column[outs] = image[ins]
        else:
            image[ins] += column[outs]
    return result, math.prod(call.kernel_size)


def _linear(call: Call, arrays: Sequence[Any]) -> list[tuple[Array, int]]:
    """Each result before its activation, with the number of terms in one element's sum."""
    if isinstance(call, UnfoldCall):
        return [_unfold(call, *arrays)]
    if isinstance(call, GemmCall):
        a, b, c, alpha, bias = arrays
        a, b = a.mT if call.trans_a else a, b.mT if call.trans_b else b
        total = (call.alpha if alpha is None else alpha.item()) * (a @ b) + (0 if bias is None else bias)
        return [(total if c is None or call.beta == 0 else total + call.beta * c, a.shape[-1])]
    assert isinstance(call, ConvCall)
    *tensors, bias, residual = arrays
    added = (0 if bias is None else bias.reshape(-1, *[1] * call.rank)) + (0 if residual is None else residual)
    scale = tensors[2].reshape(-1, *[1] * call.rank) if call.scale is None else call.scale
    sums = (_convolve(call, want, *tensors) for want in call.wanted)
    return [(scale * total + added, terms) for total, terms in sums]


def _widened(arrays: Sequence[Any]) -> list[Any]:
    return [None if a is None else np.asarray(a).astype(np.float64) for a in arrays]


@np.errstate(all="ignore")
def evaluate(call: Call, arrays: Sequence[Any]) -> list[Array]:
    """The call's results in float64, from NumPy arrays in the order of `call.operands`."""
    return [activate(getattr(call, "activation", None), total) for total, _ in _linear(call, _widened(arrays))]


def unit(operands: str) -> float:
    """The relative error of one rounding of a sum of this type's products."""
    return float(np.finfo(accumulator(operands)).eps) / 2


@np.errstate(all="ignore")
def activated_tolerance(activation: Activation | None, total: Array, tolerance: Array, operands: str) -> Array:
    """How far the activation of a sum may stray, if the sum may stray by `tolerance`. It shrinks with the result.

    The function itself is allowed 8 roundings of its argument and 16 of its value, and may flush what is next to
    subnormal to zero.
    """
    if activation is None:
        return tolerance
    exact, reach = activate(activation, total), tolerance + 8 * unit(operands) * np.abs(total)
    ends = total - reach, total + reach
    extremes = (activate(activation, x) for x in (*ends, np.clip(_LOWEST.get(activation.name, 0), *ends)))
    moved = np.max([np.abs(value - exact) for value in extremes], axis=0)
    return moved + 16 * unit(operands) * np.abs(exact) + 2**10 * float(np.finfo(accumulator(operands)).tiny)


def spread(operands: str, result: str, terms: int, precision: str = "full") -> float:
    """How far a sum of `terms` products of this type may stray, as a share of Σ|x·w|."""
    short = (operands == "float32" and precision != "full") or (ITEMSIZE[operands], ITEMSIZE[result]) == (1, 2)
    product = 2.0**-10 if short else 0
    return product + (8 + math.sqrt(terms)) * unit(operands)


def winograd_spread(operands: str, taps: Sequence[int], precision: str) -> float:
    """How much further "fastest" may take a forward pass or a dgrad of random data, with a filter of these sizes.

    Its roundings follow a whole tile and not an element's own window, so this is a share of the largest √Σ(x·w)² in the
    result. It is over ten standard deviations at a tile's worst place.
    """
    axes = sum(n >= 3 for n in taps)
    return 2.0**-8 * 3**axes if precision == "fastest" and ITEMSIZE[operands] in (2, 4) and axes else 0


def tiniest(dtype: Any) -> float:
    return float(ml_dtypes.finfo(dtype).smallest_subnormal)


@np.errstate(all="ignore")
def tolerances(call: Call, arrays: Sequence[Any], dtype: str, precision: str = "full") -> list[Array]:
    """For each element of each result, how far its sum may stray: this grows with Σ|x·w| over its own window."""
    unsigned = call._replace(alpha=abs(call.alpha), beta=abs(call.beta)) if isinstance(call, GemmCall) else call
    if isinstance(call, ConvCall) and call.scale:
        unsigned = call._replace(scale=abs(call.scale))
    operands = next(a for a in arrays if a is not None).dtype.name
    activation = getattr(call, "activation", None)
    sums = _linear(unsigned, [None if a is None else np.abs(a) for a in _widened(arrays)])
    found = [spread(operands, dtype, terms, precision) * size for size, terms in sums]
    taps = arrays[1].shape[2:] if isinstance(call, ConvCall) and arrays[1] is not None else ()
    if isinstance(call, ConvCall) and (share := winograd_spread(operands, taps, precision)):
        squares = _linear(call, [None if a is None else a * a for a in _widened(arrays[:3])] + [None, None])
        for i, (want, (total, _)) in enumerate(zip(call.wanted, squares)):
            found[i] += share * math.sqrt(np.nanmax(total, initial=0)) if want in ("input", "output") else 0
    if activation:
        found = [activated_tolerance(activation, _linear(call, _widened(arrays))[0][0], found[0], operands)]
    return [tolerance + tiniest(dtype) for tolerance in found]


@np.errstate(all="ignore")
def misfit(got: Array, expected: Array, tolerance: Array) -> Array:
    """Each element's error over what is allowed, the result's own rounding included: at most 1 where it is right."""
    rounded = expected.astype(got.dtype).astype(np.float64)
    value = got.astype(np.float64)
    allowed = tolerance + float(ml_dtypes.finfo(got.dtype).eps) / 2 * (np.abs(expected) + tolerance)
    ratio = np.nan_to_num(np.abs(value - expected) / allowed, nan=np.inf, posinf=np.inf)
    return np.where((value == rounded) | (np.isnan(value) & np.isnan(expected)), 0, ratio)


def relative_error(got: Array, expected: Array) -> float:
    """The error's L2 norm over the exact result's."""
    return float(np.linalg.norm(got.astype(np.float64) - expected) / np.linalg.norm(expected))


def bias(got: Array, expected: Array) -> float:
    """The share by which `got` is too large as a whole, by least squares. Truncated additions make it negative."""
    return float(np.vdot(got.astype(np.float64) - expected, expected) / np.vdot(expected, expected))


@np.errstate(all="ignore")
def drift(got: Array, expected: Array, operands: str, precision: str = "full", winograd: float = 0) -> str:
    """What is wrong with these long sums of random terms, taken together; nothing if they are right.

    The bound on one element grows with Σ|x·w| and so outgrows a long sum itself. These two do not depend on length.
    `winograd` is the sums' `winograd_spread`.
    """
    kind = ml_dtypes.finfo(got.dtype)
    normal = (np.abs(expected) >= float(kind.tiny)) & (np.abs(expected) < float(kind.max) / 2)
    got, expected = got[normal], expected[normal]
    if got.size < FEWEST_SUMS:
        return ""
    rounded_adds = operands == "float64" or (operands, precision) == ("float32", "full")
    summing = 2**8 * unit(operands) if rounded_adds else SHRINKAGE
    products = spread(operands, got.dtype.name, 0, precision)
    allowed = summing + products + winograd / 4 + float(kind.eps) / 2
    if not (error := relative_error(got, expected)) <= allowed:
        return f"the relative L2 error is {error:.2g}, over {allowed:.2g}"
    noise = np.linalg.norm((got.astype(np.float64) - expected) * expected) / np.vdot(expected, expected)
    allowed = summing + products / 4 + 6 * noise  # roundings that fall either way stay within six standard errors
    if abs(slope := bias(got, expected)) > allowed:
        return (
            f"the sums are too {'large' if slope > 0 else 'small'} by a share of {abs(slope):.2g}, over {allowed:.2g}"
        )
    return ""
