"""A depthwise pass as a stencil: which input and tap meet in each output, for forward and transposed passes alike."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import triton.language as tl

from ....problem import Axis, Conv, View, cdiv, round_up


class Rule(NamedTuple):
    """An `Axis` without its sizes. A `transposed` one takes y to x."""

    taps: int
    stride: int
    dilation: int
    before: int
    transposed: bool = False

    @classmethod
    def of(cls, axis: Axis, transposed: bool) -> "Rule":
        return cls(axis.taps, axis.stride, axis.dilation, axis.before, transposed)

    @property
    def period(self) -> int:
        """The outputs after which the pattern of taps repeats."""
        return self.stride if self.transposed else 1


class Reach(NamedTuple):
    """Patch p along an axis holds `outs` outputs, and reads the `window` inputs from p * ins + lead on.

    `terms` lists each product as (output, tap, input), counted within the patch and its window.
    """

    outs: int
    ins: int
    lead: int
    window: int
    terms: tuple[tuple[int, int, int], ...]

    @classmethod
    def plain(cls, outs: int) -> "Reach":
        """How a patch meets a tensor of the output's own shape."""
        return reach(Rule(1, 1, 1, 0), outs)

    @property
    def lag(self) -> int:
        """When the inputs arrive `ins` at a time: the steps by which a patch is finished after it is begun."""
        return cdiv(self.window, self.ins) - 1

    @property
    def overlap(self) -> float:
        """The inputs that two neighbouring patches share, over `ins`."""
        return max(self.window / self.ins - 1, 0)


@cache
def reach(rule: Rule, outs: int) -> Reach:
    """`outs` is a multiple of the rule's period."""
    taps, stride, dilation, before, transposed = rule
    pairs = [(o, t, t * dilation - before) for o in range(outs) for t in range(taps)]
    if transposed:
        terms = [(o, t, (o - shift) // stride) for o, t, shift in pairs if (o - shift) % stride == 0]
    else:
        terms = [(o, t, o * stride + shift) for o, t, shift in pairs]
    lead, last = min(i for *_, i in terms), max(i for *_, i in terms)
    ins = outs // stride if transposed else outs * stride
    return Reach(outs, ins, lead, last + 1 - lead, tuple((o, t, i - lead) for o, t, i in terms))


def whole_periods(sizes: Iterable[Sequence[int]], rules: Sequence[Rule]) -> list[tuple[int, ...]]:
    """Patches of about these sizes that the rules allow: each rounded up to whole periods, and as that many periods."""
    found = set()
    for size in sizes:
        found.add(tuple(round_up(n, rule.period) for n, rule in zip(size, rules)))
        found.add(tuple(n * rule.period for n, rule in zip(size, rules)))
    return sorted(found)


class Stencil(NamedTuple):
    """The first of the `views`, the source, is read through the filter's windows. The second, the dense tensor, is
    the result, or for a weight gradient is y. A third is the residual."""

    views: tuple[View, ...]
    rules: tuple[Rule, ...]

    @classmethod
    def of(cls, problem: Conv) -> "Stencil":
        transposed, residual = problem.role == "dgrad", problem.epilogue.residual
        views = (problem.y, problem.x) if transposed else (problem.x, problem.y)
        rules = tuple(Rule.of(axis, transposed) for axis in problem.axes)
        return cls((*views, residual) if residual and problem.role != "wgrad" else views, rules)


def is_depthwise(problem: Conv) -> bool:
    """Whether the kernels of this package can serve it in some layout."""
    bias = problem.epilogue.bias
    varying = [n > 1 and s != 0 for n, s in zip(bias.shape, bias.strides)] if bias else [False] * 5
    return (
        problem.c == 1
        and problem.dtype in ("float16", "bfloat16", "float32")
        and problem.padding_mode == "zeros"
        and max(*problem.stride) <= 16
        and max(*problem.x.shape, *problem.y.shape, *(a.span + abs(a.before) for a in problem.axes)) < 2**28
        and (problem.role == "wgrad" or not any(varying[:1] + varying[2:]))
    )


class Table:
    """Plain attributes that a kernel reads at compile time."""

    def __repr__(self) -> str:
        return repr(vars(self))


class Constants:
    """A `Table` as a kernel argument. Its text, which keys the compiled kernel, is a digest of the table's."""

    def __init__(self, table: Table) -> None:
        self._text = type(table).__name__ + hashlib.sha256(repr(table).encode()).hexdigest()[:24]
        for name, value in vars(table).items():
            if isinstance(value, Table | int):
                value = tl.constexpr(Constants(value) if isinstance(value, Table) else value)
            setattr(self, name, value)

    def __repr__(self) -> str:
        return self._text
