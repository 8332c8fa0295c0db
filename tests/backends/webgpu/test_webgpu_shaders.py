"""Each shader against the reference: every tile, every way to fetch, and the adapter's limits."""

import numpy as np
import pytest
from support import SITES, check, check_every_schedule, random
from support.sites import WebGpu

import convolt
from convolt import grad

SITE = SITES["webgpu"]


class Posing(WebGpu):
    """Plans as for an adapter with other limits."""

    def __init__(self, **facts):
        super().__init__()
        self.facts = facts

    def program(self, call, specs, options, out=None):
        program = super().program(call, specs, options, out)
        program.device = program.device._replace(**self.facts)
        program.adopt(program.candidates()[0])
        return program


def test_every_tile():
    x, w = random((2, 24, 13, 12), layout="last"), random((136, 24, 3, 3), layout="last")
    with convolt.options(algorithm="implicit_gemm"):
        schedules = check_every_schedule(SITE, convolt.conv2d, x, w, random((136,)), padding=1)
    assert len({(s.tiles["rows"], s.tiles["columns"]) for s in schedules}) == 6


def test_the_narrow_tiles_on_a_channels_first_weight_gradient():
    x, y = random((2, 32, 9, 12)), random((2, 15, 9, 12))
    with convolt.options(algorithm="implicit_gemm"):
        assert len(check_every_schedule(SITE, grad.conv2d_weight, x, (15, 32, 3, 3), y, padding=1)) > 2


@pytest.mark.parametrize(("layout", "channels"), [("first", 8), ("first", 3), ("last", 64), ("offset", 8), ("gaps", 5)])
def test_implicit_gemm_fetches(layout, channels):
    x, w = random((3, channels, 19, 24), layout=layout), random((20, channels, 3, 2), layout=layout)
    y = random((3, 20, 10, 24), layout=layout)
    geometry = {"stride": (2, 1), "padding": 1, "dilation": (1, 2)}
    with convolt.options(algorithm="implicit_gemm"):
        check(SITE, convolt.conv2d, x, w, residual=y, **geometry)
        check(SITE, grad.conv2d_weight, x, w.shape, y, **geometry)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("layout", ["first", "last"])
def test_depthwise_passes(layout, dtype):
    x, w = random((3, 8, 21, 24), dtype, layout), random((8, 1, 3, 5), dtype)
    y = random(x.shape, dtype, layout, seed=1)
    with convolt.options(algorithm="direct"):
        assert check(SITE, convolt.conv2d, x, w, random((8,), dtype), padding="same", groups=8).category == "depthwise"
        check(SITE, grad.conv2d_input, x.shape, w, y, padding="same", groups=8)
        check(SITE, grad.conv2d_weight, x, w.shape, y, padding="same", groups=8)


def test_thin_strided_and_transposed_volumes():
    x, w = random((2, 4, 5, 9, 11)), random((6, 2, 2, 3, 3))
    with convolt.options(algorithm="direct"):
        check(SITE, convolt.conv3d, x, w, stride=(1, 2, 2), padding=1, groups=2)
        check(SITE, convolt.conv_transpose3d, x, random((4, 3, 1, 2, 3)), stride=(1, 1, 2), activation="relu")


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu", "sigmoid", "tanh", ("leaky_relu", 0.3)])
def test_activations_over_a_wide_range(activation):
    x = np.concatenate([np.linspace(-12, 12, 2001), [-1e4, 1e4, np.inf, np.nan]]).astype("float32")[None]
    check(SITE, convolt.conv1d, x, np.ones((1, 1, 2), "float32"), padding=[(0, 1)], activation=activation)


@pytest.mark.parametrize(("dtype", "out_dtype"), [("float32", None), ("float16", None), ("float16", "float32")])
def test_gemm(dtype, out_dtype):
    a, b, c = random((2, 1, 36, 70), dtype), random((3, 36, 44), dtype), random((70, 1), dtype)
    scale = np.array([0.5], "float32")
    check(
        SITE, convolt.gemm, a, b, c, alpha=scale, beta=-2, trans_a=True, bias=random((44,), dtype), out_dtype=out_dtype
    )


@pytest.mark.parametrize("algorithm", ["implicit_gemm", "direct"])
def test_a_nan_stays_in_its_windows(algorithm):
    x, w, y = random((1, 4, 14, 13)), random((4, 4, 3, 3)), random((1, 4, 6, 6))
    x[0, 1, 4, 4], x[0, 2, 13, 5] = np.inf, np.nan  # no window holds the last row
    with convolt.options(algorithm=algorithm):
        check(SITE, convolt.conv2d, x, w, stride=2)
        check(SITE, grad.conv2d_weight, x, w.shape, y, stride=2)


def test_the_smaller_factor_is_packed_only_if_there_is_room():
    x, w = random((8, 16, 40, 40)), random((31, 16, 3, 3))
    assert len(check(Posing(units=4), convolt.conv2d, x, w).steps) == 2
    with convolt.options(workspace_limit=0):
        assert len(check(Posing(units=4), convolt.conv2d, x, w).steps) == 1


@pytest.mark.parametrize("limit", [None, 0])
def test_long_sums_are_split(limit):
    x, y = random((1, 1, 300_001)), random((1, 2, 300_000))
    for algorithm in "implicit_gemm", "direct":
        with convolt.options(algorithm=algorithm, workspace_limit=limit):
            assert len(check(SITE, grad.conv1d_weight, x, (2, 1, 2), y).steps) > 1


@pytest.mark.parametrize(("dtype", "layout"), [("float32", "first"), ("float16", "first"), ("float32", "last")])
def test_work_past_a_binding_is_chunked(dtype, layout):
    x, w = random((1, 16, 24, 20), dtype, layout), random((12, 16, 3, 3), dtype)
    site = Posing(binding_bytes=x.nbytes // 2)
    steps = check(site, convolt.conv2d, x, w, random((12,), dtype), padding=1, activation="silu").steps
    assert max(binding.nbytes for step in steps for binding in step.code.bindings) <= x.nbytes // 2


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_folded_borders_are_chunked_too(mode):
    x, w = random((1, 1, 3000)), random((1, 1, 5))
    check(Posing(binding_bytes=8192), convolt.conv1d, x, w, padding=2, padding_mode=mode)


def test_workgroups_past_the_limit_spill_to_other_axes():
    site, x = Posing(workgroups=5), random((2, 4, 31, 29))
    assert check(site, convolt.im2col, x, 2, stride=2).steps[0].workgroups > 25
    with convolt.options(algorithm="implicit_gemm"):
        assert check(site, convolt.conv2d, x, random((8, 4, 2, 2))).steps[-1].workgroups > 5


def test_col2im():
    check(SITE, convolt.col2im, random((2, 18, 20)), (9, 8), 3, stride=2, padding=1)


def test_negative_strides():
    x, w = random((2, 4, 9, 8))[::-1, :, ::-1], random((6, 4, 3, 3))[..., ::-1]
    check_every_schedule(SITE, convolt.conv2d, x, w, padding=1)
