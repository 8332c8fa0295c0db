"""Each activation keeps its relative accuracy near zero and in its tails, on every back end."""

import numpy as np
import pytest
from support import check
from support.checking import operands, run
from support.problems import dtypes

import convolt
from convolt import reference, settings
from convolt.problem.arguments import ACTIVATIONS

SIZES = np.r_[np.logspace(-30, 4, 256), np.linspace(0, 15, 768)]
SMOOTH = [name for name in ACTIVATIONS if "relu" not in name]


def identity(values, dtype, site):
    """A layer whose sums are exactly these values. Hopper's own depthwise kernels take it."""
    x = np.asarray(values, dtype).reshape(1, 1, -1).repeat(2, 1)
    return x, np.tile(np.array([0, 1, 0] if site.name == "hopper" else [1], dtype), (2, 1, 1))


@pytest.mark.parametrize("activation", SMOOTH)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_error_is_relative(site, activation, dtype):
    if dtype in dtypes(site):
        x, w = identity(np.r_[SIZES, -SIZES], dtype, site)
        check(site, convolt.conv1d, x, w, padding="same", groups=2, activation=activation)


@pytest.mark.parametrize(
    ("activation", "x", "expected"),
    [
        ("tanh", [1e-9, -1e-12, 30, -1e30], [1e-9, -1e-12, 1, -1]),
        ("gelu", [-6, -10, -1e30, 1e30], [-5.9195259e-9, -7.619853e-23, 0, 1e30]),
    ],
)
def test_known_values(site, activation, x, expected):
    layer = identity(np.resize(x, 2048), "float32", site)
    call, specs, arrays = operands(convolt.conv1d, *layer, padding="same", groups=2, activation=activation)
    (got,) = run(site, site.program(call, specs, settings.current()), arrays)
    np.testing.assert_allclose(got[0, 0, :4], expected, rtol=1e-5)


@pytest.mark.parametrize(("activation", "x", "wrong"), [("tanh", 1e-9, 0), ("gelu", -6, 0), ("sigmoid", -30, 1e-12)])
def test_the_bound_has_no_absolute_allowance(activation, x, wrong):
    x, w = np.full((1, 1, 1), x, "float32"), np.ones((1, 1, 1), "float32")
    call, _, arrays = operands(convolt.conv1d, x, w, activation=activation)
    (expected,), (tolerance,) = reference.evaluate(call, arrays), reference.tolerances(call, arrays, "float32")
    assert reference.misfit(np.full_like(x, wrong), expected, tolerance) > 1000
