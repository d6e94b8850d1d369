"""What one node would have free for a waiting job, once its victims are gone and other jobs have ended as planned."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.slurm.occupancy import Occupancy
from fallow.replay.engine.slurm.preemption import Preemption

if TYPE_CHECKING:
    INT64_MAX: int
    NEVER: int
    OFF: int
    SUSPEND: int


class Outlook:
    """Callers `focus` on a job first. `room` is a copy of one node's, and `copy` its row of shared GPUs, or -1."""

    def __init__(self, occupancy: Occupancy, preemption: Preemption) -> None:
        self.occupancy = occupancy
        self.layout = self.occupancy.layout
        self.shared_gpus = self.occupancy.shared_gpus
        self.preemption = preemption
        self.room = np.zeros(self.layout.resources, np.int64)
        self.picked = np.zeros(self.occupancy.shape.shape[0], np.uint8)

    def focus(self, job: int) -> None:
        self.job = job
        self.shape = self.occupancy.shape[job]
        self.preempts = self.preemption.any and self.preemption.right_of(job) != NEVER

    def is_gone(self, other: int) -> bool:
        """Whether the job would end this running one."""
        return self.preemption.takes(self.job, other) not in (OFF, SUSPEND)

    def ready(self, node: int, resource: int, amount: int) -> int:
        """When the node first has `amount` of `resource`, or with resource -1 all that the job needs. 0 is now."""
        self._begin(node, False)
        time = 0
        seat = self.occupancy.first_seat[node]
        while not self._fits(resource, amount):
            if seat < 0:
                return INT64_MAX
            time = self.occupancy.running.key[self.occupancy.holder[seat]]
            self._leave(seat)
            seat = self.occupancy.next_seat[seat]
        return time

    def room_at(self, node: int, resource: int, moment: int) -> int:
        self._begin(node, False)
        seat = self.occupancy.first_seat[node]
        while seat >= 0 and self.occupancy.running.key[self.occupancy.holder[seat]] <= moment:
            self._leave(seat)
            seat = self.occupancy.next_seat[seat]
        room: int = self.room[resource]
        return room

    def fits_without_picked(self, node: int) -> bool:
        """Whether the job fits now if only the `picked` victims go. Leaves what is then free in `room`."""
        self._begin(node, True)
        return self._fits(-1, 0)

    def _fits(self, resource: int, amount: int) -> bool:
        if resource >= 0:
            return bool(self.room[resource] >= amount)
        for each in range(self.layout.resources):
            if self.room[each] < self.layout.share[self.shape, each]:
                return False
        return True

    def _begin(self, node: int, only_picked: bool) -> None:
        for resource in range(self.layout.resources):
            self.room[resource] = self.occupancy.room[node, resource]
        self.copy = -1
        if self.shared_gpus is not None and self.shared_gpus.count[node]:
            self.copy = self.shared_gpus.look_ahead(node)
        seat = self.occupancy.first_seat[node]
        while self.preempts and seat >= 0:
            mode = self.preemption.takes(self.job, self.occupancy.holder[seat])
            if mode != OFF and (self.picked[self.occupancy.holder[seat]] or not only_picked):
                self._free(seat, True, mode != SUSPEND)
            seat = self.occupancy.next_seat[seat]

    def _leave(self, seat: int) -> None:
        mode = self.preemption.takes(self.job, self.occupancy.holder[seat]) if self.preempts else OFF
        if mode in (OFF, SUSPEND):
            self._free(seat, mode == OFF, True)

    def _free(self, seat: int, lent: bool, kept: bool) -> None:
        """Free the resources that a suspended job lends, those that it keeps, or both."""
        job = self.occupancy.holder[seat]
        shape = self.occupancy.shape[job]
        for resource in range(self.layout.resources):
            if lent if self.occupancy.lent[resource] else kept:
                if self.layout.width[shape] == 1:
                    self.room[resource] += self.layout.share[shape, resource]
                else:
                    self.room[resource] += self.layout.held(shape, resource, seat - self.occupancy.offset[job])
        # Free slots on different GPUs do not add up, so they are counted GPU by GPU.
        if kept and self.shared_gpus is not None and self.copy >= 0:
            self.shared_gpus.unseat(job, self.copy)
            self.room[0] = self.shared_gpus.unused(self.copy)
            self.room[self.layout.resources - 1] = self.shared_gpus.widest(self.copy)
