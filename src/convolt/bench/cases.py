"""What a benchmark measures: layers and matrix products, and the rows that each gives."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from ..problem import Call, ConvCall, GemmCall, Spec
from ..problem.views import Shape

T = TypeVar("T")
PASSES = {"fwd": "output", "dgrad": "input", "wgrad": "weight"}
LAYOUTS = ("first", "last")
CPU_FLOPS, CPU_ELEMENTS = 2e9, 4e6  # the most that a layer scaled to a CPU computes, and reads and writes


class Setup(NamedTuple):
    """What all rows of a run share. `suite` is "layers", "gemm" or "filters"; `place` is "cpu" or "cuda"."""

    suite: str = "layers"
    place: str = "cpu"
    dtype: str = "float32"
    precision: str = "full"
    algorithm: str | None = None
    threads: int | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {"precision": self.precision, "algorithm": self.algorithm, "threads": self.threads}


def _joined(sizes: Shape) -> str:
    return "x".join(map(str, sizes))


class Layer(NamedTuple):
    family: str
    name: str
    input: Shape
    weight: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    output_padding: Shape
    groups: int
    transposed: bool

    @property
    def call(self) -> ConvCall:
        rank = len(self.stride)
        name = f"conv{'_transpose' * self.transposed}{rank}d"
        geometry = self.stride, self.padding, self.dilation, self.groups, self.output_padding
        return ConvCall.parse(name, rank, self.transposed, *geometry)

    @property
    def geometry(self) -> tuple[Any, ...]:
        """The last arguments of `torch.convolution`."""
        return self.stride, self.padding, self.dilation, self.transposed, self.output_padding, self.groups

    @property
    def output(self) -> Shape:
        return self.call.geometry(self.input, self.weight)[2]

    @property
    def shape(self) -> str:
        """All of the geometry, in a few words."""
        words = [_joined(self.input), "transposed" if self.transposed else "by", _joined(self.weight)]
        for name, usual in ("stride", 1), ("padding", 0), ("dilation", 1), ("output_padding", 0):
            if set(values := getattr(self, name)) != {usual}:
                words += name, _joined(values)
        return " ".join(words + [f"groups {self.groups}"] * (self.groups > 1))

    def as_one_row(self) -> "Layer":
        """A 1-D layer as a 2-D one. PyTorch's conv1d copies a channels-last input, and its conv2d does not."""
        return self._replace(
            input=(*self.input[:2], 1, self.input[2]),
            weight=(*self.weight[:2], 1, self.weight[2]),
            stride=(1, *self.stride),
            padding=(0, *self.padding),
            dilation=(1, *self.dilation),
            output_padding=(0, *self.output_padding),
        )

    def for_cpu(self) -> "Layer":
        return self.within(CPU_FLOPS, CPU_ELEMENTS)

    def within(self, flops: float, elements: float) -> "Layer":
        """Halve the batch, then the longest spatial axis, until it is small. No axis falls below the filter's span."""
        x, y = math.prod(self.input), math.prod(self.output)
        if 2 * (x if self.transposed else y) * math.prod(self.weight[1:]) <= flops and x + y <= elements:
            return self
        spans = [d * (t - 1) + 1 for d, t in zip(self.dilation, self.weight[2:])]
        long = [axis for axis, span in enumerate(spans, 2) if self.input[axis] >= 2 * max(span, 4)]
        axis = 0 if self.input[0] > 1 else max(long, key=self.input.__getitem__, default=None)
        if axis is None:
            return self
        halved = *self.input[:axis], self.input[axis] // 2, *self.input[axis + 1 :]
        return self._replace(input=halved).within(flops, elements)


class Product(NamedTuple):
    family: str
    name: str
    m: int
    n: int
    k: int
    trans_a: bool
    trans_b: bool
    dtype: str | None

    @property
    def shape(self) -> str:
        return f"m {self.m} n {self.n} k {self.k} {'NT'[self.trans_a]}{'NT'[self.trans_b]}"

    def for_cpu(self) -> "Product":
        """Halve the longest side until it is small."""
        m, n, k = self.m, self.n, self.k
        if 2 * m * n * k <= 4 * CPU_FLOPS and m * n + m * k + n * k <= 4 * CPU_ELEMENTS:
            return self
        longest = max("mnk", key=lambda side: getattr(self, side))
        return self._replace(**{longest: getattr(self, longest) // 2}).for_cpu()


class Case(NamedTuple):
    """One row: a pass of a layer in a layout, or a product.

    `output_last` is the layout in which PyTorch answers, and so that of the output's gradient.
    """

    subject: Layer | Product
    dtype: str
    direction: str = "fwd"
    layout: str = "first"
    output_last: bool = False

    @property
    def layer(self) -> Layer:
        """The layer as it is called."""
        assert isinstance(self.subject, Layer)
        return self.subject.as_one_row() if self.layout == "last" and len(self.subject.stride) == 1 else self.subject

    @property
    def call(self) -> Call:
        if isinstance(self.subject, Product):
            return GemmCall(trans_a=self.subject.trans_a, trans_b=self.subject.trans_b)
        layer = self.layer
        call = layer.call._replace(wanted=(PASSES[self.direction],), channels_last=self.output_last)
        return call._replace(input_shape=layer.input, weight_shape=layer.weight)

    def specs(self, place: str | None = None) -> list[Spec | None]:
        """In the order of `call.operands`. A backward pass is given all three tensors, as PyTorch's is."""
        if isinstance(p := self.subject, Product):
            shapes = (p.k, p.m) if p.trans_a else (p.m, p.k), (p.n, p.k) if p.trans_b else (p.k, p.n)
            return [*(Spec(shape, self.dtype, device=place) for shape in shapes), None, None, None]
        layer, last = self.layer, self.layout == "last"
        x, w = (Spec(shape, self.dtype, channels_last=last, device=place) for shape in (layer.input, layer.weight))
        dy = Spec(layer.output, self.dtype, channels_last=self.output_last, device=place)
        return [x, w, None if self.direction == "fwd" else dy, None, None]

    def read(self, operands: Sequence[T | None]) -> list[T | None]:
        """Without the tensor whose gradient is wanted."""
        unread = {"dgrad": 0, "wgrad": 1}.get(self.direction)
        return [None if i == unread else operand for i, operand in enumerate(operands)]


def cases_of(subject: Layer | Product, setup: Setup) -> Iterator[Case]:
    if isinstance(subject, Product):
        yield Case(subject, subject.dtype or setup.dtype)
    elif setup.suite == "filters":
        yield Case(subject, setup.dtype)
    else:
        yield from (Case(subject, setup.dtype, direction, layout) for direction in PASSES for layout in LAYOUTS)
