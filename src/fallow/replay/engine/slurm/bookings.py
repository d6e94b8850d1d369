"""The slots that backfill books for waiting jobs, each of which takes a whole node."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import cython
import numpy as np

if TYPE_CHECKING:
    INT64_MAX: int
    NODE_BITS: int
    memmove: Callable[[object, object, int], object]


class Bookings:
    """Each node's booked intervals, in order and at most `most`. Intervals that touch are joined.

    `nodes[:booked]` and `bits` have the nodes that have any. `edges` has, in order, where intervals begin or end within
    the window: the time, above the node's number, above a bit that is set for an end.
    """

    def __init__(self, nodes: int, most: int) -> None:
        self.count = np.zeros(nodes, np.int32)
        self.begins, self.ends = np.zeros((2, most, nodes), np.int64)
        self.nodes = np.zeros(nodes, np.int32)
        self.booked = 0
        self.bits = np.zeros((nodes + 63) // 64, np.uint64)
        self.edges = np.zeros(2 * most * nodes + 1, np.int64)
        self.edge_count = 0

    def clear(self, window_end: int) -> None:
        for at in range(self.booked):
            self.count[self.nodes[at]] = 0
            self.bits[self.nodes[at] >> 6] = 0
        self.booked = 0
        self.edge_count = 0
        self.window_end = window_end

    def add(self, node: int, begin: int, end: int) -> None:
        at = self.count[node]
        if not at:
            self.nodes[self.booked] = node
            self.booked += 1
            self.bits[node >> 6] |= cython.cast(cython.ulonglong, 1) << (node & 63)
        while at and self.begins[at - 1, node] > begin:
            at -= 1
        joins_earlier = at > 0 and self.ends[at - 1, node] == begin
        joins_later = at < self.count[node] and self.begins[at, node] == end
        self._mark(node, begin, False, joins_earlier)
        self._mark(node, end, True, joins_later)
        if joins_earlier and joins_later:
            self.ends[at - 1, node] = self.ends[at, node]
            self.count[node] -= 1
            for later in range(at, self.count[node]):
                self.begins[later, node] = self.begins[later + 1, node]
                self.ends[later, node] = self.ends[later + 1, node]
        elif joins_earlier:
            self.ends[at - 1, node] = end
        elif joins_later:
            self.begins[at, node] = begin
        else:
            for later in range(self.count[node], at, -1):
                self.begins[later, node] = self.begins[later - 1, node]
                self.ends[later, node] = self.ends[later - 1, node]
            self.begins[at, node] = begin
            self.ends[at, node] = end
            self.count[node] += 1

    def edge_from(self, edge: int) -> int:
        """The position of the first edge that is not below this one."""
        low = 0
        high = self.edge_count
        while low < high:
            middle = (low + high) >> 1
            if self.edges[middle] < edge:
                low = middle + 1
            else:
                high = middle
        return low

    def first_change_after(self, moment: int) -> int:
        """The first time in the window after `moment` at which a booking begins or ends on any node."""
        if moment >= self.window_end:
            return INT64_MAX
        at = self.edge_from((moment + 1) << (NODE_BITS + 1))
        time: int = self.edges[at] >> (NODE_BITS + 1) if at < self.edge_count else INT64_MAX
        return time

    def _mark(self, node: int, time: int, is_end: bool, joins: bool) -> None:
        """Add an edge, or remove the one of the interval that it joins."""
        if time >= self.window_end:
            return
        edge = (time << NODE_BITS | node) << 1 | (1 if is_end != joins else 0)
        at = self.edge_from(edge)
        if joins:
            self.edge_count -= 1
            memmove(cython.address(self.edges[at]), cython.address(self.edges[at + 1]), 8 * (self.edge_count - at))
        else:
            memmove(cython.address(self.edges[at + 1]), cython.address(self.edges[at]), 8 * (self.edge_count - at))
            self.edges[at] = edge
            self.edge_count += 1
