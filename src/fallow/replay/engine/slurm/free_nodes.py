"""Finding the nodes with room for a job, without testing the full ones."""

import numpy as np

from fallow.replay.engine.common.layout import Int64s, Layout


class FreeNodes:
    """`listed[0]` has the nodes with room for any job; `listed[1]`, those that also have some of the scarcest resource.

    On a busy cluster the second list is short. Both stay valid while `room` only shrinks and `down` does not change.
    """

    def __init__(self, layout: Layout, room: Int64s, down: Int64s) -> None:
        self.layout = layout
        self.room = room
        self.down = down
        self.least_share = np.asarray(layout.share).min(axis=0)
        self.listed = np.zeros((2, layout.nodes), np.int32)
        self.count = np.zeros(2, np.int32)
        self.hosts = np.zeros(layout.nodes, np.int32)

    def relist(self) -> None:
        some = 0
        scarce = 0
        for node in range(self.layout.nodes):
            fits = self.down[node] == 0
            for resource in range(self.layout.resources):
                fits &= self.room[node, resource] >= self.least_share[resource]
            self.listed[0, some] = node
            self.listed[1, scarce] = node
            some += fits
            scarce += fits & (self.room[node, 0] > 0)
        self.count[0] = some
        self.count[1] = scarce

    def find_hosts(self, shape: int) -> int:
        """Fill `hosts` with the nodes that fit their part of the shape, in the cluster's order. Returns how many."""
        kind = self.layout.share[shape, 0] > 0
        found = 0
        for at in range(self.count[kind]):
            node = self.listed[kind, at]
            fits = self.layout.allowed[self.layout.group[shape], node]
            for resource in range(self.layout.resources):
                fits &= self.room[node, resource] >= self.layout.share[shape, resource]
            self.hosts[found] = node
            found += fits
        return found
