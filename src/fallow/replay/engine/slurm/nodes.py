"""Real nodes. A job shares a node with others, but a reservation takes all of it."""

import numpy as np

from fallow.replay.engine.common.heap import Heap
from fallow.replay.engine.common.layout import Layout
from fallow.replay.engine.slurm.availability import Availability
from fallow.replay.engine.slurm.free_nodes import FreeNodes
from fallow.replay.engine.slurm.hardware import Hardware
from fallow.replay.engine.slurm.inputs import Flags, Jobs
from fallow.replay.engine.slurm.occupancy import Occupancy
from fallow.replay.engine.slurm.planner import ReservationPlanner
from fallow.replay.engine.slurm.selection import Selector
from fallow.replay.engine.slurm.shared_gpus import SharedGpus
from fallow.slurm.scheduling import Scheduling


class Nodes(Hardware):
    """`members[partition, node]` is set for a partition's nodes. Best fit is judged by the resource numbered `cpus`."""

    def __init__(
        self,
        jobs: Jobs,
        layout: Layout,
        settings: Scheduling,
        members: Flags,
        cpus: int,
        modern: bool,
        shared_gpus: SharedGpus | None = None,
    ) -> None:
        Hardware.__init__(self, jobs, layout, settings, shared_gpus)
        self.occupancy = Occupancy(jobs, layout, shared_gpus)
        self.availability = Availability(self.occupancy, self.running)
        self.selector = Selector(layout, cpus, settings.least_loaded)
        self.planner = ReservationPlanner(self.availability, self.selector, settings, modern)
        self.bookings = self.planner.bookings
        self.heap = Heap(layout.nodes)
        self.members = members
        self.free_nodes = FreeNodes(layout, np.asarray(self.occupancy.room), np.asarray(self.occupancy.down))
        self.free_nodes_listed = False
        self.pass_number = 0
        self.any_closed = False
        self.closed_in = np.zeros(layout.nodes, np.int64)
        # A refused shape stays refused until something is freed.
        self.freeings = 1
        self.refused_after = np.zeros(layout.width.shape[0], np.int64)

    def withdraw(self, node: int, amount: int) -> None:
        self.occupancy.down[node] += amount
        self._freed()

    def release(self, job: int) -> None:
        self.occupancy.add(job, 1)
        self._freed()

    def begin_pass(self) -> None:
        self.pass_number += 1
        self.any_closed = False

    def take(self, job: int) -> bool:
        shape = self.shape[job]
        if self.refused_after[shape] == self.freeings:
            return False
        self._list_free_nodes()
        self.selector.begin(shape)
        for at in range(self.free_nodes.find_hosts(shape)):
            node = self.free_nodes.hosts[at]
            if self.closed_in[node] != self.pass_number:
                self.selector.offer(node, self.occupancy.room[node, self.selector.cpus])
        if self.selector.count < self.layout.width[shape]:
            self.refused_after[shape] = 0 if self.any_closed else self.freeings
            return False
        self._seat(job)
        return True

    def close(self, partition: int) -> None:
        self.any_closed = True
        self._list_free_nodes()
        for at in range(self.free_nodes.count[0]):
            if self.members[partition, self.free_nodes.listed[0, at]]:
                self.closed_in[self.free_nodes.listed[0, at]] = self.pass_number

    def take_planned(self, job: int, planned_end: int) -> None:
        self.version += 1
        self.selector.begin(self.shape[job])
        for at in range(self.free_nodes.find_hosts(self.shape[job])):
            node = self.free_nodes.hosts[at]
            if self.bookings.first_begin(node) - self.now > self.limit[job]:
                self.selector.offer(node, self.occupancy.room[node, self.selector.cpus])
        self._seat(job)

    def plan_stands_until(self) -> int:
        return self.planner.stands_until

    def _freed(self) -> None:
        self.freeings += 1
        self.free_nodes_listed = False

    def _list_free_nodes(self) -> None:
        if not self.free_nodes_listed:
            self.free_nodes_listed = True
            self.free_nodes.relist()

    def _seat(self, job: int) -> None:
        width = self.layout.width[self.shape[job]]
        self.selector.choose(width)
        for nth in range(width):
            self.occupancy.assigned[self.occupancy.offset[job] + nth] = self.selector.chosen[nth]
        self.occupancy.add(job, -1)
        self.availability.drawn = False

    def _begin_plan(self) -> bool:
        self.free_nodes_listed = False
        self._list_free_nodes()
        self.planner.begin(self.now, self.window_end)
        return bool(self.free_nodes.count[0] > 0)

    def _longest_now(self, shape: int) -> int:
        """The longest run that could start now: the shortest of the `width` longest gaps before a node's booking."""
        width = self.layout.width[shape]
        self.heap.count = 0
        for at in range(self.free_nodes.find_hosts(shape)):
            gap = self.bookings.first_begin(self.free_nodes.hosts[at]) - self.now - 1
            if self.heap.count == width and gap > self.heap.items[0]:
                self.heap.pop()
            if self.heap.count < width:
                self.heap.push(gap)
        longest: int = self.heap.items[0] if self.heap.count == width else 0
        return longest

    def _book(self, shape: int, length: int) -> int:
        return self.planner.book(shape, length)
