"""Finds each algorithm and tile that the planner offers, and a problem small enough to check it on."""

from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from ..backends import backend
from ..errors import ArgumentError, ArgumentTypeError
from ..planning import Schedule, names_of
from ..problem import ITEMSIZE, Gemm
from ..runtime import Program
from ..settings import Options
from . import fused, guarded, spot_check
from .fused_tasks import FusedCall
from .shrinking import effort, smaller
from .tasks import VERY_LONG, Task

EFFORTS = (3e8, 2e9)  # the sizes tried, in the reference's operations
MOST_EFFORT = 3e9  # beyond this, samples are checked instead of every element
MOST_BYTES = 2**30  # of a problem: several are on the device at a time
FEW_MULTIPROCESSORS = 4


class Setting(NamedTuple):
    """A task as it is planned: on which back end and device, and with which algorithm forced, if any."""

    task: Task
    backend: str
    device: Any
    forced: str | None = None
    exhaustive: bool = True


class Check(NamedTuple):
    """One schedule of a setting, by its `rank` among them."""

    setting: Setting
    rank: int

    @property
    def schedule(self) -> Schedule:
        return planned(self.setting)[1][self.rank]


@lru_cache(maxsize=16)
def planned(setting: Setting) -> tuple[Any, list[Schedule]]:
    """The program and all its schedules; none if the back end or the forced algorithm does not serve the task."""
    task, name, device, forced, exhaustive = setting
    options = Options(task.precision, backend=name)
    try:
        program = Program(task.call, task.specs, options, "sm_80" if name == "cuda" else None)
        program.device, program.options = device, options._replace(algorithm=forced)
        return program, program.candidates(exhaustive)
    except (ArgumentError, ArgumentTypeError):
        return None, []


def verify(check: Check) -> None:
    program, schedules = planned(check.setting)
    program.adopt(schedules[check.rank])
    if isinstance(program.call, FusedCall):
        fused.verify(program, program.problem, program.schedule.steps)
    elif effort(check.setting.task) <= MOST_EFFORT:
        guarded.verify(check.setting.task, program)
    else:
        spot_check.verify(program)


def scaled(gpu: Any, share: float) -> Iterator[Any]:
    """A GPU that is about this share of the given one, and then that one."""
    for count in dict.fromkeys((max(int(gpu.multiprocessors * share), FEW_MULTIPROCESSORS), gpu.multiprocessors)):
        yield gpu._replace(multiprocessors=count, bandwidth=gpu.bandwidth * count / gpu.multiprocessors)


def reduced(setting: Setting, efforts: Iterable[float] = EFFORTS) -> Iterator[Setting]:
    """Smaller settings, cheapest first. On a GPU said to be small, a small problem is planned as a large one is."""
    devices = [setting.device]
    if setting.backend == "cuda":
        devices.insert(0, setting.device._replace(multiprocessors=FEW_MULTIPROCESSORS))
    for task in dict.fromkeys(smaller(setting.task, most) for most in efforts):
        yield from (setting._replace(task=task, device=device) for device in devices)


def kernel_names(schedule: Schedule) -> frozenset[str]:
    """Of a CUDA schedule; other back ends' steps have no kernel objects."""
    return frozenset(step.kernel.__name__ for step in schedule.steps if hasattr(step, "kernel"))


class Coverage:
    """Remembers the traits of the schedules so far; a schedule is worth a check if it has a new one.

    `tiles` is "every"; "chosen", for the one that each algorithm picks for each task; or "one" for each kernel.
    """

    def __init__(self, name: str, device: Any, algorithms: Iterable[str] = (), tiles: str = "every") -> None:
        self.backend, self.device, self.only, self.tiles = name, device, set(algorithms), tiles
        self.covered: set[Hashable] = set()
        self.missed: set[Hashable] = set()
        names = names_of(offered := backend(name).ALGORITHMS)
        if unknown := self.only.difference(names):
            raise ArgumentError(f"--algorithm must be one of {', '.join(names)}, got {min(unknown)!r}")
        self.on_request = names_of(a for a in offered if a.when == "asked" and a.name in (self.only or names))

    def _traits(self, setting: Setting, schedule: Schedule) -> set[Hashable]:
        task, algorithm = setting.task, schedule.algorithm
        traits: set[Hashable] = {algorithm, *((algorithm, name) for name in kernel_names(schedule))}
        if isinstance(task.call, FusedCall):
            in_epilogue = not any(name.startswith("pass") for name in kernel_names(schedule))
            kind = (algorithm, task.call.name) if in_epilogue else task.call.name
            if self.tiles == "one":
                return {(algorithm, "fused") if in_epilogue else kind}
            return {(kind, ITEMSIZE[task.dtype], task.call.pooled), (kind, in_epilogue and repr(schedule.tiles))}
        if self.tiles == "one":
            return traits
        tiles, arithmetic = dict(schedule.tiles), (ITEMSIZE[task.dtype], task.precision)
        if task.precision == "fastest" and algorithm != "winograd":  # the same kernels as at another precision
            return set()
        split, problem = tiles.pop("splits", 1) != 1, planned(setting)[0].problem
        role = getattr(problem, "role", task.call.name)
        traits.add((algorithm, task.dtype))
        if isinstance(problem, Gemm) and problem.k >= VERY_LONG:  # a shorter sum cannot stand in for it
            return {(algorithm, arithmetic, "long", split)}
        if (mode := getattr(task.call, "padding_mode", "zeros")) != "zeros":
            return traits | {(algorithm, role, mode)}
        if setting.forced:  # its tiles are those of the products and copies that it is made of
            return traits | {(algorithm, role)}
        traits.add((algorithm, arithmetic, role, getattr(task.call, "channels_last", None), split))
        return traits | {(algorithm, arithmetic, role == "wgrad" and algorithm != "gemm", repr(tiles))}

    def _settings(self, task: Task) -> Iterator[Setting]:
        yield Setting(task, self.backend, self.device, None, self.tiles == "every")
        asked = () if isinstance(task.call, FusedCall) else self.on_request
        yield from (Setting(task, self.backend, self.device, name, False) for name in asked)

    def _offers(self, setting: Setting) -> Iterator[tuple[Check, set[Hashable]]]:
        for index, schedule in enumerate(planned(setting)[1]):
            if not self.only or schedule.algorithm in self.only:
                yield Check(setting, index), self._traits(setting, schedule)

    def to_compile(self, task: Task) -> Iterator[Check]:
        """The schedules for this task that have a new trait."""
        for setting in self._settings(task):
            for check, traits in self._offers(setting):
                if traits - self.covered:
                    self.covered |= traits
                    yield check

    def to_run(self, task: Task) -> Iterator[Check]:
        """The same on smaller tasks, where they are offered there. What is too large to check waits in `missed`."""
        for setting in self._settings(task):
            wanted = {trait for _, traits in self._offers(setting) for trait in traits} - self.covered
            self.missed |= wanted
            for small in chain(reduced(setting), [setting]) if wanted else ():
                if not (program := planned(small)[0]) or program.problem.bytes > MOST_BYTES:
                    continue
                for check, traits in self._offers(small):
                    if traits & self.missed:
                        self.covered |= traits
                        self.missed -= traits
                        yield check
                if not wanted & self.missed:
                    break
