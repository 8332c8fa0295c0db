"""Compiles shaders, and submits a schedule's dispatches as one compute pass."""

import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from ...arrays.adapter import locate, opened
from ...problem import cdiv
from .. import Slots
from .device import Adapter
from .dispatch import Dispatch

TIMED_SECONDS = 0.01  # a timed submission lasts about this long, so that its fixed cost hardly counts


@cache
def _pipeline(text: str, writable: tuple[bool, ...]) -> tuple[Any, Any]:
    device = opened()
    kinds = ["uniform", *("storage" if flag else "read-only-storage" for flag in writable)]
    entries = [{"binding": i, "visibility": "COMPUTE", "buffer": {"type": kind}} for i, kind in enumerate(kinds)]
    layout = device.create_bind_group_layout(entries=entries)
    pipeline = device.create_compute_pipeline(
        layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
        compute={"module": device.create_shader_module(code=text), "entry_point": "main"},
    )
    return pipeline, layout


def _grid(count: int, most: int) -> tuple[int, int, int]:
    """At least `count` workgroups, with at most `most` along each axis. Shaders drop the surplus."""
    z = cdiv(count, most * most)
    y = cdiv(count, most * z)
    return cdiv(count, y * z), y, z


class _Prepared:
    def __init__(self, step: Dispatch, slots: Slots, adapter: Adapter) -> None:
        code = step.code
        self.pipeline, self.layout = _pipeline(code.text(), tuple(binding.writable for binding in code.bindings))
        self.numbers = opened().create_buffer_with_data(data=code.numbers + bytes(16), usage="UNIFORM")
        self.windows = [(slots[b.buffer][0], slots[b.buffer][1] + b.start, b.nbytes) for b in code.bindings]
        self.grid = _grid(step.workgroups, adapter.workgroups)

    def bind(self, addresses: Sequence[int]) -> Any:
        resources = [{"buffer": self.numbers}]
        for slot, start, nbytes in self.windows:
            buffer, offset = locate(addresses[slot] + start)
            resources.append({"buffer": buffer, "offset": offset, "size": nbytes})
        entries = [{"binding": i, "resource": resource} for i, resource in enumerate(resources)]
        return opened().create_bind_group(layout=self.layout, entries=entries)


@dataclass
class _Stopwatch:
    repeats: int
    seconds: float = 0.0


_stopwatch: ContextVar[_Stopwatch | None] = ContextVar("convolt.webgpu.stopwatch", default=None)


class Runner:
    """Takes the addresses that `arrays.adapter` hands out, each a multiple of its alignment."""

    def __init__(self, steps: Sequence[Dispatch], slots: Slots, adapter: Adapter) -> None:
        self.steps = prepared = [_Prepared(step, slots, adapter) for step in steps]
        self.groups = lru_cache(maxsize=4)(lambda addresses: [step.bind(addresses) for step in prepared])

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        device, stopwatch = opened(), _stopwatch.get()
        encoder = device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for step, group in list(zip(self.steps, self.groups(tuple(addresses)))) * (
            stopwatch.repeats if stopwatch else 1
        ):
            compute.set_pipeline(step.pipeline)
            compute.set_bind_group(0, group)
            compute.dispatch_workgroups(*step.grid)
        compute.end()
        commands = [encoder.finish()]
        if stopwatch is None:
            return device.queue.submit(commands)
        device.queue.submit([])  # starts the uploads
        device.queue.on_submitted_work_done_sync()
        start = time.perf_counter()
        device.queue.submit(commands)
        device.queue.on_submitted_work_done_sync()
        stopwatch.seconds += (time.perf_counter() - start) / stopwatch.repeats


def seconds(run: Callable[[], Any], adapter: Adapter, stream: int) -> float:
    """From the submission of the run's dispatches, repeated back to back, to their end."""

    def timed(repeats: int) -> float:
        token = _stopwatch.set(stopwatch := _Stopwatch(repeats))
        try:
            run()
        finally:
            _stopwatch.reset(token)
        return stopwatch.seconds

    once = timed(1)
    return once if 2 * once > TIMED_SECONDS else timed(int(TIMED_SECONDS / max(once, 1e-4)))
