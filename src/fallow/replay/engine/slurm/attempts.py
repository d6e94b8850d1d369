"""The attempts that ended before their work was done."""

import cython
import numpy as np

from fallow.replay.engine.common.layout import Int64s

COLUMNS = ("entry", "eligible", "start", "end", "cause")


class Attempts:
    def __init__(self) -> None:
        self.count = 0
        self.rows = np.zeros((64, len(COLUMNS)), np.int64)

    def add(self, entry: int, eligible: int, start: int, end: int, cause: int) -> None:
        if self.count == self.rows.shape[0]:
            with cython.gil:
                self.rows = np.tile(self.rows, (2, 1))
        self.rows[self.count, 0] = entry
        self.rows[self.count, 1] = eligible
        self.rows[self.count, 2] = start
        self.rows[self.count, 3] = end
        self.rows[self.count, 4] = cause
        self.count += 1

    def table(self) -> Int64s:
        """A row of COLUMNS for each attempt, in order of their ends."""
        return np.asarray(self.rows)[: self.count]
