"""Slurm's two scheduling loops."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.slurm.inputs import Jobs
from fallow.replay.engine.slurm.state import ControllerState
from fallow.slurm.scheduling import Scheduling

if TYPE_CHECKING:
    INT64_MAX: int
    FREE: int
    HELD: int


class MainLoop:
    """Starts jobs in order of priority. The first that must wait for resources closes its partition's nodes."""

    def __init__(self, state: ControllerState, jobs: Jobs, settings: Scheduling) -> None:
        self.state = state
        self.depth = settings.default_queue_depth
        self.partition_depth = settings.partition_job_depth
        self.min_age = settings.bf_min_age_reserve_s
        self.failed = np.zeros(jobs.partition.max() + 1, np.uint8)
        self.seen = np.zeros(jobs.partition.max() + 1, np.int32)

    def run(self, full: bool) -> bool:
        """Run one pass. True if it stopped at default_queue_depth, so that a full pass may start more."""
        for partition in range(self.failed.shape[0]):
            self.failed[partition] = False
            self.seen[partition] = 0
        self.state.hardware.begin_pass()
        open_jobs = self.state.queue.tail - self.state.queue.head
        depth = 0
        for at in range(self.state.queue.head, self.state.queue.tail):
            job = self.state.queue.jobs[at]
            partition = self.state.partition[job]
            self.seen[partition] += 1
            if self.partition_depth and self.seen[partition] > self.partition_depth:
                continue
            if depth > self.depth and not full:
                return True
            depth += 1
            if self.failed[partition] or (self.state.caps.any and self.state.caps.verdict(job) != FREE):
                continue
            if self.state.hardware.take(job):
                self.state.launch(job)
                open_jobs -= 1
            elif self.state.now - self.state.accrued[job] >= self.min_age:
                open_jobs -= self.state.waiting_in[partition]
                if not open_jobs:
                    break
                self.failed[partition] = True
                self.state.hardware.close(partition)
        return False


class BackfillLoop:
    """Goes through the queue, starts each job that delays none before it, and books a slot for each other one.

    Booking is lazy: a job stays in `passed` until a later job could start now, since only then does a booking matter.
    """

    def __init__(self, state: ControllerState, jobs: Jobs, settings: Scheduling) -> None:
        self.state = state
        self.most_tests = settings.bf_max_job_test
        self.most_per_user = settings.bf_max_job_user
        self.most_per_partition = settings.bf_max_job_part
        self.most_starts = settings.bf_max_job_start
        self.most_bookings = settings.bf_job_part_count_reserve
        self.min_age = settings.bf_min_age_reserve_s
        self.cycle = 0
        self.user_cycle = np.zeros(jobs.user.max() + 1, np.int64)
        self.user_tests = np.zeros(jobs.user.max() + 1, np.int32)
        self.partition_tests, self.partition_bookings = np.zeros((2, jobs.partition.max() + 1), np.int32)
        self.passed = np.zeros(len(jobs.arrival), np.int32)
        self.passed_count = 0
        self.booked_count = 0

    def run(self) -> int:
        """Run one cycle. Returns when another cycle could start a job, if no event comes first."""
        if not self.state.hardware.begin_cycle(self.state.now):
            return INT64_MAX
        self.cycle += 1
        self.passed_count = 0
        self.booked_count = 0
        for partition in range(self.partition_tests.shape[0]):
            self.partition_tests[partition] = 0
            self.partition_bookings[partition] = 0
        tests = 0
        starts = 0
        matures = INT64_MAX
        for at in range(self.state.queue.head, self.state.queue.tail):
            job = self.state.queue.jobs[at]
            verdict = self.state.caps.verdict(job) if self.state.caps.any else FREE
            if verdict == HELD or not self._within_quota(job):
                continue
            if verdict == FREE and self._starts(job):
                self.state.hardware.take_planned(job, self.state.planned_end(job))
                self.state.launch(job)
                starts += 1
                if starts == self.most_starts:
                    break
            elif verdict == FREE and self.state.now - self.state.accrued[job] >= self.min_age:
                self.passed[self.passed_count] = job
                self.passed_count += 1
            elif verdict == FREE:
                matures = min(matures, self.state.accrued[job] + self.min_age)
            tests += 1
            if tests == self.most_tests:
                break
        if starts:
            return self.state.now
        # Unless a booking held a job back, only an event can let one start.
        return min(matures, self.state.hardware.plan_stands_until()) if self.booked_count else INT64_MAX

    def _within_quota(self, job: int) -> bool:
        """Whether the job's user and partition have tests left in this cycle. If so, the job uses one up."""
        partition = self.state.partition[job]
        if self.most_per_partition and self.partition_tests[partition] >= self.most_per_partition:
            return False
        if self.most_per_user:
            user = self.state.user[job]
            if self.user_cycle[user] != self.cycle:
                self.user_cycle[user] = self.cycle
                self.user_tests[user] = 0
            if self.user_tests[user] >= self.most_per_user:
                return False
            self.user_tests[user] += 1
        self.partition_tests[partition] += 1
        return True

    def _starts(self, job: int) -> bool:
        while self.state.hardware.may_start(job):
            if self.booked_count == self.passed_count:
                return True
            ahead = self.passed[self.booked_count]
            self.booked_count += 1
            partition = self.state.partition[ahead]
            if not self.most_bookings or self.partition_bookings[partition] < self.most_bookings:
                self.partition_bookings[partition] += self.state.hardware.book(ahead)
        return False
