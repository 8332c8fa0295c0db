"""Runs tasks with little host work between launches. Large buffers exist only from their first use to their last."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

from ..arrays import Library
from ..backends import Runner, Slots, backend
from ..planning import Step, lay_out
from ..problem import Buffer, Spec
from ..runtime.ahead import HeadStart, compile_launches
from .tasks import Borrowed, Task

SMALL = 4 << 20  # temporaries of fewer bytes share one allocation: allocating each would outlast their kernels


def _in_turn(runners: Sequence[Runner]) -> Runner:
    def run(addresses: Sequence[int], stream: int) -> None:
        for runner in runners:
            runner(addresses, stream)

    return run


class Target(NamedTuple):
    """Where a graph runs: the device to plan for, and how to compile launches ahead, load them and make one runner of
    several. With a `backend`, kernels are checked before their first use if that says so. `begin` hears of
    launches early, while others are still being planned. A `rival` runs the `Borrowed` tasks."""

    device: Any
    compile: Callable[[list[Any]], None]
    load: Callable[[Sequence[Step], Slots], Runner]
    backend: Any = None
    join: Callable[[Sequence[Runner]], Runner] = _in_turn
    begin: Callable[[Sequence[Step]], None] = lambda launches: None
    rival: Any = None

    @classmethod
    def of(cls, place: str, rival: Any) -> "Target":
        cuda: Any = backend("cuda")
        gpu = cuda.device(place, None, None)
        compile, load = partial(compile_launches, sm=gpu.sm), partial(cuda.load, gpu=gpu)
        return cls(gpu, compile, load, cuda, cuda.join, HeadStart(gpu.sm), rival)


class _Stage(NamedTuple):
    allocations: list[tuple[int, Spec | int]]
    run: Runner
    frees: list[int]
    borrowed: bool = False


def _joined(stages: Sequence[_Stage], target: Target) -> Iterator[_Stage]:
    """Between two allocations, nothing is gained by returning from the runner."""
    starts = [
        i for i, stage in enumerate(stages) if not i or stage.allocations or stage.borrowed or stages[i - 1].borrowed
    ]
    for start, stop in pairwise((*starts, len(stages))):
        allocations, runners, frees, borrowed = zip(*stages[start:stop])
        yield _Stage(allocations[0], runners[0] if borrowed[0] else target.join(runners), list(chain(*frees)))


class Executable:
    """Takes an array for each of the `inputs`, and gives one for each of the `results`: as its `Spec` says, or as
    plain bytes if it has none."""

    def __init__(
        self, tasks: Sequence[Task], inputs: Sequence[Buffer], results: Mapping[Buffer, Spec | None], target: Target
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
            run = target.rival.load(task.conv, slots) if isinstance(task, Borrowed) else target.load(task.steps, slots)
            self._stages.append(_Stage(allocations, run, frees, isinstance(task, Borrowed)))
        self._joined = list(_joined(self._stages, target))

    def __call__(self, library: Library, like: Any, arrays: list[Any], addresses: list[Any]) -> list[Any]:
        """`arrays` and `addresses` are used up, so an input that nothing else holds is freed after its last use."""
        stream = library.stream(like)
        arrays += self._blanks
        _held, address = library.scratch(self._arena, like)
        addresses += *self._blanks, address
        for allocations, run, frees, _ in self._joined:
            for i, what in allocations:
                plain = isinstance(what, int)
                arrays[i], addresses[i] = (library.scratch if plain else library.empty)(what, like)  # type: ignore
            run(addresses, stream)
            for i in frees:
                arrays[i] = None
        return [arrays[i] for i in self._results]
