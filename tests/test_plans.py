"""`plan` and `options`."""

import copy
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from support import random
from support.checking import operands
from support.sites import GPU

import convolt
from convolt import Spec, plans, reference, settings
from convolt.backends.cuda.device import TYPICAL

X, W, BIAS = random((2, 4, 9, 8)), random((6, 4, 3, 3)), random((6,))


def assert_right(got, function, *args, **arguments):
    call, _, arrays = operands(function, *args, **arguments)
    got = got.cpu().numpy() if isinstance(got, torch.Tensor) else got
    (expected,), (tolerance,) = reference.evaluate(call, arrays), reference.tolerances(call, arrays, got.dtype.name)
    assert got.shape == expected.shape and reference.misfit(got, expected, tolerance).max() <= 1


@pytest.fixture(params=["numpy", "torch"])
def array(request):
    """Turns a NumPy array into a fresh one of each kind; torch's are on the GPU if there is one."""
    with convolt.options(precision="full"):
        yield np.copy if request.param == "numpy" else lambda a: torch.tensor(a, device="cuda" if GPU else "cpu")


def explicit_plan(*arrays):
    with convolt.options(algorithm="im2col"):
        return convolt.plan(convolt.conv2d, *arrays, padding=1)


def test_a_plan_describes_the_call():
    x, w = Spec((8, 64, 56, 56), "bfloat16", channels_last=True), Spec((128, 64, 3, 3), torch.bfloat16)
    plan = convolt.plan(convolt.conv2d, x, w, stride=2, padding=1, target=" SM_90 ")
    assert plan.output_shape == (8, 128, 28, 28)
    assert plan.flops == 2 * 8 * 128 * 28 * 28 * 64 * 9
    assert plan.bytes == x.nbytes + w.nbytes + 2 * 8 * 128 * 28 * 28
    assert plan.tiles and plan.category
    for fact in "conv2d on sm_90", plan.algorithm, "(8, 128, 28, 28)", f"{plan.workspace_bytes} bytes", "step 1":
        assert fact in str(plan)


@pytest.mark.parametrize("sm", TYPICAL)
def test_ptx_for_every_target(sm):
    x, w = (Spec(shape, "float16", channels_last=True) for shape in [(8, 64, 32, 32), (64, 64, 3, 3)])
    text = convolt.plan(convolt.conv2d, x, w, padding=1, target=f"sm_{sm}").ptx()
    assert f".target sm_{sm}" in text and ("mma" in text or sm == 75)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (convolt.grad.conv2d_input, (X.shape, W, Spec((2, 6, 7, 6)))),
        (convolt.grad.conv2d_weight, (X, W.shape, Spec((2, 6, 7, 6)))),
        (convolt.im2col, (X, 3)),
        (convolt.col2im, (Spec((2, 36, 42)), (9, 8), 3)),
    ],
)
def test_ptx_for_every_kind_of_function(function, args):
    assert ".entry" in convolt.plan(function, *args, target="sm_80").ptx()


def test_a_plan_runs_into_the_callers_memory(array):
    x, w, bias = map(array, (X, W, BIAS))
    plan = explicit_plan(x, w, bias)
    assert_right(plan(x, w, bias), convolt.conv2d, X, W, BIAS, padding=1)
    room = array(np.full((2, 8, 9, 8), np.nan, "float32"))
    out, workspace = room[:, 1:7], array(np.zeros(plan.workspace_bytes + 64, "uint8"))
    assert plan(x, w, bias, out=out, workspace=workspace) is out
    assert_right(out, convolt.conv2d, X, W, BIAS, padding=1)
    assert (room[:, ::7] != room[:, ::7]).all()
    assert workspace[: plan.workspace_bytes].any() and not workspace[plan.workspace_bytes :].any()


def test_a_plan_made_from_specs_takes_any_layout():
    plan = convolt.plan(convolt.conv2d, Spec(X.shape), Spec(W.shape))
    for layout in "first", "last", "gaps":
        assert_right(plan(random(X.shape, layout=layout), W), convolt.conv2d, X, W)


def test_a_plan_refuses_what_it_was_not_made_for_and_writes_nothing():
    plan, out = explicit_plan(X, W), np.zeros((2, 6, 9, 8), "float32")
    needed, shared = plan.workspace_bytes, np.zeros(plan.workspace_bytes + out.nbytes, "uint8")
    inside = shared[: out.nbytes].view("float32")
    refusals = {
        f"workspace has {needed - 1} bytes, the plan needs {needed}": lambda: plan(
            X, W, workspace=shared[: needed - 1]
        ),
        "workspace must be contiguous and 16-byte aligned": lambda: plan(X, W, out=out, workspace=shared[1:]),
        "workspace overlaps out": lambda: plan(X, W, out=inside.reshape(out.shape), workspace=shared),
        "out overlaps input": lambda: plan(inside[: X.size].reshape(X.shape), W, out=inside.reshape(out.shape)),
        "out has shape": lambda: plan(X, W, out=out[:1]),
        "out has type float64": lambda: plan(X, W, out=out.astype("float64")),
        "out must be writable": lambda: plan(X, W, out=np.broadcast_to(out[:1], out.shape)),
        "out must be the same kind of array": lambda: plan(X, W, out=torch.from_numpy(out)),
        "input has shape": lambda: plan(X[:1], W, out=out),
        "weight has type float16": lambda: plan(X, W.astype("float16"), out=out),
        "the plan takes input, weight, got 3 arrays": lambda: plan(X, W, BIAS, out=out),
        "made without a bias": lambda: plan.bind(W, BIAS),
        "weight has shape": lambda: plan.bind(W[:2]),
        "no weight to bind": lambda: convolt.plan(convolt.im2col, X, 3).bind(W),
        "the plan is for sm_80": lambda: convolt.plan(convolt.conv2d, X, W, target="sm_80")(X, W),
    }
    for message, call in refusals.items():
        with pytest.raises(convolt.Error, match=message):
            call()
    assert not out.any() and not shared.any()


@pytest.mark.parametrize("algorithm", [None, "im2col"])
def test_bind_holds_the_weight_and_bias(array, algorithm):
    w, bias = array(W.repeat(2, 3))[..., ::2], array(BIAS)
    with convolt.options(algorithm=algorithm):
        bound = convolt.plan(convolt.conv2d, array(X), w, bias, activation="relu").bind(w, bias)
    for seed in range(2):
        x = random(X.shape, seed=seed)
        assert_right(bound(array(x)), convolt.conv2d, x, W, BIAS, activation="relu")


@pytest.mark.parametrize("algorithm", [None, "im2col"])
def test_bind_keeps_a_copy(array, algorithm):
    w, bias = array(W), array(BIAS)
    with convolt.options(algorithm=algorithm):
        bound = convolt.plan(convolt.conv2d, array(X), w, bias).bind(w, bias)
    for _ in range(2):
        w *= 2
        bias += 1
        assert_right(bound(array(X)), convolt.conv2d, X, W, BIAS)


@pytest.mark.parametrize("written", ["out", "workspace"])
def test_autograd_learns_that_a_plan_overwrote_a_tensor(written):
    x, w = torch.tensor(X), torch.tensor(W)
    plan = explicit_plan(x, w)
    saved = torch.ones(plan.output_shape if written == "out" else plan.workspace_bytes)
    loss = (saved * torch.ones((), requires_grad=True)).sum()
    plan(x, w, **{written: saved})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert_right(plan(x, w, **{written: saved.clone()}), convolt.conv2d, X, W, padding=1)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda plan: pickle.loads(pickle.dumps(plan))])
def test_a_used_plan_can_be_copied_and_pickled(array, copied):
    bound = explicit_plan(array(X), array(W)).bind(array(W))
    bound(array(X))
    assert copied(bound).algorithm == "im2col"
    assert_right(copied(bound)(array(X)), convolt.conv2d, X, W, padding=1)
    described = convolt.plan(convolt.conv2d, Spec(X.shape), Spec(W.shape), target="sm_80")
    assert str(copied(described)) == str(described)


def test_a_plan_keeps_few_layouts():
    bound = convolt.plan(convolt.conv2d, X, W).bind(W)
    for gap in range(plans.MOST_LAYOUTS + 3):
        x = np.pad(X, [(0, 0)] * 3 + [(0, gap)])[..., : X.shape[-1]]
        assert_right(bound(x), convolt.conv2d, X, W)
    assert len(bound._loaded) == plans.MOST_LAYOUTS


@pytest.mark.skipif(not GPU, reason="needs a CUDA GPU")
def test_packed_weights_that_a_graph_reads_are_kept():
    x, w = (torch.tensor(random(shape, "float16"), device="cuda") for shape in [(2, 64, 32, 32), (64, 64, 3, 3)])
    bound, graph = convolt.plan(convolt.conv2d, x, w).bind(w), torch.cuda.CUDAGraph()
    expected = bound(x)
    with torch.cuda.graph(graph):
        y = bound(x)
    bound._loaded.clear()
    _overwrites = [torch.full_like(w, torch.nan) for _ in range(64)]
    graph.replay()
    assert torch.equal(y, expected)


def test_bind_holds_the_b_of_a_gemm(array):
    a, b, c = random((5, 7)), random((7, 9)), random((5, 9))
    bound = convolt.plan(convolt.gemm, array(a), array(b), array(c), beta=2).bind(array(b))
    assert_right(bound(array(a), array(c)), convolt.gemm, a, b, c, beta=2)


def test_a_weight_changed_between_calls_is_read_again(array):
    x, w = array(X), array(W)
    convolt.conv2d(x, w)
    w *= 2
    assert_right(convolt.conv2d(x, w), convolt.conv2d, X, 2 * W)


def test_tuning_times_the_candidates_once(array, monkeypatch, tmp_path):
    monkeypatch.setattr(convolt.runtime.choices, "cache_folder", lambda: tmp_path)
    x, w, timings = array(X), array(W), []
    backend = convolt.plan(convolt.conv2d, x, w).program.backend
    timer = backend.seconds
    monkeypatch.setattr(backend, "seconds", lambda *args: timings.append(timer(*args)) or timings[-1])
    with convolt.options(tune=True):
        first, timed = convolt.conv2d(x, w), len(timings)
        assert (convolt.conv2d(x, w) == first).all()
    assert len(timings) == timed > 0
    assert_right(first, convolt.conv2d, X, W)


def test_options_nest_and_stay_in_their_thread():
    seen = []
    with convolt.options(algorithm=" Im2Col ", threads=1):
        with convolt.options(workspace_limit=5000):
            plan = convolt.plan(convolt.conv2d, X, W)
            assert plan.algorithm == "im2col" and plan.workspace_bytes <= 5000
        assert convolt.plan(convolt.conv2d, X, W).workspace_bytes > 5000
        with convolt.options(algorithm=None):
            assert convolt.plan(convolt.conv2d, X, W).algorithm != "im2col"
            thread = threading.Thread(target=lambda: seen.append(settings.current()))
            thread.start()
            thread.join()
    assert seen == [settings.current()] == [settings.Options()]


@pytest.mark.parametrize(("x_layout", "w_layout"), [("first", "first"), ("last", "first"), ("first", "last")])
def test_the_result_is_channels_last_if_an_operand_is(x_layout, w_layout):
    y = convolt.conv2d(random(X.shape, layout=x_layout), random(W.shape, layout=w_layout))
    assert (y.transpose(0, 2, 3, 1) if "last" in (x_layout, w_layout) else y).flags.c_contiguous


def test_importing_convolt_loads_no_framework_and_no_compiler():
    script = "import sys, convolt; print(sorted({'torch', 'triton', 'llvmlite', 'wgpu', 'jax'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
