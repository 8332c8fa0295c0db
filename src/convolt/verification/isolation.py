"""Runs functions in a process of their own. A kernel that faults or hangs spoils its process, but not the caller's."""

import multiprocessing
import signal
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from ..errors import Error, in_a_line


class Failed(Error, RuntimeError):
    """The function raised an exception."""


class Crashed(Failed):
    """The function's process died, hung or lost its device."""


def _serve(connection: Connection, probe: Callable[[], Any] | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller decides what Ctrl-C ends
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            reply = function(*arguments)
        except Exception as error:
            reply = Failed(in_a_line(error))
            try:
                if probe:
                    probe()
            except Exception:
                reply = Crashed(str(reply))
        connection.send(reply)


class Isolated:
    """A process that is started on demand, and again after a crash.

    `probe` runs after each exception and raises if the process is of no further use. Modules in `preload` are
    imported once for all the processes, by a fork server, so that a restart is quick.
    """

    def __init__(self, probe: Callable[[], Any] | None = None, preload: Sequence[str] = ()) -> None:
        self.context: Any = multiprocessing.get_context("forkserver" if preload else "spawn")
        if preload:
            self.context.set_forkserver_preload(list(preload))
        self.probe, self.process = probe, None

    def call(self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None) -> Any:
        if self.process is None:
            self.connection, theirs = self.context.Pipe()
            process = self.context.Process(target=_serve, args=(theirs, self.probe), daemon=True)
            process.start()
            theirs.close()
            self.process = process
            self.call(int)  # starting does not count against the timeout
        try:
            self.connection.send((function, arguments))
            reply = self.connection.recv() if self.connection.poll(timeout) else Crashed(f"no answer in {timeout:g} s")
        except (EOFError, OSError):
            reply = Crashed("the process died")
        if isinstance(reply, Crashed):
            self.close()
        if isinstance(reply, Failed):
            raise reply
        return reply

    def close(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join(10)
            self.connection.close()
            self.process = None
