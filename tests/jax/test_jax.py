"""JAX arrays, on JAX's default device, beside the float64 reference and `lax.conv_general_dilated`."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from support import random

import convolt
from convolt import reference
from convolt.plans import request

jax = pytest.importorskip("jax")
jnp = jax.numpy

X, W, B = random((2, 4, 9, 8)), random((6, 4, 3, 3)), random((6,))


def ours(x, w, b, **arguments):
    return convolt.jax.conv2d(x, w, b, stride=(2, 1), padding=1, **arguments)


def theirs(x, w, b):
    return jax.lax.conv_general_dilated(x, w, (2, 1), [(1, 1)] * 2, precision="highest") + b[:, None, None]


def assert_close(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-5 * np.abs(b).max())


def loss(function):
    return lambda *arrays: jnp.sin(function(*arrays) / 4).sum()


@pytest.mark.parametrize(
    ("function", "shapes", "arguments", "dtype"),
    [
        (convolt.conv2d, [X.shape, W.shape, B.shape], {"padding": "same", "activation": "gelu"}, "float32"),
        (convolt.conv2d, [X.shape, W.shape], {"padding": 1, "padding_mode": "reflect"}, "bfloat16"),
        (convolt.conv_transpose1d, [(4, 9), (4, 2, 3)], {"stride": 2}, "float32"),
        (convolt.gemm, [(3, 5, 7), (7, 4)], {"alpha": 0.5}, "float32"),
        (convolt.im2col, [X.shape], {"kernel_size": 2}, "float32"),
        (convolt.conv2d, [(0, 4, 9, 8), W.shape], {}, "float32"),
    ],
)
def test_public_functions_match_the_reference(function, shapes, arguments, dtype):
    arrays = [random(shape, dtype) for shape in shapes]
    got = function(*map(jnp.asarray, arrays), **arguments)
    assert isinstance(got, jax.Array)
    call, specs = request(function, *arrays, **arguments)
    given = iter(arrays)
    operands = [spec and next(given) for spec in specs]
    (expected,), (tolerance,) = reference.evaluate(call, operands), reference.tolerances(call, operands, dtype)
    assert got.shape == expected.shape
    assert (reference.misfit(np.asarray(got), expected, tolerance) <= 1).all()


@pytest.mark.parametrize("channels_last", [False, True])
def test_gradients_under_jit(channels_last):
    got = jax.jit(jax.value_and_grad(loss(partial(ours, channels_last=channels_last)), (0, 1, 2)))(X, W, B)
    assert_close(got, jax.value_and_grad(loss(theirs), (0, 1, 2))(X, W, B))


@pytest.mark.parametrize(("name", "activate"), [("relu", jax.nn.relu), ("silu", jax.nn.silu)])
def test_gradients_through_the_epilogue(name, activate):
    arrays = X, W, B, random((6, 5, 1))
    got = jax.grad(loss(lambda x, w, b, r: ours(x, w, b, activation=name, residual=r)), (0, 1, 2, 3))(*arrays)
    assert_close(got, jax.grad(loss(lambda x, w, b, r: activate(theirs(x, w, b) + r)), (0, 1, 2, 3))(*arrays))


def test_forward_mode_and_second_derivatives():
    def hessian_product(function):
        return jax.jit(lambda: jax.jvp(lambda w: jax.grad(loss(function))(X, w, B), (W,), (random(W.shape, seed=1),)))()

    assert_close(hessian_product(ours), hessian_product(theirs))


def test_gemm_gradients():
    arrays = random((3, 5, 7)), random((4, 7)), random((5, 4))
    got = jax.jit(jax.grad(loss(partial(convolt.gemm, beta=2, trans_b=True)), (0, 1, 2)))(*arrays)
    expected = jax.grad(loss(lambda a, b, c: jnp.matmul(a, b.T, precision="highest") + 2 * c), (0, 1, 2))(*arrays)
    assert_close(got, expected)


@pytest.mark.parametrize("axes", [(1, None, None), (None, 1, None), (1, 1, 1)])
def test_vmap_inside_and_outside_grad(axes):
    arrays = [a if axis is None else random((len(a), 3, *a.shape[1:])) for a, axis in zip((X, W, B), axes)]
    for transform in (
        lambda f: jax.value_and_grad(loss(jax.vmap(f, axes)), (0, 1)),
        lambda f: jax.vmap(jax.grad(loss(f), (0, 1)), axes),
    ):
        assert_close(jax.jit(transform(ours))(*arrays), jax.jit(transform(theirs))(*arrays))


def test_a_mapped_input_joins_the_batch():
    assert "scan" not in str(jax.make_jaxpr(jax.grad(loss(jax.vmap(ours, (0, None, None))), (0, 1)))(X[None], W, B))


def test_transpositions_around_channels_last_cancel():
    def layer(x, w):
        x, w = jnp.moveaxis(x, -1, 1), jnp.moveaxis(w, -1, 1)
        return jnp.moveaxis(convolt.jax.conv2d(x, w, channels_last=True), 1, -1)

    text = jax.jit(layer).lower(np.moveaxis(X, 1, -1), np.moveaxis(W, 1, -1)).compile().as_text()
    assert "custom-call(" in text
    assert " transpose(" not in text


def test_a_chain_is_ordered_with_xla_s_own_kernels():
    x, w = jnp.asarray(random((4, 16, 64, 64))), jnp.asarray(random((16, 16, 3, 3)) / 12)

    def chain(convolve):
        return jax.jit(lambda x: jax.lax.fori_loop(0, 6, lambda _, x: jnp.tanh(convolve(x)), x))(x)

    peer = partial(jax.lax.conv_general_dilated, rhs=w, window_strides=(1, 1), padding="SAME", precision="highest")
    assert_close(chain(partial(convolt.conv2d, weight=w, padding=1)), chain(peer))


def test_errors_are_convolt_s():
    x, w = jnp.asarray(X), jnp.asarray(W)
    with pytest.raises(convolt.ArgumentError, match="expects an input with 4 channels"):
        jax.jit(convolt.conv2d)(x[:, :3], w)
    with pytest.raises(convolt.ArgumentTypeError, match="same kind of array"):
        convolt.conv2d(x, W)
    with pytest.raises(convolt.ArgumentError, match="algorithm must be"), convolt.options(algorithm="magic"):
        convolt.conv2d(x, w)
    plan = convolt.plan(convolt.conv2d, x, w)
    assert plan.output_shape == (2, 6, 7, 6)
    with pytest.raises(convolt.ArgumentTypeError, match="cannot run on JAX arrays"):
        plan(x, w)


def test_torch_is_never_imported():
    script = """
import sys, jax.numpy as jnp, convolt
assert (convolt.conv2d(jnp.ones((2, 4, 9, 8)), jnp.ones((6, 4, 3, 3))) == 36).all()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
