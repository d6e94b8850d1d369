"""Nodes with a type of GPU that the site lacks."""

from dataclasses import dataclass, replace

import polars as pl

from fallow.replay.changes.add_gpus import resized_node, usual_node
from fallow.replay.changes.base import Change
from fallow.replay.rebuilding import rebuilt
from fallow.replay.scenario import Scenario
from fallow.slurm.site import Partition

# No real partition has a space in its name.
_ALL_NODES = "all nodes"


@dataclass(frozen=True)
class AddNewType(Change):
    """Nodes of a type that the site lacks, with as many CPUs and as much memory for each GPU as the type it is `like`.

    They get a partition of their own with that type's settings, so only `MoveJobs` brings jobs to them.
    """

    gpu_type: str
    like: str
    nodes: int
    node_gpus: int

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        cluster, site, name = scenario.cluster, scenario.site, f"new {self.gpu_type}"
        model = resized_node(usual_node(cluster.nodes, self.like), self.gpu_type, self.node_gpus)
        added = (replace(model, name=f"{name} {nth}", partitions=(name,), shards=0) for nth in range(self.nodes))
        old, jobs = cluster.nodes, scenario.jobs
        if not cluster.partitions:
            old = tuple(replace(node, partitions=(_ALL_NODES,)) for node in old)
            jobs = jobs.with_columns(partition=pl.lit(_ALL_NODES))
        used = jobs.filter(gpu_pool=self.like)["partition"].drop_nulls().mode().sort()
        settings = site.partitions.get(next(iter(used), ""), Partition())
        site = replace(site, partitions={**site.partitions, name: settings})
        return rebuilt(scenario.with_jobs(jobs), site, replace(cluster, nodes=(*old, *added)))
