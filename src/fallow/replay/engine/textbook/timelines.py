"""What will be free on each node, as a step function of time."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.common.layout import Layout

if TYPE_CHECKING:
    INT64_MAX: int


class Timelines:
    """From `time[node, step]` until the next step, `room[node, resource, step]` is free. The last step never ends."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.steps = np.ones(layout.nodes, np.int32)
        self.time = np.zeros((layout.nodes, 8), np.int64)
        self.room = np.repeat(np.asarray(layout.capacity)[:, :, None], 8, axis=2)

    def earliest(self, node: int, shape: int, length: int, after: int, before: int, held_from: int) -> int:
        """The first start in [after, before) that leaves room for `length` seconds, else INT64_MAX.

        Time from `held_from` on counts as free, because the job that asks holds it already.
        """
        start = after
        last = self.steps[node] - 1
        for step in range(self._step_at(node, after), last):
            if not self._fits(node, step, shape):
                start = self.time[node, step + 1]
                if start >= before:
                    return INT64_MAX
            elif self.time[node, step + 1] >= min(start + length, held_from):
                return start
        return start if self._fits(node, last, shape) else INT64_MAX

    def add(self, node: int, shape: int, begin: int, end: int, sign: int) -> int:
        """Book (sign -1) or free (sign 1) one node's share of a shape over [begin, end)."""
        if begin >= end:
            return 0
        if self.steps[node] + 2 > self.time.shape[1]:
            self.time = np.tile(self.time, 2)
            self.room = np.tile(self.room, 2)
        first = self._cut(node, begin)
        last = self._cut(node, end)
        for resource in range(self.layout.resources):
            change = sign * self.layout.share[shape, resource]
            for step in range(first, last):
                self.room[node, resource, step] += change
        self._join(node, last)
        self._join(node, first)
        return 0

    def forget_before(self, node: int, now: int) -> None:
        past = self._step_at(node, now)
        if past:
            self._drop(node, 0, past)

    def left(self, node: int, shape: int, moment: int) -> int:
        """What would remain of the first resource with the shape on the node."""
        left: int = self.room[node, 0, self._step_at(node, moment)] - self.layout.share[shape, 0]
        return max(0, left)

    def _step_at(self, node: int, moment: int) -> int:
        low = 0
        count = self.steps[node]
        while count > 1:
            half = count >> 1
            low += half if self.time[node, low + half] <= moment else 0
            count -= half
        return low

    def _fits(self, node: int, step: int, shape: int) -> bool:
        for resource in range(self.layout.resources):
            if self.room[node, resource, step] < self.layout.share[shape, resource]:
                return False
        return True

    def _cut(self, node: int, moment: int) -> int:
        """The step that begins at `moment`, made if there is none."""
        step = self._step_at(node, moment)
        if self.time[node, step] == moment:
            return step
        count = self.steps[node]
        for later in range(count, step, -1):
            self.time[node, later] = self.time[node, later - 1]
        for resource in range(self.layout.resources):
            for later in range(count, step, -1):
                self.room[node, resource, later] = self.room[node, resource, later - 1]
        self.time[node, step + 1] = moment
        self.steps[node] += 1
        return step + 1

    def _join(self, node: int, step: int) -> None:
        """Drop a step that changes nothing."""
        if step == 0:
            return
        for resource in range(self.layout.resources):
            if self.room[node, resource, step] != self.room[node, resource, step - 1]:
                return
        self._drop(node, step, 1)

    def _drop(self, node: int, step: int, count: int) -> None:
        self.steps[node] -= count
        kept = self.steps[node]
        for later in range(step, kept):
            self.time[node, later] = self.time[node, later + count]
        for resource in range(self.layout.resources):
            for later in range(step, kept):
                self.room[node, resource, later] = self.room[node, resource, later + count]
