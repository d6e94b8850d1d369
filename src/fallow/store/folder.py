"""A store's marker, format version and write lock."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from fallow.model.errors import FallowError, InputError
from fallow.model.files import replacing
from fallow.model.limits import decode_json

FORMAT_VERSION = 1
MARKER = "fallow-store.json"
_LOCK = ".lock"


class _Marker(msgspec.Struct):
    format_version: int


def check_store(folder: Path) -> None:
    marker = folder / MARKER
    if not marker.is_file():
        raise InputError(f"{folder} is not a Fallow store. Make one with: fallow import LOG --store {folder}")
    try:
        version = decode_json(marker.read_bytes(), _Marker).format_version
    except (OSError, msgspec.DecodeError) as error:
        advice = (
            f'Restore it, or if no newer Fallow has used the store, write {{"format_version": {FORMAT_VERSION}}} in it.'
        )
        raise InputError(f"cannot read {marker}: {error}. {advice}") from error
    if version != FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}; this Fallow reads {FORMAT_VERSION}. Upgrade Fallow.")


@contextmanager
def locked_store(folder: Path) -> Iterator[None]:
    """Hold the write lock of the store, which is made if the folder is new or empty."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if {path.name for path in folder.iterdir() if not path.name.startswith(".")} - {"lost+found"}:
            check_store(folder)
        lock = (folder / _LOCK).open("a")
    except OSError as error:
        raise InputError(f"cannot use {folder} as a store: {error.strerror}.") from error
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX)
        except OSError as error:
            raise FallowError(f"cannot lock {folder}: {error.strerror}. Use a file system with locks.") from error
        if not (folder / MARKER).exists():
            write_json(folder / MARKER, _Marker(FORMAT_VERSION))
        # What a killed import left.
        for pattern in (
            ".site.json.*.partial",
            ".outages.*.partial",
            f".{MARKER}.*.partial",
            "jobs/.*.partial",
            "slurm/*/.*.partial",
        ):
            for path in folder.glob(pattern):
                path.unlink(missing_ok=True)
        yield


def write_json(path: Path, value: object) -> None:
    write_if_changed(path, msgspec.json.format(msgspec.json.encode(value, order="deterministic")) + b"\n")


def write_if_changed(path: Path, content: bytes) -> None:
    if not (path.exists() and path.read_bytes() == content):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FallowError(f"cannot write {path}: {error.strerror}") from error
        with replacing(path) as stream:
            stream.write(content)
