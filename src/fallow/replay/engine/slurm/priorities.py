"""The queue, in order of multifactor priority."""

from typing import TYPE_CHECKING

import cython

from fallow.replay.engine.slurm.fairtree import FairTree
from fallow.replay.engine.slurm.inputs import Era, Jobs, Tree
from fallow.replay.engine.slurm.ranking import Ranking

if TYPE_CHECKING:
    INT64_MAX: int


class Priorities:
    """Priorities are those of the last calculation. The next is `due` a period later, if any era has need of one.

    An entry's key in the `queue` is its tier and then its priority, negated. Ties go by the time of submission.
    """

    def __init__(self, jobs: Jobs, tree: Tree, eras: list[Era], timed_caps: bool) -> None:
        self.queue = Ranking(len(jobs.arrival), jobs.submit)
        self.period = eras[len(eras) - 1].settings.calc_period_s
        self.tree = FairTree(tree, self.period)
        weighted = [era.settings for era in eras if era.settings.multifactor]
        self.charges = any(settings.weight_fair_share for settings in weighted)
        ages = any(settings.weight_age for settings in weighted)
        self.due = self.period if self.charges or ages or (timed_caps and weighted) else INT64_MAX
        self.calculated_at = 0
        self.accrued = jobs.accrued
        self.first = jobs.first

    def configure(self, era: Era, decay: float) -> None:
        self.weight_age = era.settings.weight_age * era.settings.multifactor
        self.weight_fair_share = era.settings.weight_fair_share * era.settings.multifactor
        self.max_age = max(1, era.settings.max_age_s)
        self.tier = era.tier
        self.fixed = era.fixed_priority
        self.tree.configure(era.shares, era.usage, decay)
        self._reorder()

    def admit(self, entry: int) -> None:
        self.queue.insert(entry, self._key(entry))

    def charge(self, entry: int, now: int, sign: int) -> None:
        if self.charges:
            self.tree.charge(entry, now, sign)

    def recalculate(self, now: int) -> bool:
        """Recompute the waiting jobs' priorities. True if the queue's order changed."""
        self.calculated_at = now - now % self.period
        self.due = self.calculated_at + self.period
        if self.charges:
            self.tree.settle(self.calculated_at)
        return self._reorder()

    def _reorder(self) -> bool:
        for at in range(self.queue.head, self.queue.tail):
            self.queue.key[self.queue.jobs[at]] = self._key(self.queue.jobs[at])
        return self.queue.resort()

    def _key(self, entry: int) -> int:
        age = self.calculated_at - min(self.calculated_at, self.accrued[self.first[entry]])
        priority = self.fixed[entry] + self.weight_age * min(age, self.max_age) / self.max_age
        if self.weight_fair_share:
            priority += self.weight_fair_share * self.tree.factor[self.tree.leaf[entry]]
        whole: int = cython.cast(cython.longlong, min(max(priority, 1.0), 4294967295.0))
        tier: int = self.tier[entry]
        return -(tier << 32 | whole)
