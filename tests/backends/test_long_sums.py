"""Long sums keep their size: no accumulator takes more than one run of additions."""

import numpy as np
import pytest
from support import SITES, random
from support.checking import check_chosen, operands, run

import convolt
from convolt import Spec, reference, settings
from convolt.backends.cuda.common import accumulation
from convolt.plans import request

SHORT_RUN = 8  # additions, so that a sum of many runs is quick to simulate


def result(site, function, *args, **arguments):
    call, specs, arrays = operands(function, *args, **arguments)
    (got,) = run(site, site.program(call, specs, settings.current()), arrays)
    return got, reference.evaluate(call, arrays)[0]


def positive(shape, dtype):
    """Values that every type holds exactly. With one sign, every addition loses something."""
    return np.abs(random(shape, "bfloat16")).astype("float16").astype(dtype)


@pytest.mark.parametrize(("site", "algorithm"), [("portable", "gemm"), ("hopper", "pipeline")])
@pytest.mark.parametrize(("dtype", "terms"), [("float16", 16), ("bfloat16", 16), ("float32", 8)])
def test_tensor_cores_lose_no_more_than_one_run_does(site, algorithm, dtype, terms, monkeypatch):
    a, b = positive((16, 512 * terms), dtype), positive((16, 512 * terms), dtype)
    losses = []
    for longest in accumulation.LONGEST_RUN, SHORT_RUN:
        monkeypatch.setattr(accumulation, "LONGEST_RUN", longest)
        with convolt.options(algorithm=algorithm, precision="fast", workspace_limit=0):
            losses.append(-reference.bias(*result(SITES[site], convolt.gemm, a, b, trans_b=True, out_dtype="float32")))
    assert losses[0] > 5e-6 and abs(losses[1]) < losses[0] / 10


@pytest.mark.parametrize("algorithm", ["implicit_gemm", "direct"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_runs_cover_each_term_once(algorithm, dtype, monkeypatch):
    monkeypatch.setattr(accumulation, "LONGEST_RUN", 2)
    x, dy = random((3, 8, 430), dtype), random((3, 4, 428), dtype)

    def whole_and_split(program):
        program.device = program.device._replace(multiprocessors=4)  # more would split the sum into single runs
        offered = [s for s in program.candidates(exhaustive=True) if s.steps[0].arguments.get("run")]
        assert offered
        return list({s.tiles["splits"] > 1: s for s in offered[::-1]}.values())

    with convolt.options(algorithm=algorithm):
        check_chosen(SITES["portable"], whole_and_split, convolt.grad.conv1d_weight, x, (4, 8, 3), dy)


@pytest.mark.parametrize(("algorithm", "channels", "taps"), [("grouped", 8, 3), ("depthwise", 1, 7)])
def test_small_groups_cut_a_vast_weight_gradient_into_parts(algorithm, channels, taps):
    """Each MMA sums 16 pixels of each of a grouped block's warps, or 16 columns of a banded patch."""
    shape, weight = (2**12, 16, 112, 112), (16, channels, taps, taps)
    x = Spec(shape, "float16")
    call, specs = request(convolt.grad.conv2d_weight, x, weight, x, padding=taps // 2, groups=16 // channels)
    with convolt.options(algorithm=algorithm):
        program = SITES["portable"].program(call, specs, settings.current())
    program.device = program.device._replace(multiprocessors=4)
    schedules = program.candidates(exhaustive=True)
    checked = [s for s in schedules if s.tiles.get("banded", True) and s.steps[0].kernel.is_gluon()]
    assert checked
    for schedule in checked:
        blocks = next(step.grid[0] for step in schedule.steps if step.kernel.__name__.endswith("_wgrad"))
        if algorithm == "grouped":
            additions = 2**12 * 112**2 / 16 / (blocks * schedule.tiles["team"])
        else:
            additions = schedule.tiles["steps"] * schedule.tiles["rows"] * schedule.tiles["columns"] / 16
        assert additions <= accumulation.LONGEST_RUN


@pytest.mark.parametrize("site", ["cpu", "webgpu"])
@pytest.mark.parametrize("rows", [2, 16])
def test_plain_sums_keep_their_roundings_from_piling_up(site, rows):
    """One running sum of these is off by 5e-4."""
    a = np.full((rows, 2**16), 0.1, "float32")
    with convolt.options(workspace_limit=0):
        assert reference.relative_error(*result(SITES[site], convolt.gemm, a, a, trans_b=True)) < 5e-5
