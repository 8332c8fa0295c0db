"""The commands, as a user types them."""

import csv
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import convolt_says
from support.sites import GPU

import convolt

EXAMPLES = Path(__file__).parents[2] / "examples"
WITHOUT_EXTRAS = """
import runpy, sys

class Absent:
    def find_spec(name, path, target=None):
        if name in ("torch", "triton", "cuda", "matplotlib", "scipy", "wgpu", "jax", "cupy"):
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Absent)
runpy.run_module("convolt", None, "__main__")
"""


def test_the_demo_needs_only_the_base_install():
    done = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS, "demo"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "conv3d on cpu" in done.stdout and "check      right" in done.stdout


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_the_demo_runs_on_the_gpu():
    output = convolt_says("demo")
    assert "conv3d on sm_" in output and "check      right" in output


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("conv2d 8,64,56,56 32,64,3,3 --stride 2 --padding same", "-> (8, 32, 28, 28)"),
        ("Conv-Transpose1d 2x8x50 8x4x4 --stride 2 --pass DGRAD", "grad_output (2, 4, 102) -> (2, 8, 50)"),
        ("conv3d 1,8,9,9,9 8,8,3,3,3 --dtype BF16 --layout channels_last --target SM_80", "on sm_80, bfloat16"),
        ("gemm 64,32 16,32 --trans-b --candidates", "estimated us"),
        ("col2im 1,18,16 3 --output-size 6,6", "-> (1, 2, 6, 6)"),
        ("im2col 1,2,6,6 3 --target sm_80 --ptx", ".target sm_80"),
    ],
)
def test_plan(words, expected):
    assert expected in convolt_says("plan", *words.split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plan conv4d 1,1 1,1", "the function must be one of conv1d"),
        ("plan conv2d 1,3,8,8 4,5,3,3", "expects an input with 5 channels"),
        ("plan conv2d big 4,5,3,3", "input must be a sequence of sizes, got 'big'"),
        ("plan gemm 4,4 4,4 --stride 2", "gemm takes no --stride"),
        ("bench missing.jsonl", "cannot read missing.jsonl"),
        ("bench --family images", "matches none of image, volume"),
        ("bench --dtype int8", "dtype must be one of"),
        ("bench --algorithm fastest", "--algorithm must be one of"),
        ("bench --resume", "--resume needs --csv"),
        ("bench --models --pass fwd", "--pass does not apply"),
        ("check --target sm_90", "--target goes with --compile"),
        ("check --compile --target sm_91", "target must be one of"),
        ("run missing.py", "there is no file missing.py"),
        ("run some.module", "a module needs -m"),
        ("run --precision best -m json.tool", "precision"),
        ("run --algorithm fastest -m json.tool", "algorithm must be one of"),
        ("bench --models everything", "must be one of main, unseen, all"),
        ("bench my.jsonl --report new.md", "LIST does not apply"),
        ("bench --report .", "exists"),
    ],
)
def test_mistakes_get_one_line(words, message):
    output = convolt_says(*words.split(), status=2)
    assert message in output and output.count("\n") == 1


def test_bench_writes_resumes_and_reports(tmp_path):
    layers, table, chart = (tmp_path / name for name in ("my layers.jsonl", "rows.csv", "chart.svg"))
    layers.write_text(json.dumps({"family": "[/b] $x^$", "input": [2, 16, 12, 12], "weight": [16, 16, 3, 3]}))
    command = "bench", layers, "--csv", table, "--pass", "FWD"
    assert "All 1 rows are right" in convolt_says(*command, "--layout", "channels-last")
    first = table.read_text()
    assert "exists" in convolt_says(*command, status=2) and table.read_text() == first

    output = convolt_says(*command, "--resume", "--chart", chart)
    assert "All 2 rows are right" in output and "[/b] $x^$" in output and chart.stat().st_size
    assert table.read_text().startswith(first)
    last, first = csv.DictReader(table.read_text().splitlines())
    assert first["algorithm"] and first["tiles"]
    peer, ours = (min(float(row[side]) for row in (first, last)) for side in ("peer_us", "convolt_us"))
    assert f"best  {peer / ours:.2f}x" in convolt_says("bench", "--show", table)


def test_check_runs_on_this_device():
    output = convolt_says("check", "--one-tile", "--problems", 2, "--dtype", "fp16" if GPU else "fp32")
    assert f"convolt {convolt.__version__}" in output and "gemm" in output and "are right; 0 failed" in output


def test_check_compiles_and_holds_kernels_to_the_shared_memory(monkeypatch):
    from convolt.runtime import pool

    command = "check", "--compile", "--one-tile", "--target", "sm_80", "--problems", 2, "--dtype", "fp16"
    assert "schedules compile; 0 failed" in convolt_says(*command, "--algorithm", "gemm")
    monkeypatch.setattr(pool, "build", lambda launch, sm: pool.Built(shared=2**20))  # it reads cached kernels
    assert "needs 1048576 bytes of shared memory" in convolt_says(*command, "--algorithm", "gemm", status=1)


def test_the_example_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_unet3d.py", "--steps", "6", "--side", "16"])
    try:
        runpy.run_path(os.fspath(EXAMPLES / "train_unet3d.py"), run_name="__main__")
    finally:
        convolt.torch.disable()
    losses = [float(line.split()[3]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 6 and losses[-1] < losses[0]
