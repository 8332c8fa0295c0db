"""The public functions on tensors: derivatives of every order and direction, autocast, vmap and subclasses."""

import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.tensors import assert_near, normal, on_each_device, widened, with_gradients
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import convolt
from convolt import grad, runtime, settings

X, W, Y = (2, 4, 5, 4), (6, 4, 3, 2), (2, 6, 3, 3)


def conv(activation):
    return lambda x, w, b, r: convolt.conv2d(x, w, b, activation=activation, residual=r)


def gemm(**arguments):
    return lambda a, b, c, bias: convolt.gemm(a, b, c, bias=bias, **arguments)


CASES = {
    "conv1d": (partial(convolt.conv1d, stride=2, padding="causal", dilation=2, groups=2), (2, 4, 9), (6, 2, 3), (6,)),
    "unbatched": (partial(convolt.conv2d, padding="same", stride=2), X[1:], W, (6,)),
    "conv3d": (partial(convolt.conv3d, padding=[(1, 0), 0, 1]), (1, 2, 3, 4, 3), (3, 2, 2, 3, 2)),
    "depthwise": (partial(convolt.depthwise_conv2d, padding=1), X, (8, 1, 3, 3), (8,)),
    "transposed": (partial(convolt.conv_transpose2d, stride=2, output_padding=1, groups=2), X, (4, 3, 2, 3), (6,)),
    "transposed_same": (partial(convolt.conv_transpose1d, stride=3, padding="same"), (2, 3, 4), (3, 2, 5)),
    "input_gradient": (partial(grad.conv2d_input, X), W, Y),
    "weight_gradient": (lambda x, y: grad.conv2d_weight(x, W, y), X, Y),
    "im2col": (partial(convolt.im2col, kernel_size=(3, 2), padding=1, stride=2), X),
    "col2im": (partial(convolt.col2im, output_size=[6], kernel_size=3), (2, 6, 4)),
    "gemm": (gemm(alpha=0.5, beta=-2.0, activation="tanh"), (3, 4), (4, 5), (3, 1), (5,)),
    "gemm_trans_a": (gemm(trans_a=True), (2, 4, 3), (4, 5), (3, 5), (5,)),
    "gemm_trans_b": (gemm(trans_b=True, activation="silu"), (3, 4), (2, 5, 4), (2, 1, 5), (1,)),
    "gemm_broadcast": (gemm(trans_a=True, trans_b=True), (2, 1, 4, 3), (3, 5, 4), (), (5,)),
    "gemm_scaled": (lambda a, b, alpha: convolt.gemm(a, b, alpha=alpha), (2, 3, 4), (1, 4, 5), (1,)),
    "negative_slope": (conv(("leaky_relu", -0.5)), X, W, (6,), Y),
    **{mode: (partial(convolt.conv2d, padding=2, padding_mode=mode), X, W) for mode in ("reflect", "circular")},
    **{
        name: (conv(name), X, W, (6,), (6, 1, 3))
        for name in ("relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
    },
}
each_case = pytest.mark.parametrize("case", CASES)


def build(case, device="cpu", **how):
    function, *shapes = CASES[case]
    return function, [normal(*shape, device=device, seed=i, **how) for i, shape in enumerate(shapes)]


@on_each_device
@each_case
def test_derivatives(case, device):
    function, tensors = build(case, device, grad=True)
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True, check_fwd_over_rev=True)
    with torch.no_grad():
        unrecorded = function(*tensors)
    assert_near([function(*tensors)], [unrecorded], 1e-12)


@each_case
def test_each_gradient_alone(case):
    function, tensors = build(case, grad=True)
    for i, expected in enumerate(with_gradients(function, *tensors)[1:]):
        others = [tensor.detach() for tensor in tensors]
        alone = with_gradients(lambda t, i=i, o=others: function(*o[:i], t, *o[i + 1 :]), tensors[i])
        assert_near(alone[1:], [expected], 1e-12)


@each_case
def test_vmap_equals_a_loop(case):
    function, tensors = build(case)
    for mapped in [*({i} for i in range(len(tensors))), set(range(len(tensors)))]:
        stacked = [torch.stack([t, 1 - t], -1) if i in mapped else t for i, t in enumerate(tensors)]
        got = torch.vmap(function, tuple(-1 if i in mapped else None for i in range(len(tensors))))(*stacked)
        expected = function(*tensors), function(*[1 - t if i in mapped else t for i, t in enumerate(tensors)])
        assert_near(got, expected, 1e-12)


def test_per_sample_gradients_and_hessians():
    x, w = normal(3, 2, 6), normal(2, 2, 3)

    def results(function):
        def loss(w, x):
            return function(x, w).sin().sum()

        return torch.vmap(torch.func.grad(loss), (None, 0))(w, x), torch.func.hessian(loss)(w, x)

    assert_near(results(convolt.conv1d), results(F.conv1d), 1e-12)


@on_each_device
@pytest.mark.parametrize("case", ["tanh", "gemm_scaled"])
def test_autocast(case, device):
    function, tensors = build(case, device, dtype=torch.float32)
    tensors = [(t / 4).bfloat16().float().requires_grad_() for t in tensors]
    with torch.autocast(device, torch.bfloat16):
        got = with_gradients(function, *tensors)
        assert function(*[t.double() for t in tensors]).dtype == torch.float64
    assert [t.dtype for t in got] == [torch.bfloat16] + [torch.float32] * len(tensors)
    assert_near(got, with_gradients(function, *map(widened, tensors)), 3e-2)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_gemm_gradients_with_a_wider_result(device, dtype):
    tensors = [normal(*shape, device=device, dtype=dtype, grad=True) for shape in ((16, 32), (32, 16))]
    got = with_gradients(partial(convolt.gemm, out_dtype="float32"), *tensors)
    assert [t.dtype for t in got] == [torch.float32, dtype, dtype]
    assert_near(got, with_gradients(torch.matmul, *map(widened, tensors)), torch.finfo(dtype).eps)


@on_each_device
def test_options_govern_the_backward_on_another_thread(device, monkeypatch):
    function, tensors = build("conv1d", device, grad=True)
    with convolt.options(workspace_limit=12345678):
        loss = function(*tensors).sum()
    seen, run = [], runtime.run
    monkeypatch.setattr(runtime, "run", lambda *call: seen.append(settings.current()) or run(*call))
    thread = threading.Thread(target=loss.backward)
    thread.start()
    thread.join()
    assert [(options.workspace_limit, options.strict) for options in seen] == [(12345678, False)]


def test_only_what_a_gradient_reads_is_saved():
    x, w, saved = normal(*X, grad=True), normal(*W), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        convolt.conv2d(x, w, residual=normal(*Y))
    assert saved == [W]


@each_case
def test_meta_and_fake_tensors_get_shapes_and_strides(case):
    function, tensors = build(case, grad=True)
    expected = with_gradients(function, *tensors)
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    for stand_in in (lambda t: t.to("meta")), mode.from_tensor:
        got = with_gradients(function, *map(stand_in, tensors))
        assert [(t.shape, t.stride()) for t in got] == [(t.shape, t.stride()) for t in expected]


def test_subclasses_keep_their_behaviour():
    class Tagged(torch.Tensor):
        pass

    x, w = normal(*X), normal(*W, grad=True)
    expected = with_gradients(partial(F.conv2d, x), w)
    tagged = with_gradients(partial(convolt.conv2d, x.as_subclass(Tagged)), w)
    assert type(tagged[0]) is Tagged
    assert_near([t.as_subclass(torch.Tensor) for t in tagged], expected, 1e-12)
    pair = convolt.conv2d(TwoTensor(x, -x), w)
    assert_near([pair.a, -pair.b], [expected[0]] * 2, 1e-12)


def test_lazy_negation_and_zeros_have_their_values():
    x, w = normal(*X), normal(*W)
    assert_near([convolt.conv2d(torch._neg_view(x), w)], [F.conv2d(-x, w)], 1e-12)
    assert not convolt.conv2d(torch._efficientzerotensor(X, dtype=x.dtype), w).any()


def test_tensors_without_usable_memory_are_refused():
    x, w = normal(*X), normal(*W)
    plan, freed = convolt.plan(convolt.conv2d, x, w), x.clone()
    freed.untyped_storage().resize_(0)
    for unusable in x.to("meta"), FakeTensorMode().from_tensor(x), TwoTensor(x, x), freed, x.to_sparse():
        with pytest.raises(convolt.Error):
            plan(unusable, w)
    for unusable in x.to("meta"), freed, x.to_sparse():
        with pytest.raises(convolt.Error):
            convolt.conv2d(unusable, w)
    with pytest.raises(convolt.ArgumentTypeError, match="same kind"):
        convolt.conv2d(x, w.numpy())
