"""A sorted list of jobs that stays fast when it is deep."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.common.layout import Int64s

if TYPE_CHECKING:
    PAGE: int
    INT64_MAX: int


class JobList:
    """Jobs in order of (key, index), kept in pages so that a change moves few of them.

    Each page knows its jobs' total size, and lower bounds on their sizes and estimates, so a search skips a page in one
    step. A job's key must not change while it is listed. `head` is the first job, unless the list is empty. There is
    one cursor, and `insert` and `remove` invalidate it.
    """

    def __init__(self, key: Int64s, size: Int64s, estimate: Int64s) -> None:
        self.key = key
        self.size = size
        self.estimate = estimate
        self.count = 0
        self.head = -1
        # The first `pages` entries of `order` are the pages in use. Only a sole page may be empty.
        self.pages = 1
        self.order = np.zeros(1, np.int32)
        self.jobs = np.zeros(PAGE, np.int32)
        self.filled = np.zeros(1, np.int32)
        self.total_size = np.zeros(1, np.int64)
        self.least_size = np.zeros(1, np.int64)
        self.least_estimate = np.zeros(1, np.int64)
        # The same two bounds, over the whole list.
        self.smallest = 0
        self.shortest = 0
        self.at_position = 0
        self.at_slot = 0
        self.reached = 0

    def insert(self, job: int) -> int:
        position = self._position_of(job)
        page = self.order[position]
        base = page * PAGE
        at = base + self.filled[page]
        while at > base and self._precedes(job, self.jobs[at - 1]):
            self.jobs[at] = self.jobs[at - 1]
            at -= 1
        self.jobs[at] = job
        self.count += 1
        self.head = self.jobs[self.order[0] * PAGE]
        size = self.size[job]
        estimate = self.estimate[job]
        self.total_size[page] += size
        self.least_size[page] = min(self.least_size[page], size)
        self.least_estimate[page] = min(self.least_estimate[page], estimate)
        self.smallest = min(self.smallest, size)
        self.shortest = min(self.shortest, estimate)
        self.filled[page] += 1
        return self._split(position) if self.filled[page] == PAGE else 0

    def remove(self, job: int) -> None:
        self._delete(self._position_of(job), job)

    def rewind(self) -> None:
        self.at_position = 0
        self.at_slot = 0

    def next(self) -> int:
        """The job at the cursor, which moves on; -1 at the end."""
        while self.at_position < self.pages:
            page = self.order[self.at_position]
            if self.at_slot < self.filled[page]:
                self.at_slot += 1
                job: int = self.jobs[page * PAGE + self.at_slot - 1]
                return job
            self.at_position += 1
            self.at_slot = 0
        return -1

    def next_within(self, free: int, extra: int, window: int) -> int:
        """The next job whose size is at most `free`, and either at most `extra` or estimated to end in `window`."""
        extra = min(extra, free)
        if self.smallest > (free if self.shortest <= window else extra):
            return -1
        begin = self.at_slot
        for position in range(self.at_position, self.pages):
            page = self.order[position]
            if self.least_size[page] <= (free if self.least_estimate[page] <= window else extra):
                least_size = INT64_MAX
                least_estimate = INT64_MAX
                for slot in range(begin, self.filled[page]):
                    job: int = self.jobs[page * PAGE + slot]
                    size = self.size[job]
                    estimate = self.estimate[job]
                    if size <= extra + (free - extra) * (estimate <= window):
                        self.at_position = position
                        self.at_slot = slot + 1
                        return job
                    least_size = min(least_size, size)
                    least_estimate = min(least_estimate, estimate)
                # Removals leave the bounds loose; a search that finds nothing tightens them.
                if begin == 0:
                    self.least_size[page] = least_size
                    self.least_estimate[page] = least_estimate
            begin = 0
        self._tighten()
        return -1

    def remove_current(self) -> None:
        """Remove the job that the cursor returned last; the cursor stays valid."""
        self.at_slot -= 1
        self._delete(self.at_position, self.jobs[self.order[self.at_position] * PAGE + self.at_slot])

    def key_reaching(self, wanted: int) -> int:
        """The first key at which the running total of sizes reaches `wanted`. The list must hold that much.

        Sets `reached` to the total of all jobs up to that key, ties included.
        """
        total = 0
        position = 0
        while total + self.total_size[self.order[position]] < wanted:
            total += self.total_size[self.order[position]]
            position += 1
        found: int = self.key[0]
        while position < self.pages:
            page = self.order[position]
            for slot in range(self.filled[page]):
                job = self.jobs[page * PAGE + slot]
                if total >= wanted and self.key[job] > found:
                    self.reached = total
                    return found
                found = self.key[job]
                total += self.size[job]
            position += 1
        self.reached = total
        return found

    def _precedes(self, job: int, other: int) -> bool:
        return bool(self.key[job] < self.key[other] + (job < other))

    def _position_of(self, job: int) -> int:
        """The last page that does not start after `job`."""
        if self.pages == 1:
            return 0
        low = 0
        high = self.pages - 1
        while low < high:
            middle = (low + high + 1) >> 1
            if self._precedes(job, self.jobs[self.order[middle] * PAGE]):
                high = middle - 1
            else:
                low = middle
        return low

    def _delete(self, position: int, job: int) -> None:
        page = self.order[position]
        self.total_size[page] -= self.size[job]
        self.filled[page] -= 1
        # Working from the back finds the job and closes its gap in one loop.
        at = page * PAGE + self.filled[page]
        carried = self.jobs[at]
        while carried != job:
            at -= 1
            carried, self.jobs[at] = self.jobs[at], carried
        self.count -= 1
        if self.pages > 1 and self.filled[page] == 0:
            self.pages -= 1
            for later in range(position, self.pages):
                self.order[later] = self.order[later + 1]
            self.order[self.pages] = page
        self.head = self.jobs[self.order[0] * PAGE]

    def _split(self, position: int) -> int:
        if self.pages == self.order.shape[0]:
            self._grow()
        page = self.order[position]
        fresh = self.order[self.pages]
        for later in range(self.pages, position + 1, -1):
            self.order[later] = self.order[later - 1]
        self.order[position + 1] = fresh
        self.pages += 1
        half = PAGE // 2
        for slot in range(half):
            self.jobs[fresh * PAGE + slot] = self.jobs[page * PAGE + half + slot]
        self.filled[page] = half
        self.filled[fresh] = half
        self._summarise(page)
        self._summarise(fresh)
        return 0

    def _tighten(self) -> None:
        smallest = INT64_MAX
        shortest = INT64_MAX
        for position in range(self.pages):
            smallest = min(smallest, self.least_size[self.order[position]])
            shortest = min(shortest, self.least_estimate[self.order[position]])
        self.smallest = smallest
        self.shortest = shortest

    def _summarise(self, page: int) -> None:
        self.total_size[page] = 0
        self.least_size[page] = INT64_MAX
        self.least_estimate[page] = INT64_MAX
        for slot in range(self.filled[page]):
            job = self.jobs[page * PAGE + slot]
            self.total_size[page] += self.size[job]
            self.least_size[page] = min(self.least_size[page], self.size[job])
            self.least_estimate[page] = min(self.least_estimate[page], self.estimate[job])

    def _grow(self) -> None:
        self.order = np.append(self.order, np.arange(self.pages, 2 * self.pages, dtype=np.int32))
        self.jobs = np.tile(self.jobs, 2)
        self.filled = np.tile(self.filled, 2)
        self.total_size = np.tile(self.total_size, 2)
        self.least_size = np.tile(self.least_size, 2)
        self.least_estimate = np.tile(self.least_estimate, 2)
