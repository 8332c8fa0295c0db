"""Sharded volumes against unsharded ones, in gloo processes on loopback. Run as a script, this is one rank."""

import itertools
import os
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import convolt
from convolt.problem import ConvCall
from convolt.problem.shards import windows

# The function, the shapes of the input and the weight, the sharded axis, and the other arguments.
CASES = [
    (convolt.conv3d, (2, 3, 16, 5, 4), (4, 3, 3, 3, 3), 2, {"padding": 1, "activation": "silu"}),
    (convolt.conv2d, (2, 4, 6, 23), (6, 2, 3, 3), 3, {"stride": 2, "padding": "same", "groups": 2}),
    (convolt.conv2d, (4, 27, 5), (2, 4, 3, 2), 1, {"dilation": (3, 1), "padding": "causal"}),
    (convolt.conv1d, (1, 2, 30), (3, 2, 2), 2, {"stride": 3}),
    (convolt.conv1d, (1, 2, 6), (3, 2, 3), 2, {"padding": 1}),  # the last of four shards is empty
    (convolt.conv1d, (1, 2, 13), (3, 2, 3), 2, {"padding": [(1, 1)], "padding_mode": "reflect"}),
    (convolt.conv1d, (1, 2, 25), (3, 2, 2), 2, {"padding": [(0, 4)], "padding_mode": "reflect", "stride": 4}),
    (convolt.conv2d, (1, 2, 14, 5), (3, 2, 3, 3), 2, {"padding": 2, "padding_mode": "replicate"}),
    (convolt.conv2d, (1, 2, 18, 5), (3, 2, 5, 3), 2, {"padding": (2, 1), "padding_mode": "circular"}),
    (convolt.conv2d, (1, 2, 17, 5), (3, 2, 3, 3), 2, {"padding": 1, "padding_mode": ("circular", "zeros")}),
    (convolt.conv2d, (1, 2, 23, 6), (3, 2, 3, 3), 2, {"padding": [(-2, 1), (1, -1)], "padding_mode": "reflect"}),
    (convolt.conv_transpose1d, (1, 2, 13), (2, 2, 3), 2, {"stride": 2, "padding": [(-2, -1)]}),
    (convolt.depthwise_conv2d, (5, 3, 6, 6), (3, 1, 3, 3), 0, {}),
    (convolt.conv_transpose2d, (2, 3, 11, 4), (3, 2, 4, 3), 2, {"stride": 2, "padding": 1, "output_padding": 1}),
    (convolt.conv_transpose1d, (1, 2, 13), (2, 2, 2), 2, {"stride": 5, "dilation": 2}),
]


def compare(mesh, placements, function, input_shape, weight_shape, arguments, plain_weights):
    x, w = torch.randn(input_shape), torch.randn(weight_shape)
    shape = convolt.plan(function, x, w, **arguments).output_shape
    tensors = [x, w, torch.randn(shape[1 - len(weight_shape)]), torch.randn(shape)]
    whole = [tensor.clone().requires_grad_() for tensor in tensors]
    layouts = placements, *[[Replicate()] * mesh.ndim] * 2, placements
    parts = [distribute_tensor(tensor, mesh, layout) for tensor, layout in zip(tensors, layouts)]
    if plain_weights:
        parts[1:3] = tensors[1:3]
    parts = [part.requires_grad_() for part in parts]

    expected, got = (function(x, w, b, residual=r, **arguments) for x, w, b, r in (whole, parts))
    assert isinstance(got, DTensor)
    assert list(got.placements) == placements
    dy = torch.randn(shape)
    sharded_dy = distribute_tensor(dy, mesh, placements)
    assert got.to_local().shape == sharded_dy.to_local().shape
    expected.backward(dy)
    got.backward(sharded_dy)
    for a, b in zip([got, *(part.grad for part in parts)], [expected, *(tensor.grad for tensor in whole)]):
        torch.testing.assert_close(a.full_tensor() if isinstance(a, DTensor) else a, b, rtol=1e-4, atol=1e-4)


def only_the_halo_moves(mesh):
    x = distribute_tensor(torch.randn(2, 3, 16, 5, 4).to(memory_format=torch.channels_last_3d), mesh, [Shard(2)])
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as exchange:
        convolt.conv3d(x, torch.randn(4, 3, 3, 3, 3), padding=1)
    rank = mesh.get_rank()
    sent = {message.peer: message.tensor.nbytes for message in exchange.call_args[0][0] if message.op is dist.isend}
    assert sent == {peer: 2 * 3 * 5 * 4 * 4 for peer in (rank - 1, rank + 1) if 0 <= peer < mesh.size()}


def errors_reach_every_rank(mesh):
    x, w = torch.randn(1, 4, 8), torch.randn(2, 4, 7)
    with pytest.raises(convolt.ArgumentError, match="batch or spatial axes"):
        convolt.conv1d(distribute_tensor(x, mesh, [Shard(1)]), w)
    with pytest.raises(convolt.ArgumentTypeError, match="only the convolutions"):
        convolt.im2col(distribute_tensor(x, mesh, [Shard(2)]), 2)
    if mesh.size() == 4:
        with pytest.raises(convolt.ArgumentError, match="thinner than the halo"):
            convolt.conv1d(distribute_tensor(x, mesh, [Shard(2)]), w, padding=3)


def one_rank(rank, ranks, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=240), ranks, rank)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (ranks,))
    errors_reach_every_rank(mesh)
    only_the_halo_moves(mesh)
    for i, (function, input_shape, weight_shape, axis, arguments) in enumerate(CASES):
        compare(mesh, [Shard(axis)], function, input_shape, weight_shape, arguments, plain_weights=i % 2)
    grid = init_device_mesh("cpu", (2, ranks // 2))
    for placements in [Shard(2), Shard(3)], [Shard(0), Shard(2)], [Replicate(), Shard(3)]:
        compare(grid, placements, convolt.conv2d, (3, 2, 9, 11), (3, 2, 3, 3), {"padding": 1}, plain_weights=False)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4])
def test_results_and_gradients_equal_the_unsharded(ranks, tmp_path):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    commands = [[sys.executable, __file__, str(rank), str(ranks), tmp_path / "store"] for rank in range(ranks)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(400) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


def test_windows_hold_what_their_outputs_read():
    for size, taps, stride, padding, ranks in itertools.product((24, 29), (1, 2, 5), (1, 2, 3), (0, 2), (2, 3, 4)):
        call = ConvCall.parse("conv1d", 1, False, stride, padding)
        (axis,), _, _ = call.geometry((1, 1, size), (1, 1, taps))
        first, each = 0, -(-size // ranks)
        for window in windows(call, axis, 0, ranks):
            held = [p.owner * each + p.start + i for p in window.pieces for i in range(p.length)]
            read = {o * stride + t - padding for o in range(first, first + window.outputs) for t in range(taps)}
            assert read & set(range(size)) <= set(held)
            assert len(held) <= max((window.outputs - 1) * stride + taps, 0)
            first += window.outputs
        assert first == axis.out


if __name__ == "__main__":
    one_rank(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
