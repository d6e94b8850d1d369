"""What jobs run on: the interface that backfill rules use, and the single pool."""

import numpy as np

from fallow.replay.engine.common.layout import Layout
from fallow.replay.engine.textbook.joblist import JobList
from fallow.replay.engine.textbook.jobs import JobArrays
from fallow.replay.engine.textbook.placement import Placement


class Machine:
    """`free` is what is unused of the first resource. A job's nodes are `assigned[offset[job]:offset[job + 1]]`."""

    def __init__(self, jobs: JobArrays, layout: Layout, placement: Placement) -> None:
        self.jobs = jobs
        self.layout = layout
        self.placement = placement
        self.free = int(np.asarray(layout.capacity)[:, 0].sum())
        self.extra = 0
        if layout.nodes == 1:
            self.offset = np.arange(jobs.count + 1, dtype=np.int64)
        else:
            self.offset = np.append(0, np.asarray(layout.width)[np.asarray(jobs.shape)].cumsum(dtype=np.int64))
        self.assigned = np.zeros(self.offset[self.jobs.count], np.int32)

    def take(self, job: int) -> bool:
        """Give the job its resources if they are free."""
        raise NotImplementedError

    def take_beside_reservation(self, job: int) -> bool:
        """Like `take`, for a job that will still run when the reserved one is due and must leave room for it."""
        raise NotImplementedError

    def take_assigned(self, job: int) -> None:
        """Give the job the nodes that a plan has written to `assigned`."""
        self.free -= self.jobs.size[job]

    def release(self, job: int) -> None:
        self.free += self.jobs.size[job]

    def reserve(self, job: int, running: JobList) -> int:
        """The earliest time at which a blocked job fits, if running jobs end as planned.

        Sets `extra` to what will then be left over of the first resource.
        """
        missing = self.jobs.size[job] - self.free
        shadow = running.key_reaching(missing)
        self.extra = running.reached - missing
        return shadow


class PoolMachine(Machine):
    """Interchangeable units: a job fits if enough are free."""

    def take(self, job: int) -> bool:
        if self.jobs.size[job] > self.free:
            return False
        self.free -= self.jobs.size[job]
        return True

    def take_beside_reservation(self, job: int) -> bool:
        if self.jobs.size[job] > min(self.free, self.extra):
            return False
        self.free -= self.jobs.size[job]
        self.extra -= self.jobs.size[job]
        return True
