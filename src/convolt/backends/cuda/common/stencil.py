"""A depthwise or grouped pass as a stencil: which input and tap meet in each output, forward or transposed."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from ....problem import Axis, Conv, View, cdiv, round_up
from ....problem.phases import phases


class AxisRule(NamedTuple):
    """An `Axis` without its sizes. A `transposed` one takes y to x."""

    taps: int
    stride: int
    dilation: int
    before: int
    transposed: bool = False

    @classmethod
    def of(cls, axis: Axis, transposed: bool) -> "AxisRule":
        return cls(axis.taps, axis.stride, axis.dilation, axis.before, transposed)

    @property
    def period(self) -> int:
        """The outputs after which the pattern of taps repeats."""
        return self.stride if self.transposed else 1


class Footprint(NamedTuple):
    """Patch p along an axis holds `outs` outputs, and reads the `window` inputs from p * ins + lead on.

    `terms` lists each product as (output, tap, input), counted within the patch and its window.
    """

    outs: int
    ins: int
    lead: int
    window: int
    terms: tuple[tuple[int, int, int], ...]

    @classmethod
    def plain(cls, outs: int) -> "Footprint":
        """How a patch meets a tensor of the output's own shape."""
        return footprint(AxisRule(1, 1, 1, 0), outs)

    @property
    def lag(self) -> int:
        """When the inputs arrive `ins` at a time: the steps by which a patch is finished after it is begun."""
        return cdiv(self.window, self.ins) - 1

    @property
    def overlap(self) -> float:
        """The inputs that two neighbouring patches share, over `ins`."""
        return max(self.window / self.ins - 1, 0)


@cache
def footprint(rule: AxisRule, outs: int) -> Footprint:
    """`outs` is a multiple of the rule's period."""
    taps, stride, dilation, before, transposed = rule
    if transposed:
        axis = Axis(outs, outs // stride, taps, stride, dilation, before)
        terms = sorted(term for phase in phases(axis) for term in phase.terms(stride))
    else:
        terms = [(o, t, o * stride + t * dilation - before) for o in range(outs) for t in range(taps)]
    lead, last = min(i for *_, i in terms), max(i for *_, i in terms)
    ins = outs // stride if transposed else outs * stride
    return Footprint(outs, ins, lead, last + 1 - lead, tuple((o, t, i - lead) for o, t, i in terms))


def whole_periods(sizes: Iterable[Sequence[int]], rules: Sequence[AxisRule]) -> list[tuple[int, ...]]:
    """Patches of about these sizes that the rules allow: each rounded up to whole periods, and as that many periods."""
    found = set()
    for size in sizes:
        found.add(tuple(round_up(n, rule.period) for n, rule in zip(size, rules)))
        found.add(tuple(n * rule.period for n, rule in zip(size, rules)))
    return sorted(found)


class Stencil(NamedTuple):
    """The first of the `views`, the source, is read through the filter's windows. The second, the dense tensor, has
    one element for each window: it is the result, or for a weight gradient is y. A third is the residual."""

    views: tuple[View, ...]
    rules: tuple[AxisRule, ...]

    @classmethod
    def of(cls, problem: Conv) -> "Stencil":
        transposed, residual = problem.role == "dgrad", problem.epilogue.residual
        views = (problem.y, problem.x) if transposed else (problem.x, problem.y)
        rules = tuple(AxisRule.of(axis, transposed) for axis in problem.axes)
        return cls((*views, residual) if residual and problem.role != "wgrad" else views, rules)
