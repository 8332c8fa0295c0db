"""Kernels compile in other processes before they are needed."""

import os
import subprocess
import sys
from concurrent.futures import wait
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.tensors import normal

import convolt
from convolt import Spec
from convolt.backends.cuda.jit import compiler
from convolt.backends.cuda.jit.generated import kernel_from_source
from convolt.backends.cuda.jit.launch import Launch, Written
from convolt.problem import ConvCall, View
from convolt.runtime import Program, ahead, compile_programs, pool
from convolt.settings import Options


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """An empty cache, and the pool that fills it. Compiling in this process is an error."""
    monkeypatch.setenv("CONVOLT_CACHE", str(tmp_path))
    fresh = pool.Pool(workers=2)
    monkeypatch.setattr(pool, "shared", lambda: fresh)
    monkeypatch.setattr(pool, "compiled", None)
    yield fresh
    fresh.close()


def columns(dtype="float32", target="sm_80"):
    return convolt.plan(convolt.im2col, Spec((1, 2, 8, 8), dtype), 3, target=target).program


def test_each_missing_kernel_compiles_once_with_one_line_of_progress(cold, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ahead, "MOMENT", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    programs = [columns(), columns("float16"), columns(), columns(target="cpu")]
    compile_programs(programs)
    assert len(cold.futures) == 2 and set(tmp_path.rglob("*.kernel")) == set(cold.futures)
    assert capsys.readouterr().err == "\rconvolt: compiled 1 of 2 kernels\rconvolt: compiled 2 of 2 kernels\n"
    monkeypatch.setattr(pool, "shared", None)
    compile_programs(programs)


def test_a_head_start_begins_with_the_second_kernel_and_is_waited_for(cold, tmp_path):
    begin, (first, second) = ahead.HeadStart(80), (columns(dtype).schedule.steps for dtype in ("float32", "float16"))
    for _ in range(2):
        begin(first)
    assert not cold.futures
    begin(second)
    assert len(cold.futures) == 2
    for steps in first, second:
        ahead.compile_launches(steps, 80)
    assert set(tmp_path.rglob("*.kernel")) == set(cold.futures)


SOURCE = """
import triton
import triton.language as tl

@triton.jit
def doubled(x):
    return 2 * x

@triton.jit
def kernel(y):
    tl.store(y, doubled(tl.load(y)))
"""


def test_a_generated_kernel_travels_as_source(cold):
    kernel = kernel_from_source(SOURCE, "kernel")
    launch = Launch(kernel, (1,), {"y": Written(View.of("y", Spec((1,))))})
    assert cold.submit([launch], 80)[0].result().error == ""
    assert compiler.cache_file(launch, 80).exists()


class Aborts:
    """Ends the process that unpickles it, as a compiler's failed assertion would."""

    def __reduce__(self):
        return os._exit, (1,)


def test_a_compiler_that_aborts_fails_one_kernel(cold):
    (launch,), alone = columns().schedule.steps, pool.Pool(workers=1)
    doomed, sound = alone.submit([replace(launch, warps=1, grid=Aborts()), launch], 80)
    assert "died" in doomed.result().error and sound.result().error == ""
    alone.close()


RANK = """
import sys
import convolt
from convolt.runtime import compile_programs, pool

assert __name__ == "__main__" and "torch" not in sys.modules
build = pool._Worker.build
pool._Worker.build = lambda *job: print("built") or build(*job)
specs = [convolt.Spec((1, 2, 8, 8), dtype) for dtype in ("float16", "bfloat16", "float32")]
programs = [convolt.plan(convolt.im2col, spec, 3, target="sm_80").program for spec in specs]
compile_programs(programs)
assert all(pool.cache_file(program.schedule.steps[0], 80).exists() for program in programs)
"""


def test_ranks_share_the_work_and_no_worker_runs_the_script(cold, tmp_path):
    (script := tmp_path / "train.py").write_text(RANK)
    ranks = [subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert "".join(rank.communicate(timeout=120)[0] for rank in ranks).count("built") == 3  # lines may interleave
    assert [rank.returncode for rank in ranks] == [0, 0]


def test_a_cold_cache_gains_the_backward_kernels_and_a_warm_one_starts_nothing(cold, monkeypatch):
    monkeypatch.setattr(compiler, "COLD_SECONDS", 0)
    monkeypatch.setattr(compiler, "_cold_until", 0)
    x, w = Spec((2, 16, 8, 8), "float16"), Spec((16, 16, 1, 1), "float16")
    call = ConvCall.parse("conv2d", 2, False)
    forward = Program(call, (x, w, None, None, None), Options(), "sm_80")
    call = call._replace(wanted=("input", "weight"))
    backward = Program(call, (x, w, x, None, None), Options(), "sm_80").schedule.steps

    assert compiler.is_cold(backward, 80)
    ahead.compile_backward(forward, call.wanted)
    assert not wait(cold.futures.values(), 120).not_done
    assert not compiler.is_cold(backward, 80)

    forward.backend.source(forward.schedule.steps, forward.device)
    monkeypatch.setattr(ahead, "Program", None)
    ahead.compile_backward(forward, call.wanted)


@pytest.mark.parametrize(("size", "training", "expected"), [(11, True, [["weight", "bias"]]), (13, False, [])])
def test_enable_names_the_gradients_to_come(size, training, expected, monkeypatch):
    asked = []
    monkeypatch.setattr(ahead, "compile_backward", lambda _, wanted: asked.append(wanted))
    x, w, bias = normal(1, 3, size, 5), normal(7, 3, 2, 2, grad=True), normal(7, grad=True)
    with convolt.torch.enable(), torch.set_grad_enabled(training):
        F.conv2d(x, w, bias)
        F.conv2d(x, w, bias)
    assert asked == expected
