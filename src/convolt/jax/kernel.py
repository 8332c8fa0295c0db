"""Runs a call inside an XLA program: on XLA's own buffers, workspace included, and on its stream."""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.interpreters import mlir

from ..arrays.jax import place_of
from ..problem import Spec
from ..runtime import Program
from ..settings import Options

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Job(NamedTuple):
    """A call as JAX sees it, with the operands that are `given`.

    With `tf32`, a GPU may round float32 operands to TF32 unless the options name a precision.
    """

    call: Any
    options: Options
    given: tuple[bool, ...] = ()
    tf32: bool = False

    def spread(self, values: Sequence[Any]) -> list[Any]:
        """In the order of `call.operands`, with None for those not given."""
        remaining = iter(values)
        return [next(remaining) if given else None for given in self.given]

    def result(self, arrays: Sequence[Any]) -> Spec:
        """Validates the call, too."""
        (result,) = self.call.resolve(_specs(self.call, self.spread(arrays))).results
        return result

    def __repr__(self) -> str:
        return self.call.name


def _address(buffer: Any) -> int:
    """The first field of a DLPack tensor. Unlike the array interfaces, DLPack serves every device and type."""
    capsule = buffer.__dlpack__()
    return ctypes.c_uint64.from_address(_capsule_pointer(capsule, b"dltensor")).value


def _specs(call: Any, arrays: Sequence[Any], place: str | None = None) -> list[Spec | None]:
    """How the kernels are to find the operands in memory."""

    def spec(array: Any) -> Spec:
        if getattr(call, "channels_last", False) and array.ndim > call.rank:
            dense = call.dense(array.shape, array.dtype.name, True)
            return Spec(dense.shape, dense.dtype, dense.strides, device=place)
        return Spec(array.shape, array.dtype.name, device=place)

    return [None if array is None else spec(array) for array in arrays]


def _order(spec: Spec) -> list[int]:
    """The axes from outermost to innermost in memory."""
    return sorted(range(len(spec.shape)), key=lambda axis: -spec.strides[axis])


def places_of(context: mlir.LoweringRuleContext, platform: str) -> list[str]:
    """Where this process runs the program that is being lowered. No other GPU may be opened."""
    if platform == "cpu":
        return ["cpu"]
    local, axes = jax.local_devices(backend=platform), context.module_context.axis_context
    if isinstance(axes, mlir.ShardingContext):
        devices = axes.device_assignment or ()
    else:  # inside a shard_map, whose mesh names no devices if it is abstract
        mesh = axes.mesh
        devices = tuple(mesh.devices.flat if isinstance(mesh, jax.sharding.Mesh) else local[: mesh.size])
    return [place_of(device) for device in [device for device in devices if device in local] or local[:1]]


def launch(
    job: Job, places: Sequence[str], *arrays: Any, callback: Callable[..., Any] = buffer_callback, load: bool = True
) -> jax.Array:
    """The JAX operations for a job, to be traced once its devices are known.

    XLA hands over row-major buffers, so any other order is a transposition, which it cancels against the caller's.
    """
    call, options, gpu = job.call, job.options, places[0] != "cpu"
    if gpu and job.tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() != "0":  # which lax obeys, in cuDNN
        options = options._replace(precision=options.precision or "fast")
    shapes = job.spread([jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays])
    first = Program(call, _specs(call, shapes, places[0]), options)
    (result,), workspace_bytes = first.results, first.workspace_bytes
    if 0 in result.shape:
        return jnp.zeros(result.shape, result.dtype)

    @cache
    def runner(place: str) -> Any:
        if place == places[0]:
            return first.runner
        return Program(call, _specs(call, shapes, place), options._replace(workspace_limit=workspace_bytes)).runner

    for place in places if load else ():
        runner(place)  # compiles now, so that errors reach the caller as they are

    def run(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        addresses = [_address(buffer) for buffer in (*inputs, *outputs)]
        if gpu:
            runner(f"cuda:{outputs[0].__dlpack_device__()[1]}")(addresses, context.stream)
        else:
            runner("cpu")(addresses, 0)

    inputs = [jnp.transpose(array, _order(spec)) for array, spec in zip(arrays, filter(None, first.specs))]
    order = _order(result)
    stored = jax.ShapeDtypeStruct([result.shape[axis] for axis in order], result.dtype)
    output, _ = callback(run, (stored, jax.ShapeDtypeStruct([max(workspace_bytes, 256)], np.uint8)))(*inputs)
    return jnp.transpose(output, np.argsort(order).tolist())
