"""`jax.lax.conv_general_dilated`, in terms of convolt's convolution and transposed convolution."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core.primitives import conv_general_dilated_p

from .. import settings
from ..errors import ArgumentError, ArgumentTypeError
from ..problem import ConvCall
from ..problem.views import FLOATS, Shape
from ..settings import Options
from .autodiff import apply

NAME = "conv_general_dilated"


class Window(NamedTuple):
    """lax's geometry, with an entry for each spatial axis."""

    strides: Shape
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: Shape
    rhs_dilation: Shape


def conv_general_dilated(
    lhs: Any,
    rhs: Any,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, for real floating-point arrays of up to three spatial axes.

    As in lax, a GPU rounds float32 operands to TF32 unless `precision`, or else `jax.default_matmul_precision`, is
    "highest". `convolt.options(precision=...)` decides wherever JAX does not ask for the highest.
    """
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        raise ArgumentError(f"{NAME}: precision={precision} is not served; expected 'default', 'high' or 'highest'")
    lhs, rhs = jnp.asarray(lhs), jnp.asarray(rhs)
    arguments: tuple[Any, ...] = window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
    arguments += feature_group_count, batch_group_count, precision, preferred_element_type
    # lax checks the arguments and brings them to one form. Nothing of its trace is run.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        shapes = (jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (lhs, rhs))
        traced = jax.make_jaxpr(lambda *arrays: lax.conv_general_dilated(*arrays, *arguments))(*shapes)
    (found,) = (equation.params for equation in traced.eqns if equation.primitive is conv_general_dilated_p)
    (result,) = traced.out_avals

    if lhs.ndim > 5:
        raise ArgumentError(f"{NAME}: up to 3 spatial axes are served, got {lhs.ndim - 2} (lhs {lhs.shape})")
    if lhs.dtype.name not in FLOATS:
        raise ArgumentTypeError(f"{NAME}: {lhs.dtype} is not served; lhs and rhs must be one of {', '.join(FLOATS)}")
    asked, options = found["precision"], settings.current()
    if not (asked is None or (isinstance(asked, tuple) and lax.Precision.HIGHEST not in asked)):
        options = options._replace(precision="full")
    window = Window(*(found[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")))
    groups = int(feature_group_count), int(batch_group_count)
    y = _convolve(lhs, rhs, window, found["dimension_numbers"], groups, result.shape, result.dtype, options)
    return y if out_sharding is None else jax.reshard(y, out_sharding)


@partial(jax.jit, static_argnums=range(2, 8))  # so that the transpositions cancel in an eager call too
def _convolve(
    lhs: Any, rhs: Any, window: Window, numbers: Any, groups: Shape, shape: Shape, dtype: Any, options: Options
) -> jax.Array:
    wide = jnp.promote_types(lhs.dtype, dtype)
    x, w = lhs.transpose(numbers.lhs_spec).astype(wide), rhs.transpose(numbers.rhs_spec).astype(wide)
    feature_groups, batch_groups = groups
    if batch_groups > 1:  # each part of the batch becomes a group of channels
        x = jnp.concatenate(jnp.split(x, batch_groups), 1)
    sizes, last = tuple(shape[axis] for axis in numbers.out_spec), numbers.lhs_spec[1] == lhs.ndim - 1
    with settings.using(options):
        if lhs.ndim == 2:
            point = Window((1,), ((0, 0),), (1,), (1,))
            y = _canonical(x[..., None], w[..., None], point, feature_groups * batch_groups, (*sizes, 1), last)[..., 0]
        else:
            y = _canonical(x, w, window, feature_groups * batch_groups, sizes, last)
    return y.transpose(np.argsort(numbers.out_spec).tolist()).astype(dtype)


def _canonical(x: Any, w: Any, window: Window, groups: int, shape: Shape, channels_last: bool) -> jax.Array:
    """The result, of `shape`, for x (N, C, ...) and w (K, C / groups, ...)."""
    rank, (strides, padding, lhs_dilation, rhs_dilation) = x.ndim - 2, window

    def run(x: Any, w: Any, transposed: bool, stride: Shape, padding: Any) -> jax.Array:
        call = ConvCall.parse(NAME, rank, transposed, stride, padding, rhs_dilation, groups)
        return apply(call._replace(channels_last=channels_last), (x, w, None, None, None), tf32=True)

    if 0 in (*shape, *x.shape, *w.shape):
        return jnp.zeros_like(x, shape=shape)
    if set(lhs_dilation) == {1}:
        return run(x, w, False, strides, padding)

    # A dilated input makes a transposed convolution. Its filter is flipped and has the channels the other way round,
    # and its padding counts what is cropped from the full result.
    grouped = jnp.flip(w, range(2, w.ndim)).reshape(groups, -1, *w.shape[1:])
    reaches = (dilation * (taps - 1) for dilation, taps in zip(rhs_dilation, w.shape[2:]))
    cropped = [(reach - before, reach - after) for reach, (before, after) in zip(reaches, padding)]
    y = run(x, lax.collapse(grouped.swapaxes(1, 2), 0, 2), True, lhs_dilation, cropped)
    return lax.slice(y, (0,) * y.ndim, y.shape, (1, 1, *strides))
