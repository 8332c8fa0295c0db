"""Ways of spelling a network that must not cut its region, and ways that once went wrong."""

import pytest
import torch
import torch.nn.functional as F
from support.fusing import assert_fuses_alike, block
from torch import nn


def logged(y, x):
    torch._C._log_api_usage_once("a layer")
    return y


SPELLINGS = {
    "moved axes": lambda y, x: F.layer_norm(y.movedim(1, -1), (8,)).moveaxis(-1, 1),
    "shuffled channels": lambda y, x: y.unflatten(1, (2, -1)).swapaxes(1, 2).reshape_as(y).narrow(3, -4, 3),
    "squeezed": lambda y, x: y * y.mean((2, 3), keepdim=True).squeeze((2, 3))[..., None, None],
    "gated": lambda y, x: F.glu(torch.cat([y, -y], 1), 1),
    "response norm": lambda y, x: y * y.norm(p=2, dim=(2, 3), keepdim=True),
    "norm of zeros": lambda y, x: y + torch.linalg.vector_norm((y - 1).relu(), dim=1, keepdim=True),
    "adaptive pooling": lambda y, x: F.adaptive_avg_pool2d(y, (2, 3)),
    "the input read outside": lambda y, x: y * F.interpolate(x[:, :1, :3], (4, 6)),
    "logged": logged,
    "scriptable": lambda y, x: y if torch.jit.isinstance(y, torch.Tensor) else x,
    "compared with a marker": lambda y, x: x if y == "empty" or "empty" == y else y,  # noqa: SIM300
    "unlike every marker": lambda y, x: y if y != "empty" and y not in (None, "first") else x,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_one_region(compiled, name):
    between = SPELLINGS[name]
    model = block(lambda net, x: net.last(between(net.first(x), x)), norm=nn.Identity())
    assert_fuses_alike(model, (2, 4, 4, 6))
    assert len(compiled) == 1


def written_after_a_cut(net, x):
    y = net.first(x)
    z = y.cumsum(2)
    return net.last(y.clamp_(max=0.5)) + z + y


def turned_gradient(net, x):
    y = net.last(F.leaky_relu(net.first(x))).transpose(1, -1)
    return F.leaky_relu(net.first(x)).transpose(1, -1) * y


def padded_beside_a_skip(net, x):
    y = net.first(x).tanh()
    return net.last(F.pad(y, (1, 0, 0, 1), "reflect"))[..., 1:, 1:] + y


@pytest.mark.parametrize(
    "function",
    [
        written_after_a_cut,
        turned_gradient,
        padded_beside_a_skip,
        lambda net, x: net.last(net.last(net.first(x))),
        lambda net, x: F.avg_pool2d(net.first(x[..., :1, :1]), 3, 1, 1),
    ],
    ids=["written after a cut", "turned gradient", "padded beside a skip", "one weight twice", "pooling one pixel"],
)
def test_what_random_networks_have_found(compiled, function):
    assert_fuses_alike(block(function, norm=nn.Identity()), (2, 4, 4, 6))
    assert compiled
