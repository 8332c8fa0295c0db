"""The sampled check must pass whatever is right, at any size, and catch each kind of wrong."""

import ctypes

import numpy as np
import pytest
from support import SITES
from support.checking import operands
from support.padded_layers import layer, one_pass
from support.problems import PASSES, convolution

import convolt
from convolt import Spec
from convolt.bench.cases import Case, Layer
from convolt.plans import request
from convolt.problem.arguments import PADDING_MODES
from convolt.runtime import Program
from convolt.settings import Options
from convolt.verification import buffers, guarded, spot_check

LAYER = Layer("", "", (3, 6, 60, 50), (4, 3, 3, 2), (2, 1), (1, 0), (1, 2), (0, 0), 2, False)


def tampered(program, slot, change, start=0):
    """After each run, `change` gets the float32 memory from `start` elements past one of the run's addresses."""
    load = program.load

    def run(addresses, stream):
        load(program.schedule.steps)(addresses, stream)
        count = [*filter(None, (*program.specs, *program.results))][slot].nbytes // 4
        change(np.asarray((ctypes.c_float * count).from_address(addresses[slot] + 4 * start)))

    program.load = lambda steps: run
    return program


def scale(values):
    values *= 1.05


def stream_programs(function, weight, lengths, **arguments):
    stream = convolt.stream(function, weight, np.ones(4, "float32"), **arguments)
    for length in lengths:
        stream(np.ones((2, 4, length, *[6] * (weight.ndim - 3)), "float32"))
    return [plan.program for plan, _ in stream._plans.values()]


@pytest.mark.parametrize("seed", range(24))
def test_random_problems_pass_in_every_padding_mode(seed):
    mode = {"padding_mode": PADDING_MODES[seed % 4]} if seed % 4 else {}
    call, specs, _ = operands(*convolution(SITES["cpu"], seed, **mode))
    spot_check.verify(Program(call, specs, Options(workspace_limit=0 if seed % 5 == 0 else None)))


@pytest.mark.parametrize("seed", range(15))
def test_cropped_problems_of_mixed_modes_pass(seed):
    call, specs, _ = operands(*one_pass(*layer(seed)[1:], PASSES[seed % 5], "float16", "first"))
    spot_check.verify(Program(call, specs, Options(workspace_limit=0 if seed % 2 else None)))


@pytest.mark.parametrize("mode", PADDING_MODES[1:])
@pytest.mark.parametrize("direction", ["fwd", "dgrad", "wgrad"])
def test_a_border_of_zeros_does_not_pass_for_another(direction, mode):
    case = Case(LAYER._replace(input=(1, 6, 7, 5)), "float32", direction)
    program = Program(case.call, case.specs(), Options())
    program.problem = program.problem._replace(padding_mode=mode)
    with pytest.raises(guarded.WrongResult, match="sampled elements are wrong"):
        spot_check.verify(program)


def test_expanded_and_overlapping_gradients_pass():
    case = Case(LAYER, "float32", "wgrad")
    x, w, dy, *rest = case.specs()
    for strides in (0, 0, 0, 0), (7, 5, 3, 1):
        specs = x, w, Spec(dy.shape, strides=strides), *rest
        spot_check.verify(Program(case.call._replace(wanted=("weight", "bias")), specs, Options()))


@pytest.mark.parametrize("piece", [1, 64])
@pytest.mark.parametrize(
    ("slot", "change", "start", "message"),
    [
        (3, scale, 0, "sampled elements are wrong"),
        (4, scale, 0, "sampled elements are wrong"),
        (5, scale, 0, "sampled elements are wrong"),
        (3, lambda values: values.put(-9, np.nan), 0, "1 of 216000 elements are NaN or unwritten"),
        (3, lambda values: values.put(-1, 0), 1, "beside grad_input"),
        (3, lambda values: values.put(0, 0), -1, "beside grad_input"),
        (0, lambda values: values.put(-9, 7), 0, "to or beside input"),
    ],
)
def test_each_kind_of_fault_is_caught(slot, change, start, message, piece, monkeypatch):
    """The input and its gradient span four pieces, or lie in one."""
    monkeypatch.setattr(buffers, "PIECE", piece * buffers.PERIOD)
    case = Case(LAYER._replace(input=(12, 6, 60, 50)), "float32", "wgrad")
    program = Program(case.call._replace(wanted=("input", "weight", "bias")), case.specs(), Options())
    spot_check.verify(program)
    with pytest.raises(guarded.WrongResult, match=message):
        spot_check.verify(tampered(program, slot, change, start))


def test_a_write_between_the_elements_of_a_result_is_caught():
    call, specs = request(convolt.gemm, Spec((3, 4)), Spec((4, 5)))
    program = Program(call, specs, Options(), out=Spec((3, 5), strides=(8, 1)))
    spot_check.verify(program)
    with pytest.raises(guarded.WrongResult, match="between the elements of output"):
        spot_check.verify(tampered(program, 2, lambda values: values.put(6, 0)))


@pytest.mark.parametrize(
    ("function", "taps", "arguments"),
    [
        (convolt.conv1d, (5,), {"padding": "causal", "stride": 2}),
        (convolt.conv2d, (3, 3), {"padding": 1, "padding_mode": "reflect"}),
        (convolt.conv_transpose1d, (4,), {"padding": 1, "stride": 2}),
    ],
)
def test_a_stream_is_checked_with_its_history(function, taps, arguments):
    programs = stream_programs(function, np.ones((4, 4, *taps), "float32"), (1, 1, 9, 2, 7), **arguments)
    assert len(programs) >= 4
    for program in programs:
        spot_check.verify(program)
    with pytest.raises(guarded.WrongResult, match="sampled elements are wrong"):
        spot_check.verify(tampered(programs[-1], 2, scale))
    with pytest.raises(guarded.WrongResult, match="sampled elements are wrong"):
        spot_check.verify(tampered(programs[2], 4, scale))
