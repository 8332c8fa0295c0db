"""An `Expression` in float64 interval arithmetic: the least and the most that a right kernel can compute.

Each step widens its interval by what float32 may round away, and a step that is exact widens nothing. A comparison
whose interval holds its threshold gives [0, 1], and `where` then admits both branches, so whatever jumps is tolerated
there and only there. An end that is NaN admits anything, as after a division by an interval that holds zero.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ..problem.expression import Expression, Op

ROUNDING = 2.0**-22  # four times one rounding's error, which leaves the compiler free to contract steps
APPROXIMATION = 2.0**-16  # of a quotient or a function, from the special-function unit
NEAR_A_ROOT = 2.0**-19  # that unit's absolute error, where a function crosses zero
FLUSHED = 2.0**-120
LARGEST = float(np.finfo(np.float32).max)


class Interval(NamedTuple):
    low: Any
    high: Any

    @classmethod
    def exactly(cls, value: Any) -> "Interval":
        return cls(*[np.asarray(value, np.float64)] * 2)

    @classmethod
    def around(cls, value: Any, radius: Any) -> "Interval":
        return cls(value - radius, value + radius)

    @classmethod
    def hull(cls, *values: Any) -> "Interval":
        return cls(reduce(np.minimum, values), reduce(np.maximum, values))

    @property
    def middle(self) -> Any:
        return (self.low + self.high) / 2

    @property
    def radius(self) -> Any:
        return (self.high - self.low) / 2

    def map(self, function: Callable[[Any], Any]) -> "Interval":
        """For a function that never falls."""
        return Interval(function(self.low), function(self.high))

    def only_if(self, defined: Any) -> "Interval":
        return self.map(lambda end: np.where(defined, end, np.nan))

    def widened(self, share: float, least: float = FLUSHED) -> "Interval":
        low, high = self.only_if((self.low >= -LARGEST) & (self.high <= LARGEST))
        return Interval(low - share * abs(low) - least, high + share * abs(high) + least)

    def rounded(self, dtype: Any) -> "Interval":
        return self.map(lambda end: np.asarray(end).astype(np.float32).astype(dtype).astype(np.float64))

    def excludes(self, values: np.ndarray) -> np.ndarray:
        return ~((values >= self.low) & (values <= self.high) | np.isnan(self.low) | np.isnan(self.high))


def _in_float32(exact: Interval) -> Interval:
    """An end that float32 holds stays where it is."""
    ends = zip(exact, exact.widened(ROUNDING))
    return Interval(*(np.where(end == np.float32(end), end, wider) for end, wider in ends))


def _corners(function: Callable[[Any, Any], Any], a: Interval, b: Interval) -> Interval:
    return Interval.hull(*(function(x, y) for x in a for y in b))


def product(a: Interval, b: Interval) -> Interval:
    return _in_float32(_corners(np.multiply, a, b))


def _truth(surely: Any, surely_not: Any) -> Interval:
    return Interval(surely * 1.0, 1.0 - surely_not)


def _less(a: Interval, b: Interval) -> Interval:
    return _truth(a.high < b.low, a.low >= b.high)


def _equal(a: Interval, b: Interval) -> Interval:
    return _truth((a.low == b.high) & (a.high == b.low), (a.high < b.low) | (b.high < a.low))


def _not(a: Interval) -> Interval:
    return _equal(a, Interval.exactly(0))


def _where(condition: Interval, a: Interval, b: Interval) -> Interval:
    false = _not(condition)
    ends = zip(a, b, Interval.hull(*a, *b))
    return Interval(*(np.where(false.high == 0, x, np.where(false.low == 1, y, either)) for x, y, either in ends))


def _monotonic(function: Callable[[Any], Any], least: float = FLUSHED) -> Callable[[Interval], Interval]:
    return lambda a: Interval.hull(*map(function, a)).widened(APPROXIMATION, least)


def _periodic(function: Callable[[Any], Any]) -> Callable[[Interval], Interval]:
    return lambda a: Interval.around(function(a.middle), a.widened(ROUNDING).radius).widened(APPROXIMATION, NEAR_A_ROOT)


_STEPS: dict[str, Callable[..., Interval]] = {
    "add": lambda a, b: _in_float32(Interval(a.low + b.low, a.high + b.high)),
    "sub": lambda a, b: _in_float32(Interval(a.low - b.high, a.high - b.low)),
    "mul": product,
    "div": lambda a, b: _corners(np.divide, a, b).only_if(b.low * b.high > 0).widened(APPROXIMATION),
    "floordiv": lambda a, b: _corners(np.floor_divide, a, b),
    "neg": lambda a: Interval(-a.high, -a.low),
    "abs": lambda a: Interval(np.maximum(np.maximum(a.low, -a.high), 0), np.maximum(-a.low, a.high)),
    **dict.fromkeys(("minimum", "and"), lambda a, b: Interval(*map(np.minimum, a, b))),
    **dict.fromkeys(("maximum", "or"), lambda a, b: Interval(*map(np.maximum, a, b))),
    "floor": lambda a: a.map(np.floor),
    "to_int": lambda a: a.map(np.trunc),
    "to_float": _in_float32,
    "copy": lambda a: a,
    "where": _where,
    "lt": _less,
    "gt": lambda a, b: _less(b, a),
    "ge": lambda a, b: _not(_less(a, b)),
    "le": lambda a, b: _not(_less(b, a)),
    "eq": _equal,
    "ne": lambda a, b: _not(_equal(a, b)),
    "not": _not,
    "exp": _monotonic(np.exp),
    "sqrt": _monotonic(np.sqrt),
    "rsqrt": _monotonic(lambda x: 1 / np.sqrt(x)),
    "sigmoid": _monotonic(lambda x: 1 / (1 + np.exp(-x))),
    **{name: _monotonic(getattr(np, name), NEAR_A_ROOT) for name in ("expm1", "log", "log1p", "tanh")},
    "erf": _monotonic(np.vectorize(math.erf, otypes=[np.float64]), NEAR_A_ROOT),
    "sin": _periodic(np.sin),
    "cos": _periodic(np.cos),
}


def number(value: float) -> Interval:
    """As a kernel gets it."""
    return Interval.exactly(value if isinstance(value, int) else np.float32(value))


@np.errstate(all="ignore")
def evaluate(
    expression: Expression, results: Sequence[int], other: Callable[[Op, list[Interval]], Interval]
) -> list[Interval]:
    """The steps numbered in `results`. `other` evaluates those that are not elementwise, such as operands."""
    needed = set(results)
    for i in reversed(range(len(expression.ops))):
        needed.update(expression.ops[i].inputs if i in needed else ())
    values: dict[int, Interval] = {}
    for i in sorted(needed):
        op = expression.ops[i]
        inputs = [values[j] for j in op.inputs]
        if op.name == "constant":
            values[i] = number(int(op.detail) if op.detail.lstrip("-").isdigit() else float(op.detail))
        elif op.name == "round":
            values[i] = inputs[0].rounded(op.detail)
        else:
            values[i] = _STEPS[op.name](*inputs) if op.name in _STEPS else other(op, inputs)
    return [values[i] for i in results]
