"""Replacing the site's own names in a study."""

import re
from dataclasses import replace

import polars as pl

from fallow.formats.anonymous.settings import setting_rules
from fallow.model.cluster import Cluster
from fallow.model.jobs.scope import Scope
from fallow.model.notices import Notice
from fallow.model.options import PLURALS, Filter
from fallow.slurm.aliases import Aliases

_RESOURCE = r"(?i)(?<![\w=/])(?:gres|license|bb|fs|ic)/\S+"


def anonymized(scope: Scope) -> Scope:
    """Replaces users, accounts, QOS and partitions (often named for owners) with numbers, in order of appearance."""
    partitions = aliases(scope, "partition")
    jobs = scope.jobs.with_columns(
        user=pl.col("user").replace(aliases(scope, "user")),
        account=pl.col("account").replace(aliases(scope, "account")),
        partition=pl.col("partition").str.split(",").list.eval(pl.element().replace(partitions)).list.join(","),
        qos=pl.col("qos").replace(aliases(scope, "qos")),
        name=pl.lit(None, pl.String),
    )

    def renamed(cluster: Cluster) -> Cluster:
        nodes = (replace(node, partitions=tuple(partitions[p] for p in node.partitions)) for node in cluster.nodes)
        return replace(cluster, nodes=tuple(nodes))

    earlier = tuple((until, renamed(cluster)) for until, cluster in scope.earlier_clusters)
    return replace(scope, jobs=jobs, cluster=scope.cluster and renamed(scope.cluster), earlier_clusters=earlier)


def aliases(scope: Scope, column: str) -> dict[str, str]:
    names = scope.jobs[column].drop_nulls()
    if column != "partition":
        return _numbered(column, names.unique(maintain_order=True).to_list())
    used = names.unique(maintain_order=True).str.split(",").explode().to_list()
    clusters = (*filter(None, [scope.cluster]), *(cluster for _, cluster in scope.earlier_clusters))
    return _numbered(column, [*used, *(name for cluster in clusters for name in sorted(cluster.partitions))])


def all_aliases(scope: Scope | None, cluster: Cluster | None, more_types: list[str]) -> dict[str, dict[str, str]]:
    """Aliases for each of `user`, `account`, `partition` and `gpu_type`. A job's list of GPU types is one key."""
    types = [kind for node in cluster.nodes for kind in node.gres] if cluster else []
    if scope:
        types += scope.jobs["gpu_type"].drop_nulls().unique(maintain_order=True).to_list()
        names = {column: aliases(scope, column) for column in ("user", "account", "partition")}
    else:
        partitions = sorted(cluster.partitions if cluster else ())
        names = {"user": {}, "account": {}, "partition": _numbered("partition", partitions)}
    new = Aliases().gpu_type
    return names | {"gpu_type": {kinds: ",".join(map(new, kinds.split(","))) for kinds in (*types, *more_types)}}


def without_names(notice: Notice) -> Notice:
    return Notice(notice.level, notice.text)


def settings_without_names(texts: tuple[str, ...]) -> tuple[str, ...]:
    """Anonymises phrases about settings, where the site's words appear as in `Key=value` or `license/name`."""
    names = Aliases()
    rules = setting_rules(names)

    def setting(found: re.Match[str]) -> str:
        return f"{found[1]}={rules.get(found[1].lower(), names.words)(found[2])}"

    texts = tuple(re.sub(_RESOURCE, lambda found: names.tres(found[0]), text) for text in texts)
    return tuple(re.sub(r"(?s)(\w+)=(.*?)(?=(?: in a partition)?\Z)", setting, text, count=1) for text in texts)


def filter_without_names(where: Filter, anonymous: Scope) -> Filter:
    """A filter that chooses the same jobs as `where`, using their aliases."""
    chosen = anonymous.jobs.filter("selected")
    users, accounts, partitions, qos = (
        tuple(chosen[column].drop_nulls().unique().sort()) if column in where.names else () for column in PLURALS
    )
    return Filter(where.since, where.until, users, accounts, partitions, qos)


def _numbered(kind: str, names: list[str]) -> dict[str, str]:
    return {name: f"{kind}{nth:03}" for nth, name in enumerate(dict.fromkeys(names), 1)}
