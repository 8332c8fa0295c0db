"""torch.compile, export and tracing, with the public functions and under `enable()`."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support.tensors import assert_near, normal, on_each_device, served, with_gradients
from torch._dynamo.testing import CompileCounterWithBackend

import convolt
from convolt import runtime, settings


@pytest.fixture(autouse=True)
def fresh_graphs():
    torch.compiler.reset()


def network(x, w, b):
    y = convolt.conv2d(x, w, b, padding=[1, 1], activation=("leaky_relu", 0.2), residual=x)
    y = convolt.conv_transpose2d(convolt.conv2d(y, w, stride=2, padding=1, activation="gelu"), w, stride=2)
    y = convolt.col2im(convolt.im2col(y, 2), y.shape[2:], 2)
    y = convolt.grad.conv2d_input(y.shape, w, convolt.depthwise_conv2d(y, w[:, :1], padding="valid"))
    return convolt.gemm(y, y, alpha=0.5, trans_b=True)


def operands(device, batch=2, height=9, width=7, last=False):
    x = normal(batch, 4, height, width, device=device, grad=True, last=last)
    return x, normal(4, 4, 3, 3, device=device, grad=True), normal(4, device=device, grad=True)


@on_each_device
def test_one_graph_serves_every_size(device):
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="aot_eager")
    for i, sizes in enumerate([(2, 9, 7), (5, 6, 12), (11, 8, 8)]):
        tensors = operands(device, *sizes)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            got = with_gradients(compiled, *tensors)
        assert_near(got, with_gradients(network, *tensors), 1e-12)


@on_each_device
def test_inductor_finds_the_strides_that_it_expects(device):
    def both(x, w, b):
        return convolt.conv2d(F.conv2d(x, w, padding=1), w, b)

    tensors = [t.detach().float().requires_grad_() for t in operands(device, last=True)]
    tensors[1] = tensors[1].detach().to(memory_format=torch.channels_last).requires_grad_()
    compiled = torch.compile(both, fullgraph=True, options={"cpp.vec_isa_ok": False})  # no probing of the C++ compiler
    with served() as programs:
        got = with_gradients(compiled, *tensors)
    assert len(programs) == 2
    assert_near(got, with_gradients(both, *tensors), 5e-3)


def test_a_graph_follows_the_options_in_force(monkeypatch):
    seen, run = [], runtime.Program.run
    monkeypatch.setattr(runtime.Program, "run", lambda *a: seen.append(settings.current().threads) or run(*a))
    compiled = torch.compile(convolt.conv2d, fullgraph=True, backend="aot_eager")
    for threads in 1, 2, 1:
        with convolt.options(threads=threads):
            y = compiled(*operands("cpu"))
        y.sum().backward()
    assert seen == [1, 1, 2, 2, 1, 1]


def test_dynamo_leaves_the_stand_in_alone():
    counter, tensors = CompileCounterWithBackend("eager"), operands("cpu")
    outside = torch.compiler.disable(lambda *tensors: F.conv2d(*tensors), recursive=False)
    with served() as programs:
        torch.compile(lambda *tensors: outside(*tensors), backend=counter)(*tensors)
    assert (len(programs), counter.frame_count) == (1, 0)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_exported_and_traced_graphs_run_and_differentiate():
    class Layer(torch.nn.Module):
        def forward(self, x, w, b):
            return convolt.conv2d(F.conv2d(x, w), w, b, activation="silu")

    examples, tensors = operands("cpu"), [normal(*t.shape, grad=True, seed=1) for t in operands("cpu")]
    expected = with_gradients(Layer(), *tensors)
    with convolt.torch.enable():
        for graph in torch.export.export(Layer(), examples).module(), torch.jit.trace(Layer(), examples):
            assert_near(with_gradients(graph, *tensors), expected, 1e-12)


def test_the_first_call_of_a_process_may_be_a_compiled_one():
    script = """
import torch, convolt
compiled = torch.compile(lambda x: convolt.conv1d(x, x, activation="relu"), fullgraph=True, backend="eager")
print(compiled(torch.ones(1, 2, 3)).item())
"""
    done = subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", script], capture_output=True, text=True)
    assert done.stdout == "6.0\n", done.stderr
