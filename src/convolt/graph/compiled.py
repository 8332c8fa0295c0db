"""A graph compiled for operands of certain shapes and strides: its forward pass, and its backward passes."""

import threading
from collections.abc import Collection, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from ..arrays import Library
from ..problem import Buffer, Spec, View
from ..settings import Options
from .autodiff import Variable, gradients
from .executable import Executable, Target
from .lowering import Lowering
from .tasks import Item, Task, Tasks, batched, canonical, from_constants, without_casts
from .values import VIEWS, Value, ancestors


class Operand(NamedTuple):
    """`gradient` is the layout that its gradient must have. A `constant` one may be packed once."""

    variable: Variable
    spec: Spec
    gradient: Spec
    constant: bool = False


class Backward(NamedTuple):
    """Takes the saved arrays and the given gradients; gives those of the operands numbered in `reached`."""

    run: Executable
    reached: list[int]


class Compiled:
    """`forward` takes the operands and then the `constants`. It gives the results, and then the temporaries that the
    backward pass needs. `saved` numbers all that this needs, among the operands followed by what `forward` gives."""

    def __init__(
        self, operands: Sequence[Operand], results: Sequence[tuple[Variable, Spec]], target: Target, options: Options
    ) -> None:
        self._operands, self._results, self._target = operands, results, target
        self._tasks, self._lock = Tasks(target.device, options), threading.Lock()
        self._backwards: dict[Hashable, Backward] = {}
        graph = results[0][0].value.graph
        inputs = {operand.variable.value: View.of(f"input {i}", operand.spec) for i, operand in enumerate(operands)}
        outputs = [(variable.value, View.of(f"result {i}", spec)) for i, (variable, spec) in enumerate(results)]

        # What the backward pass reads decides what the forward pass stores, so its values are made first.
        usual = tuple(spec if variable.needs_gradient else None for variable, spec in results)
        boundary = len(graph)
        later = [value for value in ancestors(self._gradients(usual)[1].values()) if value.number >= boundary]
        lowering = Lowering(outputs, inputs, graph.effects, later)
        self._saved = lowering.saved
        self._saved_views = {value: lowering.views[value] for value in self._saved.values}
        self.problems = lowering.problems

        given = [view.buffer for view in inputs.values()]
        made: dict[Buffer, Spec | None] = {view.buffer: spec for (_, view), (_, spec) in zip(outputs, results)}
        self._saved_buffers = list(dict.fromkeys(view.buffer for view in self._saved_views.values()))
        made |= {buffer: None for buffer in self._saved_buffers if buffer not in made and buffer not in given}
        numbers = {buffer: i for i, buffer in enumerate((*given, *made))}
        self.saved = [numbers[buffer] for buffer in self._saved_buffers]
        self.unsaved = sorted(set(range(len(operands))) - set(self.saved))
        self.usual, self.differentiable = usual, [spec is not None for spec in usual]

        self._weights = {inputs[value].buffer for value in map(_origin, graph.filters) if value in inputs}
        frozen = [] if any(usual) else [buffer for buffer, operand in zip(given, operands) if operand.constant]
        self._given, self._tasks.options = given, options._replace(frozen=not self._weights.isdisjoint(frozen))
        while True:
            self._packs, items = from_constants(self._items(lowering, made), self._weights.intersection(frozen))
            forward = batched(items, self._weights, (), self._tasks)
            backward = self._planned_backward(usual) if any(usual) else None
            packing = [task for pack in self._packs for task in self._tasks.launched([pack])]
            if self._tasks.vetting.passed(target):
                break
        target.compile(
            [step for task in (*forward, *packing, *(backward[0] if backward else ())) for step in task.steps]
        )
        self.forward = Executable(forward, [*given, *(pack.writes[0] for pack in self._packs)], made, target)
        if backward:
            self._backwards[usual] = Backward(Executable(*backward[:3], target), backward[3])

    def _items(self, lowering: Lowering, results: Collection[Buffer]) -> list[Item]:
        return without_casts([item for problem in lowering.problems for item in self._tasks.items(problem)], results)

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

    def _planned_backward(
        self, given: Sequence[Spec | None]
    ) -> tuple[list[Task], list[Buffer], Mapping[Buffer, Spec], list[int]]:
        known, found = self._gradients(given)
        specs = [self._operands[i].gradient for i in found]
        outputs = [(value, View.of(f"gradient of {i}", spec)) for (i, value), spec in zip(found.items(), specs)]
        made = {view.buffer: spec for (_, view), spec in zip(outputs, specs)}
        lowering = Lowering(outputs, self._saved_views | known, recomputed=self._saved.recomputed)
        self.backward_problems = lowering.problems
        tasks = batched(self._items(lowering, made), self._weights, made, self._tasks)
        return tasks, [*self._saved_buffers, *(view.buffer for view in known.values())], made, list(found)

    def backward(self, given: tuple[Spec | None, ...]) -> Backward:
        """For results' gradients of these layouts. Where one is None, what only it would reach gets no gradient."""
        with self._lock:
            if given not in self._backwards:
                tasks, inputs, results, reached = self._planned_backward(given)
                while not self._tasks.vetting.passed(self._target):
                    tasks, inputs, results, reached = self._planned_backward(given)
                self._target.compile([step for task in tasks for step in task.steps])
                self._backwards[given] = Backward(Executable(tasks, inputs, results, self._target), reached)
            return self._backwards[given]

    def constants(self, library: Library, arrays: Sequence[Any], shared: MutableMapping) -> list[Any]:
        """Packed copies of these operands' constants. Those in `shared`, by their source's `id`, are not made again."""
        sources = dict(zip(self._given, arrays))
        names: dict[Buffer, Hashable] = {buffer: id(array) for buffer, array in sources.items()}
        copies = []
        for pack in self._packs:
            (source,), (result,) = pack.reads, pack.writes
            offsets = (view and view.offset for view in pack.gather[:2])
            name = names[result] = names[source], canonical(pack.gather)[0], *offsets
            if (copy := shared.get(name)) is None:
                packing = Executable(self._tasks.launched([pack]), [source], {result: None}, self._target)
                array = sources[source]
                copy = shared[name] = packing(library, array, [array], [library.inspect(array)[1]])[0]
            sources[result] = copy
            copies.append(copy)
        return copies


def _origin(filter: Value) -> Value:
    """What a filter is a cast, a view or a rearrangement of."""
    return _origin(filter.args[0]) if filter.op in VIEWS or filter.op in ("copy", "gather") else filter
