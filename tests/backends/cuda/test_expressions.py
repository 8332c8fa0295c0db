"""An epilogue's expression, its skip and its sums, in the Hopper and the portable kernels, against float64."""

import math
from typing import NamedTuple

import numpy as np
import pytest
from support import SITES, random
from support.hopper import MULTIPROCESSORS, launches, mechanisms, on_a_gpu, run_with_pieces, spread

from convolt import ArgumentError, reference
from convolt.arrays import numpy as host
from convolt.backends.cuda.jit.compiler import compiled
from convolt.problem import ConvCall, Spec, View, WithStatistics, WithSums
from convolt.problem.calls import lift
from convolt.problem.expression import Expression, Op
from convolt.runtime import Program
from convolt.settings import Options
from convolt.verification import guarded

erf = np.vectorize(math.erf)


def expression_of(operands, *steps, results=(-1,)):
    """The operands come first, then steps of (name, inputs...), or numbers."""
    ops = [Op("operand", (), i) for i in range(operands)]
    ops += [Op(step[0], step[1:]) if isinstance(step, tuple) else Op("constant", (), repr(step)) for step in steps]
    return Expression(tuple(ops), tuple(i % len(ops) for i in results))


class Formula(NamedTuple):
    """`varies` has, for each operand, the axes that it varies along: n, c and p for the pixels."""

    expression: Expression
    numpy: object
    varies: tuple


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


class ExpressionCall(NamedTuple):
    """A convolution's five operands and then the expression's. It gives the result, and the skip if it `keeps` that."""

    conv: ConvCall
    expression: Expression
    keeps: bool = True
    wrap: object = None
    name: str = "conv"

    def resolve(self, specs, precision, out):
        problem, buffers, (result,) = self.conv.resolve(specs[:5], precision, out)
        operands = [lift(View.of("operand", spec), self.conv.rank) for spec in specs[5:]]
        gapped = Spec(result.shape, result.dtype, [s if s == 1 else 2 * s for s in result.strides])
        skips = [lift(View.of("skip", gapped), self.conv.rank)] * self.keeps
        epilogue = problem.epilogue._replace(
            expression=self.expression,
            operands=tuple(view.broadcast(problem.result.shape) for view in operands),
            skip=skips[0] if skips else None,
        )
        problem = problem._replace(epilogue=epilogue)
        buffers = (*buffers[:-1], *(view.buffer for view in operands), buffers[-1], *(view.buffer for view in skips))
        return self.wrap(problem) if self.wrap else problem, buffers, (result, gapped)[: 1 + self.keeps]


def prepare(site, wanted, formula, x, w, dtype="float16", keeps=True, wrap=None, fused=False, **arguments):
    conv = ConvCall.parse("conv", len(x) - 2, arguments.pop("transposed", False), **arguments)
    conv, y = conv._replace(channels_last=True), conv.geometry(x, w)[2]
    arrays = [random(x, dtype, "last"), random(w, dtype, "last"), None]
    arrays += [random(y[1:2], dtype), random(y, dtype, "last")] if fused else [None, None]
    for seed, varies in enumerate(formula.varies):
        shape = [n if axis in varies else 1 for n, axis in zip(y, "ncppp")]
        arrays.append(random(shape, dtype if "p" in varies else "float32", "last", seed + 1))
    call = ExpressionCall(conv, formula.expression, keeps, wrap)
    program = SITES[site].program(call, [a if a is None else host.spec(a) for a in arrays], Options())
    if wanted is None:
        return program, arrays
    program.device = program.device._replace(multiprocessors=MULTIPROCESSORS)
    offered = program.candidates(exhaustive=True)
    if site == "hopper":
        program.adopt(next(s for s in offered if launches(s) and wanted.items() <= mechanisms(s).items()))
    else:
        program.adopt(next(s for s in offered if s.algorithm == wanted))
    return program, arrays


def check(program, formula, arrays, result, skip):
    """The skip is the plain convolution, and the result is the formula of the skip as stored. Gives all its results."""
    conv, dtype = program.call.conv, program.results[0].dtype
    guarded.compare([skip], reference.evaluate(conv, arrays[:5]), reference.tolerances(conv, arrays[:5], dtype, "full"))
    with np.errstate(invalid="ignore"):
        values = [array.astype("float64") for array in (skip, *arrays[5:])]
        expected = formula.numpy(*values)
    # One rounding, and float32 steps whose errors grow with the argument of a sine.
    slack = 4e-6 * (1 + abs(np.nan_to_num(values[0], posinf=0, neginf=0)))
    guarded.compare([result], expected[:1], [reference.unit(dtype) * abs(np.nan_to_num(expected[0])) + slack])
    return expected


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
