"""Large strides and long filters into few channels, as one dense convolution and col2im."""

from random import Random

import numpy as np
import pytest
from support import SITES, random
from support.checking import check, check_chosen

import convolt
from convolt import Spec, settings
from convolt.plans import request
from convolt.runtime.program import Program


def blocked(program):
    """The cheapest schedule for each size of block."""
    offered = [s for s in program.candidates(exhaustive=True)[::-1] if "taps become channels" in s.why]
    assert offered
    return list({s.why.partition(" taps become")[0].rpartition(" ")[2]: s for s in offered}.values())


def drawn(seed, dtype):
    """A transposed layer of 25 or more stride phases, with any padding, dilation, groups and epilogue."""
    rng = Random(seed)
    rank, groups, c, k = rng.choice((1, 2, 2, 3)), rng.choice((1, 1, 2)), rng.randint(1, 9), rng.randint(1, 3)
    least = {1: 25, 2: 5, 3: 3}[rank]
    stride = [least + 2 * rng.randint(0, 2) for _ in range(rank)]
    taps = [rng.choice((least, s, 2 * s, 2 * s + 1, (9 if rank == 1 else 1) * s + 2)) for s in stride]
    layout, sizes = rng.choice(("first", "last", "gaps")), [rng.randint(2, 4) for _ in range(rank)]
    x, w = random((rng.randint(1, 2), groups * c, *sizes), dtype, layout), random((groups * c, k, *taps), dtype, layout)
    arguments = {
        "stride": stride,
        "padding": [(rng.randint(0, s), rng.randint(0, 2)) for s in stride],
        "output_padding": [rng.randrange(s) for s in stride],
        "dilation": [rng.choice((1, 1, 2)) for _ in stride],
        "groups": groups,
    }
    if rng.random() < 0.5:
        arguments |= {"bias": random((groups * k,), dtype), "activation": rng.choice((None, "relu"))}
    return getattr(convolt, f"conv_transpose{rank}d"), x, w, arguments


@pytest.mark.parametrize("seed", range(40))
def test_large_strides(seed):
    function, x, w, arguments = drawn(seed, "float32" if seed % 4 else "float16")
    check_chosen(SITES["cpu"], blocked, function, x, w, **arguments)


@pytest.mark.parametrize("site", SITES)
def test_an_inverse_stft_on_every_back_end(site):
    x, w, bias = random((1, 10, 9), "float16"), random((10, 1, 128), "float16"), random((1,), "float16")
    check_chosen(SITES[site], blocked, convolt.conv_transpose1d, x, w, bias, stride=32, padding=5)


@pytest.mark.parametrize(("taps", "padding", "dilation"), [(256, 0, 1), (301, 150, 1), (259, 300, 2)])
@pytest.mark.parametrize("layout", ["first", "last"])
def test_long_filters_into_few_channels(taps, padding, dilation, layout):
    x, w, bias = random((2, 8, 600), layout=layout), random((2, 8, taps), layout=layout), random((2,))
    arguments = {"padding": padding, "dilation": dilation}
    residual = random(convolt.conv1d(x, w, **arguments).shape)
    check_chosen(SITES["cpu"], blocked, convolt.conv1d, x, w, bias, residual=residual, activation="relu", **arguments)
    for stride in 1, 3:
        check_chosen(SITES["cpu"], blocked, convolt.conv_transpose1d, x, w.swapaxes(0, 1), stride=stride, **arguments)


@pytest.mark.parametrize("site", SITES)
def test_wide_layers_into_few_channels(site):
    x, w, bias = (
        random((1, 256, 3, 4, 6), "float16", "last"),
        random((3, 256, 2, 3, 3), "float16"),
        random((3,), "float16"),
    )
    check_chosen(SITES[site], blocked, convolt.conv3d, x, w, bias, padding=(0, 1, 2), dilation=(1, 1, 2))


@pytest.mark.parametrize("taps", [64, 70, 300])
def test_a_nan_reaches_only_its_own_window(taps):
    x = random((1, 8, 20))
    x[0, 3, 7] = np.nan
    check_chosen(SITES["cpu"], blocked, convolt.conv_transpose1d, x, random((8, 1, taps)), stride=32)


@pytest.mark.parametrize("limit", [0, 2**14])
def test_a_workspace_too_small_for_the_columns(limit):
    with convolt.options(workspace_limit=limit):
        schedule = check(SITES["cpu"], convolt.conv_transpose2d, random((2, 3, 9, 9)), random((3, 2, 10, 10)), stride=5)
    assert schedule.workspace <= limit


@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90"])
@pytest.mark.parametrize(("taps", "stride"), [(16, 8), (64, 32), (150, 100)])
def test_steps_do_not_grow_with_the_stride(target, taps, stride):
    x, w = Spec((1, 21, 16, 16)), Spec((21, 4, taps, taps))
    call, specs = request(convolt.conv_transpose2d, x, w, stride=stride, padding=3)
    assert len(Program(call, specs, settings.current(), target).schedule.steps) <= 8
