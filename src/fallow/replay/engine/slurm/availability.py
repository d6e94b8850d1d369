"""When each node will have room, if running jobs end as planned. Only backfill's window is looked at."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.slurm.free_nodes import FreeNodes
from fallow.replay.engine.slurm.occupancy import Occupancy
from fallow.replay.engine.slurm.ranking import Ranking

if TYPE_CHECKING:
    INT64_MAX: int
    REMEMBERED_SHAPES: int


class Availability:
    """Each node's free room over time, as a list of steps linked by `following`.

    A node has `room[step]` from `time[step]` on, when job `leaver[step]` ends. Its first step has the node's number and
    time 0. `beyond` is the first planned end after the window. Clear `drawn` when a job starts or a cycle begins.
    """

    def __init__(self, occupancy: Occupancy, running: Ranking) -> None:
        self.occupancy = occupancy
        self.layout = self.occupancy.layout
        self.running = running
        self.drawn = False
        self.beyond = INT64_MAX
        steps = self.layout.nodes + self._most_seats()
        self.following, self.leaver = np.zeros((2, steps), np.int32)
        self.time = np.zeros(steps, np.int64)
        self.room = np.zeros((steps, self.layout.resources), np.int64)
        self.last = np.zeros(self.layout.nodes, np.int32)
        self.late_room = np.array(self.layout.capacity)
        self.free_nodes = FreeNodes(self.layout, np.asarray(self.late_room), np.asarray(self.occupancy.down))
        self.remembered, self.count = np.zeros((2, REMEMBERED_SHAPES), np.int32)
        self.nodes = np.zeros((REMEMBERED_SHAPES, self.layout.nodes), np.int32)
        self.ready = np.zeros((REMEMBERED_SHAPES, self.layout.nodes), np.int64)

    def _most_seats(self) -> int:
        """The most (job, node) pairs that can run at once. With shared GPUs, ignore the first and last resource."""
        least = (np.asarray(self.layout.demand) // np.asarray(self.layout.width)[:, None]).min(axis=0)
        limiting = least > 0
        if self.occupancy.shared_gpus is not None:
            limiting[[0, len(limiting) - 1]] = False
        fitting = (np.asarray(self.layout.capacity)[:, limiting] // least[limiting]).sum(axis=0, dtype=np.float64)
        return int(fitting.min(initial=len(self.occupancy.assigned)))

    def forecast(self, shape: int, window_end: int) -> int:
        """Return a row: its first `count` `nodes` fit the shape within the window, from time `ready` (0 for now)."""
        if not self.drawn:
            self._draw(window_end)
        row = shape % REMEMBERED_SHAPES
        if self.remembered[row] != shape:
            self.remembered[row] = shape
            self.count[row] = self.free_nodes.find_hosts(shape)
            for at in range(self.count[row]):
                self.nodes[row, at] = self.free_nodes.hosts[at]
                self.ready[row, at] = self._ready(self.free_nodes.hosts[at], shape)
        return row

    def room_at(self, node: int, resource: int, moment: int) -> int:
        step = node
        while step != self.last[node] and self.time[self.following[step]] <= moment:
            step = self.following[step]
        room: int = self.room[step, resource]
        return room

    def _draw(self, window_end: int) -> None:
        self.drawn = True
        for row in range(REMEMBERED_SHAPES):
            self.remembered[row] = -1
        for node in range(self.layout.nodes):
            self.last[node] = node
            for resource in range(self.layout.resources):
                self.room[node, resource] = self.occupancy.room[node, resource]
        step = self.layout.nodes
        self.beyond = INT64_MAX
        for at in range(self.running.head, self.running.tail):
            job = self.running.jobs[at]
            if self.running.key[job] >= window_end:
                self.beyond = self.running.key[job]
                break
            for nth in range(self.layout.width[self.occupancy.shape[job]]):
                self._add_step(step, job, nth)
                step += 1
        for node in range(self.layout.nodes):
            if self.last[node] != node:
                self._count_gpus(node)
            for resource in range(self.layout.resources):
                self.late_room[node, resource] = self.room[self.last[node], resource]
        self.free_nodes.relist()

    def _add_step(self, step: int, job: int, nth: int) -> None:
        node = self.occupancy.assigned[self.occupancy.offset[job] + nth]
        before = self.last[node]
        self.following[before] = step
        self.last[node] = step
        self.leaver[step] = job
        self.time[step] = self.running.key[job]
        for resource in range(self.layout.resources):
            freed = self.layout.held(self.occupancy.shape[job], resource, nth)
            self.room[step, resource] = self.room[before, resource] + freed

    def _count_gpus(self, node: int) -> None:
        """Recompute the node's steps GPU by GPU, because free slots on different GPUs do not add up."""
        if self.occupancy.shared_gpus is None or not self.occupancy.shared_gpus.count[node]:
            return
        copy = self.occupancy.shared_gpus.look_ahead(node)
        step = node
        while step != self.last[node]:
            step = self.following[step]
            self.occupancy.shared_gpus.unseat(self.leaver[step], copy)
            self.room[step, 0] = self.occupancy.shared_gpus.unused(copy)
            self.room[step, self.layout.resources - 1] = self.occupancy.shared_gpus.widest(copy)

    def _ready(self, node: int, shape: int) -> int:
        """When the node first has room for the shape. Its last step must have room."""
        step = node
        while step != self.last[node]:
            fits = True
            for resource in range(self.layout.resources):
                fits &= self.room[step, resource] >= self.layout.share[shape, resource]
            if fits:
                break
            step = self.following[step]
        time: int = self.time[step]
        return time
