"""Everything that the Slurm model takes as given, whatever the scheduler's settings: jobs, hardware and limits."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from fallow.model.cluster import Cluster, Resource
from fallow.model.compact import stacked
from fallow.model.jobs import ARRIVAL, BEGAN, RAN, RECORDED_BILLING, SUBMITTED, has
from fallow.model.scope import Scope
from fallow.model.units import HOUR
from fallow.replay.demands import Demands, demands_of
from fallow.replay.engine.slurm.inputs import Tree
from fallow.replay.prediction import requested
from fallow.replay.problem import Problem, arrival_shifts
from fallow.replay.slurm.associations import association_tree
from fallow.replay.slurm.limits import site_caps
from fallow.slurm.scheduling import Scheduling
from fallow.slurm.site import Site

NEVER = 2**63 - 1
# Only a log with this many jobs can show by itself that it opens on a cluster already at work.
_JOBS_TO_TELL_A_CUT = 200
_COLUMNS = (
    "job", "job_id", "user", "account", "partition", "qos", "submit_s", "nodes", "cpus", "gpus", "mem_mib", "gpu_type",
    "required_gpu_type", "mig_slices", "shards", "whole_nodes", "counted", "selected", "run_s", "limit_s", "arrival_s",
    "recorded_wait_s", "size", "share", "billing", "cancelled_s",
)  # fmt: skip
OUTAGES = pl.Schema({"node": pl.Int64(), "start": pl.Int64(), "end": pl.Int64(), "amount": pl.Int64()})


@dataclass(frozen=True)
class World:
    """`jobs` is in order of `enters_s`, when a job joins the model's queue. That is its arrival, unless the period
    opened later. A job that was running then `resumes` at its recorded start. One that never ran has no `job` number,
    and waits until `cancelled_s`. `shape` is its row in `demands`, `kind` its rows in `caps`, and `leaf` its place in
    `tree`. In `outages`, `node` is a row of `demands.capacity`. `user_caps` are in units of `size`.
    `scheduling` is the site's, with anything that has been inferred.
    """

    jobs: pl.DataFrame
    cluster: Cluster
    pooled: bool
    resource: Resource
    site: Site
    scheduling: Scheduling
    demands: Demands
    tree: Tree
    caps: pl.DataFrame
    outages: pl.DataFrame
    user_caps: Mapping[str, int] = field(default_factory=dict)

    def until(self, moment: int) -> "World":
        return replace(self, jobs=self.jobs.head(self.jobs["enters_s"].search_sorted(moment)))

    def counting_from(self, moment: int) -> "World":
        """Earlier jobs still run, but results leave them out."""
        return replace(self, jobs=self.jobs.with_columns(pl.col("counted") & (pl.col("arrival_s") >= moment)))

    def perturbed(self, seed: int) -> "World":
        shifts = pl.Series(arrival_shifts(seed, self.jobs.height))
        jobs = self.jobs.with_columns(pl.col("submit_s", "arrival_s", "enters_s") + shifts)
        return replace(self, jobs=jobs.sort("enters_s", maintain_order=True))

    def loaded(self, factor: float) -> "World":
        """The same jobs and outages, coming `factor` times as fast."""
        first: int = self.jobs["enters_s"][0]

        def sooner(*names: str) -> pl.Expr:
            return ((pl.col(names) - first) / factor).round().cast(pl.Int64) + first

        patience = pl.col("cancelled_s") - pl.col("arrival_s")
        jobs = self.jobs.with_columns(
            sooner("submit_s", "arrival_s", "enters_s"), cancelled_s=sooner("arrival_s") + patience
        )
        return replace(self, jobs=jobs, outages=self.outages.with_columns(sooner("start", "end")))

    def waiting_by_node(self, replayed: pl.DataFrame) -> dict[str, float]:
        """The counted jobs' waits in a replay, each spread over the nodes that the job could have used."""
        if self.pooled:
            return {}
        waits = replayed.filter("counted").select("job", "wait_s").join(self.jobs.select("job", "shape"), on="job")
        allowed = self.demands.allowed
        by_group = np.bincount(self.demands.group[waits["shape"].to_numpy()], waits["wait_s"].to_numpy(), len(allowed))
        by_node = (by_group / allowed.sum(axis=1).clip(1)) @ allowed
        return {node.name: float(wait_s) for node, wait_s in zip(self.cluster.nodes, by_node, strict=True)}

    def on(self, cluster: Cluster) -> "World":
        """On more or less of the same hardware. Jobs that no longer fit are left out."""
        jobs, demands = _placed(self.jobs, cluster, self.pooled)
        outages = self.outages
        if not self.pooled:
            numbers = _node_numbers(cluster)
            moved = {old: numbers[name] for name, old in _node_numbers(self.cluster).items() if name in numbers}
            outages = outages.with_columns(pl.col("node").replace_strict(moved, default=None)).drop_nulls()
        return replace(self, jobs=jobs, cluster=cluster, demands=demands, outages=outages)


def build_world(problem: Problem, scope: Scope, site: Site) -> World:
    size = scope.size.fill_null(0)
    jobs = pl.concat([problem.jobs, _waited_in_vain(scope, problem)], how="diagonal_relaxed")
    jobs = jobs.with_columns(
        size=size,
        share=_share(problem.cluster, size / (scope.capacity or 1)),
        billing=pl.coalesce(RECORDED_BILLING, "cpus", size),
    ).select(*_COLUMNS, began=BEGAN)
    opening = _opening(scope, jobs)
    resumes = (pl.col("began") < opening) & pl.col("job").is_not_null()
    jobs = jobs.with_columns(
        resumes=resumes,
        enters_s=pl.when(resumes).then("began").otherwise(pl.max_horizontal("arrival_s", opening)),
        counted=pl.col("counted") & (pl.col("arrival_s") >= opening),
    )
    jobs = jobs.drop("began")
    jobs = stacked(
        [jobs], jobs.select(pl.arg_sort_by("enters_s", "arrival_s", "submit_s", maintain_order=True)).to_series()
    )
    jobs, demands = _placed(jobs, problem.cluster, problem.pooled)
    jobs, tree = association_tree(jobs, site)
    jobs, caps = site_caps(jobs, site)
    outages = _outages(scope, problem)
    return World(
        jobs, problem.cluster, problem.pooled, scope.resource, site, site.scheduling, demands, tree, caps, outages
    )


def _share(cluster: Cluster, otherwise: pl.Expr) -> pl.Expr:
    """The larger of a job's shares of all GPUs and of all CPUs, as the submit module reckons it."""
    asked: dict[Resource, pl.Expr] = {"gpus": pl.col("gpus").fill_null(0), "cpus": requested("cpus", "cpu")}
    share = pl.max_horizontal(
        0.0, *(amount / total for name, amount in asked.items() if (total := cluster.total(name)))
    )
    return pl.when(share > 0).then(share).otherwise(otherwise)


def _waited_in_vain(scope: Scope, problem: Problem) -> pl.DataFrame:
    """Jobs that were cancelled while they waited, or that still waited at the end. Held jobs never competed."""
    last = problem.jobs.select(pl.max("arrival_s")).item()
    released = pl.col("eligible").is_not_null() | (not has(scope.jobs, "eligible"))
    unrun = scope.jobs.filter(~RAN, released, ~pl.col("never_fits"), ARRIVAL.is_not_null()).with_columns(
        submit_s=SUBMITTED,
        arrival_s=ARRIVAL,
        cancelled_s=pl.col("end").dt.epoch("s").fill_null(last),
        limit_s=pl.col("time_limit_s").fill_null(problem.jobs["limit_s"].max()),
        run_s=pl.lit(0, pl.Int64),
        counted=False,
    )
    return unrun.filter(pl.col("cancelled_s") > pl.col("arrival_s"))


def _opening(scope: Scope, jobs: pl.DataFrame) -> int:
    """Before this, the log holds only the jobs that outlasted it, so a replay would find the cluster too empty."""
    if scope.period is None or not has(jobs, "recorded_wait_s"):
        return -NEVER
    opening = scope.period[0]
    early, first = jobs.select((pl.col("arrival_s") < opening).mean(), pl.min("began")).row(0)
    is_cut = scope.opening_is_known or (jobs.height >= _JOBS_TO_TELL_A_CUT and early < 0.25 and opening - first > HOUR)
    has_later_jobs = jobs.select((pl.col("counted") & (pl.col("arrival_s") >= opening)).any()).item()
    return opening if is_cut and has_later_jobs else -NEVER


def _placed(jobs: pl.DataFrame, cluster: Cluster, pooled: bool) -> tuple[pl.DataFrame, Demands]:
    demands = demands_of(jobs, cluster, pooled=pooled)
    kept = ~(demands.weightless[demands.shape_of_job] | demands.too_large())
    return jobs.with_columns(shape=demands.shape_of_job, island=demands.island_of_job()).filter(kept), demands


def _node_numbers(cluster: Cluster) -> dict[str, int]:
    return {node.name: number for number, node in enumerate(cluster.nodes)}


def _outages(scope: Scope, problem: Problem) -> pl.DataFrame:
    if problem.pooled or scope.period is None:
        return pl.DataFrame(schema=OUTAGES)
    begin, end = scope.period
    outages = scope.outages.select(
        pl.col("node").replace_strict(_node_numbers(problem.cluster), default=None, return_dtype=pl.Int64),
        pl.col("start").dt.epoch("s").clip(begin, end),
        pl.col("end").dt.epoch("s").fill_null(end).clip(begin, end),
        amount=pl.lit(1, pl.Int64),
    )
    return outages.drop_nulls().filter(pl.col("start") < pl.col("end"))
