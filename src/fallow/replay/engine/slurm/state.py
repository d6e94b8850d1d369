"""What the event loop and the two scheduling loops share."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.common.heap import Heap
from fallow.replay.engine.slurm.caps import Caps
from fallow.replay.engine.slurm.hardware import Hardware
from fallow.replay.engine.slurm.inputs import Jobs, Shares
from fallow.replay.engine.slurm.job_speeds import JobSpeeds
from fallow.replay.engine.slurm.priorities import Priorities

if TYPE_CHECKING:
    JOB_BITS: int


class ControllerState:
    """`ends` holds the true ends, which the scheduling loops may not use. `start` is -1 until a job starts."""

    def __init__(
        self, jobs: Jobs, hardware: Hardware, priorities: Priorities, caps: Caps, shares: Shares | None = None
    ) -> None:
        if len(jobs.arrival) >> JOB_BITS:
            raise ValueError(f"one replay holds fewer than {1 << JOB_BITS:,} jobs")
        self.now = 0
        self.hardware = hardware
        self.priorities = priorities
        self.queue = self.priorities.queue
        self.caps = caps
        # A sharing job moves its neighbours' ends when it starts and when it ends.
        moves = 2 * shares.slots_per_gpu * int(np.count_nonzero(shares.slots)) if shares else 0
        self.ends = Heap(len(jobs.arrival) + moves)
        self.end = np.full(len(jobs.arrival), -1, np.int64)
        self.has_ended = np.zeros(len(jobs.arrival), np.uint8)
        self.job_speeds = JobSpeeds(jobs, shares, self.ends, np.asarray(self.end)) if shares else None
        if hardware.shared_gpus is not None:
            self.gpu_of = hardware.shared_gpus.gpu_of
        self.accrued = self.priorities.accrued
        self.run = jobs.run
        self.limit = jobs.limit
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
        """When the job's time limit would run out if it started now."""
        end: int = self.now + self.limit[job]
        return end

    def launch(self, job: int) -> None:
        """Start a job that has taken its resources."""
        self.dequeue(job)
        self.start[job] = self.now
        self.hardware.running.insert(job, self.planned_end(job))
        if self.job_speeds is not None and self.gpu_of[job] >= 0:
            self.job_speeds.join(job, self.gpu_of[job], self.now, self.limit[job])
            self._drop_moved_ends()
        else:
            self.end[job] = self.now + self.run[job]
            self.ends.push(self.end[job] << JOB_BITS | job)
        self.caps.count(job, 1)
        self.priorities.charge(job, self.now, 1)

    def finish(self) -> None:
        job = self.ends.pop() & ((1 << JOB_BITS) - 1)
        self.hardware.running.remove(job)
        self.hardware.release(job)
        self.caps.count(job, -1)
        self.priorities.charge(job, self.now, -1)
        if self.job_speeds is None:
            return
        self.has_ended[job] = True
        rerun = self.job_speeds.leave(job, self.gpu_of[job], self.now) if self.gpu_of[job] >= 0 else -1
        self._drop_moved_ends()
        if rerun >= 0:
            self.accrued[rerun] = self.now
            self.admit(rerun)

    def _drop_moved_ends(self) -> None:
        while self.ends.count:
            job = self.ends.items[0] & ((1 << JOB_BITS) - 1)
            if self.ends.items[0] >> JOB_BITS == self.end[job] and not self.has_ended[job]:
                return
            self.ends.pop()
