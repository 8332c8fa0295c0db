"""The CUDA depthwise kernels. A GPU checks every patch that the planner lists, in every pass of every layer; the
emulator checks one patch, in the passes that each layer names."""

from typing import NamedTuple

import numpy as np
import pytest
from support import SITES, random
from support.checking import check_chosen
from support.sites import GPU

import convolt
from convolt import Spec

HOPPER = SITES["hopper"]
PASSES = ("forward", "input", "weight")


class Layer(NamedTuple):
    passes: str
    input: tuple
    taps: tuple
    layout: str = "first"
    dtype: str = "bfloat16"
    banded: bool = False
    multiplier: int = 1
    geometry: tuple = (1, "same", 1)  # stride, padding, dilation


LAYERS = {
    "planes": Layer("forward", (9, 21, 24, 16), (3, 3)),
    "odd planes": Layer("weight", (9, 37, 7, 7), (3, 3), dtype="float16"),
    "strided planes": Layer("input", (3, 5, 15, 18), (3, 3), dtype="float32", geometry=(2, 1, 1)),
    "odd lines": Layer("forward", (5, 6, 1024), (4,), geometry=(1, 3, 1)),
    "multiplier": Layer("input", (3, 5, 201), (5,), multiplier=3, geometry=(1, "causal", 7)),
    "banded planes": Layer("weight", (5, 3, 14, 22), (7, 7), banded=True),
    "banded lines": Layer("input", (3, 2, 1401), (12,), dtype="float16", banded=True, geometry=(2, 5, 1)),
    "banded volumes": Layer("forward", (2, 3, 6, 9, 18), (3, 5, 5), banded=True),
    "strided volumes": Layer("weight", (2, 3, 7, 8, 6), (3, 3, 3), multiplier=2, geometry=(2, 1, 1)),
    "transposed volumes": Layer("", (2, 3, 7, 8, 6), (3, 3, 3), geometry=(2, 1, 1)),
    "pixels": Layer("weight", (5, 104, 9, 7), (3, 3), "last"),
    "strided pixels": Layer("input", (3, 6, 11, 12), (5, 5), "last", "float32", geometry=(2, 2, 1)),
    "voxels": Layer("forward", (2, 54, 5, 6, 7), (3, 3, 3), "last", "float16", geometry=(1, 2, (2, 1, 1))),
    "sequences": Layer("input", (3, 24, 77), (7,), "last", multiplier=2, geometry=(1, "causal", 2)),
}


def check(function, *args, banded=False, site=HOPPER, **arguments):
    def choose(program):
        found = [s for s in program.candidates(exhaustive=True) if s.algorithm == "depthwise"]
        direct = [s for s in found if s.steps[0].kernel.__name__.startswith("depthwise")]
        wanted = [s for s in direct if s.tiles.get("banded", False) == banded]
        assert wanted
        return direct if GPU else wanted[:1]

    with convolt.options(algorithm="depthwise"):
        return check_chosen(site, choose, function, *args, **arguments)[0]


def check_pass(name, layer, spoil=lambda array: array):
    rank, channels = len(layer.taps), layer.input[1]
    forward, geometry = getattr(convolt, f"conv{rank}d"), (*layer.geometry, channels)
    x = random(layer.input, layer.dtype, layer.layout)
    w = random((channels * layer.multiplier, 1, *layer.taps), layer.dtype, seed=1)
    shape = convolt.plan(forward, Spec(x.shape), Spec(w.shape), None, *geometry, target="sm_90").output_shape
    y = random(shape, layer.dtype, layer.layout, seed=2)
    if name == "forward":
        return check(forward, spoil(x), w, None, *geometry, banded=layer.banded)
    operands = (x.shape, w, spoil(y)) if name == "input" else (spoil(x), w.shape, y)
    function = getattr(convolt.grad, f"conv{rank}d_{name}")
    return check(function, *operands, *geometry, banded=layer.banded)


CASES = [(key, name) for key, layer in LAYERS.items() for name in PASSES if GPU or name in layer.passes]
UNSERVED = "strided volumes", "input"  # a multiplier is summed along the depth, which a volume needs for itself


@pytest.mark.parametrize(("layer", "name"), [case for case in CASES if case != UNSERVED])
def test_pass(layer, name):
    check_pass(name, LAYERS[layer])


@pytest.mark.parametrize(("layer", "name"), [("banded volumes", "forward"), ("banded planes", "weight")])
def test_nan_and_infinity_stay_inside_their_windows(layer, name):
    def spoil(array):
        array.flat[0], array.flat[-1] = np.nan, np.inf
        return array

    check_pass(name, LAYERS[layer], spoil)


@pytest.mark.parametrize(("layout", "site"), [("first", "hopper"), ("last", "portable")])
def test_transposed_with_a_shared_filter_and_an_epilogue(layout, site):
    x, w = random((3, 8, 150), "bfloat16", layout), np.broadcast_to(random((1, 1, 6), "bfloat16"), (8, 1, 6))
    bias, residual = random((8,), "bfloat16"), random((3, 8, 302), "bfloat16", layout)
    arguments = {"groups": 8, "activation": "silu", "residual": residual}
    check(convolt.conv_transpose1d, x, w, bias, 2, 1, site=SITES[site], **arguments)


def test_causal_filter_reads_a_slice_of_channels_in_place():
    x, w = random((2, 70, 50), "bfloat16", "last")[:, 6:46], random((40, 1, 4), "bfloat16")
    schedule = check(convolt.conv1d, x, w, random((40,), "bfloat16"), padding="causal", groups=40, activation="silu")
    assert len(schedule.steps) == 1


def test_small_weight_gradient_needs_no_partial_sums():
    x, y = random((1, 20, 300), "bfloat16"), random((1, 20, 300), "bfloat16", seed=1)
    assert check(convolt.grad.conv1d_weight, x, (20, 1, 7), y, padding=3, groups=20).workspace == 0


def test_filter_too_large_for_the_registers_runs_in_slices():
    x, w = random((2, 2, 12, 12), "float32"), random((2, 1, 16, 15), "float32")
    schedule = check(convolt.conv2d, x, w, random((2,), "float32"), padding="same", groups=2, activation="relu")
    assert "slices" in schedule.why


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_90"])
@pytest.mark.parametrize(("shape", "taps"), [((64, 96, 56, 56), (3, 3)), ((8, 2048, 4099), (4,))])
def test_planner_picks_one_launch(shape, taps, target, last):
    x, w = Spec(shape, "bfloat16", channels_last=last), Spec((shape[1], 1, *taps), "bfloat16")
    plan = convolt.plan(getattr(convolt, f"conv{len(taps)}d"), x, w, padding="same", groups=shape[1], target=target)
    assert (plan.algorithm, plan.workspace_bytes) == ("depthwise", 0)
