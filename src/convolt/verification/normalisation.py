"""Checks the calls behind `torch.fuse` against float64, element by element.

Values are held to `SLACK` of the magnitudes that they are made of, beside the rounding of their own type.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import reference
from ..problem import Spec
from ..problem.blocks import BlockCall
from ..problem.normalisation import FoldingCall, NormalisationCall, NormalisationGradientCall, Sets
from ..runtime import Program
from . import guarded

Array = np.ndarray
Bounded = tuple[Array, Array]  # a value and its tolerance
Named = Mapping[str, Array]
CALLS = NormalisationCall, NormalisationGradientCall, FoldingCall, BlockCall
SLACK = 2.0**-16
MOST_BYTES = 2**28  # of a problem; the host holds about 20 times as much
RUNNING = ("running_mean", "running_variance", "batches")


def _drawn(name: str, spec: Spec, rng: np.random.Generator) -> Array:
    if name == "batches":
        return np.full(spec.shape, 3, spec.dtype)
    positive = name in ("running_variance", "moments")
    return (rng.uniform(0.5, 2, spec.shape) if positive else rng.standard_normal(spec.shape)).astype(spec.dtype)


def _by_sets(sets: Sets, x: Array, named: Named) -> tuple[Array, tuple[int, ...], Any, Any]:
    """x as (batch, groups, channels of one, positions), the axes of a set, and the scale and shift to match."""
    x = x.reshape(len(x), sets.groups, x.shape[1] // sets.groups, -1)
    scale, shift = (named[n].reshape(sets.groups, -1, 1) if n in named else v for n, v in (("scale", 1), ("shift", 0)))
    return x, (0, 2, 3) if sets.pooled else (2, 3), scale, shift


def _forward(call: NormalisationCall, x: Array, named: Named) -> list[Bounded]:
    """The result, the moments, and the running statistics that are given."""
    x, axes, scale, shift = _by_sets(call.sets, x, named)
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    inverse = 1 / np.sqrt(variance + call.eps)
    slack = SLACK * (1 + abs(mean) * inverse)
    z, steepest = (x - mean) * inverse * scale + shift, reference.steepest(call.activation)
    result = reference.activate(call.activation, z), steepest * slack * (abs(z) + abs(scale) + abs(shift))
    moments = np.stack([mean, inverse], -1), np.stack([slack / inverse, slack * inverse], -1)
    if "running_mean" not in named:
        return [result, moments]
    counted, size = [(named["batches"] + 1, np.zeros(()))] if "batches" in named else [], x.size // mean.size
    momentum = 1 / counted[0][0] if counted and call.momentum is None else call.momentum or 0
    news = mean.ravel() + named.get("bias", 0), variance.ravel() * size / (size - 1)
    running = [
        ((1 - momentum) * named[name] + momentum * new, slack.ravel() * (1 + abs(new)))
        for name, new in zip(RUNNING, news)
    ]
    return [result, moments, *running, *counted]


def _gradient(call: NormalisationGradientCall, named: Named) -> list[Bounded]:
    """Near a kink of the activation, the slope of either side is right."""
    x, axes, scale, shift = _by_sets(call.sets, named["input"], named)
    mean, inverse = (named["moments"][..., i, None, None] for i in (0, 1))
    dy, normal = named["grad_output"].reshape(x.shape), (x - mean) * inverse
    z, step = normal * scale + shift, SLACK * (abs(normal * scale) + abs(shift) + 1)
    below, at, above = (reference.activate(call.activation, z + side * step) for side in (-1, 0, 1))
    g, doubt = dy * (above - below) / (2 * step), abs(dy) * (abs(above - 2 * at + below) / step + SLACK)

    def gradients(g: Array, normal: Array, sign: int) -> dict[str, Array]:
        scaled = g * (scale if sign < 0 else abs(scale))
        means = scaled.mean(axes, keepdims=True) + normal * (scaled * normal).mean(axes, keepdims=True)
        dx = inverse * (scaled + sign * means)
        dbias = dx.sum((0, 3)) * (not call.sets.cancel_bias(named["input"].shape[1]))
        return {"input": dx, "bias": dbias, "scale": (g * normal).sum((0, 3)), "shift": g.sum((0, 3))}

    values, tolerances = gradients(g, normal, -1), gradients(doubt, abs(normal), 1)
    return [(values[name], tolerances[name]) for name in values if name in named]


def _folding(call: FoldingCall, named: Named) -> list[Bounded]:
    gain = named.get("scale", 1) / np.sqrt(named["running_variance"] + call.eps)
    weight = named["weight"].reshape(len(gain), -1) * gain[:, None]
    terms = np.stack([named.get("bias", 0) * gain, -named["running_mean"] * gain, named.get("shift", 0 * gain)])
    return [(weight, SLACK * abs(weight)), (terms.sum(0), SLACK * abs(terms).sum(0))]


def _block(call: BlockCall, given: Named, named: Named, y: Array, precision: str) -> list[Bounded]:
    """The statistics are those of `y`, the convolution's output as it was stored."""
    dtype, cancelled = given["input"].dtype, call.norm.sets.cancel_bias(y.shape[1])
    weight, bias = given["weight"].astype(dtype), None if cancelled else given.get("bias")
    operands = given["input"], weight, None, None if bias is None else bias.astype(dtype), None
    (output,) = reference.evaluate(call.conv, operands)
    (tolerance,) = reference.tolerances(call.conv, operands, dtype.name, precision)
    cast = [(weight.astype(np.float64), np.zeros(()))] if given["weight"].dtype != dtype else []
    result, moments, *running = _forward(call.norm, y.astype(np.float64), named)
    return [result, moments, (output, tolerance), *cast, *running]


def verify(program: Program) -> None:
    """Raises `WrongResult` unless the program's schedule is right. Its call is one of `CALLS`."""
    call: Any = program.call
    if program.problem.bytes > MOST_BYTES:
        raise MemoryError(f"a normalisation of {program.problem.bytes} bytes is too large to check")
    rng = np.random.default_rng(0)
    given = {name: _drawn(name, spec, rng) for name, spec in zip(call.operands, program.specs) if spec}
    named = {name: array.astype(np.float64) for name, array in given.items()}
    results = guarded.run(program, [*given.values()], updated=() if isinstance(call, FoldingCall) else RUNNING)
    if isinstance(call, NormalisationCall):
        bounded = _forward(call, named["input"], named)
    elif isinstance(call, BlockCall):
        bounded = _block(call, given, named, results[2], program.options.precision or "full")
    else:
        bounded = (_folding if isinstance(call, FoldingCall) else _gradient)(call, named)
    for got, (value, tolerance) in zip(results, bounded, strict=True):
        got = got.astype(np.float64) if got.dtype.kind == "i" else got
        tolerance = np.broadcast_to(tolerance, value.shape) + reference.tiniest(got.dtype)
        guarded.compare([got], [value.reshape(got.shape)], [tolerance.reshape(got.shape)])
