"""The portable kernels compile for each architecture, fit it, and keep the accesses that make them fast."""

import pytest

import convolt
from convolt import Spec
from convolt.backends.cuda import described, portable
from convolt.backends.cuda.categories import category
from convolt.backends.cuda.common.repair_plan import repair
from convolt.backends.cuda.jit.compiler import compiled, variant
from convolt.planning import Planner
from convolt.plans import request
from convolt.problem import Gather, View


def layer(role="forward", dtype="bfloat16", c=128, k=256, size=(32, 56, 56), last=True, precision="full", **arguments):
    x = Spec((size[0], c * arguments.get("groups", 1), *size[1:]), dtype, channels_last=last)
    call, specs = request(convolt.conv2d, x, Spec((k, c, 3, 3), dtype, channels_last=last), padding=1, **arguments)
    return call.resolve(specs, precision).problem._replace(role=role)


def product(dtype, m=4096, n=4096, k=4096, precision="full", **arguments):
    call, specs = request(convolt.gemm, Spec((m, k), dtype), Spec((n, k), dtype), trans_b=True, **arguments)
    return call.resolve(specs, precision).problem


def relayout(*shape):
    return Gather.copy(*(View.of("array", Spec(shape, "bfloat16", channels_last=last)) for last in (False, True)))


def steps(problem, sm, algorithm=None):
    return Planner(described(f"sm_{sm}"), portable.ALGORITHMS, 1 << 30, algorithm).best(problem).steps


def built(launches, sm):
    """The PTX of launches that fit the target."""
    binaries = [compiled(launch, sm) for launch in launches]
    assert all(binary.shared <= described(f"sm_{sm}").shared_bytes for binary in binaries)
    assert not any("atom." in binary.ptx or " red." in binary.ptx for binary in binaries)
    assert all(("griddepcontrol.wait" in b.ptx) == launch.pdl for b, launch in zip(binaries, launches))
    return "\n".join(binary.ptx for binary in binaries)


@pytest.mark.parametrize(
    ("sm", "algorithm", "problem", "instructions"),
    [
        (75, "implicit_gemm", layer(dtype="bfloat16"), ["fma.rn.f32"]),
        (75, "gemm", product("float8_e4m3fn"), ["fma.rn.f32"]),
        (80, "implicit_gemm", layer(activation="gelu", bias=Spec((256,), "bfloat16")), ["mma.sync", "cp.async.cg"]),
        (80, "implicit_gemm", layer("wgrad", "float32"), [".tf32", "cp.async.cg"]),
        (80, "gemm", product("float8_e4m3fn"), ["mma.sync", "cp.async.cg"]),
        (86, "gemm", product("float32", precision="fast"), [".tf32", "cp.async.cg"]),
        (90, "flat", layer(c=3, k=64, last=False), ["wgmma", "st.global.v4"]),
        (90, "flat", layer("wgrad", "float16", c=1, k=32), ["cp.async.cg"]),
        (90, "gemm", product("float32"), ["wgmma"]),
        (90, "gemm", product("float64"), ["mma.sync"]),
        (90, None, product("bfloat16", m=1), ["ld.global.v4"]),
        (90, "gather", relayout(8, 64, 56, 56), ["ld.global.v4", "st.global.v4"]),
        (100, "implicit_gemm", layer(dtype="float16", padding_mode="reflect"), ["tcgen05.mma"]),
        (100, None, product("float64"), ["add.f64"]),
        (120, "flat", layer(dtype="float64", c=3, k=16), ["f64"]),
        (120, "gemm", product("float8_e5m2"), ["mma.sync"]),
        (120, "direct", layer("dgrad", c=1, k=64, groups=64, stride=2), ["ld.global.v4"]),
    ],
    ids=lambda value: str(value) if isinstance(value, int | str) else getattr(value, "dtype", ""),
)
def test_compiles(sm, algorithm, problem, instructions):
    ptx = built(steps(problem, sm, algorithm), sm)
    assert [name for name in instructions if name not in ptx] == []


@pytest.mark.parametrize(("sm", "role", "flagged"), [(75, "dgrad", True), (90, "forward", True), (100, "wgrad", False)])
def test_repair_compiles(sm, role, flagged):
    flags = View.of("flags", Spec((500,), "int32")) if flagged else None
    assert built(repair(layer(role, c=1, k=64, groups=64), flags, Planner(described(f"sm_{sm}"), (), 0)).steps, sm)


@pytest.mark.parametrize(
    ("m", "n", "k", "sm", "expected"),
    [
        (16, 14336, 4096, 90, "skinny"),
        (64, 64, 401408, 90, "split_k"),
        (401408, 256, 64, 90, "bandwidth_limited"),
        (1792, 2432, 4096, 90, "stream_k"),
        (4096, 4096, 4096, 90, "warp_specialized"),
        (1792, 2432, 4096, 80, "standard"),
    ],
)
def test_gemm_categories(m, n, k, sm, expected):
    assert category(product("bfloat16", m, n, k), described(f"sm_{sm}")) == expected


def test_tiles_of_one_element_and_repeated_operands_compile():
    assert built(repair(layer("wgrad", c=4, k=32, groups=8), None, Planner(described("sm_90"), (), 0)).steps, 90)
    source, result = (View.of("array", Spec((64, 64), "float16", strides)) for strides in ((0, 0), (64, 1)))
    assert built(steps(Gather.copy(source, result), 80), 80)


def test_repair_keeps_the_activation_inside_its_loops():
    problem = layer(c=1, k=64, groups=64, activation="sigmoid")
    assert "ex2" in built(
        repair(problem, View.of("flags", Spec((8,), "int32")), Planner(described("sm_90"), (), 0)).steps, 90
    )


def test_offsets_take_64_bits_only_when_they_must():
    small, large = (steps(layer(size=(batch, 512, 512), c=8, k=8), 80, "flat") for batch in (8, 8200))
    assert "i64" not in variant(small[-1], 80) and "i64" in variant(large[-1], 80)
    assert built(large, 80) and built(steps(relayout(40, 3, 8191, 8191), 80), 80)


@pytest.mark.parametrize("problem", [layer, lambda size: layer("wgrad", size=size), lambda size: layer(c=3, size=size)])
def test_new_sizes_reuse_kernels(problem):
    sizes = [(16 + i, 60 + 3 * i, 100 - i) for i in range(12)]
    assert len({variant(launch, 80) for size in sizes for launch in steps(problem(size=size), 80)}) <= 4
