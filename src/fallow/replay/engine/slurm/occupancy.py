"""What runs on each node."""

import numpy as np

from fallow.replay.engine.common.layout import Layout
from fallow.replay.engine.slurm.inputs import Flags, Jobs
from fallow.replay.engine.slurm.ranking import Ranking
from fallow.replay.engine.slurm.shared_gpus import SharedGpus


class Occupancy:
    """A job's nodes are `assigned[offset[job]:offset[job + 1]]`, and each of those entries is a seat.

    A node's seats are linked from `first_seat`, in order of their `holder`'s planned end. On a node with shared GPUs,
    `shared_gpus` computes the `room` of the first resource (GPUs) and the last (slots).

    A suspended job keeps all that it holds, and its preemptor takes the `lent` resources a second time. So `room` can
    be negative, and `paused` is the part that suspended jobs hold.
    """

    def __init__(
        self, jobs: Jobs, layout: Layout, running: Ranking, lent: Flags, shared_gpus: SharedGpus | None
    ) -> None:
        self.shared_gpus = shared_gpus
        self.layout = layout
        self.running = running
        self.shape = jobs.shape
        self.lent = lent
        self.room = np.array(layout.capacity)
        self.paused = np.zeros_like(layout.capacity)
        self.down = np.zeros(layout.nodes, np.int64)
        widths = np.asarray(layout.width)[jobs.shape]
        self.offset = np.append(0, widths.cumsum(dtype=np.int64))
        self.assigned, self.holder = np.zeros((2, widths.sum()), np.int32)
        self.first_seat = np.full(layout.nodes, -1, np.int64)
        self.next_seat = np.zeros(widths.sum(), np.int64)

    def add(self, job: int, sign: int) -> None:
        """Free (sign 1) or fill (sign -1) the job's seats."""
        for nth in range(self.layout.width[self.shape[job]]):
            node = self.assigned[self.offset[job] + nth]
            for resource in range(self.layout.resources):
                self.room[node, resource] += sign * self.layout.held(self.shape[job], resource, nth)
            if self.shared_gpus is not None and self.shared_gpus.count[node]:
                if sign < 0:
                    self.shared_gpus.seat(job, node, self.layout.held(self.shape[job], 0, nth))
                else:
                    self.shared_gpus.unseat(job, node)
                self.room[node, 0] = self.shared_gpus.unused(node)
                self.room[node, self.layout.resources - 1] = self.shared_gpus.widest(node)

    def link(self, job: int) -> None:
        for seat in range(self.offset[job], self.offset[job + 1]):
            before = -1
            after = self.first_seat[self.assigned[seat]]
            while after >= 0 and self.running.key[self.holder[after]] < self.running.key[job]:
                before = after
                after = self.next_seat[after]
            self.holder[seat] = job
            self.next_seat[seat] = after
            if before < 0:
                self.first_seat[self.assigned[seat]] = seat
            else:
                self.next_seat[before] = seat

    def unlink(self, job: int) -> None:
        for seat in range(self.offset[job], self.offset[job + 1]):
            before = self.first_seat[self.assigned[seat]]
            if before == seat:
                self.first_seat[self.assigned[seat]] = self.next_seat[seat]
                continue
            while self.next_seat[before] != seat:
                before = self.next_seat[before]
            self.next_seat[before] = self.next_seat[seat]

    def pause(self, job: int, sign: int) -> None:
        """Suspend (sign 1) or resume (sign -1) the job."""
        for nth in range(self.layout.width[self.shape[job]]):
            node = self.assigned[self.offset[job] + nth]
            for resource in range(self.layout.resources):
                self.paused[node, resource] += sign * self.layout.held(self.shape[job], resource, nth)

    def can_resume(self, job: int) -> bool:
        for nth in range(self.layout.width[self.shape[job]]):
            node = self.assigned[self.offset[job] + nth]
            for resource in range(self.layout.resources):
                held = self.layout.held(self.shape[job], resource, nth)
                if self.lent[resource] and self.room[node, resource] + self.paused[node, resource] < held:
                    return False
        return True
