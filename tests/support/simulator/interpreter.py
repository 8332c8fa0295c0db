"""Sends launches to a worker process, because Triton's interpreter cannot share one with its compiler."""

import atexit
import ctypes
import os
import pickle
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path

import numpy as np
import triton

from convolt.backends.cuda.jit.compiler import type_of
from convolt.backends.cuda.jit.launch import Const, view_of

_talking = threading.Lock()


@cache
def _worker():
    worker = subprocess.Popen(
        [sys.executable, Path(__file__).with_name("interpreter_worker.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    atexit.register(worker.communicate)
    return worker


class _Pickler(pickle.Pickler):
    """Kernels travel by name, and run-time arguments as their Triton type and value."""

    def __init__(self, file, locate):
        super().__init__(file)
        self.locate = locate

    def persistent_id(self, value):
        if hasattr(value, "module_source"):
            return "generated", value.module_source, value.fn.__name__
        if isinstance(value, triton.JITFunction):
            return "function", value.fn.__module__, value.fn.__name__
        if isinstance(value, _RunTime):
            view = view_of(value.value)
            return "tensor", type_of(value.value), self.locate(view) if view else value.value + 0
        return None


class _RunTime:
    def __init__(self, value):
        self.value = value


def _marked(value):
    if isinstance(value, tuple) and not view_of(value):
        items = map(_marked, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value.value if isinstance(value, Const) else None if value is None else _RunTime(value)


def run(launch, slots, addresses):
    """The worker gets a copy of the bytes that the launch's views span, and returns those that it may write."""

    def locate(view):
        slot, offset = slots[view.buffer]
        return view.buffer.name + str(id(view.buffer)), addresses[slot] + offset + view.offset * view.itemsize

    spans = {}
    for view in filter(None, (view_of(value) for _, value in launch.leaves())):
        (name, address), (low, high) = locate(view), view.reach
        start, stop = address + low * view.itemsize, address + (high + 1) * view.itemsize
        before = spans.get(name, (start, stop))
        spans[name] = min(start, before[0]), max(stop, before[1]), view.buffer in launch.writes
    memory = {name: (a, ctypes.string_at(a, b - a), written) for name, (a, b, written) in spans.items()}
    given = launch.arguments
    arguments = {p.name: given[p.name] if p.is_constexpr else _marked(given[p.name]) for p in launch.kernel.params}
    with _talking:
        worker = _worker()
        try:
            pickle.dump(memory, worker.stdin)
            _Pickler(worker.stdin, locate).dump((launch.kernel, launch.grid, arguments))
            worker.stdin.flush()
            failure, changed = pickle.load(worker.stdout)
        except BaseException:  # the conversation is out of step
            worker.kill()
            _worker.cache_clear()
            raise
    assert not failure, f"{launch}\n{failure}"
    for name, data in changed.items():  # only what changed, since the spans of two views may interleave
        old, new = np.frombuffer(memory[name][1], np.uint8), np.frombuffer(data, np.uint8)
        np.copyto(
            np.ctypeslib.as_array((ctypes.c_uint8 * len(data)).from_address(spans[name][0])), new, where=old != new
        )
