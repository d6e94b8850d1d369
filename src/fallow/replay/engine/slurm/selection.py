"""Which of the nodes that have room a job gets, as select/cons_tres decides without a topology."""

import numpy as np

from fallow.replay.engine.common.layout import Layout


class Selector:
    """Callers `begin`, `offer` nodes in the cluster's order, `choose`, and read the result from `chosen`.

    Fit is judged by the resource `cpus`. A node that has been chosen gets a `free` of -1.
    """

    def __init__(self, layout: Layout, cpus: int, least_loaded: bool) -> None:
        self.layout = layout
        self.cpus = cpus
        self.least_loaded = least_loaded
        self.size = np.array(layout.capacity)[:, cpus].copy()
        self.unit = 1
        self.count = 0
        self.nodes, self.chosen = np.zeros((2, layout.nodes), np.int32)
        self.free = np.zeros(layout.nodes, np.int64)

    def begin(self, shape: int) -> None:
        self.count = 0
        self.unit = max(1, self.layout.share[shape, self.cpus])

    def offer(self, node: int, free: int) -> None:
        """Add a candidate. Slurm counts the CPUs that whole tasks could use; logs lack tasks, so assume one a node."""
        self.nodes[self.count] = node
        self.free[self.count] = free - free % self.unit
        self.count += 1

    def choose(self, width: int) -> None:
        if self.least_loaded:
            self._choose_least_loaded(width)
            return
        picked = 0
        while picked < width:
            picked += self._choose_run(picked, width - picked)

    def _choose_least_loaded(self, width: int) -> None:
        for nth in range(width):
            best = 0
            for at in range(1, self.count):
                if self.free[at] * self.size[self.nodes[best]] > self.free[best] * self.size[self.nodes[at]]:
                    best = at
            self.chosen[nth] = self.nodes[best]
            self.free[best] = -1

    def _choose_run(self, picked: int, wanted: int) -> int:
        """Pick from the tightest run of adjacent nodes that is long enough, else the freest. Returns how many."""
        best = -1
        best_end = 0
        best_free = 0
        best_enough = False
        end = 0
        while end < self.count:
            begin = end
            free = self.free[begin]
            end += 1
            while end < self.count and self.nodes[end] == self.nodes[end - 1] + 1:
                free += self.free[end]
                end += 1
            enough = end - begin >= wanted
            if self.free[begin] < 0 or (best_enough and (not enough or free >= best_free)):
                continue
            if best < 0 or enough or free > best_free:
                best = begin
                best_end = end
                best_free = free
                best_enough = enough
        if wanted == 1:
            for at in range(best + 1, best_end):
                if self.free[at] < self.free[best]:
                    best = at
        wanted = min(wanted, best_end - best)
        for nth in range(wanted):
            self.chosen[picked + nth] = self.nodes[best + nth]
            self.free[best + nth] = -1
        return wanted
