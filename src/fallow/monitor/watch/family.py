"""The watched command's processes."""

import os
import threading

from fallow.monitor.attribution.processes import Process, ProcessTable
from fallow.probes.processes import Proc


class Family:
    """A process and its descendants, with the tasks that its srun starts here if `job` is given. Safe for threads."""

    def __init__(self, job: str | None) -> None:
        self._job = job
        self._table = ProcessTable(Proc())
        self._lock = threading.Lock()
        self._members: dict[int, Process] = {}
        self.root: tuple[int, int] | None = None

    @property
    def proc(self) -> Proc:
        return self._table.proc

    def follow(self, pid: int, start_ns: int) -> None:
        with self._lock:
            self.root = pid, start_ns
            self._adopt(
                sorted(self._table.processes.values(), key=lambda process: (process.stat.start_ns, process.pid))
            )

    def members(self) -> dict[int, Process]:
        """Those that are there now, by id."""
        with self._lock:
            read, gone = self._table.refresh()
            for process in gone:
                self._members.pop(process.pid, None)
            self._adopt(read)
            return dict(self._members)

    def process(self, pid: int) -> Process | None:
        """Any of the node's processes."""
        return self._table.processes.get(pid)

    def _adopt(self, parents_first: list[Process]) -> None:
        for process in parents_first if self.root else ():
            # Fallow may itself descend from the process that it attached to.
            if process.pid != os.getpid() and self._belongs(process):
                self._members[process.pid] = process
                self._table.followed.add(process.pid)

    def _belongs(self, process: Process) -> bool:
        assert self.root
        pid, start_ns = self.root
        if process.pid == pid or process.stat.parent in self._members:
            return True
        # srun's tasks are children of a slurmstepd, and not of srun.
        if not (process.is_stepd and process.step and process.step.job == self._job):
            return False
        names = (member.stat.name for member in self._members.values())
        return process.stat.start_ns > start_ns - 10_000_000 and "srun" in names
