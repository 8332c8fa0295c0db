"""The CPU kernels on the paths that small shared tests do not reach: many boxes, zones, splits and other processors."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SITES, check, check_every_schedule, random

import convolt
from convolt.backends import cpu
from convolt.backends.cpu import blocking, depthwise, gather, launch, winograd
from convolt.backends.cpu.host import Isa, native

CPU = SITES["cpu"]
AVX2 = Isa(native().triple, "haswell", "+avx,+avx2,+fma,+f16c")
SSE2 = Isa(native().triple, "x86-64", "+sse2")
NEON = Isa("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
ZEN4 = Isa("x86_64-unknown-linux-gnu", "znver4", "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512bf16")
PASSES = ("forward", "transposed", "weight")


@pytest.fixture(scope="module", autouse=True)
def three_eager_threads():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "cores", lambda: 3)
        patch.setattr(launch, "THREAD_WORTH", 1e-3)
        yield


@pytest.fixture(scope="class")
def tiny_caches():
    with pytest.MonkeyPatch.context() as patch:
        for module, name, value in [
            (blocking, "PANEL_BYTES", 4096),
            (blocking, "BOX_BYTES", 8192),
            (blocking, "MOST_STAGED", 32768),
            (depthwise, "STAGED_BYTES", 8192),
            (winograd, "CACHE", 16384),
            (gather, "BOX_ELEMENTS", 64),
        ]:
            patch.setattr(module, name, value)
        yield


def check_pass(which, x, w, layout="first", dtype="float32", stride=1, padding=0, dilation=1, groups=1):
    """Every schedule of one pass of the convolution of these shapes."""
    x, w, rank = random(x, dtype, layout), random(w, dtype, layout, seed=1), len(x) - 2
    forward, geometry = getattr(convolt, f"conv{rank}d"), (stride, padding, dilation, groups)
    y = random(convolt.plan(forward, x, w, None, *geometry).output_shape, dtype, layout, seed=2)
    if which == "forward":
        return check_every_schedule(CPU, forward, x, w, random(w.shape[:1], dtype), *geometry, residual=y)
    if which == "transposed":
        return check_every_schedule(CPU, getattr(convolt.grad, f"conv{rank}d_input"), x.shape, w, y, *geometry)
    return check_every_schedule(CPU, getattr(convolt.grad, f"conv{rank}d_weight"), x, w.shape, y, *geometry)


@st.composite
def layers(draw, groups, channels, filters):
    def pick(values):
        return draw(st.sampled_from(values))

    rank, g, c, k = pick([2, 1, 3]), pick(groups), pick(channels), pick(filters)
    taps = [pick([3, 1, 2, 4, 9][: 7 - rank - rank // 3]) for _ in range(rank)]
    stride, dilation = ([pick([1, 1, 2, 3]) for _ in taps] for _ in range(2))
    padding = [pick([t // 2, 0, t]) for t in taps]
    spare = [0, 1, 5] + [[37, 64], [13], []][rank - 1]
    sizes = [max(d * (t - 1) + 1 - 2 * p, 1) + pick(spare[::-1]) for t, d, p in zip(taps, dilation, padding)]
    shapes = {"x": (pick([2, 1]), g * c, *sizes), "w": (g * k, c, *taps), "layout": pick(["first", "last", "gaps"])}
    return shapes | {"stride": stride, "padding": padding, "dilation": dilation, "groups": g}


@pytest.mark.usefixtures("tiny_caches")
class TestManyBoxes:
    @pytest.mark.parametrize("which", PASSES)
    @given(layers([1, 2], [32, 3, 17], [70, 3, 16]))
    def test_dense(self, which, layer):
        assert "implicit_gemm" in {schedule.algorithm for schedule in check_pass(which, **layer)}

    @pytest.mark.parametrize("which", PASSES)
    @given(layers([1, 2], [32, 3, 17, 1], [70, 3, 16]))
    def test_bfloat16(self, which, layer):
        check_pass(which, **layer, dtype="bfloat16")

    @pytest.mark.parametrize("which", PASSES)
    @given(layers([32, 19, 5], [1], [1]), st.sampled_from(["float32", "bfloat16", "float16"]))
    def test_depthwise(self, which, layer, dtype):
        with convolt.options(algorithm="depthwise"):
            assert "depthwise" in {schedule.algorithm for schedule in check_pass(which, **layer, dtype=dtype)}

    @pytest.mark.parametrize("which", PASSES)
    @pytest.mark.parametrize(
        ("x", "w", "geometry"),
        [
            ((2, 72, 19, 26), (80, 72, 3, 3), {"padding": 1}),
            ((1, 16, 7, 9, 10), (18, 8, 3, 3, 3), {"padding": 1, "groups": 2, "layout": "last"}),
            ((2, 17, 130), (9, 17, 11), {"padding": 9, "dilation": 3, "layout": "gaps"}),
            ((1, 8, 21, 24), (16, 8, 4, 5), {"padding": 1, "stride": 2}),
            ((2, 64, 13, 17), (32, 32, 3, 3), {"padding": 2, "groups": 2, "layout": "last"}),  # none is staged
            ((2, 16, 75), (32, 16, 15), {"padding": 7, "stride": 2, "layout": "last"}),
        ],
    )
    def test_winograd(self, which, x, w, geometry):
        with convolt.options(precision="fast", algorithm="winograd"):
            assert {schedule.algorithm for schedule in check_pass(which, x, w, **geometry)} == {"winograd"}

    @given(st.data())
    def test_gemm(self, data):
        m, n, k = (data.draw(st.sampled_from([131, 1, 5, 64])) for _ in range(3))
        left, right = data.draw(st.sampled_from([((), ()), ((3,), ()), ((2, 1), (3,)), ((2, 3), (2, 3))]))
        layout, turned = data.draw(st.sampled_from(["first", "gaps"])), data.draw(st.booleans())
        dtype = data.draw(st.sampled_from(["float32", "bfloat16"]))
        a, b = random((*left, m, k), dtype, layout), random((*right, *[k, n][:: -1 if turned else 1]), dtype, seed=1)
        check_every_schedule(CPU, convolt.gemm, a, b, random((m, n), dtype), alpha=0.5, beta=2.0, trans_b=turned)

    @given(layers([1], [3], [1]))
    def test_columns(self, layer):
        x, geometry = random(layer["x"], layout=layer["layout"]), (layer["dilation"], layer["padding"], layer["stride"])
        check(CPU, convolt.im2col, x, layer["w"][2:], *geometry)
        columns = random(convolt.plan(convolt.im2col, x, layer["w"][2:], *geometry).output_shape)
        check(CPU, convolt.col2im, columns, x.shape[2:], layer["w"][2:], *geometry)


@pytest.mark.parametrize("isa", [AVX2, SSE2], ids=["avx2", "sse2"])
def test_narrower_vectors(isa, monkeypatch):
    if not all(map(native().has, isa.features.replace("+", "").split(","))):
        pytest.skip("this processor cannot run them")
    monkeypatch.setattr(cpu, "native", lambda: isa)
    for which in PASSES:
        check_pass(which, (2, 19, 9, 21), (35, 19, 3, 3), padding=1, dtype="float16")
        check_pass(which, (2, 19, 9, 21), (35, 19, 3, 3), "last", padding=1, dtype="bfloat16")
        check_pass(which, (1, 8, 9, 21), (2, 8, 3, 3), "last", padding=1)
        check_pass(which, (1, 19, 6, 14), (19, 1, 3, 3), "last", padding=1, groups=19)
    check_pass("transposed", (1, 16, 5, 31), (16, 1, 3, 3), "last", stride=2, padding=1, groups=16)
    with convolt.options(precision="fast", algorithm="winograd"):
        check(CPU, convolt.conv2d, random((1, 9, 8, 8)), random((10, 9, 3, 3)), padding=1, activation="silu")


@pytest.mark.parametrize(("stride", "taps", "dilation"), [(2, 12, 1), (2, 3, 2), (3, 2, 1), (4, 9, 1), (5, 7, 1)])
@pytest.mark.parametrize("length", [117, 120])
def test_depthwise_stride_phases(stride, taps, dilation, length):
    with convolt.options(algorithm="depthwise"):
        check_pass("transposed", (1, 19, length), (19, 1, taps), "last", "float32", stride, 1, dilation, 19)


def test_neon_compiles(monkeypatch):
    monkeypatch.setattr(cpu, "native", lambda: NEON)
    x, w = convolt.Spec((1, 32, 20, 20), "float16"), convolt.Spec((32, 32, 3, 3), "float16")
    assert "fmla" in convolt.plan(convolt.conv2d, x, w, padding=1).ptx()
    x, w = (convolt.Spec(shape, channels_last=True) for shape in ((1, 64, 20, 20), (2, 64, 3, 3)))
    assert "fmla" in convolt.plan(convolt.conv2d, x, w, stride=2).ptx()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("filters", [1, 3, 20])
def test_few_filters_share_their_vectors_with_channels(filters, dtype):
    schedules = check_pass("forward", (2, 32, 7, 9), (filters, 32, 3, 3), "last", dtype, padding=1)
    lanes = native().lanes("float64" if dtype == "float64" else "float32")
    assert filters >= lanes or any("of the sum in each" in schedule.why for schedule in schedules)


@pytest.mark.parametrize("taps", [12, 31])
def test_strided_gradient_into_one_channel(taps):
    assert any("blocks of" in s.why for s in check_pass("transposed", (2, 1, 200), (3, 1, taps), stride=4, padding=2))


@pytest.mark.parametrize("which", PASSES)
def test_long_depthwise_filters(which):
    with convolt.options(algorithm="depthwise"):
        check_pass(which, (1, 16, 40), (16, 1, 33), "last", padding=16, groups=16)


def test_bfloat16_is_multiplied_in_pairs_only_where_the_processor_can(monkeypatch):
    x, w = convolt.Spec((1, 32, 20, 20), "bfloat16"), convolt.Spec((32, 32, 3, 3), "bfloat16")
    for isa, threads in (ZEN4, 1), (NEON, 2):
        monkeypatch.setattr(cpu, "native", lambda isa=isa: isa)
        with convolt.options(threads=threads):
            assert ("vdpbf16ps" in convolt.plan(convolt.conv2d, x, w, padding=1).ptx()) == (isa is ZEN4)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("scales", [(-130, 100), (100, -130), (-64, -64), (-20, -108), (-55, -55)])
def test_bfloat16_keeps_subnormals(scales, layout):
    """In either operand, in the products or in the sums. Only the second sample is small, so boxes differ."""
    x, w = random((2, 6, 9, 11), "bfloat16", layout), random((19, 6, 3, 3), "bfloat16", layout, seed=1)
    y = random((2, 19, 9, 11), "bfloat16", layout, seed=2)
    for part, scale in (x[1], scales[0]), (w, scales[1]), (y, scales[1]):
        part[...] = part.astype(np.float64) * 2.0**scale
    check_every_schedule(CPU, convolt.conv2d, x, w, padding=1)
    check_every_schedule(CPU, convolt.conv2d, x[:, :4], w[:3, :4], padding=1)
    check_every_schedule(CPU, convolt.grad.conv2d_weight, x[1:], w.shape, y[1:], padding=1)
    check_every_schedule(CPU, convolt.gemm, x[1, 0], y[1, 0], trans_b=True, out_dtype="float32")


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_the_spare_half_of_an_odd_pair_spreads_no_nan(bad):
    x, w, y = (random(shape, "bfloat16") for shape in ((1, 3, 9, 11), (19, 3, 3, 3), (1, 19, 7, 9)))
    x[0, 1, -2, -2] = x[0, 2, 4, 5] = bad
    check_every_schedule(CPU, convolt.conv2d, x, w)
    check_every_schedule(CPU, convolt.grad.conv2d_weight, x, w.shape, y)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_small_weight_gradients_are_split_only_with_workspace(layout):
    for x, w, groups in ((4, 16, 24, 24), (16, 16, 3, 3), 1), ((4, 16, 24, 24), (16, 1, 3, 3), 16):
        assert "split_k" in {s.category for s in check_pass("weight", x, w, layout, padding=1, groups=groups)}
        with convolt.options(workspace_limit=0):
            assert "split_k" not in {s.category for s in check_pass("weight", x, w, layout, padding=1, groups=groups)}


@pytest.mark.parametrize("which", PASSES)
def test_windows_too_wide_to_stage(which):
    check_pass(which, (1, 2, 3, 3, 3), (2, 2, 3, 3, 3), dtype="bfloat16", stride=2, padding=201, dilation=201)


def test_operands_that_repeat():
    x, y = np.broadcast_to(random((1, 16, 1, 90)), (2, 16, 70, 90)), np.broadcast_to(random((88,)), (2, 2, 68, 88))
    check_every_schedule(CPU, convolt.grad.conv2d_weight, x, (2, 16, 3, 3), y)
    check_every_schedule(CPU, convolt.conv2d, x, np.broadcast_to(random((3,)), (2, 16, 3, 3)))


def test_long_sums_of_one_sign_stay_accurate():
    x = np.full((1, 16, 1 << 18), 0.1, np.float32).transpose(0, 2, 1).copy().transpose(0, 2, 1)
    check_every_schedule(CPU, convolt.grad.conv1d_weight, x, (16, 1, 1), x, groups=16)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_small_float_is_read_exactly(dtype):
    size = np.dtype(dtype).itemsize
    values = np.arange(256**size, dtype=f"u{size}").view(dtype).reshape(-1, 1)
    got = convolt.gemm(values, np.ones((1, 1), dtype), out_dtype="float32")
    np.testing.assert_array_equal(got, values.astype(np.float32))


@pytest.mark.parametrize("isa", [native(), SSE2], ids=["native", "sse2"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@np.errstate(all="ignore")
def test_results_round_to_nearest_even(dtype, isa, monkeypatch):
    if isa is SSE2 and not native().has("sse2"):
        pytest.skip("this processor cannot run it")
    monkeypatch.setattr(cpu, "native", lambda: isa)
    exact = np.arange(1 << 16, dtype="u2").view(dtype).astype(np.float32)
    ties = (exact[:-1].astype(np.float64) / 2 + exact[1:] / np.float64(2)).astype(np.float32)
    beyond = np.float32(ml_dtypes.finfo(dtype).max) * np.float32([1.0001, 1.001, 1.004, 2])
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), beyond]).reshape(-1, 1)
    plan = convolt.plan(convolt.gemm, values, np.ones((1, 1), np.float32), out_dtype=dtype)
    got = plan(values, np.ones((1, 1), np.float32))
    np.testing.assert_array_equal(got.astype(np.float32), values.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"])
def test_activations_over_their_whole_range(activation, dtype):
    sizes = np.concatenate([np.linspace(0, 12, 500), np.geomspace(1e-30, 1e12, 300), [np.nan]])
    values = np.concatenate([sizes, -sizes, [np.inf]]).astype(dtype).reshape(-1, 1)
    check(CPU, convolt.gemm, values, np.ones((1, 1), dtype), activation=activation)


@pytest.mark.parametrize(("rank", "taps", "bound"), [(1, 3, 4e-6), (1, 7, 3e-5), (2, 3, 3e-5), (3, 3, 3e-5)])
def test_winograd_error_is_as_documented(rank, taps, bound):
    x, w = random((1, 32, *[12 if taps == 3 else 600] * rank)), random((32, 32, *[taps] * rank), seed=1)
    convolve = getattr(convolt, f"conv{rank}d")
    exact = convolve(x.astype(np.float64), w.astype(np.float64), padding=1)
    with convolt.options(precision="fast", algorithm="winograd"):
        got = convolve(x, w, padding=1)
    assert np.abs(got - exact).max() < bound * np.abs(exact).max()


def test_winograd_needs_fast_precision():
    x, w = convolt.Spec((8, 64, 56, 56)), convolt.Spec((64, 64, 3, 3))
    assert convolt.plan(convolt.conv2d, x, w, padding=1).algorithm == "implicit_gemm"
    with convolt.options(precision="fast"):
        assert convolt.plan(convolt.conv2d, x, w, padding=1).algorithm == "winograd"


@pytest.mark.parametrize("precision", ["full", "fast"])
def test_scratch_does_not_grow_with_the_problem(precision):
    for x, w, arguments in [
        ((20, 32, 256, 256, 256), (32, 32, 3, 3, 3), {}),
        ((80, 1280, 64, 64), (1280, 1280, 3, 3), {}),
        ((8, 2048, 640, 640), (256, 2048, 3, 3), {"dilation": 120}),
        ((16, 128, 2000, 2000), (128, 1, 31, 31), {"groups": 128}),
        ((1, 4, 3000, 3000), (64, 4, 2000, 2000), {}),
    ]:
        x, w, rank = convolt.Spec(x), convolt.Spec(w), len(x) - 2
        with convolt.options(precision=precision):
            forward = convolt.plan(getattr(convolt, f"conv{rank}d"), x, w, **arguments)
            y = convolt.Spec(forward.output_shape)
            data = convolt.plan(getattr(convolt.grad, f"conv{rank}d_input"), x.shape, w, y, **arguments)
            weight = convolt.plan(getattr(convolt.grad, f"conv{rank}d_weight"), x, w.shape, y, **arguments)
        assert max(step.scratch for plan in (forward, data, weight) for step in plan.program.schedule.steps) < 64 << 20


@pytest.mark.skipif(not native().has("avx2"), reason="runs x86 code")
@pytest.mark.parametrize("isa", [AVX2, SSE2], ids=["avx2", "sse2"])
def test_fir_on_narrower_vectors(isa, monkeypatch):
    monkeypatch.setattr(cpu, "native", lambda: isa)
    with convolt.options(algorithm="fir"):
        for dtype in "float32", "float64":
            x, w = random((1, 1, 4, 500), dtype), random((1, 1, 2, 61), dtype)
            check_every_schedule(CPU, convolt.conv2d, x, w, padding=(1, 60))
