"""JAX's registration: one primitive for every call, with rules for `jit`, both modes of differentiation and `vmap`."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .. import runtime, settings
from ..autodiff import rules
from ..problem import Activation, Call, ConvCall
from ..settings import Options
from .kernel import launch, specs_of


class Job(NamedTuple):
    """The primitive's parameter. Its operands are those of the call that are `given`."""

    call: Any
    options: Options
    given: tuple[bool, ...]

    def spread(self, values: Sequence[Any]) -> list[Any]:
        """In the order of `call.operands`, with None for those not given."""
        remaining = iter(values)
        return [next(remaining) if given else None for given in self.given]

    def __repr__(self) -> str:
        return self.call.name


_primitive = Primitive("convolt")


def _bind(options: Options, call: Call, arrays: Sequence[Any]) -> jax.Array:
    job = Job(call, options, tuple(array is not None for array in arrays))
    return _primitive.bind(*(array for array in arrays if array is not None), job=job)


def _activate(activation: Activation | None, x: jax.Array) -> jax.Array:
    match activation:
        case None:
            return x
        case ("leaky_relu", slope):
            return jax.nn.leaky_relu(x, slope)
        case ("gelu" | "gelu_tanh" as name, _):
            return jax.nn.gelu(x, approximate=name == "gelu_tanh")
    return getattr(jax.nn, activation.name)(x)


def apply(call: Call, arrays: Sequence[Any]) -> jax.Array:
    runtime.library_for(call, arrays)  # refuses a mix of libraries
    if isinstance(call, ConvCall):
        call = call._replace(channels_last=bool(call.channels_last))
    return _bind(settings.current(), call, arrays)


@_primitive.def_abstract_eval
def _shape(*avals: Any, job: Job) -> Any:
    (result,) = job.call.resolve(specs_of(job.call, job.spread(avals))).results
    return jax.core.ShapedArray(result.shape, jnp.dtype(result.dtype))


@lru_cache(maxsize=runtime.MOST_PROGRAMS)
def _jitted(job: Job) -> Callable[..., jax.Array]:
    return jax.jit(lambda *arrays: _primitive.bind(*arrays, job=job))


@_primitive.def_impl
def _eager(*arrays: Any, job: Job) -> jax.Array:
    with jax.disable_jit(False):
        return _jitted(job)(*arrays)


def _lowered(platform: str, *arrays: Any, job: Job) -> jax.Array:
    return launch(platform, job.call, job.options, job.spread(arrays))


def _framework(apply: Callable[[Any, Sequence[Any]], Any]) -> rules.Framework:
    return rules.Framework(apply, jnp.where, jnp.astype, jnp.broadcast_to)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, job: Job) -> tuple[Any, Any]:
    call, activation = rules.split(job.call)
    operands, changes = job.spread(primals), [ad.instantiate_zeros(tangent) for tangent in tangents]
    zeros = {id(change) for change, tangent in zip(changes, tangents) if isinstance(tangent, ad.Zero)}
    result = _bind(job.options, call, operands)

    def term(linear: Call, arrays: Sequence[Any]) -> Any:
        if isinstance(linear, ConvCall) and not zeros.isdisjoint(map(id, arrays)):
            return jnp.zeros_like(result)
        return _bind(job.options._replace(strict=False), linear, arrays)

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
    found = rules.gradients(_framework(partial(_bind, job.options)), saved, [cotangent], job.spread(needed))
    grads = (grad for grad, given in zip(found, job.given) if given)
    return [None if grad is None else grad.astype(aval.dtype) for grad, aval in zip(grads, avals)]


def _batched(arguments: Sequence[Any], axes: Sequence[int | None], *, job: Job) -> tuple[Any, int]:
    """The mapped axis joins a convolution's batch where it can; otherwise there is a loop."""
    arrays = job.spread([a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(arguments, axes)])
    mapped, call = [i for i, axis in enumerate(job.spread(axes)) if axis is not None], job.call

    def with_mapped(call: Call, values: Sequence[Any]) -> jax.Array:
        changed = dict(zip(mapped, values))
        return _bind(job.options, call, [changed.get(i, array) for i, array in enumerate(arrays)])

    if isinstance(call, ConvCall) and (call.wanted, mapped) in ((("output",), [0]), (("input",), [2])):
        array, inner = arrays[mapped[0]], call.rank + 1
        if arrays[4] is None and array.ndim - inner in (1, 2):
            merged = jax.lax.collapse(array, 0, array.ndim - inner)
            size = call.input_shape and (len(merged), *call.input_shape[-inner:])
            result = with_mapped(call._replace(input_shape=size), [merged])
            return result.reshape(*array.shape[:-inner], *result.shape[1:]), 0
    return jax.lax.map(partial(with_mapped, call), [arrays[i] for i in mapped]), 0


for _platform in "cpu", "cuda":
    mlir.register_lowering(_primitive, mlir.lower_fun(partial(_lowered, _platform), False), _platform)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batched
