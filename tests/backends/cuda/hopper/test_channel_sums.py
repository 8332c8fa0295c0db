"""RMS and layer norms in the epilogue of a tile that holds all channels, and everything that must refuse them."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import simulator
from support.expressions import ExpressionCall, Formula, check, expression_of, prepare
from support.hopper import launches, on_a_gpu
from support.sites import GPU

from convolt import ArgumentError
from convolt.backends import backend
from convolt.planning import Planner
from convolt.problem import ConvCall, Spec
from convolt.problem.expression import Op
from convolt.runtime import Program
from convolt.settings import Options
from convolt.verification import fused, guarded
from convolt.verification.buffers import WrongResult
from convolt.verification.fused_tasks import FusedCall

CUDA = backend("cuda")


def rms_norm_and_silu(x, gain):
    y = x / np.maximum(np.sqrt((x * x).sum(1, keepdims=True)), 1e-12) * gain
    return [y / (1 + np.exp(-y))]


def layer_norm(x, other):
    centred = x - x.sum(1, keepdims=True) / 64
    squares = (centred * centred).sum(1, keepdims=True)
    return [np.where(squares > 0.5, centred / np.sqrt(squares + 0.5), centred) + other]


RMS = Formula(
    expression_of(
        2,
        *(("mul", 0, 0), ("channel_sum", 2), ("sqrt", 3), 1e-12, ("maximum", 4, 5), 1.0, ("div", 7, 6)),
        *(("mul", 0, 8), ("mul", 9, 1), ("sigmoid", 10), ("mul", 10, 11)),
    ),
    rms_norm_and_silu,
    ("c",),
)
LAYER = Formula(
    expression_of(
        2,
        *(("channel_sum", 0), 1 / 64, ("mul", 2, 3), ("sub", 0, 4), ("mul", 5, 5), ("channel_sum", 6)),
        *(0.5, ("add", 7, 8), ("rsqrt", 9), ("mul", 5, 10), ("gt", 7, 8), ("where", 12, 11, 5), ("add", 13, 1)),
    ),
    layer_norm,
    ("ncp",),
)
CASES = {
    "two subtiles with a residual": (
        {"kernel": "im2col", "store": "tma", "m_tiles": 2, "consumers": 1},
        *(RMS, (1, 16, 700), (72, 16, 3), {"dtype": "bfloat16", "fused": True}),
    ),
    "two sums in ragged patches": ({"kernel": "halo", "height": 8}, LAYER, (2, 16, 2, 9, 11), (24, 16, 1, 3, 3), {}),
}


@pytest.mark.parametrize(("wanted", "formula", "x", "w", "arguments"), CASES.values(), ids=CASES)
def test_the_result_is_the_norm_of_the_skip(wanted, formula, x, w, arguments):
    program, arrays = prepare("hopper", wanted, formula, x, w, **arguments)
    check(program, formula, arrays, *guarded.run(program, arrays, program.runner))


@on_a_gpu
@pytest.mark.parametrize(
    ("formula", "rows", "channels", "cluster", "residual"),
    [(RMS, 512, 96, 2, False), (RMS, 384, 96, 2, True), (RMS, 192, 192, 1, True), (LAYER, 128, 256, 1, True)],
)
def test_the_largest_tiles(formula, rows, channels, cluster, residual):
    wanted = {"kernel": "im2col", "rows": rows, "cluster": cluster}
    x, w = (1, 32, 4, 50, 51), (channels, 32, 3, 3, 3)
    program, arrays = prepare("hopper", wanted, formula, x, w, "bfloat16", fused=residual)
    check(program, formula, arrays, *guarded.run(program, arrays, program.runner))


def test_the_checker_judges_a_norm_whose_input_is_never_stored():
    call = ConvCall.parse("conv2d", 2, False, padding=1)._replace(channels_last=True)
    specs = [Spec(shape, "bfloat16", channels_last=True) for shape in ((2, 16, 6, 8), (16, 16, 3, 3))]
    problem = FusedCall("rms norm and silu", call, True, False).resolve((*specs, None, None, None)).problem
    ops = problem.after.expression.ops

    def with_steps(steps):
        return problem._replace(after=problem.after._replace(expression=problem.after.expression._replace(ops=steps)))

    at = next(i for i, op in enumerate(ops) if op.name == "sigmoid")
    problem = with_steps((*ops[:at], Op("round", ops[at].inputs, "bfloat16"), *ops[at + 1 :]))
    device = CUDA.device("cuda:0", None, None) if GPU else CUDA.described("sm_90")
    if device.sm != 90:
        pytest.skip("sm_90's epilogues")
    site = SimpleNamespace(backend=CUDA if GPU else simulator, device=device)
    steps = next(s for s in Planner(device, CUDA.ALGORITHMS, 2**30).candidates(problem) if "epilogue" in s.why).steps
    fused.verify(site, problem, steps)
    unsummed = tuple(
        op._replace(name="copy") if op.name == "channel_sum" else op for op in problem.after.expression.ops
    )
    with pytest.raises(WrongResult, match="elements of stored are wrong"):
        fused.verify(site, with_steps(unsummed), steps)


def planned(x, w, formula=RMS, dtype="bfloat16", target="sm_90", transposed=False, **arguments):
    conv = ConvCall.parse("conv", 2, transposed, **arguments)._replace(channels_last=True)
    specs = [Spec(shape, dtype, channels_last=True) for shape in (x, w)]
    gain = Spec((1, conv.geometry(x, w)[2][1], 1, 1), "float32")
    return Program(ExpressionCall(conv, formula.expression), [*specs, None, None, None, gain], Options(), target)


def test_no_schedule_cuts_the_channels_or_splits_the_sum():
    offered = planned((1, 1024, 6, 6), (160, 1024, 3, 3)).candidates(exhaustive=True)
    assert {(s.tiles["columns"], s.tiles["splits"], len(launches(s))) for s in offered} == {(160, 1, 1)}


X = 2, 32, 12, 12
OF_AN_OPERAND = Formula(expression_of(2, ("mul", 0, 1), ("channel_sum", 2), ("mul", 0, 3)), None, ("c",))
REFUSED = {
    "wider than a tile": (X, (264, 32, 3, 3), {}),
    "ragged channels": (X, (20, 32, 3, 3), {}),
    "groups": (X, (32, 16, 3, 3), {"groups": 2}),
    "phases": (X, (32, 16, 3, 3), {"transposed": True, "stride": 2}),
    "float32": (X, (32, 32, 3, 3), {"dtype": "float32"}),
    "borders": (X, (32, 32, 3, 3), {"padding": 1, "padding_mode": "reflect"}),
    "portable kernels": (X, (32, 32, 3, 3), {"target": "sm_80"}),
    "a sum of another operand": (X, (32, 32, 3, 3), {"formula": OF_AN_OPERAND}),
}


@pytest.mark.parametrize(("x", "w", "arguments"), REFUSED.values(), ids=REFUSED)
def test_all_else_is_left_to_a_pass(x, w, arguments):
    with pytest.raises(ArgumentError, match="no algorithm serves"):
        planned(x, w, **arguments)
