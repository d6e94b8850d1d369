"""Which of the nodes that have room a job gets, as select/cons_tres decides without a topology."""

import numpy as np

from fallow.replay.engine.slurm.candidates import Candidates
from fallow.replay.engine.slurm.inputs import Era


class Selector:
    """Callers `begin`, `offer` nodes in the cluster's order, `choose`, and read the result from `chosen`.

    The lowest weight goes first, and then fit is judged by the resource `cpus`. A chosen node gets a `free` of -1.
    """

    def __init__(self, candidates: Candidates, cpus: int, era: Era) -> None:
        self.candidates = candidates
        self.occupancy = self.candidates.occupancy
        self.layout = layout = self.candidates.layout
        self.cpus = cpus
        self.least_loaded = era.settings.least_loaded
        self.weight = era.weight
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

    def offer_listed(self, shape: int) -> None:
        """Begin, and offer the listed candidates with what they have free now."""
        self.begin(shape)
        for at in range(self.candidates.count):
            self.offer(self.candidates.nodes[at], self.occupancy.room[self.candidates.nodes[at], self.cpus])

    def choose(self, width: int) -> None:
        if self.least_loaded:
            self._choose_least_loaded(width)
            return
        picked = 0
        while picked < width:
            picked += self._choose_run(picked, width - picked)

    def choose_busy(self, width: int) -> None:
        """bf_busy_nodes: nodes in use come first, so that idle ones stay open to backfill."""
        picked = 0
        for idle in range(2):
            for at in range(self.count):
                if picked < width and (self.occupancy.first_seat[self.nodes[at]] < 0) == idle:
                    self.chosen[picked] = self.nodes[at]
                    picked += 1

    def _choose_least_loaded(self, width: int) -> None:
        for nth in range(width):
            best = 0
            for at in range(1, self.count):
                lighter = self.weight[self.nodes[best]] - self.weight[self.nodes[at]]
                freer = self.free[at] * self.size[self.nodes[best]] - self.free[best] * self.size[self.nodes[at]]
                if self.free[at] >= 0 and (self.free[best] < 0 or lighter > 0 or (lighter == 0 and freer > 0)):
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
            weight = self.weight[self.nodes[begin]]
            end += 1
            while end < self.count and self.nodes[end] == self.nodes[end - 1] + 1:
                if self.weight[self.nodes[end]] != weight:
                    break
                free += self.free[end]
                end += 1
            enough = end - begin >= wanted
            lighter = self.weight[self.nodes[best]] - weight if best >= 0 else 1
            if self.free[begin] < 0 or lighter < 0:
                continue
            if lighter > 0 or (
                (not best_enough or free < best_free) if enough else not best_enough and free > best_free
            ):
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
