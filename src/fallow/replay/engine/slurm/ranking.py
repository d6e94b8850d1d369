"""Jobs in order of a key that may change."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import cython
import numpy as np

from fallow.replay.engine.common.layout import Int64s

if TYPE_CHECKING:
    SLACK: int
    memmove: Callable[[object, object, int], object]


class Ranking:
    """`jobs[head:tail]` is in order of (key, tie, index). A job that has been removed keeps its key."""

    def __init__(self, count: int, tie: Int64s | None = None) -> None:
        self.head = 0
        self.tail = 0
        self.key = np.zeros(count, np.int64)
        self.tied = tie is not None
        self.tie = self.key if tie is None else tie
        self.jobs = np.zeros(2 * count + SLACK + 2, np.int32)
        self.spare = np.zeros(2 * count + SLACK + 2, np.int32)

    def insert(self, job: int, key: int) -> None:
        if self.head > self.tail - self.head + SLACK:
            memmove(cython.address(self.jobs[0]), cython.address(self.jobs[self.head]), 4 * (self.tail - self.head))
            self.tail -= self.head
            self.head = 0
        self.key[job] = key
        at = self.position(job)
        memmove(cython.address(self.jobs[at + 1]), cython.address(self.jobs[at]), 4 * (self.tail - at))
        self.jobs[at] = job
        self.tail += 1

    def remove(self, job: int) -> None:
        before = self.position(job) - self.head
        memmove(cython.address(self.jobs[self.head + 1]), cython.address(self.jobs[self.head]), 4 * before)
        self.head += 1

    def resort(self) -> bool:
        """Sort again after keys have changed. True if the order changed."""
        for at in range(self.head + 1, self.tail):
            if self._precedes(self.jobs[at], self.jobs[at - 1]):
                self._sort(self.head, self.tail)
                return True
        return False

    def position(self, job: int) -> int:
        """Where the job is, or would be."""
        low = self.head
        high = self.tail
        while low < high:
            middle = (low + high) >> 1
            if self._precedes(self.jobs[middle], job):
                low = middle + 1
            else:
                high = middle
        return low

    def first_from(self, key: int) -> int:
        """The position of the first job with this key or a higher one."""
        low = self.head
        high = self.tail
        while low < high:
            middle = (low + high) >> 1
            if self.key[self.jobs[middle]] < key:
                low = middle + 1
            else:
                high = middle
        return low

    def _precedes(self, job: int, other: int) -> bool:
        if self.tied and self.key[job] == self.key[other]:
            return bool(self.tie[job] < self.tie[other] + (job < other))
        return bool(self.key[job] < self.key[other] + (job < other))

    def _sort(self, begin: int, end: int) -> None:
        """A merge sort that skips halves already in order, as most are."""
        if end - begin < 2:
            return
        middle = (begin + end) >> 1
        self._sort(begin, middle)
        self._sort(middle, end)
        if self._precedes(self.jobs[middle - 1], self.jobs[middle]):
            return
        memmove(cython.address(self.spare[begin]), cython.address(self.jobs[begin]), 4 * (middle - begin))
        left = begin
        right = middle
        while left < middle:
            if right < end and self._precedes(self.jobs[right], self.spare[left]):
                self.jobs[left + right - middle] = self.jobs[right]
                right += 1
            else:
                self.jobs[left + right - middle] = self.spare[left]
                left += 1
