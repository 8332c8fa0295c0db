"""Compiles a layer's backward kernels in another process while a network's first forward pass goes on.

That process only fills the disk cache. Whatever it has not finished is compiled on first use, as usual.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from ..problem import ConvCall, Operands
from ..settings import Options
from .program import Program

MOST_PROCESSES = 8
_running: list[subprocess.Popen[bytes]] = []


def compile_backward(forward: Program, wanted: Sequence[str]) -> None:
    """Start on these gradients of a convolution, if the cache seems to lack its kernels and a core is free."""
    backend: Any = forward.backend
    if not (hasattr(backend, "is_cold") and backend.is_cold(forward.schedule.steps, forward.device.sm)):
        return
    _running[:] = [process for process in _running if process.poll() is None]
    if len(_running) >= min(len(os.sched_getaffinity(0)) - 1, MOST_PROCESSES):
        return
    call: Any = forward.call
    x, w = forward.specs[:2]
    assert x and w
    call = call._replace(wanted=tuple(wanted), input_shape=x.shape, weight_shape=w.shape)
    specs = x if "weight" in wanted else None, w if "input" in wanted else None, forward.results[0], None, None
    job = pickle.dumps((call, specs, forward.options, forward.device))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    quiet = subprocess.DEVNULL
    command = sys.executable, "-P", "-m", __name__, job.hex()
    with contextlib.suppress(OSError):  # no room for another process
        _running.append(subprocess.Popen(command, env=environment, stdin=quiet, stdout=quiet, stderr=quiet))


@atexit.register
def _stop() -> None:
    for process in _running:
        process.kill()
        process.wait()


def _compile(call: ConvCall, specs: Operands, options: Options, gpu: Any) -> None:
    program: Any = Program(call, specs, options, "sm_80")
    program.device = gpu
    program.backend.source(program.candidates(guide=program.guide())[0].steps, gpu)


if __name__ == "__main__":
    os.nice(5)
    _compile(*pickle.loads(bytes.fromhex(sys.argv[1])))
