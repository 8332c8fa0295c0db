"""Random networks match their unfused selves in float64. CONVOLT_TEST_NETWORKS=100:600 takes those seeds instead."""

import copy
import os

import pytest
import torch
from support.fusing import DEVICE, observed, randomised
from support.random_networks import random_network

import convolt

CHOSEN = os.environ.get("CONVOLT_TEST_NETWORKS")


def seeds(*usual):
    return range(*map(int, CHOSEN.split(":"))) if CHOSEN else usual


def assert_matches(seed, through=lambda model: model):
    """Whether it ran. Every other network runs at a second size too, where its layers allow that."""
    plain, shape = random_network(seed)
    print(shape, randomised(plain).source, sep="\n")
    exact = copy.deepcopy(plain).double()
    model = convolt.torch.fuse(copy.deepcopy(plain), frozen=seed % 8 == 0, precision="full")
    run, larger = through(model), (shape[0] + 1, *shape[1:-1], shape[-1] + 2)
    for sizes in [shape, larger][: 1 + seed % 2]:
        x, backward = torch.randn(sizes, device=DEVICE), seed % 5 > 0
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if seed % 3 == 0 else x
        try:
            expected = observed(exact, [x.double()], backward)
        except (RuntimeError, ValueError):
            assert sizes is larger or seed % 3 == 0  # a view may not suit this layout
            return sizes is larger
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert_near(observed(model, [x], backward, run), observed(plain, [x], backward), expected)
        assert convolt.torch.explain(model).groups
    return True


def assert_near(got, usual, exact):
    """Each tensor to 2e-5 of its size, or as well as PyTorch's own float32 result within a factor."""
    largest = max(y.abs().max().item() for y in exact.values() if y is not None)
    for name, expected in exact.items():
        assert (got[name] is None) == (expected is None), name
        if expected is not None:
            bound = 2e-5 * max(expected.abs().max().item(), 0.05 * largest) + 8 * (usual[name] - expected).abs().max()
            assert got[name].dtype == usual[name].dtype and got[name].requires_grad == usual[name].requires_grad, name
            assert got[name].shape == expected.shape and (got[name] - expected).abs().max() <= bound, name
    results = [name for name in exact if name.startswith("result")]
    assert shared_memory(got, results) == shared_memory(usual, results)


def shared_memory(seen, names):
    addresses = [seen[name].untyped_storage().data_ptr() for name in names]
    return [addresses.index(address) for address in addresses]


@pytest.mark.parametrize("seed", seeds(*range(4)))
def test_on_the_generated_kernels(compiled, seed):
    assert not assert_matches(seed) or compiled


@pytest.mark.parametrize("seed", seeds(*range(4, 24)))
def test_as_the_device_runs_them(seed):
    assert_matches(seed)
