"""The event loop."""

from typing import TYPE_CHECKING

import cython

from fallow.replay.engine.textbook.backfill import Backfill
from fallow.replay.engine.textbook.estimates import Estimator
from fallow.replay.engine.textbook.orders import QueueOrder
from fallow.replay.engine.textbook.state import EngineState

if TYPE_CHECKING:
    INT64_MAX: int
    JOB_BITS: int

if not cython.compiled:
    raise ImportError("the replay engine is not compiled: run `make` in the source folder, or `pip install .`")


class Engine:
    """Applies all ends, then all arrivals, of one second, and then runs one scheduling pass."""

    def __init__(self, state: EngineState, order: QueueOrder, estimator: Estimator, backfill: Backfill) -> None:
        self.jobs = state.jobs
        self.state = state
        self.order = order
        self.estimator = estimator
        self.backfill = backfill
        # A call that Python may override costs a tenth of a plain replay, so the default parts are not called.
        self.ranks = type(order) is not QueueOrder
        self.estimates = type(estimator) is not Estimator
        self.arrived = 0
        self.finished = 0

    def advance(self, steps: int) -> bool:
        """Run up to `steps` passes, so that the caller can show progress. False once nothing is left to happen."""
        for _ in range(steps):
            now = self._next_event()
            if now >> (62 - JOB_BITS):
                if now == INT64_MAX:
                    return False
                raise OverflowError("times no longer fit an end event")
            self.state.now = now
            self._end_jobs()
            self._correct_overruns()
            self._admit_jobs()
            self.backfill.schedule()
        return True

    def _next_event(self) -> int:
        now = self.backfill.wake_at
        if self.arrived < self.jobs.count:
            now = min(now, self.jobs.arrival[self.arrived])
        if self.state.ends.count:
            now = min(now, self.state.ends.items[0] >> JOB_BITS)
        return now

    def _end_jobs(self) -> int:
        while self.state.ends.count and self.state.ends.items[0] >> JOB_BITS == self.state.now:
            job = self.state.finish()
            if self.estimates:
                self.estimator.observe(job)
            self.backfill.ended(job)
            self.finished += 1
        return 0

    def _correct_overruns(self) -> int:
        while self.state.underestimated:
            job = self.state.running().head
            old_end = self.state.planned_end[job]
            if old_end > self.state.now:
                break
            estimate = self.state.estimate[job]
            self.state.extend(job, min(max(self.estimator.correct(job, estimate), estimate + 1), self.jobs.limit[job]))
            self.backfill.overran(job, old_end)
        return 0

    def _admit_jobs(self) -> int:
        while self.arrived < self.jobs.count and self.jobs.arrival[self.arrived] == self.state.now:
            job = self.arrived
            estimate = self.jobs.limit[job]
            if self.estimates:
                estimate = min(max(self.estimator.estimate(job), 1), estimate)
            self.state.estimate[job] = estimate
            self.state.rank[job] = self.order.rank(job, estimate) if self.ranks else self.state.now
            self.backfill.admit(job)
            self.arrived += 1
        return 0
