"""Results, residuals and inputs that are views of something larger keep the fast paths on sm_90."""

from typing import NamedTuple

import numpy as np
import pytest
from support import SITES, random
from support.hopper import launches, mechanisms

from convolt import reference
from convolt.arrays import numpy as host
from convolt.backends import backend
from convolt.planning import Planner
from convolt.problem import Conv, ConvCall, Epilogue, Spec, View
from convolt.settings import Options
from convolt.verification import guarded


def activation(name, channels, side, spacing=1):
    """The second half of the channels of every `spacing`th pixel."""
    whole = View.of(name, Spec((16, 2 * channels, 1, spacing * side, spacing * side), "bfloat16", channels_last=True))
    return whole.narrow(1, channels, channels).narrow(3, 0, side, spacing).narrow(4, 0, side, spacing)


@pytest.mark.parametrize("spacing", [1, 2])
@pytest.mark.parametrize(("channels", "stride"), [(32, 1), (256, 1), (32, 2), (256, 2)])
@pytest.mark.parametrize("role", ["forward", "dgrad"])
def test_nothing_is_copied_and_stores_are_staged(role, channels, stride, spacing):
    x = activation("x", channels, 128, spacing if role == "dgrad" else 1)
    y = activation("y", channels, 128 // stride, spacing if role == "forward" else 1)
    w = View.of("w", Spec((channels, channels, 1, 3, 3), "bfloat16", channels_last=True)).split(0, 1, channels)
    shape = (y if role == "forward" else x).shape
    bias = View.of("bias", Spec((channels,), "float32")).insert(1, 1, 1, 1).broadcast(shape)
    epilogue = Epilogue(bias, activation("residual", channels, shape[4]))
    cuda = backend("cuda")
    problem = Conv(role, x, w, y, (1, stride, stride), before=(0, 1, 1), epilogue=epilogue)
    schedule = next(filter(launches, Planner(cuda.described("sm_90"), cuda.ALGORITHMS, 2**30).candidates(problem)))
    (launch,) = launches(schedule)
    assert launch.arguments["C"].store.stages_residual
    assert not mechanisms(schedule)["copies"]


class AccumulatingCall(NamedTuple):
    """A transposed convolution that is added to its residual in place."""

    conv: ConvCall
    name: str = "conv"

    def resolve(self, specs, precision, out):
        problem, buffers, _ = self.conv.resolve(specs, precision, out)
        return problem._replace(x=problem.epilogue.residual), buffers[:-1], ()


@pytest.mark.parametrize("taps", [1, 3])
def test_a_strided_dgrad_accumulates_in_place(taps):
    """One tap leaves most of the result alone. Three would take a NaN repair, which cannot add the residual again."""
    conv = ConvCall.parse("conv", 2, True, stride=2)
    x, w = (2, 16, 5, 6), (16, 8, taps, taps)
    arrays = [random(shape, "float16", "last") if shape else None for shape in (x, w, (), (), conv.geometry(x, w)[2])]
    arrays[0][1, 3, 2, 2] = np.inf
    program = SITES["hopper"].program(
        AccumulatingCall(conv), [a if a is None else host.spec(a) for a in arrays], Options()
    )
    offered = program.candidates(exhaustive=True)
    assert not any(step.kernel.__name__ == "recompute" for schedule in offered for step in schedule.steps)
    assert taps > 1 or len(program.schedule.steps) == 1
    program.adopt(next(filter(launches, offered), offered[0]))
    found = guarded.run(program, arrays, program.runner, updated=["residual"])
    guarded.compare(found, reference.evaluate(conv, arrays), reference.tolerances(conv, arrays, "float16", "full"))
