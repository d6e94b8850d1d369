"""A binary min-heap of integers."""

import numpy as np


class Heap:
    """Holds at most `capacity` items; the smallest is `items[0]`. Callers pack a key and an index into one item."""

    def __init__(self, capacity: int) -> None:
        self.count = 0
        self.items = np.empty(capacity + 1, np.int64)

    def push(self, item: int) -> None:
        self.count += 1
        self._rise(self.count - 1, item)

    def _rise(self, hole: int, item: int) -> None:
        while hole and self.items[(hole - 1) >> 1] > item:
            self.items[hole] = self.items[(hole - 1) >> 1]
            hole = (hole - 1) >> 1
        self.items[hole] = item

    def pop(self) -> int:
        smallest: int = self.items[0]
        count = self.count - 1
        self.count = count
        last = self.items[count]
        hole = 0
        child = 1
        # Sinking to a leaf and rising again has fewer unpredictable branches than stopping on the way down.
        # items[count] still holds `last`, so the right child needs no bounds test.
        while child < count:
            child += self.items[child + 1] < self.items[child]
            self.items[hole] = self.items[child]
            hole = child
            child = 2 * hole + 1
        self._rise(hole, last)
        return smallest
