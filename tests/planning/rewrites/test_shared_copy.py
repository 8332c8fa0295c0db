"""A backward call copies a channels-first dy once, and takes the bias gradient from that copy's read."""

from functools import partial
from random import Random

import numpy as np
import pytest
from support import SITES, random
from support.checking import check_chosen
from support.problems import passes

from convolt import Spec, settings
from convolt.problem import ConvCall
from convolt.runtime import Program

ALL = ("input", "weight", "bias")


def backward(input, weight, wanted, transposed=False, **arguments):
    call = ConvCall.parse("conv", len(input) - 2, transposed, **arguments)
    return call._replace(wanted=wanted, input_shape=input, weight_shape=weight), call.geometry(input, weight)[2]


def readers(schedule, name):
    """The kernels that read an array, apart from the one that does so only to repair a NaN."""
    steps = (step for step in schedule.steps if any(buffer.name == name for buffer in step.reads))
    return [step.kernel.__name__ for step in steps if step.kernel.__name__ != "recompute"]


@pytest.mark.parametrize("site", [SITES["portable"], SITES["hopper"]], ids=str)
@pytest.mark.parametrize(
    ("input", "weight", "wanted", "transposed", "dtype", "layout"),
    [
        ((3, 2, 8, 16), (72, 2, 1, 1), ALL, False, "bfloat16", "first"),
        ((3, 2, 7, 7), (130, 2, 1, 1), ("input", "bias"), False, "float16", "first"),
        ((2, 2, 131), (5, 2, 1), ("weight", "bias"), False, "float64", "offset"),
        ((2, 2, 9, 5), (2, 19, 1, 2), ("weight", "bias"), True, "float32", "gaps"),
        ((2, 2, 70), (2, 19, 1), ALL, True, "float32", "broadcast"),
    ],
)
def test_the_copy_sums_the_bias_gradient(site, input, weight, wanted, transposed, dtype, layout):
    call, output = backward(input, weight, wanted, transposed)
    dy = np.broadcast_to(random((1,), dtype), output) if layout == "broadcast" else random(output, dtype, layout)

    def shared(program):
        return [schedule for schedule in program.candidates() if "shared copy" in schedule.why]

    arrays = random(input, dtype), random(weight, dtype), dy, None, None
    (schedule,) = check_chosen(site, shared, partial(passes, call), *arrays)
    assert readers(schedule, "grad_output") == ["copy_and_sum"]


@pytest.mark.parametrize("site", [SITES["portable"], SITES["hopper"]], ids=str)
@pytest.mark.parametrize("wanted", [ALL, ALL[:2]], ids="+".join)
def test_a_transposed_layer_shares_dy_and_not_its_input(site, wanted):
    """A copy of the input would take the place of its gradient, which would then never be written."""
    call, output = backward((2, 40, 29), (40, 16, 3), wanted, True, stride=2)
    arrays = *(random(shape, "float16") for shape in (call.input_shape, call.weight_shape, output)), None, None
    schedules = check_chosen(site, lambda program: program.candidates(), partial(passes, call), *arrays)
    assert max(schedule.why.count("shared copy") for schedule in schedules) == 1


@pytest.mark.parametrize("seed", range(24))
def test_every_candidate_writes_each_gradient_and_reads_only_what_exists(seed):
    rng, transposed = Random(seed), seed % 4 > 0
    rank, c, k = rng.randint(1, 2), rng.choice((32, 64, 256)), rng.choice((16, 64, 256))
    input = (rng.choice((1, 16)), c, *[rng.choice({1: (255, 4097), 2: (14, 33)}[rank])] * rank)
    weight = (*((c, k) if transposed else (k, c)), *[rng.randint(2, 4)] * rank)
    call, output = backward(input, weight, rng.choice((ALL, ALL[:2], ALL[::2])), transposed, stride=rng.randint(1, 2))
    specs = *(Spec(shape, "bfloat16") for shape in (input, weight, output)), None, None
    program = Program(call, specs, settings.current(), "sm_90")
    operands, results = set(program.buffers[:3]), set(program.buffers[3:])
    for schedule in program.candidates():
        written = set()
        for step in schedule.steps:
            assert set(step.reads) <= operands | written, schedule.why
            written.update(step.writes)
        assert results <= written and not operands & written, schedule.why


@pytest.mark.parametrize("wanted", [ALL, ALL[:2], ALL[1:]], ids="+".join)
@pytest.mark.parametrize(
    ("input", "weight", "arguments"),
    [
        ((128, 64, 58, 58), (64, 64, 3, 3), {"padding": 1}),
        ((128, 128, 58, 58), (128, 128, 3, 3), {"padding": 1, "stride": 2}),
        ((128, 512, 7, 7), (512, 512, 3, 3), {"padding": 1}),
        ((2, 32, 128, 128, 126), (32, 32, 3, 3, 3), {"padding": 1}),
        ((2, 32, 128, 128, 126), (64, 32, 3, 3, 3), {"padding": 1, "stride": 2}),
        ((32, 256, 30, 30), (256, 128, 4, 4), {"padding": 1, "stride": 2, "transposed": True}),
    ],
)
def test_large_layers_read_dy_and_x_once(input, weight, arguments, wanted):
    """TMA cannot address these rows."""
    call, output = backward(input, weight, wanted, **arguments)
    specs = *(Spec(shape, "bfloat16") for shape in (input, weight, output)), None, None
    schedule = Program(call, specs, settings.current(), "sm_90").schedule
    assert readers(schedule, "grad_output") == ["copy_and_sum" if "bias" in wanted else "gather"]
    assert readers(schedule, "input") == ["gather"]


@pytest.mark.parametrize(
    ("input", "weight", "stride"),
    [((128, 64, 56, 56), (64, 64, 3, 3), 1), ((2, 32, 128, 128, 128), (64, 32, 3, 3, 3), 2)],
)
def test_thin_layers_with_aligned_rows_copy_neither(input, weight, stride):
    call, output = backward(input, weight, ALL[:2], padding=1, stride=stride)
    specs = *(Spec(shape, "bfloat16") for shape in (input, weight, output)), None, None
    schedule = Program(call, specs, settings.current(), "sm_90").schedule
    assert sorted(readers(schedule, "grad_output")) == ["halo", "pipeline"]
    assert readers(schedule, "input") == ["pipeline"]
