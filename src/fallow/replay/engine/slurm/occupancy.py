"""What runs on each node."""

import numpy as np

from fallow.replay.engine.common.layout import Layout
from fallow.replay.engine.slurm.inputs import Jobs
from fallow.replay.engine.slurm.shared_gpus import SharedGpus


class Occupancy:
    """A job's nodes are `assigned[offset[job]:offset[job + 1]]`, and each of those entries is a seat.

    On a node with shared GPUs, `shared_gpus` computes the `room` of the first resource (GPUs) and the last (slots).
    """

    def __init__(self, jobs: Jobs, layout: Layout, shared_gpus: SharedGpus | None) -> None:
        self.shared_gpus = shared_gpus
        self.layout = layout
        self.shape = jobs.shape
        self.room = np.array(layout.capacity)
        self.down = np.zeros(layout.nodes, np.int64)
        self.seated = np.zeros(layout.nodes, np.int32)
        widths = np.asarray(layout.width)[jobs.shape]
        self.offset = np.append(0, widths.cumsum(dtype=np.int64))
        self.assigned = np.zeros(widths.sum(), np.int32)

    def add(self, job: int, sign: int) -> None:
        """Free (sign 1) or fill (sign -1) the job's seats."""
        for nth in range(self.layout.width[self.shape[job]]):
            node = self.assigned[self.offset[job] + nth]
            self.seated[node] -= sign
            for resource in range(self.layout.resources):
                self.room[node, resource] += sign * self.layout.held(self.shape[job], resource, nth)
            if self.shared_gpus is not None and self.shared_gpus.count[node]:
                if sign < 0:
                    self.shared_gpus.seat(job, node, self.layout.held(self.shape[job], 0, nth))
                else:
                    self.shared_gpus.unseat(job, node)
                self.room[node, 0] = self.shared_gpus.unused(node)
                self.room[node, self.layout.resources - 1] = self.shared_gpus.widest(node)

    def could_host(self, node: int, shape: int) -> bool:
        """Whether the node is up, and could host the shape once its jobs have ended."""
        for resource in range(self.layout.resources):
            if self.layout.capacity[node, resource] < self.layout.share[shape, resource]:
                return False
        return self.layout.allowed[self.layout.group[shape], node] and not self.down[node]
