"""Host arrays on a device's back end: they are copied there, and the results copied back."""

import numpy as np
import pytest
import torch
from support import random

import convolt
from convolt.backends import backend

X, W, B = random((8, 16, 24, 24)), random((31, 16, 3, 3)), random((31,))


@pytest.fixture(autouse=True, params=["webgpu", "cuda"])
def device(request):
    try:
        backend(request.param).device("cpu", None, None)
    except convolt.Error as error:
        pytest.skip(str(error))
    with convolt.options(backend=request.param):
        yield


def assert_convolved(got, x, w, b=None, tolerance=1e-4):
    tensors = [None if a is None else torch.from_numpy(a.astype("float64")) for a in (x, w, b)]
    np.testing.assert_allclose(got, torch.nn.functional.conv2d(*tensors), atol=tolerance, rtol=tolerance)


def test_any_strides():
    x = random((2, 3, 7, 9), "float16", "gaps")[::-1, :, :, ::-1]
    w = np.broadcast_to(random((5, 3, 1, 3), "float16"), (5, 3, 3, 3))
    assert_convolved(convolt.conv2d(x, w), x, w, tolerance=2e-3)


def test_an_empty_batch():
    assert convolt.conv2d(X[:0], W).shape == (0, 31, 22, 22)


def test_a_bound_plan_writes_only_its_own_elements_of_out():
    plan = convolt.plan(convolt.conv2d, X, W, B).bind(W, B)
    assert_convolved(plan(X), X, W, B)
    room = np.full((8, 31, 22, 44), 7, "float32")
    plan(X, out=room[..., ::2])
    assert_convolved(room[..., ::2], X, W, B)
    assert (room[..., 1::2] == 7).all()


def test_a_stream_s_history_survives_the_trips():
    x, w = random((1, 2, 12)), random((3, 2, 3))
    stream = convolt.stream(convolt.conv1d, w, padding="causal")
    pieces = [stream(x[..., start : start + 4]) for start in (0, 4, 8)]
    np.testing.assert_allclose(np.concatenate(pieces, -1), convolt.conv1d(x, w, padding="causal"), atol=1e-5)


def test_cpu_tensors_are_differentiated_there():
    def gradients(convolve):
        tensors = [torch.from_numpy(a).requires_grad_() for a in (X[:2, :, :6, :6], W, B)]
        return torch.autograd.grad(convolve(*tensors).square().mean(), tensors)

    torch.testing.assert_close(gradients(convolt.conv2d), gradients(torch.nn.functional.conv2d), atol=1e-4, rtol=1e-4)
