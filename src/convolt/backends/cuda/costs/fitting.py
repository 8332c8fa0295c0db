"""Fits the named rates to measured times.

Planning with `TracedRates` leaves in each schedule's cost the arithmetic that led to it from the rates. That is
evaluated again for other rates, in microseconds where planning takes milliseconds. A `max` keeps the side that it took,
so the result holds near the rates that were traced: the fit stays near them, and fitting again goes further.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..rates import Rates

ITERATIONS = 6
STEP = 1e-4  # in a rate's logarithm, for its derivative
STIFFNESS = 0.5  # doubling a rate must gain as much as one estimate that was off by 2 ** this
FURTHEST = np.log(4)  # that one fit moves a rate
OUTLIER = 0.15  # in the logarithm of a time: larger errors count linearly (Huber's loss)


class Traced(float):
    """`function(*operands)`, or with no function, the rate whose name is the one operand."""

    __slots__ = ("function", "operands")
    function: Callable[[Any, Any], Any] | None
    operands: tuple[Any, ...]

    @classmethod
    def of(cls, value: float, function: Callable[[Any, Any], Any] | None, *operands: Any) -> "Traced":
        traced = cls(value)
        traced.function, traced.operands = function, operands
        return traced


def _trace(function: Callable[[Any, Any], Any]) -> None:
    name = function.__name__
    setattr(Traced, f"__{name}__", lambda a, b: Traced.of(function(float(a), float(b)), function, a, b))
    setattr(Traced, f"__r{name}__", lambda b, a: Traced.of(function(float(a), float(b)), function, a, b))


for _function in operator.add, operator.sub, operator.mul, operator.truediv, operator.pow:
    _trace(_function)


class TracedRates(Rates):
    """`met` collects the rates that planning has read."""

    def __init__(self, rates: Rates) -> None:
        super().__init__(rates.values)
        self.met: dict[str, float] = {}

    def value(self, name: str, default: float) -> float:
        self.met[name] = super().value(name, default)
        return Traced.of(self.met[name], None, name)

    __hash__ = object.__hash__  # so that no cache serves it what was planned with other rates
    __eq__ = object.__eq__


def evaluated(costs: Sequence[float], rates: Mapping[str, Any]) -> list[Any]:
    """What traced costs would be with these rates, which may be arrays."""
    done: dict[int, Any] = {}

    def value(node: Any) -> Any:
        if type(node) is not Traced:
            return node
        if id(node) not in done:
            done[id(node)] = node.function(*map(value, node.operands)) if node.function else rates[node.operands[0]]
        return done[id(node)]

    return [value(cost) for cost in costs]


def fit(costs: Sequence[float], times: Sequence[float], start: Mapping[str, float]) -> dict[str, float]:
    """The rates that bring traced `costs` closest to `times`, as ratios, by damped Gauss-Newton steps on their
    logarithms. A rate that no cost depends on keeps its value."""
    count, origin = len(start), np.array([*start.values()], float)
    moves = np.zeros(count)
    for _ in range(ITERATIONS):
        trials = origin[:, None] * np.exp(moves[:, None] + STEP * np.eye(count, count + 1))  # the last is unchanged
        estimates = [np.broadcast_to(cost, count + 1) for cost in evaluated(costs, dict(zip(start, trials)))]
        logs = np.log(np.maximum(estimates, 1e-3))
        errors, slopes = np.log(times) - logs[:, -1], (logs[:, :-1] - logs[:, -1:]) / STEP
        weighted = slopes.T * (OUTLIER / np.maximum(np.abs(errors), OUTLIER))
        normal = weighted @ slopes + STIFFNESS**2 * np.eye(count)
        moves = np.clip(moves + np.linalg.solve(normal, weighted @ errors - STIFFNESS**2 * moves), -FURTHEST, FURTHEST)
    return {name: float(f"{value:.4g}") for name, value in zip(start, origin * np.exp(moves))}
