"""Finds and books future slots for waiting jobs."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.common.heap import Heap
from fallow.replay.engine.textbook.state import EngineState
from fallow.replay.engine.textbook.timelines import Timelines

if TYPE_CHECKING:
    INT64_MAX: int


class SlotPlanner:
    """A booked job is due at `slot[job]`, on the nodes written to the machine's `assigned`.

    An earlier slot can only open on a node that has had something freed since the job last looked. `clock` counts
    those events, and `by_freeing` lists the nodes with the latest first, so most searches skip most nodes.
    """

    def __init__(self, state: EngineState) -> None:
        self.state = state
        self.machine = state.machine
        self.layout = state.machine.layout
        self.timelines = Timelines(self.layout)
        self.slot = np.empty(state.jobs.count, np.int64)
        self.clock = 0
        self.searched_at = np.empty(state.jobs.count, np.int64)
        self.freed_at = np.zeros(self.layout.nodes, np.int64)
        self.by_freeing = np.arange(self.layout.nodes, dtype=np.int32)
        self.held_from = np.full(self.layout.nodes, INT64_MAX, np.int64)
        self.nodes = np.empty(self.layout.nodes, np.int32)
        self.offers = np.empty(self.layout.nodes, np.int64)
        self.best = Heap(self.layout.nodes)

    def book(self, job: int) -> int:
        """Give a job the earliest slot."""
        count = self._list_nodes(job, -1)
        start = self._search(job, count, self.layout.width[self.state.jobs.shape[job]], self.state.now, INT64_MAX)
        self._assign(job, count, start)
        self.add(job, start, start + self.state.estimate[job], -1)
        self.searched_at[job] = self.clock
        return 0

    def bring_forward(self, job: int, after: int) -> int:
        """Move a booked job to the earliest slot from `after` on, if that is earlier than the one it has."""
        old = self.slot[job]
        count = self._list_nodes(job, self.searched_at[job])
        if count and after < old:
            width = self.layout.width[self.state.jobs.shape[job]]
            self._mark_held(job, old)
            start = self._search(job, count, 1, after, old)
            if start < old and width > 1:
                count = self._list_nodes(job, -1)
                start = self._search(job, count, width, start, old)
            self._mark_held(job, INT64_MAX)
            length = self.state.estimate[job]
            if start < old and self.layout.nodes == 1:
                # The job stays on its node, so only the two ends of its booking change.
                self.slot[job] = start
                self.add(job, start, min(old, start + length), -1)
                self.add(job, max(old, start + length), old + length, 1)
            elif start < old:
                self.add(job, old, old + length, 1)
                self._assign(job, count, start)
                self.add(job, start, start + length, -1)
        self.searched_at[job] = self.clock
        return 0

    def add(self, job: int, begin: int, end: int, sign: int) -> int:
        """Book (sign -1) or free (sign 1) the job's nodes over [begin, end)."""
        for at in range(self.machine.offset[job], self.machine.offset[job + 1]):
            node = self.machine.assigned[at]
            self.timelines.forget_before(node, self.state.now)
            self.timelines.add(node, self.state.jobs.shape[job], begin, end, sign)
            if sign > 0 and begin < end:
                self._mark_freed(node)
        return 0

    def _list_nodes(self, job: int, freed_after: int) -> int:
        """Fill `nodes` with those that the job may use and that had room freed after `freed_after`; return how many."""
        group = self.layout.group[self.state.jobs.shape[job]]
        count = 0
        for nth in range(self.layout.nodes):
            node = self.by_freeing[nth]
            if self.freed_at[node] <= freed_after:
                break
            if self.layout.allowed[group, node]:
                self.nodes[count] = node
                count += 1
        return count

    def _search(self, job: int, count: int, width: int, after: int, before: int) -> int:
        """The first start in [after, before) that `width` of the listed nodes offer, else INT64_MAX."""
        shape = self.state.jobs.shape[job]
        length = self.state.estimate[job]
        start = after
        for nth in range(count):
            self.offers[nth] = -1
        while True:
            self.best.count = 0
            for nth in range(count):
                if self.offers[nth] < start:
                    node = self.nodes[nth]
                    self.offers[nth] = self.timelines.earliest(node, shape, length, start, before, self.held_from[node])
                if self.offers[nth] < before:
                    self.best.push(self.offers[nth])
            if self.best.count < width:
                return INT64_MAX
            soonest = self.best.items[0]
            for _ in range(width - 1):
                self.best.pop()
            latest: int = self.best.items[0]
            if latest == soonest:
                return latest
            start = latest

    def _assign(self, job: int, count: int, start: int) -> int:
        shape = self.state.jobs.shape[job]
        self.best.count = 0
        for nth in range(count):
            if self.offers[nth] == start:
                node = self.nodes[nth]
                self.best.push(self.machine.placement.score(node, self.timelines.left(node, shape, start)) << 24 | node)
        for at in range(self.machine.offset[job], self.machine.offset[job + 1]):
            self.machine.assigned[at] = self.best.pop() & 0xFFFFFF
        self.slot[job] = start
        return 0

    def _mark_held(self, job: int, moment: int) -> None:
        for at in range(self.machine.offset[job], self.machine.offset[job + 1]):
            self.held_from[self.machine.assigned[at]] = moment

    def _mark_freed(self, node: int) -> None:
        self.clock += 1
        self.freed_at[node] = self.clock
        carried = node
        for nth in range(self.layout.nodes):
            carried, self.by_freeing[nth] = self.by_freeing[nth], carried
            if carried == node:
                break
