"""Reporting a store's damaged files to the user, from wherever in the code they are found."""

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
    """Renames a damaged file and reports it, so that a writer can still store new data in its place."""
    aside = path.rename(path.with_suffix(f".damaged-{time.time_ns()}"))
    text = "A file of the store is damaged and was put aside, so the store lacks what it held."
    tell(Notice("warning", text, (f"{path} is now {aside.name}",)))


def tell(notice: Notice) -> None:
    _listener.get(lambda notice: _log.warning("%s", notice))(notice)


@contextmanager
def on_damage(listener: Callable[[Notice], None]) -> Iterator[None]:
    """Inside the block, `listener` hears of each damaged file once. Outside, damage is logged."""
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
