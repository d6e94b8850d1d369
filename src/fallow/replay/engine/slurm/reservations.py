"""The site's advance reservations. Backfill's own are called bookings."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.slurm.candidates import Candidates, as_bits
from fallow.replay.engine.slurm.inputs import Shapes, Windows

if TYPE_CHECKING:
    INT64_MAX: int


class Reservations:
    """`coming[:count]` are the windows that have not ended, in order of their beginning."""

    def __init__(self, windows: Windows, shapes: Shapes) -> None:
        self.count = len(windows.begin)
        self.coming = np.arange(self.count, dtype=np.int32)
        self.now = 0
        self.next_end = 0
        self.known = windows.known
        self.begin = windows.begin
        self.end = windows.end
        self.nodes = as_bits(windows.nodes)
        self.keeps_out = windows.keeps_out
        self.reservation = shapes.reservation

    def move_to(self, now: int) -> None:
        self.now = now
        if now < self.next_end:
            return
        kept = 0
        self.next_end = INT64_MAX
        for at in range(self.count):
            if self.end[self.coming[at]] > now:
                self.next_end = min(self.next_end, self.end[self.coming[at]])
                self.coming[kept] = self.coming[at]
                kept += 1
        self.count = kept

    def keep_out(self, candidates: Candidates, shape: int, since: int, limit: int) -> int:
        """Drop the nodes that are reserved for others while the job would run. Returns when any first comes back."""
        freed = INT64_MAX
        for at in range(self.count):
            window = self.coming[at]
            if self.begin[window] >= since + limit:
                break
            if self.end[window] <= since or self.known[window] > self.now:
                continue
            if self.keeps_out[window, self.reservation[shape]]:
                taken = 0
                for word in range(candidates.words):
                    taken |= candidates.capable[candidates.group[shape], word] & self.nodes[window, word]
                    candidates.bits[word] &= ~self.nodes[window, word]
                freed = min(freed, self.end[window]) if taken else freed
        return freed
