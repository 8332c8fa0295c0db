"""Convolution, with the padding or nearest upsampling before it absorbed."""

from typing import NamedTuple

from ...problem import ConvCall, Index
from ...problem.records import each_mode
from ...problem.views import Shape
from ..autodiff import Variable, derived
from ..values import Value
from .reductions import per_channel, pixel_sums


class Padded(NamedTuple):
    """The `origin` of a variable that is `source` with these amounts before and after each spatial axis."""

    source: Variable
    padding: tuple[tuple[int, int], ...]
    mode: str


class Upsampled(NamedTuple):
    """The `origin` of a variable that repeats each pixel of `source` this often along each spatial axis."""

    source: Variable
    factors: Shape


class Convolved(NamedTuple):
    """The `origin` of a convolution's result: `convolve`'s arguments."""

    call: ConvCall
    x: Variable
    weight: Variable
    bias: Variable | None
    dtype: str
    precision: str


class Layer(NamedTuple):
    """The `detail` of a "conv" value: which tensor of `call` it is, and the names of its arguments in the call."""

    call: ConvCall
    want: str
    operands: tuple[str, str]
    precision: str


def _amounts(call: ConvCall, x: Variable, weight: Variable) -> tuple[tuple[int, int], ...]:
    """The layer's padding in numbers, even if it was given as "same"."""
    return tuple((axis.before, max(axis.after, 0)) for axis in call.geometry(x.shape, weight.shape)[0])


def _without_padding(call: ConvCall, x: Variable, weight: Variable) -> tuple[ConvCall, Variable]:
    while isinstance(x.origin, Padded) and not call.transposed:
        source, inner, mode = x.origin
        axes = list(zip(inner, _amounts(call, x, weight), each_mode(call.padding_mode, call.rank)))
        if any(any(first) and any(then) and {mode, own} != {"zeros"} for first, then, own in axes):
            break
        modes = tuple(mode if any(first) else own if any(then) else "zeros" for first, then, own in axes)
        padding = tuple((first[0] + then[0], first[1] + then[1]) for first, then, _ in axes)
        call, x = call._replace(padding=padding, padding_mode=modes if len(set(modes)) > 1 else modes[0]), source
    return call, x


def _without_upsampling(call: ConvCall, x: Variable, weight: Variable) -> tuple[ConvCall, Variable, Variable]:
    """A filter over repeated pixels is a transposed convolution by sums of its taps: 4 products for 9 in 2-D."""
    plain = max(*call.stride, *call.dilation) == call.groups == 1 and call.padding_mode == "zeros"
    if not (isinstance(x.origin, Upsampled) and plain) or call.transposed or weight.needs_gradient:
        return call, x, weight
    factors, (k, c, *taps) = x.origin.factors, weight.shape
    padding = tuple((n - 1 - a, n - 1 - b) for n, (a, b) in zip(taps, _amounts(call, x, weight)))
    if min(map(min, padding)) < 0:
        return call, x, weight
    # Tap t of the new filter is the sum over j < factor of the old one's tap (taps - 1) - t + j.
    rank = call.rank
    indices = [Index(tuple(int(j == i) for j in range(2 + 2 * rank))) for i in (1, 0)]
    for i, n in enumerate(taps):
        indices.append(Index(tuple((j == 2 + rank + i) - (j == 2 + i) for j in range(2 + 2 * rank)), n - 1))
    shape = c, k, *(n + factor - 1 for n, factor in zip(taps, factors))
    folded = weight.value.graph.add("gather", (weight.value,), (tuple(indices), factors), shape, weight.dtype)
    return call._replace(transposed=True, stride=factors, padding=padding), x.origin.source, Variable(folded)


def _without_idle_taps(call: ConvCall, x: Variable, weight: Variable) -> tuple[ConvCall, Variable]:
    """Taps that meet only zero padding are dropped, so the first frame of a causal video layer costs a 2-D one."""
    if call.transposed or call.padding_mode != "zeros" or weight.needs_gradient:
        return call, weight
    taps, padding = weight.value, []
    for i, axis in enumerate(call.geometry(x.shape, weight.shape)[0]):
        travel = (axis.out - 1) * axis.stride
        first, last = (max(overhang - travel, 0) // axis.dilation for overhang in (axis.before, axis.after))
        if first + last >= axis.taps:
            return call, weight
        taps = taps.narrow(2 + i, first, axis.taps - first - last)
        padding.append((axis.before - first * axis.dilation, max(axis.after - last * axis.dilation, 0)))
    return (call, weight) if taps is weight.value else (call._replace(padding=tuple(padding)), Variable(taps))


def convolve(
    call: ConvCall, x: Variable, weight: Variable, bias: Variable | None, dtype: str, precision: str
) -> Variable:
    """Computes in `dtype`. The bias is an ordinary addition, which the epilogue takes later."""
    call, x = _without_padding(call, x, weight)
    call, x, weight = _without_upsampling(call, x, weight)
    call, weight = _without_idle_taps(call, x, weight)
    graph, input, filter = x.value.graph, x.value.to(dtype), weight.value.to(dtype)
    graph.filters.add(filter)

    def solved(want: str, shape: Shape, dtype: str, **operands: Value) -> Value:
        first, second = operands
        return graph.add("conv", operands.values(), Layer(call, want, (first, second), precision), shape, dtype)

    y = solved("output", call.geometry(x.shape, weight.shape)[2], dtype, input=input, weight=filter)
    if bias:
        y = graph.elementwise("add", y, bias.value.reshape(per_channel(y.shape, pooled=True)), dtype=dtype)

    def rule(gradient: Value) -> list[Value | None]:
        dy = gradient.to(dtype)
        dx = solved("input", x.shape, dtype, grad_output=dy, weight=filter)
        # The accumulator's float32 goes straight to a float32 parameter.
        dw = solved(
            "weight", weight.shape, "float32" if weight.dtype == "float32" else dtype, input=input, grad_output=dy
        )
        if bias and gradient.detail == "centred":
            return [dx, dw, graph.zeros(bias.shape, bias.dtype)]
        return [dx, dw, pixel_sums(dy, pooled=True).reshape(bias.shape) if bias else None]

    return derived(y, [x, weight, bias], rule, Convolved(call, x, weight, bias, dtype, precision))
