"""A partition for short jobs, on nodes that are taken from the others."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from fallow.model.cluster import Cluster, Resource
from fallow.model.units import HOUR, slurm_duration
from fallow.replay.changes.base import NEEDS_NODES, Change, Sizing, beyond_the_replay, missing_nodes, span
from fallow.replay.changes.short_pool import pool_nodes
from fallow.replay.rebuilding import chosen_users
from fallow.replay.reconfiguring import reconfigured
from fallow.replay.scenario import Scenario
from fallow.slurm.edits import Edit, add_record, partition_nodes_edits
from fallow.slurm.hostlist import fold_hosts
from fallow.slurm.missing import Missing, unlisted
from fallow.slurm.site import Partition, Site

NODES_PCT, CAUTIOUS_USERS_PCT = 10, 50
USE_ASSUMED = (
    "Every job that fits a new partition names it beside its own (range: only the jobs of "
    f"{CAUTIOUS_USERS_PCT}% of the users do)."
)
_PLANNED_S = (HOUR, 2 * HOUR, 4 * HOUR)
_PLANNED_SHARE = 0.2
# What decides who may use a partition and what a job gets there is the same in its short one.
_INHERITED = """
    AllowAccounts AllowGroups AllowQos DenyAccounts DenyQos QOS PriorityTier PriorityJobFactor PreemptMode GraceTime
    OverSubscribe DefCpuPerGPU DefMemPerCPU DefMemPerGPU DefMemPerNode MaxMemPerCPU TRESBillingWeights
    State RootOnly ReqResv Hidden AllocNodes ExclusiveUser DisableRootJobs MaxNodes MaxCPUsPerNode MaxMemPerNode
""".split()

# As scontrol shows them. In slurm.conf, AllocNodes=ALL would admit only a node of that name.
_DEFAULTS = ("N/A", "UNLIMITED", "(NULL)", "ALL", "NO", "UP")


@dataclass(frozen=True)
class ShortPartition(Change):
    """`short_nodes_pct` of each kind of node leave their partitions, each of which gets a short one beside it."""

    short_partition_s: int
    short_nodes_pct: int = NODES_PCT
    partition_users_pct: float = 100

    order = 7
    subject = "a partition for short jobs"
    kind = "policy"
    risk = (
        "Users must name the new partition too, as in `sbatch -p gpu,gpu-short`. A job that needs more nodes than its "
        "partition keeps could no longer run."
    )

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        users = chosen_users(scenario, self.partition_users_pct)
        if not scenario.cluster.partitions:
            nodes = tuple(replace(node, partitions=("main",)) for node in scenario.cluster.nodes)
            named = scenario.with_jobs(scenario.jobs.with_columns(partition=pl.lit("main")))
            scenario = named.on(replace(scenario.cluster, nodes=nodes))
        site, cluster = self._divided(scenario)
        sources = {_short(name): {name} for name in scenario.cluster.partitions if _short(name) in cluster.partitions}
        return reconfigured(scenario, site, cluster, uses_new=users, sources=sources)

    def _divided(self, today: Scenario) -> tuple[Site, Cluster]:
        site, pool = today.site, pool_nodes(today.cluster, self.short_nodes_pct)
        moved = {node.name: replace(node, partitions=tuple(map(_short, node.partitions))) for node in pool}
        added = {}
        for name in sorted({name for node in pool for name in node.partitions}):
            own = site.partitions.get(name, Partition())
            most_s = min(self.short_partition_s, own.max_time_s or self.short_partition_s)
            added[_short(name)] = replace(own, max_time_s=most_s)
        nodes = tuple(moved.get(node.name, node) for node in today.cluster.nodes)
        return replace(site, partitions={**site.partitions, **added}), replace(today.cluster, nodes=nodes)

    @property
    def name(self) -> str:
        return f"partition for jobs up to {span(self.short_partition_s)}"

    def action(self, resource: Resource) -> str:
        return (
            f"give {self.short_nodes_pct}% of each kind of node, or at least one, to a partition for jobs of up to "
            + span(self.short_partition_s)
        )

    @property
    def assumption(self) -> str:
        return USE_ASSUMED

    def variants(self) -> tuple[Self, Self]:
        return replace(self, partition_users_pct=CAUTIOUS_USERS_PCT), self

    @classmethod
    def for_plan(cls, sizing: Sizing) -> Self | None:
        limits = sizing.earlier.jobs["limit_s"]
        common = (cls(most_s) for most_s in _PLANNED_S if (limits <= most_s).sum() >= _PLANNED_SHARE * len(limits))
        return next(common, None)

    def cannot_replay(self, today: Scenario) -> str | None:
        if today.pooled:
            return NEEDS_NODES
        if taken := sorted(today.site.partitions.keys() & set(map(_short, today.cluster.partitions))):
            return f"there is a partition {taken[0]} already"
        return None if pool_nodes(today.cluster, self.short_nodes_pct) else "the cluster has under 4 nodes of each kind"

    @classmethod
    def obstacle(cls, sizing: Sizing) -> str | None:
        return beyond_the_replay(sizing)

    def missing(self, scenario: Scenario) -> list[Missing]:
        return [*missing_nodes(scenario), *unlisted(scenario.site, partitions=True)]

    def edits(self, today: Scenario) -> Iterator[Edit]:
        site, cluster = self._divided(today)
        yield from partition_nodes_edits(today.site, today.cluster, cluster)
        for name in sorted(cluster.partitions - today.cluster.partitions):
            own, nodes = site.partitions[name], fold_hosts(node.name for node in cluster.within((name,)).nodes)
            given = {key: own.lines.get(key.lower(), "") for key in _INHERITED}
            kept = {key: value for key, value in given.items() if value.upper() not in _DEFAULTS}
            yield add_record(
                f"PartitionName={name}", {"Nodes": nodes, "MaxTime": slurm_duration(own.max_time_s or 0)} | kept
            )


def _short(partition: str) -> str:
    return f"{partition}-short"
