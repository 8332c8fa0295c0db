"""Convolution of a DTensor that is sharded along spatial axes. Neighbours exchange halos; nothing else moves."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..errors import ArgumentError, ArgumentTypeError
from ..problem import Call, ConvCall, Spec
from ..problem.shards import Window, chunk, windows


class Halo(NamedTuple):
    """One sharded dimension of a tensor, and every rank's window along it."""

    dim: int
    group: Any
    windows: Sequence[Window]

    @property
    def mine(self) -> Window:
        return self.windows[self.group.rank()]

    def exchange(self, source: Tensor, length: int, backward: bool) -> Tensor:
        """Assemble this rank's window from the shards, or `backward`, add the windows' parts into its shard."""
        rank, messages, arrivals = self.group.rank(), [], []
        pieces = [(reader, piece) for reader, window in enumerate(self.windows) for piece in window.pieces]
        for tag, (reader, (owner, start, count, at)) in enumerate(pieces):
            sender, receiver, origin, destination = (
                (reader, owner, at, start) if backward else (owner, reader, start, at)
            )
            if rank == sender:
                part = source.narrow(self.dim, origin, count)
            elif rank == receiver:
                part = source.new_empty(_resized(source.shape, self.dim, count))
            if rank == receiver:
                arrivals.append((destination, part))
            if sender != receiver and rank in (sender, receiver):
                move, peer = (dist.isend, receiver) if rank == sender else (dist.irecv, sender)
                messages.append(dist.P2POp(move, part.contiguous(), group=self.group, tag=tag, group_peer=peer))
        for request in dist.batch_isend_irecv(messages) if messages else ():
            request.wait()
        last = source.ndim > 2 and Spec(source.shape, source.dtype, source.stride()).channels_last
        spec = Spec(_resized(source.shape, self.dim, length), channels_last=last)
        result = source.new_empty_strided(spec.shape, spec.strides)
        if backward or not arrivals:
            result.zero_()
        for destination, part in arrivals:
            place = result.narrow(self.dim, destination, part.shape[self.dim])
            (place.add_ if backward else place.copy_)(part)
        return result


def _resized(shape: Sequence[int], dim: int, length: int) -> list[int]:
    return [*shape[:dim], length, *shape[dim + 1 :]]


class _WithHalo(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, halo: Halo) -> Tensor:
        ctx.halo, ctx.length = halo, shard.shape[halo.dim]
        return halo.exchange(shard, halo.mine.length, backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.halo.exchange(grad, ctx.length, backward=True), None


def _sharded_dims(call: ConvCall, input: DTensor) -> dict[int, int]:
    """For each dimension of the mesh that shards the input, the dimension that it shards."""
    dims = {i: place.dim % input.ndim for i, place in enumerate(input.placements) if type(place) is Shard}
    others = [place for i, place in enumerate(input.placements) if i not in dims and not place.is_replicate()]
    if others or input.ndim - call.rank - 1 in dims.values() or len(set(dims.values())) < len(dims):
        raise ArgumentError(
            f"{call.name}: input has placements {input.placements}, expected it replicated or sharded along "
            "its batch or spatial axes, each at most once"
        )
    return dims


def _local(array: Any, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> Tensor:
    """This rank's part of an operand broadcast to `shape`. A plain tensor is taken to be the same on all ranks."""
    if not isinstance(array, DTensor):
        array = DTensor.from_local(array, mesh, [Replicate()] * mesh.ndim)
    return array.expand(shape).redistribute(mesh, placements).to_local()


def _shared(array: Tensor, input: DTensor) -> Tensor:
    """A weight or bias in full. Its gradient is summed over the ranks that hold different parts of the input."""
    mesh = input.device_mesh
    whole = [Replicate()] * mesh.ndim
    local = array.redistribute(mesh, whole).to_local() if isinstance(array, DTensor) else array
    partial = [Partial() if place.is_shard() else place for place in input.placements]
    return DTensor.from_local(local, mesh, whole).to_local(grad_placements=partial)


def apply(differentiable: Callable[[Call, Sequence[Any]], Tensor], call: Call, arrays: Sequence[Any]) -> DTensor:
    if not isinstance(call, ConvCall) or call.wanted != ("output",):
        raise ArgumentTypeError(
            f"{call.name}: only the convolutions take a DTensor; pass .to_local() or .full_tensor()"
        )
    input, weight, _, bias, residual = arrays
    (result,) = call.resolve([None if a is None else Spec(tuple(a.shape), a.dtype) for a in arrays]).results
    if input.itemsize == 1:
        raise ArgumentTypeError(f"{call.name}: float8 takes no DTensor; pass .to_local() or .full_tensor()")
    if not isinstance(input, DTensor):
        raise ArgumentTypeError(f"{call.name}: input must be a DTensor if another array is, got a plain tensor")
    mesh, shard, first = input.device_mesh, input.to_local(), input.ndim - call.rank
    axes, groups, _ = call.geometry(tuple(input.shape), tuple(weight.shape))
    padding, halos = [(axis.before, axis.after) for axis in axes], []
    for i, dim in _sharded_dims(call, input).items():
        if dim >= first:
            halos.append(
                halo := Halo(dim, mesh.get_group(i), windows(call, axes[dim - first], dim - first, mesh.size(i)))
            )
            padding[dim - first] = halo.mine.padding
        if shard.shape[dim] != (expected := len(chunk(input.shape[dim], mesh.size(i), mesh.get_local_rank(i)))):
            raise ArgumentError(
                f"{call.name}: this rank's shard has {shard.shape[dim]} of the {input.shape[dim]} positions of "
                f"axis {dim}, expected {expected}, as distribute_tensor deals them"
            )

    for halo in halos:  # in turn, so that later halos carry the corners
        shard = _WithHalo.apply(shard, halo)
    idle = [halo.dim for halo in halos if not halo.mine.outputs]
    if residual is not None:
        residual = _local(residual, mesh, input.placements, result.shape)
        residual = residual.sum(idle, keepdim=True) if idle else residual
    local = call._replace(padding=tuple(padding), output_padding=(0,) * call.rank, groups=groups)
    weight, bias = _shared(weight, input), None if bias is None else _shared(bias, input)
    output = differentiable(local, (shard, weight, None, bias, residual))
    last = output.ndim == call.rank + 2 and Spec(output.shape, output.dtype, output.stride()).channels_last
    for dim in idle:
        output = output.narrow(dim, 0, 0)
    strides = call.dense(result.shape, result.dtype, last).strides
    return DTensor.from_local(output, mesh, input.placements, shape=torch.Size(result.shape), stride=strides)
