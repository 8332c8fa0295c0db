import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.tensors import assert_near, needs_gpu, normal, on_each_device, served, widened, with_gradients
from torch import nn

import convolt
from convolt.arrays.torch import float32_precision
from convolt.torch import aten, dropin


def layer(device, dtype=torch.float32, last=False):
    shapes = (2, 4, 7, 6), (6, 2, 3, 3), (6,)
    return [normal(*shape, device=device, dtype=dtype, last=last and len(shape) > 1, grad=True) for shape in shapes]


def grouped(x, w, b):
    return F.conv2d(x, w, b, stride=2, padding=1, groups=2)


def test_enable_nests_and_disable_ends_it():
    seen, tensors = [], layer("cpu")
    with convolt.torch.observe(lambda call: seen.append(call.program.options.workspace_limit)):
        convolt.torch.enable(workspace_limit=1 << 20)
        try:
            with convolt.torch.enable(workspace_limit=1 << 21):
                grouped(*tensors)
            grouped(*tensors)
        finally:
            convolt.torch.disable()
        grouped(*tensors)
    assert seen == [1 << 21, 1 << 20]


def test_blocks_may_overlap_and_a_block_undoes_what_was_switched_in_it():
    first, second = convolt.torch.enable(threads=1), convolt.torch.enable(threads=2)
    first.__enter__(), second.__enter__()
    first.__exit__()
    assert dropin.in_force().threads == 2
    with convolt.torch.enable():
        convolt.torch.disable()
    assert dropin.in_force().threads == 2
    second.__exit__()
    assert dropin.in_force() is None


def test_no_thread_gets_less_precision_than_its_block_asked_for():
    def fast():
        with convolt.torch.enable(precision="fast"):
            return dropin.in_force().precision

    with ThreadPoolExecutor(1) as pool:
        with convolt.torch.enable(precision="full"):
            assert (pool.submit(fast).result(), fast()) == ("full", "fast")
        assert pool.submit(fast).result() == "fast"


def test_threads_switch_while_others_convolve():
    script = """if True:
        import contextlib, sys, torch, convolt
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        def work(block):
            x = torch.ones(1, 2, 5, requires_grad=True)
            for _ in range(300):
                with block():
                    assert torch.autograd.grad(torch.conv1d(x, x), x)[0].eq(2).all()
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, [convolt.torch.enable, convolt.torch.enable, contextlib.nullcontext]))
        with convolt.torch.observe(lambda seen: sys.exit("still on")):
            work(contextlib.nullcontext)
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_every_switch_of_tf32_is_honoured(monkeypatch, request):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    for flags, expected in ({}, "fast"), ({"allow_tf32": False}, "full"), ({"enabled": False}, "full"):
        with torch.backends.cudnn.flags(**{"enabled": True, "allow_tf32": True} | flags):
            assert float32_precision() == expected
    assert (float32_precision(), float32_precision(gemm=True)) == ("fast", "fast")
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert (float32_precision(), float32_precision(gemm=True)) == ("full", "full")


@needs_gpu
def test_float32_is_exact_wherever_pytorchs_would_be(monkeypatch):
    x, w = (normal(*shape, device="cuda", dtype=torch.float32) for shape in [(2, 64, 16, 16), (64, 64, 3, 3)])
    with convolt.torch.enable():
        got = [torch._convolution(x, w, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, False, False, True, False)]
        with torch.backends.cudnn.flags(enabled=False):
            got += F.conv2d(x, w), convolt.conv2d(x, w)
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        got += F.conv2d(x, w), convolt.conv2d(x, w)
    assert_near(got, [F.conv2d(widened(x), widened(w))] * 5, 5e-6)


@pytest.mark.parametrize("options", [{"algorithm": "implict_gemm"}, {"precison": "fast"}, {"threads": 0}])
def test_bad_options_are_refused_and_change_nothing(options):
    seen = []
    with pytest.raises(convolt.Error), convolt.torch.enable(**options):
        pass
    with convolt.torch.observe(seen.append):
        grouped(*layer("cpu"))
    assert not seen


@on_each_device
def test_a_backward_is_one_call_that_an_observer_can_repeat(device):
    seen = []
    with convolt.torch.enable(), convolt.torch.observe(seen.append):
        got = with_gradients(grouped, *layer(device, torch.float64))
        assert_near(seen[1].ours(), got[1:], 0)
        assert_near(seen[1].theirs(), got[1:], 1e-12)
    assert [call.program.call.wanted for call in seen] == [("output",), ("input", "weight", "bias")]


@on_each_device
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_results_have_pytorchs_strides(device, rank):
    geometry = [1] * rank, [1] * rank, [1] * rank
    for x_last, w_last, transposed, groups in itertools.product((False, True), (False, True), (False, True), (1, 4)):
        x = normal(2, 4, *[5] * rank, device=device, dtype=torch.float32, last=x_last)
        w = normal(4, 4 // groups, *[3] * rank, device=device, dtype=torch.float32, last=w_last)
        arguments = *geometry, transposed, [0] * rank, groups

        def results(x=x, w=w, arguments=arguments):
            y = torch.ops.aten.convolution(x, w, None, *arguments)
            return y, *torch.ops.aten.convolution_backward(y, x, w, None, *arguments, [True, True, False])[:2]

        with served() as programs:
            ours = results()
        assert len(programs) == 2
        for a, b in zip(ours, results()):
            assert all(n == 1 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride()))


@on_each_device
@pytest.mark.parametrize("function", [grouped, lambda x, w, b: F.conv_transpose2d(x[:, :3], w[:3], b[:2], 2, 1, 1)])
def test_first_and_second_derivatives(device, function):
    tensors = layer(device, torch.float64)
    with served() as programs:
        assert torch.autograd.gradcheck(function, tensors, fast_mode=True, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)
    assert programs


@on_each_device
def test_each_subset_of_gradients(device):
    tensors = layer(device)
    expected = with_gradients(grouped, *map(widened, tensors))[1:]
    for subset in [0], [1], [2], [0, 2], [1, 2]:

        def function(*chosen, subset=subset):
            return grouped(*[t if i in subset else t.detach() for i, t in enumerate(tensors)])

        with convolt.torch.enable(precision="full"):
            got = with_gradients(function, *[tensors[i] for i in subset])[1:]
        assert_near(got, [expected[i] for i in subset], 1e-5)


@on_each_device
@pytest.mark.parametrize("function", [F.conv2d, convolt.conv2d])
def test_an_empty_batch_gives_zero_gradients(device, function):
    x, w, b = layer(device)
    with convolt.torch.enable():
        y, dx, dw, db = with_gradients(lambda x, w, b: function(x[1:1], w, b, groups=2), x, w, b)
    assert y.shape == (0, 6, 5, 4)
    assert_near((dx, dw, db), map(torch.zeros_like, (x, w, b)), 0)


@on_each_device
def test_changed_weights_are_seen(device):
    plain, x = nn.Conv2d(4, 6, 3, device=device), layer(device)[0]
    normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 6, 3, device=device))
    for module, parameter in (plain, plain.weight), (normed, normed.parametrizations.weight.original0):
        for _ in range(2):
            with convolt.torch.enable(precision="full"), torch.no_grad():
                got = module(x), convolt.conv2d(x.double(), module.weight.double(), module.bias.double())
            assert_near(got, [F.conv2d(*map(widened, (x, module.weight, module.bias)))] * 2, 1e-5)
            parameter.data.mul_(-3)


@on_each_device
def test_float16_overflows_only_when_the_result_does(device):
    x = torch.full((1, 64, 8, 8), 200.0, device=device, dtype=torch.float16)
    w = torch.full((16, 64, 1, 3), 200.0, device=device, dtype=torch.float16)
    with served() as programs:
        assert F.conv2d(x, w).isposinf().all()
        w[:, 32:] *= -1
        assert (F.conv2d(x, w) == 0).all()
    assert len(programs) == 2


@on_each_device
def test_autocast_vmap_and_complex_reach_our_kernels(device):
    x, w, b = (t.detach() for t in layer(device))
    z = torch.complex(x, x.flip(0)), torch.complex(w, w.flip(0)), torch.complex(b, b)
    cases = (
        (torch.autocast(device, torch.bfloat16)(lambda: grouped(x, w, b)), 2e-2),
        (lambda: torch.vmap(grouped, (0, None, None))(torch.stack([x, -x]), w, b), 2e-3),
        (lambda: torch.view_as_real(grouped(*z)), 2e-3),
    )
    for function, tolerance in cases:
        with served() as programs:
            got = function()
        assert programs
        assert got.dtype == function().dtype
        assert_near([got], [function()], tolerance)


def test_integers_stay_with_pytorch():
    with served() as programs:
        assert F.conv1d(torch.arange(4).view(1, 1, 4), torch.ones(1, 1, 3, dtype=torch.long)).tolist() == [[[3, 6]]]
    assert not programs


def test_the_cpu_follows_pytorchs_thread_count():
    before = torch.get_num_threads()
    with served() as programs:
        for count in 1, before:
            torch.set_num_threads(count)
            grouped(*layer("cpu"))
    assert [program.options.threads for program in programs] == [1, before]


def test_an_old_gpu_keeps_pytorchs_kernels_and_says_so_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    with pytest.warns(UserWarning, match="Tesla T4 keeps") as caught:
        assert not any(aten.serves(torch.device("cuda", 99)) for _ in range(2))
    assert len(caught) == 1


@needs_gpu
def test_float32_follows_pytorchs_tf32_setting(monkeypatch):
    with served() as programs:
        for setting in "ieee", "tf32":
            monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", setting)
            with_gradients(grouped, *layer("cuda"))
    assert [program.options.precision for program in programs] == ["full", "full", "fast", "fast"]
