"""`repair` recomputes the NaNs of a result, and touches nothing else."""

from dataclasses import replace

import numpy as np
import pytest
from support import SITES, random, run
from support.checking import compare, operands

import convolt
from convolt import reference, settings
from convolt.backends.cuda.common.repair_plan import repair
from convolt.planning import Planner, chain
from convolt.problem import Gather, Spec, View

PORTABLE = SITES["portable"]


def repaired(spoiled, flags, function, *args, **arguments):
    """What `repair` leaves of a result that held `spoiled`, with the program that ran."""
    call, specs, arrays = operands(function, *args, **arguments)
    program = PORTABLE.program(call, specs, settings.current())
    given = [spoiled] + ([] if flags is None else [flags])
    extra = [Spec(array.shape, array.dtype.name) for array in given]
    start, *rest = views = [View.of(f"extra {i}", spec) for i, spec in enumerate(extra)]
    result = program.problem.result
    start = start.restrided(result.shape, Spec(result.shape).strides)
    filling = Planner(program.device, program.backend.ALGORITHMS, 0).best(Gather.copy(start, result))
    mending = repair(program.problem, rest[0] if rest else None, Planner(program.device, (), 0))
    assert len(mending.steps) == 1 and mending.workspace == 0
    assert mending.steps[0].grid[0] <= program.device.multiprocessors
    program.specs = (*program.specs, *extra)
    program.buffers = (*program.buffers[:-1], *(view.buffer for view in views), program.buffers[-1])
    program.adopt(replace(chain(filling, mending, main=mending), algorithm="repair"))
    return run(PORTABLE, program, [*arrays, *given])[0], program, call, arrays


def cases():
    x, w, dy = (
        random((2, 8, 9, 16), "bfloat16", "last"),
        random((8, 2, 3, 3), "bfloat16"),
        random((2, 8, 5, 8), "bfloat16"),
    )
    x[0, 1, 0, 0], dy[1, 6, 0, 0] = np.inf, np.inf
    layer = {"stride": 2, "padding": 1, "groups": 4}
    fused = {"bias": random((8,), "bfloat16"), "activation": "relu", "padding_mode": "reflect"}
    yield convolt.conv2d, (x, w), layer | fused
    yield convolt.grad.conv2d_input, (x.shape, w, dy), layer
    yield convolt.grad.conv2d_weight, (x, w.shape, dy), layer
    yield convolt.gemm, (random((70, 50)), random((50, 90))), {"alpha": 2.0}


@pytest.mark.parametrize(("function", "args", "arguments"), list(cases()))
@pytest.mark.parametrize("flag", [None, 0, 1])
def test_only_nans_are_recomputed_and_only_when_flagged(function, args, arguments, flag):
    shape = convolt.plan(function, *args, **arguments).output_shape
    chosen = np.random.default_rng(0).random(shape) < 0.3
    spoiled = np.where(chosen, np.nan, 7).astype(args[1].dtype if hasattr(args[1], "dtype") else args[0].dtype)
    flags = None if flag is None else np.eye(1, 3000, 2500, dtype=np.int32)[0] * flag
    result, program, call, arrays = repaired(spoiled, flags, function, *args, **arguments)
    expected = spoiled.astype(np.float64) if flag == 0 else np.where(chosen, reference.evaluate(call, arrays)[0], 7)
    tolerance = np.where(chosen, reference.tolerances(call, arrays, result.dtype.name)[0], 0)
    compare(program, [result], [expected], [tolerance])
