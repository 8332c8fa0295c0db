"""Statistics from the Hopper kernels' epilogue, against those of the stored values in float64."""

import numpy as np
import pytest
from support import SITES, random
from support.hopper import MULTIPROCESSORS, mechanisms, on_a_gpu, run_with_pieces, spread
from support.statistics import call_of, check

from convolt import ArgumentError, reference
from convolt.arrays import numpy as host
from convolt.backends.cuda.common.statistics import statistics_of
from convolt.problem import Spec
from convolt.runtime import Program
from convolt.settings import Options
from convolt.verification import guarded

SITE = SITES["hopper"]
HALVE = {"stride": 2, "padding": 1}
DOUBLE = {"transposed": True, "stride": 2}


def program_for(arrays, pooled, sliced=False, **arguments):
    call = call_of(arrays[0].ndim - 2, pooled, **arguments)
    specs = [a if a is None else host.spec(a) for a in arrays]
    (out,) = call.conv.resolve(specs).results
    if sliced:  # some channels of a concatenation
        out = Spec(out.shape, out.dtype, [s if s == 1 else 2 * s for s in out.strides])
    return SITE.program(call, specs, Options(), out)


def run(wanted, arrays, pooled, **arguments):
    """The result, which is checked here, and the pieces."""
    program = program_for(arrays, pooled, **arguments)
    call, (out,) = program.call, program.results
    program.device = program.device._replace(multiprocessors=MULTIPROCESSORS)
    program.adopt(next(s for s in program.candidates(exhaustive=True) if wanted.items() <= mechanisms(s).items()))
    (y,), pieces = run_with_pieces(program, arrays)
    guarded.compare(
        [y], reference.evaluate(call.conv, arrays), reference.tolerances(call.conv, arrays, out.dtype, "full")
    )
    return y, pieces


def layer(x, w, dtype="bfloat16"):
    return [random(x, dtype, "last"), random(w, dtype, "last"), None, None, None]


CASES = {
    "ragged patches": (
        {"kernel": "halo", "height": 8, "m_tiles": 2},
        *((2, 16, 3, 9, 11), (24, 16, 3, 3, 3), False, {"padding": 1}),
    ),
    "narrow chunks": ({"kernel": "halo", "height": 1, "columns": 16}, (2, 16, 3, 70), (16, 16, 3, 3), True, {}),
    "one axis": ({"kernel": "halo"}, (3, 16, 700), (32, 16, 3), False, {"sliced": True}),
    "blocks keep their columns": (
        {"kernel": "gemm", "columns": 80, "rows": 64},
        (3, 16, 13, 8),
        (152, 16, 1, 1),
        True,
        {},
    ),
    "samples of a product": (
        {"kernel": "gemm", "store": "tma"},
        (3, 16, 16, 8),
        (64, 16, 1, 1),
        False,
        {"sliced": True},
    ),
    "clusters cross samples": (
        {"kernel": "im2col", "cluster": 2, "rows": 128},
        (2, 16, 24, 32),
        (96, 16, 1, 1),
        False,
        {},
    ),
    "stem": ({"kernel": "halo", "repaired": True}, (2, 3, 14, 15), (16, 3, 3, 3), False, HALVE),
    "gathered windows": ({"kernel": "stem", "rows": 128}, (3, 1, 3, 7, 24), (16, 1, 3, 3, 3), False, {"padding": 1}),
    "strides": ({"kernel": "halo", "march": "d"}, (2, 16, 7, 9, 11), (16, 16, 3, 3, 3), False, HALVE),
    "shared taps": ({"shares": True}, (3, 16, 5, 30), (24, 16, 3, 3), False, {"padding": 1}),
    "one consumer": ({"kernel": "halo", "consumers": 1}, (2, 16, 9, 11), (16, 16, 3, 3), True, {}),
    "flipped": ({"kernel": "im2col"}, (2, 16, 7, 9), (16, 24, 3, 2), True, {"transposed": True}),
    "phases apart": ({"phases": "apart"}, (2, 16, 5, 9), (16, 24, 3, 4), True, DOUBLE | {"padding": 1}),
    "phases apart in samples": ({"phases": "apart"}, (3, 16, 9, 9), (16, 24, 3, 4), False, DOUBLE | {"padding": 1}),
    "ragged samples": ({"kernel": "im2col", "cluster": 2, "rows": 128}, (3, 16, 300), (96, 16, 3), False, {}),
    "phases as columns": ({"kernel": "im2col", "phases": "side by side"}, (2, 16, 8, 8), (16, 24, 2, 2), False, DOUBLE),
    "phases that lack taps": (
        {"kernel": "halo", "phases": "side by side", "repaired": True},
        *((2, 16, 5, 9), (16, 8, 3, 3), False, DOUBLE | {"padding": 1, "output_padding": 1}),
    ),
}


@pytest.mark.parametrize(("wanted", "x", "w", "pooled", "arguments"), CASES.values(), ids=CASES)
def test_statistics_are_those_of_the_stored_values(wanted, x, w, pooled, arguments):
    check(*run(wanted, layer(x, w), pooled, **arguments), pooled)


def test_they_follow_bias_and_residual_and_stay_accurate_when_the_mean_is_large():
    x, w, *_ = layer((2, 32, 9, 20), (32, 16, 3, 3), "float16")
    bias, residual = np.full(32, 2000, "float16"), random((2, 32, 7, 18), "float16", "last")
    check(*run({"kernel": "halo"}, [x, w / np.float16(8), None, bias, residual], False, groups=2), False)


def test_an_infinity_in_a_stem_spoils_only_its_own_sample():
    wanted, x, w, pooled, arguments = CASES["stem"]
    arrays = layer(x, w)
    arrays[0][1, 2, 13, 14] = np.inf
    y, pieces = run(wanted, arrays, pooled, **arguments)
    check(y[:1], pieces[:, :1], pooled)
    assert not np.isfinite(y[1].astype("float32")).all((1, 2)).any()


@on_a_gpu
@pytest.mark.parametrize(
    ("x", "w", "pooled"),
    [((2, 32, 12, 24, 40), (32, 32, 3, 3, 3), False), ((4, 64, 56, 56), (256, 64, 1, 1), True)],
)
def test_all_tiles_on_the_whole_gpu(x, w, pooled):
    program = program_for(arrays := layer(x, w), pooled)
    conv = program.call.conv
    expected, tolerances = reference.evaluate(conv, arrays), reference.tolerances(conv, arrays, "bfloat16", "full")
    for schedule in spread(program):
        program.adopt(schedule)
        results, pieces = run_with_pieces(program, arrays)
        guarded.compare(results, expected, tolerances)
        check(*results, pieces, pooled)


def planned(x, w, pooled, dtype="bfloat16", **arguments):
    specs = [Spec(x, dtype, channels_last=True), Spec(w, dtype, channels_last=True), None, None, None]
    return Program(call_of(len(x) - 2, pooled, **arguments), specs, Options(), "sm_90").schedule


@pytest.mark.parametrize(
    ("x", "w", "pooled", "arguments"),
    [
        ((2, 32, 128, 128, 128), (32, 32, 3, 3, 3), False, {"padding": 1}),
        ((256, 3, 224, 224), (64, 3, 7, 7), True, {"stride": 2, "padding": 3}),
        ((256, 64, 56, 56), (256, 64, 1, 1), True, {}),
        ((1, 512, 256, 256), (512, 512, 4, 4), False, DOUBLE | {"padding": 1}),
    ],
)
def test_a_set_has_a_piece_for_each_warpgroup_at_most(x, w, pooled, arguments):
    assert statistics_of(planned(x, w, pooled, **arguments)).shape[2] <= 3 * 132


@pytest.mark.parametrize(
    ("x", "w", "arguments"),
    [
        ((64, 64, 56, 56), (256, 64, 1, 1), {"dtype": "float32"}),
        ((2, 64, 56, 56), (64, 64, 3, 3), {"padding": 1, "padding_mode": "reflect"}),
        ((2, 64, 56, 56), (64, 64, 1, 1), DOUBLE),  # the last row of the result lacks a phase
    ],
)
def test_what_no_epilogue_can_count_is_refused(x, w, arguments):
    with pytest.raises(ArgumentError, match="no algorithm serves"):
        planned(x, w, True, **arguments)
