"""Forward convolution in float8, on every back end that has the type, against the float64 reference."""

from random import Random

import numpy as np
import pytest
import torch
from support import SITES, check, random
from support.checking import operands
from support.hopper import check_using, on_a_gpu
from support.sites import GPU

import convolt
from convolt import Spec, conv1d, conv2d, conv3d, reference
from convolt.arrays.torch import to_numpy
from convolt.problem.arguments import PADDING_MODES
from convolt.settings import Options
from convolt.torch import standard
from convolt.verification import guarded, shrinking, spot_check, tasks

E4 = "float8_e4m3fn"
FUNCTIONS = {3: conv1d, 4: conv2d, 5: conv3d}
DEVICES = ["cpu", *["cuda"] * GPU]
each_site = pytest.mark.parametrize("site", [SITES[name] for name in ("cpu", "portable", "hopper")], ids=str)


def layer(input, weight, layout="last", scale="channels", added=(), **arguments):
    """A function, its input and weight, and its other arguments, with a random scale and the arrays in `added`."""
    function, x, w = FUNCTIONS[len(weight)], random(input, E4, layout), random(weight, E4, layout, 1)
    result = convolt.plan(function, x, w, **arguments).program.results[0]
    scales = {"channels": random(weight[:1], "float32", "gaps", 2), "one": np.full((1, 1), -0.3, "float32")}
    arrays = {"bias": random(weight[:1], result.dtype, seed=3), "residual": random(result.shape, result.dtype, layout)}
    return (function, x, w), arguments | {"scale": scales.get(scale, scale)} | {name: arrays[name] for name in added}


BOTH = "bias", "residual"
LAYERS = {
    "1-D": layer((2, 24, 37), (20, 24, 3), "first", added=BOTH, padding="causal", activation="relu"),
    "2-D into float32": layer((1, 32, 7, 6), (24, 32, 3, 3), added=["bias"], padding=1, out_dtype="float32"),
    "3-D, strided": layer((1, 16, 4, 5, 6), (8, 16, 2, 3, 3), scale=-0.25, stride=2, padding=1, out_dtype="float16"),
    "pointwise": layer((2, 40, 5, 5), (24, 40, 1, 1), added=["bias"]),
    "depthwise": layer((4, 6, 7), (4, 1, 3, 3), "first", groups=4),
    "reflected": layer((1, 3, 20), (8, 3, 3), scale="one", padding=1, padding_mode="reflect"),
}


@each_site
@pytest.mark.parametrize("name", LAYERS)
def test_layers(site, name):
    check(site, *LAYERS[name][0], **LAYERS[name][1])


@pytest.mark.parametrize(
    ("wanted", "case"),
    [
        ({"depth": 128, "split": False}, layer((1, 160, 9, 9), (24, 160, 3, 3), added=BOTH, padding=1)),
        ({"split": True}, layer((1, 256, 40), (16, 256, 5), added=["bias"], activation="silu")),
        ({"depth": 32}, layer((1, 64, 3, 4, 8), (16, 32, 2, 2, 2), groups=2, out_dtype="float16")),
    ],
    ids=["a shallow last block", "split", "groups"],
)
def test_the_pipeline_promotes_its_sums(wanted, case):
    check_using("pipeline", {"kernel": "im2col", "promotes": True} | wanted, *case[0], **case[1])


def test_scales_along_the_rows_of_a_product():
    """Few output channels become the columns of wgmma, and few pixels do too."""
    arrays, arguments = layer((1, 64, 2, 4), (72, 64, 1, 1))
    check_using("gemm", {"kernel": "gemm", "columns": 8}, *arrays, **arguments)


@on_a_gpu
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("tile", [(192, 128, 1), (128, 176, 1), (128, 192, 2)], ids=str)
def test_wide_tiles(layout, tile):
    arrays, arguments = layer((2, 256, 24, 24), (2 * tile[1], 256, 3, 3), layout, added=BOTH, padding=1)
    check_using("pipeline", dict(zip(("rows", "columns", "cluster"), tile), split=False), *arrays, **arguments)


@pytest.mark.parametrize("site", [SITES["cpu"], pytest.param(SITES["hopper"], marks=on_a_gpu)], ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_random_layers(site, seed):
    rng = Random(seed)
    rank, groups, c, k = seed % 3 + 1, rng.choice([1, 1, 3]), rng.choice([1, 5, 48, 64]), rng.choice([1, 7, 40])
    arrays, arguments = layer(
        (2, groups * c, *(rng.randint(5, 9) for _ in range(rank))),
        (groups * k, c, *(rng.randint(1, 3) for _ in range(rank))),
        rng.choice(["first", "last", "offset", "gaps"]),
        added=BOTH[: rng.randint(0, 2)],
        stride=rng.randint(1, 2),
        padding=rng.randint(-1, 2),
        padding_mode=rng.choice(PADDING_MODES),
        groups=groups,
    )
    check(site, *arrays, **arguments)


@each_site
def test_a_nan_stays_in_its_windows_and_group(site):
    (function, x, w), arguments = layer((1, 32, 12), (16, 16, 3), groups=2)
    x[0, 16, 5] = np.nan
    check(site, function, x, w, **arguments)


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_89", "sm_90", "sm_120", "cpu"])
def test_check_has_float8_layers_and_all_are_planned(target):
    found = [task for task in tasks.seeded(72, [E4]) if task.call.name != "gemm"]
    assert len(found) == 6
    for task in found:
        small = shrinking.smaller(task, 3e8)
        assert small.specs[2] == task.specs[2]
        assert convolt.runtime.Program(small.call, small.specs, Options("fastest"), target).schedule.steps


def test_the_sampled_check_knows_the_scales():
    call, specs, _ = operands(*LAYERS["pointwise"][0], **LAYERS["pointwise"][1])
    program = SITES["cpu"].program(call, specs, Options())
    spot_check.verify(program)
    problem = program.problem
    program.problem = problem._replace(epilogue=problem.epilogue._replace(alpha=1.0))
    with pytest.raises(guarded.WrongResult):
        spot_check.verify(program)


X, W, SCALE = random((2, 16, 6, 6), E4), random((8, 16, 3, 3), E4), random((8,))
BIAS = random((8,), seed=1)


def tensor(array, device="cpu"):
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name)).to(device)


def assert_right(got):
    """`got` must be the layer of X, W, SCALE and BIAS, in float32."""
    call, _, arrays = operands(conv2d, X, W, BIAS, scale=SCALE, out_dtype="float32")
    x, w = (torch.from_numpy(array.astype("float64")) for array in (X, W))
    expected = torch.nn.functional.conv2d(x, w).numpy() * SCALE[:, None, None] + BIAS[:, None, None]
    assert got.dtype == "float32"
    guarded.compare([got], [expected], reference.tolerances(call, arrays, "float32"))


def scaled(x, w, bias, scale):
    return conv2d(x, w, bias, scale=scale, out_dtype=torch.float32 if torch.is_tensor(x) else np.float32)


def test_numpy_and_plans():
    assert conv2d(X, W).dtype == convolt.depthwise_conv2d(X[:, :8], W[:, :1], scale=2).dtype == "bfloat16"
    assert_right(scaled(X, W, BIAS, SCALE))
    plan = convolt.plan(conv2d, Spec(X.shape, E4), W, BIAS, scale=SCALE, out_dtype="float32")
    assert_right(plan(X, W, BIAS, SCALE))
    assert_right(plan.bind(W, BIAS)(X, SCALE))


@pytest.mark.parametrize("device", DEVICES)
def test_pytorch(device):
    x, w, bias, scale = arrays = [tensor(array, device) for array in (X, W, BIAS, SCALE)]
    with torch.autocast(device):
        assert_right(to_numpy(scaled(*arrays)))
    assert_right(to_numpy(torch.vmap(scaled, (None, None, None, 0))(x, w, bias, scale[None])[0]))
    assert_right(to_numpy(torch.compile(scaled, backend="aot_eager", fullgraph=True)(*arrays)))
    for result in scaled(x, w, bias, scale.requires_grad_()), conv2d(x, w.requires_grad_()):
        with pytest.raises(TypeError, match=r"float8 .* gradients"):
            result.sum().backward()


def test_the_standard_operators_for_onnx():
    call, _, arrays = operands(conv2d, X, W, BIAS, scale=SCALE, out_dtype="float32")
    assert_right(to_numpy(standard.apply(call, [a if a is None else tensor(a) for a in arrays])))


def test_jax():
    jnp, jax = pytest.importorskip("jax.numpy"), pytest.importorskip("jax")
    arrays = [jnp.asarray(array) for array in (X, W, BIAS, SCALE)]
    assert_right(np.asarray(jax.jit(scaled)(*arrays)))
    with pytest.raises(TypeError, match="float8 convolution has no gradients"):
        jax.grad(lambda scale: scaled(*arrays[:3], scale).sum())(arrays[3])


WIDE = X.astype("float32"), W.astype("float32")
REFUSED = {
    "weight has type float32; in float8, input and weight must both": lambda: conv2d(X, WIDE[1]),
    "input has type float32; in float8": lambda: conv2d(WIDE[0], W),
    "weight has type float8_e5m2": lambda: conv2d(X, W.astype("float8_e5m2")),
    "scale and out_dtype are for float8_e4m3fn": lambda: conv2d(*WIDE, scale=SCALE),
    "are for float8_e4m3fn arrays, but input has type float32": lambda: conv2d(*WIDE, out_dtype="float16"),
    "out_dtype must be one of": lambda: conv2d(X, W, out_dtype=E4),
    "bias has type float32, expected bfloat16": lambda: conv2d(X, W, BIAS),
    "scale has type int64": lambda: conv2d(X, W, scale=np.arange(8)),
    "scale must be a real number": lambda: conv2d(X, W, scale="2"),
    r"scale has shape \(4,\), expected one element or \(8,\)": lambda: conv2d(X, W, scale=SCALE[:4]),
    "not served in transposed convolutions": lambda: convolt.conv_transpose2d(X[:, :8], W),
    "not served in .* gradients": lambda: convolt.grad.conv2d_input(X.shape, W, X[:, :8, :4, :4]),
    "stream: float8": lambda: convolt.stream(conv2d, W),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_served(message):
    with pytest.raises((convolt.ArgumentError, convolt.ArgumentTypeError), match=message):
        REFUSED[message]()
