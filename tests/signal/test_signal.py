"""`convolt.signal` against `scipy.signal`, on each array library. CuPy and CUDA tensors need a GPU."""

import itertools
import math
from fractions import Fraction
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import scipy.signal
import torch

import convolt
from convolt import signal
from convolt.signal import arguments, choice, costs, fourier_cuda, nonfinite, tiling
from convolt.signal.libraries import numpy_fft
from convolt.signal.libraries import torch as tensors

MODES, METHODS, OPS = ("full", "same", "valid"), ("auto", "direct", "fft"), ("convolve", "correlate")
FLOATS = ("float32", "float64", "complex64", "complex128")
WHOLE = ("bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64")


class Library(NamedTuple):
    name: str
    put: object
    get: object

    def __call__(self, op, in1, in2, *args):
        given = self.put(in1), self.put(in2)
        got = getattr(signal, op)(*given, *args)
        assert type(got) is type(given[0])
        for before, after in zip((in1, in2), given):
            np.testing.assert_array_equal(self.get(after), before)
        return self.get(got)


@pytest.fixture(params=["numpy", "torch", "cuda", "cupy"])
def library(request):
    name = request.param
    if name == "numpy":
        return Library(name, lambda a: a.copy("K"), np.asarray)
    if name != "torch" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if name == "cupy":
        cupy = pytest.importorskip("cupy")
        return Library(name, cupy.asarray, cupy.asnumpy)
    device = "cuda" if name == "cuda" else "cpu"
    return Library(name, lambda a: torch.from_numpy(a.copy("K")).to(device), lambda t: t.cpu().numpy())


@pytest.fixture
def replanned():
    arguments.planned.cache_clear()
    yield
    arguments.planned.cache_clear()


@pytest.fixture
def fft_is_free(replanned, monkeypatch):
    """So that "auto" takes the FFT, and mends its result, on problems that are small enough to check."""
    monkeypatch.setattr(choice, "least_cost", lambda *_: 0)
    cost = tiling.Tiling.cost
    monkeypatch.setattr(tiling.Tiling, "cost", lambda self: 1e-9 * cost(self))


def values(rng, shape, dtype):
    if dtype in WHOLE:
        if dtype == "bool":
            return rng.random(shape) < rng.choice([0.05, 0.5])
        facts, most = np.iinfo(dtype), 2 ** int(rng.choice([3, 12, 28, 64]))
        return rng.integers(max(facts.min, -most), min(facts.max, most), shape, dtype, endpoint=True)
    made = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if "complex" in dtype else 0)
    return made.astype(dtype, order=rng.choice(["C", "C", "F"]))


def shapes(rng, mode):
    rank = rng.choice([1, 1, 1, 2, 2, 3, 4, 5])
    most = {1: 700, 2: 45, 3: 11, 4: 5, 5: 3}[rank]
    first = rng.integers(1, most + 1, rank)
    second = rng.integers(1, rng.choice([4, most // 2 + 2, most + 1]), rank)
    if mode == "valid":
        second = np.minimum(first, second)
    return (tuple(first), tuple(second))[:: rng.choice([1, 1, -1])]


def assert_close(got, op, in1, in2, mode, method):
    """Each element within the documented bound: that of its own window if "direct", else that of the whole arrays."""
    wide = np.result_type(in1, in2, np.float64)
    expected = getattr(scipy.signal, op)(in1.astype(wide), in2.astype(wide), mode, "direct")
    assert got.shape == expected.shape and got.flags.c_contiguous
    a, b = abs(in1.astype(wide)), abs(in2.astype(wide))
    unit = max(np.finfo(np.promote_types(got.dtype, np.float32)).eps / 2, 2**-52)
    bound = (8 + math.sqrt(min(a.size, b.size))) * unit * getattr(scipy.signal, op)(a, b, mode, "direct")
    if method != "direct":
        bound = bound + 8 * unit * np.linalg.norm(a) * np.linalg.norm(b)
    rounding = np.finfo(got.dtype).eps / 2 * abs(expected) + np.finfo(got.dtype).smallest_subnormal
    assert (abs(got - expected) <= bound + rounding).all()


@pytest.mark.parametrize("method", METHODS)
def test_random_reals_and_complex(library, method):
    for seed in range(60):
        rng, op, mode = np.random.default_rng(seed), OPS[seed % 2], MODES[seed % 3]
        types = [rng.choice(FLOATS), rng.choice([*FLOATS, "float16", "uint8", "bool"])][:: rng.choice([1, -1])]
        in1, in2 = map(values, [rng] * 2, shapes(rng, mode), types if seed % 5 < 3 else [rng.choice(FLOATS)] * 2)
        got = library(op, in1, in2, mode, method)
        assert got.dtype == np.result_type(in1, in2)
        assert_close(got, op, in1, in2, mode, method)


@pytest.mark.parametrize("method", METHODS)
def test_random_integers_are_exact_and_wrap_as_scipys_do(library, method):
    for seed in range(54):
        rng, op, mode = np.random.default_rng(seed), OPS[seed % 2], MODES[seed // 18]
        types = [WHOLE[seed % 9]] * 2 if seed % 4 else rng.choice(["bool", "uint8", "int8", "int32", "int64"], 2)
        in1, in2 = map(values, [rng] * 2, shapes(rng, mode), types)
        got, dtype = library(op, in1, in2, mode, method), np.result_type(in1, in2)
        expected = getattr(scipy.signal, op)(in1.astype(np.int64), in2.astype(np.int64), mode, "direct")
        np.testing.assert_array_equal(got, expected.astype(dtype), strict=True)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("bits", [7, 11, 17, 23])
def test_long_sums_of_the_largest_integers_are_exact(library, method, bits):
    in1, in2 = np.full(20000, 2**bits - 1), np.full(9000, 1 - 2**bits)
    terms = np.minimum(np.minimum(np.arange(1, 29000), np.arange(28999, 0, -1)), 9000)
    np.testing.assert_array_equal(library("convolve", in1, in2, "full", method), terms * in1[0] * in2[0])


def test_any_tiling_gives_the_same_result(library, replanned, monkeypatch):
    def at_random(window, itemsize, rates):
        rank = len(window.sizes)
        choices = [tiling.cuts_of(*axis, last=i == rank - 1) for i, axis in enumerate(zip(*window[:4]))]
        cuts = tuple(options[rng.integers(len(options))] for options in choices)
        return tiling.Tiling(cuts, itemsize, rates._replace(run_bytes=2 ** rng.integers(8, 16)))

    monkeypatch.setattr(costs, "PYTHON_THREAD", 1e-3)
    monkeypatch.setattr(numpy_fft, "SLAB_BYTES", 512)
    monkeypatch.setattr(tiling, "cheapest", at_random)
    for seed in range(48):
        rng, op, mode = np.random.default_rng(seed), OPS[seed % 2], MODES[seed % 3]
        first = rng.integers(9, (900, 60, 22)[rank := seed // 16], rank + 1)
        in1, in2 = (values(rng, shape, FLOATS[seed % 4]) for shape in (first, rng.integers(1, 9 - rank, rank + 1)))
        assert_close(library(op, in1, in2, mode, "fft"), op, in1, in2, mode, "fft")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("first", "second"),
    [((300_001,), (40_000,)), ((50_000,), (49_000,)), ((700, 600), (301, 200)), ((300, 400, 3), (9, 9, 1))],
)
def test_large_transforms(library, dtype, first, second):
    rng = np.random.default_rng(0)
    in1, in2 = values(rng, first, dtype), values(rng, second, dtype)
    expected = scipy.signal.fftconvolve(in1.astype(complex), in2.astype(complex), "same")
    got = library("convolve", in1, in2, "same", "fft")
    assert abs(got - expected).max() < 16 * np.finfo(dtype).eps * abs(expected).max()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run these kernels on the GPU")
@pytest.mark.parametrize(
    ("first", "second", "dtype", "block"),
    [((50,), (7,), "complex64", 16), ((20, 21), (3, 4), "float32", 12), ((2, 9, 17), (1, 2, 3), "float64", 12)],
)
def test_the_cuda_passes_in_the_interpreter(first, second, dtype, block, fft_is_free, monkeypatch):
    from support import simulator

    from convolt.backends import cuda

    def load(steps, slots, gpu):
        assert all(cuda.compiled(step, 80).cubin for step in steps)
        return simulator.load(steps, slots, gpu)

    def in_blocks(window, itemsize, rates):
        choices = [tiling.cuts_of(*axis, last=False) for axis in zip(*window[:4])]
        cuts = (min(cuts, key=lambda cut: (cut.block > 1, abs(cut.block - block))) for cuts in choices)
        return tiling.Tiling(tuple(cuts), itemsize, rates)

    monkeypatch.setattr(tiling, "cheapest", in_blocks)
    monkeypatch.setattr(tensors, "rates", lambda place: costs.CUDA)
    monkeypatch.setattr(fourier_cuda, "backend", lambda _: SimpleNamespace(load=load, device=lambda *_: None))
    monkeypatch.setattr(nonfinite, "mended", lambda *_: torch.tensor(0.0))
    rng = np.random.default_rng(0)
    in1, in2 = values(rng, first, dtype), values(rng, second, dtype)
    got = signal.correlate(torch.tensor(in1), torch.tensor(in2), "same").numpy()
    assert_close(got, "correlate", in1, in2, "same", "fft")
    in1.flat[-1] = np.inf
    assert (signal.correlate(torch.tensor(in1), torch.tensor(in2), "same") == 0).all()  # what stands in for the mending


def by_definition(in1, in2):
    full = np.zeros([n + k - 1 for n, k in zip(in1.shape, in2.shape)], np.result_type(in1, in2))
    for tap in np.ndindex(in2.shape):
        full[tuple(slice(t, t + n) for t, n in zip(tap, in1.shape))] += in1 * in2[tap]
    return full


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", ["auto", "direct"])
def test_nan_and_infinity_stay_in_their_windows(library, method, fft_is_free):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        operands = [values(rng, shape, FLOATS[seed % 2]) for shape in shapes(rng, "full")]
        for value in rng.choice([np.nan, np.inf, np.inf, -np.inf, 0], 4):
            spoilt = operands[int(rng.random() < 0.25)]
            spoilt.flat[rng.integers(spoilt.size)] = value
        with np.errstate(invalid="ignore"):
            expected = by_definition(*(a.astype(float) for a in operands))
        np.testing.assert_allclose(library("convolve", *operands, "full", method), expected, atol=2e-4, rtol=0)


def test_auto_mends_the_fft_rather_than_summing_a_long_filter(library, monkeypatch, replanned):
    mended, calls = nonfinite.mended, []
    monkeypatch.setattr(
        nonfinite,
        "mended",
        lambda window, dtype, direct, *rest: (
            calls.append(dtype) or mended(window, dtype, direct._replace(run=None), *rest)
        ),
    )
    in1, in2 = np.ones(2**19, "complex64"), np.ones(2**17, "float32")
    in1[2**17] = np.nan
    got = library("convolve", in1, in2)
    assert calls == ["float32"] * 2
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(got)), np.arange(2**17, 2**18))


def test_auto_does_not_overflow_where_the_sums_do_not(library, fft_is_free):
    in1, in2 = np.full(4000, 1e38, "float32"), np.full(100, 0.01, "float32")
    assert_close(library("convolve", in1, in2, "valid"), "convolve", in1, in2, "valid", "direct")


def test_float32_keeps_its_precision_whatever_the_options(library):
    rng = np.random.default_rng(0)
    in1, in2 = values(rng, (90, 200), "float32"), values(rng, (3, 3), "float32")
    with convolt.options(precision="fast"):
        assert_close(library("convolve", in1, in2, "same"), "convolve", in1, in2, "same", "direct")


def test_float16_is_rounded_once(library):
    rng = np.random.default_rng(0)
    in1, in2 = values(rng, 900, "float16"), values(rng, 300, "float16")
    for method in METHODS:
        got = library("correlate", in1, in2, "same", method)
        assert got.dtype == np.float16
        assert_close(got, "correlate", in1, in2, "same", method)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("in1", "in2"),
    [
        ([1, 2, 3], (0, 1, 0.5)),
        ([[1, 2], [3, 4]], [[1j, 2]]),
        (3, 2 + 1j),
        (range(9), np.arange(8.0, dtype=">f8")[::-2]),
        (np.broadcast_to(np.float32(2), (5, 4)), np.eye(2, dtype="int16")),
        (np.arange(9, dtype=np.longdouble) / 7, np.ones(2, np.clongdouble)),
        ([Fraction(1, 3), Fraction(1, 7), 2**70], [Fraction(2, 5), 1]),
    ],
)
def test_whatever_scipy_reads(op, in1, in2):
    for mode in MODES:
        got, expected = getattr(signal, op)(in1, in2, mode), getattr(scipy.signal, op)(in1, in2, mode)
        assert type(got) is type(expected) and got.dtype == expected.dtype
        np.testing.assert_array_equal(got, expected)


def test_a_list_joins_the_other_operands_library(library):
    got = signal.convolve(library.put(np.ones(3)), [0.1, 0.2], " Valid", "DIRECT")
    np.testing.assert_array_equal(library.get(got), [0.1 + 0.2] * 2)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (([1], [[1]]), ValueError, "same number of axes"),
        (([], [1]), ValueError, "must not be empty"),
        (([1], [1], "circular"), ValueError, "mode must be one of"),
        (([1], [1], "full", ["fft"]), ValueError, "method must be one of"),
        ((np.ones((2, 3)), np.ones((3, 2)), "valid"), ValueError, "at least as large"),
        ((["a"], [1]), TypeError, "in1 must hold"),
        (([1], [Fraction(1)], "full", "fft"), TypeError, "numeric type"),
        ((np.ones(3), torch.ones(3)), TypeError, "same kind of array"),
        ((torch.ones(3), torch.ones(3, device="meta")), ValueError, "one device"),
        ((np.broadcast_to(1.0, 2**31), [1.0]), ValueError, "the limits"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=f"convolve: .*{words}") as caught:
        signal.convolve(*call)
    assert isinstance(caught.value, convolt.Error)


@pytest.mark.parametrize(("op", "mode"), list(itertools.product(OPS, MODES)))
def test_derivatives(op, mode):
    torch.manual_seed(0)
    for method, dtype in ("direct", torch.float64), ("fft", torch.complex128):
        operands = torch.randn(4, 3, dtype=torch.float64), torch.randn(2, 2, dtype=dtype)
        operands = [a.requires_grad_() for a in operands]

        def function(a, b, method=method):
            return getattr(signal, op)(a, b, mode, method)

        assert torch.autograd.gradcheck(function, operands, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)


def test_lazily_conjugated_tensors():
    torch.manual_seed(0)
    in1, in2 = torch.randn(9, dtype=torch.complex128), torch.randn(1, dtype=torch.complex128)
    torch.testing.assert_close(signal.convolve(in1.conj(), in2.conj().imag), in1.conj() * -in2.imag)


def test_inside_torch_compile():
    compiled = torch.compile(lambda a, b: signal.convolve(a + 1, b) * 2, backend="eager")
    assert compiled(torch.zeros(3), torch.ones(2)).tolist() == [2, 4, 4, 2]
