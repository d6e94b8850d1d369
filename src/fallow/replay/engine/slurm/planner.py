"""Where and when backfill reserves nodes for a job. Slurm's search is not exact, and its misses leave the gaps that
later jobs fill, so this follows it step by step.
"""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.common.heap import Heap
from fallow.replay.engine.slurm.availability import Availability
from fallow.replay.engine.slurm.bookings import Bookings
from fallow.replay.engine.slurm.selection import Selector
from fallow.slurm.scheduling import Scheduling

if TYPE_CHECKING:
    INT64_MAX: int
    FIRST_BATCH_S: int
    BOOKED: int
    MISSED: int
    HOPELESS: int


class ReservationPlanner:
    """With no new event, the plan stays the same until `stands_until`. `modern` selects Slurm 24.11's search.

    `shape`, `width` and `row` (from `Availability.forecast`) describe the job that is being booked.
    """

    def __init__(self, availability: Availability, selector: Selector, settings: Scheduling, modern: bool) -> None:
        self.availability = availability
        self.occupancy = self.availability.occupancy
        self.selector = selector
        nodes = self.occupancy.layout.nodes
        most = min(settings.bf_max_job_test, settings.bf_window_s // settings.bf_resolution_s)
        self.bookings = Bookings(nodes, min(most, self.occupancy.shape.shape[0]) + 2)
        self.heap = Heap(nodes)
        self.modern = modern
        self.busy_first = settings.bf_busy_nodes
        self.batch_step = settings.bf_window_linear_s
        self.resolution = settings.bf_resolution_s
        self.window = settings.bf_window_s
        self.now = 0
        self.window_end = 0
        self.stands_until = INT64_MAX
        self.row = 0
        self.shape = 0
        self.width = 0
        self.offers = np.zeros(nodes, np.int64)
        self.unbooked = np.zeros(nodes, np.uint8)

    def begin(self, now: int, window_end: int) -> None:
        self.now = now
        self.window_end = window_end
        self.stands_until = INT64_MAX
        self.bookings.clear()
        # Planned ends may have moved since the last cycle.
        self.availability.drawn = False

    def book(self, shape: int, length: int) -> int:
        """Reserve nodes for the shape, trying from now and then from each time at which a booking ends."""
        self.row = self.availability.forecast(shape, self.window_end)
        self.shape = shape
        self.width = self.occupancy.layout.width[shape]
        # The plan may change as the window reaches the next end.
        self._in_window(self.availability.beyond)
        earliest = self._earliest(max(0, length - self.resolution))
        if not self._in_window(earliest):
            return HOPELESS
        since = self.now
        while self._in_window(since):
            until = self._next_try(since, length)
            start = self._will_run(since, until, length) if until >= earliest else INT64_MAX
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

    def _note(self, time: int) -> None:
        """Add a time to the heap, which keeps the `width` earliest, negated."""
        if self.heap.count == self.width:
            if time >= -self.heap.items[0]:
                return
            self.heap.pop()
        self.heap.push(-time)

    def _widest(self) -> int:
        """The `width`th earliest of the noted times, or INT64_MAX if there are fewer."""
        latest: int = -self.heap.items[0] if self.heap.count == self.width else INT64_MAX
        return latest

    def _earliest(self, length: int) -> int:
        """The first slot that an exact search would find. No try that ends before it can succeed."""
        for at in range(self.availability.count[self.row]):
            self.offers[at] = -1
        start = self.now
        while True:
            self.heap.count = 0
            for at in range(self.availability.count[self.row]):
                if self.offers[at] < start:
                    ready = max(start, self.availability.ready[self.row, at])
                    self.offers[at] = self.bookings.earliest(self.availability.nodes[self.row, at], ready, length)
                self._note(self.offers[at])
            latest = self._widest()
            if latest == start or latest >= self.window_end or self.width == 1:
                return latest
            start = latest

    def _next_try(self, since: int, length: int) -> int:
        """When a node next comes free. Slurm sees that only up to the second change in the plan past the job's end."""
        freed = INT64_MAX
        for at in range(self.bookings.booked):
            end = self.bookings.first_end_after(self.bookings.nodes[at], since)
            if end < freed and self.occupancy.could_host(self.bookings.nodes[at], self.shape):
                freed = end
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

    def _will_run(self, since: int, until: int, length: int) -> int:
        """When the nodes that are unbooked from `since` on have room. Leaves the choice of them in the selector."""
        self.heap.count = 0
        for at in range(self.availability.count[self.row]):
            self.unbooked[at] = self.bookings.earliest(self.availability.nodes[self.row, at], since, length) == since
            if self.unbooked[at]:
                self._note(self.availability.ready[self.row, at])
        needed = self._widest()
        if needed > until or needed == INT64_MAX:
            return INT64_MAX
        gone = since - 1 if self.modern and since > self.now else 0
        moment = gone
        if needed > gone:
            moment = self._end_of_batch(gone, needed, until if self.modern else INT64_MAX, since, length)
        self.selector.begin(self.shape)
        for at in range(self.availability.count[self.row]):
            if self.unbooked[at] and self.availability.ready[self.row, at] <= moment:
                node = self.availability.nodes[self.row, at]
                self.selector.offer(node, self.availability.room_at(node, self.selector.cpus, moment))
        if self.busy_first and needed > gone:
            self._choose_busy()
        else:
            self.selector.choose(self.width)
        return max(moment, since)

    def _end_of_batch(self, gone: int, needed: int, until: int, since: int, length: int) -> int:
        """Slurm takes running jobs away in batches that double in length, and tests for room only after each."""
        base = 0
        batch = FIRST_BATCH_S
        last = 0
        for at in range(self.availability.running.head, self.availability.running.tail):
            job = self.availability.running.jobs[at]
            end = self.availability.running.key[job]
            if end > until:
                break
            if end <= gone or not self._is_on_unbooked(job, since, length):
                continue
            last = end
            if not base:
                base = end - end % FIRST_BATCH_S + FIRST_BATCH_S
            if at + 1 < self.availability.running.tail:
                following = self.availability.running.key[self.availability.running.jobs[at + 1]]
                if following > base + batch and last >= needed:
                    break
                if self.batch_step and following > base + batch:
                    batch += (following - base - batch + self.batch_step - 1) // self.batch_step * self.batch_step
                while following > base + batch:
                    batch *= 2
        return last

    def _is_on_unbooked(self, job: int, since: int, length: int) -> bool:
        for seat in range(self.occupancy.offset[job], self.occupancy.offset[job + 1]):
            node = self.occupancy.assigned[seat]
            if self.occupancy.could_host(node, self.shape) and self.bookings.earliest(node, since, length) == since:
                return True
        return False

    def _choose_busy(self) -> None:
        """bf_busy_nodes: nodes in use come first, so that idle ones stay open to backfill."""
        picked = 0
        for idle in range(2):
            for at in range(self.selector.count):
                if picked < self.width and (self.occupancy.seated[self.selector.nodes[at]] == 0) == idle:
                    self.selector.chosen[picked] = self.selector.nodes[at]
                    picked += 1
