"""A fused model inside PyTorch's wrappers for several devices, with one process standing for the group."""

import pytest
import torch
import torch.distributed as dist
from support.fusing import DEVICE, assert_same, assert_step, block, pair
from support.tensors import GPU, needs_gpu
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import convolt


@pytest.fixture(scope="module", autouse=True)
def group():
    dist.init_process_group("nccl" if GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def two_blocks():
    return pair(nn.Sequential(block(), block(first=nn.Conv2d(8, 8, 1, bias=False), norm=nn.GroupNorm(2, 8))))


def test_ddp_with_buckets_too_small_for_dynamo(compiled):
    model, exact = two_blocks()
    assert_step(nn.parallel.DistributedDataParallel(convolt.torch.fuse(model), bucket_cap_mb=0.1), model, exact)
    assert len(compiled) == 1


@pytest.mark.parametrize("compiling", [False, True])
def test_ddp_cuts_the_graph_at_its_buckets(compiled, monkeypatch, compiling):
    """So that one bucket's gradients travel while the next one's are computed."""
    monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 300)
    model, exact = two_blocks()
    run = nn.parallel.DistributedDataParallel(convolt.torch.fuse(model), bucket_cap_mb=4e-4)
    run = torch.compile(run) if compiling else run
    for shape in (2, 4, 5, 6), (2, 4, 5, 6), (3, 4, 4, 6):
        assert_step(run, model, exact, shape, tolerance=1e-4)
    assert len(compiled) >= 4 and not convolt.torch.explain(model).left_out


def assert_trains_alike(wrapped, exact):
    optimisers = [torch.optim.SGD(module.parameters(), 1e-3) for module in (wrapped, exact)]
    for _ in range(3):
        x = torch.randn(2, 4, 5, 6, device=DEVICE)
        got, expected = wrapped(x), exact(x.double())
        assert_same({"result": got}, {"result": expected}, 1e-4)
        for y, optimiser in zip((got, expected), optimisers):
            y.square().mean().mul(20).backward()
            optimiser.step(), optimiser.zero_grad()


@pytest.mark.parametrize("order", ["fused first", "sharded first"])
def test_fully_shard(compiled, order):
    model, exact = two_blocks()
    mesh = init_device_mesh(DEVICE, (1,))
    if order == "fused first":
        convolt.torch.fuse(model)
    for module in *model, model:
        fully_shard(module, mesh=mesh)
    if order == "sharded first":
        convolt.torch.fuse(model)
    assert_trains_alike(model, exact)
    assert compiled
    assert model._convolt[1].runs == 6
    assert not any(hasattr(module, "_convolt") for module in convolt.torch.unfuse(model).modules())


@needs_gpu
@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp(compiled, use_orig_params):
    model, exact = two_blocks()
    wrapped = FullyShardedDataParallel(convolt.torch.fuse(model), use_orig_params=use_orig_params)
    assert_trains_alike(wrapped, exact)
    assert bool(compiled) == use_orig_params  # Dynamo captures nothing over views of a flat parameter


def replica(module):
    """As `DataParallel` makes one for each call: its weights are computed from the module's."""
    twin = module._replicate_for_data_parallel()
    twin._modules = {name: replica(child) for name, child in module.named_children()}
    for name, parameter in module._parameters.items():
        setattr(twin, name, None if parameter is None else parameter.clone())
    return twin


def test_replicas_share_one_capture(compiled):
    model, exact = pair(block())
    convolt.torch.fuse(model)
    for _ in range(3):
        assert_step(replica(model), model, exact)
    assert len(compiled) == 1
