"""Attention with wide heads, as GEMMs around a softmax pass."""

import pytest
import torch
import torch.nn.functional as F
from support.fusing import DEVICE, Net, assert_fuses_alike, assert_same, observed, pair
from torch import nn

import convolt
from convolt.graph.operators import attention
from convolt.problem import Gemm
from convolt.torch.graph import translation


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """So that 150 tokens of 16 channels come in two parts of keys and two slabs of queries."""
    monkeypatch.setattr(translation, "WIDEST_FLASH_HEAD", 8)
    monkeypatch.setattr(attention, "MOST_CHANNELS", 128)
    monkeypatch.setattr(attention, "SCORES", 128 * 128)


def block(heads=1, mask=None, **settings):
    def forward(net, x):
        tokens = net.first(x).flatten(2).transpose(1, 2)
        q, k, v = (layer(tokens).unflatten(2, (heads, -1)).transpose(1, 2) for layer in net.projections)
        y = F.scaled_dot_product_attention(q, k, v, net.mask, **settings)
        return net.last(y.transpose(1, 2).flatten(2))

    projections = nn.ModuleList(nn.Linear(8, 16 * heads) for _ in range(3))
    net = Net(forward, first=nn.Conv2d(4, 8, 1), projections=projections, last=nn.Linear(16 * heads, 4))
    net.register_buffer("mask", mask, persistent=False)
    return net


def products(compiled):
    return sum(isinstance(problem, Gemm) for region in compiled for problem in region.problems)


@pytest.mark.parametrize(("batch", "heads", "size", "count"), [(1, 1, (10, 15), 8), (2, 2, (3, 7), 2)])
def test_wide_heads_are_gemms_around_a_softmax(compiled, batch, heads, size, count):
    assert_fuses_alike(block(heads), (batch, 4, *size), backward=False)
    assert products(compiled) == count and len(compiled) == 1


def test_large_scores_do_not_overflow(compiled):
    assert_fuses_alike(block(scale=400.0), (1, 4, 10, 15), backward=False, tolerance=1e-3)
    assert products(compiled)


def test_a_mask_may_hide_a_whole_part_or_all_keys(compiled):
    mask = torch.randn(1, 1, 150, 150)
    mask[..., :40, 128:] = mask[..., 40:80, :128] = mask[..., 99, :] = -torch.inf
    model, exact = pair(block(mask=mask))
    x = torch.randn(1, 4, 10, 15, device=DEVICE)
    got, want = observed(convolt.torch.fuse(model), [x], False), observed(exact, [x.double()], False)
    del got["mask"], want["mask"]
    assert_same(got, want, 2e-5)
    assert products(compiled)


def test_half_precision_keeps_its_scores_in_float32(compiled):
    model, exact = pair(block(scale=4.0).half())
    x = torch.randn(1, 4, 6, 8, device=DEVICE).half()
    assert_same(observed(convolt.torch.fuse(model), [x], False), observed(exact, [x.double()], False), 1e-2)
    assert {p.result.dtype for p in compiled[0].problems if isinstance(p, Gemm)} == {"float32"}


@pytest.mark.parametrize(("settings", "backward"), [({}, True), ({"is_causal": True}, False)])
def test_training_and_causal_attention_stay_with_pytorch(compiled, settings, backward):
    # The gradient of the keys' bias is exactly zero, so in float32 it is all rounding error, PyTorch's too.
    assert_fuses_alike(block(**settings), (1, 4, 3, 4), backward=backward, tolerance=1e-4)
    assert compiled and not products(compiled)
