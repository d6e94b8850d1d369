"""Which Slurm job step each of the node's processes belongs to, by its cgroup or its slurmstepd ancestor."""

import os
import pwd
import re
import time
from contextlib import suppress
from dataclasses import dataclass

from fallow.probes.cgroups import JobCgroup, parse_job_cgroup
from fallow.probes.proc_stat import Stat
from fallow.probes.processes import Proc, is_alive

_STEPD = "slurmstepd"
_TITLE = re.compile(r"slurmstepd: \[(?:(\d+)|(s[0-9A-Z]{13}))\.(\w+)")
# A new process may not have its program, title or cgroup yet, so it is looked at again.
_LOOKS, _LOOKS_AT_A_STEPD = 2, 100
_MOST_TRIED, _LIST_EVERY_S = 100, 60


@dataclass(frozen=True)
class Step:
    """`job` is the raw id, or the SLUID if that is all that is known."""

    job: str
    name: str | None
    stepd: int | None = None


@dataclass
class Process:
    pid: int
    stat: Stat
    step: Step | None = None
    cgroup: JobCgroup | None = None
    is_stepd: bool = False
    looks: int = 0


def user_name(uid: int) -> str:
    """The user's name, or the uid as text. Not cached, since the directory may be down only for a while."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


class ProcessTable:
    """The node's processes. Each is read only while it is new.

    Listing /proc takes milliseconds on a large node. So most refreshes try only the ids given out since the last, and
    notice only the end of processes that are `followed`: those of jobs, and any that the caller adds.
    """

    def __init__(self, proc: Proc) -> None:
        self.proc = proc
        self.processes: dict[int, Process] = {}
        self.job_of_sluid: dict[str, str] = {}
        self.followed: set[int] = set()
        self._known: set[int] = set()
        self._last_pid: int | None = None
        self._list_at = 0.0
        self._young: list[int] = []
        # Anyone can give a process slurmstepd's title.
        self._slurm_uids = {0}
        with suppress(KeyError):
            self._slurm_uids.add(pwd.getpwnam("slurm").pw_uid)
        self._slurm_uids.add(os.getuid())

    def refresh(self) -> tuple[list[Process], list[Process]]:
        """The processes that were read this time, parents first, and those that have gone."""
        new, ended = self._changes()
        if not (new or ended or self._young):
            return [], []
        ended |= self._zombies(ended)
        self.followed -= ended
        self._known -= ended
        gone = [found for pid in ended if (found := self.processes.pop(pid, None))]
        stats = {pid: stat for pid in {*self._young, *new} if (stat := self.proc.stat(pid))}
        self._known |= stats.keys()
        in_order = sorted((stat.start_ns, pid) for pid, stat in stats.items() if not (stat.is_thread or stat.is_zombie))
        read = [self._examine(pid, stats[pid]) for _, pid in in_order]
        self.followed |= {process.pid for process in read if process.step}
        self._young = [
            process.pid
            for process in read
            if process.looks < (_LOOKS_AT_A_STEPD if process.stat.name == _STEPD and not process.is_stepd else _LOOKS)
        ]
        return read, gone

    def _changes(self) -> tuple[set[int], set[int]]:
        """The ids that may be new, and those whose process has ended. An id that was used again is in both."""
        before = self._last_pid
        last = self._last_pid = self.proc.last_pid()
        if before and last and 0 <= last - before <= _MOST_TRIED and time.monotonic() < self._list_at:
            given = set(range(before + 1, last + 1))
            # The last one may not have been visible yet.
            new = given | ({before} - self._known)
            return new, {pid for pid in self.followed if not is_alive(pid)} | self._replaced(given)
        self._list_at = time.monotonic() + _LIST_EVERY_S
        pids = self.proc.pids()
        given = set()
        if before and last:
            given = {pid for pid in pids if (before < pid <= last if before <= last else not last < pid <= before)}
        return (pids - self._known) | given, (self._known - pids) | self._replaced(given)

    def _zombies(self, ended: set[int]) -> set[int]:
        """The zombies of jobs that have just lost a task. What a job leaves to init can lie unreaped for seconds."""
        known = (self.processes[pid] for pid in ended & self.followed)
        jobs = {p.step.job for p in known if p.step and p.step.stepd in (p.pid, p.stat.parent)}
        others = (pid for pid in self.followed if jobs and (step := self.processes[pid].step) and step.job in jobs)
        return {pid for pid in others if (stat := self.proc.stat(pid)) and stat.is_zombie}

    def _replaced(self, given: set[int]) -> set[int]:
        """The known ids that now belong to another process or none. The kernel skips live ids, so compare starts."""
        known = (self.processes[pid] for pid in given & self.processes.keys())
        return {p.pid for p in known if not (stat := self.proc.stat(p.pid)) or stat.start_ns != p.stat.start_ns}

    def _examine(self, pid: int, stat: Stat) -> Process:
        process = self.processes.setdefault(pid, Process(pid, stat))
        process.stat, process.looks = stat, process.looks + 1
        parent = self.processes.get(stat.parent)
        # An orphan keeps the step that it had.
        step = (parent and parent.step) or process.step
        if step is None and stat.name == _STEPD and (title := _TITLE.match(self.proc.title(pid))):
            process.is_stepd = self.proc.uid(pid) in self._slurm_uids
            if process.is_stepd:
                step = Step(title[1] or self.job_of_sluid.get(title[2], title[2]), title[3], pid)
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
