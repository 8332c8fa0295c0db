"""Elementwise operators and casts."""

from collections.abc import Sequence
from typing import NamedTuple

from ...problem.expression import Expression
from ..autodiff import Variable, derived
from ..values import Value, broadcast_shapes
from .convolution import Upsampled
from .reductions import summed_to


class Formula(NamedTuple):
    """A function of n operands. The `derivative` takes the result's gradient as one more, and has a result for each
    of the operands that are `differentiable`."""

    function: Expression
    derivative: Expression | None = None
    differentiable: tuple[int, ...] = ()


def _evaluated(expression: Expression, operands: Sequence[Value], dtypes: Sequence[str], known: dict) -> list[Value]:
    """`known` holds the steps evaluated so far by their inputs, so that a derivative reuses its function's result."""
    graph, steps = operands[0].graph, []
    finals = dict(zip(expression.results, dtypes))
    for i, (name, inputs, detail) in enumerate(expression.ops):
        if name == "operand":
            steps.append(operands[detail])
        elif name == "constant":
            steps.append(graph.constant(float(detail)))
        else:
            key = name, *(steps[j] for j in inputs), detail
            if key not in known:
                known[key] = graph.elementwise(*key[:-1], detail=detail, dtype=finals.get(i))
            steps.append(known[key])
    return [steps[i] for i in expression.results]


def apply(formula: Formula, operands: Sequence[Variable], dtype: str) -> Variable:
    values, known = [operand.value for operand in operands], dict[object, Value]()
    shape = broadcast_shapes(*(value.shape for value in values))
    result = _evaluated(formula.function, values, [dtype], known)[0].to(dtype).broadcast(shape)
    sources = [operands[i] for i in formula.differentiable]

    def rule(dy: Value) -> list[Value]:
        assert formula.derivative
        dtypes = [source.dtype if source.shape == shape else "float32" for source in sources]
        parts = _evaluated(formula.derivative, [*values, dy], dtypes, known)
        return [summed_to(part.broadcast(shape), source.shape) for part, source in zip(parts, sources)]

    return derived(result, sources, rule)


def cast(x: Variable, dtype: str) -> Variable:
    """A cast that the user wrote rounds, even if its result is never stored."""
    if dtype == x.dtype:
        return x
    value = x.value.to(dtype)
    if dtype != "float32" and value not in x.value.args:  # which it is when a widening cast is undone
        value = value.graph.elementwise("round", x.value, detail=dtype, dtype=dtype)
    origin = x.origin._replace(source=cast(x.origin.source, dtype)) if isinstance(x.origin, Upsampled) else None
    return derived(value, [x], lambda dy: [dy], origin)
