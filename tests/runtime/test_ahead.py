"""The backward pass's kernels compile in another process during the first forward pass."""

import os

import pytest
import torch
import torch.nn.functional as F
from support.tensors import normal

import convolt
from convolt import Spec
from convolt.backends.cuda.jit import compiler
from convolt.problem import ConvCall
from convolt.runtime import Program, ahead
from convolt.settings import Options


def test_a_cold_cache_gains_the_backward_kernels_and_a_warm_one_starts_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVOLT_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "COLD_SECONDS", 0)
    monkeypatch.setattr(compiler, "_cold_until", 0)
    monkeypatch.setattr(ahead, "_running", [])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    x, w = Spec((2, 16, 8, 8), "float16"), Spec((16, 16, 1, 1), "float16")
    call = ConvCall.parse("conv2d", 2, False)
    forward = Program(call, (x, w, None, None, None), Options(), "sm_80")
    call = call._replace(wanted=("input", "weight"))
    backward = Program(call, (x, w, x, None, None), Options(), "sm_80").schedule.steps

    assert compiler.is_cold(backward, 80)
    ahead.compile_backward(forward, call.wanted)
    assert ahead._running.pop().wait(120) == 0
    assert not compiler.is_cold(backward, 80)

    forward.backend.source(forward.schedule.steps, forward.device)
    ahead.compile_backward(forward, call.wanted)
    assert not ahead._running


@pytest.mark.parametrize(("size", "training", "expected"), [(11, True, [["weight", "bias"]]), (13, False, [])])
def test_enable_names_the_gradients_to_come(size, training, expected, monkeypatch):
    asked = []
    monkeypatch.setattr(ahead, "compile_backward", lambda _, wanted: asked.append(wanted))
    x, w, bias = normal(1, 3, size, 5), normal(7, 3, 2, 2, grad=True), normal(7, grad=True)
    with convolt.torch.enable(), torch.set_grad_enabled(training):
        F.conv2d(x, w, bias)
        F.conv2d(x, w, bias)
    assert asked == expected
