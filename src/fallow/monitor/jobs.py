"""The runs of jobs that are on this node now. The controller is never asked."""

import time

from fallow.model.records import NS
from fallow.monitor.hooks import Hooks, Note
from fallow.monitor.processes import Process, ProcessTable
from fallow.monitor.recorder import clock_offset_ns
from fallow.monitor.runs import ProcessMeter, Run

# An epilog follows the job's last process within moments. A job that has ended is remembered for longer than that.
_REMEMBERED_NS = 600 * NS


class JobTable:
    """With `only_node`, jobs that Slurm runs here under another node's name are left out."""

    def __init__(self, table: ProcessTable, hooks: Hooks, only_node: str | None) -> None:
        self._table, self._hooks, self._only_node = table, hooks, only_node
        self._runs: dict[str, Run] = {}
        self._run_of: dict[int, Run] = {}
        self._ended_ns: dict[str, int] = {}

    def run_of(self, pid: int) -> Run | None:
        return self._run_of.get(pid)

    def is_here(self, run: Run) -> bool:
        return self._only_node is None or run.node in (None, self._only_node)

    def refresh(self) -> list[Run]:
        """The runs that go on, and once more those whose epilog has given them an `end_ns`."""
        read, gone = self._table.refresh()
        for process in gone:
            if run := self._run_of.pop(process.pid, None):
                del run.members[process.pid]
        finished = [run for note in self._hooks.new_notes() if (run := self._take_note(note))]
        now_ns = time.monotonic_ns()
        # First, so that a requeued job that is already back starts a run of its own.
        for run in [run for run in self._runs.values() if not run.members and _is_over(run)]:
            self._forget(run)
        for process in read:
            if process.step:
                self._add(process)
        if self._ended_ns:
            self._ended_ns = {job: end for job, end in self._ended_ns.items() if now_ns - end < _REMEMBERED_NS}
        return [run for run in (*finished, *self._runs.values()) if self.is_here(run)]

    def _add(self, process: Process) -> None:
        assert process.step
        job, start_ns = process.step.job, process.stat.start_ns
        if job not in self._runs:
            if start_ns < self._ended_ns.get(job, 0):
                return
            self._runs[job] = Run(job, start_ns, ProcessMeter(self._table.proc))
        run = self._runs[job]
        if (earlier := self._run_of.get(process.pid, run)) is not run:
            del earlier.members[process.pid]
        self._run_of[process.pid] = run
        parent = self._table.processes.get(process.stat.parent)
        run.add(process, self._table.proc, is_task=bool(parent and parent.is_stepd))

    def _take_note(self, note: Note) -> Run | None:
        """Returns the run that the note ends."""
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
            self._runs.setdefault(job, Run(job, time_ns, ProcessMeter(self._table.proc))).take_note(note)
            if sluid := note.fields.get("SLURM_JOB_SLUID"):
                self._table.job_of_sluid[sluid] = job
        else:
            self._hooks.discard(note)
        return ended

    def _forget(self, run: Run) -> None:
        del self._runs[run.job]
        self._table.job_of_sluid.pop(run.sluid or "", None)
        for pid in run.members:
            del self._run_of[pid]
        if run.note:
            self._hooks.discard(run.note)


def _is_over(run: Run) -> bool:
    """For a run with no process here. Between steps, only the prolog's note shows that it still has the node."""
    if not run.note or run.had_lasting_step:
        return True
    limit = run.note.fields.get("SLURM_JOB_END_TIME", "")
    return limit.isdecimal() and int(limit) < time.time()
