"""Tensors past 2^31 bytes or elements, of the kinds that have broken other libraries. Checked by samples, on a GPU."""

import math

import pytest
import torch
from support.sites import GPU

import convolt
from convolt import Spec, runtime
from convolt.bench.cases import PASSES, Case, Layer
from convolt.settings import Options
from convolt.verification import sampling

needs_memory = pytest.mark.skipif(
    not GPU or torch.cuda.get_device_properties(0).total_memory < 38 * 2**30, reason="needs a GPU of 40 GB"
)


def layer(input, weight, stride=1, padding=0, groups=1):
    rank = len(input) - 2
    return Layer("", "", input, weight, (stride,) * rank, (padding,) * rank, (1,) * rank, (0,) * rank, groups, False)


VIDEO = layer((1, 16, 124, 1282, 722), (16, 16, 1, 3, 3))
LAYERS = {
    "bytes": (VIDEO, "bfloat16", "first"),
    "output": (layer((50000, 8, 1, 3840), (16, 1, 1, 1), groups=8), "float16", "first"),
    "input": (layer((80000, 8, 1, 3840), (8, 1, 1, 1), groups=8), "float16", "first"),
    "strided": (layer((4, 32, 224, 224, 192), (64, 32, 3, 3, 3), 2, 1), "float16", "first"),
    "dense-last": (layer((5, 32, 256, 256, 208), (32, 32, 3, 3, 3), 1, 1), "bfloat16", "last"),
    "depthwise-last": (layer((130, 64, 512, 512), (64, 1, 3, 3), 1, 1, 64), "bfloat16", "last"),
}


def random(spec, offset=0):
    memory = torch.empty(math.prod(spec.shape) + offset, dtype=getattr(torch, spec.dtype), device="cuda")
    return memory.normal_(std=0.5)[offset:].as_strided(spec.shape, spec.strides)


def check(call, operands):
    """The result's memory is filled with NaN first, so that an element left unwritten shows."""
    specs = [None if tensor is None else Spec(tensor.shape, tensor.dtype, tensor.stride()) for tensor in operands]
    torch.cuda.empty_cache()
    torch.full((call.resolve(specs).results[0].nbytes,), -1, dtype=torch.int8, device="cuda")
    assert sampling.fault(call, operands, runtime.run(call, operands)) == ""


def case_of(name, direction):
    subject, dtype, layout = LAYERS[name]
    case = Case(subject, dtype, direction, layout, layout == "last")
    specs = case.specs()
    if direction != "fwd":
        specs[direction == "wgrad"] = None
    return case.call, specs


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    """A weight gradient's element sums up to 3e8 products here."""
    monkeypatch.setattr(sampling, "FEWEST_SAMPLES", 4)
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("name", LAYERS)
def test_it_is_planned_within_the_limits_of_a_grid(name, direction):
    for step in runtime.Program(*case_of(name, direction), Options(), "sm_90").schedule.steps:
        assert all(0 < size <= most for size, most in zip(step.grid, (2**31 - 1, 65535, 65535)))


@needs_memory
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("name", LAYERS)
def test_each_pass(name, direction):
    call, specs = case_of(name, direction)
    check(call, [spec and random(spec) for spec in specs])


@needs_memory
@pytest.mark.parametrize("direction", PASSES)
def test_operands_one_element_off(direction):
    call, specs = case_of("bytes", direction)
    specs[3] = Spec((16,), "bfloat16") if direction == "fwd" else None
    check(call, [spec and random(spec, offset=1) for spec in specs])


@needs_memory
@pytest.mark.parametrize("limit", [64 << 20, 0])
def test_a_video_tile_within_a_workspace_limit(limit):
    case = Case(layer((1, 256, 67, 258, 258), (256, 256, 3, 3, 3)), "bfloat16")
    operands = [spec and random(spec) for spec in case.specs()]
    torch.cuda.reset_peak_memory_stats()
    with convolt.options(workspace_limit=limit):
        got = runtime.run(case.call, operands)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= limit + (2 << 20)
    assert sampling.fault(case.call, operands, got) == ""


@needs_memory
@pytest.mark.parametrize(
    ("m", "n", "k"), [(2**16, 2**15 + 128, 64), (2**21 + 128, 64, 1024)], ids=["result", "operand"]
)
def test_gemm(m, n, k):
    operands = [random(Spec(shape, "bfloat16")) for shape in ((m, k), (n, k))]
    check(convolt.problem.GemmCall(trans_b=True), [*operands, None, None, None])
