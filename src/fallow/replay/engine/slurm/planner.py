"""Where and when backfill reserves nodes for a job. Slurm's search is not exact, and its misses leave the gaps that
later jobs fill, so this follows it step by step.
"""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.heap import Heap
from fallow.replay.engine.slurm.bookings import Bookings
from fallow.replay.engine.slurm.occupancy import Occupancy
from fallow.replay.engine.slurm.selection import Selector
from fallow.slurm.scheduling import Scheduling

if TYPE_CHECKING:
    INT64_MAX: int
    FIRST_BATCH_S: int
    BOOKED: int
    MISSED: int
    HOPELESS: int


class Planner:
    """With no new event, the same plan results until `stands_until`. `modern` is the search of Slurm 24.11 and later.

    While a job is being booked, `row` is its row of the occupancy's `ready`, and `width` its number of nodes.
    """

    def __init__(self, occupancy: Occupancy, selector: Selector, settings: Scheduling, modern: bool) -> None:
        self.occupancy = occupancy
        self.selector = selector
        self.nodes = self.occupancy.layout.nodes
        most = min(settings.bf_max_job_test, settings.bf_window_s // settings.bf_resolution_s)
        self.bookings = Bookings(self.nodes, min(most, self.occupancy.shape.shape[0]) + 2)
        self.heap = Heap(self.nodes)
        self.modern = modern
        self.busy_first = settings.bf_busy_nodes
        self.batch_step = settings.bf_window_linear_s
        self.resolution = settings.bf_resolution_s
        self.window = settings.bf_window_s
        self.now = 0
        self.window_end = 0
        self.stands_until = INT64_MAX
        self.row = 0
        self.width = 0
        self.offers = np.zeros(self.nodes, np.int64)
        self.unbooked = np.zeros(self.nodes, np.uint8)

    def begin(self, now: int, window_end: int) -> None:
        self.now = now
        self.window_end = window_end
        self.stands_until = INT64_MAX
        for node in range(self.nodes):
            self.bookings.count[node] = 0

    def book(self, shape: int, length: int) -> int:
        """Try from now, then from each time at which a booking ends."""
        self.row = self.occupancy.forecast(shape)
        self.width = self.occupancy.layout.width[shape]
        earliest = self._earliest(max(0, length - self.resolution))
        if not self._in_window(earliest):
            return HOPELESS
        since = self.now
        while self._in_window(since):
            until = self._next_try(since, length)
            start = self._will_run(shape, since, until, length) if until >= earliest else INT64_MAX
            if start > until or start == INT64_MAX:
                since = until
                continue
            if not self._in_window(start):
                break
            begin = start - start % self.resolution
            end = start + length + (self.resolution - 1) * self.modern
            end = max(end - end % self.resolution, begin + self.resolution)
            clash = False
            for nth in range(self.width):
                clash |= self.bookings.earliest(self.selector.chosen[nth], begin, end - begin - 1) > begin
            if not clash:
                for nth in range(self.width):
                    self.bookings.add(self.selector.chosen[nth], begin, end)
                return BOOKED
            since = start
        return MISSED

    def _in_window(self, moment: int) -> bool:
        if self.window_end <= moment < INT64_MAX:
            self.stands_until = min(self.stands_until, moment - self.window)
        return bool(moment < self.window_end)

    def _widest(self) -> int:
        """The time by which `width` of the times in the heap have come."""
        if self.heap.count < self.width:
            return INT64_MAX
        for _ in range(self.width - 1):
            self.heap.pop()
        latest: int = self.heap.items[0]
        return latest

    def _earliest(self, length: int) -> int:
        """The first slot that an exact search would find. No try that ends before it can succeed."""
        for node in range(self.nodes):
            self.offers[node] = -1
        start = self.now
        while True:
            self.heap.count = 0
            for node in range(self.nodes):
                ready = self.occupancy.ready[self.row, node]
                if ready < INT64_MAX:
                    if self.offers[node] < start:
                        self.offers[node] = self.bookings.earliest(node, max(start, ready), length)
                    self.heap.push(self.offers[node])
            latest = self._widest()
            if latest == start or latest >= self.window_end or self.width == 1:
                return latest
            start = latest

    def _next_try(self, since: int, length: int) -> int:
        """When a node next comes free. Slurm sees that only up to the second change in the plan past the job's end."""
        freed = INT64_MAX
        for node in range(self.nodes):
            if self.occupancy.ready[self.row, node] < INT64_MAX:
                freed = min(freed, self.bookings.first_end_after(node, since))
        if freed <= since + length and since > self.now:
            return freed if self._in_window(freed) else INT64_MAX
        change = self.bookings.first_change_after(since + length)
        if since == self.now and change < INT64_MAX:
            self.stands_until = min(self.stands_until, change - length)
        if freed > change:
            change = self.bookings.first_change_after(change)
        if freed > change:
            freed = self.bookings.first_change_after(change) if self.modern else INT64_MAX
        return freed if self._in_window(freed) else INT64_MAX

    def _will_run(self, shape: int, since: int, until: int, length: int) -> int:
        """When the nodes that are unbooked from `since` on have room. Leaves the choice of them in the selector."""
        self.heap.count = 0
        for node in range(self.nodes):
            ready = self.occupancy.ready[self.row, node]
            self.unbooked[node] = ready < INT64_MAX and self.bookings.earliest(node, since, length) == since
            if self.unbooked[node]:
                self.heap.push(ready)
        needed = self._widest()
        if needed > until or needed == INT64_MAX:
            return INT64_MAX
        gone = since - 1 if self.modern and since > self.now else 0
        moment = gone if needed <= gone else self._end_of_batch(gone, needed, until if self.modern else INT64_MAX)
        self.selector.begin(shape)
        for node in range(self.nodes):
            if self.unbooked[node] and self.occupancy.ready[self.row, node] <= moment:
                self.selector.offer(node, self.occupancy.room_at(node, self.selector.cpus, moment))
        if self.busy_first and needed > gone:
            self._choose_busy()
        else:
            self.selector.choose(self.width)
        return max(moment, since)

    def _end_of_batch(self, gone: int, needed: int, until: int) -> int:
        """Slurm takes running jobs away in batches that double in length, and tests for room only after each."""
        base = 0
        batch = FIRST_BATCH_S
        last = 0
        for at in range(self.occupancy.running.head, self.occupancy.running.tail):
            job = self.occupancy.running.jobs[at]
            end = self.occupancy.running.key[job]
            if end > until:
                break
            if end <= gone or not self._is_on_unbooked(job):
                continue
            last = end
            if not base:
                base = end - end % FIRST_BATCH_S + FIRST_BATCH_S
            if at + 1 < self.occupancy.running.tail:
                following = self.occupancy.running.key[self.occupancy.running.jobs[at + 1]]
                if following > base + batch and last >= needed:
                    break
                if self.batch_step and following > base + batch:
                    batch += (following - base - batch + self.batch_step - 1) // self.batch_step * self.batch_step
                while following > base + batch:
                    batch *= 2
        return last

    def _is_on_unbooked(self, job: int) -> bool:
        for seat in range(self.occupancy.offset[job], self.occupancy.offset[job + 1]):
            if self.unbooked[self.occupancy.assigned[seat]]:
                return True
        return False

    def _choose_busy(self) -> None:
        """bf_busy_nodes: nodes in use come first, so that idle ones stay open to backfill."""
        picked = 0
        for idle in range(2):
            for at in range(self.selector.count):
                if picked < self.width and (self.occupancy.first[self.selector.nodes[at]] < 0) == idle:
                    self.selector.chosen[picked] = self.selector.nodes[at]
                    picked += 1
