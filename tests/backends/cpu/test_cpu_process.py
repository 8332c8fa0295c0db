"""The CPU back end among threads, forks and processes."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import random

import convolt
from convolt.backends.cpu import threads
from convolt.backends.cpu.host import cores

SETUP = """
import os, signal, sys, threading
import numpy as np
import convolt
signal.alarm(120)
x, w = np.ones((4, 32, 40, 40), "float32"), np.ones((32, 32, 3, 3), "float32")
def right():
    return bool((convolt.conv2d(x, w) == 288).all())
def right_in_a_child():
    if (pid := os.fork()) == 0:
        signal.alarm(120)
        os._exit(0 if right() else 1)
    return os.waitpid(pid, 0)[1] == 0
"""
several_cores = pytest.mark.skipif(cores() < 2, reason="needs two cores")
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def script(text, **environment):
    command = [sys.executable, "-c", SETUP + textwrap.dedent(text)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_concurrent_callers_get_the_same_bits():
    x, y = random((4, 32, 30, 30)), random((4, 48, 28, 28), seed=1)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: convolt.grad.conv2d_weight(x, (48, 32, 3, 3), y).tobytes(), range(16)))
    assert len(set(results)) == 1


@several_cores
def test_pytorchs_thread_count_caps_ours_unless_asked_and_changes_no_bits(monkeypatch):
    counts, together = [], threads.together
    monkeypatch.setattr(threads, "together", lambda *args: (counts.append(args[2]), together(*args)))
    x, y, before = random((8, 16, 60, 60)), random((8, 16, 58, 58), seed=1), torch.get_num_threads()

    def gradient(pytorchs, **options):
        counts.clear()
        torch.set_num_threads(pytorchs)
        with convolt.options(**options):
            return convolt.grad.conv2d_weight(x, (16, 16, 3, 3), y), max(counts, default=1)

    try:
        (one, used_one), (two, used_two) = gradient(1), gradient(2)
        assert (used_one, used_two, gradient(1, threads=2)[1], gradient(2, threads=1)[1]) == (1, 2, 2, 1)
    finally:
        torch.set_num_threads(before)
    np.testing.assert_array_equal(one, two)


@forks
@several_cores
def test_own_threads_survive_fork_and_exit():
    script("""
        import atexit
        assert right() and "torch" not in sys.modules and threading.active_count() > 1
        assert right_in_a_child()
        atexit.register(lambda: right() or os._exit(1))
    """)


@forks
@several_cores
def test_pytorchs_threads_are_shared_but_not_after_fork():
    script("""
        import torch
        torch.set_num_threads(2)
        torch.ones(1 << 22).sin()
        assert right_in_a_child()
        assert right() and (sys.platform != "linux" or threading.active_count() == 1)
        assert right_in_a_child()
    """)


@forks
@several_cores
@pytest.mark.parametrize("imported", ["before", "after"])
def test_a_fork_is_noticed_without_the_kernels_flag(imported):
    """As under gVisor. A child that imports convolt itself finds its own number in `IMPORTING_PROCESS`."""
    script(f"""
        import torch
        from convolt.backends.cpu import threads
        threads._FORKED_WITHOUT_EXEC = 0
        if {imported == "after"}:
            os.register_at_fork(after_in_child=lambda: setattr(threads, "IMPORTING_PROCESS", os.getpid()))
        torch.set_num_threads(2)
        torch.ones(1 << 22).sin()
        assert right_in_a_child()
    """)


def test_kernels_come_from_disk_and_damage_is_repaired(tmp_path):
    script("assert right()", CONVOLT_CACHE=str(tmp_path))
    kernels = {path: path.read_bytes() for path in (tmp_path / "cpu").iterdir()}
    damaged = min(kernels)
    damaged.write_bytes(kernels[damaged][:-9])
    counting = """
        from convolt.backends.cpu.jit import compiler
        built, build = [], compiler._module
        compiler._module = lambda *args: built.append(args) or build(*args)
        assert right() and len(built) == 1
    """
    script(counting, CONVOLT_CACHE=str(tmp_path))
    assert damaged.read_bytes() == kernels[damaged]


def test_a_cache_that_cannot_be_written_is_no_obstacle(tmp_path):
    (tmp_path / "file").touch()
    script("assert right()", CONVOLT_CACHE=str(tmp_path / "file"))
