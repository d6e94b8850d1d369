"""What the event loop and a backfill rule share."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.common.heap import Heap
from fallow.replay.engine.textbook.joblist import JobList
from fallow.replay.engine.textbook.jobs import JobArrays
from fallow.replay.engine.textbook.machine import Machine

if TYPE_CHECKING:
    JOB_BITS: int


class EngineState:
    """Backfill rules may use `running()` and planned ends, but not `ends`, which holds the true ends."""

    def __init__(self, jobs: JobArrays, machine: Machine) -> None:
        if jobs.count >> JOB_BITS:
            raise ValueError(f"one replay holds fewer than {1 << JOB_BITS:,} jobs")
        self.jobs = jobs
        self.machine = machine
        self.now = 0
        self.start = np.full(jobs.count, -1, np.int64)
        self.rank = np.empty(jobs.count, np.int64)
        self.estimate = np.empty(jobs.count, np.int64)
        self.planned_end = np.empty(jobs.count, np.int64)
        self.ends = Heap(jobs.count)
        # How many running jobs will outlive their estimates.
        self.underestimated = 0
        # Many jobs end before anyone asks for the order, so they are sorted into `listed` only on demand.
        self.listed = JobList(self.planned_end, jobs.size, self.estimate)
        self.unlisted_at = np.empty(jobs.count, np.int32)
        self.unlisted = np.empty(jobs.count, np.int32)
        self.unlisted_count = 0

    def launch(self, job: int) -> None:
        """Start a job that has taken its resources."""
        self.start[job] = self.now
        self.planned_end[job] = self.now + self.estimate[job]
        self.underestimated += self.estimate[job] < self.jobs.run[job]
        self.unlisted[self.unlisted_count] = job
        self.unlisted_at[job] = self.unlisted_count
        self.unlisted_count += 1
        self.ends.push((self.now + self.jobs.run[job]) << JOB_BITS | job)

    def finish(self) -> int:
        """End the job that is next to end, and return it."""
        job = self.ends.pop() & ((1 << JOB_BITS) - 1)
        at = self.unlisted_at[job]
        if at < 0:
            self.listed.remove(job)
        else:
            self.unlisted_count -= 1
            self.unlisted[at] = self.unlisted[self.unlisted_count]
            self.unlisted_at[self.unlisted[at]] = at
        self.underestimated -= self.estimate[job] < self.jobs.run[job]
        self.machine.release(job)
        return job

    def running(self) -> JobList:
        """The running jobs, in order of planned end."""
        for nth in range(self.unlisted_count):
            job = self.unlisted[nth]
            self.unlisted_at[job] = -1
            self.listed.insert(job)
        self.unlisted_count = 0
        return self.listed

    def extend(self, job: int, estimate: int) -> int:
        """Give a running job a longer estimate."""
        self.running().remove(job)
        self.estimate[job] = estimate
        self.planned_end[job] = self.start[job] + estimate
        self.underestimated -= estimate >= self.jobs.run[job]
        return self.listed.insert(job)
