"""A graph lowered for operands of certain shapes and strides: the work of its forward and backward passes."""

from collections.abc import Sequence
from typing import NamedTuple

from ..problem import Buffer, Problem, Spec, View
from .autodiff import Variable, gradients
from .lowering import Lowering
from .values import VIEWS, Value, ancestors


class Operand(NamedTuple):
    """`gradient` is the layout that its gradient must have."""

    variable: Variable
    spec: Spec
    gradient: Spec | None


class Work(NamedTuple):
    """Problems in order, the buffers that they are given and those that they make, and which of the former hold
    filters. It holds nothing of the graph, so a recording can build it for other sizes."""

    problems: list[Problem]
    given: list[Buffer]
    made: dict[Buffer, Spec | None]
    weights: list[Buffer]


class Lowered:
    """`forward` makes the results, and then the temporaries that the backward pass needs. `saved` numbers all that this
    needs, among the operands followed by what `forward` makes. `usual` are the layouts of the results' gradients."""

    def __init__(self, operands: Sequence[Operand], results: Sequence[tuple[Variable, Spec]]) -> None:
        self._operands, self._results = operands, results
        graph = results[0][0].value.graph
        inputs = {operand.variable.value: View.of(f"input {i}", operand.spec) for i, operand in enumerate(operands)}
        outputs = [(variable.value, View.of(f"result {i}", spec)) for i, (variable, spec) in enumerate(results)]

        # What the backward pass reads decides what the forward pass stores, so its values are made first.
        self.usual = tuple(spec if variable.needs_gradient else None for variable, spec in results)
        boundary = len(graph)
        later = [value for value in ancestors(self._gradients(self.usual)[1].values()) if value.number >= boundary]
        lowering = Lowering(outputs, inputs, graph.effects, later)
        self._saved = lowering.saved
        self._saved_views = {value: lowering.views[value] for value in self._saved.values}

        given = [view.buffer for view in inputs.values()]
        made: dict[Buffer, Spec | None] = {view.buffer: spec for (_, view), (_, spec) in zip(outputs, results)}
        self._saved_buffers = list(dict.fromkeys(view.buffer for view in self._saved_views.values()))
        made |= {buffer: None for buffer in self._saved_buffers if buffer not in made and buffer not in given}
        numbers = {buffer: i for i, buffer in enumerate((*given, *made))}
        self.saved = [numbers[buffer] for buffer in self._saved_buffers]

        filters = set(map(_origin, graph.filters))
        weights = [view.buffer for value, view in inputs.items() if value in filters]
        self.forward = Work(lowering.problems, given, made, weights)

    def _gradients(self, given: Sequence[Spec | None]) -> tuple[dict[Value, View], dict[int, Value]]:
        """Inputs for the results' gradients, and the operands' gradients by their numbers."""
        seeds, known = [], {}
        for i, ((variable, _), spec) in enumerate(zip(self._results, given)):
            if spec:
                seed = variable.value.graph.input(("gradient", i), spec.shape, spec.dtype)
                seeds.append((variable, seed))
                known[seed] = View.of(f"gradient {i}", spec)
        found = gradients(seeds)
        return known, {i: found[o.variable] for i, o in enumerate(self._operands) if o.variable in found}

    def backward(self, given: Sequence[Spec | None]) -> tuple[Work, list[int]]:
        """From the saved arrays and results' gradients of these layouts, to the gradients of the numbered operands."""
        known, found = self._gradients(given)
        specs = [self._operands[i].gradient for i in found]
        outputs = [(value, View.of(f"gradient of {i}", spec)) for (i, value), spec in zip(found.items(), specs) if spec]
        made = {view.buffer: spec for (_, view), spec in zip(outputs, specs)}
        lowering = Lowering(outputs, self._saved_views | known, recomputed=self._saved.recomputed)
        buffers = [*self._saved_buffers, *(view.buffer for view in known.values())]
        return Work(lowering.problems, buffers, made, self.forward.weights), list(found)


def _origin(filter: Value) -> Value:
    """What a filter is a cast, a view or a rearrangement of."""
    return _origin(filter.args[0]) if filter.op in VIEWS or filter.op in ("copy", "gather") else filter
