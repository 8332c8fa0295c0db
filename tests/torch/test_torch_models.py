"""Whole training steps, under `enable()` and fused: against PyTorch's, over several processes, and on CUDA streams."""

import copy
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from support.tensors import assert_near, needs_gpu, normal, on_each_device, widened
from torch import nn
from torch.profiler import profile

import convolt
from convolt.bench import models


def conv_norm(channels, features, size, stride=1, relu=True):
    conv = nn.Conv2d(channels, features, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(features), *[nn.ReLU(inplace=True)] * relu)


class Bottleneck(nn.Module):
    def __init__(self, channels, width, stride):
        super().__init__()
        out = 4 * width
        self.body = nn.Sequential(
            conv_norm(channels, width, 1), conv_norm(width, width, 3, stride), conv_norm(width, out, 1, relu=False)
        )
        same = stride == 1 and channels == out
        self.shortcut = nn.Identity() if same else conv_norm(channels, out, 1, stride, relu=False)

    def forward(self, x):
        return self.body(x).add_(self.shortcut(x)).relu_()


def resnet50(classes=10, width=8):
    layers, channels = [conv_norm(3, width, 7, 2), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate((3, 4, 6, 3)):
        for i in range(depth):
            layers.append(Bottleneck(channels, width << stage, 2 if stage and not i else 1))
            channels = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


MODELS = {
    "resnet50": (resnet50, (4, 3, 64, 64)),
    "unet3d": (lambda: models.UNet3d(features=(4, 8, 16)), (2, 1, 8, 16, 8)),
}


def step(model, x):
    model.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    return loss.detach(), *(parameter.grad.clone() for parameter in model.parameters())


def flat(tensors):
    return tensors[0], torch.cat([tensor.flatten() for tensor in tensors[1:]])


def convolution_kernels(events):
    """The operators beneath PyTorch's convolution: cuDNN's, oneDNN's and its own."""
    ours = re.compile(r"aten::(conv(_transpose)?\dd|_?convolution(_backward)?)")
    return {event.name for event in events if re.match(r"aten::.*conv", event.name) and not ours.fullmatch(event.name)}


@on_each_device
@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_matches_pytorchs_without_its_kernels(name, device):
    """In float64: a deep network with random weights amplifies rounding too much to compare gradients otherwise."""
    torch.manual_seed(0)
    build, shape = MODELS[name]
    model, x = build().to(device, torch.float64), normal(*shape, device=device)
    with profile(activities=[torch.profiler.ProfilerActivity.CPU]) as theirs:
        expected = step(model, x)
    with convolt.torch.enable(), profile(activities=[torch.profiler.ProfilerActivity.CPU]) as ours:
        got = step(model, x)
    assert convolution_kernels(theirs.events())
    assert not convolution_kernels(ours.events())
    assert_near(flat(got), flat(expected), 1e-9)


@needs_gpu
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("last", [False, True])
def test_a_mixed_precision_step_is_as_accurate_as_pytorchs(fuse, last):
    torch.manual_seed(0)
    model = models.UNet3d(features=(32, 64, 128)).cuda()
    x = normal(2, 1, 32, 32, 32, device="cuda", dtype=torch.float32)
    exact = flat(step(copy.deepcopy(model).double(), x.double()))
    model.to(memory_format=torch.channels_last_3d if last else torch.contiguous_format)
    with torch.autocast("cuda", torch.bfloat16):
        theirs = flat(step(model, x))
    with convolt.torch.enable(), torch.autocast("cuda", torch.bfloat16), profile() as recorded:
        ours = flat(step(convolt.torch.fuse(model) if fuse else model, x))
    assert not convolution_kernels(recorded.events())
    assert not [event.name for event in recorded.events() if re.search("xmma|cutlass|grad_alg|convolve", event.name)]
    assert_near(ours[:1], exact[:1], 1e-2)
    assert (ours[1] - exact[1]).norm() < 1.5 * (theirs[1] - exact[1]).norm()


class Small(nn.Module):
    """A plain layer, a block that can be fused, and a direct call."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 3), nn.InstanceNorm2d(8), nn.SiLU())
        self.weight = nn.Parameter(torch.randn(4, 8, 3, 3) / 8)

    def forward(self, x):
        return convolt.conv2d(self.layers(x), self.weight, activation="tanh")


def _worker(rank, folder):
    dist.init_process_group("gloo", init_method=(Path(folder) / "store").as_uri(), rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(convolt.torch.fuse(Small().double()))
    with convolt.torch.enable():
        for _ in range(2):  # the buckets are rebuilt after the first step
            gradients = step(model, normal(4, 4, 9, 9).chunk(2)[rank])[1:]
    torch.save(gradients, Path(folder) / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_processes_average_their_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    mp.spawn(_worker, (str(tmp_path),), nprocs=2)
    loss, *expected = step(Small().double(), normal(4, 4, 9, 9))
    for rank in range(2):
        assert_near(flat([loss, *torch.load(tmp_path / f"{rank}.pt")]), flat([loss, *expected]), 1e-10)


@needs_gpu
def test_a_side_stream_orders_our_kernels_with_pytorchs():
    model, x = convolt.torch.fuse(Small().cuda()), normal(4, 4, 32, 32, device="cuda", dtype=torch.float32)
    late, side = torch.zeros_like(x), torch.cuda.Stream()
    with convolt.torch.enable(precision="full"), convolt.options(precision="full"):
        step(model, late)  # compiles, which would otherwise outlast the delay
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            got = step(model, late.copy_(x))
    side.synchronize()
    assert_near(flat(got), flat(step(Small().double(), widened(x))), 1e-4)


@needs_gpu
def test_a_cuda_graph_replays_a_training_step():
    model, graph, side = convolt.torch.fuse(Small().cuda()), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    static = torch.ones(4, 4, 32, 32, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with convolt.torch.enable(precision="full"), convolt.options(precision="full"):
        with torch.cuda.stream(side):
            step(model, static)
        with torch.cuda.graph(graph, stream=side):
            got = step(model, static)
    for seed in range(2):
        static.copy_(normal(*static.shape, seed=seed))
        graph.replay()
        assert_near(flat(got), flat(step(Small().double(), widened(static))), 1e-4)
