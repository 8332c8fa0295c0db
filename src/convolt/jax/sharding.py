"""Calls on arrays that are spread over devices, for each of JAX's three kinds of mesh axis.

Manual axes (`shard_map`): the call sees one device's part, and only the types need care.
Explicit axes, which are in an array's type: the call becomes a `shard_map`.
Automatic axes, which XLA's partitioner settles while it compiles: it asks for one device's program.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from .. import runtime
from ..errors import ArgumentError
from ..problem import ConvCall, GemmCall
from .kernel import Job, launch

Labels = tuple[str | None, ...]


def _labels(job: Job, arrays: Sequence[Any]) -> list[Labels]:
    """The job as an einsum: a label for each axis of each operand, and then of the result. None cannot be split."""
    call, result = job.call, job.result(arrays).shape
    named: list[Labels]
    if isinstance(call, GemmCall):
        batch = tuple(f"b{i}" for i in range(len(result) - 2))
        _, _, c, _, bias = job.given
        k = None if c or bias or call.activation else "k"  # an epilogue needs the whole sum
        a, b = (k, "m") if call.trans_a else ("m", k), ("n", k) if call.trans_b else (k, "n")
        product = (*batch, "m", "n")
        named = [batch + a, batch + b, product, (), product, product]
    elif isinstance(call, ConvCall):
        image = ("n", *[None] * (call.rank + 1))
        named = [image, (), image, (), image, image if call.wanted[0] in ("input", "output") else ()]
    else:
        image, columns = ("n", *[None] * (len(call.kernel_size) + 1)), ("n", None, None)
        named = [columns, image] if call.output_size else [image, columns]

    def aligned(labels: Labels, shape: Sequence[int]) -> Labels:
        """From the right, as in broadcasting, which also drops the batch of an unbatched call."""
        return tuple(labels[i] if -i <= len(labels) and shape[i] > 1 else None for i in range(-len(shape), 0))

    present = [labels for labels, given in zip(named, (*job.given, True)) if given]
    return [aligned(labels, shape) for labels, shape in zip(present, [*(array.shape for array in arrays), result])]


class Split(NamedTuple):
    """How the devices share a job: each runs `job` on its parts, and results are added along the `summed` axes."""

    job: Job
    operands: tuple[PartitionSpec, ...]
    result: PartitionSpec
    summed: tuple[str, ...]

    @classmethod
    def of(cls, job: Job, mesh: Any, arrays: Sequence[Any]) -> "Split":
        """Keep what the operands' shardings split evenly, earlier operands first; gather the rest."""
        *operands, result = labelled = _labels(job, arrays)
        axes: dict[str | None, tuple[str, ...]] = {}
        nested = bool(mesh.manual_axes)  # XLA refuses some shard_maps inside another
        for labels, array in () if mesh.empty or nested else zip(operands, arrays):
            for label, size, entry in zip(labels, array.shape, array.sharding.spec.partitions):
                names = _names(entry)
                free = label not in axes and not any(name in taken for taken in axes.values() for name in names)
                if label and names and free and size % math.prod(mesh.shape[name] for name in names) == 0:
                    axes[label] = names
        if isinstance(job.call, ConvCall) and job.call.input_shape and "n" in axes:
            batch, *others = job.call.input_shape
            batch //= math.prod(mesh.shape[name] for name in axes["n"])
            job = job._replace(call=job.call._replace(input_shape=(batch, *others)))
        *specs, spec = (PartitionSpec(*map(axes.get, labels)) for labels in labelled)
        summed = tuple(name for label, names in axes.items() if label not in result for name in names)
        return cls(job, tuple(specs), spec, summed)

    def run(self, function: Callable[..., jax.Array], *parts: Any) -> jax.Array:
        return jax.lax.psum(function(self.job, *parts), self.summed)


def varying_alike(job: Job, arrays: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, marks each operand as varying wherever any does. The mark's derivative sums over devices."""
    types = [jax.typeof(array).manual_axis_type for array in arrays]
    if any(kind.unreduced for kind in types):
        raise ArgumentError(f"{job.call.name}: unreduced arrays are not served; sum them over their mesh axes first")
    varying = sorted({axis for kind in types for axis in kind.varying}, key=str)
    return [
        jax.lax.pcast(array, tuple(axis for axis in varying if axis not in kind.varying), to="varying")
        for array, kind in zip(arrays, types)
    ]


def over_explicit_axes(function: Callable[..., jax.Array], job: Job, arrays: Sequence[Any]) -> jax.Array:
    """`function(job, *arrays)`, on each device's parts if the mesh has explicit axes."""
    types = [jax.typeof(array) for array in arrays]
    meshes = jax.sharding.get_abstract_mesh(), *(kind.sharding.mesh for kind in types)
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    if not mesh.explicit_axes:
        return function(job, *arrays)
    return _jitted(function, Split.of(job, mesh, types), mesh)(*arrays)


@lru_cache(maxsize=runtime.MOST_PROGRAMS)
def _jitted(function: Callable[..., jax.Array], split: Split, mesh: Any) -> Callable[..., jax.Array]:
    shardings = tuple(NamedSharding(mesh, spec) for spec in split.operands)
    each = _mapped(partial(split.run, function), mesh, split.operands, split.result)
    return jax.jit(lambda *arrays: each(*jax.reshard(arrays, shardings)))


def _names(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def _mapped(function: Callable[..., jax.Array], mesh: Any, operands: Sequence[Any], result: Any) -> Any:
    """A `shard_map` over just the axes that the specs name: an enclosing `vmap` may have taken others."""
    names = {name for spec in operands for entry in spec for name in _names(entry)}
    if not names:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=tuple(operands), out_specs=result, axis_names=names)


def over_leading_axis(function: Callable[..., jax.Array], arrays: Sequence[Any], mapped: Sequence[bool]) -> jax.Array:
    """For `vmap`, whose axis leads in the `mapped` arrays and the result, and may be explicitly sharded."""
    sharding = jax.typeof(arrays[mapped.index(True)]).sharding
    spec = PartitionSpec(sharding.spec.partitions[0])
    return _mapped(function, sharding.mesh, [spec if m else PartitionSpec() for m in mapped], spec)(*arrays)


def _reserved_callback(module: mlir.ModuleContext, platform: str) -> Callable[..., Any]:
    """A `buffer_callback` for the programs that the partitioner asks for.

    An executable's list of callbacks is closed before the partitioner runs. So one entry is made now, and it finds
    the function by the buffers' shapes: one traced call may be split in several ways.
    """
    functions: dict[tuple[tuple[int, ...], ...], Callable[..., None]] = {}

    def dispatch(context: Any, *buffers: Any) -> tuple[()]:
        *inputs, output, workspace = buffers
        functions[tuple(tuple(buffer.shape) for buffer in buffers)](context, (output, workspace), *inputs)
        return ()

    index = np.uint64(len(module.host_callbacks))
    module.add_host_callback(dispatch)

    def call(function: Callable[..., None], outputs: Sequence[Any], *inputs: Any) -> Any:
        functions[tuple(array.shape for array in (*inputs, *outputs))] = function
        return jax.ffi.ffi_call(f"xla_buffer_python_{platform}_callback", outputs)(*inputs, index=index)

    return lambda function, outputs: partial(call, function, outputs)


def partitioned(context: mlir.LoweringRuleContext, job: Job, places: Sequence[str]) -> Callable[..., jax.Array]:
    """`launch`, for a program that XLA will spread over several devices."""
    axes: Any = context.module_context.axis_context
    callback = _reserved_callback(context.module_context, "cpu" if places[0] == "cpu" else "gpu")

    def on_parts(job: Job, *parts: Any) -> jax.Array:
        return launch(job, places, *parts, callback=callback)

    def partition(mesh: Any, arrays: Sequence[Any], result: Any) -> tuple[Any, ...]:
        split = Split.of(job, mesh, arrays)
        mesh = (
            jax.sharding.Mesh(np.array(axes.device_assignment), "all") if mesh.empty else mesh
        )  # nothing is split then
        operands = tuple(NamedSharding(mesh, spec) for spec in split.operands)
        return mesh, partial(split.run, on_parts), NamedSharding(mesh, split.result), operands

    labelled = _labels(job, context.avals_in)
    factors = [[label or f"w{i}_{j}" for j, label in enumerate(labels)] for i, labels in enumerate(labelled)]
    *operands, result = map(" ".join, factors)
    whole = custom_partitioning(lambda *arrays: launch(job, places, *arrays, callback=callback, load=False))
    whole.def_partition(
        partition,
        infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
        sharding_rule=f"{', '.join(operands)} -> {result}",
        need_replication_factors=tuple(name for names in factors for name in names if name.startswith("w")),
    )
    return whole
