"""The record of what each import changed in a folder of a store, from which it can be taken back."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

import msgspec

from fallow.model.input_guards import decode_json
from fallow.store.damage import skip
from fallow.store.folder import write_if_changed
from fallow.store.parquet import reading
from fallow.store.site import SiteChange, save_site
from fallow.store.undo import Undo, forget_undo, write_undo

SITE_BEFORE = "imports/site-before.json"


class Part(msgspec.Struct, frozen=True, array_like=True):
    """Samples that were stored together, from `first_ms` to `last_ms`."""

    node: str
    source: str
    name: str
    first_ms: int
    last_ms: int


class Entry(msgspec.Struct, omit_defaults=True):
    """`new` and `updated` count runs. `fingerprint` tells a repeat from another import, and `job` is its `--job`."""

    id: str
    time: datetime
    sources: tuple[str, ...]
    job: str | None = None
    fingerprint: str = ""
    new: int = 0
    updated: int = 0
    samples: int = 0
    site: SiteChange = msgspec.field(default_factory=SiteChange)
    snapshots: list[str] = []
    parts: list[Part] = []


def record_import(folder: Path, entry: Entry, undo: Mapping[str, Undo]) -> None:
    if not (folder / SITE_BEFORE).exists():
        save_site(folder, folder / SITE_BEFORE)
    for part in undo.values():
        write_undo(folder, entry.id, part)
    write_if_changed(_entry_file(folder, entry.id), msgspec.json.encode(entry, order="deterministic") + b"\n")


def record_samples(folder: Path, entry: Entry, parts: list[Part], samples: int) -> None:
    """Adds to the import's entry the parts that are new, or that it gave to another job."""
    entries = {found.id: found for found in read_entries(folder)}
    given_to = {part: found.job for found in entries.values() for part in found.parts}
    if parts := [part for part in dict.fromkeys(parts) if (part, entry.job) not in given_to.items()]:
        record_import(folder, msgspec.structs.replace(entries.get(entry.id, entry), parts=parts, samples=samples), {})


def read_entries(folder: Path) -> list[Entry]:
    """The folder's imports, oldest first."""
    entries = []
    with reading():
        for path in (folder / "imports").iterdir() if (folder / "imports").exists() else ():
            try:
                if path.suffix == ".json" and path != folder / SITE_BEFORE:
                    entries.append(decode_json(path.read_bytes(), Entry))
            except (msgspec.DecodeError, UnicodeError):
                skip(path)
    return sorted(entries, key=lambda entry: entry.time)


def forget_import(folder: Path, import_id: str) -> None:
    _entry_file(folder, import_id).unlink()
    forget_undo(folder, import_id)


def _entry_file(folder: Path, import_id: str) -> Path:
    return folder / "imports" / f"{import_id}.json"
