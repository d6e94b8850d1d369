"""Fair Tree: siblings rank by shares over decayed usage, depth first, and a user's factor is their rank."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.slurm.inputs import Floats, Tree

if TYPE_CHECKING:
    INFINITY: float


class FairTree:
    """`factor` is the fair-share factor of each user's association at `settled_at`, a multiple of the period."""

    def __init__(self, tree: Tree, period_s: int) -> None:
        self.count = len(tree.parent)
        self.users = int(tree.is_user.sum())
        self.period = period_s
        self.settled_at = 0
        self.parent = tree.parent
        self.is_user = tree.is_user
        self.leaf = tree.leaf
        self.billing = tree.billing
        by_parent = np.argsort(tree.parent[1:], kind="stable") + 1
        self.children = by_parent.astype(np.int32)
        self.first_child = np.searchsorted(tree.parent[by_parent], np.arange(self.count + 1)).astype(np.int32)
        self.rate = np.zeros(self.count)
        # Usage since the last settlement is `recent` plus `rate` times the time since.
        self.recent = np.zeros(self.count)
        self.usage = np.zeros(self.count)
        self.level = np.zeros(self.count)
        self.factor = np.ones(self.count)
        self.rank = 0
        self.ranked = 0

    def configure(self, shares: Floats, usage: Floats, decay: float) -> None:
        self.shares = shares
        self.usage = np.asarray(self.usage) + usage
        self.decay = decay
        self._rank_all()

    def charge(self, job: int, now: int, sign: int) -> None:
        """Start (sign 1) or stop (sign -1) charging the job's usage to its associations."""
        node = self.leaf[job]
        while node > 0:
            self.rate[node] += sign * self.billing[job]
            self.recent[node] -= sign * self.billing[job] * (now - self.settled_at)
            node = self.parent[node]

    def settle(self, now: int) -> None:
        """Decay usage and rerank at `now`, a multiple of the period. Only the first elapsed period may have events."""
        quiet = (now - self.settled_at) // self.period - 1
        faded = self.decay**quiet
        steady = quiet if self.decay == 1 else self.decay * (1 - faded) / (1 - self.decay)
        for node in range(1, self.count):
            fresh = self.rate[node] * self.period
            self.usage[node] = (self.usage[node] + self.recent[node] + fresh) * self.decay * faded + fresh * steady
            self.recent[node] = 0
        self.settled_at = now
        self._rank_all()

    def _rank_all(self) -> None:
        for node in range(1, self.count):
            if self.shares[node] == 0:
                self.level[node] = 0
            else:
                self.level[node] = self.shares[node] / self.usage[node] if self.usage[node] > 0 else INFINITY
        self.rank = self.users
        self.ranked = 0
        self._rank(0, False)

    def _rank(self, account: int, tied: bool) -> None:
        begin = self.first_child[account]
        # Siblings are nearly in order from the last time, which suits an insertion sort.
        for at in range(begin + 1, self.first_child[account + 1]):
            child = self.children[at]
            hole = at
            while hole > begin and self.level[self.children[hole - 1]] < self.level[child]:
                self.children[hole] = self.children[hole - 1]
                hole -= 1
            self.children[hole] = child
        for at in range(begin, self.first_child[account + 1]):
            child = self.children[at]
            if at > begin:
                tied = self.level[child] == self.level[self.children[at - 1]]
            if not self.is_user[child]:
                self._rank(child, tied)
                continue
            if not tied:
                self.rank = self.users - self.ranked
            self.factor[child] = self.rank / (1.0 * self.users)
            self.ranked += 1
