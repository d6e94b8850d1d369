"""What a store knows besides jobs and down time: site.json, and Slurm's own files.

The structs here are the file's format. They stay apart from the model's classes, which are free to change.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Literal

import msgspec

from fallow.formats.collection import latest_cluster
from fallow.model.cluster import Cluster, Node, Resource
from fallow.model.errors import InputError
from fallow.model.input_guards import decode_json
from fallow.model.jobs.coverage import Span, union, without
from fallow.model.jobs.history import ANONYMIZED, MIXED_ALIASES, History, Trait
from fallow.model.notices import Notice
from fallow.store.access import SITE
from fallow.store.damage import put_aside, skip
from fallow.store.folder import closed, write_if_changed, write_json


class _Node(msgspec.Struct, omit_defaults=True):
    name: str
    cpus: int | None = None
    mem_mib: int | None = None
    gpus_by_type: dict[str, int] = {}
    shards: int = 0
    partitions: tuple[str, ...] = ()


class _Cluster(msgspec.Struct):
    origin: Literal["flags", "file", "slurm", "header", "inferred", "generated"]
    nodes: list[_Node]
    pool: dict[Resource, int]


class _Warning(msgspec.Struct):
    text: str
    examples: tuple[str, ...] = ()


class _Site(msgspec.Struct, forbid_unknown_fields=True):
    """The content of site.json. Warnings are kept by source, so that importing a corrected file clears them."""

    covers: tuple[tuple[int, int], ...] = ()
    estimated_covers: tuple[tuple[int, int], ...] = ()
    cluster: _Cluster | None = None
    traits: frozenset[Trait] = frozenset()
    warnings: dict[str, list[_Warning]] = {}


class _Snapshot(Mapping[str, str]):
    """Reads a file only when it is asked for, because daily imports leave hundreds of snapshots."""

    def __init__(self, folder: Path) -> None:
        self.paths = {path.name: path for path in sorted(folder.glob("*.txt"))}

    def __getitem__(self, name: str) -> str:
        try:
            return self.paths[name].read_text(encoding="utf-8")
        except UnicodeError:
            skip(self.paths[name])
            return ""

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)


def read_site(folder: Path) -> History:
    site = _read(folder, skip)
    snapshots = {taken.name: _Snapshot(taken) for taken in sorted(folder.glob("slurm/*/"))}
    cluster = latest_cluster(snapshots, str(folder))
    if stated := site.cluster:
        nodes = tuple(Node(n.name, n.cpus, n.mem_mib, n.gpus_by_type, n.shards, n.partitions) for n in stated.nodes)
        cluster = Cluster(stated.origin, nodes, stated.pool)
    notices = (Notice("warning", w.text, w.examples, source) for source, found in site.warnings.items() for w in found)
    return History(
        cluster=cluster,
        covers=site.covers,
        estimated_covers=site.estimated_covers,
        traits=site.traits,
        snapshots=snapshots,
        notices=tuple(notices),
    )


def add_site(folder: Path, history: History) -> None:
    site = _read(folder, put_aside)
    site.covers = union([*site.covers, *history.covers], estimated=False)
    site.estimated_covers = union([*site.estimated_covers, *history.estimated_covers], estimated=True)
    site.traits |= history.traits
    # A cluster described by Slurm is not copied here: it is read from the newest snapshot.
    if (cluster := history.cluster) and cluster.origin != "slurm":
        nodes = [_Node(n.name, n.cpus, n.mem_mib, dict(n.gres), n.shards, n.partitions) for n in cluster.nodes]
        site.cluster = _Cluster(cluster.origin, nodes, dict(cluster.pool))
    found: dict[str, list[_Warning]] = {source: [] for source in history.sources}
    for notice in history.notices:
        if notice.level == "warning" and notice.source:
            found.setdefault(notice.source, []).append(_Warning(notice.text, notice.examples))
    site.warnings = {source: warnings for source, warnings in (site.warnings | found).items() if warnings}
    _add_snapshots(folder, history)
    write_json(folder / SITE, site)


def keep_aliases_apart(folder: Path, history: History, *, has_jobs: bool) -> None:
    """Refuses to mix anonymised and other history. The mark is written before any job, so a kill cannot hide it."""
    stored = {path.parent.name for path in folder.glob(f"slurm/*/{ANONYMIZED}")}
    new = set(history.snapshots) if history.is_anonymized else set()
    if stored != new and (stored or has_jobs):
        raise InputError(f"{MIXED_ALIASES} Import into a new store.")
    if new:
        _add_snapshots(folder, history)


def _add_snapshots(folder: Path, history: History) -> None:
    for taken, files in history.snapshots.items():
        for name, text in files.items():
            write_if_changed(folder / "slurm" / taken / name, text.encode())


def uncover(folder: Path, lost: Span) -> None:
    """Removes `lost` from the store's coverage, so that a period whose jobs are lost does not count as idle."""
    site = _read(folder, put_aside)
    site.covers, site.estimated_covers = without(site.covers, lost), without(site.estimated_covers, lost)
    write_json(folder / SITE, site)


def _read(folder: Path, if_damaged: Callable[[Path], None]) -> _Site:
    path = folder / SITE
    try:
        return decode_json(path.read_bytes(), _Site) if path.exists() else _Site()
    except PermissionError as error:
        raise closed(path) from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    except msgspec.ValidationError as error:
        raise InputError(f"{path} seems to be from a newer Fallow ({error}). Upgrade Fallow, or restore it.") from error
    except (msgspec.DecodeError, UnicodeError):
        if_damaged(path)
        return _Site()
