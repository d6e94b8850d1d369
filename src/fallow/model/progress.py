"""Progress of long work. The command line installs a listener; as a library, Fallow is silent."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, float | None], None]
_listener: ContextVar[Listener | None] = ContextVar("progress_listener", default=None)


def report_progress(task: str, fraction: float | None = None) -> None:
    listener = _listener.get()
    if listener is not None:
        listener(task, fraction)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def as_part_of(task: str, first: float, last: float) -> Iterator[None]:
    """Reports progress inside the block as progress of `task`, from the fraction `first` to `last`."""
    outer = _listener.get()
    with listening(lambda _, fraction: outer(task, first + (last - first) * (fraction or 0)) if outer else None):
        yield
