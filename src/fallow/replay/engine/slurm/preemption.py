"""Who may preempt whom."""

from typing import TYPE_CHECKING

import cython
import numpy as np

from fallow.replay.engine.common.layout import Layout
from fallow.replay.engine.slurm.inputs import Era, Jobs, Shapes
from fallow.replay.engine.slurm.ranking import Ranking

if TYPE_CHECKING:
    OFF: int
    NEVER: int
    BY_PRIORITY: int
    PRIORITY_BITS: int
    MOST_PREEMPTIONS: int


class Preemption:
    """`exposed` has the running jobs that are past their exempt time, in the order in which Slurm tries them.

    A job's `mode` is OFF until then. A running job keeps the priority with which it started.
    """

    def __init__(self, jobs: Jobs, layout: Layout, shapes: Shapes, queue: Ranking) -> None:
        self.queue = queue
        self.exposed = Ranking(len(jobs.arrival))
        self.shape = jobs.shape
        self.width = layout.width
        self.job_class = shapes.job_class
        self.mode, self.suffered = np.zeros((2, len(jobs.arrival)), np.uint8)

    def configure(self, era: Era) -> None:
        self.preempts = era.classes.preempts
        self.strongest = era.classes.preempts.max(axis=1)
        self.any = era.classes.preempts.any()
        self.any_by_priority = (era.classes.preempts == BY_PRIORITY).any()
        self.class_mode = era.classes.mode
        self.rank = era.classes.rank
        self.exempt = era.classes.exempt
        self.grace = era.classes.grace
        self.youngest_first = era.settings.youngest_first
        self.most_priority = era.settings.min_exempt_priority

    def class_of(self, job: int) -> int:
        job_class: int = self.job_class[self.shape[job]]
        return job_class

    def priority(self, job: int) -> int:
        priority: int = -self.queue.key[job] & ((cython.cast(cython.longlong, 1) << PRIORITY_BITS) - 1)
        return priority

    def right_of(self, job: int) -> int:
        """NEVER if the job preempts no class, and BY_PRIORITY if its priority decides about any."""
        right: int = self.strongest[self.class_of(job)] if self.any else NEVER
        return right

    def is_preemptable(self, job: int) -> bool:
        """The count of preemptions ends the rare cycle in which victims keep taking each other's place."""
        if self.class_mode[self.class_of(job)] == OFF or self.suffered[job] >= MOST_PREEMPTIONS:
            return False
        return self.priority(job) <= self.most_priority

    def expose(self, job: int, start: int) -> None:
        self.mode[job] = self.class_mode[self.class_of(job)]
        by_rank = self.rank[self.class_of(job)] << 16 | min(self.width[self.shape[job]], 0xFFFF)
        self.exposed.insert(job, -start if self.youngest_first else by_rank)

    def forget(self, job: int) -> None:
        if self.mode[job] != OFF:
            self.mode[job] = OFF
            self.exposed.remove(job)

    def takes(self, preemptor: int, victim: int) -> int:
        """The mode in which the one job would preempt the other, or OFF."""
        if self.mode[victim] == OFF:
            return OFF
        right = self.preempts[self.class_of(preemptor), self.class_of(victim)]
        if right == NEVER or (right == BY_PRIORITY and self.priority(preemptor) <= self.priority(victim)):
            return OFF
        mode: int = self.mode[victim]
        return mode
