"""What jobs run on: the description, the interface that backfill rules use, and the single pool."""

import numpy as np
from numpy.typing import NDArray

from fallow.replay.engine.joblist import JobList
from fallow.replay.engine.placement import Placement
from fallow.replay.engine.workload import Int32s, Int64s, Workload


class Layout:
    """Nodes' capacities and the distinct shapes that jobs ask for. A pool is one node with one resource.

    A shape wants `demand[shape, resource]` in all, spread evenly over `width[shape]` of the nodes for which
    `allowed[group[shape], node]` is set. Every shape must fit the empty machine.
    """

    def __init__(
        self, *, capacity: Int64s, demand: Int64s, width: Int32s, group: Int32s, allowed: NDArray[np.uint8]
    ) -> None:
        self.nodes, self.resources = capacity.shape
        self.capacity = capacity
        self.demand = demand
        self.share = -(-demand // width[:, None])
        self.width = width
        self.group = group
        self.allowed = allowed

    def held(self, shape: int, resource: int, nth: int) -> int:
        """What a job holds on its nth node. Where a total does not divide evenly, the first nodes hold more."""
        share: int = self.share[shape, resource]
        larger: int = self.demand[shape, resource] - (share - 1) * self.width[shape]
        return share - (nth >= larger)


class Machine:
    """`free` is what is unused of the first resource. A job's nodes are `assigned[offset[job]:offset[job + 1]]`."""

    def __init__(self, jobs: Workload, layout: Layout, placement: Placement) -> None:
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


class Pool(Machine):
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
