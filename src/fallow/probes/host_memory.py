"""The host memory of a group of processes, with the pages that they share counted once."""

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
        self._counted_mib = 0.0
        self._resident_then: dict[int, float] = {}

    def mib(self, stats: Sequence[Stat]) -> float:
        """Between exact counts, the last one is carried on by how much the processes that it covered have grown."""
        resident = {stat.pid: stat.memory_mib for stat in stats}
        if len(resident) < 2:
            return sum(resident.values())
        if self._spent_s < _FIRST_S + _SHARE * (time.monotonic() - self._began):
            before_s = time.thread_time()
            shares = {pid: self._proc.own_share_mib(pid) for pid in resident}
            # One that has just ended has no pages, and one that is closed to this user counts in full.
            hidden = (self._proc.stat(pid) for pid, share in shares.items() if share is None)
            self._counted_mib = sum(filter(None, shares.values())) + sum(stat.memory_mib for stat in hidden if stat)
            self._resident_then = resident
            self._spent_s += time.thread_time() - before_s
        grown = sum(mib - self._resident_then.get(pid, mib) for pid, mib in resident.items())
        return min(sum(resident.values()), max(self._counted_mib + grown, *resident.values()))
