"""Permissions in a store: a new file can be read by those who can read the folder that it goes into."""

import os
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO

from fallow.model.samples.retention import Readers
from fallow.system.access import PRIVATE, PUBLIC, Access, enterable
from fallow.system.files import replacing

MARKER, SITE, LOCK = "fallow-store.json", "site.json", ".lock"
CLUSTERS = "clusters"
# The writer's umask removes the write permissions from these modes, unless a default ACL grants them.
_MONITOR_MODES: dict[Readers, int] = {"owner": 0o600, "group": PRIVATE, "all": PUBLIC}
_chosen: ContextVar[int | None] = ContextVar("chosen_mode", default=None)


@contextmanager
def readable_by(readers: Readers) -> Iterator[None]:
    """Inside the block, new files are readable by `readers`, as a monitor's operator chose."""
    token = _chosen.set(_MONITOR_MODES[readers])
    try:
        yield
    finally:
        _chosen.reset(token)


def is_cluster_folder(folder: Path) -> bool:
    return folder.parent.name == CLUSTERS and (folder.parent.parent / MARKER).exists()


def writing(path: Path) -> AbstractContextManager[IO[bytes]]:
    return replacing(path, _for_file(path))


def make_folder(folder: Path) -> None:
    """Creates the folder, and any missing folders between it and the store."""
    if folder.is_dir():
        return
    make_folder(folder.parent)
    with suppress(FileExistsError):
        if chosen := _chosen.get():
            folder.mkdir(enterable(chosen))
        else:
            like = _inherited(folder)
            mode = enterable(like.mode) | folder.parent.stat().st_mode & stat.S_ISGID
            folder.mkdir(mode)
            made = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                Access(mode, like.owner, like.group).give(made)
            finally:
                os.close(made)


def make_store_folder(folder: Path) -> None:
    if is_cluster_folder(folder):
        make_folder(folder)
    folder.mkdir(enterable(_chosen.get() or PRIVATE), parents=True, exist_ok=True)


def open_lock(folder: Path) -> IO[bytes]:
    """Opens the folder's lock file. It must keep its inode, so it is created in place and never replaced."""
    access = _for_file(path := folder / LOCK)
    with suppress(FileExistsError):
        made = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, access if isinstance(access, int) else access.mode)
        with os.fdopen(made, "wb"):
            if isinstance(access, Access):
                access.give(made)
    return path.open("ab")


def _for_file(path: Path) -> int | Access:
    return _chosen.get() or _inherited(path)


def _inherited(path: Path) -> Access:
    """The access that a new file inherits from its folder. Other users never get write permission."""
    folder = path.parent.stat()
    mode = 0o600 | folder.st_mode & (stat.S_IRGRP | stat.S_IWGRP | stat.S_IROTH)
    # Whoever can read a lock can hold it, and so stop every import.
    is_closed = path.name == LOCK or _is_kept_closed(path)
    return Access(mode & ~stat.S_IROTH if is_closed else mode, folder.st_uid, folder.st_gid)


def _is_kept_closed(path: Path) -> bool:
    """Whether a new file must be closed to others. A store's folder may be open only by `mkdir`, or for MPI jobs.

    So a store counts as open only if others can read its marker, and what it already holds about jobs.
    """
    folder = path.parent
    if is_cluster_folder(folder):
        return False
    if not (folder / MARKER).exists():
        return path.name == MARKER and not _was_made_open(folder)
    if (folder / SITE).exists():
        return not (_others_read(folder / MARKER) and _others_read(folder / SITE))
    return not (_others_read(folder / MARKER) and (_was_made_open(folder) or _others_read(folder / "nodes")))


def _was_made_open(folder: Path) -> bool:
    """Whether the folder was opened on purpose, as by mode 2775. A setgid bit from the parent does not count."""
    own, parent = folder.stat(), folder.resolve().parent.stat()
    is_inherited = parent.st_mode & stat.S_ISGID and parent.st_gid == own.st_gid
    return bool(own.st_mode & stat.S_ISGID) and not is_inherited


def _others_read(path: Path) -> bool:
    return path.exists() and bool(path.stat().st_mode & stat.S_IROTH)
