"""Bad input gets an error that names the operation, the argument and what was expected, before anything runs."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import convolt
from convolt import Spec, col2im, conv1d, conv2d, conv_transpose2d, depthwise_conv2d, gemm, grad, im2col, options, plan


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


X, W, DY, A = ones(2, 4, 8, 8), ones(6, 4, 3, 3), ones(2, 6, 6, 6), ones(3, 4)
WT = ones(4, 6, 3, 3)

BAD_VALUES = {
    r"conv2d: input must have 4 axes, or 3 unbatched, got shape \(8, 8\)": lambda: conv2d(ones(8, 8), W),
    r"conv1d: input must have 3 axes": lambda: conv1d(X, W),
    r"conv2d: weight must have 4 axes": lambda: conv2d(X, ones(6, 4, 3)),
    r"weight must have 4 axes, none of size 0": lambda: conv2d(X, ones(6, 4, 0, 3)),
    r"input may be empty in its batch axis only": lambda: conv2d(ones(2, 4, 0, 8), W, padding=2),
    r"conv2d: stride must be at least 1.*got 0": lambda: conv2d(X, W, stride=0),
    r"stride must be one value or one for each of 2": lambda: conv2d(X, W, stride=(1, 1, 1)),
    r"stride must be one value.*got \[\]": lambda: conv2d(X, W, stride=[]),
    r"dilation must be at least 1.*got -1": lambda: conv2d(X, W, dilation=(1, -1)),
    r"groups must be at least 1": lambda: conv2d(X, W, groups=0),
    r"4 channels .* divisible by groups \(3\)": lambda: conv2d(X, ones(6, 1, 3, 3), groups=3),
    r"first axis \(5\) must be divisible by groups": lambda: conv2d(X, ones(5, 2, 3, 3), groups=2),
    r"expects an input with 3 channels, got 4": lambda: conv2d(X, ones(6, 3, 3, 3)),
    r"depthwise_conv2d: weight of shape \(8, 2, 3, 3\)": lambda: depthwise_conv2d(X, ones(8, 2, 3, 3)),
    r"bias has shape \(4,\), expected \(6,\)": lambda: conv2d(X, W, ones(4)),
    r"bias has shape \(6, 1\)": lambda: conv2d(X, W, ones(6, 1)),
    r"residual has shape \(2, 4, 8, 8\), which does not broadcast": lambda: conv2d(X, W, residual=X),
    r"the input, padded, has 0": lambda: conv2d(X, W, padding=-4),
    r"padding must be one of 'valid', 'same', 'causal', got 'full'": lambda: conv2d(X, W, padding="full"),
    r"padding must hold integers or \(before, after\) pairs": lambda: conv2d(X, W, padding=[(1, 1, 1), 0]),
    r"padding_mode must be one of .*'mirror'": lambda: conv2d(X, W, padding_mode="mirror"),
    r"reflect padding on spatial axis 0 of size 8 can be at most 7": lambda: conv2d(
        X, W, padding=8, padding_mode="reflect"
    ),
    r"padding_mode must be one value or one for each of 2": lambda: conv2d(X, W, padding_mode=["zeros"] * 3),
    r"circular padding cannot crop one end": lambda: conv2d(X, W, padding=[(-1, 1)], padding_mode="circular"),
    r"circular padding .* at most 8": lambda: conv2d(X, W, padding=9, padding_mode="circular"),
    r"activation must be one of .*'swish'": lambda: conv2d(X, W, activation="swish"),
    r"slope of leaky_relu must be finite": lambda: conv2d(X, W, activation=("leaky_relu", np.nan)),
    r"filter is larger than the padded input on spatial axis 1": lambda: conv2d(X, W, dilation=(1, 4)),
    r"conv_transpose2d: output_padding must be smaller": lambda: conv_transpose2d(X, WT, None, 2, 0, 2),
    r"output_padding must be at least 0": lambda: conv_transpose2d(X, WT, output_padding=-1),
    r"expected no output_padding": lambda: conv_transpose2d(X, WT, None, 2, "same", 1),
    r"the output would have size 0 on spatial axis 0": lambda: conv_transpose2d(X, WT, padding=5),
    r"conv_transpose2d: weight .* with 6 channels, got 4": lambda: conv_transpose2d(X, W),
    r"grad.conv2d_input: grad_output has shape \(2, 6, 6, 6\), expected \(2, 6, 7, 7\)": lambda: grad.conv2d_input(
        (2, 4, 9, 9), W, DY
    ),
    r"grad.conv2d_weight: weight must have 4 axes": lambda: grad.conv2d_weight(X, (3, 3), DY),
    r"gemm: a and b must have at least 2 axes": lambda: gemm(ones(4), A),
    r"op\(a\) is 3 x 4, so op\(b\) must have 4 rows, got 3 x 4": lambda: gemm(A, A),
    r"batch axes .* do not broadcast": lambda: gemm(ones(2, 3, 4), ones(3, 4, 3)),
    r"gemm: c has shape \(3, 4\)": lambda: gemm(A, A.T, A),
    r"alpha must be a number or an array of one": lambda: gemm(A, A.T, alpha=ones(2)),
    r"im2col: kernel_size must be at least 1": lambda: im2col(X, 0),
    r"im2col: expected 1 to 3 spatial axes, got 4": lambda: im2col(ones(1, 1, 2, 2, 2, 2), 1),
    r"col2im: columns must have a multiple of 9 rows and 36 columns": lambda: col2im(ones(1, 9, 35), 8, 3),
    r"expected all arrays on one device, got input on cuda:0, weight on cpu": lambda: plan(
        conv2d, Spec(X.shape, device="cuda:0"), W
    ),
    r"target must be .* got 'h100'": lambda: plan(conv2d, X, W, target="h100"),
    r"target must be one of sm_75, .* got 'sm_61'": lambda: plan(conv2d, X, W, target="sm_61"),
    r"options: precision must be one of 'full', 'fast'": lambda: options(precision="tf32"),
    r"options: backend must be one of": lambda: options(backend="metal"),
    r"options: workspace_limit must be at least 0": lambda: options(workspace_limit=-1),
    r"options: threads must be at least 1": lambda: options(threads=0),
    r"Spec: expected sizes of 0 or more": lambda: Spec((2, -1)),
}
BAD_TYPES = {
    r"conv2d: input must be a NumPy, PyTorch, CuPy or JAX array, got list": lambda: conv2d([[1.0]], W),
    r"conv2d: weight must be an array, got None": lambda: conv2d(X, None),
    r"conv2d: input must be an array, got None": lambda: conv2d(None, W),
    r"conv2d: bias must be a NumPy.*got float": lambda: conv2d(X, W, 1.0),
    r"weight is a torch.Tensor, expected the same kind of array as input": lambda: conv2d(X, torch.ones(W.shape)),
    r"weight is a numpy.ndarray, expected the same kind of array as input": lambda: conv2d(torch.ones(X.shape), W),
    r'input has type uint8.*input.astype\("float32"\)': lambda: conv2d(X.astype("uint8"), W),
    r"weight has type float64, expected float32": lambda: conv2d(X, W.astype("float64")),
    r"bias has type float16, expected float32": lambda: conv2d(X, W, ones(6, dtype="float16")),
    r"input has type complex64": lambda: conv2d(X.astype("complex64"), W),
    r"input has type object": lambda: conv2d(X.astype(object), W),
    r"input has type float8_e5m2": lambda: conv2d(X.astype("float8_e5m2"), W.astype("float8_e5m2")),
    r"stride must be an integer, got 1.5": lambda: conv2d(X, W, stride=1.5),
    r"groups must be an integer, got None": lambda: conv2d(X, W, groups=None),
    r"input_size must be a sequence of sizes": lambda: grad.conv2d_input(8, W, DY),
    r"gemm: b has type float16, expected float32": lambda: gemm(A, A.T.astype("float16")),
    r"gemm: a must be a NumPy.*got list": lambda: gemm([[1.0]], A),
    r"gemm: out_dtype must be one of": lambda: gemm(A, A.T, out_dtype="int8"),
    r"gemm: beta must be a real number": lambda: gemm(A, A.T, beta="1"),
    r"gemm: alpha must be a real number": lambda: gemm(A, A.T, alpha=1j),
    r"options: unknown option 'workspace'": lambda: options(workspace=0),
    r"plan: function must be one of convolt's": lambda: plan(np.shape, X),
    r"plan: function must be one of convolt's.*got 'conv2d'": lambda: plan("conv2d", X, W),
    r"input has type int64": lambda: plan(conv2d, X.astype("int64"), W),
    r"weight must be a .*got tuple": lambda: plan(conv2d, X, W.shape),
}


@pytest.mark.parametrize("message", [*BAD_VALUES, *BAD_TYPES])
def test_bad_input(message):
    with pytest.raises(ValueError if message in BAD_VALUES else TypeError, match=message) as caught:
        (BAD_VALUES | BAD_TYPES)[message]()
    assert isinstance(caught.value, convolt.Error)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"algorithm": "fastest"}, r"algorithm must be one of .*im2col.* on cpu, got 'fastest'"),
        ({"algorithm": "col2im"}, r"algorithm 'col2im' does not serve this problem on cpu$"),
        ({"algorithm": "im2col", "workspace_limit": 0}, r"'im2col' does not serve .* within workspace_limit=0"),
    ],
)
def test_options_that_cannot_be_met(chosen, message):
    with options(**chosen), pytest.raises(convolt.ArgumentError, match=message):
        conv2d(X, W)


ABSURD = """
import resource
import numpy as np
import convolt

x, w = np.ones((1, 1, 4, 4), "float32"), np.ones((1, 1, 3, 3), "float32")
huge = np.broadcast_to(x[0, 0, 0, 0], (1, 1, 2**30, 2**30))
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2])) + 2,) * 2)
for call in (
    lambda: convolt.conv2d(huge, w),
    lambda: convolt.conv2d(x, w, padding=2**29),
    lambda: convolt.conv2d(x, w, padding=2**31 - 1),
    lambda: convolt.conv2d(x, w, padding=10**30),
    lambda: convolt.conv2d(x, w, stride=2**63),
    lambda: convolt.conv2d(x, w, dilation=2**31 - 1, padding="same"),
    lambda: convolt.conv_transpose2d(x, w, stride=2**28),
    lambda: convolt.conv_transpose2d(x, w, dilation=2**31 - 1),
    lambda: convolt.grad.conv2d_input((1, 1, 2**30, 2**30), w, x[..., :1, :1], stride=2**30),
    lambda: convolt.grad.conv2d_weight(x, (1, 1, 2**30, 2**30), x, padding="same"),
    lambda: convolt.gemm(huge[0, 0, :, :2], huge[0, 0, :2]),
    lambda: convolt.im2col(x, 2**29, padding="same"),
    lambda: convolt.col2im(x[0, :, :1, :1], 2**30, 1, stride=2**30),
):
    try:
        call()
    except convolt.ArgumentError:
        print("refused")
"""


def test_absurd_sizes_are_refused_under_caps_on_memory_and_processor_time():
    result = subprocess.run([sys.executable, "-c", ABSURD], capture_output=True, text=True, check=False)
    assert result.stdout.split() == ["refused"] * ABSURD.count("lambda"), result.stderr


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("mask of a numpy.MaskedArray", lambda: conv2d(np.ma.masked_less(X, 0), W)),
        ("mask of a numpy.MaskedArray", lambda: conv2d(X, np.ma.masked_less(W, 0))),
        ("mask of a numpy.MaskedArray", lambda: convolt.plan(conv2d, X, W)(np.ma.masked_less(X, 0), W)),
        ("mask of a numpy.MaskedArray", lambda: convolt.stream(conv2d, W)(np.ma.masked_less(X, 0))),
        ("mask of a torch.MaskedTensor", lambda: conv2d(torch.masked.masked_tensor(t := torch.tensor(X), t > 0), t)),
        ("trans_a must be True or False, got 'N'", lambda: convolt.gemm(X, X, trans_a="N")),
        ("trans_b must be True or False, got 111", lambda: convolt.gemm(X, X, trans_b=111)),
        ("tune must be True or False", lambda: convolt.options(tune="false")),
        ("channels_last must be True or False", lambda: convolt.Spec(X.shape, channels_last="no")),
        ("real and imaginary parts$", lambda: conv2d(X * 1j, W)),
        ("real and imaginary parts$", lambda: convolt.gemm(X, X, X * 1j)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_what_would_be_misread_is_refused(message, call):
    with pytest.raises(convolt.ArgumentTypeError, match=message):
        call()


def test_a_tensor_given_as_a_number_is_read_at_every_call():
    number = torch.tensor(1)
    for size in 6, 4:
        assert conv2d(X, W, dilation=number).shape[-1] == conv2d(X, W, dilation=(1, number)).shape[-1] == size
        number += 1
