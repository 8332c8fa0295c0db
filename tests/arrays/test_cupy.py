"""CuPy arrays. These need CuPy and a CUDA GPU."""

import subprocess
import sys

import numpy as np
import pytest
from support import random
from support.checking import operands

import convolt
from convolt import reference

cupy = pytest.importorskip("cupy")


def assert_right(got, function, *arrays, **arguments):
    call, _, arrays = operands(function, *arrays, **arguments)
    (expected,), (tolerance,) = reference.evaluate(call, arrays), reference.tolerances(call, arrays, got.dtype.name)
    assert isinstance(got, cupy.ndarray)
    assert got.shape == expected.shape
    assert (reference.misfit(got.get(), expected, tolerance) <= 1).all()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("last", [False, True])
def test_results_come_back_in_kind(dtype, last):
    x, w, b = (random(shape, dtype) for shape in ((2, 16, 13, 12), (32, 16, 3, 3), (32,)))
    on_device = cupy.asarray(x.transpose(0, 2, 3, 1).copy()).transpose(0, 3, 1, 2) if last else cupy.asarray(x)
    got = convolt.conv2d(on_device, cupy.asarray(w), cupy.asarray(b), padding=1, activation="relu")
    assert_right(got, convolt.conv2d, x, w, b, padding=1, activation="relu")
    assert (got.strides[1] == got.itemsize) == last


def test_views_and_empty_batches():
    x, w = random((3, 4, 9, 11)), random((5, 4, 2, 2))
    for cut in np.s_[::-1, :, 1:, ::2], np.s_[:0]:
        assert_right(convolt.conv2d(cupy.asarray(x)[cut], cupy.asarray(w)), convolt.conv2d, x[cut], w)


def test_a_plan_runs_in_the_caller_s_memory():
    a, b = random((40, 24)), random((24, 56))
    plan, out = convolt.plan(convolt.gemm, cupy.asarray(a), cupy.asarray(b)), cupy.full((40, 56), np.nan, "float32")
    assert plan.bind(cupy.asarray(b))(cupy.asarray(a), out=out) is out
    assert_right(out, convolt.gemm, a, b)


def test_calls_follow_the_current_stream():
    """A capture fails, or records nothing, if a kernel goes to any other stream."""
    x, w = random((2, 16, 13, 12)), random((32, 16, 3, 3))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        arrays = cupy.zeros(x.shape, "float32"), cupy.asarray(w)
        plan = convolt.plan(convolt.conv2d, *arrays)
        memory = {"out": plan(*arrays), "workspace": cupy.empty(plan.workspace_bytes + 16, "uint8")}
        plan(*arrays, **memory)
        stream.begin_capture()
        plan(*arrays, **memory)
        graph = stream.end_capture()
        arrays[0].set(x)
        graph.launch(stream)
        assert_right(memory["out"], convolt.conv2d, x, w)


def test_the_check_before_first_use_leaves_a_blocking_stream_in_capture(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVOLT_FIRST_USE_CHECK", "1")
    monkeypatch.setenv("CONVOLT_CACHE", str(tmp_path))
    x, w = random((2, 16, 13, 11)), random((32, 16, 3, 3))
    with cupy.cuda.Stream() as stream:
        arrays = cupy.asarray(x), cupy.asarray(w)
        plan = convolt.plan(convolt.conv2d, *arrays)
        out, workspace = cupy.zeros(plan.output_shape, "float32"), cupy.empty(plan.workspace_bytes + 16, "uint8")
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        plan(*arrays, out=out, workspace=workspace)
        stream.end_capture().launch(stream)
        assert_right(out, convolt.conv2d, x, w)
    assert [path.read_text() for path in tmp_path.rglob("*.verdict")] == ["\n"]


def test_mixed_libraries_are_refused():
    with pytest.raises(convolt.ArgumentTypeError, match="same kind of array"):
        convolt.conv1d(cupy.ones((1, 1, 4), "float32"), np.ones((1, 1, 2), "float32"))


def test_torch_is_never_imported():
    script = """
import sys, cupy, convolt
x, w = cupy.ones((2, 64, 9, 8), "float16"), cupy.ones((64, 64, 3, 3), "float16")
assert (convolt.conv2d(x, w) == 576).all()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
