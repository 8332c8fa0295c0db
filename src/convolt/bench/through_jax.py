"""A layer under `jax.jit`, beside `lax.conv_general_dilated`. Times are wall-clock, so XLA's dispatch counts."""

import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import convolt

from . import timing
from .cases import Case, Layer, Setup

QUEUED = 10
TOLERANCE = 3e-2  # of the largest value, unless both sides promise float32 or better
EXACT_TOLERANCE = 1e-3


def describe(setup: Setup) -> tuple[str, str]:
    jax.config.update("jax_enable_x64", setup.dtype == "float64")
    return jax.devices(setup.place)[0].device_kind, f"lax.conv_general_dilated in JAX {jax.__version__}"


def _ours(layer: Layer, last: bool) -> Callable[..., Any]:
    arguments = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation, "groups": layer.groups}
    arguments |= {"output_padding": layer.output_padding} if layer.transposed else {}
    function, channels = getattr(convolt.jax, layer.call.name), -1 if last else 1

    def run(x: Any, w: Any) -> Any:
        y = function(jnp.moveaxis(x, channels, 1), jnp.moveaxis(w, channels, 1), channels_last=last, **arguments)
        return jnp.moveaxis(y, 1, channels)

    return run


def _stored(shape: tuple[int, ...], last: bool) -> tuple[int, ...]:
    return (shape[0], *shape[2:], shape[1]) if last else shape


def _theirs(layer: Layer, last: bool, precision: str) -> Callable[..., Any]:
    """A transposed layer is the transpose of a convolution, which JAX writes as one `conv_general_dilated`."""
    rank = len(layer.stride)
    order = (0, rank + 1, *range(1, rank + 1)) if last else tuple(range(rank + 2))
    padding, numbers = [(p, p) for p in layer.padding], jax.lax.ConvDimensionNumbers(order, order, order)

    def convolve(x: Any, w: Any) -> Any:
        geometry = layer.stride, padding, None, layer.dilation, numbers, layer.groups
        return jax.lax.conv_general_dilated(x, w, *geometry, precision="highest" if precision == "full" else None)

    def transposed(x: Any, w: Any) -> Any:
        output = jax.ShapeDtypeStruct(_stored(layer.output, last), x.dtype)
        return jax.linear_transpose(lambda y: convolve(y, w), output)(x)[0]

    return transposed if layer.transposed else convolve


def _pass(function: Callable[..., Any], direction: str) -> Callable[..., Any]:
    """XLA drops whatever the result does not need."""
    if direction == "fwd":
        return jax.jit(lambda x, w, dy: function(x, w))
    return jax.jit(lambda x, w, dy: jax.vjp(function, x, w)[1](dy)[direction == "wgrad"])


def _microseconds(function: Callable[..., Any], arrays: list[Any]) -> float:
    def burst() -> None:
        for _ in range(QUEUED):
            result = function(*arrays)
        result.block_until_ready()

    return 1e6 * statistics.median(timing.seconds(burst) for _ in range(3)) / QUEUED


def measure(case: Case, time_peer: bool, setup: Setup) -> dict[str, Any]:
    describe(setup)
    layer, last = case.layer, case.layout == "last"
    shapes = [_stored(shape, last) for shape in (layer.input, layer.weight, layer.output)]
    with jax.default_device(jax.devices(setup.place)[0]), convolt.options(**setup.options):
        arrays = [jax.random.normal(jax.random.key(i), shape, jnp.dtype(case.dtype)) for i, shape in enumerate(shapes)]
        ours, peer = (_pass(f, case.direction) for f in (_ours(layer, last), _theirs(layer, last, setup.precision)))
        got, expected = (function(*arrays).astype("float32") for function in (ours, peer))
        error = float(abs(got - expected).max() / abs(expected).max())
        exact = arrays[0].itemsize >= 4 and setup.precision == "full"
        right = error <= (EXACT_TOLERANCE if exact else TOLERANCE)
        found = {"convolt_us": _microseconds(ours, arrays), "note": "" if right else f"differs from JAX by {error:.2g}"}
        return found | ({"peer_us": _microseconds(peer, arrays)} if time_peer else {})
