"""The portable CUDA algorithms, each forced in turn, against the reference."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import SITES, check, check_every_schedule, random
from support.checking import operands
from support.simulator import interpreter, ptx

import convolt
from convolt.backends.cuda import described
from convolt.backends.cuda.common import integers, tile_plan
from convolt.backends.cuda.portable import product_plan

PORTABLE = SITES["portable"]
TYPES = ("float16", "bfloat16", "float32", "float64")
LAYOUTS = ("first", "last", "offset", "gaps")


def passes(checker, x, w, roles=("forward", "dgrad", "wgrad"), **arguments):
    """The schedules that were checked, over the passes of one layer."""
    rank = x.ndim - 2
    forward = getattr(convolt, f"conv{rank}d")
    call, specs, _ = operands(forward, x, w, **arguments)
    shape = call.resolve(specs).results[0].shape
    dy = random(shape, x.dtype, "last" if x.strides[1] == x.itemsize else "first", seed=1)
    calls = {
        "forward": (forward, x, w),
        "dgrad": (getattr(convolt.grad, f"conv{rank}d_input"), x.shape, w, dy),
        "wgrad": (getattr(convolt.grad, f"conv{rank}d_weight"), x, w.shape, dy),
    }
    return [checker(PORTABLE, *calls[role], **arguments) for role in roles]


@pytest.mark.parametrize("algorithm", ["implicit_gemm", "flat", "direct"])
@given(data=st.data())
def test_any_layer(algorithm, data):
    def each(*values):
        return data.draw(st.tuples(*[st.sampled_from(values)] * rank))

    def one(*values):
        return data.draw(st.sampled_from(values))

    rank, groups, dtype = one(1, 2, 3), one(1, 1, 2), one(*TYPES)
    sizes, taps = each(*[(7, 16, 40), (5, 8), (3, 4)][rank - 1]), each(1, 2, 3)
    geometry = {"stride": each(1, 1, 2, 3), "padding": each(0, 1, 2), "dilation": each(1, 1, 2), "groups": groups}
    assume(all(n + 2 * p > d * (t - 1) for n, t, p, d in zip(sizes, taps, geometry["padding"], geometry["dilation"])))
    c, k = one(1, 3, 8, 16), one(1, 5, 8)
    x, w = (
        random((one(1, 3), groups * c, *sizes), dtype, one(*LAYOUTS)),
        random((groups * k, c, *taps), dtype, one(*LAYOUTS)),
    )
    with convolt.options(algorithm=algorithm, precision=one("full", "fast"), workspace_limit=one(0, 1 << 20)):
        assert passes(check, x, w, [one("forward", "dgrad", "wgrad")], **geometry)[0].algorithm == algorithm


@pytest.mark.parametrize("shape", product_plan.SHAPES, ids=str)
def test_every_tile_shape(shape, monkeypatch):
    """Triton has miscompiled single shapes, so each is filled once by pipelined loads and once by gathered ones."""
    rows, columns, _ = shape
    monkeypatch.setattr(product_plan.ProductPlan, "shapes", lambda self: [shape])
    for algorithm, c, taps, layout in ("implicit_gemm", 64, 3, "last"), ("flat", 3, 13, "first"):
        x, w = (
            random((1, c, max(rows, columns) + 8), "bfloat16", layout),
            random((columns, c, taps), "bfloat16", layout),
        )
        with convolt.options(algorithm=algorithm):
            (schedule,) = passes(check, x, w, ["forward"], padding=taps // 2)
        assert (schedule.tiles["rows"], schedule.tiles["columns"]) == (rows, columns)


@pytest.mark.parametrize(
    ("algorithm", "c", "k", "dtype", "layout"),
    [
        ("implicit_gemm", 8, 16, "float16", "last"),
        ("flat", 3, 32, "float32", "first"),
        ("direct", 1, 2, "float64", "last"),
    ],
)
def test_packed_filters_and_split_weight_gradients(algorithm, c, k, dtype, layout):
    x, w = random((2, c, 24, 24), dtype, layout), random((k, c, 2, 2), dtype)
    with convolt.options(algorithm=algorithm):
        _, gradients = passes(check_every_schedule, x, w, ("forward", "wgrad"), padding=1)
    assert min(schedule.workspace for schedule in gradients) == 0
    assert algorithm == "direct" or min(gradients, key=lambda schedule: schedule.cost).tiles["splits"] > 1


@pytest.mark.parametrize("algorithm", ["implicit_gemm", "flat", "direct"])
@pytest.mark.parametrize(
    ("mode", "activation", "dtype"),
    [("reflect", "gelu", "float64"), ("replicate", ("leaky_relu", 0.1), "bfloat16"), ("circular", "silu", "float32")],
)
def test_padding_modes_and_epilogue(algorithm, mode, activation, dtype):
    x, w = random((2, 8, 6, 8), dtype, "last"), random((16, 4, 3, 3), dtype)
    extras = {"bias": random((16,), dtype), "residual": random((2, 16, 8, 8), dtype), "activation": activation}
    with convolt.options(algorithm=algorithm):
        check(PORTABLE, convolt.conv2d, x, w, padding=(2, 1), groups=2, padding_mode=mode, **extras)


@pytest.mark.parametrize("algorithm", ["implicit_gemm", "flat", "direct"])
def test_reversed_and_repeated_operands(algorithm):
    x = random((2, 8, 40), "float16")[::-1, :, ::-1]
    w = np.broadcast_to(random((8, 1, 3), "float16"), (8, 8, 3))
    with convolt.options(algorithm=algorithm):
        passes(check, x, w, padding=1)


@pytest.mark.parametrize("algorithm", ["flat", "direct"])
def test_windows_too_long_for_one_mask(algorithm):
    with convolt.options(algorithm=algorithm):
        passes(check, random((1, 2, 90)), random((3, 2, 12)), padding=20, dilation=3)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 40, 512), (300, 4, 32), (32, 32, 4096), (65, 40, 67)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_skinny_deep_and_unaligned_gemm(m, n, k, dtype):
    a, b, c = random((m, k), dtype), random((n, k), dtype), random((m, n), dtype, seed=1)
    schedule = check(PORTABLE, convolt.gemm, a, b, c, trans_b=True, alpha=0.5, beta=2)
    assert k < 4096 or (schedule.category == "split_k" and schedule.tiles["splits"] > 1)


@pytest.mark.parametrize("algorithm", ["implicit_gemm", "flat", "direct"])
def test_64_bit_indices(algorithm, monkeypatch):
    for module in integers, tile_plan:
        monkeypatch.setattr(module, "NARROW", 2)
    with convolt.options(algorithm=algorithm):
        passes(check, random((2, 8, 5, 6), "float16", "last"), random((8, 8, 2, 3), "float16"), padding=1)


@pytest.mark.parametrize(("algorithm", "c", "layout"), [("flat", 3, "first"), ("implicit_gemm", 32, "last")])
def test_what_the_compiler_makes_of_the_hints(algorithm, c, layout, monkeypatch):
    """Without a GPU the compiled code is emulated, where the other tests interpret its source."""
    monkeypatch.setattr(interpreter, "run", lambda *launch: ptx.run(*launch, described("sm_90")))
    x, w = random((2, c, 12, 12), "bfloat16", layout), random((64, c, 3, 3), "bfloat16", layout)
    with convolt.options(algorithm=algorithm):
        check(SITES["hopper"], convolt.conv2d, x, w, random((64,), "bfloat16"), padding=1)


def test_gemm_batches_broadcast():
    a, b = random((2, 1, 24, 40), "float16", "gaps"), random((3, 24, 16), "float16")
    check_every_schedule(PORTABLE, convolt.gemm, a, b, trans_a=True, bias=random((16,), "float16"), out_dtype="float32")


def test_bands_of_tiles_cover_a_large_result(monkeypatch):
    monkeypatch.setattr(product_plan.ProductPlan, "shapes", lambda self: [(16, 16, 1)])
    with convolt.options(algorithm="gemm"):
        schedule = check(PORTABLE, convolt.gemm, random((150, 8), "float16"), random((8, 140), "float16"))
    assert schedule.steps[0].arguments["scheduler"].band > 0


@pytest.mark.parametrize("types", [("float8_e4m3fn", "float8_e4m3fn"), ("float8_e5m2", "float8_e4m3fn")])
def test_every_float8_value(types):
    a = np.arange(256, dtype=np.uint8).repeat(16).reshape(256, 16).view(types[0])
    check(PORTABLE, convolt.gemm, a, random((16, 32), types[1]), alpha=np.full((), 0.25, np.float32))


@pytest.mark.parametrize("precision", ["full", "fast"])
def test_float32_extremes(precision):
    a, b = random((32, 64)), random((64, 32))
    a[0, 3], a[1, 5], a[2], a[3], a[4] = np.inf, np.nan, 1e-36 * np.sign(a[2]) + 1e-37 * a[2], 0, a[4] * 1e30
    a[3, 7], b[7] = np.finfo(np.float32).max, b[7] / 8
    with convolt.options(algorithm="gemm", precision=precision):
        check(PORTABLE, convolt.gemm, a, b)
