"""Runs a model fused and, in float64, unfused; and compares all that a user can see."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import convolt
from convolt.backends import backend
from convolt.graph.executable import Target
from convolt.torch import capture
from convolt.torch.graph import inductor, region

from .tensors import GPU

DEVICE = "cuda" if GPU else "cpu"


def simulated(sm):
    from . import simulator

    gpu = backend("cuda").described(f"sm_{sm}")._replace(multiprocessors=2)
    return Target(gpu, lambda launches: None, partial(simulator.load, gpu=gpu))


@pytest.fixture
def compiled(monkeypatch):
    """Each region as it is compiled. Without a GPU its kernels are simulated, and all its memory starts as NaN."""
    found, original = [], region.Compiled
    monkeypatch.setattr(region, "Compiled", lambda *args: found.append(original(*args)) or found[-1])
    if not GPU:
        target = simulated(80)
        monkeypatch.setattr(region, "target_for", lambda device: target)
    for entry in inductor._entries.values():  # which an earlier test's equal graph may have left
        entry.region._compiled.clear()
    allocate = region.tensors._allocate

    def poisoned(shape, strides, dtype, like):
        return allocate(shape, strides, dtype, like).fill_(255 if dtype is torch.uint8 else torch.nan)

    monkeypatch.setattr(region.tensors, "_allocate", poisoned)
    with convolt.options(precision="full"):
        yield found


def randomised(model):
    """With no parameter or statistic at a value that would hide a mistake."""
    torch.manual_seed(0)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor.data.uniform_(0.5, 1.5) if name.endswith(("weight", "var")) else tensor.data.normal_(0, 0.5)
    return model.to(DEVICE)


def observed(model, inputs, backward, call=None):
    """Results, gradients and buffers, by name."""
    inputs = [x.detach().clone().requires_grad_(backward) for x in inputs]
    model.zero_grad()
    with torch.set_grad_enabled(backward):
        results = pytree.tree_leaves((model if call is None else call)(*inputs))
    seen = {f"result {i}": y for i, y in enumerate(results)}
    if backward:
        generator = torch.Generator().manual_seed(1)
        sum((y * torch.randn(y.shape, generator=generator).bfloat16().to(y)).sum() for y in results).backward()
        seen |= {f"gradient of input {i}": x.grad for i, x in enumerate(inputs)}
        seen |= {f"gradient of {name}": parameter.grad for name, parameter in model.named_parameters()}
    return seen | dict(model.named_buffers())


def assert_same(got, exact, tolerance):
    """Element by element, within `tolerance` of each tensor's largest; gradients that cancel to nothing, of all."""
    assert got.keys() == exact.keys()
    largest = max(x.abs().max().item() for x in exact.values() if x is not None and x.is_floating_point())
    for name, expected in exact.items():
        assert (got[name] is None) == (expected is None), name
        if expected is not None:
            bound = tolerance * max(expected.abs().max().item(), 1e-3 * largest)
            torch.testing.assert_close(
                got[name].to(expected), expected, rtol=0, atol=bound, msg=lambda m, n=name: f"{n}: {m}"
            )


def assert_fuses_alike(model, *shapes, backward=True, tolerance=2e-5, through=lambda model: model, **options):
    """Returns the fused model."""
    plain = randomised(model)
    exact, fused = copy.deepcopy(plain).double(), convolt.torch.fuse(copy.deepcopy(plain), **options)
    inputs = [torch.randn(shape, device=DEVICE) for shape in shapes]
    got = observed(fused, inputs, backward, through(fused))
    assert_same(got, observed(exact, [x.double() for x in inputs], backward), tolerance)
    for name, usual in observed(plain, inputs, False).items():
        assert (got[name].dtype, got[name].shape) == (usual.dtype, usual.shape), name
        assert all(n == 1 or a == b for n, a, b in zip(usual.shape, got[name].stride(), usual.stride())), name
    return fused


class Net(nn.Module):
    """`function(net, *inputs)` over these layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def residual(net, x):
    y = net.norm(net.first(x)).relu_()
    return net.last(y) + y


def block(function=residual, **layers):
    """Takes four channels in two dimensions."""
    usual = {"first": nn.Conv2d(4, 8, 1, bias=False), "norm": nn.BatchNorm2d(8), "last": nn.Conv2d(8, 8, 1)}
    return Net(function, **usual | layers)


def pair(model):
    """The model, and its copy in float64."""
    return randomised(model), copy.deepcopy(model).double()


def assert_step(run, model, exact, shape=(2, 4, 5, 6), backward=True, tolerance=2e-5, exact_run=None):
    """`run` calls the model. Both draw the same random numbers."""
    x, seen = torch.randn(shape, device=DEVICE), []
    for module, given, call in (model, x, run), (exact, x.double(), exact_run):
        with torch.random.fork_rng([0] * GPU):
            seen.append(observed(module, [given], backward, call))
    assert_same(*seen, tolerance)


@pytest.fixture(autouse=True)
def no_hidden_failure(monkeypatch):
    """Dynamo would log an exception in the pass and run the model unfused, which gives the right values."""
    failures, original = [], capture.partition

    def partition(*args):
        try:
            original(*args)
        except Exception as error:
            failures.append(error)
            raise

    monkeypatch.setattr(capture, "partition", partition)
    yield
    if failures:
        raise failures[0]
