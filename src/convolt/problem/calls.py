"""What all calls share. A call is a public function's arguments apart from its arrays: small and hashable."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from ..errors import ArgumentError, ArgumentTypeError
from .arguments import exceeds
from .records import Problem
from .views import FLOATS, Buffer, Shape, Spec, View

MOST_ELEMENTS = 2**40
Operands = Sequence[Spec | None]


class Resolved(NamedTuple):
    """A problem, the buffers of its operands (those given) and results in order, and the results to allocate."""

    problem: Problem
    buffers: tuple[Buffer, ...]
    results: tuple[Spec, ...]


class Call(Protocol):
    @property
    def name(self) -> str:
        """The public function, for messages."""

    @property
    def operands(self) -> tuple[str, ...]:
        """The names of the arrays; those not given are None."""

    def resolve(self, specs: Operands, precision: str = "full", out: Spec | None = None) -> Resolved:
        """Validate and describe the work. `out` gives the layout of a result that the caller holds already."""


def given(call: Call, specs: Operands, *required: str) -> dict[str, Spec]:
    """The operands that are present, by name, all on one device."""
    named = {name: spec for name, spec in zip(call.operands, specs) if spec is not None}
    for name in required:
        if name not in named:
            raise ArgumentTypeError(f"{call.name}: {name} must be an array, got None")
    if len({spec.device for spec in named.values() if spec.device}) > 1:
        places = ", ".join(f"{name} on {spec.device}" for name, spec in named.items())
        raise ArgumentError(f"{call.name}: expected all arrays on one device, got {places}")
    for name, spec in named.items():
        check_size(call.name, name, spec.shape)
    return named


def check_size(op: str, name: str, shape: Shape) -> None:
    if any(map(exceeds, shape)) or exceeds(math.prod(n for n in shape if n), MOST_ELEMENTS):
        raise ArgumentError(f"{op}: {name} has shape {shape}; the limits are 2^31 - 1 an axis and 2^40 elements")


def common_dtype(op: str, named: Mapping[str, Spec], allowed: Sequence[str] = FLOATS) -> str:
    dtype = next((spec.dtype for spec in named.values() if spec.dtype in allowed), "float32")
    for name, spec in named.items():
        if "complex" in spec.dtype:
            raise ArgumentTypeError(
                f"{op}: {name} has type {spec.dtype}, expected a real type; compute with its real and imaginary parts"
            )
        if spec.dtype != dtype:
            expected = f"{dtype}, like the other arrays" if spec.dtype in allowed else f"one of {', '.join(allowed)}"
            raise ArgumentTypeError(
                f"{op}: {name} has type {spec.dtype}, expected {expected}; "
                f'cast it with {name}.astype("{dtype}") or {name}.to(torch.{dtype})'
            )
    return dtype


def result_spec(op: str, natural: Spec, out: Spec | None) -> Spec:
    check_size(op, "the result", natural.shape)
    if out is None:
        return natural
    if out.dtype != natural.dtype:
        raise ArgumentTypeError(f"{op}: out has type {out.dtype}, expected {natural.dtype}")
    if out.shape != natural.shape:
        raise ArgumentError(f"{op}: out has shape {out.shape}, expected {natural.shape}")
    return out


def broadcast(op: str, name: str, view: View, shape: Shape) -> View:
    if len(view.shape) > len(shape) or any(n not in (1, m) for n, m in zip(view.shape[::-1], shape[::-1])):
        raise ArgumentError(f"{op}: {name} has shape {view.shape}, which does not broadcast to the result's {shape}")
    return view.broadcast(shape)


def lift(view: View, rank: int) -> View:
    """([batch,] channels, `rank` spatial axes) as (batch, channels, D, H, W)."""
    batched = view if len(view.shape) == rank + 2 else view.insert(0, 1)
    return batched.insert(2, *[1] * (3 - rank))
