"""Telling the user of a store's damaged files, from however deep they are met."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from fallow.model.notices import Notice

_MOST_NAMED = 20
_SKIPPED = "was skipped, so the results lack what it held. Restore it from a backup, or import its period again"
_listener: ContextVar[Callable[[Notice], None]] = ContextVar("damage_listener")
_log = logging.getLogger("fallow.store")


class DamagedError(Exception):
    pass


def skip(path: Path) -> None:
    tell(Notice("warning", f"A file of the store is damaged and {_SKIPPED}.", (str(path),)))


def put_aside(path: Path) -> None:
    """For a writer, because what comes next must still be stored."""
    aside = path.rename(path.with_suffix(f".damaged-{time.time_ns()}"))
    text = "A file of the store is damaged and was put aside, so the store lacks what it held."
    tell(Notice("warning", text, (f"{path} is now {aside.name}",)))


def tell(notice: Notice) -> None:
    _listener.get(lambda notice: _log.warning("%s", notice))(notice)


@contextmanager
def on_damage(listener: Callable[[Notice], None]) -> Iterator[None]:
    """Each file is named once. Outside such a block, damage goes to the log."""
    seen: set[Notice] = set()

    def once(notice: Notice) -> None:
        if notice not in seen and len(seen) <= _MOST_NAMED:
            seen.add(notice)
            listener(notice if len(seen) <= _MOST_NAMED else Notice("warning", "More of its files are damaged."))

    token = _listener.set(once)
    try:
        yield
    finally:
        _listener.reset(token)
