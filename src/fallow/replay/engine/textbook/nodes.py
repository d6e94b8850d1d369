"""A machine of nodes: a job fits only where each of its nodes has room for its share of everything."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.common.heap import Heap
from fallow.replay.engine.common.layout import Layout
from fallow.replay.engine.textbook.joblist import JobList
from fallow.replay.engine.textbook.jobs import JobArrays
from fallow.replay.engine.textbook.machine import Machine
from fallow.replay.engine.textbook.placement import Placement

if TYPE_CHECKING:
    NOW: int
    THEN: int


class NodeMachine(Machine):
    """`room[NOW]` is what is free on each node, and `room[THEN]` what will be when the reserved job is due.

    The reservation names no nodes. It keeps enough of them able to host the job, and `spare` counts the surplus.
    """

    def __init__(self, jobs: JobArrays, layout: Layout, placement: Placement) -> None:
        Machine.__init__(self, jobs, layout, placement)
        self.room = np.stack([layout.capacity, layout.capacity])
        # A refused shape stays refused until something is released or reserved, which starts a new epoch.
        self.epoch = 1
        self.refused_at = np.zeros((2, layout.width.shape[0]), np.int64)
        self.reserved_shape = 0
        self.spare = 0
        self.choices = Heap(layout.nodes)

    def take(self, job: int) -> bool:
        if not self._choose(job, NOW):
            return False
        self.take_assigned(job)
        return True

    def take_beside_reservation(self, job: int) -> bool:
        if not self._choose(job, THEN):
            return False
        self.take_assigned(job)
        self._add_then(job, -1)
        return True

    def take_assigned(self, job: int) -> None:
        self.free -= self.jobs.size[job]
        self._add(NOW, job, -1)

    def release(self, job: int) -> None:
        self.free += self.jobs.size[job]
        self._add(NOW, job, 1)
        self.epoch += 1

    def reserve(self, job: int, running: JobList) -> int:
        self.epoch += 1
        shape = self.jobs.shape[job]
        self.reserved_shape = shape
        self.extra = self.free - self.jobs.size[job]
        self.spare = -self.layout.width[shape]
        for node in range(self.layout.nodes):
            for resource in range(self.layout.resources):
                self.room[THEN, node, resource] = self.room[NOW, node, resource]
            self.spare += self._hosts(THEN, node, shape)
        running.rewind()
        ending = running.next()
        shadow: int = running.key[ending]
        while ending >= 0 and (self.spare < 0 or running.key[ending] == shadow):
            shadow = running.key[ending]
            self._add_then(ending, 1)
            ending = running.next()
        return shadow

    def _choose(self, job: int, when: int) -> bool:
        """Write the job's nodes to `assigned`, if it fits. With THEN, it must leave room for the reservation."""
        shape = self.jobs.shape[job]
        if self.jobs.size[job] > self.free or self.refused_at[when, shape] == self.epoch:
            return False
        width = self.layout.width[shape]
        self.choices.count = 0
        harmless = 0
        unbeatable = 0
        for node in range(self.layout.nodes):
            if self._hosts(NOW, node, shape):
                costly = when == THEN and self._spoils_reservation(node, shape)
                score = self.placement.score(node, self.room[NOW, node, 0] - self.layout.share[shape, 0])
                self.choices.push(costly << 62 | score << 24 | node)
                harmless += not costly
                unbeatable += not costly and score == 0
                if unbeatable == width:
                    break
        if self.choices.count < width or (when == THEN and width - harmless > self.spare):
            self.refused_at[when, shape] = self.epoch
            return False
        for at in range(self.offset[job], self.offset[job + 1]):
            self.assigned[at] = self.choices.pop() & 0xFFFFFF
        return True

    def _hosts(self, when: int, node: int, shape: int) -> bool:
        for resource in range(self.layout.resources):
            if self.room[when, node, resource] < self.layout.share[shape, resource]:
                return False
        return bool(self.layout.allowed[self.layout.group[shape], node])

    def _spoils_reservation(self, node: int, shape: int) -> bool:
        if self._hosts(THEN, node, self.reserved_shape):
            for resource in range(self.layout.resources):
                left = self.room[THEN, node, resource] - self.layout.share[shape, resource]
                if left < self.layout.share[self.reserved_shape, resource]:
                    return True
        return False

    def _add(self, when: int, job: int, sign: int) -> None:
        shape = self.jobs.shape[job]
        for nth in range(self.layout.width[shape]):
            node = self.assigned[self.offset[job] + nth]
            for resource in range(self.layout.resources):
                self.room[when, node, resource] += sign * self.layout.held(shape, resource, nth)

    def _add_then(self, job: int, sign: int) -> None:
        for at in range(self.offset[job], self.offset[job + 1]):
            self.spare -= self._hosts(THEN, self.assigned[at], self.reserved_shape)
        self._add(THEN, job, sign)
        for at in range(self.offset[job], self.offset[job + 1]):
            self.spare += self._hosts(THEN, self.assigned[at], self.reserved_shape)
        self.extra += sign * self.jobs.size[job]
