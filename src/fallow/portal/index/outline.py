"""All that a store knows of each cluster, but for its jobs and measurements."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import polars as pl

from fallow.ingest.choosing import UNNAMED
from fallow.ingest.clusters import stated_cluster
from fallow.ingest.inputs import Inputs
from fallow.ingest.site import account_parents, stated_site
from fallow.ingest.sources import histories_of
from fallow.ingest.stores import OUTLINE, can_stream, stored_parts
from fallow.model.cluster import Cluster
from fallow.model.jobs.coverage import Span, settle_coverage, union
from fallow.model.jobs.history import History
from fallow.slurm.hostlist import hosts_if_valid
from fallow.slurm.site import Site
from fallow.store.clusters import store_folders
from fallow.store.job_files import MONTH, encoded_month, month_file, stored_months
from fallow.store.parquet import read_sound

_NEWEST_LISTS = 500


@dataclass(frozen=True)
class Outline:
    """`history` has no jobs: those are in `files`, by month. `hosts` are nodes on which its latest jobs ran."""

    history: History
    cluster: Cluster | None
    site: Site
    parents: Mapping[str, str]
    files: Mapping[str, tuple[Path, ...]]
    hosts: frozenset[str]

    @cached_property
    def kinds_of_node(self) -> Cluster | None:
        """The cluster with one node of each kind. What it offers is the same, and much quicker to tell."""
        kinds = {repr(replace(node, name="")): node for node in self.cluster.nodes} if self.cluster else {}
        return self.cluster and replace(self.cluster, nodes=tuple(kinds.values()))

    def cluster_around(self, node_list: str | None) -> Cluster | None:
        """As much of the cluster as the verdicts on a job depend on: its own nodes, and one of each kind."""
        hosts, kinds = set(hosts_if_valid(node_list or "")), self.kinds_of_node
        own = [node for node in self.cluster.nodes if node.name in hosts] if self.cluster else []
        return kinds and replace(kinds, nodes=(*own, *(node for node in kinds.nodes if node.name not in hosts)))

    @property
    def name(self) -> str:
        """Empty for a store's only cluster, if it has no name."""
        return self.history.cluster_name or ""

    @property
    def is_named(self) -> bool:
        return self.name not in ("", UNNAMED)

    @property
    def covers(self) -> tuple[Span, ...]:
        estimated = self.history.estimated_covers
        return union([*self.history.covers, *estimated], estimated=bool(estimated))


def stamp_of(paths: Iterable[Path]) -> tuple[object, ...]:
    """A value that changes when any of the files does."""
    found = [(path, path.stat()) for path in paths if path.exists()]
    return tuple((str(path), status.st_ctime_ns, status.st_size) for path, status in found)


def history_stamp(store: Path) -> tuple[object, ...]:
    """A value that changes with each import of jobs or settings."""
    patterns = ("site.json", "outages.parquet", "slurm", "jobs/*.parquet")
    folders = store_folders(store)
    return *folders, *stamp_of(path for folder in folders for name in patterns for path in sorted(folder.glob(name)))


def read_outlines(store: Path, scratch: Path) -> dict[str, Outline]:
    """Jobs that the store does not keep by cluster and month are sorted into the folder `scratch`."""
    inputs, parts = Inputs.of(store), stored_parts(store, OUTLINE)
    is_sorted = can_stream(parts) and all(part.covers or part.estimated_covers for part in parts if part.jobs.height)
    shutil.rmtree(scratch, ignore_errors=True)
    outlines = []
    for nth, history in enumerate(histories_of(parts if is_sorted else stored_parts(store), inputs)):
        if is_sorted:
            own = [part for part in parts if part.jobs.height and part.cluster_name in (history.cluster_name, None)]
            folders = {part.stores[-1] for part in own}
        else:
            folders = {_sorted_into(scratch / str(nth), history.jobs)}
            if not history.covers:
                history = replace(history, estimated_covers=settle_coverage(history.jobs, (), history.estimated_covers))
        files = defaultdict[str, tuple[Path, ...]](tuple)
        for folder in sorted(folders):
            for month in stored_months(folder):
                files[month] += (month_file(folder, month),)
        cluster = stated_cluster(inputs, history)
        site, parents = stated_site(inputs, history, cluster), account_parents(inputs, history)
        bare = replace(history, jobs=History().jobs, other_jobs=None, outages=History().outages)
        hosts = _hosts(files[max(files)]) if files else frozenset()
        outlines.append(Outline(bare, cluster, site, parents, dict(files), hosts))
    return {outline.name: outline for outline in outlines}


def _sorted_into(folder: Path, jobs: pl.DataFrame) -> Path:
    """For a store whose files mix clusters, or whose jobs lack months."""
    (folder / "jobs").mkdir(parents=True)
    for (month,), own in jobs.group_by(MONTH):
        month_file(folder, month).write_bytes(encoded_month(own))
    return folder


def _hosts(paths: Iterable[Path]) -> frozenset[str]:
    lists = read_sound(paths, pl.Schema({"node_list": pl.String()}))["node_list"].drop_nulls()
    return frozenset(
        host for listed in lists.unique(maintain_order=True).tail(_NEWEST_LISTS) for host in hosts_if_valid(listed)
    )
