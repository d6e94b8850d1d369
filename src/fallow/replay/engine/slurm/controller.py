"""The event loop: when each of Slurm's loops runs."""

from typing import TYPE_CHECKING

import cython
import numpy as np

from fallow.replay.engine.slurm.inputs import Downtime, Jobs
from fallow.replay.engine.slurm.loops import BackfillLoop, MainLoop
from fallow.replay.engine.slurm.state import ControllerState
from fallow.slurm.scheduling import Scheduling

if TYPE_CHECKING:
    INT64_MAX: int
    JOB_BITS: int


class Controller:
    """The main loop runs after each event. A full pass and backfill run on their timers, if anything has changed."""

    def __init__(self, state: ControllerState, jobs: Jobs, downtime: Downtime, settings: Scheduling) -> None:
        self.state = state
        self.main = MainLoop(state, jobs, settings)
        self.backfill = BackfillLoop(state, jobs, settings)
        self.full_interval = settings.sched_interval_s
        self.backfill_interval = settings.bf_interval_s if settings.backfill else 0
        self.full_due = INT64_MAX
        self.backfill_due = INT64_MAX
        # Each list of events ends with a sentinel that never comes.
        self.arrival = np.append(jobs.arrival, INT64_MAX)
        self.cancel_job = np.argsort(jobs.cancelled, kind="stable").astype(np.int32)
        self.cancel_time = np.append(jobs.cancelled[np.asarray(self.cancel_job)], INT64_MAX)
        self.down_time = np.append(downtime.time, INT64_MAX)
        self.down_node = downtime.node
        self.down_amount = downtime.amount
        self.arrived = 0
        self.cancels = 0
        self.downs = 0

    def advance(self, steps: int) -> bool:
        """Process up to `steps` event times. False once nothing is left to happen."""
        now = 0
        with cython.nogil:
            for _ in range(steps):
                now = self._next_event()
                if now >> (62 - JOB_BITS):
                    break
                self.state.now = now
                self._step()
        if now >> (62 - JOB_BITS) and now != INT64_MAX:
            raise OverflowError("times no longer fit an end event")
        return now != INT64_MAX

    def _next_event(self) -> int:
        now: int = min(self.arrival[self.arrived], self.cancel_time[self.cancels], self.down_time[self.downs])
        if self.state.ends.count:
            now = min(now, self.state.ends.items[0] >> JOB_BITS)
        if self.state.queue.tail - self.state.queue.head > 1 and now != INT64_MAX:
            now = min(now, self.state.priorities.due)
        return min(now, self.full_due, self.backfill_due)

    def _step(self) -> None:
        now = self.state.now
        if now >= self.state.priorities.due and self.state.priorities.recalculate(now):
            self.full_due = self._tick(self.full_interval, now)
            self.backfill_due = self._tick(self.backfill_interval, now)
        changed = self._apply_events()
        waiting = self.state.queue.tail - self.state.queue.head
        if changed:
            if self.main.run(False) or self._may_have_capped(waiting):
                self.full_due = self._tick(self.full_interval, now)
            self.backfill_due = self._tick(self.backfill_interval, now)
        if now == self.full_due:
            self.full_due = INT64_MAX
            self.main.run(True)
            self.backfill_due = self._tick(self.backfill_interval, now)
        if now == self.backfill_due:
            self.backfill_due = self._tick(self.backfill_interval, max(now + 1, self.backfill.run()))
        if self._may_have_capped(waiting):
            self.full_due = min(self.full_due, self._tick(self.full_interval, now + 1))

    def _may_have_capped(self, waiting: int) -> bool:
        """A start can put a waiting job over its cap. That job then blocks nobody, so another pass may start more."""
        return bool(self.state.caps.any and self.state.queue.tail - self.state.queue.head < waiting)

    def _apply_events(self) -> bool:
        now = self.state.now
        changed = False
        while self.state.ends.count and self.state.ends.items[0] >> JOB_BITS == now:
            self.state.finish()
            changed = True
        while self.down_time[self.downs] == now:
            self.state.hardware.withdraw(self.down_node[self.downs], self.down_amount[self.downs])
            self.downs += 1
            changed = True
        while self.arrival[self.arrived] == now:
            self.state.admit(self.arrived)
            self.arrived += 1
            changed = True
        while self.cancel_time[self.cancels] == now:
            if self.state.start[self.cancel_job[self.cancels]] < 0:
                self.state.dequeue(self.cancel_job[self.cancels])
                changed = True
            self.cancels += 1
        return changed

    def _tick(self, interval: int, earliest: int) -> int:
        """When a timer first fires from `earliest` on. It never fires while no job waits."""
        if not interval or earliest == INT64_MAX or self.state.queue.head == self.state.queue.tail:
            return INT64_MAX
        return (earliest + interval - 1) // interval * interval
