"""The compiled loop that wakes on a fixed grid and reads every source."""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import cython
from cython.cimports.posix.select import FD_SET, FD_ZERO, fd_set, pselect
from cython.cimports.posix.time import CLOCK_MONOTONIC, clock_gettime, timespec

from fallow.model.samples.devices import METRICS
from fallow.monitor.sampling.messages import NO_GPU


def next_due(due_ns: int, began_ns: int, now_ns: int, interval_ns: int) -> int:
    """The next time on the grid. One that is past, or too soon after a late tick, is skipped and never made up for:
    counters that are read twice in 50 ms give zeros."""
    earliest = max(now_ns, began_ns + interval_ns * 3 // 4)
    return due_ns + max(1, (earliest - due_ns + interval_ns - 1) // interval_ns) * interval_ns


def _now_ns() -> int:
    now = cython.declare(timespec)
    clock_gettime(CLOCK_MONOTONIC, cython.address(now))
    nanoseconds: int = cython.cast(cython.longlong, now.tv_sec) * 1_000_000_000 + now.tv_nsec
    return nanoseconds


def _interrupted(orders: int, until_ns: int) -> bool:
    """Sleep until `until_ns` (False), or until the file `orders` can be read (True)."""
    wait = cython.declare(timespec)
    files = cython.declare(fd_set)
    while True:
        left_ns = max(0, until_ns - _now_ns())
        wait.tv_sec, wait.tv_nsec = left_ns // 1_000_000_000, left_ns % 1_000_000_000
        FD_ZERO(cython.address(files))
        FD_SET(orders, cython.address(files))
        ready: int = pselect(
            orders + 1, cython.address(files), cython.NULL, cython.NULL, cython.address(wait), cython.NULL
        )
        if ready >= 0:
            return ready > 0


class Ticker:
    """Fills `times` and `values`, a frame at a time. `board[0]` names the GPU that is being called."""

    def __init__(self, readers: Sequence[Any], interval_ns: int, ticks_a_frame: int, board: Any, orders: int) -> None:
        self.interval_ns, self.ticks_a_frame, self.board, self.orders = interval_ns, ticks_a_frame, board, orders
        self.no_gpu = NO_GPU
        self.width = len(readers) * len(METRICS)
        placed = [(nth, reader, source) for nth, reader in enumerate(readers) for source in reader.sources]
        self.sources = [source for _, _, source in placed]
        # Empty memoryviews are refused, so each array has one item to spare.
        self.gpus = bytes([*[reader.device.index for _, reader, _ in placed], 0])
        self.offsets = array("q", [*[nth * len(METRICS) for nth, _, _ in placed], 0])
        blank = array("f", [math.nan]) * (ticks_a_frame * self.width + 1)
        self.blank = blank
        self.time_view = self.times = array("q", [0]) * ticks_a_frame
        self.value_view = self.values = array("f", blank)
        # The first reading only opens the window of the second.
        self.due_ns = _now_ns() + interval_ns
        self.read(0)

    def run(self) -> int:
        """Sample one frame. Returns the number of ticks, which is short of a frame if orders came."""
        self.value_view[:] = self.blank
        # Whatever was done since the last frame may have taken longer than a tick.
        if _now_ns() > self.due_ns + self.interval_ns // 4:
            self.due_ns = next_due(self.due_ns, 0, _now_ns(), self.interval_ns)
        for tick in range(self.ticks_a_frame):
            if _interrupted(self.orders, self.due_ns):
                return tick
            self.time_view[tick] = _now_ns()
            self.read(tick * self.width)
            self.due_ns = next_due(self.due_ns, self.time_view[tick], _now_ns(), self.interval_ns)
        return self.ticks_a_frame

    def read(self, start: int) -> None:
        for nth in range(len(self.sources)):
            source = self.sources[nth]
            self.board[0] = self.gpus[nth]
            source.fill(self.value_view, start + self.offsets[nth])
        self.board[0] = self.no_gpu
