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
    """A job's `work` and `done` are in seconds of running alone on a GPU. `card_s` is its part of the GPU's time.

    When an end moves, the new one goes into `end` and `ends`, and the old one stays in the heap.
    A job is `at_risk` once it has shared a GPU with one that fails.
    """

    def __init__(self, jobs: Jobs, shares: Shares, ends: Heap, end: Int64s) -> None:
        cards = len(shares.cards) * shares.cards.max()
        self.ends = ends
        self.end = end
        self.work = jobs.run
        self.busy = shares.busy
        self.pace = shares.pace
        self.user = shares.user
        self.fails = shares.fails
        self.rerun = shares.rerun
        self.terms = shares.terms
        self.count = np.zeros(cards, np.int32)
        self.members = np.zeros((cards, shares.slots_a_card), np.int32)
        self.settled_at = np.zeros(cards, np.int64)
        self.cut_at = np.zeros(len(end), np.int64)
        self.speed, self.done, self.card_s = np.zeros((3, len(end)))
        self.at_risk = np.zeros(len(end), np.uint8)

    def join(self, job: int, card: int, now: int, limit: int) -> None:
        self._settle(card, now)
        for at in range(self.count[card]):
            self.at_risk[self.members[card, at]] |= self.fails[job]
            self.at_risk[job] |= self.fails[self.members[card, at]]
        self.members[card, self.count[card]] = job
        self.count[card] += 1
        self.cut_at[job] = now + limit
        self._adjust(card, now)

    def leave(self, job: int, card: int, now: int) -> int:
        """Take the job off the GPU. Returns the job that reruns it, or -1."""
        self._settle(card, now)
        at = 0
        while self.members[card, at] != job:
            at += 1
        self.count[card] -= 1
        self.members[card, at] = self.members[card, self.count[card]]
        self._adjust(card, now)
        rerun: int = self.rerun[job] if self.fails[job] or self.done[job] < self.work[job] - 1e-3 else -1
        return rerun

    def _settle(self, card: int, now: int) -> None:
        for at in range(self.count[card]):
            job = self.members[card, at]
            self.done[job] += self.speed[job] * (now - self.settled_at[card])
            self.card_s[job] += (now - self.settled_at[card]) / (1.0 * self.count[card])
        self.settled_at[card] = now

    def _adjust(self, card: int, now: int) -> None:
        load = 0.0
        mixed = False
        for at in range(self.count[card]):
            job = self.members[card, at]
            added = 0.0
            for nth in range(self.count[card]):
                other = self.members[card, nth]
                within = self.user[other] == self.user[job]
                mixed |= not within
                if other != job:
                    added += self.busy[other] * (self.terms[within, 0] * self.busy[job] + self.terms[within, 1])
            self.speed[job] = self.pace[job] / (1 + added)
            load += self.busy[job] * self.speed[job]
        for at in range(self.count[card]):
            job = self.members[card, at]
            self.speed[job] /= max(1.0, load / self.terms[0 if mixed else 1, 2])
            needs = cython.cast(cython.longlong, ceil((self.work[job] - self.done[job]) / self.speed[job] - 1e-6))
            end = min(self.cut_at[job], now + max(0, needs))
            if end != self.end[job]:
                self.end[job] = end
                self.ends.push(end << JOB_BITS | job)
