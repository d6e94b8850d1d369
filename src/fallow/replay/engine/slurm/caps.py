"""Limits on what a user, an account or a QOS may run: at once, or over time."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.common.layout import Int64s
from fallow.replay.engine.slurm.inputs import Counters, Floats

if TYPE_CHECKING:
    FREE: int
    HELD: int
    AT_ONCE: int
    BUDGET: int
    SAFE_BUDGET: int


class Caps:
    """Tells whether a cap holds a job back. Without `timed` caps, the verdict is cached by kind until a count changes.

    A counter's `jobs` hold `held`. Their limits have `committed` left, and `spent` has been used, both as of the last
    settlement. `since` sums each job's amount times the moment from which it is unsettled.
    """

    def __init__(self, counters: Counters, limit: Int64s) -> None:
        self.any = len(counters.measure) > 0
        self.timed = counters.measure.any()
        self.measure = counters.measure
        self.tested = counters.tested
        self.decays = counters.decays
        self.kind = counters.kind
        self.ran = counters.ran
        self.offset = counters.offset
        self.counter = counters.counter
        self.amount = counters.amount
        self.limit = limit
        self.jobs = np.zeros(len(counters.measure), np.int32)
        self.held, self.committed, self.since, self.spent = np.zeros((4, len(counters.measure)))
        self.settled_at = 0
        self.epoch = 1
        self.judged_at = np.zeros(len(counters.offset), np.int64)
        self.verdicts = np.zeros(len(counters.offset), np.uint8)

    def configure(self, caps: Floats, spent: Floats, decay: float) -> None:
        self.cap = caps
        self.spent = np.asarray(self.spent) + spent
        self.decay = decay
        self.epoch += 1

    def add(self, job: int, now: int) -> None:
        for at in range(self.offset[self.kind[job]], self.offset[self.kind[job] + 1]):
            counter = self.counter[at]
            if self.measure[counter] >= BUDGET and self._exceeds(job, at):
                # The job ran in the record, so the site must have renewed this budget.
                self.spent[counter] = 0
            self.jobs[counter] += 1
            self.held[counter] += self.amount[at]
            self.committed[counter] += self.amount[at] * self.limit[job]
            self.since[counter] += self.amount[at] * now
            self.epoch += 1

    def remove(self, job: int, start: int, now: int) -> None:
        since = max(start, self.settled_at)
        for at in range(self.offset[self.kind[job]], self.offset[self.kind[job] + 1]):
            counter = self.counter[at]
            self.jobs[counter] -= 1
            self.held[counter] -= self.amount[at]
            self.committed[counter] -= self.amount[at] * (start + self.limit[job] - since)
            self.since[counter] -= self.amount[at] * since
            self.spent[counter] += self.amount[at] * (now - since)
            self.epoch += 1

    def settle(self, now: int) -> None:
        """Move the running jobs' time from `committed` to `spent`, as Slurm does once in each calculation period."""
        self.settled_at = now
        for counter in range(self.held.shape[0]):
            elapsed = self.held[counter] * now - self.since[counter]
            self.since[counter] += elapsed
            self.committed[counter] -= elapsed
            self.spent[counter] = (self.spent[counter] + elapsed) * (self.decay if self.decays[counter] else 1.0)

    def verdict(self, job: int) -> int:
        kind = self.kind[job]
        if self.judged_at[kind] != self.epoch or self.timed:
            self.judged_at[kind] = self.epoch
            self.verdicts[kind] = FREE
            for at in range(self.offset[kind], self.offset[kind + 1]):
                if self._exceeds(job, at) and (self._may_ease(job, at) or not self.ran[kind]):
                    self.verdicts[kind] = max(self.verdicts[kind], HELD - self.tested[self.counter[at]])
        verdict: int = self.verdicts[kind]
        return verdict

    def _exceeds(self, job: int, at: int) -> bool:
        counter = self.counter[at]
        if self.measure[counter] == AT_ONCE:
            return bool(self.held[counter] + self.amount[at] > self.cap[counter])
        if self.measure[counter] == BUDGET:
            return bool(self.spent[counter] >= self.cap[counter])
        spent = self.spent[counter] if self.measure[counter] == SAFE_BUDGET else 0.0
        return bool(spent + self.committed[counter] + self.amount[at] * self.limit[job] > self.cap[counter])

    def _may_ease(self, job: int, at: int) -> bool:
        """Whether waiting can help, because other jobs will end or usage will decay."""
        counter = self.counter[at]
        if self.jobs[counter] or self.measure[counter] < BUDGET or not self.decays[counter] or self.decay == 1:
            return bool(self.jobs[counter])
        return bool(self.amount[at] * self.limit[job] * (self.measure[counter] == SAFE_BUDGET) < self.cap[counter])
