"""Threads that each read one source again and again, and the warnings about those that fail."""

import logging
import threading
import time
from collections.abc import Callable

from fallow.model.errors import FallowError
from fallow.model.notices import Notice

_FIRST_ROUND_S = 5
_log = logging.getLogger("fallow.portal")


class Repeater:
    def __init__(self) -> None:
        self._stopped, self._troubles = threading.Event(), dict[str, Notice]()

    @property
    def troubles(self) -> list[Notice]:
        return list(self._troubles.values())

    def start(
        self, source: str, work: Callable[[], None], pause_s: Callable[[float], float], *, wait: bool = True
    ) -> None:
        """`pause_s` gets a round's seconds. With `wait`, this returns after the first round, unless that hangs."""
        tried = threading.Event()

        def loop() -> None:
            while not self._stopped.is_set():
                began = time.monotonic()
                try:
                    work()
                    self._troubles.pop(source, None)
                except Exception as error:
                    self._note(source, error)
                tried.set()
                self._stopped.wait(pause_s(time.monotonic() - began))

        threading.Thread(target=loop, name=source, daemon=True).start()
        tried.wait(_FIRST_ROUND_S * wait)

    def stop(self) -> None:
        self._stopped.set()

    def _note(self, source: str, error: Exception) -> None:
        if source not in self._troubles and not self._stopped.is_set():
            _log.warning("%s cannot be read: %s", source, error, exc_info=not isinstance(error, FallowError | OSError))
        text = f"{source} cannot be read just now, so what comes from it may be missing or old."
        self._troubles[source] = Notice("warning", text, (str(error).rpartition("` ")[2],))
