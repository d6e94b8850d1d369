"""Which running jobs a preemptor displaces, as select/cons_tres decides."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.slurm.availability import Availability
from fallow.replay.engine.slurm.selection import Selector
from fallow.slurm.scheduling import Scheduling

if TYPE_CHECKING:
    NODE_BITS: int
    OFF: int


class Victims:
    """Callers narrow the candidates to the nodes that the job may use. `choose` then fills `jobs[:count]`."""

    def __init__(self, availability: Availability, selector: Selector, settings: Scheduling) -> None:
        self.availability = availability
        self.candidates = self.availability.candidates
        self.occupancy = self.availability.occupancy
        self.outlook = self.availability.outlook
        self.preemption = self.outlook.preemption
        self.selector = selector
        self.passes = settings.reorder_count + 2
        self.strict_order = settings.strict_order
        self.count = 0
        self.jobs, self.overlap = np.zeros((2, self.occupancy.shape.shape[0]), np.int32)
        self.fitting, self.is_chosen = np.zeros((2, self.occupancy.layout.nodes), np.uint8)

    def could_make_room(self, job: int) -> bool:
        """Whether the job would fit now if all the jobs that it may preempt were gone."""
        row = self.availability.forecast(job)
        found = 0
        at = 0
        while not self.availability.order[row, at] >> NODE_BITS:
            node = self.availability.order[row, at]
            found += self._is_candidate(node) and self.availability.ready(node, 0) == 0
            if found == self.occupancy.layout.width[self.outlook.shape]:
                return True
            at += 1
        return False

    def choose(self, job: int) -> None:
        """Choose the victims, after `could_make_room`. Leaves the job's nodes in the selector."""
        total = 0
        for at in range(self.preemption.exposed.head, self.preemption.exposed.tail):
            other = self.preemption.exposed.jobs[at]
            if self.preemption.takes(job, other) != OFF and self._seats_on(other, False):
                self.jobs[total] = other
                total += 1
        removed = 0
        for nth in range(self.passes):
            if nth:
                self._reorder(removed)
            removed = self._remove_until_room(self.outlook.shape)
        self.count = 0
        for at in range(removed):
            if self._seats_on(self.jobs[at], True):
                self.jobs[self.count] = self.jobs[at]
                self.count += 1

    def _remove_until_room(self, shape: int) -> int:
        """Take jobs away in order until the shape fits, and choose its nodes. Returns how many were taken."""
        width = self.occupancy.layout.width[shape]
        hosts = self.candidates.list_fitting(shape, width)
        for node in range(self.fitting.shape[0]):
            self.fitting[node] = False
            self.is_chosen[node] = False
        for at in range(hosts):
            self.fitting[self.candidates.nodes[at]] = True
        removed = 0
        while hosts < width:
            other = self.jobs[removed]
            removed += 1
            self.outlook.picked[other] = True
            for seat in range(self.occupancy.offset[other], self.occupancy.offset[other + 1]):
                node = self.occupancy.assigned[seat]
                if not self.fitting[node] and self._is_candidate(node) and self.outlook.fits_without_picked(node):
                    self.fitting[node] = True
                    hosts += 1
        self.selector.begin(shape)
        for node in range(self.fitting.shape[0]):
            if self.fitting[node] and self.outlook.fits_without_picked(node):
                self.selector.offer(node, self.outlook.room[self.selector.cpus])
        self.selector.choose(width)
        for at in range(width):
            self.is_chosen[self.selector.chosen[at]] = True
        for at in range(removed):
            self.outlook.picked[self.jobs[at]] = False
        return removed

    def _reorder(self, removed: int) -> None:
        """Move the job that made room to the front, and sort those before it by their share of the chosen nodes."""
        for at in range(removed):
            other = self.jobs[at]
            overlap = 0 if self.strict_order else self._seats_on(other, True)
            hole = at
            while hole and (at == removed - 1 or self.overlap[hole - 1] < overlap):
                self.jobs[hole] = self.jobs[hole - 1]
                self.overlap[hole] = self.overlap[hole - 1]
                hole -= 1
            self.jobs[hole] = other
            self.overlap[hole] = overlap

    def _seats_on(self, job: int, chosen: bool) -> int:
        """How many of the job's nodes are among the chosen ones, or else among the candidates."""
        found = 0
        for seat in range(self.occupancy.offset[job], self.occupancy.offset[job + 1]):
            node = self.occupancy.assigned[seat]
            if self.is_chosen[node] > 0 if chosen else self._is_candidate(node):
                found += 1
        return found

    def _is_candidate(self, node: int) -> bool:
        return bool(self.candidates.bits[node >> 6] >> (node & 63) & 1)
