"""The event loop: when each of Slurm's loops runs."""

from typing import TYPE_CHECKING

import cython
import numpy as np

from fallow.replay.engine.slurm.inputs import Downtime, Era, Jobs
from fallow.replay.engine.slurm.loops import BackfillLoop, MainLoop
from fallow.replay.engine.slurm.state import ControllerState

if TYPE_CHECKING:
    INT64_MAX: int
    JOB_BITS: int


class Controller:
    """The main loop runs after each event. A full pass and backfill run on their timers, if anything has changed."""

    def __init__(self, state: ControllerState, jobs: Jobs, downtime: Downtime, eras: list[Era]) -> None:
        self.state = state
        self.jobs = jobs
        self.eras = list(eras)
        # Each list of events ends with a sentinel that never comes.
        self.arrival = np.append(jobs.arrival, INT64_MAX)
        leaving = np.flatnonzero(jobs.cancelled < INT64_MAX)
        leaving = leaving[np.argsort(jobs.cancelled[leaving], kind="stable")]
        self.cancel_job = jobs.first[leaving]
        self.cancel_time = np.append(jobs.cancelled[leaving], INT64_MAX)
        self.down_time = np.append(downtime.time, INT64_MAX)
        self.down_node = downtime.node
        self.down_amount = downtime.amount
        self.full_due = INT64_MAX
        self.backfill_due = INT64_MAX
        self.arrived = 0
        self.cancels = 0
        self.downs = 0
        self._begin_era()

    def advance(self, steps: int) -> bool:
        """Process up to `steps` event times. False once nothing is left to happen."""
        now = 0
        with cython.nogil:
            for _ in range(steps):
                now = self._next_event()
                if now >= self.era_due or now >> (62 - JOB_BITS):
                    break
                self.state.now = now
                self._step()
        if now >= self.era_due and self.eras:
            self.state.now = self.era_due
            self._begin_era()
            return True
        if now >> (62 - JOB_BITS) and now != INT64_MAX:
            raise OverflowError("times no longer fit an end event")
        return now != INT64_MAX

    def _begin_era(self) -> None:
        era = self.eras.pop(0)
        self.era_due = self.eras[0].time if self.eras else INT64_MAX
        if self.state.now > self.state.priorities.due:
            self.state.priorities.recalculate(self.state.now - 1)
        self.state.configure(era)
        self.main = MainLoop(self.state, self.jobs, era.settings)
        self.backfill = BackfillLoop(self.state, self.jobs, era.settings)
        self.full_interval = era.settings.sched_interval_s
        self.backfill_interval = era.settings.bf_interval_s if era.settings.backfill else 0
        self._wake(self.state.now)

    def _next_event(self) -> int:
        now: int = min(self.arrival[self.arrived], self.cancel_time[self.cancels], self.down_time[self.downs])
        if self.state.timers.count:
            now = min(now, self.state.timers.items[0] >> JOB_BITS)
        now = min(now, self.full_due, self.backfill_due)
        waiting = self.state.queue.tail - self.state.queue.head
        # Otherwise a calculation changes nothing, and is made up for at the next event.
        if (self.state.caps.timed and (waiting or now != INT64_MAX)) or (waiting > 1 and now != INT64_MAX):
            now = min(now, self.state.priorities.due)
        return now

    def _step(self) -> None:
        now = self.state.now
        restless = self.state.hardware.move_to(now)
        if now >= self.state.priorities.due:
            if self.state.caps.timed:
                self.state.caps.settle(now)
            if self.state.priorities.recalculate(now) or self.state.caps.timed:
                self._wake(now)
        starts = self.state.starts
        if self._apply_events():
            self.main.run(False)
            self._wake(now)
        elif self.state.exposed_at == now:
            self._wake(now)
        if now == self.full_due:
            self.full_due = INT64_MAX
            self.main.run(True)
            self.backfill_due = self._tick(self.backfill_interval, now)
        if now == self.backfill_due:
            self.backfill_due = self._tick(self.backfill_interval, max(now + 1, self.backfill.run()))
        # A start can put a waiting job over its cap, or take its entry out of another partition.
        # A preemptor tries again until its victims have gone.
        if restless or self.state.starts > starts or self.state.preempting_at == now:
            self._wake(now + 1)

    def _apply_events(self) -> bool:
        now = self.state.now
        changed = False
        while self.state.timers.count and self.state.timers.items[0] >> JOB_BITS == now:
            changed |= self.state.fire_timer()
        while self.down_time[self.downs] == now:
            self.state.hardware.withdraw(self.down_node[self.downs], self.down_amount[self.downs])
            self.downs += 1
            changed = True
        while self.arrival[self.arrived] == now:
            if self.state.first[self.arrived] == self.arrived:
                self.state.pending.arrive(self.arrived, now)
            self.arrived += 1
            changed = True
        while self.cancel_time[self.cancels] == now:
            changed |= self.state.pending.cancel(self.cancel_job[self.cancels], now)
            self.cancels += 1
        return changed

    def _wake(self, earliest: int) -> None:
        self.full_due = self._tick(self.full_interval, earliest)
        self.backfill_due = self._tick(self.backfill_interval, earliest)

    def _tick(self, interval: int, earliest: int) -> int:
        """When a timer first fires from `earliest` on. It never fires while no job waits."""
        if not interval or earliest == INT64_MAX or self.state.queue.head == self.state.queue.tail:
            return INT64_MAX
        return (earliest + interval - 1) // interval * interval
