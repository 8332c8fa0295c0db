"""On a GPU that has not been verified, no kernel serves a call before it has passed a check."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import simulator
from support.tensors import GPU, assert_near, needs_gpu, normal, widened

import convolt
from convolt import Spec, runtime
from convolt.plans import request
from convolt.problem import Activation, ConvCall
from convolt.runtime import Program
from convolt.settings import Options
from convolt.verification import first_use, guarded, spot_check, tasks, verdicts

pytestmark = pytest.mark.filterwarnings("error:convolt")


@pytest.fixture(autouse=True)
def unverified(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVOLT_FIRST_USE_CHECK", "1")
    monkeypatch.setattr(verdicts, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(first_use, "_unchecked", set())
    (tmp_path / "cuda").mkdir()
    runtime.programs.clear()
    yield
    runtime.programs.clear()


def miscompile(program):
    """Give it kernels that apply an activation which nobody asked for."""
    problem = program.problem
    program.problem = problem._replace(epilogue=problem.epilogue._replace(activation=Activation("relu")))
    program.adopt(replace(program.candidates()[0], algorithm="faulty"))
    program.problem = problem
    return program.schedule


@pytest.fixture
def miscompiling(monkeypatch):
    plan = Program.__init__

    def faulty(program, call, specs, options, target=None, out=None):
        plan(program, call, specs, options, target, out)
        if target is None:
            miscompile(program)

    monkeypatch.setattr(Program, "__init__", faulty)


@pytest.fixture
def product(monkeypatch):
    monkeypatch.setattr(first_use, "EFFORTS", ())
    call, specs = request(convolt.gemm, Spec((32, 48), "float16", device="cpu"), Spec((48, 32), "float16"))
    program = Program(call, specs, Options(backend="cuda"), None if GPU else "sm_80")
    program.staged = False  # guarded buffers lie on the device
    if not GPU:
        program.backend = SimpleNamespace(
            ALGORITHMS=program.backend.ALGORITHMS, load=simulator.load, unverified=lambda gpu: True
        )
    return program


def test_a_kernel_that_fails_is_replaced(product, monkeypatch):
    faulty = miscompile(product)
    arrays, expected, tolerances = guarded.oracle(tasks.Task(product.call, product.specs))
    with pytest.warns(RuntimeWarning, match="faulty .* failed its check"):
        guarded.compare(guarded.run(product, arrays, product.runner), expected, tolerances)

    monkeypatch.setattr(verdicts, "_known", {})  # a later process reads both verdicts from the cache
    monkeypatch.setattr(spot_check, "verify", None)
    assert "wrong" in first_use.fault(product, faulty) and first_use.fault(product, product.schedule) == ""


@pytest.mark.parametrize("alpha", [0.0, float("nan")])
def test_the_callers_scale_decides_no_verdict(alpha):
    program = convolt.plan(convolt.gemm, Spec((32, 48)), Spec((48, 32)), alpha=alpha, target="sm_80").program
    assert 0 < first_use._stand_ins(program, program.schedule)[0].problem.epilogue.alpha < 1


def raising(error):
    def fail(*arguments):
        raise error

    return fail


def test_smaller_problems_launch_a_backward_pass_s_kernels_between_them():
    x, w = (Spec(shape, "bfloat16", channels_last=True) for shape in ((128, 512, 7, 7), (512, 512, 3, 3)))
    call = ConvCall.parse("conv2d", 2, False, padding=1)
    call = call._replace(wanted=("input", "weight"), input_shape=x.shape, weight_shape=w.shape)
    program = Program(call, (x, w, x, None, None), Options("full"), "sm_90")
    stand_ins = first_use._stand_ins(program, program.schedule)
    launched = [step for other in stand_ins for step in other.schedule.steps]
    assert verdicts.kernels_of(launched, program.device) == verdicts.kernels_of(program.schedule.steps, program.device)
    assert min(other.problem.flops for other in stand_ins) < program.problem.flops / 8


def test_a_lack_of_memory_is_announced_and_not_remembered(product, monkeypatch, tmp_path):
    monkeypatch.setattr(spot_check, "verify", raising(MemoryError()))
    with pytest.warns(RuntimeWarning, match="no memory to check .* runs unchecked"):
        product.vet()
    assert not list(tmp_path.rglob("*.verdict"))


@pytest.mark.parametrize("stage", ["compiling", "running"])
def test_a_passing_failure_is_held_against_no_kernel(stage, product, monkeypatch, tmp_path):
    with monkeypatch.context() as passing:
        if stage == "compiling":
            passing.setattr(first_use.compiler, "compiled", raising(OSError("No space left on device")))
        else:
            passing.setattr(spot_check, "verify", raising(convolt.DeviceError("CUDA_ERROR_LAUNCH_TIMEOUT")))
        with pytest.raises(convolt.DeviceError, match=r"No space|TIMEOUT"):
            product.vet()
    assert not list(tmp_path.rglob("*.verdict"))
    product.vet()
    assert [path.read_text() for path in tmp_path.rglob("*.verdict")] == ["\n"]


def test_an_earlier_fault_of_the_device_is_held_against_no_kernel(product, tmp_path):
    product.backend = SimpleNamespace(**vars(product.backend))
    product.backend.allocate = raising(convolt.DeviceError("CUDA_ERROR_ILLEGAL_ADDRESS"))
    with pytest.raises(convolt.DeviceError, match="ILLEGAL_ADDRESS"):
        product.vet()
    assert not list(tmp_path.rglob("*.verdict"))


def operands(size):
    shapes = (2, 16, size, 20), (32, 16, 3, 3)
    x, w = (normal(*shape, device="cuda", dtype=torch.float16) for shape in shapes)
    return x, w, F.conv2d(widened(x), widened(w))


@needs_gpu
def test_a_graph_captures_only_kernels_that_have_passed(miscompiling):
    (x, w, expected), graph = operands(20), torch.cuda.CUDAGraph()
    with pytest.warns(RuntimeWarning, match="faulty .* failed its check"), torch.cuda.graph(graph):
        y = convolt.conv2d(x, w)
    y.fill_(torch.nan)
    graph.replay()
    assert_near([y], [expected], 2**-10)


@needs_gpu
def test_a_bound_plan_is_checked(miscompiling):
    x, w, expected = operands(21)
    with pytest.warns(RuntimeWarning, match="faulty .* failed its check"):
        assert_near([convolt.plan(convolt.conv2d, x, w).bind(w)(x)], [expected], 2**-10)


@needs_gpu
def test_a_stream_is_checked(tmp_path):
    x, w, expected = operands(22)
    stream = convolt.stream(convolt.conv2d, w)
    assert_near([torch.cat([stream(chunk) for chunk in x.split(11, 2)], 2)], [expected], 2**-10)
    assert {path.read_text() for path in tmp_path.rglob("*.verdict")} == {"\n"}
