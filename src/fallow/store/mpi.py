"""The store's MPI summaries: one small file for each launch, written by the job itself."""

import os
import secrets
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fallow.model.errors import InputError
from fallow.model.input_guards import decode_json
from fallow.model.mpi import FORMAT_VERSION, MpiSummary
from fallow.store.access import make_folder
from fallow.store.folder import check_store
from fallow.system.access import Access
from fallow.system.files import replacing

FOLDER = "mpi"
_LARGEST_BYTES = 1 << 16


@dataclass(frozen=True)
class SummaryFile:
    """`owner` and `store_owner` are user ids."""

    path: Path
    summary: MpiSummary
    owner: int
    store_owner: int


def check_takes_summaries(store: Path) -> None:
    check_store(store)
    folder = store / FOLDER
    with suppress(OSError):
        make_folder(folder)
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write to {folder}. The store's owner can allow it with: install -d -m 1777 {folder}")


def add_summary(store: Path, summary: MpiSummary) -> None:
    """Writes a summary. The file stays owned by the user, because its owner is the proof of who wrote it."""
    check_takes_summaries(store)
    folder = (store / FOLDER).stat()
    # A non-member's file gets the operators' group only in a setgid folder. Otherwise it must be world-readable.
    lacks_group = folder.st_mode & stat.S_IWOTH and not folder.st_mode & stat.S_ISGID
    access = Access(0o644 if folder.st_mode & stat.S_IROTH or lacks_group else 0o640, group=folder.st_gid)
    with replacing(store / FOLDER / f"{summary.job_id}-{secrets.token_hex(6)}.json", access) as stream:
        stream.write(msgspec.json.encode(summary))


def summarised_jobs(stores: tuple[Path, ...]) -> set[str]:
    return {path.name.partition("-")[0] for store in stores for path in (store / FOLDER).glob("*.json")}


def read_summaries(stores: tuple[Path, ...], job_ids: set[str]) -> tuple[list[SummaryFile], list[Path]]:
    """The summaries of these jobs, and the paths of the files that could not be read."""
    found, unreadable = [], []
    for store in stores:
        store_owner = store.stat().st_uid
        for path in sorted((store / FOLDER).glob("*.json")):
            if path.name.partition("-")[0] in job_ids:
                try:
                    found.append(_read(path, store_owner))
                except (OSError, ValueError):
                    unreadable.append(path)
    return found, unreadable


def _read(path: Path, store_owner: int) -> SummaryFile:
    """Reads a summary. Any user may have put the file there, so the owner is taken from the open file itself."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        data = file.read(_LARGEST_BYTES) if stat.S_ISREG(status.st_mode) else b""
    summary = decode_json(data, MpiSummary)
    if summary.format_version > FORMAT_VERSION or not path.name.startswith(f"{summary.job_id}-"):
        raise ValueError(path)
    return SummaryFile(path, summary, status.st_uid, store_owner)
