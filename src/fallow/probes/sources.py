"""Compiled readers of a tick's values.

After 100 ms asleep the processor's caches are cold, and Python takes seven times as long over the same driver calls as
in a hot loop. So a probe describes its calls once, as sources, and the tick makes them without the interpreter.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import cython


def _address(argument: Any) -> int:
    """An argument as a C word: a number as it is, the target of a handle or function, or a struct's address."""
    if isinstance(argument, int):
        return argument
    if isinstance(argument, ctypes.Structure):
        return ctypes.addressof(argument)
    return ctypes.cast(argument, ctypes.c_void_p).value or 0


class Call:
    """A C function of up to three numbers or pointers, that returns 0 for success."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self.keep_alive = function, arguments
        self.function = cython.cast("Function", cython.cast(cython.size_t, _address(function)))
        self.first, self.second, self.third = [*map(_address, arguments), 0, 0, 0][:3]

    def fails(self) -> bool:
        return bool(self.function(self.first, self.second, self.third))


class Source:
    """Writes some columns of the row that starts at `at`. What it leaves alone is missing."""

    def fill(self, values: Any, at: int) -> None:
        raise NotImplementedError


class Polled(Source):
    """A source that fills the columns from `first` on from a Python function."""

    def __init__(self, read: Callable[[], Sequence[float]], first: int = 0) -> None:
        self.read, self.first = read, first

    def fill(self, values: Any, at: int) -> None:
        at += self.first
        for value in self.read():
            values[at] = value
            at += 1


class Gauge(Source):
    """A source for one integer, which `call` leaves in `result`. It may also leave an error code in `status`."""

    def __init__(self, column: int, call: Call, result: Any, scale: float, status: Any) -> None:
        self.column, self.call, self.scale, self.status = column, call, scale, status
        self.is_wide = result.itemsize == 8
        self.narrow: Any = None if self.is_wide else result
        self.wide: Any = result if self.is_wide else None

    def fill(self, values: Any, at: int) -> None:
        if not self.call.fails() and not self.status[0]:
            values[at + self.column] = (self.wide[0] if self.is_wide else self.narrow[0]) * self.scale


class Turn:
    """Taking a GPM sample, and computing metrics from it and the one before. Metric n is at n × `stride` bytes."""

    def __init__(self, take: Call, compute: Call, statuses: Any, results: Any, stride: int) -> None:
        self.take, self.compute, self.statuses, self.results, self.stride = take, compute, statuses, results, stride


class Window(Source):
    """GPM metrics between one tick and the next. Two samples take turns as the newer one."""

    def __init__(self, turn: Turn, other_turn: Turn, columns: Any, zeros_are_stale: bool) -> None:
        self.turn, self.other_turn, self.columns, self.zeros_are_stale = turn, other_turn, columns, zeros_are_stale
        self.count = len(columns)
        self.has_start = not self.other_turn.take.fails()

    def fill(self, values: Any, at: int) -> None:
        turn = self.turn
        self.turn, self.other_turn = self.other_turn, turn
        had_start = self.has_start
        self.has_start = not turn.take.fails()
        if not had_start or not self.has_start or turn.compute.fails() or self.is_stale(turn):
            return
        for nth in range(self.count):
            if not turn.statuses[nth * turn.stride // 4]:
                values[at + self.columns[nth]] = turn.results[nth * turn.stride // 8]

    def is_stale(self, turn: Turn) -> bool:
        """Whether the driver's counters stood still. It then reports success, zeros and a NaN memory bandwidth."""
        marked = self.zeros_are_stale
        for nth in range(self.count):
            value = turn.results[nth * turn.stride // 8]
            if value > 0 and not turn.statuses[nth * turn.stride // 4]:
                return False
            marked = marked or value != value
        return marked
