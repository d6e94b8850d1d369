"""One of the command's processes, as the profiler samples it. It is only read, and never stopped or signalled."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from fallow.model.samples.threads import NoStacks, State, ThreadSample
from fallow.probes.python.interpreter import TORN, Frame, Interpreter, UnknownPython
from fallow.probes.python.runtime import Runtime, find_runtime
from fallow.probes.threads import Thread, own_id, process_cpu_ns, thread_ids

# Opens a process's memory for reading, or raises OSError.
Opener = Callable[[int], int]
_MOST_THREADS, _LIST_EVERY_S, _TRIES = 32, 1, 4
# A process may become Python at any time, by exec. The looks for that get rarer, down to one in this long.
_SOONEST_LOOK_S, _LATEST_LOOK_S = 0.2, 10
_MOST, _NOTHING = 2**31 - 1, (0, 0, 0, 0, 0)
_PASSIVE, _MINOR_US = (State.WAITING, State.READING_PIPE), 5000


def open_memory(pid: int) -> int:
    return os.open(f"/proc/{pid}/mem", os.O_RDONLY)


@dataclass
class _Followed:
    """A thread, with what was last read of it. `python` is the address of its state in the interpreter."""

    thread: Thread
    is_first: bool = False
    python: int | None = None
    times_ns: tuple[int, int] | None = None
    transfers: tuple[int, int, int] | None = None
    state: State | None = None
    stack: int = 0


class Traced:
    """Follows the first thread, and those that run Python. `number` turns a stack into its number."""

    def __init__(self, pid: int, opener: Opener | None, number: Callable[[list[Frame]], int]) -> None:
        self._pid, self._opener, self._number = pid, opener, number
        self._threads = {pid: _Followed(Thread(pid, pid), is_first=True)}
        self._cpu_ns: int | None = None
        self._memory: int | None = None
        self._runtime: Runtime | None = None
        self._interpreter: Interpreter | None = None
        self._look_at, self._look_after_s = 0.0, _SOONEST_LOOK_S
        self.no_stacks: NoStacks | None = None

    def close(self) -> None:
        if self._memory is not None:
            os.close(self._memory)
        self._memory = self._interpreter = None
        for followed in self._threads.values():
            followed.python, followed.stack = None, 0

    def samples(self) -> Iterator[ThreadSample]:
        try:
            cpu_ns = process_cpu_ns(self._pid)
        except OSError:
            return
        has_run, used_us = cpu_ns != self._cpu_ns, _us(cpu_ns, self._cpu_ns)
        self._cpu_ns = cpu_ns
        if self._opener and time.monotonic() >= self._look_at:
            self._look(self._opener)
        for tid, followed in self._threads.items():
            # A thread that has not run is where it was.
            amounts = self._read(followed) if has_run or followed.state == State.RUNNING else _NOTHING
            if followed.state is not None:
                yield ThreadSample(self._pid, tid, followed.state, followed.stack, *amounts, used_us)

    def _read(self, followed: _Followed) -> tuple[int, int, int, int, int]:
        """Updates the thread's state and stack, and returns the amounts of its sample."""
        before, times_ns = followed.times_ns, followed.thread.times_ns()
        if times_ns and times_ns == before and followed.state != State.RUNNING:
            return _NOTHING
        was, is_old = followed.state, bool(self._runtime and (self._runtime.minor or 0) < 11)
        followed.times_ns, followed.state = times_ns, followed.thread.state(sleeps_in_select=is_old)
        cpu_us, queued_us = (
            (_us(*pair) for pair in zip(times_ns, before, strict=True)) if times_ns and before else (0, 0)
        )
        # Each loader worker has threads that wake for every batch, and soon wait again. They are not worth a look.
        is_minor = followed.state in _PASSIVE and cpu_us < _MINOR_US and followed.stack and not followed.is_first
        if is_minor and followed.state == was:
            return cpu_us, queued_us, 0, 0, 0
        followed.stack = self._stack(followed)
        earlier, followed.transfers = followed.transfers, followed.thread.transfers()
        pairs = zip(followed.transfers, earlier or followed.transfers, strict=True)
        kernel_us, read_kib, written_kib = (min(_MOST, max(0, now - then)) for now, then in pairs)
        return cpu_us, queued_us, kernel_us, read_kib, written_kib

    def _stack(self, followed: _Followed) -> int:
        # A stack can change while it is read, and another try mostly succeeds.
        for _ in range(_TRIES):
            with suppress(*TORN):
                return (
                    self._number(self._interpreter.stack(followed.python))
                    if self._interpreter and followed.python
                    else 0
                )
        return followed.stack

    def _look(self, opener: Opener) -> None:
        # After exec, the old memory reads as empty, even at an address that was never mapped.
        with suppress(OSError):
            if self._memory is not None and not os.pread(self._memory, 1, 0):
                self.close()
                self._look_after_s = _SOONEST_LOOK_S
        if not self._interpreter:
            self.no_stacks = self._attach(opener)
        if self._interpreter:
            with suppress(*TORN):
                self._list_threads(self._interpreter)
        most_s = _LIST_EVERY_S if self._interpreter else _LATEST_LOOK_S
        self._look_at = time.monotonic() + self._look_after_s
        self._look_after_s = min(most_s, 1.5 * self._look_after_s)

    def _attach(self, opener: Opener) -> NoStacks | None:
        try:
            self._runtime = find_runtime(self._pid)
            if not self._runtime:
                return "not_python"
            self._memory = opener(self._pid)
            self._interpreter = Interpreter(self._memory, self._runtime)
        except (UnknownPython, *TORN) as error:
            self.close()
            if isinstance(error, UnknownPython):
                return "unknown_python"
            return "not_allowed" if isinstance(error, PermissionError) else self.no_stacks
        return None

    def _list_threads(self, interpreter: Interpreter) -> None:
        is_apart = own_id(self._pid, self._pid) != self._pid
        tids = {own_id(self._pid, tid) if is_apart else tid: tid for tid in thread_ids(self._pid)}
        states = {tids[own]: state for own, state in interpreter.threads(tids).items()}
        # The oldest threads come last.
        wanted = dict.fromkeys([self._pid, *reversed(states)][:_MOST_THREADS])
        self._threads = {tid: self._threads.get(tid) or _Followed(Thread(self._pid, tid)) for tid in wanted}
        for tid, followed in self._threads.items():
            if followed.python != states.get(tid):
                followed.python = states.get(tid)
                followed.stack = self._stack(followed)


def _us(now_ns: int, before_ns: int | None) -> int:
    return 0 if before_ns is None else min(_MOST, max(0, now_ns - before_ns) // 1000)
