"""Each mechanism of the sm_90 kernels, on a GPU or in the PTX emulator. Every case names what its schedule must use."""

from functools import partial

import numpy as np
import pytest
from support import SITES, random
from support.checking import check_chosen, operands, run
from support.hopper import check_using, launches, spread
from support.hopper import on_a_gpu as slow
from support.problems import passes

import convolt
from convolt import settings
from convolt.backends.cuda.common import accumulation, tile_costs
from convolt.problem import ConvCall

SITE = SITES["hopper"]


def cases(*rows):
    """Rows of (name, wanted mechanisms, problem), each perhaps followed by a mark."""
    listed = [pytest.param(wanted, problem, id=name, marks=marks) for name, wanted, problem, *marks in rows]
    return pytest.mark.parametrize(("wanted", "problem"), listed)


def product(m, n, k, how="nt", dtype="bfloat16", batch=(), fused=False, **arguments):
    a = random((*batch, *((k, m) if how[0] == "t" else (m, k))), dtype)
    b = random((n, k) if how[1] == "t" else (k, n), dtype, seed=1)
    if fused:
        kind = arguments.get("out_dtype", dtype)
        arguments |= {"c": random((m, n), kind, seed=2), "bias": random((n,), kind), "activation": "leaky_relu"}
        arguments |= {"alpha": 0.5, "beta": -2.0}
    return convolt.gemm, (a, b), arguments | {"trans_a": how[0] == "t", "trans_b": how[1] == "t"}


def layer(input, weight, want="output", dtype="bfloat16", layout="last", fused=False, spoil=(), **arguments):
    """One pass. The values in `spoil` go to random places of the activation that it reads."""
    activation = "leaky_relu" if fused else None
    call = ConvCall.parse(
        "conv", len(input) - 2, arguments.pop("transposed", False), activation=activation, **arguments
    )
    output = call.geometry(input, weight)[2]
    shapes = input, weight, output, output[1:2], output
    needed = want != "input", want != "weight", want != "output", fused, fused
    arrays = [random(s, dtype, layout, seed) if need else None for seed, (s, need) in enumerate(zip(shapes, needed))]
    read, rng = arrays[2 if want == "input" else 0], np.random.default_rng(0)
    for value in spoil:
        read[tuple(rng.integers(read.shape))] = value
    return partial(passes, call._replace(wanted=(want,), input_shape=input, weight_shape=weight)), arrays, {}


def check(algorithm, wanted, problem):
    function, args, arguments = problem()
    return check_using(algorithm, wanted, function, *args, **arguments)


P, L = partial(partial, product), partial(partial, layer)  # the arrays are made only when a case runs
BAD = (np.nan, np.inf, -np.inf)
SAME, HALVE = {"padding": "same"}, {"stride": 2, "padding": 1}
E4, E5, F16, F32 = "float8_e4m3fn", "float8_e5m2", "float16", "float32"


@cases(
    ("nt", {"transposed": "", "store": "tma", "copies": False}, P(330, 72, 136, fused=True)),
    ("nn", {"transposed": "b", "store": "staged"}, P(70, 24, 40, "nn", F16, batch=(2, 3))),
    ("tt", {"transposed": "a", "store": "direct", "vector": 2}, P(136, 40, 72, "tt", out_dtype=F32, fused=True)),
    ("tn cluster", {"transposed": "ab", "cluster": 2}, P(328, 96, 80, "tn")),
    ("nt cluster", {"transposed": "", "cluster": 2, "m_tiles": 2}, P(600, 112, 72), slow),
    ("unaligned", {"copies": True, "store": "direct", "vector": 1}, P(67, 35, 21, fused=True)),
    ("split", {"split": True}, P(40, 24, 1100, fused=True)),
    ("three consumers", {"consumers": 3, "m_tiles": 2}, P(800, 96, 200), slow),
    ("four tiles", {"m_tiles": 4}, P(1100, 64, 32, "tn"), slow),
    ("a narrow last band", {"columns": 128}, P(260, 2136, 64)),
    ("float8", {"promotes": True}, P(70, 40, 400, dtype=E4, alpha=0.25)),
    ("float8 copied", {"promotes": True, "copies": True}, P(130, 72, 100, "tn", E5, out_dtype=F16), slow),
    ("float32", {"pieces": 3, "transposed": "ab", "split": True}, P(70, 40, 600, "tn", F32, fused=True), slow),
)
def test_gemm(wanted, problem):
    check("pipeline", wanted | {"kernel": "gemm"}, problem)


def test_rows_past_the_last_whole_wave_are_a_launch_of_their_own():
    schedule = check("pipeline", {"tail": True}, P(1540, 128, 1024, fused=True))
    assert schedule.category == "stream_k"
    assert len(launches(schedule)) == 2


def test_float32_pieces_keep_infinite_huge_and_tiny_values():
    function, (a, b), arguments = product(70, 24, 40, dtype=F32)
    a[0, 3], a[1, 5], a[2, 7] = BAD
    a[3], a[4], a[5] = 0, a[4] * 1e-36, a[5] * 1e30
    a[3, 0], b[:, 0] = np.finfo(F32).max, b[:, 0] / 8  # rounds to an infinity in bfloat16
    b[0] *= 1e6 * (np.arange(40) > 0)
    check_using("pipeline", {"pieces": 3, "repaired": True}, function, a, b, **arguments)


def test_tf32_operands_are_rounded_to_nearest():
    """The tensor cores alone would truncate them, which biases every sum."""
    a, b = np.full((64, 32), 1 + 0.75 * 2**-10, F32), np.ones((8, 32), F32)
    call, specs, arrays = operands(convolt.gemm, a, b, trans_b=True)
    program = SITE.program(call, specs, settings.current()._replace(algorithm="pipeline", precision="fast"))
    assert launches(program.schedule)[0].arguments["C"].pieces == 1
    np.testing.assert_array_equal(run(SITE, program, arrays)[0], np.float32(32 * (1 + 2**-10)))


@cases(
    ("strided", {"store": "tma"}, L((2, 72, 13, 11), (64, 72, 3, 2), fused=True, spoil=BAD, **HALVE)),
    ("skipped taps", {"skips": True}, L((2, 16, 3, 12, 16), (8, 16, 3, 1, 1), dilation=(2, 1, 1), **SAME)),
    ("skips in a cluster", {"skips": True, "cluster": 2}, L((2, 32, 4, 16, 24), (96, 32, 5, 1, 3), **SAME), slow),
    ("groups", {"repaired": True}, L((1, 24, 90), (24, 8, 3), groups=3, spoil=BAD, fused=True)),
    ("channels first", {"store": "tma m-major"}, L((2, 16, 8, 8), (64, 16, 3, 3), layout="first", fused=True, **SAME)),
    ("odd planes", {"store": "staged m-major", "vector": 1}, L((3, 8, 7, 7), (20, 8, 3, 3), layout="first", **SAME)),
    ("short planes", {"store": "staged m-major", "vector": 4}, L((3, 8, 38), (70, 8, 3), layout="first", fused=True)),
    ("float32", {"store": "direct m-major", "pieces": 3}, L((2, 5, 40), (9, 5, 3), "output", F32, "first", True, BAD)),
    ("flipped", {"transposed": "b"}, L((2, 24, 6, 9), (16, 24, 3, 2), "input", dilation=2, padding=(3, 0))),
    ("split", {"split": True}, L((1, 128, 5, 5), (16, 128, 3, 3), fused=True, **SAME), slow),
    (
        "far corners",
        {"copies": True},
        L((1, 5, 3, 4, 40), (7, 5, 1, 2, 2), stride=(1, 1, 8), padding=(0, 15, 9)),
        slow,
    ),
    ("shared taps", {"shares": True}, L((2, 72, 3, 25), (24, 72, 2, 3), fused=True, spoil=BAD, padding=1)),
    ("shared, flipped", {"shares": True, "cluster": 2}, L((1, 96, 2, 3, 50), (32, 96, 3, 1, 3), "input", **SAME)),
    ("shared in runs", {"shares": True}, L((2, 48, 290), (16, 24, 10), "output", F16, "first", groups=2, dilation=3)),
    ("apart", {"phases": "apart"}, L((2, 24, 9, 10), (16, 24, 3, 3), "input", spoil=BAD, **HALVE)),
    (
        "side by side",
        {"phases": "side by side", "repaired": True},
        L((2, 16, 5, 6), (16, 3, 3, 4), transposed=True, stride=(2, 3), padding=1, fused=True, spoil=BAD),
    ),
    (
        "interleaved",
        {"phases": "interleaved"},
        L((2, 16, 37), (16, 5, 8), transposed=True, layout="first", stride=4, padding=2, fused=True),
    ),
)
def test_im2col(wanted, problem):
    check("pipeline", wanted | {"kernel": "im2col"}, problem)


@cases(
    ("patches", {"height": 8, "march": "d"}, L((1, 16, 5, 9, 10), (16, 16, 3, 3, 2), fused=True, spoil=BAD, **SAME)),
    ("lines", {"height": 1, "store": "staged m-major"}, L((2, 8, 136), (8, 8, 9), layout="first", dilation=3, **SAME)),
    ("dilated", {"height": 8}, L((3, 24, 11, 13), (40, 24, 3, 3), "input", F16, dilation=(2, 3), padding=5)),
    ("two tiles", {"m_tiles": 2, "consumers": 3}, L((2, 72, 20, 150), (16, 72, 3, 3), **SAME), slow),
    ("merged", {"merged": True, "repaired": True}, L((1, 15, 6, 20), (9, 5, 2, 3), groups=3, fused=True, spoil=BAD)),
    ("depthwise", {"merged": True, "blocks": 2}, L((1, 40, 6, 9), (40, 1, 3, 3), groups=40, spoil=BAD, **SAME)),
    ("phases", {"phases": "side by side"}, L((1, 8, 11, 12), (16, 8, 3, 3), "input", spoil=BAD, **HALVE)),
    (
        "interleaved",
        {"phases": "interleaved"},
        L((1, 16, 5, 9), (16, 3, 4, 4), transposed=True, layout="first", fused=True, **HALVE),
    ),
    ("tf32", {"store": "direct"}, L((2, 12, 9, 9), (10, 12, 3, 3), dtype=F32, fused=True, **SAME)),
)
def test_halo(wanted, problem):
    with convolt.options(precision="fast"):
        check("halo", wanted | {"kernel": "halo"}, problem)


FIRST = {"layout": "first", "fused": True, "spoil": BAD}


@cases(
    ("three axes", {"height": 8, "march": "d"}, L((1, 16, 7, 19, 11), (16, 16, 3, 3, 3), fused=True, **HALVE)),
    ("lines", {"height": 1, "march": "h"}, L((2, 24, 12, 70), (8, 24, 4, 5), stride=(3, 2), padding=(4, 1), spoil=BAD)),
    ("long filter", {"height": 1}, L((2, 12, 700), (24, 12, 16), dtype=F32, stride=4, padding=6)),
)
def test_halo_with_strides(wanted, problem):
    with convolt.options(precision="fast"):
        check("halo", wanted | {"kernel": "halo", "transposes": False}, problem)


@cases(
    ("lines", {"height": 1, "march": "d"}, L((1, 32, 4, 3, 72), (16, 32, 3, 3, 3), **FIRST, **SAME)),
    ("patches", {"height": 8}, L((2, 72, 11, 16), (8, 72, 3, 3), "input", F16, "first", dilation=2, padding=2)),
    ("strided", {"height": 1, "march": "h"}, L((1, 72, 7, 136), (24, 72, 3, 3), **FIRST, **HALVE)),
    ("tf32", {"m_tiles": 1}, L((1, 20, 300), (8, 20, 4), dtype=F32, **FIRST, **HALVE)),
    ("planes as rows", {"march": "d"}, L((2, 16, 3, 6, 12), (16, 16, 3, 1, 1), **FIRST, **SAME)),
    ("phases", {"phases": "interleaved"}, L((1, 16, 5, 8), (16, 3, 4, 4), transposed=True, **FIRST, **HALVE)),
)
def test_halo_reads_channels_first_in_place(wanted, problem):
    with convolt.options(precision="fast"):
        check("halo", wanted | {"kernel": "halo", "transposes": True, "copies": False}, problem)


@cases(
    ("pairs of taps", {"in_words": True}, L((2, 3, 19, 40), (24, 3, 7, 7), stride=2, padding=3, **FIRST)),
    ("three axes", {"in_words": False}, L((2, 1, 3, 5, 24), (16, 1, 3, 3, 3), dtype=F16, spoil=BAD, **SAME)),
    ("flat rows", {"store": "staged"}, L((1, 3, 11, 40), (72, 3, 3, 3), fused=True, spoil=BAD, **HALVE)),
    ("boxes", {"rows": 128}, L((2, 2, 900), (9, 2, 10), dtype=F32, stride=5, dilation=2, padding=7, **FIRST)),
    ("flipped", {"rows": 256}, L((1, 16, 4, 9, 16), (3, 16, 2, 3, 3), "input", layout="first", padding=(0, 1, 1))),
)
def test_stem(wanted, problem):
    with convolt.options(precision="fast"):
        check("halo", wanted | {"kernel": "stem", "copies": False, "repaired": False}, problem)


W = partial(L, want="weight", spoil=BAD)
WF = partial(W, layout="first")
IN_PLACE = {"x_last": False, "copies": False}


@cases(
    (
        "stacked",
        IN_PLACE | {"taps": (2, 1, 3), "stacked": 3},
        WF((2, 24, 3, 5, 24), (12, 24, 2, 3, 3), padding=1),
    ),
    ("strided", IN_PLACE | {"taps": (1, 3, 3)}, WF((2, 20, 9, 48), (40, 20, 3, 3), dtype=F16, **HALVE)),
    (
        "thin dy",
        IN_PLACE | {"split": True},
        WF((3, 40, 1000), (3, 40, 5), dtype=F32, dilation=2, **SAME),
    ),
    ("tf32", {"x_last": True, "stacked": 3}, W((2, 64, 6, 9), (10, 64, 3, 3), dtype=F32, stride=1, **SAME)),
    ("turned", {"stacked": 3, "copies": False}, W((2, 8, 5, 21), (56, 8, 3, 2), dtype=F32, padding=1)),
    ("turned, wide", {"copies": False, "depth": 64}, W((1, 32, 300), (96, 32, 2), dtype=F32, stride=2)),
    ("groups", {"x_last": True}, W((2, 48, 9, 11), (32, 24, 2, 3), dtype=F32, groups=2, stride=(1, 3), padding=2)),
    ("ldmatrix", {"x_last": True, "transposed": "b"}, W((1, 32, 5, 7, 35), (72, 32, 3, 3, 3), **HALVE)),
    ("flat rows", IN_PLACE | {"taps": (1, 3, 9)}, W((2, 3, 9, 32), (16, 3, 3, 3), **HALVE)),
    ("200 columns", {"columns": 200, "consumers": 2}, WF((1, 40, 2, 64), (200, 40, 1, 3), padding=(0, 1))),
    ("200 channels, few rows", {"consumers": 1}, WF((8, 16, 4, 64), (200, 16, 1, 3), padding=(0, 1))),
    ("many taps", {"x_last": False, "rows": 128}, WF((2, 1, 400), (8, 1, 200)), slow),
)
def test_weight_gradient_from_registers(wanted, problem):
    with convolt.options(precision="fast"):
        check("halo", wanted | {"kernel": "rs_wgrad"}, problem)


@cases(
    ("split", {"split": True}, L((4, 24, 23, 25), (16, 24, 2, 1), "weight", **HALVE)),
    ("groups", {"split": False}, L((1, 16, 3, 4, 5), (48, 8, 2, 2, 3), "weight", F16, "first", groups=2), slow),
    ("cluster", {"cluster": 2}, L((2, 64, 9, 9), (96, 64, 3, 3), "weight", **SAME)),
    ("two pieces", {"pieces": 2, "repaired": True}, L((2, 8, 70), (8, 8, 3), "weight", F32, spoil=BAD[:2])),
)
def test_weight_gradient_by_im2col(wanted, problem):
    with convolt.options(precision="fast"):
        check("pipeline", wanted | {"kernel": "im2col_wgrad"}, problem)


@cases(
    ("three axes", {"split": True}, L((2, 16, 5, 9, 10), (16, 16, 2, 3, 3), "weight", **SAME)),
    ("merged", {"merged": True}, L((2, 20, 7, 9), (20, 4, 2, 3), "weight", groups=5, dilation=2, spoil=BAD)),
    ("long filter", {"merged": False}, L((2, 72, 300), (40, 72, 11), "weight", F16, "first", dilation=3), slow),
    ("float32", {"pieces": 3}, L((2, 8, 9, 20), (8, 8, 3, 3), "weight", F32, spoil=BAD, **SAME), slow),
)
def test_weight_gradient_by_patches(wanted, problem):
    check("halo", wanted | {"kernel": "halo_wgrad"}, problem)


@cases(
    ("several tiles a block", {"kernel": "gemm", "rows": 64, "split": False}, P(330, 24, 600, fused=True)),
    ("split", {"kernel": "gemm", "split": True}, P(40, 24, 2100)),
    ("float8", {"promotes": True, "split": False}, P(70, 40, 1300, dtype=E4)),
    ("short last k-blocks", {"kernel": "im2col", "depth": 64}, L((2, 112, 7, 7), (16, 112, 3, 3), **SAME)),
    ("cluster", {"kernel": "im2col_wgrad", "cluster": 2}, L((2, 64, 12, 12), (96, 64, 3, 3), "weight", **SAME), slow),
    ("patches", {"kernel": "halo_wgrad"}, L((2, 16, 20, 24), (16, 16, 3, 3), "weight", spoil=BAD, **SAME)),
)
def test_runs_of_a_long_sum(wanted, problem, monkeypatch):
    monkeypatch.setattr(accumulation, "LONGEST_RUN", 8)
    check("halo" if wanted.get("kernel") == "halo_wgrad" else "pipeline", wanted | {"runs": True}, problem)


@cases(
    (
        "stem",
        {"kernel": "halo", "repaired": True},
        L((1, 3, 14, 15), (16, 3, 5, 5), fused=True, spoil=BAD, **HALVE),
    ),
    ("stem's weight", {"kernel": "halo_wgrad"}, L((2, 3, 14, 15), (16, 3, 5, 5), "weight", layout="first", **HALVE)),
    ("patches", {"repaired": False}, L((2, 3, 18, 27), (16, 3, 9, 9), layout="first", stride=9, fused=True), slow),
    ("patches' input", {"repaired": False}, L((2, 3, 16, 12), (16, 3, 4, 4), "input", stride=4)),
    ("patches' weight", {"repaired": False}, L((2, 3, 16, 12), (16, 3, 4, 4), "weight", stride=4)),
)
def test_space_to_depth(wanted, problem):
    assert "stride phases become channels" in check("folded", wanted, problem).why


@pytest.mark.parametrize(("input", "channels", "dtype"), [((2, 8, 13, 21), 72, F16), ((1, 8, 131), 12, F32)])
def test_a_copy_into_odd_planes_stores_whole_sectors(input, channels, dtype, monkeypatch):
    def choose(program):
        return [next(s for s in program.candidates(exhaustive=True) if s.steps[-1].kernel.__name__ == "realign")]

    monkeypatch.setattr(tile_costs, "CACHED", 0)
    function, args, _ = layer(input, (channels, 8, *[3] * (len(input) - 2)), "output", dtype, "first", **SAME)
    with convolt.options(algorithm="pipeline"):
        check_chosen(SITE, choose, function, *args)


def test_pixels_in_pairs():
    problem = L((2, 32, 9, 12), (24, 32, 3, 3), "weight", spoil=BAD, **HALVE)
    assert "read as one pixel" in check("folded", {"kernel": "im2col_wgrad"}, problem).why


@pytest.mark.parametrize("algorithm", ["pipeline", "halo"])
def test_chunks_of_a_float32_weight_gradient_add_to_a_running_total(algorithm):
    function, args, _ = layer((4, 16, 16, 16), (16, 16, 3, 3), "weight", "float32", **SAME)
    with convolt.options(algorithm=algorithm, workspace_limit=140_000):
        assert len(launches(check_chosen(SITE, lambda program: [program.schedule], function, *args)[0])) > 1


@slow
@pytest.mark.parametrize(
    ("algorithm", "problem"),
    [
        ("pipeline", P(1500, 520, 1000, "nn", fused=True)),
        ("pipeline", L((4, 96, 28, 28), (136, 96, 3, 3), fused=True, **SAME)),
        ("pipeline", L((4, 64, 30, 30), (128, 64, 3, 3), "input", **HALVE)),
        ("pipeline", L((8, 96, 28, 28), (128, 96, 3, 3), "weight", **SAME)),
        ("halo", L((2, 32, 12, 24, 40), (32, 32, 3, 3, 3), fused=True, **SAME)),
        ("halo", L((2, 32, 12, 24, 40), (32, 32, 3, 3, 3), "weight", **SAME)),
    ],
)
def test_all_tiles_on_the_whole_gpu(algorithm, problem):
    function, args, arguments = problem()
    with convolt.options(algorithm=algorithm):
        assert len(check_chosen(SITE, partial(spread, count=40), function, *args, **arguments)) > 1
