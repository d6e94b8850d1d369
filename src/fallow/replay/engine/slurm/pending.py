"""The way of a job into the queue: past its dependencies, and past the tasks ahead of it in its array."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.slurm.accrual import Accrual
from fallow.replay.engine.slurm.inputs import Counters, Jobs, Links
from fallow.replay.engine.slurm.priorities import Priorities

if TYPE_CHECKING:
    UNRELEASED: int
    BEHIND_TASKS: int
    QUEUED: int
    GONE: int


class Pending:
    """A job is named by its first entry. `count` jobs are eligible, and `waiting_in` counts the queue by partition.

    As in Slurm, an array is one record: only its `head_task` is in the queue, and only while its throttle has room.
    `opened_at` is when a full throttle last made room. A job has `unmet` conditions, of which its arrival is one.
    """

    def __init__(self, jobs: Jobs, links: Links, priorities: Priorities, accrual: Counters) -> None:
        count, arrays = len(jobs.arrival), len(links.throttle)
        self.priorities = priorities
        self.accrual = Accrual(jobs, accrual) if len(accrual.measure) else None
        self.count = 0
        self.status = np.zeros(count, np.uint8)
        self.waiting_in = np.zeros(jobs.partition.max() + 1, np.int32)
        self.submit = jobs.submit
        self.eligible = jobs.eligible
        self.accrued = jobs.accrued
        self.first = jobs.first
        self.partition = jobs.partition
        self.array = jobs.array
        self.throttle = links.throttle
        self.next_task = np.zeros(count, np.int32)
        self.head_task, self.last_task = np.full((2, arrays), -1, np.int32)
        self.waiting_tasks, self.running_tasks = np.zeros((2, arrays), np.int32)
        self.opened_at = np.full(arrays, -(2**62), np.int64)
        self.any_depend = len(links.dependents) > 0
        if self.any_depend:
            ending, self.awaited = links.awaited.T.copy()
            condition, self.dependent = links.dependents.T.copy()
            self.unended = np.bincount(self.awaited).astype(np.int32)
            self.unmet = 1 + np.bincount(self.dependent, minlength=count).astype(np.int32)
            self.awaited_offset = np.searchsorted(ending, np.arange(count + 1)).astype(np.int32)
            self.dependent_offset = np.searchsorted(condition, np.arange(len(self.unended) + 1)).astype(np.int32)

    def arrive(self, job: int, now: int) -> None:
        if self.any_depend:
            self.unmet[job] -= 1
            if self.unmet[job]:
                return
        self.release(job, now)

    def release(self, job: int, now: int) -> None:
        """Make the job eligible, unless it has been cancelled."""
        if self.status[job] != UNRELEASED:
            return
        self.status[job] = BEHIND_TASKS
        self.count += 1
        self.eligible[job] = min(self.eligible[job], now)
        self.accrued[job] = min(self.accrued[job], now)
        if self.accrual is not None:
            self.accrual.join(job)
        array = self.array[job]
        if array < 0:
            self._enqueue(job)
            return
        self.next_task[job] = -1
        if self.head_task[array] < 0:
            self.head_task[array] = job
        else:
            self.next_task[self.last_task[array]] = job
        self.last_task[array] = job
        self.waiting_tasks[array] += 1
        self._advance(array)

    def start(self, job: int, now: int) -> None:
        if self.array[job] >= 0:
            self.running_tasks[self.array[job]] += 1
        self._leave(job, now)

    def cancel(self, job: int, now: int) -> bool:
        """True if the job was still waiting."""
        if self.status[job] == GONE:
            return False
        if self.status[job] != UNRELEASED:
            self._leave(job, now)
        self.status[job] = GONE
        self.end(job, now)
        return True

    def stop(self, job: int, now: int) -> None:
        """Note that a run of the job has ended."""
        array = self.array[job]
        if array >= 0:
            if self.running_tasks[array] == self.throttle[array]:
                self.opened_at[array] = now
            self.running_tasks[array] -= 1
            self._advance(array)

    def resubmit(self, job: int, now: int, delay: int) -> None:
        """Make the job a new one, for `release` after the delay."""
        self.status[job] = UNRELEASED
        self.eligible[job] = now + delay
        self.accrued[job] = now + delay
        for entry in range(job, self.entries_end(job)):
            self.submit[entry] = now

    def end(self, job: int, now: int) -> None:
        """Note that the job will not run again."""
        if not self.any_depend:
            return
        for at in range(self.awaited_offset[job], self.awaited_offset[job + 1]):
            condition = self.awaited[at]
            self.unended[condition] -= 1
            if not self.unended[condition]:
                for nth in range(self.dependent_offset[condition], self.dependent_offset[condition + 1]):
                    self.arrive(self.dependent[nth], now)

    def startable_tasks(self, job: int) -> int:
        """How many tasks of a queued job's array could start, counting the job itself."""
        array = self.array[job]
        if array < 0:
            return 1
        tasks: int = self.waiting_tasks[array]
        return min(tasks, self.throttle[array] - self.running_tasks[array]) if self.throttle[array] else tasks

    def entries_end(self, job: int) -> int:
        entry = job + 1
        while entry < self.first.shape[0] and self.first[entry] == job:
            entry += 1
        return entry

    def _leave(self, job: int, now: int) -> None:
        if self.status[job] == QUEUED:
            for entry in range(job, self.entries_end(job)):
                self.priorities.queue.remove(entry)
                self.waiting_in[self.partition[entry]] -= 1
        self.status[job] = GONE
        self.count -= 1
        if self.accrual is not None:
            self.accrual.leave(job, now)
        if self.array[job] >= 0:
            self.waiting_tasks[self.array[job]] -= 1
            self._advance(self.array[job])

    def _enqueue(self, job: int) -> None:
        self.status[job] = QUEUED
        for entry in range(job, self.entries_end(job)):
            self.priorities.admit(entry)
            self.waiting_in[self.partition[entry]] += 1

    def _advance(self, array: int) -> None:
        head = self.head_task[array]
        while head >= 0 and self.status[head] == GONE:
            head = self.next_task[head]
        self.head_task[array] = head
        if head >= 0 and self.status[head] == BEHIND_TASKS and self.startable_tasks(head):
            self.eligible[head] = max(self.eligible[head], self.opened_at[array])
            self._enqueue(head)
