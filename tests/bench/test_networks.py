"""Whole networks: the zoo, the steps, the workers that take turns, and the report."""

import importlib.util
import math
import os
import time
from functools import partial

import pytest
import torch
from support import bench_jobs
from support.commands import convolt_says
from support.sites import GPU

from convolt.bench.networks import scores, worker, zoo
from convolt.bench.networks.rows import TABLE, NetworkRow
from convolt.bench.networks.steps import Settings, Step
from convolt.bench.networks.survey import Survey, Trial
from convolt.cli import bench_models

PLACE = "cuda" if GPU else "cpu"
TINY = zoo.Job("tiny", "torch", bench_jobs.tiny, "train", "bfloat16", (2, 8, 12, 12), (2, 8, 12, 12))


@pytest.mark.parametrize("job", zoo.JOBS.values(), ids=zoo.JOBS)
def test_each_network_takes_its_inputs(job):
    if not os.environ.get("CONVOLT_TEST_ZOO") or importlib.util.find_spec(job.package) is None:
        pytest.skip("set CONVOLT_TEST_ZOO=1, with the bench extra installed")
    step = Step(job, "eager", "last", Settings("cpu"))
    outputs = step()
    assert all(output.isfinite().all() and output.any() for output in outputs)
    assert any(parameter.grad is not None for parameter in step.parameters) == (job.use == "train")


def test_an_autoencoder_is_compiled_where_it_is_called():
    job = TINY._replace(build=bench_jobs.Autoencoder, use="decode")
    step = Step(job, "compile", "last", Settings(PLACE))
    with step.context(), torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="ecompile"):
        step()


def test_modes_and_layouts_are_chosen(monkeypatch):
    monkeypatch.setattr(bench_models, "require", lambda *_: None)

    def chosen(names, modes=(), layouts=(), reusing=False):
        return {f"{t.mode}.{t.layout}" for t in bench_models.chosen(None, names, modes, layouts, reusing)}

    theirs = {"eager.first", "eager.last", "compile.first", "compile.last"}
    assert chosen(["resnet50"]) == theirs | {"enable.first", "fuse.first", "enable+compile.first"}
    assert chosen(["flux"], ["frozen"]) == theirs | {"frozen.first"}
    assert chosen(["dac"], ["fuse"]) == {"eager.first", "compile.first", "fuse.first"}
    assert chosen(["regnet"], ["fuse"], ["first", "last"], reusing=True) == {"fuse.first", "fuse.last"}


def test_networks_are_measured_written_and_resumed(tmp_path, monkeypatch):
    monkeypatch.setitem(bench_models.LISTS, "main", [TINY])
    table, chart = tmp_path / "rows.csv", tmp_path / "chart.svg"
    command = "bench", "--models", "--dtype", "bf16", "--csv", table, "--layout", "last", "--workers", 3
    convolt_says(*command, "--mode", "eager")
    before = table.read_bytes()
    output = convolt_says(*command, "--mode", "Eager,enable", "--resume", "--plot", chart)
    eager, ours = TABLE.read(table)
    assert table.read_bytes().startswith(before) and chart.stat().st_size
    assert "torch.compile has no time for tiny" in output and "1 trials" in output
    for row in eager, ours:
        assert 1e-4 < row.distance < 2e-2 and 1e-4 < row.grad_distance < 0.2 and row.ms > 0 and row.first_call_s > 0
        assert (row.gpu_ms is not None and row.peak_gib is not None and bool(row.kernels)) == GPU


def test_a_failure_or_a_hang_costs_only_its_row():
    jobs = [TINY._replace(name=name, build=partial(bench_jobs.tiny, name)) for name in ("raise", "hang", "nan")]
    survey = Survey(Settings(PLACE), workers=6)
    found = {}
    for row in survey.rows([Trial(job, "eager") for job in jobs[::2]]):
        found[row.model] = row.status, row.note
    survey.timeout = 1
    found |= {row.model: (row.status, row.note) for row in survey.rows([Trial(jobs[1], "eager")])}
    assert found == {
        "raise": ("failed", "in build: ValueError: no such network"),
        "nan": ("wrong", "a result is NaN or infinite"),
        "hang": ("timeout", "in build: passed 1 s"),
    }
    assert not survey.live


def test_other_workers_are_paused_during_a_turn():
    import psutil

    survey = Survey(Settings("cpu"))
    with survey._worker() as timed, survey._worker() as other:
        mine, theirs = (psutil.Process(process.call(os.getpid)) for process in (timed, other))
        with survey._alone(timed):
            while theirs.status() != psutil.STATUS_STOPPED:
                time.sleep(0.01)
            assert timed.call(os.getpid, timeout=60) == mine.pid
        assert other.call(os.getpid, timeout=60) == theirs.pid


def test_overlapping_kernels_count_once():
    assert worker.covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


def test_ratios_are_over_pytorchs_best_by_each_clock_and_leave_out_wrong_rows():
    def row(mode, layout, ms, gpu_ms, distance=0.01):
        return NetworkRow("a", mode, layout, ms, gpu_ms, distance=distance, reference="float32")

    theirs = [row("eager", "first", 90, 80), row("eager", "last", 40, 39), row("compile", "first", 50, 30)]
    rows = scores.judged([*theirs, row("fuse", "first", 20, 10), row("enable", "first", 1, 1, 0.2)])
    assert [r.status for r in rows[3:]] == ["ok", "wrong"]
    assert scores.ratio(rows, ["fuse", "enable"]) == 2 and math.isclose(scores.ratio(rows, ["fuse"], "gpu_ms"), 3)


def test_a_file_of_the_first_release_is_shown(tmp_path):
    (path := tmp_path / "models.csv").write_text(
        "model,mode,layout,ms,speed-up,peak GiB,output differs by\n"
        "video.infer,eager,first,213.23,0.93x,3.80,0.0e+00\n"
        "video.infer,eager,last,198.60,1.00x,3.37,1.6e-02\n"
        "video.infer,stream,last,133.70,1.49x,-,2.3e-02\n"
    )
    output = convolt_says("bench", "--show", path, "--chart", tmp_path / "chart.png")
    assert all(text in output for text in ("stream", "133.70", "1.49x", "3.37", "2.3e-02", "from eager PyTorch's"))
