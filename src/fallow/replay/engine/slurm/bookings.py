"""Backfill's reservations, each of which takes a whole node."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    INT64_MAX: int


class Bookings:
    """Each node's reserved intervals, in order and at most `most`. Intervals that touch are joined.

    `nodes[:booked]` are the nodes that have any.
    """

    def __init__(self, nodes: int, most: int) -> None:
        self.count = np.zeros(nodes, np.int32)
        self.begins, self.ends = np.zeros((2, nodes, most), np.int64)
        self.nodes = np.zeros(nodes, np.int32)
        self.booked = 0

    def clear(self) -> None:
        for at in range(self.booked):
            self.count[self.nodes[at]] = 0
        self.booked = 0

    def add(self, node: int, begin: int, end: int) -> None:
        at = self.count[node]
        if not at:
            self.nodes[self.booked] = node
            self.booked += 1
        while at and self.begins[node, at - 1] > begin:
            at -= 1
        joins_earlier = at > 0 and self.ends[node, at - 1] == begin
        joins_later = at < self.count[node] and self.begins[node, at] == end
        if joins_earlier and joins_later:
            self.ends[node, at - 1] = self.ends[node, at]
            self.count[node] -= 1
            for later in range(at, self.count[node]):
                self.begins[node, later] = self.begins[node, later + 1]
                self.ends[node, later] = self.ends[node, later + 1]
        elif joins_earlier:
            self.ends[node, at - 1] = end
        elif joins_later:
            self.begins[node, at] = begin
        else:
            for later in range(self.count[node], at, -1):
                self.begins[node, later] = self.begins[node, later - 1]
                self.ends[node, later] = self.ends[node, later - 1]
            self.begins[node, at] = begin
            self.ends[node, at] = end
            self.count[node] += 1

    def first_begin(self, node: int) -> int:
        begin: int = self.begins[node, 0] if self.count[node] else INT64_MAX
        return begin

    def earliest(self, node: int, start: int, length: int) -> int:
        """The first time from `start` on at which the node is unbooked for more than `length`."""
        for at in range(self.count[node]):
            if self.begins[node, at] > start + length:
                break
            start = max(start, self.ends[node, at])
        return start

    def first_end_after(self, node: int, moment: int) -> int:
        for at in range(self.count[node]):
            if self.ends[node, at] > moment:
                end: int = self.ends[node, at]
                return end
        return INT64_MAX

    def first_change_after(self, moment: int) -> int:
        """The first time after `moment` at which a booking begins or ends on any node."""
        first = INT64_MAX
        for nth in range(self.booked):
            node = self.nodes[nth]
            for at in range(self.count[node]):
                if self.ends[node, at] > moment:
                    first = min(first, self.begins[node, at] if self.begins[node, at] > moment else self.ends[node, at])
                    break
        return first
