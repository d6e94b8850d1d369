"""Finding the nodes that a job could use, 64 at a time."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from numpy.typing import NDArray

from fallow.replay.engine.slurm.inputs import Flags
from fallow.replay.engine.slurm.occupancy import Occupancy

if TYPE_CHECKING:
    INT64_MAX: int
    MOST_LEVELS: int
    lowest_bit: Callable[[int], int]
    bit_count: Callable[[int], int]


def as_bits(flags: Flags) -> NDArray[np.uint64]:
    """Rows of flags, one for each node, as rows of words."""
    padded = np.pad(flags, ((0, 0), (0, -flags.shape[1] % 64)))
    return np.ascontiguousarray(np.packbits(padded, axis=1, bitorder="little")).view("<u8").astype(np.uint64)


class Candidates:
    """`bits` is a set of nodes, which callers `begin` and then narrow. Shapes of one `group` are `capable` of the same.

    `at_least[resource, n]` has the nodes with `levels[resource, n]` or more free, and a node has `reached` that many
    levels. A shape's `level` may be below its share, so `list_fitting` tests each node.
    """

    def __init__(self, occupancy: Occupancy, allowed: Flags) -> None:
        self.occupancy = occupancy
        self.layout = self.occupancy.layout
        share = np.asarray(self.layout.share)
        sizes, size_of_node = np.unique(self.layout.capacity, axis=0, return_inverse=True)
        fitting = np.column_stack([self.layout.group, *[(share <= size).all(axis=1) for size in sizes]])
        groups, group = np.unique(fitting, axis=0, return_inverse=True)
        self.group = group.ravel().astype(np.int32)
        self.capable = as_bits(allowed[groups[:, 0]] & groups[:, 1:][:, size_of_node.ravel()].astype(np.uint8))
        self.words = self.capable.shape[1]
        self.bits, self.up = np.zeros((2, self.words), np.uint64)
        self.nodes = np.zeros(self.layout.nodes, np.int32)
        self.count = 0
        levels = np.full((self.layout.resources, MOST_LEVELS + 1), INT64_MAX, np.int64)
        level = np.zeros(share.shape, np.uint8)
        for resource in range(self.layout.resources):
            asked = np.unique(share[:, resource])
            asked = asked[:: 1 + (len(asked) - 1) // MOST_LEVELS]
            levels[resource, : len(asked)] = asked
            level[:, resource] = np.searchsorted(asked, share[:, resource], side="right") - 1
        self.levels = levels
        self.level = level
        self.reached = np.zeros((self.layout.nodes, self.layout.resources), np.uint8)
        self.at_least = np.zeros((self.layout.resources, MOST_LEVELS, self.words), np.uint64)
        for node in range(self.layout.nodes):
            self.update(node)

    def update(self, node: int) -> None:
        """Take note of the node's room, and of whether it is up."""
        bit = cython.cast(cython.ulonglong, 1) << (node & 63)
        self.up[node >> 6] = self.up[node >> 6] & ~bit if self.occupancy.down[node] else self.up[node >> 6] | bit
        for resource in range(self.layout.resources):
            reached = self.reached[node, resource]
            while self.levels[resource, reached] <= self.occupancy.room[node, resource]:
                self.at_least[resource, reached, node >> 6] |= bit
                reached += 1
            while reached and self.levels[resource, reached - 1] > self.occupancy.room[node, resource]:
                reached -= 1
                self.at_least[resource, reached, node >> 6] &= ~bit
            self.reached[node, resource] = reached

    def begin(self, shape: int) -> None:
        """Start with the nodes that are up, and that could host the shape once their jobs have ended."""
        for at in range(self.words):
            self.bits[at] = self.capable[self.group[shape], at] & self.up[at]

    def keep_roomy(self, shape: int) -> None:
        for resource in range(self.layout.resources):
            for at in range(self.words):
                self.bits[at] &= self.at_least[resource, self.level[shape, resource], at]

    def drop(self, others: Any) -> None:
        for at in range(self.words):
            self.bits[at] &= ~others[at]

    def size(self) -> int:
        total = 0
        for at in range(self.words):
            total += bit_count(self.bits[at])
        return total

    def list_fitting(self, shape: int, most: int) -> int:
        """Fill `nodes` with up to `most` that have room for the shape now, in the cluster's order. Returns `count`."""
        found = 0
        for at in range(self.words):
            word = self.bits[at]
            while word and found < most:
                node = at << 6 | lowest_bit(word)
                word &= word - 1
                fits = True
                for resource in range(self.layout.resources):
                    fits &= self.occupancy.room[node, resource] >= self.layout.share[shape, resource]
                self.nodes[found] = node
                found += fits
        self.count = found
        return found
