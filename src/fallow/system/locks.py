"""Exclusive locks on open files. The caller makes the file, and closing it releases the lock."""

from pathlib import Path
from typing import IO, Any

from portalocker import LOCK_EX, LOCK_NB, AlreadyLocked, LockException
from portalocker.portalocker import FlockLocker, LockfLocker

from fallow.model.errors import FallowError


def take_lock(file: IO[Any] | int, place: Path, *, wait: bool, lockf: bool = False, required: bool = True) -> bool:
    """Takes the lock, or returns False if it is held. A file system without locks is an error only if `required`.

    flock and lockf do not exclude each other, so a file must always get the same one.
    """
    try:
        (LockfLocker() if lockf else FlockLocker()).lock(file, LOCK_EX if wait else LOCK_EX | LOCK_NB)
    except LockException as error:
        if isinstance(error, AlreadyLocked) and not wait:
            return False
        if required:
            raise FallowError(f"cannot lock {place}: {error.strerror}. Use a file system with locks.") from error
    return True
