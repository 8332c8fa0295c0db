"""Statistics from the Hopper kernels' epilogue, against those of the stored values in float64."""

import numpy as np
import pytest
from support import SITES, random, run
from support.hopper import MULTIPROCESSORS, mechanisms

from convolt import reference
from convolt.arrays import numpy as host
from convolt.problem import ConvCall, Spec
from convolt.problem.blocks import BlockCall
from convolt.problem.normalisation import NormalisationCall, Sets
from convolt.runtime import Program
from convolt.settings import Options

FROM_EPILOGUE = "statistics from the epilogue"


def block_call(rank, taps, sets, dtype, groups=1):
    conv = ConvCall.parse("conv", rank, False, padding=taps // 2, groups=groups)._replace(channels_last=True)
    return BlockCall(conv, NormalisationCall(sets, None, 0.0, 0.0, dtype))


def check(wanted, x, w, bias, sets, groups=1):
    call, arrays = block_call(x.ndim - 2, w.shape[-1], sets, str(x.dtype), groups), [x, w, bias, *[None] * 5]
    program = SITES["hopper"].program(call, [a if a is None else host.spec(a) for a in arrays], Options())
    program.device = program.device._replace(multiprocessors=MULTIPROCESSORS)
    offered = [s for s in program.candidates(exhaustive=True) if FROM_EPILOGUE in s.why]
    program.adopt(next(s for s in offered if wanted.items() <= mechanisms(s).items()))
    z, moments, y = run(SITES["hopper"], program, arrays)
    operands = [x, w, None, bias, None]
    tolerances = reference.tolerances(call.conv, operands, str(x.dtype), "full")
    assert reference.misfit(y, reference.evaluate(call.conv, operands)[0], tolerances[0]).max() <= 1
    values = y.astype("float64").reshape(len(y), sets.groups, -1)
    axes = (0, 2) if sets.pooled else 2
    mean, deviation = values.mean(axes, keepdims=True), values.std(axes, keepdims=True)
    assert (abs(moments[..., :1] - mean) <= 2e-7 * abs(mean) + 1e-6 * deviation).all()
    np.testing.assert_allclose(moments[..., 1:], 1 / deviation, rtol=2e-5)
    np.testing.assert_allclose(z.astype("float64"), ((values - mean) / deviation).reshape(z.shape), 2**-7, 1e-3)


@pytest.mark.parametrize(
    ("wanted", "x", "w", "sets"),
    [
        ({"kernel": "halo", "height": 8, "m_tiles": 2}, (2, 16, 3, 9, 11), (24, 16, 3, 3, 3), Sets(24, False)),
        ({"kernel": "halo", "height": 1, "columns": 16}, (2, 16, 3, 70), (16, 16, 3, 3), Sets(16, True)),
        (
            {"kernel": "gemm", "columns": 80, "rows": 64, "copies": False},
            (3, 16, 13, 8),
            (152, 16, 1, 1),
            Sets(152, True),
        ),
        ({"kernel": "im2col", "cluster": 2, "rows": 128}, (2, 16, 24, 32), (96, 16, 1, 1), Sets(3, False)),
    ],
    ids=["ragged patches", "narrow chunks", "blocks keep their columns", "clusters cross samples"],
)
def test_statistics_are_those_of_the_stored_values(wanted, x, w, sets):
    layout = "first" if wanted["kernel"] == "gemm" else "last"  # which makes a batch of products
    check(wanted, random(x, "bfloat16", layout), random(w, "bfloat16", "last"), None, sets)


def test_they_stay_accurate_when_the_mean_is_large():
    x, w = random((2, 32, 9, 20), "float16", "last"), random((32, 16, 3, 3), "float16", "last")
    w /= 8
    check({"kernel": "halo"}, x, w, np.full(32, 2000, "float16"), Sets(2, False), groups=2)


@pytest.mark.parametrize(
    ("x", "w", "dtype", "pooled", "expected"),
    [
        ((2, 32, 96, 96, 96), (32, 32, 3, 3, 3), "bfloat16", False, True),
        ((64, 64, 56, 56), (256, 64, 1, 1), "float16", True, True),
        ((64, 256, 7, 7), (256, 256, 3, 3), "float16", False, False),  # tiles would span samples
        ((64, 64, 56, 56), (256, 64, 1, 1), "float32", True, False),
    ],
)
def test_large_16_bit_layers_are_not_read_again(x, w, dtype, pooled, expected):
    specs = [Spec(x, dtype, channels_last=True), Spec(w, dtype, channels_last=True), *[None] * 6]
    schedule = Program(block_call(len(x) - 2, w[-1], Sets(w[0], pooled), dtype), specs, Options(), "sm_90").schedule
    assert ("partial_statistics" not in [step.kernel.__name__ for step in schedule.steps]) == expected
