"""Which job is on which GPU, on the nodes whose GPUs can be shared."""

import numpy as np

from fallow.replay.engine.slurm.inputs import Shares


class SharedGpus:
    """A job gets the first GPU with room, whoever is on it, as in Slurm. A GPU is either held whole or shared.

    `gpu_of` is each job's GPU, numbered across all nodes. The row `scratch` is a spare node for `look_ahead`.
    `with_free` counts a node's GPUs by their free slots.
    """

    def __init__(self, shares: Shares) -> None:
        self.slots_per_gpu = shares.slots_per_gpu
        self.most = shares.gpus.max()
        self.scratch = len(shares.gpus)
        self.count = np.append(shares.gpus, 0).astype(np.int32)
        self.slots = shares.slots
        self.free = np.full((self.scratch + 1, self.most), self.slots_per_gpu, np.int32)
        self.holder = np.full((self.scratch + 1, self.most), -1, np.int32)
        self.with_free = np.zeros((self.scratch + 1, self.slots_per_gpu + 1), np.int32)
        np.asarray(self.with_free)[:, -1] = self.count
        self.gpu_of = np.full(len(shares.slots), -1, np.int32)

    def seat(self, job: int, node: int, whole: int) -> None:
        """Give the job its slots, or `whole` GPUs. The node must have room."""
        for gpu in range(self.count[node]):
            if 0 < self.slots[job] <= self.free[node, gpu]:
                self._change(node, gpu, -self.slots[job])
                self.gpu_of[job] = node * self.most + gpu
                return
            if whole and self.free[node, gpu] == self.slots_per_gpu:
                self._change(node, gpu, -self.slots_per_gpu)
                self.holder[node, gpu] = job
                whole -= 1

    def unseat(self, job: int, node: int) -> None:
        if self.slots[job]:
            self._change(node, self.gpu_of[job] % self.most, self.slots[job])
            return
        for gpu in range(self.count[node]):
            if self.holder[node, gpu] == job:
                self._change(node, gpu, self.slots_per_gpu)
                self.holder[node, gpu] = -1

    def look_ahead(self, node: int) -> int:
        """A copy of the node, from which jobs can be unseated."""
        self.count[self.scratch] = self.count[node]
        for gpu in range(self.count[node]):
            self.free[self.scratch, gpu] = self.free[node, gpu]
            self.holder[self.scratch, gpu] = self.holder[node, gpu]
        for slots in range(self.slots_per_gpu + 1):
            self.with_free[self.scratch, slots] = self.with_free[node, slots]
        return self.scratch

    def unused(self, node: int) -> int:
        unused: int = self.with_free[node, self.slots_per_gpu]
        return unused

    def widest(self, node: int) -> int:
        """The most free slots on one GPU."""
        widest = self.slots_per_gpu
        while widest and not self.with_free[node, widest]:
            widest -= 1
        return widest

    def _change(self, node: int, gpu: int, slots: int) -> None:
        self.with_free[node, self.free[node, gpu]] -= 1
        self.free[node, gpu] += slots
        self.with_free[node, self.free[node, gpu]] += 1
