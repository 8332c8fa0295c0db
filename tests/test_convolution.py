"""Every pass of every convolution, on every back end, against the float64 reference."""

from functools import partial
from random import Random

import numpy as np
import pytest
from support import check, random
from support.checking import check_chosen
from support.problems import check_any_algorithm, convolution, each_seed, passes
from support.sites import GPU

import convolt
from convolt.problem import ConvCall, cdiv

MODES = ("reflect", "replicate", "circular")
GRADIENTS = ("input", "weight", "bias")


@each_seed()
def test_random_problems(site, seed):
    with convolt.options(precision="fast" if seed % 3 == 2 and site.backend == "cuda" else "full"):
        check_any_algorithm(site, seed, *convolution(site, seed))


@each_seed(1 / 8)
def test_every_schedule(site, seed):
    def choose(program):
        found = program.candidates(exhaustive=True)
        emulated = site.backend == "cuda" and not GPU  # seconds for each, and a problem may have over a hundred
        return found[:: cdiv(len(found), 8) if emulated else 1]

    check_chosen(site, choose, *convolution(site, -1 - seed, [("output",), ("weight",), ("input",)][seed % 3]))


@each_seed(1 / 4)
def test_with_little_or_no_workspace(site, seed):
    limit = [0, 2**12, 0, 2**16][seed % 4]
    with convolt.options(workspace_limit=limit):
        assert check(site, *convolution(site, seed, padding_mode="zeros")).workspace <= limit


@each_seed(1 / 5)
def test_padding_modes(site, seed):
    wanted = [("output",), ("input",), ("weight",), GRADIENTS][seed % 4]
    check_any_algorithm(site, seed, *convolution(site, seed, wanted, padding_mode=MODES[seed % 3]))


@each_seed(1 / 8)
def test_padding_modes_with_little_or_no_workspace(site, seed):
    wanted, limit = [GRADIENTS, ("output",)][seed % 2], [0, 0, 0, 2**12, 2**15][seed % 5]
    with convolt.options(workspace_limit=limit):
        schedule = check(site, *convolution(site, seed, wanted, "float32", padding_mode=MODES[seed % 3]))
    assert schedule.workspace <= limit


@each_seed(1 / 4)
def test_nan_and_infinity_stay_in_their_windows(site, seed):
    wanted = [("output",), ("input",), ("output",), ("weight",)][seed % 4]
    function, input, weight, grad_output, *extras = convolution(
        site, seed, wanted, activation=None, padding_mode="zeros"
    )
    spoiled, rng = grad_output if wanted == ("input",) else input, Random(seed)
    for value in np.nan, np.inf:
        spoiled[tuple(rng.choice([0, n - 1, rng.randrange(n)]) for n in spoiled.shape)] = value
    check_any_algorithm(site, seed, function, input, weight, grad_output, *extras)


@each_seed(1 / 4)
def test_explicit_algorithms(site, seed):
    name, wanted = [("im2col", "output"), ("col2im", "input"), ("im2col", "weight")][seed % 3]
    problem = convolution(site, seed, (wanted,), padding_mode=["zeros", "zeros", "zeros", *MODES][seed // 3 % 6])
    with convolt.options(algorithm=name):
        assert check(site, *problem).algorithm == name


@pytest.mark.parametrize(("name", "wanted"), [("im2col", "output"), ("col2im", "input"), ("im2col", "weight")])
def test_explicit_algorithms_work_in_chunks(site, name, wanted):
    x, w, dy = random((2, 4, 12, 10), "float16"), random((6, 2, 3, 3), "float16"), random((2, 6, 12, 5), "float16")
    call = ConvCall.parse("conv2d", 2, False, stride=(1, 2), padding=1, groups=2)._replace(wanted=(wanted,))
    limit = 6000 if name == "col2im" else 4000
    with convolt.options(algorithm=name, workspace_limit=limit):
        schedule = check(site, partial(passes, call), x, w, None if wanted == "output" else dy, None, None)
    assert "chunks" in schedule.why and 0 < schedule.workspace <= limit


@pytest.mark.parametrize("transposed", [False, True])
def test_an_empty_batch_gives_zero_gradients(site, transposed):
    x, w = random((0, 4, 5, 5)), random((4, 2, 3, 3))
    call = ConvCall.parse("conv2d", 2, transposed, padding=1, groups=2)
    assert not check(site, partial(passes, call), x, w, None, None, None).steps
    check(site, partial(passes, call._replace(wanted=GRADIENTS)), x, w, x, None, None)


def test_views_that_repeat_or_run_backwards(site):
    x = np.broadcast_to(random((1, 3, 7, 1)), (2, 3, 7, 6))
    w = random((4, 3, 3, 2))[::-1, :, ::-1, ::-1]
    check(site, convolt.conv2d, x, w, random((4,))[::-1], padding=1)
    check(site, convolt.grad.conv2d_weight, x[:, :, ::-1], w.shape, np.broadcast_to(np.float32(2), (2, 4, 5, 5)))


def test_float16_overflows_only_when_the_result_does(site):
    x = np.full((1, 16, 8), 200, "float16")
    w = np.full((8, 16, 2), 200, "float16")
    w[::2, 8:] *= -1
    check(site, convolt.conv1d, x, w)


def test_small_groups_keep_their_activation(site):
    """Triton 3.6 once compiled the activation out of a kernel that also flags NaNs."""
    x, w = random((1, 15, 32), "float16"), random((9, 5, 1), "float16")
    with convolt.options(algorithm="halo" if site.name == "hopper" else None):
        check(site, convolt.conv1d, x, w, groups=3, activation="leaky_relu")


def test_windows_wholly_in_the_padding(site):
    x, w, bias = random((1, 2, 3)), random((3, 2, 2)), random((3,))
    check(site, convolt.conv1d, x, w, bias, stride=3, padding=7, dilation=2)
    check(site, convolt.conv_transpose1d, x, w.swapaxes(0, 1), bias, stride=5, output_padding=4, activation="relu")


def test_depthwise_takes_its_groups_from_the_input(site):
    check(site, convolt.depthwise_conv2d, random((2, 3, 6, 7)), random((6, 1, 3, 3)), random((6,)), padding="same")
