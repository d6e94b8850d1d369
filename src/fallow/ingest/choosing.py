"""Telling the clusters in some sources apart, and choosing one."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from fallow.formats.collection import configured_name, latest_cluster
from fallow.model.errors import InputError
from fallow.model.jobs.coverage import estimate_coverage
from fallow.model.jobs.history import MIXED_ALIASES, History, combine
from fallow.model.jobs.table import CLUSTER
from fallow.model.notices import Notice
from fallow.model.timeline import Timeline
from fallow.model.units import listed
from fallow.slurm.hostlist import hosts_if_valid

# Stands for a cluster whose log does not name it, beside others that have names.
UNNAMED = "unnamed"
# Smaller logs of one cluster may well have nothing in common.
_ENOUGH_JOBS = 20


def split(history: History) -> list[History]:
    """One source's history, as a part for each cluster in it."""
    names = sorted({name.lower() for name in history.jobs["cluster"].drop_nulls().unique()})
    if len(names) > 1:
        return [_part(history, name) for name in (*names, *[UNNAMED] * history.jobs["cluster"].has_nulls())]
    configured = configured_name(history.snapshots[max(history.snapshots)]) if history.snapshots else None
    return [replace(history, cluster_name=names[0] if names else configured)]


def _part(history: History, name: str) -> History:
    """What a source of several clusters says of one. Its periods and its description may be another's."""
    jobs = history.jobs.filter(CLUSTER.fill_null(UNNAMED) == name)
    snapshots = {taken: files for taken, files in history.snapshots.items() if configured_name(files) == name}
    described = history.cluster if history.cluster and history.cluster.origin != "slurm" else None
    fits = described and not _hosts(jobs).isdisjoint(node.name for node in described.nodes)
    return replace(
        history,
        jobs=jobs,
        cluster_name=name,
        cluster=described if fits else latest_cluster(snapshots, history.sources[0]),
        described=history.described if fits else Timeline(None),
        snapshots=snapshots,
        covers=(),
        estimated_covers=estimate_coverage(jobs),
    )


def by_cluster(parts: Sequence[History], given: str | None) -> dict[str | None, History]:
    """Joins the parts of each cluster. The `given` name goes to a cluster that has none."""
    with_jobs = [part for part in parts if part.jobs.height] or parts
    origins = {(part.is_anonymized, *part.snapshots) for part in parts if part.jobs.height}
    if len(origins) > 1 and any(is_anonymized for is_anonymized, *_ in origins):
        raise InputError(f"{MIXED_ALIASES} Collect the whole period at once.")
    names = sorted({part.cluster_name for part in with_jobs if part.cluster_name})
    if given and given not in names and any(part.cluster_name is None for part in with_jobs):
        names.append(given)

    def name_of(part: History) -> str | None:
        if part.cluster_name or not part.jobs.height:
            return part.cluster_name
        named = [other.jobs for other in with_jobs if other.cluster_name]
        if len(names) == 1 and not (named and are_apart(part.jobs, pl.concat(named))):
            return names[0]
        return given or (UNNAMED if names else None)

    found = [(name_of(part), part) for part in parts]
    clusters = sorted({name for name, part in found if name and (part.jobs.height or name in names)})
    if not clusters:
        return {given: replace(combine(parts), cluster_name=given)}
    # Down time, and other parts without jobs or a name, may be any cluster's.
    own = {name: combine([part for its, part in found if its in (name, None)]) for name in clusters}
    return {name: _with_own_outages(replace(history, cluster_name=name), clusters) for name, history in own.items()}


def _with_own_outages(history: History, clusters: list[str]) -> History:
    name, notices = history.cluster_name, history.notices
    outages = history.outages.filter(CLUSTER.fill_null(name) == name)
    others = history.outages.select(CLUSTER.drop_nulls().unique().sort()).to_series()
    if outages.is_empty() and (strangers := tuple(other for other in others if other not in clusters)):
        notices += (Notice("warning", "The down time is of other clusters, and was left out.", strangers),)
    return replace(history, outages=outages, notices=notices)


def are_apart(jobs: pl.DataFrame, others: pl.DataFrame) -> bool:
    """Whether two logs are plainly of different clusters: they share no node, or no run of the time that both cover."""
    if min(jobs.height, others.height) < _ENOUGH_JOBS:
        return False
    hosts, other_hosts = _hosts(jobs), _hosts(others)
    if hosts and other_hosts and hosts.isdisjoint(other_hosts):
        return True
    own, theirs = (
        rows.filter(pl.col("submit").is_between(rest["submit"].min(), rest["submit"].max())).height
        for rows, rest in ((jobs, others), (others, jobs))
    )
    # Not by their times, which differ if one log was read in the wrong zone.
    shared = jobs.select("job_id", "run_s").join(others, on=["job_id", "run_s"], how="semi").height
    return min(own, theirs) >= _ENOUGH_JOBS and 10 * shared < min(own, theirs)


def chosen(clusters: dict[str | None, History], given: str | None) -> list[History]:
    """The cluster of the `given` name, or all."""
    if given and given not in clusters:
        raise InputError(f"there is no cluster {given!r}. {_choices(list(clusters.values()))}")
    return [clusters[given]] if given else list(clusters.values())


def only_one(histories: Sequence[History]) -> History:
    if len(histories) > 1:
        raise InputError(f"the history is of several clusters. {_choices(histories)}")
    return histories[0]


def of_cluster(history: History) -> pl.Expr:
    """True for jobs that may be of the history's cluster. Live Slurm may be another's."""
    name = history.cluster_name
    return pl.lit(True) if name in (None, UNNAMED) else CLUSTER.fill_null(name) == name


def _choices(histories: Sequence[History]) -> str:
    names = [history.cluster_name or UNNAMED for history in histories]
    return f"Choose with --cluster-name among {listed(names)}." if names[1:] else f"The only one is {names[0]}."


def _hosts(jobs: pl.DataFrame) -> set[str]:
    return {host for node_list in jobs["node_list"].drop_nulls().unique() for host in hosts_if_valid(node_list)}
