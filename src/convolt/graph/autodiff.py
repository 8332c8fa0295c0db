"""Reverse-mode differentiation of a graph, from the rule that each operator leaves on its result."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ..problem.views import Shape
from .values import Value

Rule = Callable[[Value], Sequence[Value | None]]
"""From the gradient of a result to those of its sources. Unused values cost nothing, so a rule may make them all."""

_clock = itertools.count()


@dataclass(frozen=True, eq=False)
class Variable:
    """A value as the user's program sees it. Two variables may hold one value and differ in their gradients."""

    value: Value
    needs_gradient: bool = False
    sources: tuple["Variable | None", ...] = ()
    rule: Rule | None = None
    origin: object = None  # how it was made, where a convolution that reads it can absorb that
    time: int = field(default_factory=_clock.__next__)

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> str:
        return self.value.dtype


def derived(value: Value, sources: Sequence[Variable | None], rule: Rule, origin: object = None) -> Variable:
    value.graph.tensors.add(value)
    if any(source and source.needs_gradient for source in sources):
        return Variable(value, True, tuple(sources), rule, origin)
    return Variable(value, origin=origin)


def gradients(seeds: Sequence[tuple[Variable, Value]]) -> Mapping[Variable, Value]:
    """The gradients of the variables that have no sources, given those of some results."""
    found: dict[Variable, Value] = {}

    def accumulate(variable: Variable, gradient: Value) -> None:
        before = found.get(variable)
        total = gradient.graph.elementwise("add", before, gradient, dtype=variable.dtype) if before else gradient
        found[variable] = total
        total.graph.tensors.add(total)

    for variable, gradient in seeds:
        accumulate(variable, gradient)
    leaves = {}
    while found:
        variable = max(found, key=lambda variable: variable.time)
        gradient = found.pop(variable)
        if variable.rule is None:
            leaves[variable] = gradient
            continue
        for source, part in zip(variable.sources, variable.rule(gradient)):
            if source and source.needs_gradient and part:
                accumulate(source, part)
    return leaves
