"""`plan`: what a call will run and why, and a way to run it in the caller's own memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import runtime, settings
from .arrays import Library, find, library_of
from .autodiff import Request
from .caches import keep
from .errors import ArgumentError, ArgumentTypeError
from .planning import lay_out
from .planning.memory import hoist
from .problem import Call, Operands, Spec, View
from .problem.views import ALIGNMENT
from .runtime import Program, tune
from .settings import Options

MOST_LAYOUTS = 16  # of its arrays, for which one plan keeps a program and packed weights


def request(function: Callable[..., Any], *args: Any, **arguments: Any) -> Request:
    """The call that `function` would make of these arguments, with a `Spec` for each array."""

    def described(value: Any) -> Any:
        library = find(type(value))
        if library is None or ("int" in str(value.dtype) and value.ndim <= 2 and math.prod(value.shape) <= 6):
            return value  # strides, padding and the like may come as integer arrays too
        return library.spec(library.plain(value))

    keywords = {name: described(value) for name, value in arguments.items()}
    found = function(*map(described, args), **keywords) if callable(function) else None
    if not isinstance(found, Request):
        raise ArgumentTypeError(f"plan: function must be one of convolt's, such as convolt.conv2d, got {function!r}")
    for name, spec in zip(found.call.operands, found.specs):
        if spec is not None and not isinstance(spec, Spec):
            raise ArgumentTypeError(f"plan: {name} must be a floating-point array or a Spec, got {type(spec).__name__}")
    return found


def plan(function: Callable[..., Any], *args: Any, target: str | None = None, **arguments: Any) -> "Plan":
    """Plan `function(*args, **arguments)` without running it. Any array may be a `Spec`.

    `target` is "sm_80", "sm_90", ..., "cpu" or "webgpu"; by default, where the arrays are, or the CPU for specs.
    """
    call, specs = request(function, *args, **arguments)
    like = next((a for a in (*args, *arguments.values()) if find(type(a))), None)
    options = settings.current() if like is None else runtime.effective(call, library_of("plan", "input", like), like)
    return _planned(call, specs, options, None if target is None else str(target).strip().lower())


def _planned(call: Call, specs: Operands, options: Options, target: str | None, bound: Any = None) -> "Plan":
    return Plan(Program(call, specs, options, target), bound, target)


def _extent(spec: Spec, address: int) -> tuple[int, int]:
    """The bytes that an array spans."""
    view = View.of("", spec)
    low, high = view.reach
    return (address + low * view.itemsize, address + (high + 1) * view.itemsize) if view.size else (0, 0)


class Plan:
    """One planned call. `print(plan)` says what runs and why; `plan(*arrays)` runs it, without autograd."""

    def __init__(self, program: Program, bound: Mapping[str, Any] | None = None, target: str | None = None) -> None:
        """Nothing may change the arrays in `bound`."""
        self.program, self._bound, self._target = program, dict(bound or {}), target
        self._operands = {name: spec for name, spec in zip(program.call.operands, program.specs) if spec}
        free = (name for name in self._operands if name not in self._bound)
        self._free = sorted(free, key=lambda name: name == "scale")  # which is the last in the functions' signatures
        self._loaded: dict[Any, tuple[Program, Any, Any, int]] = {}
        self.captured: dict[int, Any] = {}  # packed weights that a CUDA graph reads, by address; they are never dropped

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle holds the call and what is bound, and is planned again."""
        return _planned, (self.program.call, self.program.specs, self.program.options, self._target, self._bound)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.program.results[0].shape

    @property
    def algorithm(self) -> str:
        return self.program.schedule.algorithm

    @property
    def category(self) -> str:
        return self.program.schedule.category

    @property
    def tiles(self) -> dict[str, object]:
        return dict(self.program.schedule.tiles)

    @property
    def workspace_bytes(self) -> int:
        return self.program.workspace_bytes

    @property
    def flops(self) -> int:
        return self.program.problem.flops

    @property
    def bytes(self) -> int:
        return self.program.problem.bytes

    def ptx(self) -> str:
        """The text of all the kernels: PTX for a CUDA target, assembly for the CPU, WGSL for WebGPU."""
        return self.program.backend.source(self.program.schedule.steps, self.program.device)

    def __str__(self) -> str:
        program, schedule = self.program, self.program.schedule
        operands = ", ".join(f"{name} {spec.shape}" for name, spec in self._operands.items())
        lines = [
            f"{program.call.name} on {program.device.target}, {program.results[0].dtype}",
            f"shapes     {operands} -> {self.output_shape}",
            f"algorithm  {self.algorithm} ({self.category})",
            f"why        {schedule.why}",
            f"tiles      {', '.join(f'{name}={value}' for name, value in self.tiles.items()) or 'none'}",
            f"work       {self.flops / 1e9:.3g} GFLOP, {self.bytes / 1e6:.3g} MB, estimated {schedule.cost:.0f} us",
            f"workspace  {self.workspace_bytes} bytes",
        ]
        lines += [f"step {i:<5} {step}" for i, step in enumerate(schedule.steps[:8], 1)]
        return "\n".join(lines + ([f"and {len(schedule.steps) - 8} more steps"] if schedule.steps[8:] else []))

    __repr__ = __str__

    def bind(self, weight: Any, bias: Any = None) -> "Plan":
        """A plan that holds a copy of these (`b` and `bias` of a GEMM), packed once, and takes the other arrays."""
        operands, op = self._operands, self.program.call.name
        held = next((name for name in ("weight", "b") if name in operands), None)
        if held is None:
            raise ArgumentError(f"{op}: this plan has no weight to bind")
        if (bias is None) == ("bias" in operands):
            raise ArgumentError(
                f"{op}: the plan was made {'with' if bias is None else 'without'} a bias; bind it alike"
            )
        bound = {held: weight} | ({} if bias is None else {"bias": bias})
        for name, array in bound.items():
            library = library_of(op, name, array)
            self._check(name, library.spec(library.plain(array)))
            bound[name] = library.copy(array)
        if self.program.options.precision == "fastest":  # a filter that is transformed once may change the choice
            options = self.program.options._replace(frozen=True)
            return _planned(self.program.call, self.program.specs, options, self._target, bound)
        return Plan(self.program, bound, self._target)

    def _check(self, name: str, spec: Spec) -> None:
        planned, op = self._operands[name], self.program.call.name
        if spec.dtype != planned.dtype:
            raise ArgumentTypeError(f"{op}: {name} has type {spec.dtype}, but the plan is for {planned.dtype}")
        if spec.shape != planned.shape:
            raise ArgumentError(f"{op}: {name} has shape {spec.shape}, but the plan is for {planned.shape}")

    def __call__(self, *arrays: Any, out: Any = None, workspace: Any = None) -> Any:
        """Run on the arrays that were planned for and are not bound, in order. `workspace` is a contiguous array."""
        call, free, present = self.program.call, self._free, [array for array in arrays if array is not None]
        if len(present) != len(free):
            raise ArgumentTypeError(f"{call.name}: the plan takes {', '.join(free)}, got {len(present)} arrays")
        named = dict(zip(free, present), **self._bound)
        library, like = runtime.library_for(call, [*map(named.get, call.operands)])
        named = {name: library.plain(named[name]) for name in self._operands}
        key, addresses = zip(*map(library.inspect, named.values()))
        if out is not None or workspace is not None:
            self._check_targets(library, named, addresses, out, workspace)
            key += (out is not None and library.spec(out),)
        if (loaded := self._loaded.get(key)) is None:
            loaded = keep(self._loaded, MOST_LAYOUTS, key, self._load(library, like, named, list(addresses), out))
        program, runner, packed, packed_address = loaded
        if packed_address and library.capturing(like):
            self.captured[packed_address] = packed

        for written in out, workspace:
            if written is not None:
                library.touch(written)
        out, out_address = library.empty(program.results[0], like) if out is None else (out, library.inspect(out)[1])
        if workspace is not None:
            scratch = library.inspect(workspace)[1]
        else:
            workspace, scratch = library.scratch(program.workspace_bytes, like) if program.workspace_bytes else (0, 0)
        runner([*addresses, out_address, scratch, packed_address], library.stream(like))
        return out

    def _check_targets(
        self, library: Library, named: Mapping[str, Any], addresses: Sequence[int], out: Any, workspace: Any
    ) -> None:
        op, specs = self.program.call.name, [library.spec(array) for array in named.values()]
        taken = dict(zip(named, map(_extent, specs, addresses)))
        for name, array in ("out", out), ("workspace", workspace):
            if array is None:
                continue
            if library_of(op, name, array) is not library or (spec := library.spec(array)).device != specs[0].device:
                raise ArgumentError(
                    f"{op}: {name} must be the same kind of array as the operands, on {specs[0].device}"
                )
            if not library.writable(array) or View.of(name, spec).overlaps_itself:
                raise ArgumentError(f"{op}: {name} must be writable, need no gradient and not repeat elements")
            start = library.inspect(array)[1]
            if name == "workspace":
                if array.nbytes < self.workspace_bytes:
                    raise ArgumentError(
                        f"{op}: workspace has {array.nbytes} bytes, the plan needs {self.workspace_bytes}"
                    )
                if self.workspace_bytes and (start % ALIGNMENT or spec.strides != Spec(spec.shape).strides):
                    raise ArgumentError(f"{op}: workspace must be contiguous and {ALIGNMENT}-byte aligned")
                low, high = start, start + self.workspace_bytes
            else:
                self.program.call.resolve(self.program.specs, out=spec)
                low, high = _extent(spec, start)
            for other, (begin, end) in taken.items():
                if max(low, begin) < min(high, end):
                    raise ArgumentError(f"{op}: {name} overlaps {other} in memory; expected separate arrays")
            taken[name] = low, high

    def _load(
        self, library: Library, like: Any, named: Mapping[str, Any], addresses: list[int], out: Any
    ) -> tuple[Program, Any, Any, int]:
        """Fit the program to the arrays' strides and device, within the stated workspace; pack what is bound."""
        planned, specs = self.program, {name: library.spec(array) for name, array in named.items()}
        for name, spec in specs.items():
            self._check(name, spec)
        options = planned.options._replace(workspace_limit=planned.workspace_bytes, strict=False)
        if planned.device.target == "webgpu":
            options = options._replace(backend="webgpu")
        operands, out_spec = (
            [specs.get(name) for name in planned.call.operands],
            None if out is None else library.spec(out),
        )
        program = Program(planned.call, operands, planned.options._replace(backend=options.backend), out=out_spec)
        if program.device.target != planned.device.target:
            raise ArgumentError(
                f"{planned.call.name}: the plan is for {planned.device.target}, "
                f"but the arrays run on {program.device.target}"
            )
        if program.workspace_bytes > planned.workspace_bytes or options.tune:
            program = Program(planned.call, operands, options, out=out_spec)
        if options.tune and out is None:
            tune(program, library, like, addresses)

        program.vet()
        constants = [buffer for buffer in program.buffers if buffer.name in self._bound]
        once, each_call = hoist(program.schedule.steps, constants) if constants else ([], list(program.schedule.steps))
        kept, nbytes = lay_out([*once, *once])  # listed twice, so that none is dead before the last is written
        if lay_out(each_call, kept).nbytes > program.workspace_bytes or not once:
            return program, program.load(program.schedule.steps), None, 0
        packed, address = library.scratch(nbytes, like)
        program.load(once, kept)([*addresses, 0, 0, address], library.stream(like))
        return program, program.load(each_call, kept), packed, address
