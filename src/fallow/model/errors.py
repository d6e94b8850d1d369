"""Errors that reach the user as one message: what failed, where, and how to fix it."""

from collections.abc import Iterator
from contextlib import contextmanager


class FallowError(Exception):
    """Something failed that is not the input's fault."""

    exit_status = 1


class InputError(FallowError):
    """Bad input or usage."""

    exit_status = 2


@contextmanager
def attempting(action: str, advice: str = "", kind: type[FallowError] = InputError) -> Iterator[None]:
    """Turns an OSError into the message "cannot ACTION: its cause. ADVICE"."""
    try:
        yield
    except OSError as error:
        raise kind(f"cannot {action}: {error.strerror or error}. {advice}".rstrip()) from error
