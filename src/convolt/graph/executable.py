"""Runs tasks with little host work between launches. Large buffers exist only from their first use to their last."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..arrays import Library
from ..backends import Runner, Slots
from ..planning import Step, lay_out
from ..problem import Buffer, Spec
from .tasks import Task

SMALL = 4 << 20  # temporaries of fewer bytes share one allocation: allocating each would outlast their kernels
Load = Callable[[Sequence[Step], Slots], Runner]


class _Stage(NamedTuple):
    allocations: list[tuple[int, Spec | int]]
    run: Runner
    frees: list[int]


class Executable:
    """Takes an array for each of the `inputs`, and gives one for each of the `results`: as its `Spec` says, or as
    plain bytes if it has none."""

    def __init__(
        self, tasks: Sequence[Task], inputs: Sequence[Buffer], results: Mapping[Buffer, Spec | None], load: Load
    ) -> None:
        used = [dict.fromkeys((*task.reads, *task.writes)) for task in tasks]
        own = dict.fromkeys((*inputs, *results, *(b for buffers in used for b in buffers if (b.nbytes or 0) >= SMALL)))
        numbers = {buffer: i for i, buffer in enumerate(own)}
        offsets, self._arena = lay_out(tasks, own)
        places = {buffer: (i, 0) for buffer, i in numbers.items()} | {b: (len(own), at) for b, at in offsets.items()}
        self._blanks = [None] * (len(own) - len(inputs))
        self._results = [numbers[buffer] for buffer in results]
        self._stages: list[_Stage] = []
        last = {buffer: i for i, buffers in enumerate(used) for buffer in buffers if buffer not in results}
        live = set(inputs)
        for i, (task, buffers) in enumerate(zip(tasks, used)):
            new = [buffer for buffer in buffers if buffer in own and buffer not in live]
            live.update(new)
            bound = ((name, places[buffer], at) for name, (buffer, at) in task.binding.items() if buffer in buffers)
            slots = {name: (slot, offset + at) for name, (slot, offset), at in bound}
            allocations = [(numbers[buffer], results.get(buffer) or buffer.nbytes or 0) for buffer in new]
            frees = [numbers[buffer] for buffer in buffers if buffer in own and last.get(buffer) == i]
            self._stages.append(_Stage(allocations, load(task.steps, slots), frees))

    def __call__(self, library: Library, like: Any, arrays: list[Any], addresses: list[Any]) -> list[Any]:
        """`arrays` and `addresses` are used up, so an input that nothing else holds is freed after its last use."""
        stream = library.stream(like)
        arrays += self._blanks
        _held, address = library.scratch(self._arena, like)
        addresses += *self._blanks, address
        for allocations, run, frees in self._stages:
            for i, what in allocations:
                plain = isinstance(what, int)
                arrays[i], addresses[i] = (library.scratch if plain else library.empty)(what, like)  # type: ignore
            run(addresses, stream)
            for i in frees:
                arrays[i] = None
        return [arrays[i] for i in self._results]
