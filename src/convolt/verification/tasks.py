"""Calls to check: seeded ones of the sizes that networks have, and smaller ones that keep their kernels."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from random import Random
from typing import Any, NamedTuple

from ..columns import col2im, im2col
from ..errors import ArgumentError
from ..matmul import gemm
from ..plans import request
from ..problem import Call, ConvCall, GemmCall, Spec
from ..problem.arguments import ACTIVATIONS
from ..problem.views import FLOAT8S, Shape, dense_strides

WIDTHS = (16, 24, 32, 32, 48, 64, 64, 96, 128, 128, 192, 256, 320, 512)
SIDES = {1: (1000, 4096, 8191), 2: (7, 14, 28, 30, 56, 64, 128), 3: (8, 16, 20, 32, 64)}
KEPT = 16  # a size is shrunk by multiples of this, so that whatever divides it still does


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


def _convolution(kind: str, rng: Random, dtype: str) -> tuple[Call, Sequence[Spec | None]]:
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


def _unfolding(rng: Random, dtype: str) -> tuple[Call, Sequence[Spec | None]]:
    if rng.random() < 0.5:
        return request(im2col, Spec((2, 5, 30, 30), dtype), 3, padding=1)
    return request(col2im, Spec((2, 45, 900), dtype), (30, 30), 3, padding=1)


def seeded(count: int, dtypes: Sequence[str], seed: int = 0) -> Iterator[Task]:
    """Every kind of layer and of product in turn, with the rank, sizes, pass, layout and type drawn at random."""
    rng = Random(seed)
    kinds = "dense gemm narrow depthwise stem dense grouped gemm head narrow depthwise ragged pointwise patch unfold"
    for kind in islice(cycle(kinds.split()), count):
        served = [dtype for dtype in dtypes if kind == "gemm" or dtype not in FLOAT8S]
        if not served:
            continue
        dtype = rng.choice(served + [dtype for dtype in served if dtype in ("bfloat16", "float32")])
        makers: dict[str, Callable[..., Any]] = {"gemm": _product, "unfold": _unfolding}
        call, specs = makers[kind](rng, dtype) if kind in makers else _convolution(kind, rng, dtype)
        yield Task(call, tuple(specs), rng.choice(("full", "fast")) if dtype == "float32" else "full")


def _resized(spec: Spec | None, shape: Shape, whole: Shape | None = None) -> Spec | None:
    """With the same order of axes. One that is broadcast to `whole` stays so."""
    if spec is None:
        return None
    if whole is not None:
        shape = tuple(new if n == old else n for n, old, new in zip(spec.shape[::-1], whole[::-1], shape[::-1]))[::-1]
    order = sorted(range(len(shape)), key=lambda axis: (-spec.strides[axis], spec.shape[axis] == 1))
    return Spec(shape, spec.dtype, dense_strides(shape, order), align=spec.align)


def _halved(size: int) -> int:
    return size - size // (2 * KEPT) * KEPT if size >= 2 * KEPT else size


def _smaller_convolution(call: ConvCall, specs: Sequence[Any]) -> Iterator[tuple[Call, tuple[Spec | None, ...]]]:
    x, w, dy, bias, residual = specs
    input: Any = x.shape if x else call.input_shape
    weight: Any = w.shape if w else call.weight_shape
    output, spatial = call.geometry(input, weight)[2], range(len(input) - call.rank, len(input))
    cuts = [(0, 2)] if len(input) > call.rank + 1 and input[0] > 2 else []
    # The innermost axis decides the most about a kernel, so it is cut last.
    cuts += [(a, -(-input[a] // 2)) for a in sorted(spatial[:-1], key=lambda a: -input[a]) if input[a] > 8]
    for axis, size in [*cuts, (spatial[-1], _halved(input[-1]))]:
        shape = (*input[:axis], size, *input[axis + 1 :])
        try:
            out = call.geometry(shape, weight)[2]
        except ArgumentError:
            continue
        if shape != input:
            arrays = _resized(x, shape), w, _resized(dy, out), bias, _resized(residual, out, output)
            yield call._replace(input_shape=shape), arrays


def _smaller_product(call: GemmCall, specs: Sequence[Any]) -> Iterator[tuple[Call, tuple[Spec | None, ...]]]:
    a, b, c, alpha, bias = specs
    whole = call.result_shape(a.shape, b.shape)
    sides = [*whole[-2:], a.shape[-2 if call.trans_a else -1]]
    longest = sides.index(max(sides))
    if (size := _halved(sides[longest])) < sides[longest]:
        sides[longest] = size
        m, n, k = sides
        left = _resized(a, (*a.shape[:-2], *((k, m) if call.trans_a else (m, k))))
        right = _resized(b, (*b.shape[:-2], *((n, k) if call.trans_b else (k, n))))
        out = (*whole[:-2], m, n)
        yield call, (left, right, _resized(c, out, whole), alpha, _resized(bias, out, whole))


def effort(task: Task) -> float:
    """Roughly the reference's work, in operations: it reads each element once for every tap."""
    problem = task.call.resolve(task.specs).problem
    taps = max(getattr(part, "taps", 1) for part in getattr(problem, "parts", [problem]))
    return problem.flops + 10 * problem.bytes * (taps + 4)


def smaller(task: Task, most: float) -> Task:
    """Fewer samples and positions, or shorter sides, until its `effort` is at most `most` or nothing can be cut."""
    while effort(task) > most:
        call, specs = task.call, task.specs
        if not isinstance(call, ConvCall | GemmCall):
            break
        cuts = _smaller_convolution(call, specs) if isinstance(call, ConvCall) else _smaller_product(call, specs)
        if (cut := next(cuts, None)) is None:
            break
        task = Task(*cut, task.precision)
    return task
