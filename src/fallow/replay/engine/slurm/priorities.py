"""The queue, in order of multifactor priority."""

from typing import TYPE_CHECKING

import cython

from fallow.replay.engine.slurm.fairtree import FairTree
from fallow.replay.engine.slurm.inputs import Jobs, Tree
from fallow.replay.engine.slurm.ranking import Ranking
from fallow.slurm.scheduling import Scheduling

if TYPE_CHECKING:
    INT64_MAX: int


class Priorities:
    """A job gets its priority as it arrives, and all get a new one at `due`, once in each calculation period."""

    def __init__(self, jobs: Jobs, tree: Tree, settings: Scheduling) -> None:
        self.queue = Ranking(len(jobs.arrival))
        self.tree = FairTree(tree, settings.calc_period_s, settings.half_life_s)
        self.weight_age = settings.weight_age * settings.multifactor
        self.weight_fair_share = settings.weight_fair_share * settings.multifactor
        self.max_age = max(1, settings.max_age_s)
        self.period = settings.calc_period_s
        self.due = self.period if self.weight_age or self.weight_fair_share else INT64_MAX
        self.accrued = jobs.accrued.copy()
        self.tier = jobs.tier
        self.fixed = jobs.fixed_priority

    def admit(self, job: int, now: int) -> None:
        self.queue.insert(job, self._key(job, now))

    def charge(self, job: int, now: int, sign: int) -> None:
        if self.weight_fair_share:
            self.tree.charge(job, now, sign)

    def recalculate(self, now: int) -> bool:
        """Recompute the waiting jobs' priorities. True if the queue's order changed."""
        now -= now % self.period
        self.due = now + self.period
        if self.weight_fair_share:
            self.tree.settle(now)
        for at in range(self.queue.head, self.queue.tail):
            self.queue.key[self.queue.jobs[at]] = self._key(self.queue.jobs[at], now)
        return self.queue.resort()

    def _key(self, job: int, now: int) -> int:
        priority = self.fixed[job] + self.weight_age * min(now - self.accrued[job], self.max_age) / self.max_age
        if self.weight_fair_share:
            priority += self.weight_fair_share * self.tree.factor[self.tree.leaf[job]]
        whole: int = cython.cast(cython.longlong, min(max(priority, 1.0), 4294967295.0))
        tier: int = self.tier[job]
        return -(tier << 32 | whole)
