"""Signals that stop a sweep, as events in its loop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class Signals:
    """The file descriptor `wake` becomes readable when a signal has come, or a child has ended."""

    def __init__(self, wake: int) -> None:
        self.wake = wake
        self.received: list[int] = []

    def take(self) -> None:
        with suppress(BlockingIOError):
            self.received += [number for number in os.read(self.wake, 4096) if number in _STOPPING]


@contextmanager
def catching_signals() -> Iterator[Signals]:
    """Catch the stopping signals, if this is the main thread. One that is ignored, as under nohup, stays so."""
    wake, tell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [*(n for n in _STOPPING if signal.getsignal(n) != signal.SIG_IGN), signal.SIGCHLD] if is_main else []
    wakeup = signal.set_wakeup_fd(tell, warn_on_full_buffer=False) if is_main else -1
    handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    try:
        yield Signals(wake)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if is_main:
            signal.set_wakeup_fd(wakeup)
        os.close(wake)
        os.close(tell)
