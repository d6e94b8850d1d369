"""The runs of jobs that are on this node now. The controller is never asked."""

import time

from fallow.model.samples.records import NS
from fallow.monitor.attribution.hooks import Hooks, Note
from fallow.monitor.attribution.processes import Process, ProcessTable, Step
from fallow.monitor.attribution.runs import JobRun, ProcessMeter, slurm_variables
from fallow.monitor.sampling.recorder import clock_offset_ns

# An epilog follows the job's last process within moments. A job that has ended is remembered for longer than that.
_REMEMBERED_NS = 600 * NS
# The time allowed from a prolog to the job's first task. Until then nothing says whether the job shares its GPU.
_LAUNCH_NS = 120 * NS


class JobTable:
    """With `only_node`, steps that Slurm runs here under another node's name are left out."""

    def __init__(self, table: ProcessTable, hooks: Hooks, only_node: str | None) -> None:
        self._table, self._hooks, self._only_node = table, hooks, only_node
        self._runs: dict[str, JobRun] = {}
        self._run_of: dict[int, JobRun] = {}
        self._ended_ns: dict[str, int] = {}
        # Each step whose environment has been read, and whether it is this node's.
        self._is_here: dict[Step, bool] = {}

    def run_of(self, pid: int) -> JobRun | None:
        return self._run_of.get(pid)

    def refresh(self) -> list[JobRun]:
        """The current runs, and for one last time those whose epilog has just given them an `end_ns`."""
        notes = self._new_notes()
        read, gone = self._table.refresh()
        # A job may have started since the notes were read.
        if any(process.step for process in read):
            notes += self._new_notes()
        for process in gone:
            if run := self._run_of.pop(process.pid, None):
                del run.members[process.pid]
        finished = [run for note in notes if (run := self._take_note(note))]
        now_ns = time.monotonic_ns()
        # Forget ended runs first, so that a requeued job that is already back starts a run of its own.
        for run in [run for run in self._runs.values() if not run.has_work() and self._is_over(run)]:
            self._forget(run)
        variables = {process.pid: self._read_variables(process) for process in read if process.step}
        for process in read:
            if process.step and self._is_here.get(process.step, True):
                self._add(process, variables[process.pid])
            elif run := self._run_of.pop(process.pid, None):
                del run.members[process.pid]
        if foreign := {process.step for process in read if process.step and not self._is_here.get(process.step, True)}:
            for run in self._runs.values():
                run.lasting_steps -= foreign
        if gone:
            steps = {self._table.processes[pid].step for pid in self._table.followed}
            self._is_here = {step: is_here for step, is_here in self._is_here.items() if step in steps}
        if self._ended_ns:
            self._ended_ns = {job: end for job, end in self._ended_ns.items() if now_ns - end < _REMEMBERED_NS}
        return [*finished, *self._runs.values()]

    def _new_notes(self) -> list[Note]:
        notes = self._hooks.new_notes()
        for fields in (note.fields for note in notes if note.is_start):
            if {"SLURM_JOB_SLUID", "SLURM_JOB_ID"} <= fields.keys():
                self._table.job_of_sluid[fields["SLURM_JOB_SLUID"]] = fields["SLURM_JOB_ID"]
        return notes

    def _read_variables(self, process: Process) -> dict[str, str]:
        """The process's Slurm variables. Tasks are always read; other processes, only until their step is known."""
        assert process.step
        is_task = process.stat.parent == process.step.stepd
        if process.stat.name == "slurmstepd" or (process.step in self._is_here and not is_task):
            return {}
        if variables := slurm_variables(process, self._table.proc):
            node = (process.cgroup and process.cgroup.node) or variables.get("SLURMD_NODENAME")
            self._is_here[process.step] = self._only_node is None or node in (None, self._only_node)
        return variables

    def _add(self, process: Process, variables: dict[str, str]) -> None:
        assert process.step
        job, start_ns = process.step.job, process.stat.start_ns
        if job not in self._runs:
            # A leftover process of a run that has ended starts no new run.
            if start_ns < self._ended_ns.get(job, 0) or (process.is_stepd and process.looks > 1):
                return
            self._runs[job] = JobRun(job, start_ns, ProcessMeter(self._table.proc))
        run = self._runs[job]
        if (earlier := self._run_of.get(process.pid, run)) is not run:
            del earlier.members[process.pid]
        self._run_of[process.pid] = run
        run.add(process, self._table.proc, variables)

    def _take_note(self, note: Note) -> JobRun | None:
        """Apply a prolog's or epilog's note. Returns the run that it ends, if any."""
        job, node = note.fields.get("SLURM_JOB_ID", ""), note.fields.get("SLURMD_NODENAME")
        if self._only_node and node not in (None, self._only_node):
            return None
        time_ns = min(note.unix_ns - clock_offset_ns(), time.monotonic_ns())
        run = self._runs.get(job)
        ended = run if run and (run.note or not note.is_start) else None
        if ended:
            ended.end_ns = self._ended_ns[job] = time_ns
            self._forget(ended)
        if note.is_start and job.isdecimal():
            self._runs.setdefault(job, JobRun(job, time_ns, ProcessMeter(self._table.proc))).take_note(note)
        else:
            self._hooks.discard(note)
        return ended

    def _forget(self, run: JobRun) -> None:
        del self._runs[run.job]
        self._table.job_of_sluid.pop(run.sluid or "", None)
        for pid in run.members:
            del self._run_of[pid]
        if run.note:
            self._hooks.discard(run.note)

    def _is_over(self, run: JobRun) -> bool:
        """Whether a run with no process here has ended. Between steps, only the prolog's note shows that it has not.

        If its epilog was missed, a later job's prolog for one of its GPUs ends it, unless both may share that GPU.
        SLURM_JOB_END_TIME is no evidence: TimeMin makes it too early, and so does a limit that is raised later.
        """
        if not run.note or run.lasting_steps:
            return True
        return any(
            later.note.gpus & run.note.gpus and (not run.shares_gpus or later.has_whole_gpus)
            for later in self._runs.values()
            if later.note and later.start_ns > run.start_ns + _LAUNCH_NS
        )
