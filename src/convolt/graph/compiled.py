"""A lowered graph's work, planned, checked and loaded: its forward pass, and its backward passes."""

import threading
from collections.abc import Collection, Hashable, MutableMapping, Sequence
from typing import Any, NamedTuple

from ..arrays import Library
from ..problem import Buffer, Spec
from ..runtime.heap import uncollected
from ..settings import Options
from .executable import Executable, Target
from .prologues import with_prologues
from .races import Races
from .tasks import Borrowed, Item, Task, Tasks, batched, canonical, from_constants, without_casts
from .work import Lowered, Work


class Backward(NamedTuple):
    """Takes the saved arrays and the given gradients; gives those of the operands numbered in `reached`."""

    run: Executable
    reached: list[int]


class Compiled:
    """`forward` takes the operands and then the `constants`: packed copies of those operands numbered in `frozen`.

    Only a graph that is to be differentiated needs to be given as `Lowered`, which says what `saved` and `usual` are.
    """

    def __init__(self, graph: Lowered | Work, frozen: Collection[int], target: Target, options: Options) -> None:
        self._lowered = graph if isinstance(graph, Lowered) else None
        work = graph.forward if isinstance(graph, Lowered) else graph
        self.saved, self.usual = (graph.saved, graph.usual) if isinstance(graph, Lowered) else ([], ())
        self.unsaved = sorted(set(range(len(work.given))) - set(self.saved))
        self.problems, self.differentiable = work.problems, [spec is not None for spec in self.usual]
        self._given, self._weights = work.given, set(work.weights)
        constants = self._weights.intersection(work.given[i] for i in frozen)
        self._target, self._races = target, Races(target)
        # The rival would not keep to a workspace limit.
        racing = target.rival and options.workspace_limit is None and target.backend.unmeasured(target.device)
        lost = self._races.lost if racing else None
        self._tasks = Tasks(target.device, options._replace(frozen=bool(constants)), target.begin, lost)
        self._backwards: dict[Hashable, Backward] = {}
        self._lock = threading.Lock()

        later, reached = self._backward_work(self.usual) if any(self.usual) else (None, [])
        while True:
            with uncollected():
                self._packs, items = from_constants(self._items(work), constants)
                forward = batched(items, self._weights, (), self._tasks)
                backward = self._backward_tasks(later) if later else []
                packing = [task for pack in self._packs for task in self._tasks.launched([pack])]
            if self._settled():
                break
        self.borrowed = [task.conv for task in (*forward, *backward) if isinstance(task, Borrowed)]
        target.compile([step for task in (*forward, *packing, *backward) for step in task.steps])
        self.forward = Executable(forward, [*work.given, *(pack.writes[0] for pack in self._packs)], work.made, target)
        if later:
            self._backwards[self.usual] = Backward(Executable(backward, later.given, later.made, target), reached)

    def _settled(self) -> bool:
        """Whether the tasks that were just planned stand."""
        return self._tasks.vetting.passed(self._target) and self._races.all_won()

    def _items(self, work: Work) -> list[Item]:
        # Where a prologue runs as a pass after all, its result is workspace, which a user's limit may have no room for.
        limited = self._tasks.options.workspace_limit is not None
        problems = work.problems if limited else with_prologues(work.problems, work.made)
        return without_casts([item for problem in problems for item in self._tasks.items(problem)], work.made)

    def _backward_work(self, given: Sequence[Spec | None]) -> tuple[Work, list[int]]:
        assert self._lowered
        work, reached = self._lowered.backward(given)
        self.backward_problems = work.problems
        return work, reached

    def _backward_tasks(self, work: Work) -> list[Task]:
        return batched(self._items(work), self._weights, work.made, self._tasks)

    def backward(self, given: tuple[Spec | None, ...]) -> Backward:
        """For results' gradients of these layouts. Where one is None, what only it would reach gets no gradient."""
        with self._lock:
            if given not in self._backwards:
                work, reached = self._backward_work(given)
                tasks = self._backward_tasks(work)
                while not self._settled():
                    tasks = self._backward_tasks(work)
                self._target.compile([step for task in tasks for step in task.steps])
                self._backwards[given] = Backward(Executable(tasks, work.given, work.made, self._target), reached)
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
