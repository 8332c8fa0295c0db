"""Winograd's F(2, 3) with both transforms in the pipeline's main loop."""

import numpy as np
import pytest
from support import SITES, random
from support.checking import operands, run

import convolt
from convolt import reference
from convolt.planning import Planner
from convolt.problem import ConvCall, Spec
from convolt.settings import Options
from convolt.verification import fused
from convolt.verification.fused_tasks import FusedCall

FORCED = Options("fastest", "winograd")
BOUNDS = {"bfloat16": 4e-3, "float16": 5e-4}  # the manual has 3.2e-3 and 4e-4, on normal data


def layer(shape, k=32, dtype="bfloat16", taps=3):
    w = random((k, shape[1], *np.broadcast_to(taps, len(shape) - 2).tolist()), "float32", "last")
    return random(shape, dtype, "last"), (w / w[0].size ** 0.5).astype(dtype)


def result(function, *args, consumers=2, cluster=1, **arguments):
    """What the cheapest such tile gives, and the exact result."""
    call, specs, arrays = operands(function, *args, **arguments)
    program = SITES["hopper"].program(call, specs, FORCED)
    program.device = program.device._replace(multiprocessors=2)  # so that blocks take several tiles
    wanted = {"axes": "w fused", "consumers": consumers, "cluster": cluster}
    program.adopt(next(s for s in program.candidates(exhaustive=True) if wanted.items() <= s.tiles.items()))
    return run("hopper", program, arrays)[0], reference.evaluate(call, arrays)[0]


def assert_near(got, exact):
    bound = BOUNDS[got.dtype.name]
    assert reference.relative_error(got, exact) < bound
    assert abs(got.astype(np.float64) - exact).max() < 12 * bound * np.sqrt(np.mean(exact**2))


LAYERS = {
    "ragged patches and channels": ((2, 40, 18, 21), {"k": 40}, {"padding": 1}),
    "three consumers in clusters": ((1, 32, 27, 37), {}, {"padding": (0, 2), "consumers": 3, "cluster": 2}),
    "frames": (
        (1, 32, 5, 5, 9),
        {"taps": (2, 3, 3)},
        {"padding": (1, 2, 0), "stride": (2, 1, 1), "dilation": (2, 1, 1)},
    ),
}


@pytest.mark.parametrize(("shape", "kind", "arguments"), LAYERS.values(), ids=LAYERS)
def test_it_is_within_its_error(shape, kind, arguments):
    assert_near(*result(getattr(convolt, f"conv{len(shape) - 2}d"), *layer(shape, **kind), **arguments))


def test_the_data_gradient_is_a_forward_pass():
    assert_near(*result(convolt.conv_transpose2d, *layer((1, 32, 7, 9))))


@pytest.mark.parametrize(
    ("dtype", "layout", "tile"),
    [("bfloat16", "last", {"consumers": 3, "cluster": 2}), ("float16", "last", {}), ("bfloat16", "first", {})],
)
def test_it_has_the_shared_epilogue(dtype, layout, tile):
    """A channels-last residual comes through the ring."""
    x, w = layer((2, 32, 9, 19), 40, dtype)
    arguments = {"bias": random((40,), dtype), "residual": random((2, 40, 9, 19), dtype, layout, seed=1), **tile}
    assert_near(*result(convolt.conv2d, x, w, padding=1, activation="silu", **arguments))


RANGES = {
    "tiny": ("bfloat16", 1e-20, 1e-10),
    "large input": ("bfloat16", 3e38, 1e-30),
    "large filter": ("bfloat16", 1e-30, 3e38),
    "subnormal input": ("float16", 1e-6, 1e3),
    "subnormal filter": ("float16", 1e3, 1e-6),
    "large float16 input": ("float16", 6e4, 1e-3),
    "large float16 filter": ("float16", 1e-3, 6e4),
}


@pytest.mark.parametrize(("dtype", "pixel", "tap"), RANGES.values(), ids=RANGES)
def test_the_range_of_the_points_does_not_show(dtype, pixel, tap):
    rng = np.random.default_rng(0)
    x, w = (rng.uniform(-top, top, (n, size, size, 32)).astype(dtype) for top, n, size in ((pixel, 1, 8), (tap, 32, 3)))
    assert_near(*result(convolt.conv2d, x.transpose(0, 3, 1, 2), w.transpose(0, 3, 1, 2)))


def test_a_nan_stays_within_its_pairs():
    x, w = layer((1, 32, 8, 12))
    x[0, 3, 4, 5] = np.nan
    got, exact = result(convolt.conv2d, x, w, padding=1)
    assert np.isnan(got[np.isnan(exact)].astype(np.float32)).all()
    clean = ~np.isnan(exact[0, 0])
    assert_near(got[..., clean], exact[..., clean])


@pytest.mark.parametrize(("recipe", "pooled"), [("rms norm and silu", True), ("statistics", False)])
def test_norms_ride_in_its_epilogue(recipe, pooled):
    conv = ConvCall.parse("conv2d", 2, False, padding=1)._replace(channels_last=True)
    specs = *(Spec(shape, "bfloat16", channels_last=True) for shape in ((2, 32, 19, 21), (48, 32, 3, 3))), *[None] * 3
    site = SITES["hopper"].program(conv, specs, FORCED)
    problem = FusedCall(recipe, conv, pooled, True).resolve(specs, "fastest").problem
    found = Planner(site.device, site.backend.ALGORITHMS, 2**30, "winograd").candidates(problem)
    schedule = next(s for s in found if "epilogue" in s.why)
    assert schedule.tiles["axes"] == "w fused"
    fused.verify(site, problem, schedule.steps)
