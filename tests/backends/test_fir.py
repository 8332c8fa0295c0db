"""The single-channel kernels, in guarded memory."""

import numpy as np
import pytest
from support.checking import check_chosen, random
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

    def choose(program):
        """The interpreter would take minutes over those that suit the problem least."""
        found = program.candidates(exhaustive=True)
        return found if GPU else [s for s in found if s.tiles.get("walk") != "columns" or taps[0] > 1 < len(taps)][:3]

    with convolt.options(algorithm="fir"):
        schedules = check_chosen(site, choose, getattr(convolt, f"conv{len(taps)}d"), x, w, padding=padding)
    assert {schedule.algorithm for schedule in schedules} == {"fir"}


@pytest.mark.parametrize(("input", "taps"), [((900,), (3,)), ((10**6,), (999,)), ((40, 40), (3, 3))])
def test_each_walk_compiles(input, taps):
    specs = (convolt.Spec((1, 1, *shape)) for shape in (input, taps))
    with convolt.options(algorithm="fir"):
        assert "fma.rn" in convolt.plan(getattr(convolt, f"conv{len(taps)}d"), *specs, target="sm_80").ptx()
