"""A scenario is all that a replay needs: a workload, a cluster over time, and a scheduler with its settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from fallow.model.cluster import Cluster, Resource
from fallow.model.jobs.scope import Scope
from fallow.model.steps import Steps, Stretches
from fallow.replay.demands import Demands, demands_of
from fallow.replay.engine.slurm.inputs import Tree
from fallow.replay.policies import Policy
from fallow.replay.sharing.plan import SharingPlan
from fallow.replay.slurm.associations import association_tree
from fallow.replay.slurm.limits import site_caps
from fallow.replay.slurm.submit import SubmitRule
from fallow.replay.workload import Workload, build_workload
from fallow.sharing.interference import Interference, site_interference
from fallow.sharing.pairs import Method, Pair
from fallow.slurm.scheduling import Scheduling
from fallow.slurm.site import Site

OUTAGES = pl.Schema({"node": pl.Int64(), "start": pl.Int64(), "end": pl.Int64(), "amount": pl.Int64()})


@dataclass(frozen=True)
class Scenario:
    """Its methods, and the changes in `replay.changes`, give a new scenario and leave this one as it is."""

    workload: Workload

    cluster: Cluster
    # A job's `shape` column is its row in these arrays.
    demands: Demands
    # A `node` is a row of `demands.capacity`.
    outages: pl.DataFrame
    # How jobs on one GPU slow each other.
    interference: Mapping[Method, Interference]

    # A textbook policy ignores `outages`, and all the fields below except `seed`.
    policy: Policy
    site: Site
    # A job's column `leaf` is its place in the fair-share tree, and `kind` picks its rows of `caps`.
    tree: Tree
    caps: pl.DataFrame
    # The site's settings, with whatever has been inferred or changed.
    scheduling: Scheduling
    submit: SubmitRule = field(default_factory=SubmitRule)
    # In units of `size`: the caps inferred for some users, and one for every user in each QOS.
    user_caps: Mapping[str, int] = field(default_factory=dict)
    user_cap: int | None = None
    sharing: SharingPlan | None = None

    # The share of the cluster's hours in which its nodes were there and up, as far as the log says.
    up_share: float = 1
    # A seed other than 0 delays each arrival by up to a minute. The spread over seeds shows how much is chance.
    seed: int = 0

    @property
    def jobs(self) -> pl.DataFrame:
        return self.workload.jobs

    @property
    def resource(self) -> Resource:
        return self.workload.resource

    @property
    def pooled(self) -> bool:
        return self.workload.pooled

    @property
    def mean_capacity(self) -> float | None:
        """The mean amount of the resource that the log shows to have been there and up."""
        total = self.cluster.total(self.resource)
        return total and total * self.up_share

    def with_jobs(self, jobs: pl.DataFrame) -> "Scenario":
        return replace(self, workload=replace(self.workload, jobs=jobs))

    def with_settings(self, **settings: Any) -> "Scenario":
        return replace(self, scheduling=replace(self.scheduling, **settings))

    def until(self, moment: int) -> "Scenario":
        return self.with_jobs(self.jobs.head(self.jobs["enters_s"].search_sorted(moment)))

    def counting_from(self, moment: int) -> "Scenario":
        """The scenario with results only for jobs that arrive from `moment` on. Earlier jobs still run."""
        return self.with_jobs(self.jobs.with_columns(pl.col("counted", "chosen") & (pl.col("arrival_s") >= moment)))

    def loaded(self, factor: float) -> "Scenario":
        """The same jobs and outages, coming `factor` times as fast."""
        first: int = self.jobs["enters_s"][0]

        def sooner(*names: str) -> pl.Expr:
            return ((pl.col(names) - first) / factor).round().cast(pl.Int64) + first

        patience = pl.col("cancelled_s") - pl.col("arrival_s")
        jobs = self.jobs.with_columns(
            sooner("submit_s", "arrival_s", "enters_s"), cancelled_s=sooner("arrival_s") + patience
        )
        return replace(self.with_jobs(jobs), outages=self.outages.with_columns(sooner("start", "end")))

    def waiting_by_node(self, replayed: pl.DataFrame) -> dict[str, float]:
        """The counted jobs' waits in a replay, each spread over the nodes that the job could have used."""
        if self.pooled:
            return {}
        waits = replayed.filter("counted").select("job", "wait_s").join(self.jobs.select("job", "shape"), on="job")
        allowed = self.demands.allowed
        by_group = np.bincount(self.demands.group[waits["shape"].to_numpy()], waits["wait_s"].to_numpy(), len(allowed))
        by_node = (by_group / allowed.sum(axis=1).clip(1)) @ allowed
        return {node.name: float(wait_s) for node, wait_s in zip(self.cluster.nodes, by_node, strict=True)}

    def on(self, cluster: Cluster) -> "Scenario":
        """The scenario on a resized cluster with the same kinds of hardware. Jobs that no longer fit are left out."""
        jobs, demands = _placed(self.jobs, cluster, self.pooled)
        outages = self.outages
        if not self.pooled:
            numbers = _node_numbers(cluster)
            moved = {old: numbers[name] for name, old in _node_numbers(self.cluster).items() if name in numbers}
            outages = outages.with_columns(pl.col("node").replace_strict(moved, default=None)).drop_nulls()
        return replace(self.with_jobs(jobs), cluster=cluster, demands=demands, outages=outages)


def build_scenario(
    scope: Scope, site: Site, policy: Policy, *, refresh_s: int | None = None, pairs: Sequence[Pair] = ()
) -> Scenario:
    """The log's jobs on the site as stated, uncalibrated. Changes that predict or share GPUs need `refresh_s`."""
    workload = build_workload(scope, policy.placement, refresh_s)
    assert scope.cluster
    jobs, demands = _placed(workload.jobs, scope.cluster, workload.pooled)
    jobs, tree = association_tree(jobs, site)
    jobs, caps = site_caps(jobs, site)
    methods: tuple[Method, ...] = ("time-slicing", "mps") if refresh_s else ()
    outages = pl.DataFrame(schema=OUTAGES) if workload.pooled else _outages(scope, scope.cluster)
    return Scenario(
        workload=replace(workload, jobs=jobs),
        cluster=scope.cluster,
        demands=demands,
        outages=outages,
        interference={method: site_interference(method, pairs) for method in methods},
        policy=policy,
        site=site,
        tree=tree,
        caps=caps,
        scheduling=site.scheduling,
        up_share=_up_share(scope, outages),
    )


def _placed(jobs: pl.DataFrame, cluster: Cluster, pooled: bool) -> tuple[pl.DataFrame, Demands]:
    demands = demands_of(jobs, cluster, pooled=pooled)
    kept = ~(demands.weightless[demands.shape_of_job] | demands.too_large())
    return jobs.with_columns(
        shape=demands.shape_of_job, island=demands.island_of(demands.shape_of_job, demands.island)
    ).filter(kept), demands


def _node_numbers(cluster: Cluster) -> dict[str, int]:
    return {node.name: number for number, node in enumerate(cluster.nodes)}


def _up_share(scope: Scope, outages: pl.DataFrame) -> float:
    if outages.is_empty() or not (scope.cluster and scope.capacity):
        return 1
    amounts = pl.Series([node.amount(scope.resource) for node in scope.cluster.nodes], dtype=pl.Float64)
    # One node's outages may overlap.
    since = pl.max_horizontal("start", pl.col("end").cum_max().shift().over("node"))
    down = Steps.of(outages.sort("start"), since, pl.col("end"), pl.lit(amounts).gather(pl.col("node")))
    time = Stretches.of(scope.covers, down)
    return max(0, 1 - time.mean(time.levels(down)) / scope.capacity) or 1


def _outages(scope: Scope, cluster: Cluster) -> pl.DataFrame:
    if scope.period is None:
        return pl.DataFrame(schema=OUTAGES)
    begin, end = scope.period
    outages = scope.outages.select("node", pl.col("start").dt.epoch("s"), end=pl.coalesce("end", "seen").dt.epoch("s"))
    # A node that was added in the period is absent until then.
    absent = [
        (name, since, until)
        for since, until, earlier in scope.eras
        for name in sorted(_node_numbers(cluster).keys() - _node_numbers(earlier).keys())
    ]
    outages = pl.concat([outages, pl.DataFrame(absent, outages.schema, orient="row")]).select(
        pl.col("node").replace_strict(_node_numbers(cluster), default=None, return_dtype=pl.Int64),
        pl.col("start").clip(begin, end),
        pl.col("end").fill_null(end).clip(begin, end),
        amount=pl.lit(1, pl.Int64),
    )
    return outages.drop_nulls().filter(pl.col("start") < pl.col("end"))
