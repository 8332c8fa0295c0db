"""The normalisation kernels against PyTorch in float64, on a GPU or simulated."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import SITES, random, run
from support.tensors import assert_near, needs_gpu, normal, widened, with_gradients

from convolt import runtime
from convolt.arrays import numpy as host
from convolt.problem import Spec, arguments
from convolt.problem.normalisation import FoldingCall, NormalisationCall, NormalisationGradientCall, Sets
from convolt.settings import Options
from convolt.torch.autograd import activate

ROUNDING = {"float32": 2e-6, "float16": 2**-10, "bfloat16": 2**-7}


def launch(call, *arrays):
    site = SITES["portable"]
    return run(site, site.program(call, [a if a is None else host.spec(a) for a in arrays], Options()), arrays)


def tensor(array):
    return torch.from_numpy(array.astype("float64")).contiguous().requires_grad_()


def by_torch(sets, activation, x, *affine):
    y = F.batch_norm(x, None, None, *affine, training=True) if sets.pooled else F.group_norm(x, sets.groups, *affine)
    return activate(activation, y)


@pytest.mark.parametrize("layout", ["first", "last", "turned"])
@pytest.mark.parametrize(
    ("shape", "sets", "dtype", "activation"),
    [
        ((2, 32, 8, 12, 12), Sets(32, False), "bfloat16", ("leaky_relu", 0.2)),
        ((5, 72, 7, 7), Sets(72, True), "float16", "relu"),
        ((3, 6, 1100), Sets(6, True), "float32", None),
        ((2, 12, 9, 10), Sets(3, False), "float32", "silu"),
        ((2, 1, 5000), Sets(1, False), "bfloat16", "gelu"),
        ((1, 600, 3), Sets(1, False), "float32", "gelu_tanh"),
        ((4, 5, 1, 1), Sets(5, True), "float32", "tanh"),
        ((2, 3, 33), Sets(3, False), "float16", "sigmoid"),
    ],
)
def test_forward_and_backward(shape, sets, dtype, activation, layout):
    """A turned result is channels-first, from an input that is not."""
    x, activation = random(shape, dtype, "first" if layout == "first" else "last"), arguments.activation("", activation)
    affine = [random(shape[1:2], seed=seed) for seed in (1, 2)] if dtype != "float16" else []
    dy = np.empty_like(x, order="C" if layout == "turned" else "K")
    dy[...] = normal(*shape, dtype=torch.bfloat16, seed=7).double().numpy()
    parameters = [np.zeros(shape[1], "float32"), *affine] if affine else [None] * 3
    call = NormalisationCall(sets, activation, 1e-5, 0.0, dtype, layout == "turned")
    y, moments = launch(call, x, *parameters, None, None, None)
    dx, *gradients = launch(NormalisationGradientCall(sets, activation), x, *parameters, moments, dy)
    expected = with_gradients(lambda *t: by_torch(sets, activation, *t), *map(tensor, (x, *affine)))
    assert_near(map(tensor, (y, dx)), expected[:2], ROUNDING[dtype])
    assert_near(map(tensor, gradients[1:]), expected[2:], 1e-5)
    assert y.flags.c_contiguous or layout == "last"
    for dbias in gradients[:1]:
        terms = expected[1].transpose(0, 1).flatten(1).numpy()
        assert (abs(dbias - terms.sum(1)) <= 1e-5 * abs(terms).sum(1)).all()


@pytest.mark.parametrize("layout", ["first", "last"])
def test_statistics_stay_accurate_when_the_mean_is_large(layout):
    x = random((3, 4, 5000), "float32", layout)
    x += 1e4
    _, moments = launch(NormalisationCall(Sets(4, True), None, 0.0, 0.0, "float32"), x, *[None] * 6)
    exact = x.astype("float64")
    np.testing.assert_allclose(moments[0, :, 0], exact.mean((0, 2)), rtol=1.2e-7)
    np.testing.assert_allclose(moments[0, :, 1], 1 / exact.std((0, 2)), rtol=5e-5)


@pytest.mark.parametrize(("last", "turned"), [(False, False), (True, False), (True, True)])
def test_tensors_move_in_16_byte_accesses(last, turned):
    x, scale = Spec((2, 32, 64, 64, 64), "bfloat16", channels_last=last), Spec((32,))
    sets, relu, dy = Sets(32, False), arguments.activation("", "relu"), Spec(x.shape, x.dtype) if turned else x
    for call, specs in (
        (NormalisationCall(sets, relu, 1e-5, 0.0, "bfloat16", turned), [x, None, scale, scale, None, None, None]),
        (NormalisationGradientCall(sets, relu), [x, None, scale, scale, Spec((2, 32, 2)), dy]),
    ):
        program = runtime.Program(call, specs, Options(), "sm_90")
        for step in program.schedule.steps[::2]:
            accesses = re.findall(r"(?:ld|st)\.global(\S+)", program.backend.source([step], program.device))
            assert accesses.count(".v4.b32") >= 4
            assert not any(access.endswith("16") for access in accesses)


@pytest.mark.parametrize(("bias", "momentum"), [(None, 0.1), (Spec((32,)), None)])
def test_what_only_some_layers_have_compiles(bias, momentum):
    """The interpreter takes code that the compiler refuses."""
    x, each = Spec((2, 32, 8, 8), "bfloat16", channels_last=True), Spec((32,))
    sets = Sets(4, False) if bias else Sets(32, True)
    tracking = [x, bias, None, None, each, each, Spec((), "int64")]
    for call, specs, name in (
        (NormalisationCall(Sets(32, True), None, 1e-5, momentum, "bfloat16"), tracking, "combine_statistics"),
        (NormalisationGradientCall(sets, None), [x, each, None, None, Spec((2, sets.groups, 2)), x], "input_gradient"),
        (FoldingCall(1e-5, "bfloat16", bool(bias)), [Spec((32, 8, 3, 3)), bias, None, None, each, each], "fold"),
    ):
        program = runtime.Program(call, specs, Options(), "sm_90")
        assert f".entry {name}(" in program.backend.source(program.schedule.steps, program.device)


@needs_gpu
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("sets", [Sets(32, True), Sets(32, False), Sets(8, False)])
def test_a_tensor_that_fills_the_gpu_gives_the_same_bits_each_time(sets, last):
    x = normal(2, 32, 32, 48, 64, device="cuda", dtype=torch.bfloat16, last=last, grad=True)
    affine = [normal(32, device="cuda", dtype=torch.float32, grad=True, seed=seed) for seed in (1, 2)]
    dy = torch.empty_like(x).copy_(normal(*x.shape, dtype=torch.bfloat16, seed=7))
    silu = arguments.activation("", "silu")

    def both():
        y, moments = runtime.run(
            NormalisationCall(sets, silu, 1e-5, 0.0, "bfloat16"), (x, None, *affine, None, None, None)
        )
        return y, *runtime.run(NormalisationGradientCall(sets, silu), (x, None, *affine, moments, dy))

    got = both()
    wide = [widened(t).detach().contiguous().cuda().requires_grad_() for t in (x, *affine)]
    assert_near(got, with_gradients(lambda *t: by_torch(sets, silu, *t), *wide), ROUNDING["bfloat16"])
    assert all(map(torch.equal, got, both()))
