"""Runs a call inside an XLA program: on XLA's own buffers, workspace included, and on its stream."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ..problem import Call, Spec
from ..runtime import Program
from ..settings import Options

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _address(buffer: Any) -> int:
    """The first field of a DLPack tensor. Unlike the array interfaces, DLPack serves every device and type."""
    capsule = buffer.__dlpack__()
    return ctypes.c_uint64.from_address(_capsule_pointer(capsule, b"dltensor")).value


def specs_of(call: Any, arrays: Sequence[Any], place: str | None = None) -> list[Spec | None]:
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


def launch(platform: str, call: Call, options: Options, arrays: Sequence[Any]) -> jax.Array:
    """The JAX operations for a call, to be traced once the platform is known.

    XLA hands over row-major buffers, so any other order is a transposition, which it cancels against the caller's.
    """
    gpu = platform == "cuda"
    first = Program(call, specs_of(call, arrays, "cuda:0" if gpu else "cpu"), options)
    (result,), workspace_bytes = first.results, first.workspace_bytes
    if 0 in result.shape:
        return jnp.zeros(result.shape, result.dtype)
    runner = first.runner  # compiles now, so that errors reach the caller as they are

    @cache
    def runner_on(ordinal: int) -> Any:
        if not ordinal:
            return runner
        within = options._replace(workspace_limit=workspace_bytes)
        return Program(call, specs_of(call, shapes, f"cuda:{ordinal}"), within).runner

    def run(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        addresses = [_address(buffer) for buffer in (*inputs, *outputs)]
        if gpu:
            runner_on(outputs[0].__dlpack_device__()[1])(addresses, context.stream)
        else:
            runner(addresses, 0)

    shapes = [None if array is None else jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    inputs = [jnp.transpose(array, _order(spec)) for array, spec in zip(arrays, first.specs) if spec]
    order = _order(result)
    stored = jax.ShapeDtypeStruct([result.shape[axis] for axis in order], result.dtype)
    output, _ = buffer_callback(run, (stored, jax.ShapeDtypeStruct([max(workspace_bytes, 256)], np.uint8)))(*inputs)
    return jnp.transpose(output, np.argsort(order).tolist())
