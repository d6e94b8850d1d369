"""Which Slurm job step each of the node's processes belongs to, by its cgroup or its slurmstepd ancestor."""

import os
import pwd
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from fallow.probes.cgroups import JobCgroup, parse_job_cgroup
from fallow.probes.processes import Proc, Stat

_STEPD = "slurmstepd"
_TITLE = re.compile(r"slurmstepd: \[(?:(\d+)|(s[0-9A-Z]{13}))\.(\w+)")
# A new process may not have its program, title or cgroup yet, so it is looked at again.
_LOOKS, _LOOKS_AT_A_STEPD = 2, 30


@dataclass(frozen=True)
class Step:
    """`job` is the raw id, or the SLUID if that is all that is known."""

    job: str
    name: str | None


@dataclass
class Process:
    pid: int
    stat: Stat
    step: Step | None = None
    cgroup: JobCgroup | None = None
    is_stepd: bool = False
    looks: int = 0


@lru_cache(maxsize=4096)
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


class ProcessTable:
    """Each process is read only while it is new, so a look at a quiet node costs one listing of /proc."""

    def __init__(self, proc: Proc) -> None:
        self.proc = proc
        self.processes: dict[int, Process] = {}
        self.job_of_sluid: dict[str, str] = {}
        self._names: set[str] = set()
        self._young: list[int] = []
        # Anyone can give a process slurmstepd's title.
        self._slurm_uids = {0}
        with suppress(KeyError):
            self._slurm_uids.add(pwd.getpwnam("slurm").pw_uid)
        self._slurm_uids.add(os.getuid())

    def refresh(self) -> tuple[list[Process], list[Process]]:
        """The processes that were read this time, parents first, and those that have gone."""
        names = self.proc.names()
        before, self._names = self._names, names
        if names == before and not self._young:
            return [], []
        gone = [found for name in before - names if name.isdecimal() and (found := self.processes.pop(int(name), None))]
        stats = (
            (pid, self.proc.stat(pid)) for pid in {*self._young, *(int(n) for n in names - before if n.isdecimal())}
        )
        read = [
            self._examine(pid, stat)
            for _, pid, stat in sorted((stat.start_ns, pid, stat) for pid, stat in stats if stat and not stat.in_kernel)
        ]
        self._young = [
            process.pid
            for process in read
            if process.looks < (_LOOKS_AT_A_STEPD if process.stat.name == _STEPD and not process.is_stepd else _LOOKS)
        ]
        return read, gone

    def _examine(self, pid: int, stat: Stat) -> Process:
        process = self.processes.setdefault(pid, Process(pid, stat))
        process.stat, process.looks = stat, process.looks + 1
        parent = self.processes.get(stat.parent)
        # An orphan keeps the step that it had.
        step = (parent and parent.step) or process.step
        if step is None and stat.name == _STEPD and (title := _TITLE.match(self.proc.title(pid))):
            process.is_stepd = self.proc.uid(pid) in self._slurm_uids
            step = Step(title[1] or self.job_of_sluid.get(title[2], title[2]), title[3]) if process.is_stepd else None
        cgroup = process.cgroup = parse_job_cgroup(self.proc.cgroups(pid))
        if cgroup:
            if cgroup.sluid and process.is_stepd and step:
                self.job_of_sluid[cgroup.sluid] = step.job
            job = cgroup.job_id_raw or self.job_of_sluid.get(cgroup.sluid or "") or (step and step.job) or cgroup.sluid
            assert job
            if not step or step.job != job:
                step = Step(job, cgroup.step)
        process.step = step
        return process
