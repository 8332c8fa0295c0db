"""Compiles CUDA kernels into the disk cache on all cores, while the caller goes on. It needs no GPU.

One thread for each core feeds a worker, a fresh interpreter that imports neither a framework nor `__main__`.
Processes that share a cache folder, such as the ranks of one job, share the work through locks in it. A kernel is
compiled by whoever locks it, and a core is used by whoever locks it, except that each process may have one worker.
"""

import atexit
import contextlib
import fcntl
import hashlib
import multiprocessing
import os
import pickle
import platform
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from ..backends.cuda.jit import pickling
from ..backends.cuda.jit.compiler import cache_file, compiled, variant
from ..backends.cuda.jit.launch import Launch
from ..errors import in_a_line
from ..settings import cache_folder

MOST_WORKERS = 32
LINGER = 5  # seconds for which an idle worker stays: starting one takes about as long as a compile
PATIENCE = 60  # seconds after which a kernel's lock is ignored, since its holder may have been stopped
POLL = 0.05


class Built(NamedTuple):
    """The shared memory that a kernel's compiler allocated, or why it did not compile."""

    shared: int = 0
    error: str = ""


def build(launch: Launch, sm: int) -> Built:
    try:
        return Built(compiled(launch, sm).shared)
    except Exception as error:
        return Built(error=in_a_line(error))


def missing(launches: Iterable[Any], sm: int) -> list[Launch]:
    """One launch for each kernel that the cache lacks; none if it cannot be written, as the work would be lost."""
    folder = cache_folder() / "cuda"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    distinct = {variant(launch, sm): launch for launch in launches} if os.access(folder, os.W_OK) else {}
    return [launch for launch in distinct.values() if not cache_file(launch, sm).exists()]


def serve(descriptor: int) -> None:
    """A worker's life. It answers None to a launch that it cannot unpickle."""
    os.nice(5)  # the caller, which may be measuring, comes first
    connection = Connection(descriptor)
    while True:
        os.environ["CONVOLT_CACHE"], job = connection.recv()
        built = None
        with contextlib.suppress(Exception):
            built = build(*pickle.loads(job))
        connection.send(built)


class _Worker:
    """A process that is started on demand, and again after a compiler has aborted it."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None

    def _start(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # the caller decides what Ctrl-C ends
            )

    def build(self, launch: Launch, sm: int) -> Built | None:
        """None if the launch cannot be sent, or there is no room for a process."""
        try:
            job = pickling.dumps((launch, sm))
            if self.process is None:
                self._start()
        except Exception:
            return None
        try:
            self.connection.send((str(cache_folder().absolute()), job))
            return self.connection.recv()
        except (EOFError, OSError):
            self.stop()
            return Built(error="the compiler's process died")

    def stop(self) -> None:
        process, self.process = self.process, None
        if process:
            process.kill()
            process.wait()


@cache
def _lock_file(folder: Path) -> int:
    """It stays open: closing any descriptor of a file drops all of a process's locks on it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.open(folder / "locks", os.O_RDWR | os.O_CREAT, 0o600)


@contextlib.contextmanager
def _claimed(name: str) -> Iterator[bool]:
    """Whether no other process has claimed `name`. A claim is a lock on one byte, which ends with its process."""
    byte, free = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7]), True
    with contextlib.ExitStack() as held:
        try:
            file = _lock_file(cache_folder() / "cuda")
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                held.callback(fcntl.lockf, file, fcntl.LOCK_UN, 1, byte)
            except (BlockingIOError, PermissionError):
                free = False
        except OSError:  # a read-only folder, or a file system without locks: each process works alone
            pass
        yield free


class _Job(NamedTuple):
    path: Path
    launch: Launch
    sm: int
    future: Future[Built]
    contested: float = float("inf")  # since when another process has been compiling it


class Pool:
    """Compiles each distinct kernel once, in the order of submission. It has no threads or workers while idle."""

    def __init__(self, workers: int = MOST_WORKERS) -> None:
        self.workers = {core: _Worker() for core in sorted(os.sched_getaffinity(0))[:workers]}
        self.futures: dict[Path, Future[Built]] = {}
        self._queue: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._fed: set[int] = set()  # the cores whose threads are running
        self._lock = threading.Lock()

    def submit(self, launches: Iterable[Any], sm: int) -> list[Future[Built]]:
        """Start on these launches' kernels."""
        jobs = [_Job(cache_file(launch, sm), launch, sm, Future()) for launch in launches]
        with self._lock:
            for job in jobs:
                if self.futures.setdefault(job.path, job.future) is job.future:
                    self._queue.put(job)
            for core in [core for core in self.workers if core not in self._fed][: self._queue.qsize()]:
                self._fed.add(core)
                threading.Thread(target=self._feed, args=(core,), daemon=True).start()
            return [self.futures[job.path] for job in jobs]

    def has(self, launch: Launch, sm: int) -> bool:
        """Whether its kernel has been submitted."""
        return cache_file(launch, sm) in self.futures

    def _feed(self, core: int) -> None:
        while True:
            with _claimed(f"core {core} of {platform.node()}") as free:
                if free or core == next(iter(self.workers)):
                    with contextlib.suppress(queue.Empty):
                        while True:
                            self._settle(self._queue.get(timeout=LINGER), self.workers[core])
                    self.workers[core].stop()
            with self._lock:
                if self._queue.empty():
                    return self._fed.remove(core)
            time.sleep(POLL)

    def _settle(self, job: _Job, worker: _Worker) -> None:
        with _claimed(job.path.name) as free:
            if free or time.monotonic() > job.contested + PATIENCE:
                if job.future.set_running_or_notify_cancel():
                    built = None if os.path.exists(job.path) else worker.build(job.launch, job.sm)
                    job.future.set_result(built or build(job.launch, job.sm))
                return
        self._queue.put(job._replace(contested=min(job.contested, time.monotonic())))
        time.sleep(POLL)

    def fault(self, launches: Iterable[Any], gpu: Any) -> str:
        """Wait for these launches' kernels. Returns why one of them cannot run on `gpu`, or nothing."""
        launches = list(launches)
        for launch, future in zip(launches, self.submit(launches, gpu.sm)):
            shared, error = future.result()
            if error:
                return f"{launch.kernel.__name__} does not compile: {error}"
            if (needed := shared + launch.shared) > gpu.shared_bytes:
                return f"{launch.kernel.__name__} needs {needed} bytes of shared memory, over {gpu.shared_bytes}"
        return ""

    @property
    def progress(self) -> str:
        return f"{sum(future.done() for future in self.futures.values())}/{len(self.futures)} kernels compiled"

    def close(self) -> None:
        """Give up what is unfinished."""
        for future in list(self.futures.values()):
            future.cancel()
        for worker in self.workers.values():
            worker.stop()


@cache
def shared() -> Pool:
    """The pool of this process."""
    return Pool()


@atexit.register
def _close() -> None:
    shared().close()


os.register_at_fork(after_in_child=shared.cache_clear)  # a child has neither its threads nor its workers
