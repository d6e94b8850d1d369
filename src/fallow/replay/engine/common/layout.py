"""A cluster and its jobs' requests, as the arrays that both engines place jobs by."""

import numpy as np
from numpy.typing import NDArray

Int32s = NDArray[np.int32]
Int64s = NDArray[np.int64]


class Layout:
    """Nodes' capacities and the distinct shapes that jobs ask for. A pool is one node with one resource.

    A shape wants `demand[shape, resource]` in all, spread evenly over `width[shape]` of the nodes for which
    `allowed[group[shape], node]` is set. Every shape must fit the empty machine.
    """

    def __init__(
        self, *, capacity: Int64s, demand: Int64s, width: Int32s, group: Int32s, allowed: NDArray[np.uint8]
    ) -> None:
        self.nodes, self.resources = capacity.shape
        self.capacity = capacity
        self.demand = demand
        self.share = -(-demand // width[:, None])
        self.width = width
        self.group = group
        self.allowed = allowed

    def held(self, shape: int, resource: int, nth: int) -> int:
        """What a job holds on its nth node. Where a total does not divide evenly, the first nodes hold more."""
        share: int = self.share[shape, resource]
        larger: int = self.demand[shape, resource] - (share - 1) * self.width[shape]
        return share - (nth >= larger)
