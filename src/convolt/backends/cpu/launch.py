"""A step on the CPU: numbered tasks. Each result is written by one task, so the bits do not depend on the thread.

A thread has a range of tasks, whose halos and staged panels it reuses, and then helps with the others' ranges. It keeps
its number from call to call, so that its scratch memory stays in its own core's cache.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ...problem import Buffer, View, cdiv, round_up
from .. import Runner, Slots
from . import threads
from .host import Host
from .jit import compiler
from .jit.compiler import Routine, routine
from .jit.language import WORD, Int, Variable, answer_of, either, load, loop, repeat, take_ticket, when
from .jit.records import packed, shape_of, unpacked
from .staging import LINE

CYCLES_PER_US = 3000
BYTES_PER_CYCLE = 12  # from memory, for one thread
THREAD_WORTH = 20  # microseconds of work that repay using one more thread


class Launch(NamedTuple):
    """`job.tasks(numbers, scratch)` traces the work of the tasks that one thread draws from `numbers`."""

    job: Any
    tasks: int
    scratch: int  # bytes for each thread
    cycles: float  # estimated, on one thread
    reads: frozenset[Buffer]
    writes: frozenset[Buffer]
    text: str

    @classmethod
    def of(
        cls, job: Any, tasks: int, scratch: int, cycles: float, reads: Iterable[View], result: View, text: str
    ) -> "Launch":
        return cls(job, tasks, scratch, cycles, frozenset(v.buffer for v in reads), frozenset([result.buffer]), text)

    def __str__(self) -> str:
        return f"{self.text}: {self.tasks} tasks, {self.scratch} bytes of scratch a thread"

    def threads(self, host: Host) -> int:
        return useful_threads(self.cycles, min(host.threads, self.tasks))

    def cost(self, host: Host) -> float:
        """Microseconds."""
        return cost(self.cycles, self.tasks, host)


def useful_threads(cycles: float, most: int) -> int:
    return max(1, min(most, int(cycles / CYCLES_PER_US / THREAD_WORTH)))


def cost(cycles: float, tasks: int, host: Host) -> float:
    rounds = cdiv(tasks, useful_threads(cycles, host.threads))
    return 1 + cycles / CYCLES_PER_US * rounds / tasks


class _Frame(NamedTuple):
    """What the threads of one launch share. The call's addresses follow it."""

    taken: Int  # the address of a counter for each thread's range, a cache line apart
    thread_number: Int  # OpenMP's function; if it is zero, threads are numbered as they arrive
    next_thread: Int
    words: Int
    tasks: Int
    threads: Int
    scratch: Int
    scratch_bytes: Int


@routine
def _worker(shape: Any, /, at: Int) -> None:
    frame = _Frame(*(at + i * WORD for i in range(len(_Frame._fields))))
    job = unpacked(shape, load(frame.words), at + len(frame) * WORD)

    tasks, count, thread = load(frame.tasks), load(frame.threads), Variable(0)
    for known in either(load(frame.thread_number) != 0):
        thread.value = answer_of(load(frame.thread_number)) if known else take_ticket(frame.next_thread)

    def numbers() -> Any:
        for turn in loop(count):
            owner = (thread.value + turn) % count
            first, end, taken = owner * tasks // count, (owner + 1) * tasks // count, load(frame.taken) + owner * LINE
            task = Variable(first + take_ticket(taken))
            with repeat(lambda: task.value < end):  # noqa: B023 (traced at once)
                yield task.value
                task.value = first + take_ticket(taken)

    with when(thread.value < count):
        job.tasks(numbers(), load(frame.scratch) + thread.value * load(frame.scratch_bytes))


def _prepared(launch: Launch, slots: Slots, host: Host) -> Callable[[Sequence[int]], None]:
    words = array("q", packed(launch.job, lambda r: compiler.address(r, host.isa), slots.__getitem__))
    worker = threads.Worker(compiler.address(_worker(shape_of(launch.job)), host.isa))
    most, each, tasks = launch.threads(host), round_up(launch.scratch, 4096), launch.tasks

    def run(addresses: Sequence[int]) -> None:
        count = most if most == 1 or host.asked else min(most, threads.allowed())
        taken, number = array("q", bytes(count * LINE)), threads.numbering() if count > 1 else 0
        shared = taken.buffer_info()[0], number, 0, words.buffer_info()[0]
        frame = array("q", (*shared, tasks, count, threads.scratch(count * each), each, *addresses))
        if count == 1:
            worker(frame.buffer_info()[0])
        else:
            threads.together(worker, frame.buffer_info()[0], count, launch.cycles / CYCLES_PER_US)

    return run


def load_steps(steps: Sequence[Launch], slots: Slots, host: Host) -> Runner:
    launches = [_prepared(step, slots, host) for step in steps]

    def run(addresses: Sequence[int], stream: int) -> None:
        for launch in launches:
            launch(addresses)

    return run


def routines(steps: Sequence[Launch]) -> list[Routine]:
    """Everything that the steps run."""
    found: dict[Routine, int] = {}
    for step in steps:
        found[_worker(shape_of(step.job))] = 0
        packed(step.job, lambda r: found.setdefault(r, 0), lambda _: (0, 0))
    return list(found)
