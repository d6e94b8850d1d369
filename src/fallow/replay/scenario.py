"""A scenario is all that a replay needs: a workload, a cluster over time, and a scheduler with its settings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from fallow.model.cluster import Cluster, Node, Resource
from fallow.model.jobs.scope import Scope
from fallow.model.steps import Steps, Stretches
from fallow.model.timeline import ALWAYS, Timeline
from fallow.replay.demands import Demands, demands_of
from fallow.replay.policies import Policy
from fallow.replay.prediction import REFRESH_S
from fallow.replay.reservations import Window, reserved_windows, with_all_members
from fallow.replay.sharing.plan import SharingPlan
from fallow.replay.slurm.associations import AssociationTree, association_tree
from fallow.replay.slurm.classes import JobClass, with_classes
from fallow.replay.slurm.limits import Limits, site_limits
from fallow.replay.slurm.submit import SubmitRule
from fallow.replay.slurm.usage import USAGE
from fallow.replay.workload import Workload, build_workload
from fallow.sharing.interference import Interference, site_interference
from fallow.sharing.pairs import Method, Pair
from fallow.slurm.scheduling import Scheduling
from fallow.slurm.site import Site

OUTAGES = pl.Schema({"node": pl.Int64(), "start": pl.Int64(), "end": pl.Int64(), "amount": pl.Int64()})
# One node's outages may overlap. In order of their start, this is where each begins to add to those before it.
UNCOVERED_FROM = pl.max_horizontal("start", pl.col("end").cum_max().shift().over("node"))


@dataclass(frozen=True)
class EarlierSettings:
    """The site's configuration `until` a time, with the demands that its partitions then gave."""

    until: int
    site: Site
    demands: Demands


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
    # A job's columns `leaf`, `job_class`, `kind` and `owner_kind` are its places in these four.
    tree: AssociationTree
    classes: tuple[JobClass, ...]
    limits: Limits
    accrual: Limits
    # What users had used when the period opened.
    usage: pl.DataFrame
    # The site's settings, with whatever has been inferred or changed.
    scheduling: Scheduling
    submit: SubmitRule = field(default_factory=SubmitRule)
    # In units of `size`: the caps inferred for some users, and one for every user in each QOS.
    user_caps: Mapping[str, int] = field(default_factory=dict)
    user_cap: int | None = None
    sharing: SharingPlan | None = None
    reservations: tuple[Window, ...] = ()
    earlier_settings: tuple[EarlierSettings, ...] = ()
    # If not 0, jobs have a `recorded_priority` in place of the site's factors, and this is its usual range.
    recorded_points: int = 0
    # Nodes that left in the period. They follow the cluster's own in `demands`.
    retired: tuple[Node, ...] = ()

    # What changes have done to the counted jobs, by the fields of `JobChanges`.
    tally: Mapping[str, float] = field(default_factory=dict)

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
    def origin_s(self) -> int:
        origin: int = self.jobs["enters_s"][0]
        return origin

    @property
    def hardware(self) -> Cluster:
        return replace(self.cluster, nodes=(*self.cluster.nodes, *self.retired))

    @property
    def mean_capacity(self) -> float | None:
        """The mean amount of the resource that the log shows to have been there and up."""
        total = self.cluster.total(self.resource)
        return total and total * self.up_share

    def eras(self) -> list["Scenario"]:
        """The scenario under each of its configurations, in order."""
        return [
            *(
                replace(
                    self,
                    site=era.site,
                    scheduling=era.site.scheduling,
                    submit=SubmitRule.installed(era.site),
                    demands=era.demands,
                )
                for era in self.earlier_settings
            ),
            self,
        ]

    def as_today(self) -> "Scenario":
        """The scenario with its latest configuration throughout, which is what a change is made to."""
        return replace(self, earlier_settings=())

    def with_jobs(self, jobs: pl.DataFrame) -> "Scenario":
        return replace(self, workload=replace(self.workload, jobs=jobs))

    def with_settings(self, **settings: Any) -> "Scenario":
        return replace(self, scheduling=replace(self.scheduling, **settings))

    def tallied(self, **amounts: float) -> "Scenario":
        sums = {name: self.tally.get(name, 0) + amount for name, amount in amounts.items()}
        return replace(self, tally={**self.tally, **sums})

    def until(self, moment: int) -> "Scenario":
        return self.with_jobs(self.jobs.head(self.jobs["enters_s"].search_sorted(moment)))

    def counting_from(self, moment: int) -> "Scenario":
        """The scenario with results only for jobs that arrive from `moment` on. Earlier jobs still run."""
        return self.with_jobs(self.jobs.with_columns(pl.col("counted", "chosen") & (pl.col("arrival_s") >= moment)))

    def loaded(self, factor: float) -> "Scenario":
        """The same jobs, outages and reservations, coming `factor` times as fast."""
        first = self.origin_s

        def sooner(*names: str) -> pl.Expr:
            return ((pl.col(names) - first) / factor).round().cast(pl.Int64) + first

        def earlier(moment: int) -> int:
            return round((moment - first) / factor) + first

        patience = pl.col("cancelled_s") - pl.col("arrival_s")
        jobs = self.jobs.with_columns(
            sooner("submit_s", "arrival_s", "queued_s", "enters_s"), cancelled_s=sooner("arrival_s") + patience
        )
        windows = (
            replace(w, known=earlier(w.known), start=earlier(w.start), end=earlier(w.end)) for w in self.reservations
        )
        workload = replace(self.workload, jobs=jobs, opening_s=earlier(self.workload.opening_s))
        outages = self.outages.with_columns(sooner("start", "end"))
        return replace(self, workload=workload, outages=outages, reservations=tuple(windows))

    def waiting_by_node(self, replayed: pl.DataFrame) -> dict[str, float]:
        """The counted jobs' waits in a replay, each spread over the nodes that the job could have used."""
        if self.pooled:
            return {}
        waits = replayed.filter("counted").select("job", "wait_s").join(self.jobs.select("job", "shape"), on="job")
        allowed = self.demands.allowed
        by_group = np.bincount(self.demands.group[waits["shape"].to_numpy()], waits["wait_s"].to_numpy(), len(allowed))
        by_node = (by_group / allowed.sum(axis=1).clip(1)) @ allowed
        return {node.name: float(wait_s) for node, wait_s in zip(self.hardware.nodes, by_node, strict=True)}

    def on(self, cluster: Cluster) -> "Scenario":
        """The scenario on other hardware. Jobs that no longer fit are left out."""
        names = _node_numbers(cluster)
        retired = tuple(node for node in self.retired if node.name not in names)
        resized = replace(self.as_today(), cluster=cluster, retired=retired)
        jobs, demands = _placed(self.jobs, resized.hardware, self.pooled)
        outages = self.outages
        if not self.pooled:
            numbers = _node_numbers(resized.hardware)
            moved = {old: numbers[name] for name, old in _node_numbers(self.hardware).items() if name in numbers}
            outages = outages.with_columns(pl.col("node").replace_strict(moved, default=None)).drop_nulls()
        # A reservation of every node takes the new ones too.
        old, new = (frozenset(_node_numbers(own)) for own in (self.cluster, cluster))
        windows = tuple(replace(w, nodes=w.nodes | new) if w.nodes >= old else w for w in self.reservations)
        return replace(resized.with_jobs(jobs), demands=demands, outages=outages, reservations=windows)


def build_scenario(
    scope: Scope,
    site: Site,
    policy: Policy,
    *,
    refresh_s: int | None = None,
    pairs: Sequence[Pair] = (),
    usage: pl.DataFrame | None = None,
) -> Scenario:
    """The log's jobs on the site as stated, uncalibrated. `usage` is that at the period's opening.

    Changes that predict or share GPUs need `refresh_s`.
    """
    scope, sites = with_all_members(scope), [*(era for _, era in site.earlier), site]
    predicts = any(SubmitRule.installed(era).predicts for era in sites)
    workload = build_workload(scope, site, policy.placement, refresh_s or (REFRESH_S if predicts else None))
    assert scope.cluster
    pooled, usage = workload.pooled, pl.DataFrame(schema=USAGE) if usage is None else usage
    retired = () if pooled else scope.retired_nodes
    hardware = replace(scope.cluster, nodes=(*scope.cluster.nodes, *retired))
    jobs, demands = _placed(workload.jobs, hardware, pooled)
    earlier = tuple(_earlier_settings(scope, site, workload, hardware, demands))
    sites = [*(era.site for era in earlier), site]
    jobs, tree = association_tree(jobs, site, usage)
    jobs, classes = with_classes(jobs)
    jobs, limits, accrual = site_limits(jobs, sites, usage)
    methods: tuple[Method, ...] = ("time-slicing", "mps") if refresh_s else ()
    outages = pl.DataFrame(schema=OUTAGES) if pooled else _outages(scope, hardware)
    return Scenario(
        workload=replace(workload, jobs=jobs),
        cluster=scope.cluster,
        demands=demands,
        outages=outages,
        interference={method: site_interference(method, pairs) for method in methods},
        policy=policy,
        site=site,
        tree=tree,
        classes=classes,
        limits=limits,
        accrual=accrual,
        usage=usage,
        scheduling=site.scheduling,
        submit=SubmitRule.installed(site),
        reservations=() if pooled else reserved_windows(scope, hardware),
        earlier_settings=earlier,
        retired=retired,
        up_share=_up_share(scope, hardware, outages),
    )


def _placed(jobs: pl.DataFrame, cluster: Cluster, pooled: bool) -> tuple[pl.DataFrame, Demands]:
    demands = demands_of(jobs, cluster, pooled=pooled)
    kept = pl.Series(~(demands.weightless[demands.shape_of_job] | demands.too_large()))
    jobs = jobs.with_columns(shape=demands.shape_of_job, island=demands.island_of(demands.shape_of_job, demands.island))
    if kept.all():
        return jobs, demands
    # A job that ran goes with its own row, which has its results.
    gone = jobs.filter(~kept, pl.col("job").is_not_null())["entry_of"]
    return jobs.filter(kept, ~pl.col("entry_of").is_in(gone.implode())), demands


def _earlier_settings(
    scope: Scope, site: Site, workload: Workload, hardware: Cluster, latest: Demands
) -> Iterator[EarlierSettings]:
    """Each stretch of the period in which the site's settings, or its nodes' partitions, were other than at its end."""
    sites, clusters = (
        Timeline(site, site.earlier),
        Timeline(hardware, () if workload.pooled else scope.earlier_clusters),
    )
    for begin, end, own in sites.eras():
        for _, until, cluster in clusters.eras((begin, end)):
            then = {node.name: node.partitions for node in cluster.nodes if node.partitions}
            nodes = tuple(replace(node, partitions=then.get(node.name, node.partitions)) for node in hardware.nodes)
            demands = latest
            if nodes != hardware.nodes and hardware.partitions:
                found = demands_of(workload.jobs, replace(hardware, nodes=nodes), pooled=False)
                demands = replace(latest, allowed=found.allowed, members=found.members)
            if until < ALWAYS[1] and (site.earlier or demands is not latest):
                yield EarlierSettings(until, own, demands)


def _node_numbers(cluster: Cluster) -> dict[str, int]:
    return {node.name: number for number, node in enumerate(cluster.nodes)}


def _up_share(scope: Scope, hardware: Cluster, outages: pl.DataFrame) -> float:
    if outages.is_empty() or not scope.capacity:
        return 1
    amounts = pl.Series([node.amount(scope.resource) for node in hardware.nodes], dtype=pl.Float64)
    down = Steps.of(outages.sort("start"), UNCOVERED_FROM, pl.col("end"), pl.lit(amounts).gather(pl.col("node")))
    time = Stretches.of(scope.covers, down)
    return max(0, float(amounts.sum()) - time.mean(time.levels(down))) / scope.capacity or 1


def _outages(scope: Scope, cluster: Cluster) -> pl.DataFrame:
    if scope.period is None:
        return pl.DataFrame(schema=OUTAGES)
    begin, end = scope.period
    outages = scope.outages.select("node", pl.col("start").dt.epoch("s"), end=pl.coalesce("end", "seen").dt.epoch("s"))
    # A node is absent until it was added, and after it was retired.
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
