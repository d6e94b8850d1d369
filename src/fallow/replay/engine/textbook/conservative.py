"""Conservative backfill: every waiting job holds a slot that no later job may delay."""

from typing import TYPE_CHECKING

from fallow.replay.engine.textbook.backfill import Backfill
from fallow.replay.engine.textbook.joblist import JobList
from fallow.replay.engine.textbook.planner import SlotPlanner
from fallow.replay.engine.textbook.state import EngineState

if TYPE_CHECKING:
    INT64_MAX: int


class Conservative(Backfill):
    """A job books the earliest slot as it arrives. After each end, booked jobs move forward in queue order.

    At most `depth` jobs hold a slot; the others wait in `queue` for one, as those past Slurm's bf_max_job_test do.
    """

    def __init__(self, state: EngineState, depth: int) -> None:
        Backfill.__init__(self, state)
        self.depth = depth
        self.reached_depth = False
        self.job_ended = False
        self.booked = JobList(state.rank, state.jobs.size, state.estimate)
        self.planner = SlotPlanner(state)

    def ended(self, job: int) -> int:
        self.job_ended = True
        return self.planner.add(job, self.state.now, self.state.planned_end[job], 1)

    def overran(self, job: int, old_end: int) -> int:
        # The booked slots assumed the old end, so all are given up and booked again.
        while self.booked.count:
            waiting = self.booked.head
            slot = self.planner.slot[waiting]
            self.planner.add(waiting, slot, slot + self.state.estimate[waiting], 1)
            self.booked.remove(waiting)
            self.queue.insert(waiting)
        return self.planner.add(job, max(old_end, self.state.now), self.state.planned_end[job], -1)

    def schedule(self) -> int:
        if self.job_ended:
            self._compress()
            self.job_ended = False
        while True:
            while self.queue.count and self.booked.count < self.depth:
                job = self.queue.head
                self.dequeue(job)
                self.planner.book(job)
                self.booked.insert(job)
            if not self._start_due() or not self.queue.count:
                break
        self.reached_depth |= self.queue.count > 0
        return 0

    def _compress(self) -> int:
        self.booked.rewind()
        previous = -1
        job = self.booked.next()
        while job >= 0:
            # On one node, a job cannot get ahead of an identical job that has just searched the same plan.
            follows_twin = (
                previous >= 0
                and self.planner.layout.nodes == 1
                and self.state.jobs.shape[job] == self.state.jobs.shape[previous]
                and self.state.estimate[job] == self.state.estimate[previous]
                and self.planner.slot[job] >= self.planner.slot[previous]
            )
            self.planner.bring_forward(job, self.planner.slot[previous] if follows_twin else self.state.now)
            previous = job
            job = self.booked.next()
        return 0

    def _start_due(self) -> int:
        """Start the jobs whose slot has come, and return how many."""
        started = 0
        self.wake_at = INT64_MAX
        self.booked.rewind()
        job = self.booked.next()
        while job >= 0:
            if self.planner.slot[job] == self.state.now:
                self.booked.remove_current()
                self.state.machine.take_assigned(job)
                self.state.launch(job)
                started += 1
            else:
                self.wake_at = min(self.wake_at, self.planner.slot[job])
            job = self.booked.next()
        return started
