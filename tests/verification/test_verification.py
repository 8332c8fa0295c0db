"""The checkers must pass what is right and, above all, catch what is wrong."""

import ctypes
import os
import time

import numpy as np
import pytest
import torch
from support.sites import GPU

import convolt
from convolt import Spec, reference
from convolt.bench.cases import Case, Layer
from convolt.plans import request
from convolt.problem import GemmCall
from convolt.runtime import Program
from convolt.settings import Options
from convolt.verification import coverage, elements, guarded, sampling, shrinking, tasks
from convolt.verification.isolation import Crashed, Failed, Isolated

PLACE = "cuda" if GPU else "cpu"
GROUPED = Layer("", "", (2, 6, 9, 8), (4, 3, 3, 2), (2, 1), (1, 0), (1, 2), (0, 0), 2, False)
TRANSPOSED = Layer("", "", (2, 4, 5, 4, 3), (4, 3, 3, 2, 3), (2, 1, 3), (1, 0, 1), (1, 1, 1), (1, 0, 2), 2, True)


def task_of(function, *args, **arguments):
    call, specs = request(function, *args, **arguments)
    return tasks.Task(call, tuple(specs))


def test_single_elements_equal_the_reference():
    kinds = set()
    for task in tasks.seeded(45, ["float32", "float16"]):
        task = shrinking.smaller(task, 0)
        if shrinking.effort(task) > 1e8:
            continue
        arrays, (expected,), (allowed,) = guarded.oracle(task)
        dense = [spec and Spec(spec.shape, spec.dtype) for spec in task.specs]
        part, buffers, _ = task.call.resolve(dense, out=Spec(expected.shape, task.dtype))
        held = dict(zip(buffers, (a.astype(np.float64).ravel() for a in arrays if a is not None)))
        flat = elements.picks(expected.shape, 64)
        values, tolerance = elements.exact(np, lambda v, at, held=held: held[v.buffer][at], part, flat, task.precision)
        np.testing.assert_allclose(values, expected.ravel()[flat], rtol=1e-9, atol=1e-9, err_msg=str(task))
        assert (tolerance <= 4 * allowed.ravel()[flat]).all()
        kinds.add(getattr(part, "role", type(part).__name__))
    assert kinds == {"forward", "dgrad", "wgrad", "Gemm", "Gather"}


@pytest.mark.parametrize("direction", ["fwd", "dgrad", "wgrad"])
@pytest.mark.parametrize("layer", [GROUPED, TRANSPOSED], ids=["grouped", "transposed"])
def test_sampling_finds_one_wrong_element(layer, direction, monkeypatch):
    monkeypatch.setattr(elements, "MOST_SAMPLES", 8)
    case, rng = Case(layer, "float32", direction), np.random.default_rng(0)
    arrays = [spec and rng.standard_normal(spec.shape, np.float32) for spec in case.specs()]
    operands = [None if array is None else torch.from_numpy(array).to(PLACE) for array in arrays]
    right = torch.from_numpy(reference.evaluate(case.call, arrays)[0]).to(PLACE, torch.float32)
    wrong = right.clone()
    wrong[1, 2, 1, 1] += 0.01
    assert sampling.fault(case.call, operands, right, other=wrong) == ""  # the peer's mistake is not ours
    assert "at (1, 2, 1, 1" in sampling.fault(case.call, operands, wrong, other=right)
    wrong[1, 2, 1, 1] = torch.nan
    assert "not finite" in sampling.fault(case.call, operands, wrong)


def test_a_peers_drift_is_not_held_against_us():
    """Where a peer's sums are a little small, the two differ just where ours were rounded up."""
    torch.manual_seed(0)
    a, b = torch.randn(256, 1024).bfloat16(), torch.randn(1024, 256).bfloat16()
    exact, call, operands = a.double() @ b.double(), GemmCall(), [a, b, None, None, None]
    right, small = exact.bfloat16(), (exact * (1 - 2e-4)).bfloat16()
    assert sampling.fault(call, operands, right, other=small) == ""
    assert sampling.fault(call, operands, (exact * (1 - 1e-3)).bfloat16(), other=right)


def test_a_write_past_the_result_is_caught():
    task = task_of(convolt.gemm, Spec((3, 4)), Spec((4, 5)))

    def overrun(addresses, stream):
        ctypes.memset(addresses[2] + 3 * 5 * 4, 0, 1)

    with pytest.raises(guarded.WrongResult, match="beside output"):
        guarded.run(Program(task.call, task.specs, Options()), guarded.oracle(task).arrays, overrun)


def test_every_offered_tile_gets_a_check():
    x, w = (Spec(shape, "float16", channels_last=True) for shape in ((64, 64, 56, 56), (128, 64, 3, 3)))
    task, gpu = task_of(convolt.conv2d, x, w, padding=1), convolt.backends.backend("cuda").described("sm_80")
    covering = coverage.Coverage("cuda", gpu, ["implicit_gemm"])
    checks = list(covering.to_run(task))

    def tiles(schedules):
        return {str({**s.tiles, "splits": 1}) for s in schedules if s.algorithm == "implicit_gemm"}

    offered = tiles(coverage.planned(coverage.Setting(task, "cuda", gpu))[1])
    assert len(offered) > 1 and offered <= tiles(check.schedule for check in checks)
    assert not covering.missed and not list(covering.to_run(task))


def test_a_crash_or_a_hang_costs_one_call():
    worker = Isolated()
    try:
        first = worker.call(os.getpid)
        with pytest.raises(Failed, match="ValueError"):
            worker.call(int, "many")
        assert worker.call(os.getpid) == first
        with pytest.raises(Crashed, match="died"):
            worker.call(os._exit, 1)
        with pytest.raises(Crashed, match="no answer"):
            worker.call(time.sleep, 60, timeout=0.1)
        assert worker.call(abs, -3) == 3
    finally:
        worker.close()


def test_a_write_into_a_gap_of_the_result_is_caught():
    task = task_of(convolt.gemm, Spec((3, 4)), Spec((4, 5)))
    program = Program(task.call, task.specs, Options(), out=Spec((3, 5), strides=(6, 1)))
    with pytest.raises(guarded.WrongResult, match="between the elements of output"):
        guarded.run(program, guarded.oracle(task).arrays, lambda addresses, _: ctypes.memset(addresses[2] + 20, 0, 1))
