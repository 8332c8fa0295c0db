"""Batch, instance, group, layer and RMS norms."""

from typing import NamedTuple

from ..autodiff import Variable, derived
from ..values import Value
from .reductions import per_channel, pixel_sums, summed


class Tracked(NamedTuple):
    """The inputs that hold a batch norm's running statistics."""

    mean: Value
    variance: Value
    momentum: float


def _spread(parameter: Variable | None, x: Value) -> Value | None:
    return parameter.value.reshape(per_channel(x.shape, pooled=True)) if parameter else None


def _affine(normalised: Value, scale: Value | None, shift: Value | None, dtype: str) -> Value:
    return normalised.graph.elementwise("add", normalised * (scale or 1), shift or 0, dtype=dtype)


def _parameter_gradients(dy: Value, normalised: Value, *parameters: Variable | None) -> list[Value | None]:
    pairs = zip(parameters, (dy * normalised, dy))
    return [pixel_sums(terms, pooled=True).reshape(p.shape) if p else None for p, terms in pairs]


def over_pixels(
    x: Variable,
    weight: Variable | None,
    bias: Variable | None,
    eps: float,
    dtype: str,
    pooled: bool = False,
    width: int = 1,
    running: Tracked | None = None,
) -> Variable:
    """Normalise groups of `width` channels, in each sample or `pooled` over the batch."""
    graph, shape = x.value.graph, per_channel(x.shape, pooled)
    args, detail = (x.value, *(running or ())[:2]), (width, eps, running and running.momentum)
    mean, rstd = (graph.add(op, args, detail, shape, "float32") for op in ("mean", "rstd"))
    graph.effects += [mean] if running else []
    scale, centred = _spread(weight, x.value), x.value - mean  # the mean is not folded into the shift: it may be large
    gain = rstd * (scale or 1)

    def rule(dy: Value) -> list[Value | None]:
        share, normalised = graph.number(mean.size / (x.value.size * width)), centred * rstd
        # Within a group of one, the scale is a common factor, and these sums are the parameters' gradients too.
        inside, outside = (scale, rstd) if width > 1 else (None, gain)
        along, across = (pixel_sums(terms, pooled, width, inside) * share * outside for terms in (dy, dy * normalised))
        detail = "centred" if width == 1 else None  # each channel's sum is zero, which a bias before it can use
        dx = graph.elementwise("sub", dy * gain, centred * (across * rstd) + along, detail=detail, dtype=x.dtype)
        return [dx, *_parameter_gradients(dy, normalised, weight, bias)]

    return derived(_affine(centred, gain, _spread(bias, x.value), dtype), [x, weight, bias], rule)


def by_statistics(
    x: Variable,
    mean: Variable,
    variance: Variable,
    weight: Variable | None,
    bias: Variable | None,
    eps: float,
    dtype: str,
) -> Variable:
    """An evaluating batch norm. It is never folded into a filter, whose type may lack the range."""
    centre, spread, scale, shift = (_spread(operand, x.value) for operand in (mean, variance, weight, bias))
    assert centre and spread
    centred, rstd = x.value - centre, (spread + eps).apply("rsqrt")
    gain = rstd * (scale or 1)

    def rule(dy: Value) -> list[Value | None]:
        return [(dy * gain).to(x.dtype), *_parameter_gradients(dy, centred * rstd, weight, bias)]

    return derived(_affine(centred, gain, shift, dtype), [x, weight, bias], rule)


def over_channels(
    x: Variable, weight: Variable | None, bias: Variable | None, eps: float, dtype: str, centre: bool = True
) -> Variable:
    """A layer norm of each pixel, or without `centre` an RMS norm."""
    share, scale = x.value.graph.number(1 / x.shape[1]), _spread(weight, x.value)

    def mean(terms: Value) -> Value:
        return summed(terms, [1]) * share

    centred = x.value - mean(x.value) if centre else x.value
    rstd = (mean(centred * centred) + eps).apply("rsqrt")
    normalised = centred * rstd

    def rule(dy: Value) -> list[Value | None]:
        scaled = dy * (scale or 1)
        projected = scaled - normalised * mean(scaled * normalised) - (mean(scaled) if centre else 0)
        dx = dy.graph.elementwise("mul", projected, rstd, dtype=x.dtype)
        return [dx, *_parameter_gradients(dy, normalised, weight, bias)]

    return derived(_affine(normalised, scale, _spread(bias, x.value), dtype), [x, weight, bias], rule)


def unit_length(x: Variable, axis: int, eps: float, dtype: str) -> Variable:
    """x / max(|x|, eps), with the length taken along one axis."""
    length = summed(x.value * x.value, [axis]).apply("sqrt")
    shrink = 1 / length.apply("maximum", eps)
    unit = x.value.graph.elementwise("mul", x.value, shrink, dtype=dtype)

    def rule(dy: Value) -> list[Value]:
        along = (length >= eps).where(summed(dy * unit, [axis]), 0)
        return [dy.graph.elementwise("mul", dy - unit * along, shrink, dtype=x.dtype)]

    return derived(unit, [x], rule)
