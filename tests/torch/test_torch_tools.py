"""The public functions under PyTorch's ONNX exporters, FX and the FLOP counter."""

import pickle
import subprocess
import sys
from random import Random

import pytest
import torch
import torch.nn.functional as F
from support.padded_layers import layer
from support.tensors import assert_near, normal
from torch.utils.flop_counter import FlopCounterMode

import convolt
from convolt.problem.arguments import ACTIVATIONS, PADDING_MODES


class Calls(torch.nn.Module):
    """Each function takes as many of the inputs as `counts` says."""

    def __init__(self, functions, counts):
        super().__init__()
        self.functions, self.counts = functions, counts

    def forward(self, *tensors):
        rest = iter(tensors)
        return tuple(f(*[next(rest) for _ in range(n)]) for f, n in zip(self.functions, self.counts))


def random_call(seed):
    """A function of tensors, and their shapes."""
    rng, kind = Random(seed), seed % 8
    arguments, call, input, weight, output = layer(
        seed, transposed=kind == 3, modes=["zeros"] if kind > 3 else PADDING_MODES
    )
    activation, name = rng.choice([None, *ACTIVATIONS]), f"conv{'_transpose' * call.transposed}{call.rank}d"
    if kind <= 3:
        arguments["padding"] = rng.choice([arguments["padding"], "same", "causal", 1]) if seed > 8 else call.padding
        arguments["padding_mode"] = "replicate" if seed > 8 else arguments.get("padding_mode")
        arguments = {key: value for key, value in arguments.items() if key != "padding_mode" or kind < 3}
        input = input if seed <= 8 else (*input[rng.randrange(2) : 2], *(n + 5 for n in input[2:]))
        function, shapes = getattr(convolt, name), [input, weight, (8,), (8, *[1] * call.rank)]
        return lambda x, w, b, r: function(x, w, b, activation=activation, residual=r, **arguments), shapes
    del arguments["padding_mode"]
    if kind == 4:
        return lambda w, dy: getattr(convolt.grad, f"{name}_input")(input, w, dy, **arguments), [weight, output]
    if kind == 5:
        return lambda x, dy: getattr(convolt.grad, f"{name}_weight")(x, weight, dy, **arguments), [input, output]
    if kind == 6:
        del arguments["groups"]
        taps = weight[2:]
        return lambda x: convolt.col2im(convolt.im2col(x, taps, **arguments), input[2:], taps, **arguments), [input]
    scalars = {"alpha": rng.choice([1, -0.5]), "beta": rng.choice([0, 1, 2]), "trans_b": True, "activation": activation}
    return lambda a, b, c, bias: convolt.gemm(a, b, c, bias=bias, **scalars), [(2, 3, 5), (4, 5), (3, 4), (4,)]


def in_onnx_runtime(path, *tensors):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return [
        *map(torch.tensor, session.run(None, {i.name: tensors[int(i.name[1:])].numpy() for i in session.get_inputs()}))
    ]


def export(model, tensors, path, **arguments):
    pytest.importorskip("onnxscript")
    torch.onnx.export(model, tuple(tensors), path, input_names=[f"x{i}" for i in range(len(tensors))], **arguments)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_runtime_gives_the_same_values(tmp_path, dynamo):
    functions, shapes = zip(*map(random_call, range(24)))
    model, path = Calls(functions, [*map(len, shapes)]).eval(), tmp_path / "calls.onnx"
    examples, tensors = ([normal(*s, dtype=torch.float32, seed=i) for group in shapes for s in group] for i in (0, 1))
    export(model, examples, path, dynamo=dynamo, verbose=False)
    assert_near(in_onnx_runtime(path, *tensors), model(*tensors), 2e-5)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(normal(4, 4, 3, 3, dtype=torch.float32))

    def forward(self, x):
        y = convolt.conv2d(x, self.weight, padding="same", residual=x, activation="relu")
        y = convolt.depthwise_conv2d(y, self.weight[:, :1], stride=2, padding="same")
        y = convolt.conv_transpose2d(y, self.weight, stride=2, padding=self.weight.shape[-1] // 2)
        return convolt.conv2d(y, self.weight, stride=4, padding="same", padding_mode="replicate")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("route", ["module", "exported", "traced"])
def test_an_onnx_file_takes_other_sizes(tmp_path, route):
    model, path, x = Network().eval(), tmp_path / "network.onnx", normal(2, 4, 11, 13, dtype=torch.float32)
    sizes = (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),)
    if route == "traced":
        export(model, [x], path, dynamo=False, dynamic_axes={"x0": {0: "batch", 2: "height", 3: "width"}})
    else:
        source = model if route == "module" else torch.export.export(model, (x,), dynamic_shapes=sizes)
        export(source, [x], path, dynamic_shapes=sizes, verbose=False)
    for x in (normal(3, 4, *sizes, dtype=torch.float32) for sizes in [(12, 7), (5, 10)]):
        assert_near(in_onnx_runtime(path, x), [model(x)], 2e-5)


def test_fx_records_each_function_as_one_node():
    model, x = Network(), normal(2, 4, 9, 9, dtype=torch.float32)
    graph = torch.fx.symbolic_trace(model)
    ours = [node.target for node in graph.graph.nodes if "convolt" in str(getattr(node.target, "__module__", ""))]
    assert ours == [convolt.conv2d, convolt.depthwise_conv2d, convolt.conv_transpose2d, convolt.conv2d]
    assert torch.equal(pickle.loads(pickle.dumps(graph))(x), model(x))


def test_any_argument_may_be_an_fx_proxy():
    def function(x, w, turned):
        y = convolt.grad.conv1d_input(x.shape, w, convolt.conv1d(x, w, dilation=[w.shape[-1] - 2]))
        return convolt.gemm(convolt.im2col(y, 1), x, trans_a=turned)

    arguments = normal(2, 4, 9), normal(5, 4, 3), True
    assert torch.equal(torch.fx.symbolic_trace(function)(*arguments), function(*arguments))


@pytest.mark.parametrize("seed", range(16))
def test_an_fx_graph_gives_the_same_values(seed):
    function, shapes = random_call(seed)
    tensors = [normal(*shape) for shape in shapes]
    assert torch.equal(torch.fx.symbolic_trace(function)(*tensors), function(*tensors))


def flops(function, *shapes):
    tensors = [normal(*shape, grad=True) for shape in shapes]
    with FlopCounterMode(display=False) as counter:
        y = function(*tensors)
        forward = counter.get_total_flops()
        y.sum().backward()
    return forward, counter.get_total_flops()


@pytest.mark.parametrize("seed", range(12))
def test_flops_are_counted_as_pytorch_counts_its_own(seed):
    _, call, input, weight, _ = layer(seed, transposed=seed % 2 == 1)
    name, shapes = f"conv{'_transpose' * call.transposed}{call.rank}d", (input, weight, (8,))
    arguments = {"stride": call.stride, "dilation": call.dilation, "groups": call.groups, "padding": 2 * (1 - seed % 2)}
    ours, theirs = (flops(lambda *t, m=m: getattr(m, name)(*t, **arguments), *shapes) for m in (convolt, F))
    assert ours == (theirs[0], 3 * theirs[0])  # PyTorch counts a grouped weight gradient as a dense one
    assert flops(convolt.gemm, (2, 3, 4 + seed), (2, 4 + seed, 5)) == flops(
        torch.bmm, (2, 3, 4 + seed), (2, 4 + seed, 5)
    )


def test_the_first_call_of_a_process_is_counted():
    script = """
import torch, convolt
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter, torch.inference_mode():
    convolt.conv1d(torch.ones(1, 2, 7), torch.ones(4, 2, 3))
print(counter.get_total_flops())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{2 * 4 * 5 * 2 * 3}\n"
