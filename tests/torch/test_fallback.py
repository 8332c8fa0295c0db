"""`enable()` hands a layer to PyTorch where that is faster on an unmeasured GPU, or where ours cannot be checked."""

import io

import pytest
import torch
import torch.nn.functional as F
from rich.console import Console
from support.tensors import assert_near, needs_gpu, normal, widened, with_gradients

import convolt
from convolt import runtime
from convolt.backends import backend
from convolt.bench import measuring, tally
from convolt.bench.observer import Observer
from convolt.errors import UncheckedError
from convolt.runtime import Program, choices, tuning
from convolt.torch import fallback
from convolt.verification import first_use, spot_check, verdicts


@pytest.fixture(autouse=True)
def no_choices(monkeypatch, tmp_path):
    monkeypatch.setattr(choices, "cache_folder", lambda: tmp_path)
    runtime.programs.clear()
    yield
    runtime.programs.clear()


class Clock:
    """Makes the CPU an unmeasured device, on which one side is the faster."""

    def __init__(self, monkeypatch):
        self.timings, self.theirs, self.capturing = 0, 1.0, False
        monkeypatch.setattr(backend("cpu"), "unmeasured", lambda device: True, raising=False)
        monkeypatch.setattr(fallback.tensors, "capturing", lambda array: self.capturing)
        monkeypatch.setattr(backend("cpu"), "seconds", self.seconds)

    def seconds(self, run, device, stream):
        self.timings += 1
        return self.theirs if run.func is fallback.deterministic else 1.5


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def layer(x, w):
    return F.conv2d(x, w, padding=1)


def handed_back(size=12, device="cpu", dtype=torch.float32, tolerance=1e-5, **options):
    """Why each of a layer's two calls was. Its results must be right."""
    x, w = (normal(*shape, device=device, dtype=dtype, grad=True) for shape in ((2, 16, size, size), (16, 16, 3, 3)))
    seen = []
    with convolt.torch.enable(**options), convolt.torch.observe(seen.append):
        got = with_gradients(layer, x, w)
    assert_near(got, with_gradients(layer, widened(x), widened(w)), tolerance)
    return [call.handed_back for call in seen]


@pytest.mark.parametrize(("theirs", "why"), [(1.0, "faster"), (2.0, "")])
def test_the_faster_side_serves_its_class_in_later_runs_too(clock, theirs, why):
    clock.theirs = theirs
    assert handed_back() == [why, why]
    clock.theirs, timings = 3 - theirs, clock.timings
    runtime.programs.clear()
    assert handed_back() == handed_back(size=15) == [why, why] and clock.timings == timings
    assert handed_back(size=20) != [why, why]


def test_pytorch_is_deterministic_there_and_its_switches_are_put_back(clock, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    switches, deterministic = set(), fallback.deterministic

    def spied(program, original, arguments):
        def noted(*given):
            cudnn = torch.backends.cudnn
            switches.add(given[9:11] if len(given) == 13 else (cudnn.benchmark, cudnn.deterministic))
            return original(*given)

        return deterministic(program, noted, arguments)

    for module in fallback, convolt.torch.dropin:
        monkeypatch.setattr(module, "deterministic", spied)
    assert handed_back() == ["faster", "faster"] and switches == {(False, True)}
    assert torch.backends.cudnn.benchmark and not torch.backends.cudnn.deterministic


def test_nothing_is_timed_in_a_capture_or_under_a_workspace_limit(clock):
    assert handed_back(workspace_limit=2**20) == ["", ""]
    clock.capturing = True
    assert handed_back() == handed_back(tune=True) == ["", ""] and not clock.timings
    clock.capturing = False
    assert handed_back() == ["faster", "faster"]


def test_pytorch_does_not_stand_in_with_less_precision(clock, monkeypatch):
    monkeypatch.setattr(fallback.tensors, "precision", lambda like, gemm: "fast")
    assert handed_back(precision="full") == ["", ""] and not clock.timings


def test_a_layer_that_cannot_be_checked_goes_to_pytorch(monkeypatch):
    def refuse(program, insist):
        assert insist
        raise UncheckedError("no kernel passed")

    monkeypatch.setattr(backend("cpu"), "unverified", lambda device: True, raising=False)
    monkeypatch.setattr(Program, "checker", refuse)
    with pytest.warns(RuntimeWarning, match="no kernel passed; PyTorch's kernel runs instead"):
        assert handed_back() == ["unchecked", "unchecked"]


def test_the_report_says_what_was_handed_back(clock, tmp_path):
    with convolt.torch.observe(Observer(str(tmp_path))):
        handed_back()
    tally.show(console := Console(file=io.StringIO(), width=200), tally.read(tmp_path))
    assert console.file.getvalue().count("PyTorch (faster)") == 2
    assert "2 calls went to PyTorch" in console.file.getvalue()


def test_bench_measures_our_kernels_on_any_gpu(monkeypatch):
    gpu = backend("cuda").described("sm_89")._replace(ordinal=0, name="NVIDIA GeForce RTX 4090")
    h100, unmeasured = gpu._replace(name="NVIDIA H100 80GB HBM3"), backend("cuda").unmeasured
    monkeypatch.delenv("CONVOLT_MEASURED")
    assert unmeasured(gpu) and not unmeasured(h100)
    monkeypatch.setenv("CONVOLT_MEASURED", "0")
    assert unmeasured(h100)
    measuring.keep_our_kernels()
    assert not unmeasured(gpu)


@needs_gpu
@pytest.mark.parametrize("winner", [None, *choices.SIDES])
def test_an_unmeasured_gpu_repeats_its_choice(monkeypatch, tmp_path, winner):
    monkeypatch.setenv("CONVOLT_MEASURED", "0")
    fastest = tuning.fastest
    monkeypatch.setattr(tuning, "fastest", lambda *race: fastest(*race) and (winner or fastest(*race)))
    first = handed_back(device="cuda", dtype=torch.float16, tolerance=2**-8)
    saved = sorted(path.read_text() for path in tmp_path.glob("choices/*/*"))
    assert saved == sorted("pytorch" if why else "convolt" for why in first)
    assert len(saved) == 2 and (winner is None or saved == [winner] * 2)
    runtime.programs.clear()
    monkeypatch.setattr(tuning, "fastest", None)
    assert handed_back(device="cuda", dtype=torch.float16, tolerance=2**-8) == first


@needs_gpu
@pytest.mark.parametrize("tune", [False, True])
def test_a_capture_times_nothing(monkeypatch, tmp_path, tune):
    monkeypatch.setenv("CONVOLT_MEASURED", "0")
    x, w = (normal(*shape, device="cuda", dtype=torch.float16) for shape in ((2, 16, 12, 12), (16, 16, 3, 3)))
    with convolt.torch.enable(tune=tune), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x, w)
    y.fill_(torch.nan)
    graph.replay()
    assert_near([y], [layer(widened(x), widened(w))], 2**-10)
    assert not list(tmp_path.glob("choices/*/*"))


@needs_gpu
@pytest.mark.parametrize("error", [MemoryError, spot_check.WrongResult])
def test_a_gpu_whose_check_fails_keeps_pytorch(monkeypatch, tmp_path, error):
    def fail(program):
        raise error("a test's")

    monkeypatch.setenv("CONVOLT_FIRST_USE_CHECK", "1")
    monkeypatch.setattr(verdicts, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(first_use, "MOST_TRIES", 1)
    monkeypatch.setattr(spot_check, "verify", fail)
    with pytest.warns(RuntimeWarning, match="PyTorch's kernel runs instead"):
        assert handed_back(device="cuda", dtype=torch.float16, tolerance=2**-8) == ["unchecked", "unchecked"]
