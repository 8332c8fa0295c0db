"""The single-channel kernels, in guarded memory."""

import numpy as np
import pytest
from support import check, random
from support.sites import GPU

import convolt


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("input", "taps", "padding"),
    [
        ((1, 2400), (291,), [(7, 290)]),
        ((2, 5), (9,), [(8, 8)]),
        ((1, 70, 210), (9, 2), [(8, 0), (1, 1)]),
        ((1, 1, 300), (1, 5), [(1, 1), (2, 2)]),
        ((2, 3, 6, 7), (2, 5, 3), [(1, 1), (2, 2), (0, 2)]),
    ],
)
def test_fir(site, dtype, input, taps, padding):
    if site.name in ("webgpu", "hopper"):
        pytest.skip("the CPU and the portable kernels have it")
    if site.name == "portable" and not GPU and dtype == "float64" and len(taps) < 3:
        pytest.skip("the interpreter is slow, and runs the same code for either type")
    x = random((input[0], 1, *input[1:]), dtype, "offset")
    x.flat[x.size // 2] = np.nan
    w = np.flip(random((1, 1, *taps), dtype))
    with convolt.options(algorithm="fir"):
        schedule = check(site, getattr(convolt, f"conv{len(taps)}d"), x, w, padding=padding)
    assert schedule.algorithm == "fir"
