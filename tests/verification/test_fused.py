"""The check of passes and fused epilogues accepts right kernels and finds wrong ones, and fused graphs obey it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import simulator
from support.fusing import DEVICE, Net, assert_fuses_alike, simulated
from support.tensors import GPU
from torch import nn
from torch.nn import functional as F

import convolt
from convolt import Spec
from convolt.backends import backend
from convolt.graph import tasks
from convolt.graph.executable import Executable
from convolt.planning import Planner
from convolt.problem import Conv, ConvCall, Gemm
from convolt.problem.expression import ELEMENTWISE, Expression, Op
from convolt.problem.passes import ConvPass, Pass
from convolt.runtime import pool
from convolt.settings import Options
from convolt.torch.graph import region, translation
from convolt.verification import fused, graphs, intervals, stand_ins, verdicts
from convolt.verification.buffers import WrongResult
from convolt.verification.fused_tasks import RECIPES, FusedCall
from convolt.verification.intervals import Interval

CUDA = backend("cuda")


class Simulated:
    load = staticmethod(simulator.load)

    def unverified(self, gpu):
        return True


def site_of(sm):
    if GPU:
        return SimpleNamespace(backend=CUDA, device=CUDA.device("cuda:0", None, None))
    return SimpleNamespace(backend=Simulated(), device=simulated(sm).device)


def problem_of(name, pooled=True, kept=False, shape=(2, 16, 6, 8), dtype="bfloat16"):
    wanted, weight = RECIPES[name].wanted, (shape[1], shape[1], 3, 3)
    call = ConvCall.parse("conv2d", 2, False, padding=1)
    call = call._replace(wanted=(wanted,), input_shape=shape, weight_shape=weight, channels_last=True)
    x, w = (Spec(size, dtype, channels_last=True) for size in (shape, weight))
    specs = (x, w, None, None, None) if wanted == "output" else (None, w, x, None, None)
    return FusedCall(name, call, pooled, kept).resolve(specs).problem


def schedules_of(site, problem, forced=None):
    return Planner(site.device, CUDA.ALGORITHMS, 2**30, forced).candidates(problem)


def altered(problem, change):
    """With `change` applied to its pass."""
    return change(problem) if isinstance(problem, Pass) else problem._replace(after=change(problem.after))


def off_by_a_little(after):
    """Its last result is 2% too large."""
    (ops, results), n = after.expression, len(after.expression.ops)
    ops = (*ops, Op("constant", (), "1.02"), Op("mul", (results[-1], n)))
    return after._replace(expression=Expression(ops, (*results[:-1], n + 1)))


@pytest.mark.parametrize("name", RECIPES)
def test_right_passes_pass_and_nearly_right_ones_fail(name):
    site, problem = site_of(80), problem_of(name, pooled=len(name) % 2 == 0)
    for schedule in schedules_of(site, problem):
        fused.verify(site, problem, schedule.steps)
    with pytest.raises(WrongResult, match=r"elements of .* are wrong"):
        fused.verify(site, problem, schedules_of(site, altered(problem, off_by_a_little))[0].steps)


@pytest.mark.skipif(GPU and torch.cuda.get_device_capability() != (9, 0), reason="sm_90's epilogues")
@pytest.mark.parametrize("name", ["statistics", "norm gradient", "snake and statistics"])
def test_sums_and_statistics_in_an_epilogue(name):
    site, problem = site_of(90), problem_of(name, shape=(2, 32, 8, 8))
    steps = next(s for s in schedules_of(site, problem, "halo") if "the epilogue does" in s.why).steps
    fused.verify(site, problem, steps)
    with pytest.raises(WrongResult, match=r"elements of (mean|rstd|sums 1) are wrong"):
        fused.verify(site, altered(problem, off_by_a_little), steps)


def test_a_result_that_is_kept_must_be_written():
    site, problem = site_of(80), problem_of("activation")
    steps = next(s for s in schedules_of(site, problem) if "the epilogue does" in s.why).steps
    with pytest.raises(WrongResult, match="unwritten"):
        fused.verify(site, problem._replace(kept=True), steps)


def test_a_jump_is_tolerated_only_next_to_its_threshold():
    ops = Op("operand", (), 0), Op("constant", (), "1.0"), Op("gt", (0, 1)), Op("neg", (0,)), Op("where", (2, 0, 3))
    x = Interval.around(np.array([0.5, 1.0, 1.5]), 0.001)
    (bounds,) = intervals.evaluate(Expression(ops, (4,)), [4], lambda op, inputs: x)
    assert bounds.excludes(x.middle).tolist() == [True, False, False]
    assert bounds.excludes(-x.middle).tolist() == [False, False, True]


def test_every_elementwise_step_has_a_bound():
    assert {*intervals._STEPS, "round"} == ELEMENTWISE


def test_a_large_layer_is_checked_on_a_small_one_with_its_kernels():
    problem = tasks.canonical(problem_of("activation", shape=(64, 64, 56, 56)))[0]
    case = graphs.Case(problem, *tasks._schedule(problem, CUDA.described("sm_90"), Options()))
    found = list(graphs.stand_ins(case, case.kernels, case.kernels))
    assert frozenset().union(*(small.kernels for small in found)) == case.kernels
    assert all(small.problem.bytes < problem.bytes / 8 for small in found)


@pytest.fixture
def checked(compiled, monkeypatch, tmp_path):
    """The problems that are checked, as they are."""
    monkeypatch.setenv("CONVOLT_FIRST_USE_CHECK", "1")
    monkeypatch.setattr(verdicts, "cache_folder", lambda: tmp_path)
    (tmp_path / "cuda").mkdir()
    if not GPU:
        target = simulated(80)._replace(backend=Simulated())
        monkeypatch.setattr(region, "target_for", lambda device: target)
        monkeypatch.setattr(pool, "shared", lambda: SimpleNamespace(submit=lambda *_: None, fault=lambda *_: ""))
    found, verify = [], fused.verify
    monkeypatch.setattr(
        fused, "verify", lambda site, problem, steps: found.append(problem) or verify(site, problem, steps)
    )
    return found


def block():
    def forward(net, x):
        return F.max_pool2d(F.silu(net.norm(net.conv(x))), 2)

    return Net(forward, conv=nn.Conv2d(8, 8, 3, padding=1, bias=False), norm=nn.BatchNorm2d(8))


@pytest.fixture
def launched(monkeypatch):
    """The steps of every graph that is loaded."""
    launched, load = [], Executable.__init__

    def noting(self, tasks, *rest):
        launched.extend(step for task in tasks for step in task.steps)
        load(self, tasks, *rest)

    monkeypatch.setattr(Executable, "__init__", noting)
    return launched


def failing(monkeypatch, error, when):
    verify = fused.verify

    def judge(site, problem, steps):
        if when(problem, steps):
            raise error
        verify(site, problem, steps)

    monkeypatch.setattr(fused, "verify", judge)


@pytest.mark.filterwarnings("error:convolt")
def test_each_kernel_of_a_graph_is_checked_once(checked, launched, monkeypatch):
    assert_fuses_alike(block(), (2, 8, 6, 6))
    gpu = region.target_for(torch.empty(0, device=DEVICE).device).device
    assert {verdicts.find(gpu, {kernel}) for kernel in verdicts.kernels_of(launched, gpu)} == {""}
    assert {Pass, ConvPass, Conv} <= set(map(type, checked))

    checked.clear()
    monkeypatch.setattr(verdicts, "_known", {})  # a later process reads them from the cache
    convolt.torch.fuse(block().to(DEVICE))(torch.randn(2, 8, 6, 6, device=DEVICE, requires_grad=True))
    assert not checked


@pytest.mark.filterwarnings("error:convolt")
def test_a_filter_transform_is_checked_with_its_convolution(checked, launched):
    net = Net(lambda net, x: F.normalize(net.conv(x), dim=1).sum(2), conv=torch.nn.Conv1d(16, 16, 3))
    options = {"precision": "fastest", "algorithm": "winograd", "frozen": True}
    assert_fuses_alike(net, (2, 16, 14), backward=False, tolerance=1e-2, **options)
    gpu = region.target_for(torch.empty(0, device=DEVICE).device).device
    assert "winograd_filter" in {step.kernel.__name__ for step in launched}
    assert {verdicts.find(gpu, {kernel}) for kernel in verdicts.kernels_of(launched, gpu)} == {""}


@pytest.mark.filterwarnings("error:convolt")
def test_the_products_of_attention_are_checked_at_a_smaller_size(checked, monkeypatch):
    def forward(net, x):
        tokens = net.conv(x).transpose(1, 2)
        return F.scaled_dot_product_attention(tokens, tokens, tokens)

    monkeypatch.setattr(translation, "WIDEST_FLASH_HEAD", 8)
    monkeypatch.setattr(stand_ins, "SMALL", 4096)
    assert_fuses_alike(Net(forward, conv=nn.Conv1d(4, 16, 1)), (1, 4, 80), backward=False)
    products = [problem for problem in checked if isinstance(problem, Gemm)]
    assert products and all(gemm.result.size < 80 * 80 for gemm in products)


def test_a_schedule_that_fails_is_replaced(checked, compiled, monkeypatch):
    wrong = set()

    def first_convolution(problem, steps):
        if isinstance(problem, ConvPass) and not wrong:
            wrong.add(id(steps))
            return True

    failing(monkeypatch, WrongResult("a test's"), first_convolution)
    with pytest.warns(RuntimeWarning, match="failed its check .*a test's.* the next candidate"):
        assert_fuses_alike(block(), (2, 8, 6, 6), backward=False)
    assert compiled and sum(isinstance(problem, ConvPass) for problem in checked)


@pytest.mark.parametrize(
    ("error", "why"), [(WrongResult("a test's"), "nothing else serves"), (MemoryError(), "no memory")]
)
def test_a_region_that_cannot_pass_runs_unfused(checked, compiled, monkeypatch, error, why):
    failing(monkeypatch, error, lambda problem, steps: isinstance(problem, Pass))
    monkeypatch.setattr(convolt.runtime.Program, "checker", lambda program, insist: None)
    with pytest.warns(UserWarning, match=f"runs unfused .*{why}"):
        assert_fuses_alike(block(), (2, 8, 6, 6), backward=False)
    assert not compiled


def test_a_gradient_whose_layout_fails_is_copied(checked, monkeypatch):
    model = convolt.torch.fuse(block().to(DEVICE))
    x = torch.randn(2, 8, 6, 6, device=DEVICE, requires_grad=True)
    y = model(x)
    (expected,) = torch.autograd.grad(y, x, torch.ones_like(y), retain_graph=True)
    failing(monkeypatch, MemoryError(), lambda problem, steps: True)
    with pytest.warns(UserWarning, match="gradients are copied"):
        y.sum().backward()
    assert torch.equal(x.grad, expected)
