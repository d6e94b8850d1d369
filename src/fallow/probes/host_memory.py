"""The host memory of a group of processes, with the pages that they share counted once."""

import math
import time
from collections.abc import Sequence

from fallow.probes.proc_stat import Stat
from fallow.probes.processes import Proc

# The kernel walks a process's every page to say what it shares, so that may take only this much of the time.
_FIRST_S, _SHARE = 0.2, 0.001


class HostMemory:
    def __init__(self, proc: Proc) -> None:
        self._proc = proc
        self._began, self._spent_s = time.monotonic(), 0.0
        self._others_mib: dict[int, float] = {}

    def mib(self, stats: Sequence[Stat]) -> float:
        """A new process is always counted exactly. Between exact counts, all that the others gain is their own."""
        resident = {stat.pid: stat.memory_mib for stat in stats}
        if len(resident) < 2:
            return sum(resident.values())
        has_time = self._spent_s < _FIRST_S + _SHARE * (time.monotonic() - self._began)
        known, before_s = {} if has_time else self._others_mib, time.thread_time()
        self._others_mib = {pid: known[pid] if pid in known else self._of_others(pid) for pid in resident}
        self._spent_s += time.thread_time() - before_s
        return max(sum(max(0, mib - self._others_mib[pid]) for pid, mib in resident.items()), *resident.values())

    def _of_others(self, pid: int) -> float:
        """The part of a process's resident memory that other processes answer for."""
        share, stat = self._proc.own_share_mib(pid), self._proc.stat(pid)
        if stat is None or stat.is_zombie:
            return math.inf
        # One that is closed to this user counts in full.
        return 0.0 if share is None else max(0.0, stat.memory_mib - share)
