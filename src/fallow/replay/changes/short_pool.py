"""A pool of nodes for short jobs: the submit module keeps long one-node jobs off them."""

from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from fallow.model.cluster import Cluster, Node, Resource, by_kind
from fallow.model.units import MINUTE
from fallow.replay.changes.base import NEEDS_NODES, Change, Sizing, missing_nodes, span
from fallow.replay.scenario import Scenario
from fallow.slurm.missing import Missing

_FEWEST_ALIKE = 4


@dataclass(frozen=True)
class ShortPool(Change):
    """`short_pool_pct` of the nodes take no one-node job whose limit passes `short_pool_s`."""

    short_pool_pct: int
    short_pool_s: int

    order = 100
    subject = "a pool for short jobs"
    risk = (
        "To retire or rename a node of the pool, take it out of its partitions first, and delete its `NodeName` line "
        "once no job excludes it (`squeue -o '%i %x'`). Otherwise those jobs still run, but Slurm refuses to change or "
        "release them."
    )

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        nodes = pool_nodes(earlier.cluster, self.short_pool_pct)
        rule = replace(
            scenario.submit,
            short_nodes=tuple(node.name for node in nodes),
            short_s=self.short_pool_s,
            node_cpus=min((node.cpus for node in nodes if node.cpus), default=None),
            node_gpus=min((node.gpus for node in nodes if node.gpus), default=None),
        )
        return replace(scenario, submit=rule)

    @property
    def name(self) -> str:
        return f"{self.short_pool_pct}% of nodes for jobs up to {span(self.short_pool_s)}"

    def action(self, resource: Resource) -> str:
        return f"keep {self.short_pool_pct}% of the nodes for jobs of up to {span(self.short_pool_s)}"

    @classmethod
    def options(cls, sizing: Sizing) -> list[Self]:
        pcts = {len(pool_nodes(sizing.earlier.cluster, pct)): pct for pct in (10, 5)}.values()
        limits = sizing.earlier.jobs.select(pl.col("limit_s").quantile([0.25, 0.5], "lower")).item()
        return [cls(pct, -(-limit_s // MINUTE) * MINUTE) for pct in pcts for limit_s in map(int, limits) if limit_s]

    @classmethod
    def obstacle(cls, sizing: Sizing) -> str | None:
        if sizing.earlier.pooled:
            return NEEDS_NODES
        return None if pool_nodes(sizing.earlier.cluster, 5) else "the cluster has too few nodes of a kind"

    def missing(self, scenario: Scenario) -> list[Missing]:
        return missing_nodes(scenario)


def pool_nodes(cluster: Cluster, pct: int) -> list[Node]:
    """The pool: the last few nodes of each kind. Others of the kind remain, so every one-node job still fits."""
    alike = (nodes for nodes in by_kind(cluster.nodes) if len(nodes) >= _FEWEST_ALIKE)
    return [node for nodes in alike for node in nodes[-max(1, len(nodes) * pct // 100) :]]
