"""torch.compile, export and tracing, with the public functions and under `enable()`."""

import subprocess
import sys
from functools import partial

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
def test_inductor_finds_the_strides_that_it_expects(device, monkeypatch):
    monkeypatch.setattr(convolt.torch.compile_hook, "passes", [])  # as for a convolution that the graph pass leaves out

    def both(x, w, b):
        return convolt.conv2d(F.conv2d(x, w, padding=1), w, b)

    tensors = [t.detach().float().requires_grad_() for t in operands(device, last=True)]
    tensors[1] = tensors[1].detach().to(memory_format=torch.channels_last).requires_grad_()
    compiled = torch.compile(both, fullgraph=True)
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


def test_a_dilation_may_change_between_calls():
    compiled = torch.compile(convolt.conv2d, fullgraph=True, backend="aot_eager")
    for dilation in 1, 2, 3:
        with torch.compiler.set_stance("fail_on_recompile" if dilation == 3 else "default"):
            got = with_gradients(partial(compiled, dilation=dilation), *operands("cpu", width=8))
        assert_near(got, with_gradients(partial(F.conv2d, dilation=dilation), *operands("cpu", width=8)), 1e-12)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_padding_may_follow_from_a_size(name):
    def layer(module, x, w, b):
        return getattr(module, name)(x, w, b, 2, padding=1 + x.shape[-1] % 2)

    compiled = torch.compile(partial(layer, convolt), fullgraph=True, backend="aot_eager")
    for width in 6, 7, 8, 11:
        tensors = operands("cpu", width=width)
        assert_near(with_gradients(compiled, *tensors), with_gradients(partial(layer, F), *tensors), 1e-12)


@on_each_device
@pytest.mark.parametrize(("backend", "last"), [("aot_eager", False), ("inductor", True)])
def test_a_batch_may_depend_on_data(device, backend, last):
    def chosen(mask, x, w, b):
        if last:
            return convolt.conv2d(x[mask], w.contiguous(memory_format=torch.channels_last), b)
        rows = network(x[mask], w, b).flatten(0, 2)
        return convolt.gemm(rows, rows.new_ones(rows.shape[1], 3))

    compiled, tensors = torch.compile(chosen, fullgraph=True, backend=backend), operands(device, 5)
    for count in 3, 1, 0, 5:
        mask = torch.arange(5, device=device) < count
        got, expected = (with_gradients(partial(function, mask), *tensors) for function in (compiled, chosen))
        assert_near(got, expected, 1e-12)


def test_an_exported_graph_takes_sizes_with_no_upper_bound():
    class Layer(torch.nn.Module):
        def forward(self, x, w, b):
            return convolt.conv2d(x, w, b, padding=(1, 1 + x.shape[-1] % 2))

    sizes = {0: torch.export.Dim("batch"), 3: torch.export.Dim("width", min=3)}
    graph = torch.export.export(Layer(), operands("cpu"), dynamic_shapes=(sizes, None, None)).module()
    tensors = operands("cpu", batch=5, width=12)
    assert_near([graph(*tensors)], [F.conv2d(*tensors, padding=1)], 1e-12)
