"""The nodes in the order in which they will have room for a job, if running jobs end as planned."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import cython
import numpy as np

from fallow.replay.engine.common.heap import Heap
from fallow.replay.engine.slurm.candidates import Candidates
from fallow.replay.engine.slurm.inputs import Shapes
from fallow.replay.engine.slurm.outlook import Outlook

if TYPE_CHECKING:
    INT64_MAX: int
    NODE_BITS: int
    BY_PRIORITY: int
    MOST_ROWS: int
    EXACT_BITS: int
    memmove: Callable[[object, object, int], object]


class Availability:
    """Similar shapes share an `outline`, and so a row: a rounded-down `amount` of one `lead` resource.

    A row of `order` has an item for each node: a time before which it cannot be ready, above the node's number. Rows
    outlive a cycle, and catch up on the nodes that have `changed`.
    """

    def __init__(self, candidates: Candidates, outlook: Outlook, shapes: Shapes) -> None:
        self.candidates = candidates
        self.occupancy = self.candidates.occupancy
        self.layout = self.candidates.layout
        self.outlook = outlook
        share = np.asarray(self.layout.share)
        lead = (share / np.asarray(self.layout.capacity).max(axis=0).clip(1)).argmax(axis=1)
        amount = share[np.arange(len(share)), lead]
        dropped = (np.frexp(amount)[1] - EXACT_BITS).clip(0)
        self.lead = lead.astype(np.int32)
        self.amount = amount >> dropped << dropped
        keys = np.column_stack([self.candidates.group, shapes.job_class, self.lead, self.amount])
        outlines, outline = np.unique(keys, axis=0, return_inverse=True)
        self.outline = outline.ravel().astype(np.int32)
        rows = min(len(outlines), MOST_ROWS)
        self.drawn = np.full(rows, -1, np.int32)
        self.priority, self.synced = np.zeros((2, rows), np.int64)
        self.bound, self.order = np.zeros((2, rows, self.layout.nodes + 1), np.int64)
        self.heap = Heap(self.layout.nodes)
        self.changes = 0
        self.changed = np.zeros(1 << int(self.layout.nodes).bit_length(), np.int32)

    def touch(self, node: int) -> None:
        self.changed[self.changes & (self.changed.shape[0] - 1)] = node
        self.changes += 1

    def forecast(self, job: int) -> int:
        """Bring the job's row up to date, and return it. `ready` and the outlook are then about this job."""
        self.outlook.focus(job)
        self.shape = self.outlook.shape
        self.row = self.outline[self.shape] % MOST_ROWS
        priority = 0
        if self.outlook.preempts and self.outlook.preemption.right_of(job) == BY_PRIORITY:
            priority = self.outlook.preemption.priority(job)
        behind = self.changes - self.synced[self.row]
        if self.drawn[self.row] != self.outline[self.shape] or self.priority[self.row] != priority:
            behind = INT64_MAX
        if behind > self.layout.nodes:
            self._draw()
        else:
            for change in range(self.changes - behind, self.changes):
                self._redraw(self.changed[change & (self.changed.shape[0] - 1)])
        self.drawn[self.row] = self.outline[self.shape]
        self.priority[self.row] = priority
        self.synced[self.row] = self.changes
        row: int = self.row
        return row

    def ready(self, node: int, bound: int) -> int:
        """When the node has room for the whole shape, given its time in the row. 0 is now."""
        lead = self.lead[self.shape]
        exact = self.amount[self.shape] == self.layout.share[self.shape, lead]
        for resource in range(self.layout.resources):
            exact &= resource == lead or self.occupancy.room[node, resource] >= self.layout.share[self.shape, resource]
        return bound if exact else self.outlook.ready(node, -1, 0)

    def _draw(self) -> None:
        for node in range(self.layout.nodes):
            self.bound[self.row, node] = self._item(node)
            self.heap.push(self.bound[self.row, node])
        for at in range(self.layout.nodes):
            self.order[self.row, at] = self.heap.pop()
        self.order[self.row, self.layout.nodes] = INT64_MAX

    def _redraw(self, node: int) -> None:
        item = self._item(node)
        if item == self.bound[self.row, node]:
            return
        old = self._position(self.bound[self.row, node])
        new = self._position(item)
        if new > old:
            new -= 1
            memmove(
                cython.address(self.order[self.row, old]),
                cython.address(self.order[self.row, old + 1]),
                8 * (new - old),
            )
        else:
            memmove(
                cython.address(self.order[self.row, new + 1]),
                cython.address(self.order[self.row, new]),
                8 * (old - new),
            )
        self.order[self.row, new] = item
        self.bound[self.row, node] = item

    def _item(self, node: int) -> int:
        time = INT64_MAX
        node_bits = self.candidates.capable[self.candidates.group[self.shape], node >> 6] >> (node & 63)
        if node_bits & 1 and not self.occupancy.down[node]:
            time = self.outlook.ready(node, self.lead[self.shape], self.amount[self.shape])
        return min(time, INT64_MAX >> NODE_BITS) << NODE_BITS | node

    def _position(self, item: int) -> int:
        low = 0
        high = self.layout.nodes
        while low < high:
            middle = (low + high) >> 1
            if self.order[self.row, middle] < item:
                low = middle + 1
            else:
                high = middle
        return low
