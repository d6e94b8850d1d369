"""Replacing the names in a study's input."""

from dataclasses import replace

import polars as pl

from fallow.model.notices import Notice
from fallow.model.options import Filter
from fallow.model.scope import Scope


def anonymized(scope: Scope) -> Scope:
    """Users, accounts and partitions are numbered in order of appearance. Partitions are often named for owners."""
    jobs = scope.jobs
    partitions = aliases(scope, "partition")
    jobs = jobs.with_columns(
        user=pl.col("user").replace(aliases(scope, "user")),
        account=pl.col("account").replace(aliases(scope, "account")),
        partition=pl.col("partition").str.split(",").list.eval(pl.element().replace(partitions)).list.join(","),
        name=pl.lit(None, pl.String),
    )
    cluster = scope.cluster
    if cluster:
        nodes = (
            replace(n, partitions=tuple(partitions.get(p, f"unused {p}") for p in n.partitions)) for n in cluster.nodes
        )
        cluster = replace(cluster, nodes=tuple(nodes))
    return replace(scope, jobs=jobs, cluster=cluster)


def aliases(scope: Scope, column: str) -> dict[str, str]:
    names = scope.jobs[column].drop_nulls()
    names = names.str.split(",").explode() if column == "partition" else names
    return {name: f"{column}{nth:03}" for nth, name in enumerate(names.unique(maintain_order=True), 1)}


def without_names(notice: Notice) -> Notice:
    return Notice(notice.level, notice.text)


def filter_without_names(where: Filter, anonymous: Scope) -> Filter:
    """The same choice of jobs, by their new names."""
    chosen = anonymous.jobs.filter("selected")
    users, accounts, partitions = (
        tuple(chosen[column].drop_nulls().unique().sort()) if column in where.names else ()
        for column in ("user", "account", "partition")
    )
    return Filter(where.since, where.until, users, accounts, partitions)
