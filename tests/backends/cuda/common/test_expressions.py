"""An epilogue's expression, its skip and its sums, in the Hopper, Ampere and portable kernels, against float64."""

import math

import numpy as np
import pytest
from support.expressions import ExpressionCall, Formula, check, expression_of, prepare
from support.hopper import on_a_gpu, run_with_pieces, spread

from convolt import ArgumentError
from convolt.backends.cuda.jit.compiler import compiled
from convolt.problem import ConvCall, Spec, WithStatistics, WithSums
from convolt.runtime import Program
from convolt.settings import Options
from convolt.verification import guarded

erf = np.vectorize(math.erf)


SNAKE = Formula(
    expression_of(3, ("mul", 0, 1), ("sin", 3), ("mul", 4, 4), ("mul", 5, 2), ("add", 0, 6)),
    lambda x, a, b: [x + np.sin(a * x) ** 2 * b],
    ("c", "c"),
)
PRELU = Formula(
    expression_of(2, 0.0, ("lt", 0, 2), ("mul", 0, 1), ("where", 3, 4, 0)),
    lambda x, a: [np.where(x < 0, a * x, x)],
    ("",),
)
POSITIVE = Formula(  # which makes 0 of a NaN
    expression_of(1, 0.0, ("gt", 0, 1), ("where", 2, 0, 1)), lambda x: [np.where(x > 0, x, 0)], ()
)
EVERY_KIND = Formula(
    expression_of(
        1,
        *(0.0, 3.0, 6.0, ("add", 0, 2), ("maximum", 4, 1), ("minimum", 5, 3), ("div", 6, 3), ("neg", 7), ("exp", 8)),
        *(("cos", 0), ("tanh", 0), ("erf", 7), ("log1p", 7), ("rsqrt", 9), ("floor", 0)),
        *(("add", 10, 11), ("add", 16, 12), ("add", 17, 13), ("add", 18, 14), ("sub", 19, 15)),
    ),
    lambda x: [
        np.cos(x) + np.tanh(x) + erf(gate := np.clip(x + 3, 0, 6) / 6) + np.log1p(gate) + np.exp(gate / 2) - np.floor(x)
    ],
    (),
)
RELU_BACKWARD = Formula(
    expression_of(3, 0.0, ("sub", 1, 2), ("gt", 4, 3), ("where", 5, 0, 3), ("mul", 6, 4), results=(6, 6, 7)),
    lambda dy, x, mean: [g := np.where(x > mean, dy, 0), g, g * (x - mean)],
    ("ncp", "nc"),
)


LONG = (2, 96, 150), (96, 96, 1)
THIN = (2, 16, 9, 11), (24, 16, 3, 3)
DOUBLE = {"transposed": True, "stride": 2, "padding": 1}
CASES = {
    "1x1": ("hopper", {"kernel": "gemm", "store": "tma", "columns": 96}, SNAKE, *LONG, {"fused": True}),
    "dilated": ("hopper", {"kernel": "halo"}, SNAKE, (1, 16, 300), (32, 16, 7), {"dilation": 3, "dtype": "bfloat16"}),
    "narrow": ("hopper", {"kernel": "halo", "height": 8, "columns": 8}, PRELU, THIN[0], (8, 16, 3, 3), {"fused": True}),
    "phases": ("hopper", {"kernel": "im2col", "phases": "side by side"}, SNAKE, (2, 16, 37), (16, 24, 4), DOUBLE),
    "every kind of step": ("hopper", {"kernel": "halo"}, EVERY_KIND, THIN[0], (8, 16, 3, 3), {}),
    "split": ("hopper", {"split": True}, SNAKE, (1, 1100, 24), (16, 1100, 1), {}),
    "portable": ("portable", "implicit_gemm", SNAKE, *THIN, {"fused": True}),
    "portable phases": ("portable", "implicit_gemm", PRELU, (2, 16, 37), (16, 24, 4), DOUBLE | {"dtype": "float32"}),
    "mma.sync": ("portable", "mma_sync", SNAKE, (2, 16, 9, 11), (72, 16, 3, 3), {"fused": True}),
    "reflect": ("portable", "implicit_gemm", PRELU, *THIN, {"padding": 1, "padding_mode": "reflect"}),
}


@pytest.mark.parametrize(("site", "wanted", "formula", "x", "w", "arguments"), CASES.values(), ids=CASES)
def test_the_result_is_the_expression_of_the_skip(site, wanted, formula, x, w, arguments):
    program, arrays = prepare(site, wanted, formula, x, w, **arguments)
    check(program, formula, arrays, *guarded.run(program, arrays, program.runner))


def test_the_portable_kernels_compile_with_an_expression():
    """Without a GPU they only run in the interpreter, which accepts more than the compiler does."""
    program, _ = prepare("portable", "implicit_gemm", SNAKE, *THIN, keeps=False)
    assert "mma.sync" in compiled(program.schedule.steps[-1], 80).ptx


def test_a_nan_that_the_expression_hides_is_repaired_too():
    program, arrays = prepare("hopper", {"repaired": True}, POSITIVE, (1, 3, 14, 15), (16, 3, 3, 3), stride=2)
    arrays[0][0, 1, 5, 7] = np.inf
    check(program, POSITIVE, arrays, *guarded.run(program, arrays, program.runner))


def test_statistics_are_those_of_the_result_and_a_skip_may_be_left_out():
    wanted, wrap = {"kernel": "im2col"}, lambda conv: WithStatistics(conv, True)
    (result,), pieces = run_with_pieces(*prepare("hopper", wanted, PRELU, *THIN, keeps=False, wrap=wrap))
    program, arrays = prepare("hopper", wanted, PRELU, *THIN)
    check(program, PRELU, arrays, result, guarded.run(program, arrays, program.runner)[1])
    totals = (pieces[..., 0] * pieces[..., 1]).sum((1, 2))
    np.testing.assert_allclose(totals, result.astype("float64").sum((0, 2, 3)), 1e-5, 1e-3)


SUMS = {
    "ragged patches": (
        {"kernel": "halo", "height": 8},
        (2, 16, 2, 9, 11),
        (16, 32, 1, 3, 3),
        False,
        {"transposed": True},
    ),
    "narrow chunks": ({"kernel": "halo", "columns": 16}, (2, 16, 3, 70), (16, 16, 3, 3), False, {}),
    "a last chunk of 32": ({"kernel": "im2col", "store": "tma", "columns": 96}, (2, 16, 256), (96, 16, 1), False, {}),
    "ragged samples": ({"kernel": "im2col", "m_tiles": 2}, (3, 16, 150), (40, 16, 3), False, {}),
    "samples in a tile": ({"phases": "apart"}, (3, 16, 5, 9), (16, 40, 3, 3), True, DOUBLE | {"fused": True}),
}


def check_sums(program, arrays):
    results, pieces = run_with_pieces(program, arrays)
    for terms, sums in zip(check(program, RELU_BACKWARD, arrays, *results)[1:], np.moveaxis(pieces, 3, 0), strict=True):
        terms = terms.swapaxes(0, 1).reshape(*sums.shape[:2], -1)
        assert (abs(sums.sum(2) - terms.sum(2)) <= 1e-6 * abs(terms).sum(2)).all()


@pytest.mark.parametrize(("wanted", "x", "w", "pooled", "arguments"), SUMS.values(), ids=SUMS)
def test_backward_sums(wanted, x, w, pooled, arguments):
    wrap = lambda conv: WithSums(conv, pooled)  # noqa: E731
    check_sums(*prepare("hopper", wanted, RELU_BACKWARD, x, w, "bfloat16", wrap=wrap, **arguments))


@pytest.mark.parametrize("pooled", [False, True])
def test_backward_sums_on_mma_sync(pooled):
    wrap, shapes = (lambda conv: WithSums(conv, pooled)), ((3, 16, 9, 11), (16, 64, 3, 3))
    check_sums(*prepare("portable", "mma_sync", RELU_BACKWARD, *shapes, "bfloat16", wrap=wrap, transposed=True))


@on_a_gpu
@pytest.mark.parametrize("sums", [False, True])
@pytest.mark.parametrize(("x", "w"), [((2, 32, 6, 24, 40), (32, 32, 3, 3, 3)), ((2, 64, 4000), (192, 64, 3))])
def test_all_tiles_on_the_whole_gpu(x, w, sums):
    formula, wrap = (RELU_BACKWARD, lambda conv: WithSums(conv, False)) if sums else (SNAKE, None)
    program, arrays = prepare("hopper", None, formula, x, w, wrap=wrap, fused=True)
    for schedule in spread(program, 8):
        program.adopt(schedule)
        if sums:
            check_sums(program, arrays)
        else:
            check(program, formula, arrays, *guarded.run(program, arrays, program.runner))


def test_algorithms_that_would_drop_the_expression_are_not_offered():
    call = ExpressionCall(ConvCall.parse("conv", 2, False, groups=64), POSITIVE.expression)
    specs = [Spec((8, 64, 56, 56), "float16", channels_last=True), Spec((64, 1, 3, 3), "float16"), None, None, None]
    assert "depthwise" not in [
        s.algorithm for s in Program(call, specs, Options(), "sm_90").candidates(exhaustive=True)
    ]
    with pytest.raises(ArgumentError, match="no algorithm serves"):
        Program(call, specs, Options(), "cpu")
