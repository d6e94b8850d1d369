"""Limits on what a user, an account or a QOS may run at once."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.slurm.inputs import Counters

if TYPE_CHECKING:
    FREE: int
    HELD_AFTER_TEST: int
    HELD: int


class Caps:
    """Tells whether a cap holds a job back. The verdict is cached by kind of job, until any job starts or ends."""

    def __init__(self, counters: Counters) -> None:
        self.any = len(counters.cap) > 0
        self.left = counters.cap.copy()
        self.tested = counters.tested
        self.kind = counters.kind
        self.offset = counters.offset
        self.counter = counters.counter
        self.amount = counters.amount
        self.epoch = 1
        self.judged_at = np.zeros(len(counters.offset), np.int64)
        self.verdicts = np.zeros(len(counters.offset), np.uint8)

    def count(self, job: int, sign: int) -> None:
        """Update the counters as the job starts (sign 1) or ends (sign -1)."""
        for at in range(self.offset[self.kind[job]], self.offset[self.kind[job] + 1]):
            self.left[self.counter[at]] -= sign * self.amount[at]
            self.epoch += 1

    def verdict(self, job: int) -> int:
        kind = self.kind[job]
        if self.judged_at[kind] != self.epoch:
            self.judged_at[kind] = self.epoch
            self.verdicts[kind] = FREE
            for at in range(self.offset[kind], self.offset[kind + 1]):
                if self.amount[at] > self.left[self.counter[at]] and self.verdicts[kind] != HELD:
                    self.verdicts[kind] = HELD_AFTER_TEST if self.tested[self.counter[at]] else HELD
        verdict: int = self.verdicts[kind]
        return verdict
