"""Which job is on which GPU, on the nodes whose GPUs can be shared."""

import numpy as np

from fallow.replay.engine.slurm.inputs import Shares


class SharedGpus:
    """A job gets the first GPU with room, whoever is on it, as in Slurm. A GPU is either held whole or shared.

    `card_of` is each job's GPU, numbered across all nodes. The row `scratch` is a spare node for `look_ahead`.
    `with_free` counts a node's GPUs by their free slots.
    """

    def __init__(self, shares: Shares) -> None:
        self.slots_a_card = shares.slots_a_card
        self.most = shares.cards.max()
        self.scratch = len(shares.cards)
        self.count = np.append(shares.cards, 0).astype(np.int32)
        self.slots = shares.slots
        self.free = np.full((self.scratch + 1, self.most), self.slots_a_card, np.int32)
        self.holder = np.full((self.scratch + 1, self.most), -1, np.int32)
        self.with_free = np.zeros((self.scratch + 1, self.slots_a_card + 1), np.int32)
        np.asarray(self.with_free)[:, -1] = self.count
        self.card_of = np.full(len(shares.slots), -1, np.int32)

    def seat(self, job: int, node: int, whole: int) -> None:
        """Give the job its slots, or `whole` GPUs. The node must have room."""
        for card in range(self.count[node]):
            if 0 < self.slots[job] <= self.free[node, card]:
                self._change(node, card, -self.slots[job])
                self.card_of[job] = node * self.most + card
                return
            if whole and self.free[node, card] == self.slots_a_card:
                self._change(node, card, -self.slots_a_card)
                self.holder[node, card] = job
                whole -= 1

    def unseat(self, job: int, node: int) -> None:
        if self.slots[job]:
            self._change(node, self.card_of[job] % self.most, self.slots[job])
            return
        for card in range(self.count[node]):
            if self.holder[node, card] == job:
                self._change(node, card, self.slots_a_card)
                self.holder[node, card] = -1

    def look_ahead(self, node: int) -> int:
        """A copy of the node, from which jobs can be unseated."""
        self.count[self.scratch] = self.count[node]
        for card in range(self.count[node]):
            self.free[self.scratch, card] = self.free[node, card]
            self.holder[self.scratch, card] = self.holder[node, card]
        for slots in range(self.slots_a_card + 1):
            self.with_free[self.scratch, slots] = self.with_free[node, slots]
        return self.scratch

    def unused(self, node: int) -> int:
        unused: int = self.with_free[node, self.slots_a_card]
        return unused

    def widest(self, node: int) -> int:
        """The most free slots on one GPU."""
        widest = self.slots_a_card
        while widest and not self.with_free[node, widest]:
            widest -= 1
        return widest

    def _change(self, node: int, card: int, slots: int) -> None:
        self.with_free[node, self.free[node, card]] -= 1
        self.free[node, card] += slots
        self.with_free[node, self.free[node, card]] += 1
