"""Writing a file so that a reader sees the old one or the new one, never a part."""

import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO

from fallow.model.errors import FallowError, InputError
from fallow.system.access import PRIVATE, Access


def check_writable(path: Path, inputs: Iterable[Path | str | None] = ()) -> None:
    """Fail now, and not after the long work, if `path` cannot be written or is one of the command's inputs."""
    if any(source and Path(source).resolve() == path.resolve() for source in inputs):
        raise InputError(f"{path} is an input, and writing would destroy it. Name another file.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist. Create it first.")
    if not os.access(path if _is_stream(path) else path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: permission denied. Choose another place.")


def write_text(path: Path | str, text: str, new: int | Access = PRIVATE) -> None:
    """Writes UTF-8 atomically. Characters that UTF-8 cannot encode are written as backslash escapes."""
    with replacing(Path(path), new) as stream:
        stream.write(text.encode(errors="backslashreplace"))


@contextmanager
def replacing(path: Path, new: int | Access = PRIVATE) -> Iterator[IO[bytes]]:
    """Opens a stream that replaces `path` atomically. An existing file keeps its mode, ACL, owner and group.

    A new file gets the access `new`. If that is a plain mode, the umask applies to it.
    """
    check_writable(path)
    if _is_stream(path):
        with path.open("wb") as stream:
            yield stream
        return
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        access = Access.of(target) if target.exists() else new
        mode = access if isinstance(access, int) else 0o600
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            if isinstance(access, Access):
                access.give(stream.fileno())
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(target)
        _flush_folder(target.parent)
    except OSError as error:
        raise FallowError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)


def _flush_folder(folder: Path) -> None:
    """Syncs the folder if the file system can, so that a power cut cannot undo a rename whose source is gone."""
    with suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _is_stream(path: Path) -> bool:
    """Whether `path` is a device or a pipe, such as /dev/stdout, which a rename would destroy."""
    return path.exists() and not path.is_file()


def keep_aside(path: Path) -> Path:
    """Renames `a.txt` to the first free one of `a-1.txt`, `a-2.txt` and so on."""
    names = (path.with_stem(f"{path.stem}-{nth}") for nth in count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def file_in_memory(name: str) -> int:
    """The descriptor of a new in-memory file. Pythons built for old systems, such as conda's, lack memfd_create."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    with tempfile.TemporaryFile(prefix=name, dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
        return os.dup(file.fileno())
