"""How long jobs waited, by size and by partition."""

from dataclasses import dataclass, replace

import polars as pl

from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import ARRIVAL, JOB_COUNT, RAN, UNFINISHED, WAIT, has
from fallow.model.jobs.waits import WaitStats, wait_stats


@dataclass(frozen=True)
class Waits:
    """Waits of jobs that started. Tables have `jobs`, the median, mean and 95th-percentile wait, and `waiting_pct`.

    `by_size` has a row for each class of sizes from `smallest` to `largest`; `by_partition` one for each `name`.
    `with_resource` covers only the jobs that held the main resource, if some did not. Jobs that still waited at
    the end are in no other figure.
    """

    overall: WaitStats
    with_resource: WaitStats | None
    still_waiting_jobs: int
    still_waiting_mean_s: float | None
    by_size: pl.DataFrame | None
    by_partition: pl.DataFrame | None


def measure_waits(scope: Scope) -> Waits | None:
    size = scope.size.ceil().cast(pl.Int64)
    jobs = scope.jobs.select("user", "partition", "run_s", "counted", "is_rerun", wait_s=WAIT, size=size)
    jobs = jobs.filter("counted", pl.col("wait_s").is_not_null())
    if jobs.is_empty():
        return None
    holders = jobs.filter(pl.col("size") > 0)
    by_size = by_partition = None
    if scope.resource != "jobs" and holders.height:
        by_size = _table(jobs.drop_nulls("size"), size_class(jobs), smallest=pl.min("size"), largest=pl.max("size"))
        by_size = by_size.sort("class").drop("class")
    if has(jobs, "partition"):
        by_partition = _table(jobs, pl.col("partition").alias("name"))
        by_partition = by_partition.sort("jobs", "name", descending=[True, False])
    queued = scope.jobs.filter("counted", UNFINISHED, pl.col("start").is_null(), ~RAN, ~pl.col("never_fits"))
    queued = queued.drop_nulls("eligible") if has(scope.jobs, "eligible") else queued
    so_far = queued.select(((scope.period[1] if scope.period else 0) - ARRIVAL).clip(lower_bound=0).mean()).item()
    with_resource = _stats(holders) if 0 < holders.height < jobs.height else None
    return Waits(_stats(jobs), with_resource, queued.height, so_far, by_size, by_partition)


def _stats(runs: pl.DataFrame) -> WaitStats:
    """A requeued job is one job, and each of its times in the queue is one wait."""
    return replace(wait_stats(runs), jobs=runs.select(JOB_COUNT).item())


def size_class(jobs: pl.DataFrame) -> pl.Expr:
    """The class of each `size`. Class bounds double, or quadruple if doubling would make too many classes."""
    step = 2 if jobs.select(pl.max("size") > 256).item() else 1
    return ((pl.col("size").clip(lower_bound=0.1).log(2) - 1e-9) / step).ceil().alias("class")


def _table(jobs: pl.DataFrame, group: pl.Expr, **more: pl.Expr) -> pl.DataFrame:
    wait = pl.col("wait_s")
    table = jobs.group_by(group).agg(
        **more,
        jobs=JOB_COUNT,
        median_wait_s=wait.median(),
        mean_wait_s=wait.mean(),
        p95_wait_s=wait.quantile(0.95, "linear"),
        waiting_pct=wait.sum(),
    )
    return table.with_columns(waiting_pct=(100 * pl.col("waiting_pct") / pl.sum("waiting_pct")).fill_nan(0))
