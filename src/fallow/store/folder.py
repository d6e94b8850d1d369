"""A store's marker, format version and write lock."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from fallow.model.errors import FallowError, InputError, attempting
from fallow.model.input_guards import Versioned, decode_json
from fallow.store.access import MARKER, SITE, make_folder, make_store_folder, open_lock, writing
from fallow.store.clusters import cluster_folder
from fallow.system.locks import take_lock

FORMAT_VERSION = 1


def closed(path: Path | str) -> InputError:
    advice = "A store is closed to users outside its group until its owner opens it, as docs/privacy.md describes."
    return InputError(f"cannot read {path}: permission denied. {advice}")


def check_store(folder: Path) -> None:
    marker = folder / MARKER
    try:
        if not marker.is_file():
            raise InputError(f"{folder} is not a Fallow store. Make one with: fallow import LOG --store {folder}")
        version = decode_json(marker.read_bytes(), Versioned).format_version
    except PermissionError as error:
        raise closed(marker) from error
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
    with attempting(f"use {folder} as a store"):
        make_store_folder(folder)
        if {path.name for path in folder.iterdir() if not path.name.startswith(".")} - {"lost+found"}:
            check_store(folder)
        lock = open_lock(folder)
    with lock:
        take_lock(lock, folder, wait=True, lockf=True)
        if not (folder / MARKER).exists():
            write_json(folder / MARKER, Versioned(FORMAT_VERSION))
        # Remove the partial files that a killed import left.
        for name in (f".{SITE}", ".outages", f".{MARKER}", "jobs/", "slurm/*/", "imports/"):
            for path in folder.glob(f"{name}.*.partial"):
                path.unlink(missing_ok=True)
        yield


def opened_cluster(store: Path, name: str | None) -> Path:
    """The folder of one of the store's clusters, which is made if it is new. Without a name, the store's own."""
    if name:
        with locked_store(cluster_folder(store, name)):
            pass
    return cluster_folder(store, name)


def write_json(path: Path, value: object) -> None:
    write_if_changed(path, msgspec.json.format(msgspec.json.encode(value, order="deterministic")) + b"\n")


def write_if_changed(path: Path, content: bytes) -> None:
    if not (path.exists() and path.read_bytes() == content):
        with attempting(f"write {path}", kind=FallowError):
            make_folder(path.parent)
        with writing(path) as stream:
            stream.write(content)
