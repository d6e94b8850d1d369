"""The processes that study jobs and write exports while a request waits."""

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, LifoQueue
from typing import TypeVar

from fallow.model.errors import FallowError
from fallow.portal.child import ONE_THREAD, Child, Limits
from fallow.portal.errors import BusyError

T = TypeVar("T")
WORKERS, LIMITS = 2, Limits(seconds=60, memory_mib=1024)
# Each waiting request holds one of the server's threads, and the other pages need the rest.
_MOST_WAITING = 20
# A study is hundreds of queries on a few rows, and the streaming engine is slow to start each.
_FOR_SMALL_TABLES = ONE_THREAD | {"POLARS_ENGINE_AFFINITY": "in-memory"}
_BUSY = "the portal is busy with other requests. Try again in a moment."


class Workers:
    """A user gets one process at a time, so that nobody's heavy requests hold up everyone else's."""

    def __init__(self) -> None:
        self._children, self._free = [Child(0, _FOR_SMALL_TABLES) for _ in range(WORKERS)], LifoQueue[Child]()
        self._places = threading.Semaphore(_MOST_WAITING)
        self._turns = defaultdict[str, threading.Lock](threading.Lock)

    def start(self, warm_up: Callable[[], None]) -> None:
        for child in self._children:
            with suppress(FallowError):
                child.call(warm_up, LIMITS)
            self._free.put(child)

    def call(self, user: str, work: Callable[[], T]) -> T:
        if not self._places.acquire(blocking=False):
            raise BusyError(_BUSY)
        try:
            with self._turns[user]:
                child = self._free.get(timeout=LIMITS.seconds)
                try:
                    return child.call(work, LIMITS)
                finally:
                    self._free.put(child)
        except Empty:
            raise BusyError(_BUSY) from None
        finally:
            self._places.release()

    def close(self) -> None:
        for child in self._children:
            child.close()
