"""`conv_general_dilated` beside lax's in float64, and under Flax."""

import inspect
from functools import partial

import numpy as np
import pytest
from support import random

import convolt

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax


def drawn(seed):
    """Shapes and arguments of a valid call."""
    rng = np.random.default_rng(seed)
    rank = (1, 2, 3, 2, 1, 2, 0, 1)[seed % 8]

    def each(low, high):
        return tuple(rng.integers(low, high + 1, rank).tolist())

    features, batches = ((1, 1), (2, 1), (3, 1), (1, 1), (1, 2))[seed % 5]
    n, c, k = rng.integers(1, 4, 3).tolist()
    lhs_dilation = each(1, 3) if seed % 3 == 0 else None
    padding = list(zip(each(-2, 4), each(-2, 4))) if seed % 3 < 2 else str(rng.choice(["SAME", "SAME_LOWER", "valid"]))
    shapes = (n * batches, c * features, *each(5, 8)), (k * features * batches, c, *each(1, 3))
    orders = [rng.permutation(rank + 2).tolist() for _ in range(3)]
    if rng.random() < 0.4:
        orders[0] = orders[2] = [0, rank + 1, *range(1, rank + 1)]
    numbers = lax.ConvDimensionNumbers(*map(tuple, orders))
    shapes = [tuple(np.take(shape, np.argsort(order))) for shape, order in zip(shapes, orders)]
    return shapes, (each(1, 3), padding, lhs_dilation, each(1, 2), numbers, features, batches)


def value_and_gradients(convolve, x, w):
    y, pull = jax.vjp(convolve, x, w)
    return y, *pull(jnp.asarray(random(y.shape, seed=2), y.dtype))


def assert_like_lax(shapes, arguments):
    x, w = random(shapes[0]), random(shapes[1], seed=1)

    def run(function, *arrays):
        return jax.jit(partial(value_and_gradients, lambda *a: function(*a, *arguments, precision="highest")))(*arrays)

    got = run(convolt.jax.conv_general_dilated, x, w)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = run(lax.conv_general_dilated, x.astype("float64"), w.astype("float64"))
    for a, b in zip(got, map(np.asarray, expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, "float32")
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * np.abs(b).max(initial=0))


@pytest.mark.parametrize("seed", range(20))
def test_random_arguments(seed):
    assert_like_lax(*drawn(seed))


@pytest.mark.parametrize(
    ("size", "taps", "padding", "lhs_dilation"),
    [(2, 3, (0, 0), 1), (4, 2, (-5, 4), 1), (4, 2, (9, -8), 2), (3, 1, (3, 4), 2), (4, 3, (-4, 3), 1)],
)
def test_windows_that_hold_no_input(size, taps, padding, lhs_dilation):
    assert_like_lax([(2, 3, size), (4, 3, taps)], ((1,), [padding], (lhs_dilation,)))


def test_the_signature_is_lax_s():
    def described(function):
        return [(p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()]

    assert described(convolt.jax.conv_general_dilated) == described(lax.conv_general_dilated)


def test_a_wider_result_is_not_rounded_to_the_operands_type():
    x, w = random((2, 8, 9), "bfloat16"), random((4, 8, 3), "bfloat16")
    arguments = {"window_strides": [1], "padding": "SAME", "preferred_element_type": jnp.float32}
    y, dx, dw = value_and_gradients(partial(convolt.jax.conv_general_dilated, **arguments), x, w)
    assert (y.dtype, dx.dtype, dw.dtype) == ("float32", x.dtype, w.dtype)
    expected = lax.conv(x.astype("float32"), w.astype("float32"), [1], "SAME", "highest")
    np.testing.assert_allclose(y, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("shape", "dtype", "arguments", "message"),
    [
        ((1, 1, 3), "int32", {}, "int32 is not served"),
        ((1, 1, 3), "complex64", {}, "complex64 is not served"),
        ((1, 1, 3), "float8_e5m2", {"preferred_element_type": "float32"}, "float8_e5m2 is not served"),
        ((1, 1, 3), "float32", {"precision": lax.DotAlgorithmPreset.BF16_BF16_F32}, "precision=.* is not served"),
        ((1, 1, 2, 2, 2, 2), "float32", {}, "up to 3 spatial axes"),
    ],
)
def test_what_is_not_served_is_named(shape, dtype, arguments, message):
    x = np.ones(shape, dtype)
    with pytest.raises(convolt.Error, match=message):
        convolt.jax.conv_general_dilated(x, x, [1] * (x.ndim - 2), "VALID", **arguments)


def test_flax_trains_with_the_same_gradients():
    nn = pytest.importorskip("flax.linen")

    def network(convolve):
        conv = partial(nn.Conv, conv_general_dilated=convolve, precision="highest")
        layers = (
            conv(8, (3, 3), strides=2),
            conv(8, (3, 3), feature_group_count=8, kernel_dilation=2, padding="CIRCULAR"),
            conv(3, (2, 2), input_dilation=2, padding=1),
        )
        return nn.Sequential([step for layer in layers for step in (layer, nn.tanh)])

    x = random((4, 8, 8, 3))
    initial = jax.jit(network(None).init)(jax.random.key(0), x)

    def train(model):
        step = jax.jit(jax.value_and_grad(lambda parameters: ((model.apply(parameters, x) - x) ** 2).mean()))
        parameters, history = initial, []
        for _ in range(4):
            history.append(step(parameters))
            parameters = jax.tree.map(lambda p, g: np.asarray(p) - np.asarray(g), parameters, history[-1][1])
        return history, str(step.trace(initial).jaxpr)

    (got, program), (expected, _) = train(network(convolt.jax.conv_general_dilated)), train(network(None))
    assert "convolt[" in program and "conv_general_dilated[" not in program
    assert got[-1][0] < got[0][0]
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4 * np.abs(b).max())
