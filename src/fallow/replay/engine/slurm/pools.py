"""Pools of interchangeable units, for logs that say nothing of nodes. Each pool is a partition of its own."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import cython
import numpy as np

from fallow.replay.engine.common.layout import Layout
from fallow.replay.engine.slurm.hardware import Hardware
from fallow.replay.engine.slurm.inputs import Era, Jobs, Shapes
from fallow.replay.engine.slurm.shared_gpus import SharedGpus

if TYPE_CHECKING:
    INT64_MAX: int
    BOOKED: int
    HOPELESS: int
    memmove: Callable[[object, object, int], object]


class Pools(Hardware):
    """A pool's plan is a profile: `levels[pool, n]` units are unreserved from `times[pool, n]` on."""

    def __init__(self, jobs: Jobs, layout: Layout, shapes: Shapes, shared_gpus: SharedGpus | None = None) -> None:
        Hardware.__init__(self, jobs, layout, shapes, shared_gpus)
        self.free = np.array(layout.capacity)[:, 0].copy()
        self.smallest = np.full(layout.nodes, INT64_MAX, np.int64)
        np.minimum.at(np.asarray(self.smallest), np.asarray(layout.group), np.asarray(layout.demand)[:, 0])
        self.planned = False
        self.steps = np.zeros(layout.nodes, np.int32)

    def configure(self, era: Era) -> None:
        Hardware.configure(self, era)
        # Steps lie on the resolution's grid within the window, but for the first two.
        most = min(self.window // self.resolution, len(self.shape)) + 5
        self.times, self.levels = np.zeros((2, self.layout.nodes, most), np.int64)

    def withdraw(self, node: int, amount: int) -> None:
        self.free[node] -= amount

    def release(self, job: int) -> None:
        self.running.remove(job)
        pool = self.layout.group[self.shape[job]]
        self.free[pool] += self.layout.demand[self.shape[job], 0]
        if self.shared_gpus is not None and self.shared_gpus.count[pool]:
            self.shared_gpus.unseat(job, pool)

    def take(self, job: int) -> bool:
        pool = self.layout.group[self.shape[job]]
        if not self._has_room(pool, self.layout.demand[self.shape[job], 0]):
            return False
        self.free[pool] -= self.layout.demand[self.shape[job], 0]
        if self.shared_gpus is not None and self.shared_gpus.count[pool]:
            self.shared_gpus.seat(job, pool, 0)
        self.running.insert(job, self.now + self.limit[job])
        return True

    def take_planned(self, job: int) -> None:
        self.version += 1
        self.take(job)
        if self.planned:
            end = max(self.now + 1, self.running.key[job] - self.running.key[job] % self.resolution)
            self._subtract(self.layout.group[self.shape[job]], 0, end, self.layout.demand[self.shape[job], 0])

    def _has_room(self, pool: int, size: int) -> bool:
        """Plans count a pool's slots in total, but a job starts only if one GPU has all that it needs."""
        if size > self.free[pool]:
            return False
        return self.shared_gpus is None or not self.shared_gpus.count[pool] or size <= self.shared_gpus.widest(pool)

    def _begin_plan(self) -> bool:
        self.planned = False
        for pool in range(self.layout.nodes):
            if self.free[pool] >= self.smallest[pool]:
                return True
        return False

    def _longest_now(self, shape: int) -> int:
        pool = self.layout.group[shape]
        size = self.layout.demand[shape, 0]
        if not self._has_room(pool, size):
            return 0
        if self.planned:
            for step in range(self.steps[pool]):
                if self.levels[pool, step] < size:
                    gap: int = self.times[pool, step] - self.now - 1
                    return gap
        return INT64_MAX

    def _book(self, job: int) -> int:
        shape = self.shape[job]
        length = self.limit[job]
        if not self.planned:
            self._draw_profiles()
        pool = self.layout.group[shape]
        size = self.layout.demand[shape, 0]
        first = 0
        for step in range(self.steps[pool]):
            if self.times[pool, step] > self.times[pool, first] + length:
                break
            if self.levels[pool, step] < size:
                first = step + 1
        if first == self.steps[pool]:
            return HOPELESS
        end = self.times[pool, first] + length + self.resolution - 1
        self._subtract(pool, first, end - end % self.resolution, size)
        return BOOKED

    def _draw_profiles(self) -> None:
        self.planned = True
        for pool in range(self.layout.nodes):
            self.steps[pool] = 1
            self.times[pool, 0] = self.now
            self.levels[pool, 0] = self.free[pool]
        for at in range(self.running.head, self.running.tail):
            job = self.running.jobs[at]
            pool = self.layout.group[self.shape[job]]
            last = self.steps[pool] - 1
            end = self.running.key[job]
            if last == 0 or end >= self.times[pool, last] + self.resolution or self.times[pool, last] == self.now + 1:
                end = max(self.now + 1, end - end % self.resolution)
                if end >= self.window_end:
                    break
                if end > self.times[pool, last]:
                    last += 1
                    self.steps[pool] += 1
                    self.times[pool, last] = end
                    self.levels[pool, last] = self.levels[pool, last - 1]
            self.levels[pool, last] += self.layout.demand[self.shape[job], 0]

    def _subtract(self, pool: int, first: int, end: int, size: int) -> None:
        step = first
        while step < self.steps[pool] and self.times[pool, step] < end:
            self.levels[pool, step] -= size
            step += 1
        if end < self.window_end and (step == self.steps[pool] or self.times[pool, step] > end):
            moved = 8 * (self.steps[pool] - step)
            memmove(cython.address(self.times[pool, step + 1]), cython.address(self.times[pool, step]), moved)
            memmove(cython.address(self.levels[pool, step + 1]), cython.address(self.levels[pool, step]), moved)
            self.steps[pool] += 1
            self.times[pool, step] = end
            self.levels[pool, step] = self.levels[pool, step - 1] + size
