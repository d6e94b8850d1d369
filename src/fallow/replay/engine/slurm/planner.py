"""Where and when backfill books nodes for a job. Slurm's search is not exact, and its misses leave the gaps that later
jobs fill, so this gives the same result as its steps.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import cython
import numpy as np

from fallow.replay.engine.common.heap import Heap
from fallow.replay.engine.slurm.availability import Availability
from fallow.replay.engine.slurm.bookings import Bookings
from fallow.replay.engine.slurm.reservations import Reservations
from fallow.replay.engine.slurm.selection import Selector
from fallow.slurm.scheduling import Scheduling

if TYPE_CHECKING:
    INT64_MAX: int
    NODE_BITS: int
    FIRST_BATCH_S: int
    BOOKED: int
    MISSED: int
    HOPELESS: int
    lowest_bit: Callable[[int], int]


class Planner:
    """With no new event, the plan stays the same until `stands_until`. `modern` selects Slurm 24.11's search.

    `shape`, `width`, `length` and `row` (from `Availability.forecast`) describe the job that is being booked. It is
    tried from `since`, and the bookings' edges before `edge` are behind that.
    """

    def __init__(
        self, availability: Availability, reservations: Reservations, selector: Selector, settings: Scheduling
    ) -> None:
        self.availability = availability
        self.occupancy = self.availability.occupancy
        self.candidates = self.availability.candidates
        self.outlook = self.availability.outlook
        self.running = self.occupancy.running
        self.reservations = reservations
        self.selector = selector
        nodes = self.occupancy.layout.nodes
        most = min(settings.bf_max_job_test, settings.bf_window_s // settings.bf_resolution_s)
        self.bookings = Bookings(nodes, min(most, self.occupancy.shape.shape[0]) + 2)
        self.heap = Heap(nodes)
        self.modern = settings.modern_backfill
        self.busy_first = settings.bf_busy_nodes
        self.batch_step = settings.bf_window_linear_s
        self.resolution = settings.bf_resolution_s
        self.window = settings.bf_window_s
        self.offered = np.zeros(self.candidates.words, np.uint64)

    def begin(self, now: int, window_end: int) -> None:
        self.now = now
        self.window_end = window_end
        self.stands_until = INT64_MAX
        self.bookings.clear(window_end)
        # The plan may change as the window reaches the next end.
        beyond = self.running.first_from(window_end)
        if beyond < self.running.tail:
            self._in_window(self.running.key[self.running.jobs[beyond]])

    def book(self, job: int, length: int) -> int:
        """Book nodes for the job, trying from now and then from each time at which a booking or a reservation ends."""
        self.row = self.availability.forecast(job)
        self.shape = self.outlook.shape
        self.width = self.occupancy.layout.width[self.shape]
        self.length = length
        earliest = -1
        self.since = self.now
        self.edge = 0
        self.candidates.begin(self.shape)
        while self._in_window(self.since):
            until = self._next_try()
            if self.reservations.count:
                self.candidates.begin(self.shape)
                freed = self.reservations.keep_out(self.candidates, self.shape, self.since, length)
                if freed < self.window_end:
                    until = min(until, freed + self.resolution - 1 - (freed - 1) % self.resolution)
            if until < INT64_MAX and earliest < 0:
                earliest = self._earliest()
                if earliest >= self.window_end:
                    return HOPELESS
            start = self._will_run(until) if until >= earliest else INT64_MAX
            if start > until or start == INT64_MAX:
                self.since = until
                continue
            if not self._in_window(start):
                break
            begin = start - start % self.resolution
            end = start + length + (self.resolution - 1) * self.modern
            end = max(end - end % self.resolution, begin + self.resolution)
            clash = False
            for nth in range(self.width):
                clash |= self._gap_from(self.selector.chosen[nth], begin, end - begin - 1) > begin
            if not clash:
                for nth in range(self.width):
                    self.bookings.add(self.selector.chosen[nth], begin, end)
                self._in_window(end)
                return BOOKED
            self.since = start if start > self.since else until
        return HOPELESS if earliest < 0 and self._earliest() >= self.window_end else MISSED

    def _in_window(self, moment: int) -> bool:
        if self.window_end <= moment < INT64_MAX:
            self.stands_until = min(self.stands_until, moment - self.window)
        return bool(moment < self.window_end)

    def _gap_from(self, node: int, start: int, length: int) -> int:
        """The first time from `start` on at which the node is unbooked for more than `length`."""
        for at in range(self.bookings.count[node]):
            if self.bookings.begins[at, node] > start + length:
                break
            start = max(start, self.bookings.ends[at, node])
        return start

    def _is_open(self, node: int) -> bool:
        """Whether the node is neither reserved nor booked for the length of this try."""
        if self._gap_from(node, self.since, self.length) != self.since:
            return False
        return bool(self.candidates.bits[node >> 6] >> (node & 63) & 1)

    def _note(self, time: int, worst: int) -> int:
        """Keep the `width` earliest times in the heap, negated. Returns the last of them, or `worst` until then."""
        if self.width == 1:
            return time
        if self.heap.count == self.width:
            self.heap.pop()
        self.heap.push(-time)
        latest: int = -self.heap.items[0] if self.heap.count == self.width else worst
        return latest

    def _earliest(self) -> int:
        """The first slot that an exact search would find. No try that ends before it can succeed."""
        length = max(0, self.length - self.resolution)
        start = self.now
        while True:
            self.heap.count = 0
            worst = self.window_end
            at = 0
            while max(start, self.availability.order[self.row, at] >> NODE_BITS) < worst:
                bound = self.availability.order[self.row, at] >> NODE_BITS
                node = self.availability.order[self.row, at] - (bound << NODE_BITS)
                at += 1
                offer = self._gap_from(node, max(start, bound), length)
                if offer < worst:
                    offer = self._gap_from(node, max(offer, self.availability.ready(node, bound)), length)
                    worst = self._note(offer, worst) if offer < worst else worst
            if worst == start or worst >= self.window_end or self.width == 1:
                return worst
            start = worst

    def _next_try(self) -> int:
        """When a node next comes free. Slurm sees that only up to the second change in the plan past the job's end."""
        freed = INT64_MAX
        while self.edge < self.bookings.edge_count:
            edge = self.bookings.edges[self.edge]
            node = edge >> 1 & ((1 << NODE_BITS) - 1)
            is_own = self.candidates.capable[self.candidates.group[self.shape], node >> 6] >> (node & 63) & 1
            if edge & 1 and is_own and edge >> (NODE_BITS + 1) > self.since:
                freed = edge >> (NODE_BITS + 1)
                break
            self.edge += 1
        if freed <= self.since + self.length and self.since > self.now:
            return freed
        change = self.bookings.first_change_after(self.since + self.length)
        if self.since == self.now and change < INT64_MAX:
            self.stands_until = min(self.stands_until, change - self.length)
        if freed > change:
            change = self.bookings.first_change_after(change)
        if freed > change:
            freed = self.bookings.first_change_after(change) if self.modern else INT64_MAX
        return freed

    def _will_run(self, until: int) -> int:
        """When the nodes that are open from `since` on have room. Leaves the choice of them in the selector."""
        self.heap.count = 0
        never = min(until, self.window_end - 1) + 1
        needed = never
        at = 0
        first = -1
        while self.availability.order[self.row, at] >> NODE_BITS < needed:
            bound = self.availability.order[self.row, at] >> NODE_BITS
            node = self.availability.order[self.row, at] - (bound << NODE_BITS)
            if self._is_open(node):
                first = at if first < 0 else first
                ready = self.availability.ready(node, bound)
                needed = self._note(ready, needed) if ready < needed else needed
            at += 1
        if needed == never:
            return INT64_MAX
        gone = self.since - 1 if self.modern and self.since > self.now else 0
        if needed <= gone:
            self._offer(first, gone)
            self.selector.choose(self.width)
            return self.since
        moment = self._end_of_batch(gone, needed, until if self.modern else INT64_MAX)
        if moment < never:
            self._offer(first, moment)
            if self.busy_first:
                self.selector.choose_busy(self.width)
            else:
                self.selector.choose(self.width)
        return max(moment, self.since, self.now + 1)

    def _offer(self, at: int, moment: int) -> None:
        """Offer the selector the open nodes that have room by `moment`. None is before `at` in the row."""
        while self.availability.order[self.row, at] >> NODE_BITS <= moment:
            bound = self.availability.order[self.row, at] >> NODE_BITS
            node = self.availability.order[self.row, at] - (bound << NODE_BITS)
            if self._is_open(node) and self.availability.ready(node, bound) <= moment:
                self.offered[node >> 6] |= cython.cast(cython.ulonglong, 1) << (node & 63)
            at += 1
        self.selector.begin(self.shape)
        for nth in range(self.candidates.words):
            word = self.offered[nth]
            self.offered[nth] = 0
            while word:
                node = nth << 6 | lowest_bit(word)
                word &= word - 1
                self.selector.offer(node, self.outlook.room_at(node, self.selector.cpus, moment))

    def _end_of_batch(self, gone: int, needed: int, until: int) -> int:
        """Slurm takes running jobs away in batches that double in length, and tests for room only after each."""
        first = self.running.first_from(gone + 1) if gone else self.running.head
        while not self._makes_room(first):
            first += 1
        base = self.running.key[self.running.jobs[first]]
        base += FIRST_BATCH_S - base % FIRST_BATCH_S
        batch = FIRST_BATCH_S
        enough = self._first_end_from(first, needed)
        if first < enough:
            at = enough - 1
            while not self._makes_room(at):
                at -= 1
            following = self.running.key[self.running.jobs[at + 1]]
            if self.batch_step and following > base + batch:
                batch += (following - base - batch + self.batch_step - 1) // self.batch_step * self.batch_step
            while following > base + batch:
                batch *= 2
        stop = self.running.tail if until == INT64_MAX else self._first_end_from(enough, until + 1)
        last = min(stop, max(enough, self._first_end_from(enough, base + batch + 1) - 1))
        at = last
        while at < stop and not self._makes_room(at):
            at += 1
        if at == stop:
            at = last - 1
            while not self._makes_room(at):
                at -= 1
        end: int = self.running.key[self.running.jobs[at]]
        return end

    def _first_end_from(self, at: int, moment: int) -> int:
        """As `running.first_from`, but not before `at`, and faster for a position near that."""
        step = 1
        while at + step <= self.running.tail and self.running.key[self.running.jobs[at + step - 1]] < moment:
            at += step
            step *= 2
        while step > 1:
            step >>= 1
            if at + step <= self.running.tail and self.running.key[self.running.jobs[at + step - 1]] < moment:
                at += step
        return at

    def _makes_room(self, at: int) -> bool:
        """Whether the end of the running job at this position frees anything on an open node."""
        job = self.running.jobs[at]
        for seat in range(self.occupancy.offset[job], self.occupancy.offset[job + 1]):
            if self._is_open(self.occupancy.assigned[seat]):
                return not self.outlook.is_gone(job) if self.outlook.preempts else True
        return False
