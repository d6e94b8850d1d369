"""The hours that jobs held, divided by how they ended and by whose they were."""

from dataclasses import dataclass

import polars as pl

from fallow.model.cluster import Resource
from fallow.model.jobs.scope import Scope, size_in
from fallow.model.jobs.table import BEGAN, JOB_COUNT, STOPPED, UNFINISHED, WAIT, has
from fallow.model.units import HOUR

_OUTCOMES = {
    "COMPLETED": "completed", "CANCELLED": "cancelled", "FAILED": "failed", "OUT_OF_MEMORY": "failed",
    "NODE_FAIL": "node_failed", "BOOT_FAIL": "node_failed", "PREEMPTED": "requeued", "REQUEUED": "requeued",
    "TIMEOUT": "timed_out", "DEADLINE": "timed_out",
}  # fmt: skip
LOST = ("timed_out", "failed", "node_failed")


@dataclass(frozen=True)
class Lost:
    """Jobs that held the resource and then failed or timed out."""

    jobs: int
    hours: float
    hours_pct: float


def records_time_outs(jobs: pl.DataFrame) -> bool:
    return jobs["state"].eq("TIMEOUT").any() or (has(jobs, "job_id_raw") and has(jobs, "state"))


def timed_out(jobs: pl.DataFrame) -> pl.Expr:
    """True for jobs that timed out. In a log without that state: jobs that reached or failed just short of a limit."""
    state, limit = pl.col("state"), pl.col("time_limit_s")
    if records_time_outs(jobs):
        return state.is_in(["TIMEOUT", "DEADLINE"]).fill_null(False)
    slack = pl.when(state != "COMPLETED").then((limit / 10).clip(upper_bound=120)).otherwise(0)
    return ((pl.col("run_s") >= limit - slack) & ~UNFINISHED).fill_null(False)


def by_outcome(scope: Scope) -> pl.DataFrame:
    """`runs`, `hours`, `mean_wait_s` and `hours_pct` for each `outcome`, and the `jobs` whose last run had it."""
    return _shares(scope, outcome(scope.jobs).alias("outcome"), jobs=(~pl.col("was_rerun")).sum(), runs=pl.len())


def by_owner(scope: Scope, column: str) -> pl.DataFrame | None:
    """`jobs`, `hours`, `mean_wait_s` and `hours_pct` for each user or account, as `name` (null if a job has none)."""
    return _shares(scope, pl.col(column).alias("name"), jobs=JOB_COUNT) if has(scope.jobs, column) else None


def measure_lost(scope: Scope) -> Lost | None:
    jobs = _with_hours(scope, "run_s", outcome=outcome(scope.jobs), size=scope.size).filter(pl.col("size") > 0)
    total = jobs.select(pl.sum("hours")).item()
    if not total or (jobs["outcome"] == "other").all():
        return None
    lost = jobs.filter(pl.col("outcome").is_in(LOST), pl.col("run_s").is_not_null())
    count, hours = lost.select(pl.len(), pl.sum("hours")).row(0)
    return Lost(count, hours, 100 * hours / total)


def outcome(jobs: pl.DataFrame) -> pl.Expr:
    ended_as = pl.col("state").replace_strict(_OUTCOMES, default="other", return_dtype=pl.String).fill_null("other")
    found = pl.when(timed_out(jobs)).then(pl.lit("timed_out")).when(UNFINISHED).then(pl.lit("unfinished"))
    return found.otherwise(ended_as)


def hours_in_period(scope: Scope, resource: Resource) -> pl.Expr:
    seconds = pl.col("run_s")
    if scope.covers and scope.jobs.select(BEGAN.is_not_null().any()).item():
        seconds = pl.sum_horizontal(STOPPED.clip(*span) - BEGAN.clip(*span) for span in scope.covers)
    return seconds * size_in(resource, scope.cluster) / HOUR


def _with_hours(scope: Scope, *columns: str | pl.Expr, **named: pl.Expr) -> pl.DataFrame:
    hours = hours_in_period(scope, scope.resource)
    return scope.jobs.select("selected", *columns, **named, hours=hours).filter("selected")


def _shares(scope: Scope, group: pl.Expr, **counts: pl.Expr) -> pl.DataFrame:
    jobs = _with_hours(scope, group, "is_rerun", "was_rerun", wait_s=pl.when("counted").then(WAIT))
    # Sorted before each sum, so that its last digit is the same on every run.
    hours = pl.col("hours").sort().sum() if has(jobs, "hours") else pl.lit(None, pl.Float64)
    shares = jobs.group_by(group.meta.output_name()).agg(**counts, hours=hours, mean_wait_s=pl.mean("wait_s"))
    shares = shares.sort("hours", "jobs", pl.first(), descending=[True, True, False])
    return shares.with_columns(hours_pct=(100 * pl.col("hours") / pl.sum("hours")).fill_nan(None))
