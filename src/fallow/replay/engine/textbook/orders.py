"""Queue orders: who goes first."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.textbook.jobs import JobArrays

if TYPE_CHECKING:
    log2: Callable[[float], float]


class QueueOrder:
    """Ranks jobs by arrival. A subclass overrides `rank`."""

    def __init__(self, jobs: JobArrays) -> None:
        self.jobs = jobs

    def rank(self, job: int, estimate: int) -> int:
        """The job's rank, asked once as it arrives. Lower ranks go first, and arrival breaks ties."""
        arrival: int = self.jobs.arrival[job]
        return arrival


class SmallestFirst(QueueOrder):
    """A job queues as if it had arrived later, by `ageing_s` times its percentile in size × estimate.

    So no job is passed by one that arrived more than `ageing_s` after it. The percentile is among the jobs that have
    arrived so far, which is all that a live scheduler knows.
    """

    def __init__(self, jobs: JobArrays, ageing_s: int) -> None:
        QueueOrder.__init__(self, jobs)
        self.ageing_s = ageing_s
        self.seen = 0
        # Four classes to each doubling, from 2^-32 to 2^32 seconds of the whole machine.
        self.seen_by_area = np.zeros(256, np.int64)

    def rank(self, job: int, estimate: int) -> int:
        area_class = int(min(255.0, max(0.0, 4 * (32 + log2(self.jobs.weight[job] * estimate + 1e-12)))))
        self.seen_by_area[area_class] += 1
        self.seen += 1
        smaller = 0
        for below in range(area_class):
            smaller += self.seen_by_area[below]
        # Half of the job's own class counts as smaller.
        delay = self.ageing_s * (2 * smaller + self.seen_by_area[area_class]) // (2 * self.seen)
        rank: int = self.jobs.arrival[job] + delay
        return rank
