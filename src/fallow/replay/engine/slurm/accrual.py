"""Limits on how many waiting jobs gain age, such as MaxJobsAccruePerUser."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.slurm.caps import Caps
from fallow.replay.engine.slurm.inputs import Counters, Jobs
from fallow.replay.engine.slurm.ranking import Ranking

if TYPE_CHECKING:
    INT64_MAX: int
    FREE: int
    TURN_BITS: int


class Accrual:
    """A job that finds no place waits in `line`, by kind and then by turn. Its age starts at 0 when it gets one."""

    def __init__(self, jobs: Jobs, counters: Counters) -> None:
        self.caps = Caps(counters, jobs.limit)
        self.line = Ranking(len(jobs.arrival))
        self.turns = 0
        self.accrued = jobs.accrued
        self.ages = np.zeros(len(jobs.arrival), np.uint8)

    def join(self, job: int) -> None:
        self.ages[job] = self.caps.verdict(job) == FREE
        if self.ages[job]:
            self.caps.add(job, 0)
            return
        self.accrued[job] = INT64_MAX
        self.turns += 1
        kind = self.caps.kind[job]
        self.line.insert(job, kind << TURN_BITS | self.turns)

    def leave(self, job: int, now: int) -> None:
        if self.ages[job]:
            self.caps.remove(job, 0, 0)
            self.fill(now)
        else:
            self.line.remove(job)

    def fill(self, now: int) -> None:
        job = self._next_in_line()
        while job >= 0:
            self.line.remove(job)
            self.caps.add(job, 0)
            self.ages[job] = True
            self.accrued[job] = now
            job = self._next_in_line()

    def _next_in_line(self) -> int:
        best = -1
        best_turn = INT64_MAX
        at = self.line.head
        while at < self.line.tail:
            job = self.line.jobs[at]
            kind = self.caps.kind[job]
            turn = self.line.key[job] - (kind << TURN_BITS)
            if turn < best_turn and self.caps.verdict(job) == FREE:
                best = job
                best_turn = turn
            at = self.line.first_from((kind + 1) << TURN_BITS)
        return best
