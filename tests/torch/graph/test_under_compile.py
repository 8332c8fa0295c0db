"""The pass as `torch.compile` reaches it: under `enable()`, and on a fused model."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.fusing import (
    DEVICE,
    assert_fuses_alike,
    assert_same,
    assert_step,
    block,
    observed,
    pair,
    randomised,
    residual,
)
from support.tensors import needs_gpu

import convolt
from convolt.torch.graph import region


@pytest.fixture(autouse=True)
def fresh_graphs():
    torch.compiler.reset()


@pytest.mark.parametrize("training", [True, False])
def test_a_fused_model(compiled, training):
    model = block().train(training)
    model = assert_fuses_alike(model, (2, 4, 5, 6), backward=training, through=torch.compile(fullgraph=True))
    assert len(compiled) == 1
    assert convolt.torch.fused(model) == [("first", "norm"), ("last",)]


def test_enable_gives_the_pass_only_while_it_is_on(compiled):
    model, exact = pair(block())
    run = torch.compile(model, fullgraph=True)
    with torch.no_grad():
        for on, regions in (False, 0), (True, 1), (False, 1):
            with convolt.torch.enable(precision="full") if on else torch.backends.cudnn.flags(allow_tf32=False):
                assert_step(run, model, exact, (2, 4, 5, 6), backward=False)
            assert len(compiled) == regions


def test_one_graph_serves_every_size_around_what_inductor_compiles(compiled):
    def network(net, x):
        y = F.max_pool2d(net.norm(net.first(x)), 2).flatten(2).softmax(2)
        return net.last(y.view(x.shape[0], 8, x.shape[2] // 2, -1))

    model, exact = pair(block(network))
    run = torch.compile(model, fullgraph=True, dynamic=True)
    with convolt.torch.enable(precision="full"):
        for i, shape in enumerate([(2, 4, 10, 6), (3, 4, 14, 12)]):
            with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
                assert_step(run, model, exact, shape, tolerance=1e-4)
    assert [len(found.saved) > 0 for found in compiled] == [True] * 4 and model.norm.num_batches_tracked == 2


def test_autocast_with_inputs_of_either_type(compiled):
    model, exact = pair(block(lambda net, x: net.last(net.norm(net.first(x)).tanh())))
    run = torch.compile(convolt.torch.fuse(model))
    for dtype in torch.float32, torch.float16:

        def step(x, dtype=dtype):
            with torch.autocast(DEVICE, torch.float16):
                y = run(x.to(dtype))
            assert y.dtype is torch.float16
            return y

        assert_step(step, model, exact, tolerance=1e-2)
    assert len(compiled) == 2


def test_a_result_may_be_changed_in_place_and_the_graph_retained(compiled):
    model, exact = pair(block(lambda net, x: net.last(net.norm(net.first(x)))))
    run = torch.compile(convolt.torch.fuse(model))

    def twice(call):
        def step(x):
            y = call(x).mul_(2)
            y.square().mean().backward(retain_graph=True)
            return y

        return step

    x = torch.randn(2, 4, 5, 6, device=DEVICE)
    with torch._functorch.config.patch(donated_buffer=False):
        assert_same(observed(model, [x], True, twice(run)), observed(exact, [x.double()], True, twice(exact)), 2e-5)
    assert len(compiled) == 1


def test_operands_and_results_may_be_changed_in_place_inside_the_graph(compiled):
    def network(net, x):
        y = net.first(x).cumsum(3)
        z = net.last(y * 2)
        y[..., :1], z[:, :1] = 1, 0
        return y + z

    assert_fuses_alike(block(network), (2, 4, 5, 6), through=torch.compile)
    assert len(compiled) == 2


def test_what_only_a_detached_result_reaches_has_no_gradient(compiled):
    def network(net, x):
        y = net.first(x)
        other = net.last(y)
        return net.norm(y) * other.detach()

    assert_fuses_alike(block(network), (2, 4, 5, 6), through=torch.compile)
    assert compiled


def test_a_pass_of_the_users_own_still_runs(compiled):
    seen = []
    with torch._inductor.config.patch(pre_grad_custom_pass=seen.append, force_disable_caches=True):
        assert_fuses_alike(block().eval(), (2, 4, 5, 6), backward=False, through=torch.compile)
    assert len(seen) == len(compiled) == 1


def test_without_kernels_inductor_compiles_all_but_our_convolutions(monkeypatch):
    monkeypatch.setattr(region, "target_for", lambda device: None)
    model = assert_fuses_alike(block(), (2, 4, 5, 6), through=torch.compile, precision="full")
    assert convolt.torch.fused(model)


def test_a_region_that_cannot_be_compiled_runs_unfused(compiled, monkeypatch):
    def refuse(*_):
        raise region.Unsupported("no")

    monkeypatch.setattr(region, "Compiled", refuse)
    with pytest.warns(UserWarning, match="runs unfused"):
        assert_fuses_alike(block(), (3, 4, 5, 6), through=torch.compile)


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_pytorchs_operators(compiled, strict):
    model, x = convolt.torch.fuse(randomised(block().eval())), torch.randn(2, 4, 5, 6, device=DEVICE)
    with convolt.torch.enable():
        program = torch.export.export(model, (x,), strict=strict)
    assert {node.target.namespace for node in program.graph.nodes if node.op == "call_function"} == {"aten"}
    assert not compiled


SECOND_PROCESS = """
import convolt, torch
from support.fusing import *
from torch._dynamo.utils import counters
if not GPU:
    region.target_for = lambda device, target=simulated(80): target
model = torch.nn.Sequential(torch.nn.Conv2d(4, 8, 1, bias=False), torch.nn.BatchNorm2d(8, track_running_stats=False))
assert convolt.torch.fused(assert_fuses_alike(model, (2, 4, 5, 6), through=torch.compile, precision="full"))
print(counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_another_process_finds_the_graph_in_inductors_caches(tmp_path):
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths}
    environment["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or each would compile probes of the CPU for many seconds
    for hits in "01":
        assert subprocess.check_output([sys.executable, "-c", SECOND_PROCESS], env=environment, text=True)[-2] == hits


@needs_gpu
@pytest.mark.parametrize("training", [True, False])
def test_cuda_graphs(compiled, training):
    model, exact = pair(block(lambda net, x: residual(net, x).softmax(3)).train(training))
    run = torch.compile(convolt.torch.fuse(model), mode="reduce-overhead")
    for _ in range(4):  # warm-up, recording and replays
        torch.compiler.cudagraph_mark_step_begin()
        assert_step(run, model, exact, backward=training, tolerance=1e-4)
    assert compiled
