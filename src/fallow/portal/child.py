"""Running heavy work in a process of its own, where it can be stopped and cannot slow or crash the server."""

import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from fallow.model.errors import FallowError
from fallow.model.progress import Listener, listening
from fallow.model.units import format_duration, format_mib
from fallow.monitor.sampling.supervisor import python_command

T = TypeVar("T")
_LOOK_EVERY_S = 0.2
# Freed memory is slow to return to the system, so a process that has grown past this is replaced.
_KEPT_MIB = 350
ONE_THREAD = {"POLARS_MAX_THREADS": "1"}


class LimitError(FallowError):
    """The work took too much time or memory."""


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_mib: float


class Child:
    """A process that calls one function at a time. It starts when it is first needed."""

    def __init__(self, niceness: int = 0, variables: Mapping[str, str] | None = None) -> None:
        self._niceness, self._variables = niceness, dict(variables or {})
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed, self._starting = False, threading.Lock()

    def call(self, work: Callable[[], T], limits: Limits, on_progress: Listener | None = None) -> T:
        """`work` and its result must survive pickling."""
        process, deadline = self._started(), time.monotonic() + limits.seconds
        try:
            self._channel.send(work)
            while True:
                message: tuple[str, Any] = self._channel.recv() if self._channel.poll(_LOOK_EVERY_S) else ("", None)
                kind, value = message
                if kind in ("result", "error"):
                    break
                if kind == "progress" and on_progress:
                    on_progress(*value)
                if time.monotonic() > deadline:
                    raise LimitError(f"it was stopped at the limit of {format_duration(limits.seconds)}.")
                if _resident_mib(process.pid) > limits.memory_mib:
                    raise LimitError(f"it was stopped at the limit of {format_mib(limits.memory_mib)} of memory.")
        except (LimitError, EOFError, OSError) as error:
            self._end()
            raise error if isinstance(error, LimitError) else FallowError("its process ended early.") from None
        if _resident_mib(process.pid) > _KEPT_MIB:
            self._end()
        if kind == "error":
            raise value
        result: T = value
        return result

    def close(self) -> None:
        """Ends any call, from any thread, and allows no more."""
        with self._starting:
            self._is_closed = True
        self._end()

    def _started(self) -> subprocess.Popen[bytes]:
        with self._starting:
            if self._is_closed:
                raise FallowError("it was stopped.")
            if self._process is None or self._process.poll() is not None:
                ours, theirs = socket.socketpair()
                command = python_command(__name__, str(self._niceness), str(os.getpid()))
                with theirs:
                    # A group of its own keeps Ctrl-C from it, so that the server ends it in order.
                    self._process = subprocess.Popen(
                        command, stdin=theirs.fileno(), env=os.environ | self._variables, process_group=0
                    )
                self._channel: Connection[Any, Any] = Connection(ours.detach())
            return self._process

    def _end(self) -> None:
        if process := self._process:
            process.kill()
            process.wait()


def _resident_mib(pid: int) -> float:
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    return 0


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _main(niceness: str, parent: str) -> None:
    os.nice(int(niceness))
    threading.Thread(target=_end_with, args=[int(parent)], daemon=True).start()
    channel, sending = Connection(sys.stdin.fileno()), threading.Lock()

    def send(kind: str, value: object) -> None:
        with sending:
            channel.send((kind, value))

    with suppress(EOFError, ConnectionError), listening(lambda *progress: send("progress", progress)):
        while True:
            work = channel.recv()
            try:
                send("result", work())
            except FallowError as error:
                send("error", error)
            except Exception as error:
                logging.getLogger("fallow.portal").exception("The work failed.")
                send("error", FallowError(f"{type(error).__name__}: {error}"))
            del work


if __name__ == "__main__":
    _main(*sys.argv[1:])
