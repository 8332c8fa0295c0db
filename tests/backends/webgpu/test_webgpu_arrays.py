"""Ways in and out of the WebGPU back end: host arrays, arrays that stay on the device, and errors."""

import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import random

import convolt
from convolt import Spec

pytest.importorskip("wgpu")
X, W, B = random((2, 4, 9, 8)), random((6, 4, 3, 3)), random((6,))


@pytest.fixture
def webgpu():
    try:
        convolt.webgpu.adapter()
    except convolt.DeviceError as error:
        pytest.skip(str(error))
    return convolt.webgpu


@pytest.mark.parametrize("layout", ["first", "last", "gaps"])
def test_arrays_stay_on_the_device(webgpu, layout):
    x, w = webgpu.asarray(random(X.shape, layout=layout)), webgpu.asarray(W)
    y = convolt.conv_transpose2d(convolt.conv2d(x, w, activation="relu"), w)
    assert isinstance(y, webgpu.Array)
    with convolt.options(backend="webgpu"):
        expected = convolt.conv_transpose2d(convolt.conv2d(x.numpy(), W, activation="relu"), W)
    np.testing.assert_array_equal(x.numpy(), X)
    np.testing.assert_array_equal(y, expected)
    assert y.numpy().strides == expected.strides


@pytest.mark.parametrize("shape", [(), (3,), (0, 2)])
def test_odd_sizes_make_the_round_trip(webgpu, shape):
    values = np.asarray(random(shape, "float16"))
    np.testing.assert_array_equal(webgpu.asarray(values).numpy(), values, strict=True)


def test_freed_memory_is_reused_and_live_memory_is_not(webgpu):
    x, w = webgpu.asarray(X), webgpu.asarray(W)
    kept = convolt.conv2d(x, w)
    addresses = {convolt.conv2d(x, w).block.address for _ in range(5)}
    assert len(addresses) == 1
    assert kept.block.address not in addresses


def test_threads_get_their_own_results(webgpu):
    w = webgpu.asarray(W)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: convolt.conv2d(webgpu.asarray(X * 2**i), w).numpy() / 2**i, range(16)))
    assert all(np.array_equal(result, results[0]) for result in results)


def test_tuning_times_the_candidates(webgpu):
    x, w = webgpu.asarray(X), webgpu.asarray(W)
    with convolt.options(tune=True, algorithm="direct"):
        tuned = convolt.conv2d(x, w)
    np.testing.assert_allclose(tuned, convolt.conv2d(x, w), atol=1e-4)


def test_errors(webgpu):
    x, w = webgpu.asarray(X), webgpu.asarray(W)
    with pytest.raises(convolt.ArgumentTypeError, match="same kind of array"):
        convolt.conv2d(x, W)
    with pytest.raises(convolt.ArgumentError, match="host memory"), convolt.options(backend="cpu"):
        convolt.conv2d(x, w)
    with pytest.raises(convolt.ArgumentTypeError, match=r"\.numpy\(\)"):
        x[0]
    with pytest.raises(convolt.DeviceError, match="largest buffer"):
        webgpu.Array(Spec((2**31 - 1, 2**31 - 1)))


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_a_type_that_webgpu_lacks_is_named(dtype):
    with pytest.raises(convolt.ArgumentTypeError, match=f"conv2d: .*{dtype}.*float32 and float16"):
        convolt.plan(convolt.conv2d, Spec(X.shape, dtype), Spec(W.shape, dtype), target="webgpu")


def test_hardware_comes_before_software():
    from convolt.arrays.adapter import preferred

    kinds = ("CPU", "Vulkan"), ("DiscreteGPU", "OpenGL"), ("IntegratedGPU", "Vulkan"), ("DiscreteGPU", "Vulkan")
    adapters = [SimpleNamespace(info={"adapter_type": kind, "backend_type": api}) for kind, api in kinds]
    assert [adapters.index(preferred(adapters[:n])) for n in (1, 2, 3, 4)] == [0, 0, 2, 3]


def test_new_sizes_share_their_shaders():
    def text(batch, side, groups):
        specs = Spec((batch, 64, side, side)), Spec((64, 64 // groups, 3, 3))
        return convolt.plan(convolt.conv2d, *specs, padding=1, groups=groups, target="webgpu").ptx()

    for groups in 1, 64:
        assert text(32, 56, groups) == text(27, 72, groups)


@pytest.mark.skipif(sys.platform != "linux", reason="hides the Vulkan drivers")
def test_without_an_adapter_plans_work_and_calls_say_why_not(tmp_path):
    script = """
import numpy as np, convolt
x = np.ones((1, 2, 8), "float32")
assert "@compute" in convolt.plan(convolt.conv1d, x, x, target="webgpu").ptx()
with convolt.options(backend="webgpu"):
    convolt.conv1d(x, x)
"""
    environment = os.environ | dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), str(tmp_path / "none.json"))
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120)
    assert "DeviceError: the webgpu back end found no adapter" in done.stderr


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda array: pickle.loads(pickle.dumps(array))])
def test_copies_and_bound_weights_have_memory_of_their_own(webgpu, copied):
    values = random(W.shape, layout="last")
    x, w = webgpu.asarray(X), webgpu.asarray(values)
    twin, bound = copied(w), convolt.plan(convolt.conv2d, x, w).bind(w)
    w.block.write(0, np.zeros(w.nbytes, np.uint8))
    np.testing.assert_array_equal(twin.numpy(), values)
    np.testing.assert_allclose(copied(bound)(x).numpy(), convolt.conv2d(X, values), atol=1e-4)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_that_it_cannot_use_the_device(webgpu):
    script = """if True:
        import os, signal, numpy as np, convolt
        x = np.ones((1, 1, 4), "float32")
        kept = convolt.webgpu.asarray(x)
        def convolve():
            with convolt.options(backend="webgpu"):
                return convolt.conv1d(x, x).item()
        convolve()
        if os.fork() == 0:
            signal.alarm(30)
            for use in convolve, kept.numpy:
                try:
                    use()
                except convolt.DeviceError as error:
                    print("spawn" in str(error), flush=True)
            os._exit(0)
        print(os.wait()[1], convolve())
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True", "True", "0", "4.0"]


@pytest.mark.parametrize("before", ["pass", "import triton, wgpu; wgpu.gpu.enumerate_adapters_sync()"])
def test_triton_can_be_imported_beside_the_adapter(webgpu, before):
    pytest.importorskip("triton")
    script = f"{before}; import convolt; convolt.webgpu.adapter(); import triton"
    subprocess.run([sys.executable, "-c", script], check=True)
