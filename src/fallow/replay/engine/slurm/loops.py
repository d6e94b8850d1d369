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
    BOOKINGS_AT_ONCE: int


class MainLoop:
    """Starts jobs in order of priority. The first that must wait for resources closes its partition's nodes."""

    def __init__(self, state: ControllerState, jobs: Jobs, settings: Scheduling) -> None:
        self.state = state
        self.queue = self.state.queue
        self.depth = settings.default_queue_depth
        self.partition_depth = settings.partition_job_depth
        self.min_age = settings.bf_min_age_reserve_s
        self.failed = np.zeros(jobs.partition.max() + 1, np.uint8)
        self.seen = np.zeros(jobs.partition.max() + 1, np.int32)

    def run(self, full: bool) -> None:
        """Run one pass. Unless it is `full`, it stops at default_queue_depth."""
        for partition in range(self.failed.shape[0]):
            self.failed[partition] = False
            self.seen[partition] = 0
        self.state.hardware.begin_pass()
        depth = 0
        at = self.queue.head
        while at < self.queue.tail and (full or depth <= self.depth):
            entry = self.queue.jobs[at]
            at += 1
            partition = self.state.partition[entry]
            self.seen[partition] += 1
            if self.partition_depth and self.seen[partition] > self.partition_depth:
                continue
            depth += 1
            if self.failed[partition] or (self.state.caps.any and self.state.caps.verdict(entry) != FREE):
                continue
            if self._takes(entry):
                self.state.launch(entry)
                # The job's other entries have left the queue, and the next task of its array has joined it.
                at = self.queue.position(entry)
            elif self._is_old_enough(entry) and self.state.hardware.blocks(entry, partition):
                self.failed[partition] = True
                self.state.hardware.close(partition)
                if not self._any_open():
                    break

    def _is_old_enough(self, entry: int) -> bool:
        return bool(self.state.now - self.state.pending.eligible[self.state.first[entry]] >= self.min_age)

    def _takes(self, entry: int) -> bool:
        if self.state.hardware.take(entry):
            return True
        return (
            self.state.is_preemptor(entry)
            and self.state.nodes.could_preempt(entry, False)
            and self.state.preempt(entry)
        )

    def _any_open(self) -> bool:
        for partition in range(self.failed.shape[0]):
            if self.state.pending.waiting_in[partition] and not self.failed[partition]:
                return True
        return False


class BackfillLoop:
    """Goes through the queue, starts each job that delays none before it, and books a slot for each other one.

    Booking is lazy: a job stays in `passed` until a later job could start now, since only then does a booking matter.
    An array is charged a test for each of its `passed_tasks`, and gets back those after the first that finds no slot.
    So the counts of tests are upper bounds until `unsure_count` of `passed` are booked.
    """

    def __init__(self, state: ControllerState, jobs: Jobs, settings: Scheduling) -> None:
        self.state = state
        self.hardware = self.state.hardware
        self.pending = self.state.pending
        self.queue = self.state.queue
        self.most_tests = settings.bf_max_job_test
        self.most_per_user = settings.bf_max_job_user
        self.most_per_partition = settings.bf_max_job_part
        self.most_starts = settings.bf_max_job_start
        self.most_bookings = settings.bf_job_part_count_reserve
        self.most_tasks = max(1, settings.bf_max_job_array_resv)
        self.min_age = settings.bf_min_age_reserve_s
        self.cycle = 0
        self.user_cycle = np.zeros(jobs.user.max() + 1, np.int64)
        self.user_tests = np.zeros(jobs.user.max() + 1, np.int32)
        self.partition_tests, self.partition_bookings = np.zeros((2, jobs.partition.max() + 1), np.int32)
        self.passed, self.passed_tasks = np.zeros((2, self.most_tests), np.int32)

    def run(self) -> int:
        """Run one cycle. Returns when another cycle could start a job, if no event comes first."""
        if not self.hardware.begin_cycle():
            return INT64_MAX
        self.cycle += 1
        self.tests = 0
        self.passed_count = 0
        self.booked_count = 0
        self.unsure_count = 0
        for partition in range(self.partition_tests.shape[0]):
            self.partition_tests[partition] = 0
            self.partition_bookings[partition] = 0
        starts = 0
        matures = INT64_MAX
        at = self.queue.head
        while at < self.queue.tail:
            entry = self.queue.jobs[at]
            at += 1
            verdict = self.state.caps.verdict(entry) if self.state.caps.any else FREE
            if verdict == HELD:
                continue
            if not self._tests_for(entry, 1):
                if self.tests == self.most_tests:
                    break
                continue
            if verdict == FREE and self._takes(entry):
                self._spend(entry, 1)
                self.state.launch(entry)
                at = self.queue.position(entry)
                starts += 1
                if starts == self.most_starts:
                    break
            elif verdict != FREE or self.hardware.no_reserve[self.state.shape[entry]]:
                self._spend(entry, 1)
            elif self.min_age and self.state.now - self.pending.eligible[self.state.first[entry]] < self.min_age:
                self._spend(entry, 1)
                matures = min(matures, self.pending.eligible[self.state.first[entry]] + self.min_age)
            else:
                self._pass(entry)
        if starts:
            return self.state.now
        # Unless a booking held a job back, only an event can let one start.
        return min(matures, self.hardware.plan_stands_until()) if self.booked_count else INT64_MAX

    def _quota(self, entry: int) -> int:
        """How many tests the cycle, and the job's user and partition, have left."""
        left = self.most_tests - self.tests
        if self.most_per_partition:
            left = min(left, self.most_per_partition - self.partition_tests[self.state.partition[entry]])
        if self.most_per_user:
            user = self.state.user[entry]
            if self.user_cycle[user] != self.cycle:
                self.user_cycle[user] = self.cycle
                self.user_tests[user] = 0
            left = min(left, self.most_per_user - self.user_tests[user])
        return left

    def _tests_for(self, entry: int, wanted: int) -> int:
        while self._quota(entry) < wanted and self.booked_count < self.unsure_count:
            self._book_next()
        return min(wanted, self._quota(entry))

    def _spend(self, entry: int, tests: int) -> None:
        self.tests += tests
        self.partition_tests[self.state.partition[entry]] += tests
        if self.most_per_user:
            self.user_tests[self.state.user[entry]] += tests

    def _takes(self, entry: int) -> bool:
        while self.hardware.may_start(entry):
            if self.booked_count == self.passed_count:
                self.hardware.take_planned(entry)
                return True
            # Asking again costs about as much as a booking.
            for _ in range(min(BOOKINGS_AT_ONCE, self.passed_count - self.booked_count)):
                self._book_next()
        while self.state.is_preemptor(entry) and self.state.nodes.could_preempt(entry, True):
            if self.booked_count == self.passed_count:
                return self.state.preempt(entry)
            self._book_next()
        return False

    def _pass(self, entry: int) -> None:
        tasks = 1
        if self.pending.array[entry] >= 0:
            tasks = self._tests_for(entry, min(self.most_tasks, self.pending.startable_tasks(entry)))
        self._spend(entry, tasks)
        self.passed[self.passed_count] = entry
        self.passed_tasks[self.passed_count] = tasks
        self.passed_count += 1
        if tasks > 1:
            self.unsure_count = self.passed_count

    def _book_next(self) -> None:
        entry = self.passed[self.booked_count]
        tasks = self.passed_tasks[self.booked_count]
        self.booked_count += 1
        partition = self.state.partition[entry]
        tested = 0
        while tested < tasks:
            tested += 1
            if self.most_bookings and self.partition_bookings[partition] >= self.most_bookings:
                break
            if not self.hardware.book(entry):
                break
            self.partition_bookings[partition] += 1
        self._spend(entry, tested - tasks)
