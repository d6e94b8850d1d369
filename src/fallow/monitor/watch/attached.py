"""Recording a process that already runs. It is sent no signal, whatever ends the recording."""

import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from fallow.model.errors import InputError
from fallow.model.samples.records import Ended
from fallow.monitor.sampling.messages import SamplerOptions
from fallow.monitor.watch.traced import Opener
from fallow.monitor.watch.watcher import Outcome, Watcher
from fallow.probes.proc_stat import read_all
from fallow.probes.processes import Proc, text
from fallow.system.shell import variables_of

_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
CHECK_EVERY_S = 0.2


class Target:
    """A running process of this user's."""

    def __init__(self, pid: int) -> None:
        self.pid, self._proc = pid, Proc()
        stat = self._proc.stat(pid) if pid > 0 else None
        if not stat or stat.is_zombie or stat.is_thread:
            raise InputError(f"there is no process {pid} on this machine. To list yours: ps -u $USER")
        if os.getuid() not in (0, self._proc.uid(pid)):
            raise InputError(f"process {pid} is another user's. Only its owner and root can watch it.")
        self._start_ns = stat.start_ns
        self.words = [text(word) for word in read_all(f"/proc/{pid}/cmdline").rstrip(b"\0").split(b"\0")]
        self.variables = variables_of(self._proc.environment(pid) or {})
        # In another cgroup other GPUs may be in sight, under the same numbers.
        if self._proc.cgroups(pid) != self._proc.cgroups(os.getpid()):
            self.variables = {name: value for name, value in self.variables.items() if "VISIBLE_DEVICES" not in name}

    def is_running(self) -> bool:
        stat = self._proc.stat(self.pid)
        return bool(stat and stat.start_ns == self._start_ns and not stat.is_zombie)


@contextmanager
def attached(target: Target, file: IO[bytes], options: SamplerOptions, opener: Opener | None) -> Iterator[Watcher]:
    watcher = Watcher(file, options, target.variables, None, opener, is_attached=True)
    try:
        watcher.begin(target.pid, target.words, time.monotonic_ns())
        yield watcher
        watcher.add([Ended(time.monotonic_ns(), 0, 0, None)])
    finally:
        watcher.finish()


def record_process(
    target: Target, file: IO[bytes], options: SamplerOptions, opener: Opener | None, seconds: float | None
) -> Outcome:
    """Records until the process ends, `seconds` have passed, or a signal such as Ctrl-C comes."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING)
    try:
        with attached(target, file, options, opener) as watcher:
            deadline = time.monotonic() + (math.inf if seconds is None else seconds)
            while target.is_running() and (left_s := deadline - time.monotonic()) > 0:
                if signal.sigtimedwait(_ENDING, min(CHECK_EVERY_S, left_s)):
                    break
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return Outcome(0, watcher.declined, watcher.problem)
