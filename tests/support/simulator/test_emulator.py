"""The PTX emulator, against code that Triton generates and against kernels with planted mistakes."""

import math

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from convolt.arrays import numpy as host
from convolt.backends.cuda.common import ptx
from convolt.backends.cuda.device import described
from convolt.backends.cuda.jit import compiler
from convolt.backends.cuda.jit.launch import Launch, TensorMap, Windows, Written
from convolt.problem import View
from support import random
from support.simulator import ptx as emulator


class Arrays:
    """Views of host arrays, and launches on them."""

    def __init__(self):
        self.arrays = {}

    def __call__(self, array):
        view = View.of(f"array{len(self.arrays)}", host.spec(array))
        self.arrays[view.buffer] = array
        return view

    def run(self, launch, sm=90):
        slots = {buffer: (i, 0) for i, buffer in enumerate(self.arrays)}
        emulator.run(launch, slots, [array.ctypes.data for array in self.arrays.values()], described(f"sm_{sm}"))


@pytest.fixture
def view():
    return Arrays()


@triton.jit
def triton_matmul(a, b, out, depth):
    i, k = tl.arange(0, 64), tl.arange(0, 32)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, depth, 32):
        left = tl.load(a + i[:, None] * 128 + (start + k)[None, :])
        total = tl.dot(left, tl.load(b + (start + k)[:, None] * 64 + i[None, :]), total)
    tl.store(out + i[:, None] * 64 + i[None, :], total.to(out.dtype.element_ty))


@pytest.mark.parametrize(("sm", "dtype"), [(80, "bfloat16"), (80, "float32"), (90, "float16"), (90, "float8_e4m3fn")])
def test_tritons_matmul(view, sm, dtype):
    a, b, out = random((64, 128), dtype), random((128, 64), dtype), np.full((64, 64), np.nan, "float16")
    arguments = {"a": view(a), "b": view(b), "out": Written(view(out)), "depth": 128}
    view.run(Launch(triton_matmul, (1,), arguments, stages=3), sm)
    np.testing.assert_allclose(out, a.astype(float) @ b.astype(float), rtol=2e-3, atol=0.03)


@triton.jit
def scalar_work(x, n, out, count, LANES: tl.constexpr):
    i = tl.arange(0, LANES)
    a, k = tl.load(x + i, i < count, 1), tl.load(n + i)
    whole = k // 7 + k % 5 + (k >> 3) + (k.to(tl.int64) * 100003 // count % 9).to(tl.int32) + (a * 9).to(tl.int32)
    real = tl.erf(a) + tl.exp(a) / (2 + tl.abs(a)) + tl.sum(a) + (a.to(tl.bfloat16) * 2).to(tl.float32)
    tl.store(out + i, whole + real)


def test_tritons_scalar_code(view):
    x, n, out = random((250,)), np.arange(-128, 128, dtype="int32") * 3, np.full(256, np.nan, "float32")
    arguments = {"x": view(x), "n": view(n), "out": Written(view(out)), "count": 250, "LANES": 256}
    view.run(Launch(scalar_work, (1,), arguments))
    a = np.append(x, np.ones(6, "float32"))
    whole = np.trunc(n / 7) + np.fmod(n, 5) + (n >> 3) + np.fmod(np.trunc(n * 100003 / 250), 9) + np.trunc(a * 9)
    real = np.vectorize(math.erf)(a) + np.exp(a) / (2 + abs(a)) + a.sum() + 2 * a.astype("bfloat16").astype(float)
    np.testing.assert_allclose(out, whole + real, atol=1e-4)


@gluon.jit
def gluon_matmul(a, b, out, SWIZZLE: gl.constexpr, TRANSPOSE_A: gl.constexpr, MISTAKE: gl.constexpr):
    left = gl.allocate_shared_memory(a.dtype, [64, 64], a.layout)
    right = gl.allocate_shared_memory(a.dtype, [64, 64], a.layout)
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=1)
    mbarrier.expect(barrier, 2 * a.block_type.nbytes + (16 if MISTAKE == "bytes" else 0))
    tma.async_copy_global_to_shared(a, [0, 0], barrier, left)
    tma.async_copy_global_to_shared(b, [0, 0], barrier, right)
    mbarrier.wait(barrier, 0)
    total = gl.full([64, 64], 0, gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
    if TRANSPOSE_A:
        total = hopper.warpgroup_mma(left.permute((1, 0)), right.permute((1, 0)), total, is_async=True)
    else:
        total = hopper.warpgroup_mma(left, right, total, is_async=True)
    if MISTAKE == "overwrite":
        tma.async_copy_global_to_shared(a, [0, 0], barrier, right)
    total = hopper.warpgroup_mma_wait(1 if MISTAKE == "early" else 0, (total,))
    ptx.effect("bar.sync 0;")
    left.store(total.to(a.dtype))
    hopper.fence_async_shared()
    tma.async_copy_shared_to_global(out, [0, 0], left)
    tma.store_wait(0)


class GluonLaunch(Launch):
    """With Gluon's own descriptors of rank 2, which have two sizes and two strides that go unread."""

    def parameters(self):
        return [p for name in ("a", "b", "out") for p in (self.arguments[name], 0, 0, 0, 0)] + [0, 0]


def run_gluon_matmul(view, monkeypatch, swizzle, transposed, mistake=None):
    layout = gl.NVMMASharedLayout(swizzle, 16, rank=2)
    monkeypatch.setattr(compiler, "_TENSOR_MAP", f"tensordesc<fp16[64,64],{layout!r}>")
    a, b, out = random((56, 56), "float16"), random((56, 56), "float16", seed=1), np.full((56, 56), np.nan, "float16")
    arrays = {"a": a, "b": b, "out": out}
    maps = {name: TensorMap(view(x), (64, swizzle // 2), swizzle, written=x is out) for name, x in arrays.items()}
    view.run(
        GluonLaunch(gluon_matmul, (1,), {**maps, "SWIZZLE": swizzle, "TRANSPOSE_A": transposed, "MISTAKE": mistake})
    )
    return a.astype(float), b.astype(float), out


@pytest.mark.parametrize(("swizzle", "transposed"), [(128, False), (64, True), (32, False)])
def test_gluons_matmul(view, monkeypatch, swizzle, transposed):
    a, b, out = run_gluon_matmul(view, monkeypatch, swizzle, transposed)
    np.testing.assert_allclose(out, a.T @ b.T if transposed else a @ b, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("mistake", "report"),
    [("bytes", "deadlock"), ("overwrite", "overwritten"), ("early", "accumulator")],
)
def test_mistakes_in_a_pipeline_are_reported(view, monkeypatch, mistake, report):
    with pytest.raises(emulator.Fault, match=report):
        run_gluon_matmul(view, monkeypatch, 128, False, mistake)


@gluon.jit
def store_box(maps, at, FENCED: gl.constexpr):
    """In inline PTX, as our kernels are. Triton 3.8 puts a missing fence back between Gluon's own operations."""
    (tensor,) = ptx.tensor_maps(maps)
    box, lane = ptx.shared_base() + 128, ptx.thread_id()
    ptx.store_shared(box + lane * 4, (lane.to(gl.float32),), lane >= 0)
    if FENCED:
        ptx.effect("fence.proxy.async.shared::cta;")
    ptx.effect("bar.sync 0;")
    ptx.tma_store(tensor, at, box)
    ptx.stores_wait(0)


def test_a_missing_proxy_fence_is_reported(view):
    out = np.full((4, 8), np.nan, "float32")
    arguments = {"maps": (TensorMap(view(out), (4, 8), written=True),), "at": (0, 0)}
    view.run(Launch(store_box, (1,), arguments | {"FENCED": True}, warps=1, shared=1024))
    np.testing.assert_array_equal(out.ravel(), np.arange(32))
    with pytest.raises(emulator.Fault, match=r"no fence\.proxy\.async"):
        view.run(Launch(store_box, (1,), arguments | {"FENCED": False}, warps=1, shared=1024))


@gluon.jit
def copy_windows(maps, out, at, offsets):
    """Block 0 copies 32 windows' pixels to both blocks of the cluster, and each writes them out."""
    (tensor,) = ptx.tensor_maps(maps)
    base, lane = ptx.shared_base(), ptx.thread_id()
    ptx.barrier_init(base + 16, 1)
    ptx.barrier_expect(base + 16, 512, lane == 0)
    ptx.effect("barrier.cluster.arrive; barrier.cluster.wait;")
    if gl.program_id(0) == 0:
        ptx.tma_load(tensor, at, base + 128, base + 16, offsets, 2)
    ptx.barrier_wait(base + 16, 0)
    ptx.store(out + gl.program_id(0) * 128 + lane * 4, ptx.load_shared(base + 128 + lane * 16, 16), lane >= 0)


def run_copy_windows(view, x, out, lower=(-1, -2), shared=1024):
    maps = (TensorMap(view(x), (4,), windows=Windows(lower, (-1, 0), (1, 2), 32)),)
    arguments = {"maps": maps, "out": Written(view(out)), "at": (0, 2, 0, 4), "offsets": (2, 1)}
    view.run(Launch(copy_windows, (2,), arguments, warps=1, shared=shared, cluster=2))


def test_im2col_mode_and_multicast(view):
    x, out = random((2, 4, 7, 8)), np.full((2, 32, 4), np.nan, "float32")
    run_copy_windows(view, x, out)
    windows = np.pad(x, [(0, 1), (1, 1), (2, 2), (0, 0)])[:, 2:6, 1:10:2, 4:].reshape(-1, 4)
    np.testing.assert_array_equal(out, [windows[16:48]] * 2)


def test_limits_are_enforced(view):
    x, out = random((2, 4, 7, 8)), np.empty((2, 32, 4), "float32")
    with pytest.raises(emulator.Fault, match="store of 16 bytes outside"):
        run_copy_windows(view, x, out[:1])
    with pytest.raises(emulator.Fault, match=r"outside the .* allocated"):
        run_copy_windows(view, x, out, shared=512)
    with pytest.raises(emulator.Fault, match="corners from -128 to 127"):
        run_copy_windows(view, x, out, lower=(-129, 0))
