"""The CUDA kernels for small groups. A GPU checks a spread of tilings in every pass of every layer; the emulator
checks one tiling, in the passes that each layer names."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from support import SITES, random
from support.checking import check_chosen
from support.sites import GPU

import convolt
from convolt import Spec
from convolt.backends.cuda.common.repair_kernel import recompute

PASSES = ("forward", "input", "weight")


class Layer(NamedTuple):
    passes: str
    input: tuple
    weight: tuple
    layouts: tuple = ("first", "first")  # of x and y
    geometry: tuple = (1, 1, 1)  # stride, padding, dilation
    dtype: str = "bfloat16"
    producers: bool = True

    @property
    def groups(self):
        return self.input[1] // self.weight[1]


LAST = ("last", "last")
LAYERS = {
    "planes": Layer("forward weight", (3, 32, 14, 14), (32, 16, 3, 3)),
    "odd planes": Layer("input weight", (5, 40, 7, 9), (40, 8, 3, 3), dtype="float16", producers=False),
    "pixels": Layer("input", (3, 120, 9, 11), (120, 24, 3, 3), LAST),
    "merged": Layer("forward weight", (3, 40, 17, 12), (40, 4, 3, 3), LAST),
    "strided": Layer("input", (2, 24, 19, 20), (48, 8, 3, 3), geometry=(2, 1, 1)),
    "dilated": Layer("weight", (2, 24, 12, 13), (16, 6, 2, 3), ("last", "first"), (1, (3, 0), (2, 3))),
    "wide groups": Layer("weight", (2, 96, 6, 8), (96, 48, 3, 3), LAST),
    "lines": Layer("forward", (2, 24, 1001), (48, 8, 11), geometry=(2, 5, 1)),
}


def check(function, *args, site="hopper", producers=True, finite=True, **arguments):
    """Finite data runs without the repair of NaNs, which would hide a read of poisoned memory."""

    def choose(program):
        found = []
        for count in (program.device.multiprocessors, 1)[: 1 + GPU]:  # on one, a block takes many steps
            program.device = program.device._replace(multiprocessors=count)
            own = [s for s in program.candidates(exhaustive=True) if s.steps[0].kernel.__name__.startswith("grouped")]
            found += (
                own[:: len(own) // 3 + 1] if GPU else [min(own, key=lambda s: bool(s.tiles["producers"]) != producers)]
            )
        assert found
        return [replace(s, steps=s.steps[:-1]) if finite and s.steps[-1].kernel is recompute else s for s in found]

    with convolt.options(algorithm="grouped"):
        return check_chosen(SITES[site], choose, function, *args, **arguments)[0]


def check_pass(name, layer, finite=True):
    rank, geometry = len(layer.input) - 2, (*layer.geometry, layer.groups)
    forward = getattr(convolt, f"conv{rank}d")
    x = random((layer.input[0] * (8 if GPU else 1), *layer.input[1:]), layer.dtype, layer.layouts[0])
    w = random(layer.weight, layer.dtype, layer.layouts[0], 1)
    shape = convolt.plan(forward, Spec(x.shape), Spec(w.shape), None, *geometry, target="sm_90").output_shape
    y = random(shape, layer.dtype, layer.layouts[1], seed=2)
    if not finite:
        x[0, 0, 0, 0], x[-1, -1, -1, -1], x[1, 9, 3, -1] = np.nan, np.inf, -np.inf
    operands = {"forward": (x, w, None), "input": (x.shape, w, y), "weight": (x, w.shape, y)}[name]
    function = forward if name == "forward" else getattr(convolt.grad, f"conv{rank}d_{name}")
    check(function, *operands, *geometry, producers=layer.producers, finite=finite)


@pytest.mark.parametrize(
    ("layer", "name"), [(key, name) for key, layer in LAYERS.items() for name in PASSES if GPU or name in layer.passes]
)
def test_pass(layer, name):
    check_pass(name, LAYERS[layer])


@pytest.mark.parametrize(("layer", "name"), [("planes", "weight"), ("merged", "forward"), ("merged", "weight")])
def test_nan_and_infinity_stay_inside_their_windows_and_groups(layer, name):
    check_pass(name, LAYERS[layer], finite=False)


def test_epilogue_on_sm_80():
    x, w = random((3, 24, 9, 10), "bfloat16"), random((24, 8, 3, 3), "bfloat16")
    bias, residual = random((24,), "bfloat16"), random((3, 24, 9, 10), "bfloat16", "last", 1)
    check(convolt.conv2d, x, w, bias, padding=1, groups=3, activation="silu", residual=residual, site="portable")


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_90"])
@pytest.mark.parametrize("channels", [8, 16, 24])
def test_planner_reads_channels_first_in_place(channels, target):
    x, w = Spec((64, 12 * channels, 30, 30), "bfloat16"), Spec((12 * channels, channels, 3, 3), "bfloat16")
    plan = convolt.plan(convolt.conv2d, x, w, padding=1, groups=12, target=target)
    assert (plan.algorithm, plan.workspace_bytes) == ("grouped", 0)
