"""JAX's registration: one primitive for every call, with rules for `jit`, both modes of differentiation and `vmap`."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.dispatch import prim_requires_devices_during_lowering  # private, and custom_partitioning needs it
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .. import runtime, settings
from ..autodiff import rules
from ..problem import Activation, Call, ConvCall
from . import sharding
from .kernel import Job, launch, places_of

_primitive = Primitive("convolt")


def _bind(job: Job, call: Call, arrays: Sequence[Any]) -> jax.Array:
    """`call`, under the options of `job`."""
    job = job._replace(call=call, given=tuple(array is not None for array in arrays))
    return _primitive.bind(*sharding.varying_alike(job, [array for array in arrays if array is not None]), job=job)


def _activate(activation: Activation | None, x: jax.Array) -> jax.Array:
    match activation:
        case None:
            return x
        case ("leaky_relu", slope):
            return jax.nn.leaky_relu(x, slope)
        case ("gelu" | "gelu_tanh" as name, _):
            return jax.nn.gelu(x, approximate=name == "gelu_tanh")
    return getattr(jax.nn, activation.name)(x)


def apply(call: Call, arrays: Sequence[Any], tf32: bool = False) -> jax.Array:
    runtime.library_for(call, arrays)  # refuses a mix of libraries
    if isinstance(call, ConvCall):
        call = call._replace(channels_last=bool(call.channels_last))
    job = Job(call, settings.current(), tuple(array is not None for array in arrays), tf32)
    return sharding.over_explicit_axes(_bind_given, job, [array for array in arrays if array is not None])


def _bind_given(job: Job, *arrays: Any) -> jax.Array:
    return _bind(job, job.call, job.spread(arrays))


@_primitive.def_abstract_eval
def _shape(*avals: Any, job: Job) -> Any:
    """The operands vary along the same axes of a shard_map, and so does the result."""
    result, like = job.result(avals), next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    whole = like.sharding.update(spec=jax.P())
    return like.update(shape=result.shape, dtype=jnp.dtype(result.dtype), weak_type=False, sharding=whole)


@lru_cache(maxsize=runtime.MOST_PROGRAMS)
def _jitted(job: Job) -> Callable[..., jax.Array]:
    return jax.jit(lambda *arrays: _primitive.bind(*arrays, job=job))


@_primitive.def_impl
def _eager(*arrays: Any, job: Job) -> jax.Array:
    with jax.disable_jit(False):
        return _jitted(job)(*arrays)


def _lowered(platform: str, context: mlir.LoweringRuleContext, *values: Any, job: Job) -> Any:
    places, axes = places_of(context, platform), context.module_context.axis_context
    if isinstance(axes, mlir.ShardingContext) and axes.num_devices > 1:
        function = sharding.partitioned(context, job, places)
    else:
        function = partial(launch, job, places)
    return mlir.lower_fun(function, multiple_results=False)(context, *values)


def _framework(apply: Callable[[Any, Sequence[Any]], Any]) -> rules.Framework:
    return rules.Framework(apply, jnp.where, jnp.astype, jnp.broadcast_to)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, job: Job) -> tuple[Any, Any]:
    call, activation = rules.split(job.call)
    operands, changes = job.spread(primals), [ad.instantiate_zeros(tangent) for tangent in tangents]
    zeros = {id(change) for change, tangent in zip(changes, tangents) if isinstance(tangent, ad.Zero)}
    result = _bind(job, call, operands)

    def term(linear: Call, arrays: Sequence[Any]) -> Any:
        if isinstance(linear, ConvCall) and not zeros.isdisjoint(map(id, arrays)):
            return jnp.zeros_like(result)
        return _bind(job._replace(options=job.options._replace(strict=False)), linear, arrays)

    saved = rules.Saved(call, operands, job.spread([array.shape for array in primals]), result)
    (change,) = rules.tangents(_framework(term), saved, job.spread(changes))
    return jax.jvp(partial(_activate, activation), (result,), (change.astype(result.dtype),))


def _transpose(cotangent: Any, *arguments: Any, job: Job) -> list[Any]:
    """The calls that `_jvp` makes are linear in the operands that are left undefined."""
    if isinstance(cotangent, ad.Zero):
        return [None] * len(arguments)
    needed = [ad.is_undefined_primal(argument) for argument in arguments]
    avals = [argument.aval if unknown else argument for argument, unknown in zip(arguments, needed)]
    operands = job.spread([None if unknown else argument for argument, unknown in zip(arguments, needed)])
    saved = rules.Saved(job.call, operands, job.spread([aval.shape for aval in avals]))
    found = rules.gradients(_framework(partial(_bind, job)), saved, [cotangent], job.spread(needed))
    grads = (grad for grad, given in zip(found, job.given) if given)
    return [None if grad is None else grad.astype(aval.dtype) for grad, aval in zip(grads, avals)]


def _batched(arguments: Sequence[Any], axes: Sequence[int | None], *, job: Job) -> tuple[Any, int]:
    arrays = [a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(arguments, axes)]
    mapped = [axis is not None for axis in axes]
    return sharding.over_leading_axis(partial(_for_each, job, mapped), arrays, mapped), 0


def _for_each(job: Job, leading: Sequence[bool], *given: Any) -> jax.Array:
    """The mapped axis joins a convolution's batch where it can; otherwise there is a loop."""
    arrays, mapped, call = job.spread(given), [i for i, m in enumerate(job.spread(leading)) if m], job.call

    def with_mapped(call: Call, values: Sequence[Any]) -> jax.Array:
        changed = dict(zip(mapped, values))
        return _bind(job, call, [changed.get(i, array) for i, array in enumerate(arrays)])

    if isinstance(call, ConvCall) and (call.wanted, mapped) in ((("output",), [0]), (("input",), [2])):
        array, inner = arrays[mapped[0]], call.rank + 1
        if arrays[4] is None and array.ndim - inner in (1, 2):
            merged = jax.lax.collapse(array, 0, array.ndim - inner)
            size = call.input_shape and (len(merged), *call.input_shape[-inner:])
            result = with_mapped(call._replace(input_shape=size), [merged])
            return result.reshape(*array.shape[:-inner], *result.shape[1:])
    return jax.lax.map(partial(with_mapped, call), [arrays[i] for i in mapped])


for _platform in "cpu", "cuda":
    mlir.register_lowering(_primitive, partial(_lowered, _platform), _platform)
prim_requires_devices_during_lowering.add(_primitive)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batched
