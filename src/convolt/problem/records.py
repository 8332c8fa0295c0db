"""The problems that algorithms solve: `Conv`, `Gemm` and `Gather`, over views."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol

from .expression import Expression
from .views import Shape, View

Role = Literal["forward", "dgrad", "wgrad"]


Modes = str | tuple[str, ...]
"""A padding mode for all spatial axes, or one for each."""


def each_mode(modes: Modes, rank: int) -> tuple[str, ...]:
    return (modes,) * rank if isinstance(modes, str) else modes


class Problem(Protocol):
    @property
    def flops(self) -> int: ...

    @property
    def bytes(self) -> int:
        """The fewest bytes that must move: each operand read once and each result written once."""


class Activation(NamedTuple):
    name: str
    slope: float = 0.0


class Epilogue(NamedTuple):
    """result = activation(alpha * sum + bias + beta * residual), rounded once.

    With an `expression`, that rounded value is stored in `skip`, if given, and is the expression's operand 0. Its other
    operands are `operands`, and its first result, rounded in turn, is the result, which no view may overlap then.

    Every view is broadcast to the result's shape, so whatever cuts the result cuts them alike.
    """

    bias: View | None = None
    residual: View | None = None
    activation: Activation | None = None
    alpha: float | View = 1.0
    beta: float = 1.0
    expression: Expression | None = None
    operands: tuple[View, ...] = ()
    skip: View | None = None

    @property
    def sums_channels(self) -> bool:
        return self.expression is not None and self.expression.sums_channels

    @property
    def views(self) -> tuple[View, ...]:
        return tuple(
            v for v in (self.bias, self.residual, self.alpha, *self.operands, self.skip) if isinstance(v, View)
        )

    @property
    def bytes(self) -> int:
        return sum(v.itemsize * math.prod(n for n, s in zip(v.shape, v.strides) if s) for v in self.views)

    def map(self, cut: Callable[[View], View]) -> "Epilogue":
        bias, residual, activation, alpha, beta, expression, operands, skip = self
        alpha = cut(alpha) if isinstance(alpha, View) else alpha
        operands, skip = tuple(map(cut, operands)), skip and cut(skip)
        return Epilogue(
            bias and cut(bias), residual and cut(residual), activation, alpha, beta, expression, operands, skip
        )


class Prologue(NamedTuple):
    """What a forward pass convolves in place of x, and pads with zeros: the first result of an elementwise expression,
    rounded to x's type. Its operand 0 is x, and the others are `operands`, each (batch, channels, 1, 1, 1)."""

    expression: Expression
    operands: tuple[View, ...]

    def of_samples(self, first: int, count: int) -> "Prologue":
        return self._replace(operands=tuple(view.narrow(0, first, count) for view in self.operands))


class Axis(NamedTuple):
    """Along one spatial axis, output o with tap t reads input o * stride + t * dilation - before.

    `mode` says what lies outside the input. A negative `before` crops it.
    """

    size: int
    out: int
    taps: int
    stride: int
    dilation: int
    before: int
    mode: str = "zeros"

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def after(self) -> int:
        """How far the last window passes the input's end; negative where it stops short."""
        return (self.out - 1) * self.stride + self.span - self.before - self.size

    @property
    def padded(self) -> bool:
        return self.before > 0 or self.after > 0


class Conv(NamedTuple):
    """One pass of y = x * w, lifted to three spatial axes. `role` says which of the three tensors is written.

    x is (batch, groups * c, D, H, W), w is (groups, k, c, taps...) and y is (batch, groups * k, out...).
    "forward" writes y; "dgrad" writes x from y and w, which is also transposed convolution; "wgrad" writes w
    from x and y. The two operands share a type; the result may instead have their accumulator's.
    `padding_mode` is one word, unless the padded axes differ: then it has one for each of the three.
    """

    role: Role
    x: View
    w: View
    y: View
    stride: Shape = (1, 1, 1)
    dilation: Shape = (1, 1, 1)
    before: Shape = (0, 0, 0)
    padding_mode: Modes = "zeros"
    epilogue: Epilogue = Epilogue()
    precision: str = "full"
    prologue: Prologue | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        sizes = self.x.shape[2:], self.y.shape[2:], self.w.shape[3:]
        return tuple(map(Axis, *sizes, self.stride, self.dilation, self.before, each_mode(self.padding_mode, 3)))

    @property
    def batch(self) -> int:
        return self.x.shape[0]

    @property
    def groups(self) -> int:
        return self.w.shape[0]

    @property
    def c(self) -> int:
        """Channels of x in one group."""
        return self.w.shape[2]

    @property
    def k(self) -> int:
        """Channels of y in one group."""
        return self.w.shape[1]

    @property
    def taps(self) -> int:
        return math.prod(self.w.shape[3:])

    @property
    def pixels(self) -> int:
        """Positions of y over the whole batch."""
        return self.batch * math.prod(self.y.shape[2:])

    @property
    def written(self) -> str:
        """The name of the field that holds the result."""
        return {"forward": "y", "dgrad": "x", "wgrad": "w"}[self.role]

    @property
    def result(self) -> View:
        return getattr(self, self.written)

    @property
    def dtype(self) -> str:
        """The operands' type."""
        return (self.y if self.role == "dgrad" else self.x).dtype

    @property
    def flops(self) -> int:
        return 2 * self.y.size * self.c * self.taps

    @property
    def bytes(self) -> int:
        return self.x.nbytes + self.w.nbytes + self.y.nbytes + self.epilogue.bytes


class WithStatistics(NamedTuple):
    """A forward pass or a dgrad, and each channel's statistics of its result as stored: one set for the batch if they
    are `pooled`, else one for each sample.

    They are left in a float32 temporary (channels, sets, pieces, 4) of (count, mean, squares about the mean, unused).
    Any piece may be empty, and is then all zeros. A set that holds an infinity may come out as NaN.
    """

    conv: Conv
    pooled: bool

    @property
    def sets(self) -> int:
        return 1 if self.pooled else self.conv.batch

    @property
    def flops(self) -> int:
        return self.conv.flops

    @property
    def bytes(self) -> int:
        return self.conv.bytes


class WithSums(WithStatistics):
    """In place of statistics, each channel's sums of the second and third results of the epilogue's expression, such
    as a norm's backward pass needs. They are left in a float32 temporary (channels, sets, pieces, 2)."""


class Gemm(NamedTuple):
    """result (*batch, m, n) = a (*batch, m, k) @ b (*batch, k, n), with any number of batch axes."""

    a: View
    b: View
    result: View
    epilogue: Epilogue = Epilogue()
    precision: str = "full"

    @property
    def m(self) -> int:
        return self.a.shape[-2]

    @property
    def n(self) -> int:
        return self.b.shape[-1]

    @property
    def k(self) -> int:
        return self.a.shape[-1]

    @property
    def batch(self) -> int:
        return math.prod(self.result.shape[:-2])

    @property
    def dtype(self) -> str:
        return self.a.dtype

    @property
    def flops(self) -> int:
        return 2 * self.result.size * self.k

    @property
    def bytes(self) -> int:
        return Epilogue(self.a, self.b).bytes + self.result.nbytes + self.epilogue.bytes

    def transposed(self) -> "Gemm":
        """The same product with the roles of a and b exchanged."""
        a, b, result = (v.swap(-1, -2) for v in (self.b, self.a, self.result))
        return Gemm(a, b, result, self.epilogue.map(lambda v: v.swap(-1, -2)), self.precision)


class Index(NamedTuple):
    """One source coordinate of a `Gather`: (start + the dot product of `steps` and the loop indices) / divisor.

    It gives zero where the divisor does not divide it. Out of range it gives zero too, or is folded back by `mode`.
    """

    steps: Shape
    start: int = 0
    divisor: int = 1
    mode: str = "zeros"

    @classmethod
    def of(cls, loops: int, steps: dict[int, int], start: int = 0, divisor: int = 1, mode: str = "zeros") -> "Index":
        """`steps` names those of the `loops` that it follows."""
        return cls(tuple([steps.get(loop, 0) for loop in range(loops)]), start, divisor, mode)


class Gather(NamedTuple):
    """result[i] = sum over j of source[indices(i, j)]: every copy, cast, pad, packing, fill and reduction.

    The loop indices are the result's axes followed by axes of the sizes in `over`, which are summed in the
    accumulator type. There is one `Index` for each source axis. No source gives zeros. A `factor`, which has an axis
    for each loop index, multiplies every term.
    """

    source: View | None
    result: View
    indices: tuple[Index, ...] = ()
    over: Shape = ()
    epilogue: Epilogue = Epilogue()
    factor: View | None = None

    @classmethod
    def copy(cls, source: View, result: View, epilogue: Epilogue = Epilogue()) -> "Gather":  # noqa: B008
        """Element for element; the source's axes past the result's are summed."""
        rank = len(source.shape)
        indices = tuple(Index.of(rank, {i: 1}) for i in range(rank))
        return cls(source, result, indices, source.shape[len(result.shape) :], epilogue=epilogue)

    @property
    def flops(self) -> int:
        return self.result.size * math.prod(self.over) if self.over else 0

    @property
    def bytes(self) -> int:
        return (self.source.nbytes if self.source else 0) + self.result.nbytes + self.epilogue.bytes


class SummedCopy(NamedTuple):
    """A channels-last copy of `source` (batch, two or more channels, ...), and the sum of each channel."""

    source: View
    result: View
    sums: View

    @property
    def flops(self) -> int:
        return self.source.size

    @property
    def bytes(self) -> int:
        return self.source.nbytes + self.result.nbytes + self.sums.nbytes


class Parts(NamedTuple):
    """Several problems as one. Each subclass says how they bear on each other."""

    parts: tuple[Any, ...]

    @property
    def flops(self) -> int:
        return sum(part.flops for part in self.parts)

    @property
    def bytes(self) -> int:
        return sum(part.bytes for part in self.parts)


class Together(Parts):
    """The `Conv`s and the `Gather` of one backward call, planned as a whole so that they can share copies."""


class InOrder(Parts):
    """Problems that run one after another, because each may read or overwrite what those before it used."""


def views_of(record: Any) -> Iterator[View]:
    if isinstance(record, View):
        yield record
    elif isinstance(record, tuple):
        for item in record:
            yield from views_of(item)


def parts_of(problem: Problem) -> tuple[Any, ...]:
    return problem.parts if isinstance(problem, Parts) else (problem,)
