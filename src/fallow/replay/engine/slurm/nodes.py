"""Real nodes. A job shares a node with others, but a booking or a reservation takes all of it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import cython
import numpy as np

from fallow.replay.engine.common.heap import Heap
from fallow.replay.engine.common.layout import Layout
from fallow.replay.engine.slurm.availability import Availability
from fallow.replay.engine.slurm.candidates import Candidates, as_bits
from fallow.replay.engine.slurm.hardware import Hardware
from fallow.replay.engine.slurm.inputs import Era, Flags, Jobs, Shapes, Windows
from fallow.replay.engine.slurm.occupancy import Occupancy
from fallow.replay.engine.slurm.outlook import Outlook
from fallow.replay.engine.slurm.planner import Planner
from fallow.replay.engine.slurm.preemption import Preemption
from fallow.replay.engine.slurm.reservations import Reservations
from fallow.replay.engine.slurm.selection import Selector
from fallow.replay.engine.slurm.shared_gpus import SharedGpus
from fallow.replay.engine.slurm.victims import Victims

if TYPE_CHECKING:
    INT64_MAX: int
    lowest_bit: Callable[[int], int]
    bit_count: Callable[[int], int]


class Nodes(Hardware):
    """Best fit is judged by the resource numbered `cpus`. A suspended job lends the resources that `lent` marks."""

    def __init__(
        self,
        jobs: Jobs,
        layout: Layout,
        shapes: Shapes,
        windows: Windows,
        preemption: Preemption,
        cpus: int,
        lent: Flags,
        shared_gpus: SharedGpus | None = None,
    ) -> None:
        Hardware.__init__(self, jobs, layout, shapes, shared_gpus)
        self.occupancy = Occupancy(jobs, layout, self.running, lent, shared_gpus)
        self.preemption = preemption
        self.reservations = Reservations(windows, shapes)
        self.outlook = Outlook(self.occupancy, preemption)
        self.heap = Heap(layout.nodes)
        self.shapes = shapes
        self.cpus = cpus

    def configure(self, era: Era) -> None:
        Hardware.configure(self, era)
        self.preemption.configure(era)
        self.candidates = Candidates(self.occupancy, era.allowed)
        self.availability = Availability(self.candidates, self.outlook, self.shapes)
        self.selector = Selector(self.candidates, self.cpus, era)
        self.planner = Planner(self.availability, self.reservations, self.selector, era.settings)
        self.bookings = self.planner.bookings
        self.victims = Victims(self.availability, self.selector, era.settings)
        self.members = as_bits(era.members)
        self.closed = np.zeros(self.candidates.words, np.uint64)

    def move_to(self, now: int) -> bool:
        self.now = now
        is_restless = self.reservations.count + self.preemption.any_by_priority
        if self.reservations.count:
            self.reservations.move_to(now)
        return bool(is_restless > 0)

    def withdraw(self, node: int, amount: int) -> None:
        self.occupancy.down[node] += amount
        self.candidates.update(node)
        self.availability.touch(node)

    def release(self, job: int) -> None:
        self.preemption.forget(job)
        self.occupancy.unlink(job)
        self.running.remove(job)
        self.occupancy.add(job, 1)
        self.touch(job)

    def begin_pass(self) -> None:
        for at in range(self.candidates.words):
            self.closed[at] = 0

    def take(self, job: int) -> bool:
        self._narrow(job, False)
        return self._take_listed(job)

    def blocks(self, job: int, partition: int) -> bool:
        """A job does not if its nodes are reserved, down or closed, unless that leaves too few in the partition."""
        width = self.layout.width[self.shape[job]]
        self._narrow(job, False)
        if self.candidates.size() >= width:
            return True
        for at in range(self.candidates.words):
            width -= bit_count(self.members[partition, at] & self.candidates.up[at] & ~self.closed[at])
        return bool(width > 0)

    def close(self, partition: int) -> None:
        for at in range(self.candidates.words):
            self.closed[at] |= self.members[partition, at]

    def take_planned(self, job: int) -> None:
        self._narrow(job, True)
        self._take_listed(job)

    def plan_stands_until(self) -> int:
        return self.planner.stands_until

    def could_preempt(self, job: int, planned: bool) -> bool:
        """Whether preempting would make room for the job now: in the main loop, or within backfill's plan."""
        self._narrow(job, planned)
        return self.victims.could_make_room(job)

    def seat_chosen(self, job: int) -> None:
        for nth in range(self.layout.width[self.shape[job]]):
            self.occupancy.assigned[self.occupancy.offset[job] + nth] = self.selector.chosen[nth]
        self.running.insert(job, self.now + self.limit[job])
        self.occupancy.link(job)
        self.occupancy.add(job, -1)
        self.touch(job)

    def replan(self, job: int, planned_end: int) -> None:
        self.occupancy.unlink(job)
        self.running.remove(job)
        self.running.insert(job, planned_end)
        self.occupancy.link(job)
        self.touch(job)

    def touch(self, job: int) -> None:
        """Take note that the room on the job's nodes has changed, now or in the plan."""
        self.version += 1
        for seat in range(self.occupancy.offset[job], self.occupancy.offset[job + 1]):
            self.candidates.update(self.occupancy.assigned[seat])
            self.availability.touch(self.occupancy.assigned[seat])

    def _narrow(self, job: int, planned: bool) -> None:
        """Leave as candidates the job's nodes that are not reserved, and not booked or else not closed."""
        self.candidates.begin(self.shape[job])
        if self.reservations.count:
            self.reservations.keep_out(self.candidates, self.shape[job], self.now, self.limit[job])
        if not planned:
            self.candidates.drop(cython.address(self.closed[0]))
            return
        end = self.now + self._planned_length(job)
        for at in range(self.candidates.words):
            word = self.candidates.bits[at] & self.bookings.bits[at]
            while word:
                if self.bookings.begins[0, at << 6 | lowest_bit(word)] <= end:
                    self.candidates.bits[at] ^= word & ~(word - 1)
                word &= word - 1

    def _take_listed(self, job: int) -> bool:
        shape = self.shape[job]
        self.candidates.keep_roomy(shape)
        if self.candidates.list_fitting(shape, self.layout.nodes) < self.layout.width[shape]:
            return False
        self.selector.offer_listed(shape)
        self.selector.choose(self.layout.width[shape])
        self.seat_chosen(job)
        return True

    def _begin_plan(self) -> bool:
        self.planner.begin(self.now, self.window_end)
        return True

    def _longest_now(self, shape: int) -> int:
        """The longest run that could start now: the shortest of the `width` longest gaps before a node's booking."""
        self.candidates.begin(shape)
        self.candidates.keep_roomy(shape)
        self.candidates.drop(cython.address(self.bookings.bits[0]))
        lacking = self.layout.width[shape] - self.candidates.list_fitting(shape, self.layout.width[shape])
        if not lacking:
            return INT64_MAX
        self.candidates.begin(shape)
        self.candidates.keep_roomy(shape)
        self.heap.count = 0
        for at in range(self.candidates.list_fitting(shape, self.layout.nodes)):
            node = self.candidates.nodes[at]
            gap = self.bookings.begins[0, node] - self.now - 1
            if self.bookings.count[node] and (self.heap.count < lacking or gap > self.heap.items[0]):
                if self.heap.count == lacking:
                    self.heap.pop()
                self.heap.push(gap)
        longest: int = self.heap.items[0] if self.heap.count == lacking else 0
        return longest

    def _avoids_reservations(self, job: int) -> bool:
        if not self.reservations.count:
            return True
        shape = self.shape[job]
        self._narrow(job, True)
        self.candidates.keep_roomy(shape)
        return bool(self.candidates.list_fitting(shape, self.layout.width[shape]) == self.layout.width[shape])

    def _book(self, job: int) -> int:
        return self.planner.book(job, self.limit[job])
