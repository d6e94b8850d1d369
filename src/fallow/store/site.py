"""What a store knows besides jobs and down time: site.json, and Slurm's own files.

The structs here are the file's format. They stay apart from the model's classes, which are free to change.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Literal

import msgspec

from fallow.formats.collection import NODES, latest_cluster
from fallow.model.cluster import Cluster, Node, Resource
from fallow.model.errors import InputError
from fallow.model.input_guards import decode_json
from fallow.model.jobs.coverage import Span, clipped, settle_coverage, union, without
from fallow.model.jobs.history import History, Trait
from fallow.model.notices import Notice
from fallow.model.timeline import ALWAYS, Timeline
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
    features: tuple[str, ...] = ()
    weight: int = 1


class _Cluster(msgspec.Struct):
    origin: Literal["flags", "file", "slurm", "header", "inferred", "generated"]
    nodes: list[_Node]
    pool: dict[Resource, int]


class _Warning(msgspec.Struct):
    text: str
    examples: tuple[str, ...] = ()


class _Earlier(msgspec.Struct):
    until: int
    cluster: _Cluster | None


class _Site(msgspec.Struct, forbid_unknown_fields=True):
    """The content of site.json. Warnings are kept by source, so that importing a corrected file clears them."""

    covers: tuple[tuple[int, int], ...] = ()
    estimated_covers: tuple[tuple[int, int], ...] = ()
    cluster: _Cluster | None = None
    traits: frozenset[Trait] = frozenset()
    warnings: dict[str, list[_Warning]] = {}
    earlier_clusters: list[_Earlier] | msgspec.UnsetType = msgspec.UNSET

    @property
    def described(self) -> Timeline[_Cluster | None]:
        return Timeline(self.cluster, tuple((era.until, era.cluster) for era in self.earlier_clusters or ()))


class SiteChange(msgspec.Struct, omit_defaults=True):
    """What one import says of the site. With `describes`, `cluster` holds in its period; null leaves that to Slurm."""

    covers: tuple[tuple[int, int], ...] = ()
    estimated_covers: tuple[tuple[int, int], ...] = ()
    traits: frozenset[Trait] = frozenset()
    warnings: dict[str, list[_Warning]] = {}
    describes: bool = False
    cluster: _Cluster | None = None
    period: tuple[int, int] | None = None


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

    def __contains__(self, name: object) -> bool:
        return name in self.paths

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)


def read_site(folder: Path) -> History:
    site = _read(folder, skip)
    snapshots = {taken.name: _Snapshot(taken) for taken in sorted(folder.glob("slurm/*/"))}
    described = site.described.map(lambda stated: _as_cluster(stated) if stated else None)
    notices = (Notice("warning", w.text, w.examples, source) for source, found in site.warnings.items() for w in found)
    return History(
        cluster=described.latest or latest_cluster(snapshots, str(folder)),
        described=described,
        covers=site.covers,
        estimated_covers=site.estimated_covers,
        traits=site.traits,
        snapshots=snapshots,
        notices=tuple(notices),
    )


def _as_cluster(stated: _Cluster) -> Cluster:
    nodes = tuple(
        Node(n.name, n.cpus, n.mem_mib, n.gpus_by_type, n.shards, n.partitions, n.features, n.weight)
        for n in stated.nodes
    )
    return Cluster(stated.origin, nodes, stated.pool)


def site_change(folder: Path, history: History) -> SiteChange:
    change = SiteChange(
        history.covers, history.estimated_covers, history.traits, {name: [] for name in history.sources}
    )
    for notice in history.notices:
        if notice.level == "warning" and notice.source:
            change.warnings.setdefault(notice.source, []).append(_Warning(notice.text, notice.examples))
    if spans := settle_coverage(history.jobs, history.covers, history.estimated_covers):
        change.period = spans[0][0], spans[-1][1]
    # A cluster described by Slurm is not copied here: it is read from the snapshots.
    if (cluster := history.cluster) and cluster.origin != "slurm":
        nodes = [
            _Node(n.name, n.cpus, n.mem_mib, dict(n.gres), n.shards, n.partitions, n.features, n.weight)
            for n in cluster.nodes
        ]
        change.describes, change.cluster = True, _Cluster(cluster.origin, nodes, dict(cluster.pool))
    elif cluster:
        # A description that was given beside snapshots overrides them. One that came before any only stood in for them.
        change.describes = not any(folder.glob(f"slurm/*/{NODES}"))
    return change


def changes_site(folder: Path, change: SiteChange) -> bool:
    site = _read(folder, put_aside)
    return _changed(site, change) != site


def add_site(folder: Path, change: SiteChange) -> None:
    write_json(folder / SITE, _changed(_read(folder, put_aside), change))


def save_site(folder: Path, copy: Path) -> None:
    write_json(copy, _read(folder, put_aside))


def rebuild_site(folder: Path, copy: Path, changes: Iterable[SiteChange]) -> None:
    """Makes site.json again from a saved copy and the changes since. A period that was lost to damage stays lost."""
    now, site = _read(folder, put_aside), reduce(_changed, changes, _read(copy.parent, skip, copy.name))
    site.covers = tuple(part for span in now.covers for part in clipped(site.covers, *span))
    site.estimated_covers = tuple(
        part for span in now.estimated_covers for part in clipped(site.estimated_covers, *span)
    )
    write_json(folder / SITE, site)


def _changed(site: _Site, change: SiteChange) -> _Site:
    described = site.described
    if change.describes:
        described = described.with_era(_era(site, change), change.cluster)
    return _Site(
        covers=union([*site.covers, *change.covers], estimated=False),
        estimated_covers=union([*site.estimated_covers, *change.estimated_covers], estimated=True),
        cluster=described.latest,
        traits=site.traits | change.traits,
        warnings={source: found for source, found in (site.warnings | change.warnings).items() if found},
        earlier_clusters=[_Earlier(*era) for era in described.earlier] or msgspec.UNSET,
    )


def _era(site: _Site, change: SiteChange) -> Span:
    """When a description holds: in its import's period, and beyond wherever nothing else is known."""
    spans = [*site.covers, *site.estimated_covers]
    if not spans or (site.described == Timeline(None) and not (site.covers and change.period)):
        return ALWAYS
    first, last = min(begin for begin, _ in spans), max(end for _, end in spans)
    begin, end = change.period or (last, ALWAYS[1])
    return ALWAYS[0] if begin <= first else begin, ALWAYS[1] if end >= last else end


def add_snapshots(folder: Path, history: History) -> None:
    for taken, files in history.snapshots.items():
        for name, text in files.items():
            write_if_changed(folder / "slurm" / taken / name, text.encode())


def uncover(folder: Path, lost: Span) -> None:
    """Removes `lost` from the store's coverage, so that a period whose jobs are lost does not count as idle."""
    site = _read(folder, put_aside)
    site.covers, site.estimated_covers = without(site.covers, lost), without(site.estimated_covers, lost)
    write_json(folder / SITE, site)


def _read(folder: Path, if_damaged: Callable[[Path], None], name: str = SITE) -> _Site:
    path = folder / name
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
