"""Negative padding, a padding mode for each axis, and borders with no workspace."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import check
from support.padded_layers import layer, one_pass
from support.problems import PASSES, check_any_algorithm, each_seed, passes
from support.tensors import assert_near, normal, with_gradients

import convolt
from convolt.problem import ConvCall
from convolt.problem.arguments import PADDING_MODES


def padded(x, pairs, modes):
    """By `F.pad`, one axis at a time. It cannot crop more than there is, so cropping comes last."""
    for later, ((before, after), mode) in enumerate(zip(pairs[::-1], modes[::-1])):
        amounts = [0, 0] * later + [max(before, 0), max(after, 0)] + [0, 0] * (len(pairs) - later - 1)
        x = F.pad(x, amounts, mode.replace("zeros", "constant"))
        x = F.pad(x, [0, 0] * later + [min(before, 0), min(after, 0)])
    return x


@pytest.mark.parametrize("seed", range(90))
def test_values_and_gradients_are_those_of_pad_and_convolve(seed):
    arguments, call, input, weight, _ = layer(seed, transposed=seed % 3 == 0)
    name = f"conv{'_transpose' * call.transposed}{call.rank}d"

    def theirs(x, w, b):
        function = partial(getattr(F, name), stride=call.stride, dilation=call.dilation, groups=call.groups)
        if not call.transposed:
            return function(padded(x, call.padding, arguments["padding_mode"]), w, b)
        y = padded(function(x, w), [(-before, -after) for before, after in call.padding], ["zeros"] * call.rank)
        return y + b.view(-1, *[1] * call.rank)

    tensors = [normal(*shape, grad=True) for shape in (input, weight, (8,))]
    ours = partial(getattr(convolt, name), **arguments)
    assert_near(with_gradients(ours, *tensors), with_gradients(theirs, *tensors), 1e-12)


@each_seed(1 / 2)
def test_every_back_end_crops_and_mixes_modes(site, seed):
    _, *shapes = layer(seed, transposed=seed % 4 == 3, least=-2)
    check_any_algorithm(site, seed, *one_pass(*shapes, PASSES[seed % 5], "float16", ["first", "last"][seed % 2]))


@each_seed(3 / 4)
def test_borders_are_rounded_once_with_no_workspace(site, seed):
    _, *shapes = layer(seed, modes=PADDING_MODES[seed % 2 :], least=-(seed % 4 == 3))
    wanted, dtype = PASSES[1 + (seed + 1) % 3], "float32" if seed % 7 == 6 else "float16"
    with convolt.options(workspace_limit=0):
        assert check(site, *one_pass(*shapes, wanted, dtype, ["first", "last"][seed % 2])).workspace == 0


@pytest.mark.parametrize("mode", PADDING_MODES[1:])
def test_a_partial_sum_at_a_border_does_not_overflow(site, mode):
    x, w = np.full((1, 1, 3), 200, "float16"), np.array([[[-200, 200, 200]]], "float16")
    call = ConvCall.parse("conv1d", 1, False, padding=1, padding_mode=mode)
    dy = np.array([[[-200, 200, 200]]], "float16")
    with convolt.options(workspace_limit=0):
        for wanted, arrays in ("output", (x, w, None)), ("input", (x, w, x)), ("weight", (x, w, dy)):
            check(site, partial(passes, call._replace(wanted=(wanted,))), *arrays, None, None)


@pytest.mark.parametrize("target", ["cpu", "sm_90", "webgpu"])
@pytest.mark.parametrize("arguments", [{"padding_mode": ("replicate", "zeros", "zeros")}, {"padding": (-1, 1, 1)}])
def test_the_input_is_not_copied(target, arguments):
    x, w = (convolt.Spec(s, "float16", channels_last=True) for s in [(1, 64, 129, 64, 64), (64, 64, 3, 3, 3)])
    plan = convolt.plan(convolt.conv3d, x, w, **{"padding": "causal"} | arguments, target=target)
    assert plan.workspace_bytes < x.nbytes / 4


def test_columns_and_the_gradient_functions_crop_too():
    x, w, dy = normal(2, 3, 9, 8), normal(4, 3, 2, 2), normal(2, 4, 6, 7)
    pairs, amounts = [(-1, -1), (2, -2)], (2, -2, -1, -1)
    columns, fold = torch.func.vjp(lambda x: F.unfold(F.pad(x, amounts), 2), x)
    gradients = torch.func.vjp(lambda x, w: F.conv2d(F.pad(x, amounts), w), x, w)[1](dy)
    got = [
        convolt.im2col(x, 2, padding=pairs),
        convolt.col2im(columns, (9, 8), 2, padding=pairs),
        convolt.grad.conv2d_input(x.shape, w, dy, padding=pairs),
        convolt.grad.conv2d_weight(x, w.shape, dy, padding=pairs),
    ]
    assert_near(got, [columns, *fold(columns), *gradients], 1e-12)
