"""A `Program`: one call, planned for a device, and the way to load and run it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, cast

from ..arrays import Library
from ..backends import Runner, backend
from ..backends.staging import Remote, staged
from ..errors import ArgumentError, ArgumentTypeError, DeviceError
from ..planning import NoFit, Planner, Schedule, Step, lay_out, names_of
from ..planning.planner import Route
from ..planning.rewrites.frozen import FROZEN
from ..planning.sizes import Limit, schedule_for
from ..problem import Buffer, Call, ConvCall, Operands, Problem, Spec, View
from ..settings import Options

SPARE_WORKSPACE = 64 << 20  # the default limit is this plus the call's own arrays
WINOGRAD_WORKSPACE = 4  # times the arrays instead, at "fastest" on a GPU: F(4x4) makes a filter four times as large


def _backend_name(op: str, place: str | None, target: str | None, asked: str | None) -> str:
    home = place and place.partition(":")[0]
    if target is not None:
        if not re.fullmatch(r"sm_\d{2,3}|cpu|webgpu", target):
            raise ArgumentError(f"{op}: target must be 'sm_80', 'sm_90', ..., 'cpu' or 'webgpu', got {target!r}")
        return "cuda" if target.startswith("sm_") else target
    if home not in (None, "cpu", "cuda", "webgpu"):
        raise DeviceError(f"{op}: arrays on {place} are not served; expected cpu or cuda")
    if home in ("cuda", "webgpu") and asked not in (None, home):
        raise ArgumentError(f"{op}: backend={asked!r} needs arrays in host memory, got arrays on {place}")
    return asked or home or "cpu"


def workspace_limit(options: Options, device: Any) -> Limit:
    if options.workspace_limit is not None:
        return Limit(options.workspace_limit)
    transforms = options.precision == "fastest" and device.target.startswith("sm_")
    return Limit(SPARE_WORKSPACE, WINOGRAD_WORKSPACE if transforms else 1)


class Program:
    """A call planned for certain operands and one device. Its kernels are loaded on first use."""

    checker: ClassVar[Callable[["Program", bool], None]]  # what `vet` calls; the package's `__init__` hands it in

    def __init__(
        self, call: Call, specs: Operands, options: Options, target: str | None = None, out: Spec | None = None
    ) -> None:
        self.call, self.specs, self.options = call, tuple(specs), options
        self.problem, self.buffers, self.results = call.resolve(specs, options.precision or "full", out)
        place = next((spec.device for spec in specs if spec and spec.device), None)
        self.backend = backend(_backend_name(call.name, place, target, options.backend))
        self.device = self.backend.device(place, target, options.threads)
        self.staged = place == "cpu" and target is None and self.device.target != "cpu"
        self.adopt(self._found(self._usual)[0])

    @property
    def views(self) -> list[View]:
        """The operands that are given and then the results, each whole."""
        specs = filter(None, (*self.specs, *self.results))
        return [View(buffer, spec.dtype, spec.shape, spec.strides) for buffer, spec in zip(self.buffers, specs)]

    @property
    def workspace_limit(self) -> int:
        nbytes = sum(spec.nbytes for spec in (*self.specs, *self.results) if spec)
        return workspace_limit(self.options, self.device).of(nbytes)

    def _usual(self, planner: Planner, problem: Problem) -> list[Schedule]:
        """On CUDA, a convolution repeats the choices made for its class of sizes."""
        if type(self.call) is ConvCall and self.device.target.startswith("sm_"):
            return [schedule_for(problem, planner, workspace_limit(self.options, self.device))]
        return planner.candidates(problem)

    def candidates(self, exhaustive: bool = False, guide: Route | None = None) -> list[Schedule]:
        """The schedules within the options and the `guide`, cheapest first; with `exhaustive`, one for every tile."""
        return self._found(lambda planner, problem: replace(planner, guide=guide).candidates(problem), exhaustive)

    def _found(self, search: Callable[[Planner, Problem], list[Schedule]], exhaustive: bool = False) -> list[Schedule]:
        forced, limit = self.options.algorithm, self.workspace_limit
        if forced and self.options.strict and forced not in (names := names_of(self.backend.ALGORITHMS)):
            raise ArgumentError(
                f"{self.call.name}: algorithm must be one of {', '.join(names)} on {self.device.target}, got {forced!r}"
            )
        algorithms = (FROZEN, *self.backend.ALGORITHMS) if self.options.frozen else self.backend.ALGORITHMS
        planner = Planner(self.device, algorithms, limit, forced, exhaustive)
        try:
            return search(planner, self.problem)
        except ArgumentTypeError as error:  # a type that the device lacks
            raise ArgumentTypeError(f"{self.call.name}: {error}") from None
        except NoFit as failure:
            if forced and not self.options.strict:
                return search(planner.unforced, self.problem)
            room = f" within workspace_limit={limit}" if failure.over_workspace else ""
            who = f"algorithm {forced!r} does not serve" if forced else "no algorithm serves"
            raise ArgumentError(f"{self.call.name}: {who} this problem on {self.device.target}{room}") from None

    def adopt(self, schedule: Schedule) -> None:
        self.schedule, self.workspace_bytes = schedule, schedule.workspace
        self.__dict__.pop("runner", None)

    def load(self, steps: Sequence[Step], kept: dict[Buffer, int] | None = None) -> Runner:
        """A runner that takes the addresses of the operands, the results, the workspace and the `kept` temporaries."""
        count, kept = len(self.buffers), kept or {}
        layout = self.schedule.layout if steps is self.schedule.steps and not kept else lay_out(steps, kept)
        slots = {buffer: (i, 0) for i, buffer in enumerate(self.buffers)}
        slots |= {buffer: (count, offset) for buffer, offset in layout.offsets.items()}
        slots |= {buffer: (count + 1, offset) for buffer, offset in kept.items()}
        runner = self.backend.load(steps, slots, self.device)
        if not self.staged:
            return runner
        arrays = dict(zip(self.buffers, filter(None, (*self.specs, *self.results))))
        allocate = partial(cast(Remote, self.backend).allocate, self.device)
        return staged(runner, allocate, steps, arrays, count - len(self.results), kept)

    def vet(self, insist: bool = False) -> None:
        """On a device that has not been verified, check the schedule's kernels, and replace it if they fail.

        If there is no room for that, they run unchecked with a warning, unless the caller `insist`s.
        """
        if hasattr(self.backend, "unverified") and self.backend.unverified(self.device):
            Program.checker(self, insist)

    @cached_property
    def runner(self) -> Runner:
        self.vet()
        return self.load(self.schedule.steps)

    def run(self, library: Library, like: Any, addresses: list[int]) -> Any:
        """Allocate the results and run; `addresses` holds those of the operands and is used up."""
        results = []
        for spec in self.results:
            result, address = library.empty(spec, like)
            results.append(result)
            addresses.append(address)
        _held, address = library.scratch(self.workspace_bytes, like) if self.workspace_bytes else (None, 0)
        addresses.append(address)
        self.runner(addresses, library.stream(like))
        return results[0] if len(results) == 1 else tuple(results)
