"""Runs a device's kernels on arrays in host memory, by copying them there and back."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ..planning import Step, lay_out
from ..problem import Buffer, Spec, View, round_up
from . import Runner

ALIGNMENT = 256  # bytes, of the first element of each copy


class Block(Protocol):
    """Device memory that lasts while the object lives."""

    address: int
    stream: int  # on which to launch the kernels that use it

    def write(self, offset: int, data: np.ndarray) -> None: ...

    def read(self, offset: int, nbytes: int) -> np.ndarray:
        """Waits for the kernels launched so far."""


class Remote(Protocol):
    """What a back end whose device has its own memory also provides."""

    def allocate(self, device: Any, nbytes: int) -> Block: ...


class _Copy:
    """How one of a run's arrays travels: all the bytes that it spans, so that its strides still hold."""

    def __init__(self, spec: Spec, given: bool, written: bool) -> None:
        view = View.of("", spec)
        low, high = view.reach
        self.view, self.given, self.written = view, given, written
        self.below, self.nbytes = -low * view.itemsize, (high - low + 1) * view.itemsize
        self.first = round_up(self.below, ALIGNMENT)
        self.start = self.first - self.below

    def host(self, address: int) -> np.ndarray:
        return np.asarray((ctypes.c_uint8 * self.nbytes).from_address(address - self.below))

    def elements(self, span: np.ndarray) -> np.ndarray:
        size = self.view.itemsize
        return np.ndarray(self.view.shape, f"u{size}", span, self.below, [s * size for s in self.view.strides])


def staged(
    runner: Runner,
    allocate: Callable[[int], Block],
    steps: Sequence[Step],
    arrays: Mapping[Buffer, Spec],
    operands: int,
    kept: Mapping[Buffer, int],
) -> Runner:
    """A runner for host addresses: those of `arrays`, of a workspace, which it ignores, and of `kept` temporaries.

    The first `operands` arrays hold values; the others are results.
    """
    reads, writes = {b for step in steps for b in step.reads}, {b for step in steps for b in step.writes}
    copies = {
        slot: _Copy(spec, slot < operands, buffer in writes)
        for slot, (buffer, spec) in enumerate(arrays.items())
        if buffer in reads | writes and spec.nbytes
    }
    if kept:
        nbytes = max(offset + (buffer.nbytes or 0) for buffer, offset in kept.items())
        filled = not writes.isdisjoint(kept)
        copies[len(arrays) + 1] = _Copy(Spec((nbytes,), "float8_e5m2"), not filled, filled)  # any 1-byte type
    workspace_bytes = lay_out(steps, kept).nbytes

    def run(addresses: Sequence[int], stream: int) -> None:
        blocks = {slot: allocate(copy.start + copy.nbytes) for slot, copy in copies.items()}
        workspace = allocate(workspace_bytes)
        moved = [0] * len(addresses)
        moved[len(arrays)] = workspace.address
        for slot, copy in copies.items():
            moved[slot] = blocks[slot].address + copy.first
            if copy.given:
                blocks[slot].write(copy.start, copy.host(addresses[slot]))
        runner(moved, workspace.stream)
        for slot, copy in copies.items():
            if copy.written:
                fetched = blocks[slot].read(copy.start, copy.nbytes)
                np.copyto(copy.elements(copy.host(addresses[slot])), copy.elements(fetched))

    return run
