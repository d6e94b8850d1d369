"""What runs on each node, and when the plan expects it to end."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.machine import Layout
from fallow.replay.engine.slurm.cards import Cards
from fallow.replay.engine.slurm.inputs import Jobs
from fallow.replay.engine.slurm.ranking import Ranking

if TYPE_CHECKING:
    INT64_MAX: int
    REMEMBERED_SHAPES: int


class Occupancy:
    """A job's nodes are `assigned[offset[job]:offset[job + 1]]`, and each of those entries is a seat.

    While `listed`, a node's seats are chained from `first` through `following`, in order of planned end.
    `forecast` lists them, and must be called before the methods that look ahead.
    Where cards are shared, the `room` of the first and last resource is what `cards` makes of the jobs there.
    """

    def __init__(self, jobs: Jobs, layout: Layout, running: Ranking, cards: Cards | None) -> None:
        self.cards = cards
        self.layout = layout
        self.running = running
        self.shape = jobs.shape
        self.room = np.array(layout.capacity)
        self.down = np.zeros(layout.nodes, np.int64)
        widths = np.asarray(layout.width)[jobs.shape]
        self.offset = np.append(0, widths.cumsum(dtype=np.int64))
        self.owner = np.repeat(np.arange(len(widths), dtype=np.int32), widths)
        self.assigned, self.following = np.zeros((2, widths.sum()), np.int32)
        self.listed = False
        self.first = np.zeros(layout.nodes, np.int32)
        self.missing = np.zeros(layout.resources, np.int64)
        self.remembered = np.zeros(REMEMBERED_SHAPES, np.int32)
        self.ready = np.zeros((REMEMBERED_SHAPES, layout.nodes), np.int64)

    def hosts(self, node: int, shape: int) -> bool:
        for resource in range(self.layout.resources):
            if self.room[node, resource] < self.layout.share[shape, resource]:
                return False
        return self.layout.allowed[self.layout.group[shape], node] and not self.down[node]

    def add(self, job: int, sign: int) -> None:
        """Free (sign 1) or fill (sign -1) the job's seats."""
        self.listed = False
        for nth in range(self.layout.width[self.shape[job]]):
            node = self.assigned[self.offset[job] + nth]
            for resource in range(self.layout.resources):
                self.room[node, resource] += sign * self.layout.held(self.shape[job], resource, nth)
            if self.cards is not None and self.cards.count[node]:
                if sign < 0:
                    self.cards.seat(job, node, self.layout.held(self.shape[job], 0, nth))
                else:
                    self.cards.unseat(job, node)
                self.room[node, 0] = self.cards.unused(node)
                self.room[node, self.layout.resources - 1] = self.cards.widest(node)

    def forecast(self, shape: int) -> int:
        """The row of `ready` that says when each node will have room for the shape: 0 if now, INT64_MAX if never."""
        if not self.listed:
            self._list_jobs()
        row = shape % REMEMBERED_SHAPES
        if self.remembered[row] != shape:
            self.remembered[row] = shape
            for node in range(self.layout.nodes):
                self.ready[row, node] = self._ready(node, shape)
        return row

    def room_at(self, node: int, resource: int, moment: int) -> int:
        room: int = self.room[node, resource]
        seat = self.first[node]
        while seat >= 0 and self.running.key[self.owner[seat]] <= moment:
            job = self.owner[seat]
            room += self.layout.held(self.shape[job], resource, seat - self.offset[job])
            seat = self.following[seat]
        return room

    def _list_jobs(self) -> None:
        self.listed = True
        for row in range(REMEMBERED_SHAPES):
            self.remembered[row] = -1
        for node in range(self.layout.nodes):
            self.first[node] = -1
        for at in range(self.running.tail - 1, self.running.head - 1, -1):
            job = self.running.jobs[at]
            for seat in range(self.offset[job], self.offset[job + 1]):
                self.following[seat] = self.first[self.assigned[seat]]
                self.first[self.assigned[seat]] = seat

    def _ready(self, node: int, shape: int) -> int:
        if self.down[node] or not self.layout.allowed[self.layout.group[shape], node]:
            return INT64_MAX
        if self.hosts(node, shape):
            return 0
        for resource in range(self.layout.resources):
            self.missing[resource] = self.layout.share[shape, resource] - self.room[node, resource]
        copy = self.cards.look_ahead(node) if self.cards is not None and self.cards.count[node] else -1
        last = self.layout.resources - 1
        seat = self.first[node]
        while seat >= 0:
            job = self.owner[seat]
            for resource in range(self.layout.resources):
                self.missing[resource] -= self.layout.held(self.shape[job], resource, seat - self.offset[job])
            if self.cards is not None and copy >= 0:
                self.cards.unseat(job, copy)
                self.missing[0] = self.layout.share[shape, 0] - self.cards.unused(copy)
                self.missing[last] = self.layout.share[shape, last] - self.cards.widest(copy)
            lacking = False
            for resource in range(self.layout.resources):
                lacking |= self.missing[resource] > 0
            if not lacking:
                end: int = self.running.key[job]
                return end
            seat = self.following[seat]
        return INT64_MAX
