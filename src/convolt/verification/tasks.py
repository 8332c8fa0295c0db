"""Calls to check: seeded ones of the sizes that networks have."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from random import Random
from typing import Any, NamedTuple

from ..columns import col2im, im2col
from ..matmul import gemm
from ..plans import request
from ..problem import Call, ConvCall, Spec
from ..problem.arguments import ACTIVATIONS, PADDING_MODES
from ..problem.convolution_call import FLOAT8
from ..problem.views import FLOAT8S

WIDTHS = (16, 24, 32, 32, 48, 64, 64, 96, 128, 128, 192, 256, 320, 512)
SIDES = {1: (1000, 4096, 8191), 2: (7, 14, 28, 30, 56, 64, 128), 3: (8, 16, 20, 32, 64)}
KINDS = "dense gemm narrow depthwise stem dense grouped gemm head narrow depthwise ragged pointwise patch unfold"
FURTHER_KINDS = "padded long fir"
FLOAT8_KINDS = "dense pointwise stem grouped ragged depthwise"
FURTHER_SHARE = 12  # one of those for this many of the others
VERY_LONG = 2**20  # terms


class Task(NamedTuple):
    call: Any
    specs: tuple[Spec | None, ...]
    precision: str = "full"

    @property
    def dtype(self) -> str:
        return next(spec.dtype for spec in self.specs if spec)

    def __str__(self) -> str:
        call, arrays = self.call, zip(self.call.operands, self.specs)
        usual = call._field_defaults
        given = {k: v for k, v in call._asdict().items() if k != "name" and v != usual.get(k)}
        words = [f"{name} {spec.shape} strides {spec.strides}" for name, spec in arrays if spec]
        words += (f"{name}={value}" for name, value in given.items())
        return f"{call.name} in {self.dtype} ({self.precision}): {', '.join(words)}"


def _layer(kind: str, rng: Random, rank: int) -> tuple[int, ...]:
    """Groups, each one's input and output channels, the filter's size and the stride."""
    c, k = rng.choice(WIDTHS), rng.choice(WIDTHS)
    sizes = {1: (3, 4, 7, 15, 31), 2: (3, 3, 5, 7, 7, 13), 3: (3, 3, 5)}[rank]
    stride, group = rng.choice((1, 1, 1, 2)), rng.choice((2, 4, 8, 16, 24))
    return {
        "dense": (1, c, k, 3, stride),
        "narrow": (1, rng.choice(WIDTHS[:7]), rng.choice(WIDTHS[:7]), rng.choice(sizes[:3]), 1),
        "stem": (1, rng.randint(1, 4), min(k, 96), rng.choice(sizes[:4]), stride),
        "head": (1, min(c, 128), rng.randint(1, 4), rng.choice((1, 3)), 1),
        "ragged": (1, rng.randint(5, 90), rng.randint(5, 90), rng.randint(2, 3), stride),
        "pointwise": (1, c, k, 1, stride),
        "patch": (1, rng.choice((3, c)), k, *[rng.choice((2, 4))] * 2),
        "depthwise": (min(c, 128), 1, rng.choice((1, 1, 1, 2)), rng.choice(sizes), stride),
        "grouped": (rng.choice((4, 8, 16)), group, group, 3, stride),
    }[kind]


def convolution(kind: str, rng: Random, dtype: str) -> tuple[Call, Sequence[Spec | None]]:
    rank, transposed, last = rng.choice((1, 2, 2, 3)), rng.random() < 0.15, rng.random() < 0.6
    groups, c, k, size, stride = _layer(kind, rng, rank)
    dilation = rng.choice((1, 1, 1, 1, 2)) if stride == 1 else 1
    padding = 0 if kind == "patch" else dilation * (size // 2)
    wanted = rng.choice(("output", "input", "weight"))
    fused = wanted == "output" and rng.random() < 0.4
    activation = rng.choice(ACTIVATIONS) if fused else None
    name = f"conv{'_transpose' * transposed}{rank}d"
    call = ConvCall.parse(name, rank, transposed, stride, padding, dilation, groups, activation=activation)
    side = rng.choice(SIDES[rank])
    batch = min(max(2 ** rng.randint(19, 25) // (side**rank * groups * max(c, k)), 1), 128)
    input = (batch, groups * c, *[side] * rank)
    weight = (*((groups * c, k) if transposed else (groups * k, c)), *[size] * rank)
    output = call.geometry(input, weight)[2]
    shapes = (input, wanted != "input"), (weight, wanted != "weight"), (output, wanted != "output")
    specs = [Spec(shape, dtype, channels_last=last) if read else None for shape, read in shapes]
    specs.append(Spec(output[1:2], dtype) if fused else None)
    specs.append(Spec(output, dtype, channels_last=last) if fused and rng.random() < 0.5 else None)
    return call._replace(wanted=(wanted,), input_shape=input, weight_shape=weight, channels_last=last), specs


def _product(rng: Random, dtype: str) -> tuple[Call, Sequence[Spec | None]]:
    m, n = (rng.choice((1, 8, 16, 64, 200, 1001, 1024, 1792, 4096, 4096, 8192)) for _ in range(2))
    k, batch = rng.choice((16, 64, 512, 2051, 4096, 4096, 32768)), rng.choice(((), (), (), (3,)))
    trans_a, trans_b = rng.random() < 0.3, rng.random() < 0.6
    a, b = Spec((*batch, *((k, m) if trans_a else (m, k))), dtype), Spec((n, k) if trans_b else (k, n), dtype)
    c = Spec((m, n), dtype) if rng.random() < 0.25 and dtype not in FLOAT8S else None
    return request(gemm, a, b, c, trans_a=trans_a, trans_b=trans_b, alpha=0.5 if c else 1.0)


def _long(rng: Random, dtype: str) -> tuple[Call, Sequence[Spec | None]]:
    """Sums so long that, kept in one tensor-core accumulator, they would visibly shrink."""
    return request(gemm, Spec((6, VERY_LONG), dtype), Spec((6, VERY_LONG), dtype), trans_b=True)


def _fir(rng: Random, dtype: str) -> tuple[Call, Sequence[Spec | None]]:
    """One filter over one channel, as `signal` runs it."""
    input, taps = rng.choice((((9000,), (301,)), ((150, 300), (9, 5)), ((6, 70, 200), (3, 3, 3))))
    call = ConvCall.parse(f"conv{len(taps)}d", len(taps), False, padding="same")
    return call, (Spec((1, 1, *input), dtype), Spec((1, 1, *taps), dtype), None, None, None)


def _unfolding(rng: Random, dtype: str) -> tuple[Call, Sequence[Spec | None]]:
    if rng.random() < 0.5:
        return request(im2col, Spec((2, 5, 30, 30), dtype), 3, padding=1)
    return request(col2im, Spec((2, 45, 900), dtype), (30, 30), 3, padding=1)


def _padded(rng: Random, dtype: str) -> tuple[Call, Sequence[Spec | None]]:
    call: Any
    while True:
        call, specs = convolution(rng.choice(("dense", "narrow", "depthwise")), rng, dtype)
        if not call.transposed and call.padding[0][0] < call.input_shape[-1]:
            return call._replace(padding_mode=rng.choice(PADDING_MODES[1:])), specs


def _wide(rng: Random, dtype: str) -> tuple[Call, Sequence[Spec | None]]:
    """A layer that Winograd's algorithm serves on a GPU."""
    call: Any
    while True:
        call, specs = convolution("dense", rng, dtype)
        if call.wanted != ("weight",) and max(*call.stride, *call.dilation) == 1:
            return call, specs


def _float8(kind: str, rng: Random) -> tuple[Call, Sequence[Spec | None]]:
    """A forward pass, most often with a scale for each channel."""
    call: Any
    while True:
        call, (x, w, _, bias, residual) = convolution(kind, rng, "bfloat16")
        if x and w and not call.transposed:
            x, w = (Spec(spec.shape, FLOAT8, spec.strides) for spec in (x, w))
            scale = Spec(w.shape[:1] if rng.random() < 0.75 else (), "float32")
            return call._replace(scale=None), (x, w, scale, bias, residual)


def seeded(count: int, dtypes: Sequence[str], seed: int = 0) -> Iterator[Task]:
    """Every kind of layer and of product in turn, with the rank, sizes, pass, layout and type drawn at random.

    Some further ones follow those `count`: other padding modes, very long sums, filters over one channel, wide
    layers at "fastest", and layers in float8.
    """
    rng = Random(seed)
    makers: dict[str, Callable[..., Any]] = {"gemm": _product, "unfold": _unfolding, "padded": _padded, "long": _long}
    makers["fir"] = _fir
    for kind in *islice(cycle(KINDS.split()), count), *islice(cycle(FURTHER_KINDS.split()), count // FURTHER_SHARE):
        unserved = () if kind == "gemm" else FLOAT8S
        if not (served := [dtype for dtype in dtypes if dtype not in unserved]):
            continue
        dtype = rng.choice(served + [dtype for dtype in served if dtype in ("bfloat16", "float32")])
        call, specs = makers[kind](rng, dtype) if kind in makers else convolution(kind, rng, dtype)
        yield Task(call, tuple(specs), rng.choice(("full", "fast")) if dtype == "float32" else "full")
    served = [dtype for dtype in dtypes if dtype in ("float16", "bfloat16", "float32")]
    for dtype in islice(cycle(served), count // FURTHER_SHARE):
        call, specs = _wide(rng, dtype)
        yield Task(call, tuple(specs), "fastest")
    for kind in islice(cycle(FLOAT8_KINDS.split()), count // FURTHER_SHARE if FLOAT8 in dtypes else 0):
        call, specs = _float8(kind, rng)
        yield Task(call, tuple(specs))
