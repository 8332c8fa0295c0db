"""A tensor that a call replaces in its caller's list is freed during the call, unless anything else could see that."""

import pytest
import torch
from support.fusing import DEVICE, Net, pair
from torch import nn

import convolt
from convolt.torch.graph import donation

SHAPE = 1, 4, 6


def step(net, x, cache):
    for i, layer in enumerate(net.layers):
        joined, cache[i] = torch.cat([cache[i], x], 2), x[..., -2:].clone()
        x = layer(joined).tanh()
    return x


def returning(net, x, cache):
    old = cache[0]
    return step(net, x, cache), {"old": old}["old"]


def storing(net, x, cache):
    net.old = [cache[0]]
    return step(net, x, cache), x


def moving(net, x, cache):
    cache[2] = cache[0]
    return step(net, x, cache), x


def viewing(net, x, cache):
    old = cache[0][0]
    return step(net, x, cache), old


def breaking(net, x, cache):
    old = cache[0]
    y = step(net, x, cache)
    torch._dynamo.graph_break()
    return y, old + 1


def only_reading(net, x, cache):
    return step(net, x, list(cache)), x


@pytest.fixture
def freed(monkeypatch):
    """How many tensors have lost their memory."""
    count, original = [], donation._Donated.__del__
    monkeypatch.setattr(donation._Donated, "__del__", lambda self: count.append(original(self)))
    return count


def run(function, hold=lambda cache: None, mode=torch.no_grad):
    """Compares the results, and all that is left in the list, on the module and with the holder."""
    model, exact = pair(Net(function, layers=nn.ModuleList(nn.Conv1d(4, 4, 3) for _ in range(2))))
    x, frames, seen = torch.randn(SHAPE, device=DEVICE), torch.randn(3, 1, 4, 2, device=DEVICE), []
    for net, dtype in (convolt.torch.fuse(model), torch.float32), (exact, torch.float64):
        with mode():
            cache = [frame.to(dtype, copy=True) for frame in frames]
            held = hold(cache)
            seen.append([net(x.to(dtype), cache), cache, held, getattr(net, "old", None)])
    torch.testing.assert_close(*seen, rtol=0, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_replaced_tensors_are_freed(compiled, freed, mode):
    run(step, mode=mode)
    assert len(freed) == 2


@pytest.mark.parametrize(
    ("function", "count"), [(returning, 1), (storing, 1), (moving, 1), (viewing, 1), (breaking, 0), (only_reading, 0)]
)
def test_what_outlives_the_call_is_left_alone(compiled, freed, function, count):
    run(function)
    assert len(freed) == count


@pytest.mark.parametrize("hold", [lambda cache: cache[0], lambda cache: cache[0][:], lambda cache: cache[0].detach()])
def test_what_the_caller_holds_keeps_its_values(compiled, hold):
    run(step, hold)


def test_nothing_is_freed_where_gradients_are_recorded(compiled, freed):
    run(step, mode=torch.enable_grad)
    assert not freed
