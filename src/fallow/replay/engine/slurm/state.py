"""What the event loop and the two scheduling loops share."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.heap import Heap
from fallow.replay.engine.slurm.caps import Caps
from fallow.replay.engine.slurm.hardware import Hardware
from fallow.replay.engine.slurm.inputs import Jobs
from fallow.replay.engine.slurm.priorities import Priorities

if TYPE_CHECKING:
    INT64_MAX: int
    JOB_BITS: int


class State:
    """`ends` holds the true ends, which the scheduling loops may not use. `start` is -1 until a job starts."""

    def __init__(self, jobs: Jobs, hardware: Hardware, priorities: Priorities, caps: Caps) -> None:
        if len(jobs.arrival) >> JOB_BITS:
            raise ValueError(f"one replay holds fewer than {1 << JOB_BITS:,} jobs")
        self.now = 0
        self.hardware = hardware
        self.priorities = priorities
        self.queue = self.priorities.queue
        self.caps = caps
        self.ends = Heap(len(jobs.arrival))
        self.soft_ends = jobs.soft_ends
        self.accrued = jobs.accrued
        self.run = jobs.run
        self.limit = jobs.limit
        self.length = jobs.length
        self.user = jobs.user
        self.partition = jobs.partition
        self.start = np.full(len(jobs.arrival), -1, np.int64)
        self.waiting_in = np.zeros(jobs.partition.max() + 1, np.int32)

    def admit(self, job: int) -> None:
        self.priorities.admit(job, self.now)
        self.waiting_in[self.partition[job]] += 1

    def dequeue(self, job: int) -> None:
        self.queue.remove(job)
        self.waiting_in[self.partition[job]] -= 1

    def planned_end(self, job: int) -> int:
        """Of a job that starts now."""
        end: int = self.now + (self.length[job] if self.soft_ends else self.limit[job])
        return end

    def launch(self, job: int) -> None:
        """Start a job that has taken its resources."""
        self.dequeue(job)
        self.start[job] = self.now
        self.hardware.running.insert(job, self.planned_end(job))
        self.ends.push((self.now + self.run[job]) << JOB_BITS | job)
        self.caps.count(job, 1)
        self.priorities.charge(job, self.now, 1)

    def finish(self) -> None:
        """End the job that is next to end."""
        job = self.ends.pop() & ((1 << JOB_BITS) - 1)
        self.hardware.running.remove(job)
        self.hardware.release(job)
        self.caps.count(job, -1)
        self.priorities.charge(job, self.now, -1)

    def revise_ends(self) -> int:
        """A job past its soft limit is expected to use half of the time that is left. Returns the first such limit."""
        first = INT64_MAX
        for at in range(self.hardware.running.head, self.hardware.running.tail):
            job = self.hardware.running.jobs[at]
            first = min(first, self.start[job] + self.length[job])
            if self.start[job] + self.length[job] <= self.now:
                self.hardware.running.key[job] = (self.now + self.start[job] + self.limit[job] + 1) // 2
        self.hardware.running.resort()
        return first
