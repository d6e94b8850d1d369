"""The store's MPI summaries: one small file for each launch, written by the job itself."""

import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path

import msgspec

from fallow.model.errors import InputError
from fallow.model.files import replacing
from fallow.model.limits import decode_json
from fallow.model.mpi import FORMAT_VERSION, MpiSummary
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.store.folder import check_store

FOLDER = "mpi"
_LARGEST_BYTES = 1 << 16


def check_takes_summaries(store: Path) -> None:
    check_store(store)
    folder = store / FOLDER
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write to {folder}. The store's owner can allow it with: install -d -m 1777 {folder}")


def add_summary(store: Path, summary: MpiSummary) -> None:
    check_takes_summaries(store)
    with replacing(store / FOLDER / f"{summary.job_id}-{secrets.token_hex(6)}.json") as stream:
        # Whoever may read the store may read this, whatever the job's umask.
        os.fchmod(stream.fileno(), 0o644)
        stream.write(msgspec.json.encode(summary))


def summarised_jobs(stores: tuple[Path, ...]) -> set[str]:
    return {path.name.partition("-")[0] for store in stores for path in (store / FOLDER).glob("*.json")}


def read_summaries(stores: tuple[Path, ...], job_ids: set[str]) -> tuple[list[MpiSummary], list[Notice]]:
    summaries, damaged = [], []
    for path in (path for store in stores for path in sorted((store / FOLDER).glob("*.json"))):
        if path.name.partition("-")[0] not in job_ids:
            continue
        try:
            summaries.append(_read(path))
        except (OSError, ValueError):
            damaged.append(str(path))
    text = "Some MPI summaries in the store are damaged or from a newer Fallow, and are left out."
    return summaries, [Notice("warning", text, tuple(damaged[:MAX_EXAMPLES]))] * bool(damaged)


def _read(path: Path) -> MpiSummary:
    """Any user may have put it there."""
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        data = file.read(_LARGEST_BYTES) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else b""
    summary = decode_json(data, MpiSummary)
    if summary.format_version > FORMAT_VERSION or not path.name.startswith(f"{summary.job_id}-"):
        raise ValueError(path)
    return summary
