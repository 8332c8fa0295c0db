"""Arrays spread over the host's devices, and which GPUs a process opens."""

import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from support import random

import convolt

jax = pytest.importorskip("jax")
jnp, P, AxisType = jax.numpy, jax.P, jax.sharding.AxisType

X, W, B, R = random((4, 4, 7, 6)), random((6, 4, 3, 3)), random((6,)), random((4, 6, 7, 1))
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])


@pytest.fixture(autouse=True)
def on_the_host():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def mesh_of(*kinds):
    devices = jax.devices("cpu")[: 2 ** len(kinds)]
    return jax.make_mesh((2,) * len(kinds), ("data", "model")[: len(kinds)], kinds, devices=devices)


def spread(mesh, arrays, specs):
    return [jax.device_put(array, jax.NamedSharding(mesh, spec)) for array, spec in zip(arrays, specs, strict=True)]


def ours(x, w, b, r):
    return convolt.conv2d(x, w, b, padding=1, activation="tanh", residual=r)


def theirs(x, w, b, r):
    return jnp.tanh(jax.lax.conv(x, w, (1, 1), "SAME") + b[:, None, None] + r)


def with_gradients(function, count):
    def loss(*arrays):
        y = function(*arrays)
        return jnp.sin(y / 4).sum(), y

    return jax.jit(jax.grad(loss, range(count), has_aux=True))


def assert_close(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        for shard in a.addressable_shards:  # replicas can differ
            np.testing.assert_allclose(shard.data, np.asarray(b)[shard.index], rtol=0, atol=2e-5 * np.abs(b).max())


def test_a_replicated_weight_s_gradient_is_summed_in_shard_map():
    mesh = mesh_of(AxisType.Auto)
    x, w = jnp.array([1.0, 10.0]).reshape(2, 1, 1), jnp.ones((1, 1, 1))
    layer = jax.shard_map(convolt.conv1d, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    gradient = jax.grad(lambda w: layer(x, w).sum())(w)
    assert [shard.data.item() for shard in gradient.addressable_shards] == [11, 11]
    with pytest.raises(ValueError, match="replicat"):
        jax.shard_map(convolt.conv1d, mesh=mesh, in_specs=(P("data"), P()), out_specs=P())(x, w)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_over_batch_and_channels(check_vma):
    specs = P("data"), P("model"), P("model"), P("data", "model")
    layer = jax.shard_map(
        ours, mesh=mesh_of(*[AxisType.Auto] * 2), in_specs=specs, out_specs=specs[3], check_vma=check_vma
    )
    assert_close(with_gradients(layer, 4)(X, W, B, R), with_gradients(theirs, 4)(X, W, B, R))


def test_gradients_taken_inside_shard_map_with_gemm_and_vmap():
    def gradients(product):
        def loss(a, b, scale):
            return jax.lax.psum(jnp.sin(jax.vmap(product, (0, None, None))(a, b, scale)).sum(), "data")

        specs = {"in_specs": (P("data"), P(), P()), "out_specs": P()}
        each = jax.shard_map(jax.grad(loss, (1, 2)), mesh=mesh_of(AxisType.Auto), **specs)
        return jax.jit(each)(random((4, 3, 5)), random((5, 2)), np.float32(0.5))

    assert_close(gradients(lambda a, b, s: convolt.gemm(a, b, alpha=s)), gradients(lambda a, b, s: s * a @ b))


def general(convolve, x, w):
    return convolve(x, w, (1, 2), [(2, -1), (0, 1)], (2, 1), None, ("NHWC", "HWIO", "NHWC"))


LAYERS = {
    "conv2d": (ours, theirs, (X, W, B, R), (P("data"), P(), P(), P("data"))),
    "general": (
        lambda x, w: general(convolt.jax.conv_general_dilated, x, w),
        partial(general, jax.lax.conv_general_dilated),
        (random((4, 5, 6, 3)), random((3, 2, 3, 4))),
        (P("data"), P()),
    ),
    "gemm": (
        lambda a, b, c: convolt.gemm(a, b, bias=c),
        lambda a, b, c: a @ b + c,
        (random((4, 5)), random((5, 6)), B),
        (P("data"), P(), P()),
    ),
    "batched gemm": (convolt.gemm, jnp.matmul, (random((4, 3, 5)), random((5, 6))), (P("data"), P())),
    "im2col": (
        partial(convolt.im2col, kernel_size=2),
        lambda x: jax.lax.conv_general_dilated_patches(x, (2, 2), (1, 1), "VALID").reshape(4, 16, -1),
        (X,),
        (P("data"),),
    ),
}


@KINDS
@pytest.mark.parametrize("name", LAYERS)
def test_a_sharded_batch_stays_sharded(name, kind):
    layer, peer, arrays, specs = LAYERS[name]
    mesh = mesh_of(kind)
    parts = spread(mesh, arrays, specs)
    with jax.set_mesh(mesh if kind == AxisType.Explicit else None):
        step = with_gradients(layer, len(arrays)).lower(*parts).compile()
    gradients, y = step(*parts)
    assert_close((gradients, y), with_gradients(peer, len(arrays))(*arrays))
    assert [array.addressable_shards[0].data.shape[0] for array in (y, gradients[0])] == [2, 2]
    assert not re.search("all-gather|all-to-all|collective-permute", step.as_text())


@KINDS
def test_an_eager_call_keeps_the_sharding(kind):
    y = ours(*spread(mesh_of(kind), (X, W, B, R[0]), (P("data"), P(), P(), P())))
    assert y.addressable_shards[0].data.shape == (2, 6, 7, 6)
    assert_close(y, theirs(X, W, B, R[0]))


@pytest.mark.parametrize(
    "kinds", [(AxisType.Auto,) * 2, (AxisType.Explicit,) * 2, (AxisType.Explicit, AxisType.Auto)], ids=str
)
def test_other_axes_are_gathered(kinds):
    mesh = mesh_of(*kinds)
    parts = spread(mesh, (X, W, B, R), (P("data", None, None, "model"), P("data", "model"), P("model"), P("model")))
    with jax.set_mesh(mesh):
        got = with_gradients(ours, 4)(*parts)
    assert_close(got, with_gradients(theirs, 4)(X, W, B, R))


@KINDS
@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_product_sharded_along_its_sum(kind, activation):
    a, b = random((3, 8)), random((8, 5))
    parts = spread(mesh_of(kind), (a, b), (P(None, "data"), P("data")))
    assert_close(convolt.gemm(*parts, activation=activation), np.maximum(a @ b, 0) if activation else a @ b)


@KINDS
def test_vmap_over_a_sharded_axis(kind):
    mesh, arrays = mesh_of(kind), (X, W, B, R)
    each = lambda layer: jax.vmap(with_gradients(layer, 2), (0, None, None, 0))  # noqa: E731
    with jax.set_mesh(mesh):
        got = jax.jit(each(ours))(*spread(mesh, arrays, (P("data"), P(), P(), P("data"))))
    assert_close(got, each(lambda x, *others: theirs(x[None], *others)[0])(*arrays))


def test_one_traced_call_split_in_two_ways_and_a_batch_that_does_not_divide():
    mesh = mesh_of(AxisType.Auto, AxisType.Auto)

    def sums(convolve):
        gradient = jax.jit(jax.grad(lambda w, x: jnp.sin(convolve(x + 1, w)).sum()))
        split = lambda x, axes: jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, P(axes)))  # noqa: E731
        cases = (4, "data"), (4, ("model", "data")), (3, "data")
        return jax.jit(lambda w, x: [gradient(w, split(x[:n], axes)) for n, axes in cases])(W, X)

    assert_close(sums(convolt.conv2d), sums(lambda x, w: jax.lax.conv(x, w, (1, 1), "VALID")))


@pytest.fixture
def planned_for_gpu_3(monkeypatch):
    """Lowers a function for a process whose one GPU is the machine's fourth; gives each program's place and options."""
    kernel, planned = convolt.jax.kernel, []

    def program(call, specs, options):
        planned.append((specs[0].device, options))
        results = call.resolve(specs).results
        return SimpleNamespace(specs=specs, results=results, workspace_bytes=0, runner=None)

    monkeypatch.setattr(kernel, "Program", program)
    monkeypatch.setattr(jax, "local_devices", lambda **_: [SimpleNamespace(id=7, platform="gpu", local_hardware_id=3)])

    def lower(function, *arrays):
        planned.clear()
        jax.jit(lambda *arrays: function(*arrays)).trace(*arrays).lower(lowering_platforms=("cuda",))
        return planned

    return lower


def test_a_process_opens_only_its_own_gpu(planned_for_gpu_3):
    assert [place for place, _ in planned_for_gpu_3(convolt.conv2d, X, W)] == ["cuda:3"]
    described = []
    jax.eval_shape(lambda x, w: described.extend(convolt.plans.request(convolt.conv2d, x, w).specs[:2]), X, W)
    assert [spec.device for spec in described] == ["cuda:3"] * 2


@pytest.mark.parametrize(
    ("argument", "default", "option", "expected"),
    [
        (None, None, None, "fast"),
        ("high", "highest", None, "fast"),
        (None, None, "full", "full"),
        (None, "float32", None, "full"),
        (None, "F32_F32_F32", None, "full"),
        (("default", "highest"), None, "fast", "full"),
    ],
)
def test_a_gpu_uses_tf32_where_lax_would(planned_for_gpu_3, argument, default, option, expected):
    layer = partial(convolt.jax.conv_general_dilated, window_strides=(1, 1), padding="SAME", precision=argument)
    with jax.default_matmul_precision(default), convolt.options(precision=option):
        planned = planned_for_gpu_3(jax.value_and_grad(lambda w, x: layer(x, w).sum()), W, X)
    assert [options.precision for _, options in planned] == [expected] * 2


def test_nvidia_s_switch_turns_tf32_off(planned_for_gpu_3, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    ((_, options),) = planned_for_gpu_3(lambda x, w: convolt.jax.conv_general_dilated(x, w, (1, 1), "SAME"), X, W)
    assert options.precision != "fast"
