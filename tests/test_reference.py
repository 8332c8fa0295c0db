"""The oracle itself, against PyTorch in float64, and its tolerance, against planted errors."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Site, random
from support.checking import operands
from support.problems import convolution

import convolt
from convolt import reference
from convolt.problem.arguments import ACTIVATIONS

HOST = Site("reference", "cpu")
TORCH_ACTIVATIONS = {"gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def tensor(array):
    return None if array is None else torch.from_numpy(array.astype("float64"))


def evaluated(function, *args, **arguments):
    call, _, arrays = operands(function, *args, **arguments)
    return reference.evaluate(call, arrays)


def torch_activation(activation, x):
    if activation is None:
        return x
    name, slope = activation
    return F.leaky_relu(x, slope) if name == "leaky_relu" else (TORCH_ACTIVATIONS.get(name) or getattr(F, name))(x)


def stated_padding(call, sizes, taps):
    """A pair for each axis, from the documented meaning of each word; a negative amount lengthens."""
    if not isinstance(call.padding, str):
        return call.padding
    pairs = []
    for i, (size, t, s, d) in enumerate(zip(sizes, taps, call.stride, call.dilation)):
        span, causal = d * (t - 1) + 1, call.padding == "causal" and i == 0
        if call.transposed:
            before = 0 if causal else max(span - s, 0) // 2
            pairs.append((before, span - s - before))
        else:
            total = max(span - (size % s or s), 0)
            pairs.append((span - 1, 0) if causal else (total // 2, total - total // 2))
    return pairs


def torch_convolution(call, x, w):
    pairs = stated_padding(call, x.shape[-call.rank :], w.shape[2:])
    arguments = {"stride": call.stride, "dilation": call.dilation, "groups": call.groups}
    if call.transposed:
        full = getattr(F, f"conv_transpose{call.rank}d")(x, w, output_padding=call.output_padding, **arguments)
        grown = F.pad(full, [n for _, after in pairs[::-1] for n in (0, max(-after, 0))])
        return F.pad(grown, [n for before, after in pairs[::-1] for n in (-before, -max(after, 0))])
    padded = F.pad(x, [n for pair in pairs[::-1] for n in pair], call.padding_mode.replace("zeros", "constant"))
    return getattr(F, f"conv{call.rank}d")(padded, w, **arguments)


@pytest.mark.parametrize("seed", range(150))
def test_convolution(seed):
    function, *arrays = convolution(HOST, seed, dtype="float64")
    (call,), (x, w, dy, bias, residual) = function.args, map(tensor, arrays)
    x = torch.zeros(call.input_shape, dtype=torch.float64) if x is None else x
    w = torch.zeros(call.weight_shape, dtype=torch.float64) if w is None else w
    y = torch_convolution(call, x.requires_grad_(), w.requires_grad_())
    bias = y.new_zeros(y.shape[-call.rank - 1]) if bias is None else bias
    y = y + bias.requires_grad_().view(-1, *[1] * call.rank) + (0 if residual is None else residual)
    if dy is None:
        expected = [torch_activation(call.activation, y)]
    else:
        expected = torch.autograd.grad(y, [{"input": x, "weight": w, "bias": bias}[name] for name in call.wanted], dy)
    for got, want in zip(evaluated(function, *arrays), expected, strict=True):
        np.testing.assert_allclose(got, want.detach().numpy(), rtol=1e-10, atol=1e-10, strict=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gemm(activation):
    a, b, c, bias = (random(shape, "float64") for shape in [(2, 1, 5, 4), (3, 6, 5), (4, 1), (6,)])
    arguments = {"alpha": 0.5, "beta": -2, "trans_a": True, "trans_b": True, "bias": bias, "activation": activation}
    total = 0.5 * tensor(a).mT @ tensor(b).mT - 2 * tensor(c) + tensor(bias)
    (got,) = evaluated(convolt.gemm, a, b, c, **arguments)
    np.testing.assert_allclose(got, torch_activation((activation, 0.01), total), atol=1e-12)


def test_columns():
    image, geometry = random((2, 3, 9, 8), "float64"), ((3, 2), (2, 1), (1, 2), (2, 3))
    (columns,) = evaluated(convolt.im2col, image, *geometry)
    np.testing.assert_array_equal(columns, F.unfold(tensor(image), *geometry))
    (folded,) = evaluated(convolt.col2im, columns, (9, 8), *geometry)
    np.testing.assert_allclose(folded, F.fold(tensor(columns), (9, 8), *geometry), atol=1e-12)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_tolerance_admits_rounding_and_no_missing_term(dtype):
    x, w = random((1, 16, 40), dtype), random((8, 16, 3), dtype)
    call, _, arrays = operands(convolt.conv1d, x, w)
    (expected,), (tolerance,) = reference.evaluate(call, arrays), reference.tolerances(call, arrays, dtype)
    rounded = expected.astype(dtype)
    assert reference.misfit(rounded, expected, tolerance).max() <= 1
    short = (expected - np.outer(w[:, 0, 0].astype(float), x[0, 0, :38].astype(float))).astype(dtype)
    assert (reference.misfit(short, expected, tolerance) > 1).mean() > 0.8
    rounded[0, 0, 0] = np.nan
    assert np.count_nonzero(reference.misfit(rounded, expected, tolerance) > 1) == 1


@pytest.mark.parametrize(
    ("dtype", "precision", "loss", "fault"),
    [
        ("float16", "full", 1.2e-3, "relative L2 error"),
        ("bfloat16", "full", 1.2e-3, "too small"),  # less than its rounding, so only the bias shows it
        ("float32", "fast", 1e-3, "too small"),
        ("float32", "full", 3e-5, "relative L2 error"),
    ],
)
def test_long_sums_that_shrink_pass_the_bound_on_each_element_but_not_those_on_all(dtype, precision, loss, fault):
    call, _, arrays = operands(convolt.gemm, random((32, 2**14), dtype), random((2**14, 32), dtype))
    (expected,), (tolerance,) = reference.evaluate(call, arrays), reference.tolerances(call, arrays, dtype, precision)
    shrunk = (expected * (1 - loss)).astype(dtype)
    assert np.median(reference.misfit(shrunk, expected, tolerance)) < 1
    assert reference.bias(shrunk, expected) == pytest.approx(-loss, rel=0.2)
    assert fault in reference.drift(shrunk, expected, dtype, precision)
    assert not reference.drift(expected.astype(dtype), expected, dtype, precision)
