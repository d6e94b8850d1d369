"""How fast the jobs on each shared GPU work, and so when they end."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import cython
import numpy as np

from fallow.replay.engine.common.heap import Heap
from fallow.replay.engine.common.layout import Int64s
from fallow.replay.engine.slurm.inputs import Jobs, Shares

if TYPE_CHECKING:
    JOB_BITS: int
    ceil: Callable[[float], float]


class JobSpeeds:
    """A job's `work` and `done` are in seconds of running alone on a GPU. `gpu_s` is its part of the GPU's time.

    When an end moves, the new one goes into `end` and `ends`, and the old one stays in the heap.
    A job is `at_risk` once it has shared a GPU with one that fails.
    """

    def __init__(self, jobs: Jobs, shares: Shares, ends: Heap, end: Int64s) -> None:
        gpus = len(shares.gpus) * shares.gpus.max()
        self.ends = ends
        self.end = end
        self.work = jobs.run
        self.busy = shares.busy
        self.pace = shares.pace
        self.user = shares.user
        self.fails = shares.fails
        self.terms = shares.terms
        self.count = np.zeros(gpus, np.int32)
        self.members = np.zeros((gpus, shares.slots_per_gpu), np.int32)
        self.settled_at = np.zeros(gpus, np.int64)
        self.cut_at = np.zeros(len(end), np.int64)
        self.speed, self.done, self.gpu_s = np.zeros((3, len(end)))
        self.at_risk = np.zeros(len(end), np.uint8)

    def join(self, job: int, gpu: int, now: int, limit: int) -> None:
        self._settle(gpu, now)
        for at in range(self.count[gpu]):
            self.at_risk[self.members[gpu, at]] |= self.fails[job]
            self.at_risk[job] |= self.fails[self.members[gpu, at]]
        self.members[gpu, self.count[gpu]] = job
        self.count[gpu] += 1
        self.cut_at[job] = now + limit
        self.done[job] = 0
        self.gpu_s[job] = 0
        self.end[job] = -1
        self._adjust(gpu, now)

    def leave(self, job: int, gpu: int, now: int) -> bool:
        """Take the job off the GPU. True if it has done its work."""
        self._settle(gpu, now)
        at = 0
        while self.members[gpu, at] != job:
            at += 1
        self.count[gpu] -= 1
        self.members[gpu, at] = self.members[gpu, self.count[gpu]]
        self._adjust(gpu, now)
        return bool(not self.fails[job] and self.done[job] >= self.work[job] - 1e-3)

    def _settle(self, gpu: int, now: int) -> None:
        for at in range(self.count[gpu]):
            job = self.members[gpu, at]
            self.done[job] += self.speed[job] * (now - self.settled_at[gpu])
            self.gpu_s[job] += (now - self.settled_at[gpu]) / (1.0 * self.count[gpu])
        self.settled_at[gpu] = now

    def _adjust(self, gpu: int, now: int) -> None:
        load = 0.0
        mixed = False
        for at in range(self.count[gpu]):
            job = self.members[gpu, at]
            added = 0.0
            for nth in range(self.count[gpu]):
                other = self.members[gpu, nth]
                within = self.user[other] == self.user[job]
                mixed |= not within
                if other != job:
                    added += self.busy[other] * (self.terms[within, 0] * self.busy[job] + self.terms[within, 1])
            self.speed[job] = self.pace[job] / (1 + added)
            load += self.busy[job] * self.speed[job]
        for at in range(self.count[gpu]):
            job = self.members[gpu, at]
            self.speed[job] /= max(1.0, load / self.terms[0 if mixed else 1, 2])
            needs = cython.cast(cython.longlong, ceil((self.work[job] - self.done[job]) / self.speed[job] - 1e-6))
            end = min(self.cut_at[job], now + max(0, needs))
            if end != self.end[job]:
                self.end[job] = end
                self.ends.push(end << JOB_BITS | job)
