"""Where the cluster's hours went. Hours are resource-hours inside the period."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from fallow.model.cluster import Resource
from fallow.model.jobs import ARRIVAL, BEGAN, RAN, STOPPED, UNFINISHED, WAIT, has
from fallow.model.scope import Scope, size_in
from fallow.model.steps import Floats, Steps, buckets, common_steps, timeline
from fallow.model.units import HOUR

_OUTCOMES = {
    "COMPLETED": "completed", "TIMEOUT": "timed_out", "DEADLINE": "timed_out", "CANCELLED": "cancelled",
    "FAILED": "failed", "OUT_OF_MEMORY": "failed", "NODE_FAIL": "node_failed", "BOOT_FAIL": "node_failed",
    "PREEMPTED": "requeued", "REQUEUED": "requeued",
}  # fmt: skip
_MAX_POINTS = 400


@dataclass(frozen=True)
class Use:
    """The idle figures are None if the capacity is unknown, and `down_hours` if no down time is on record.

    `timeline` has, for each `bucket_s` from `time`, the means of `used`, `down`, `waiting_jobs` and `idle_wanted`.
    """

    resource: Resource
    capacity: int | None
    capacity_hours: float | None
    over_capacity_hours: float
    used_hours: float
    used_pct: float | None
    outside_period_hours: float
    others_hours: float
    down_hours: float | None
    idle_hours: float | None
    idle_wanted_hours: float | None
    idle_wanted_pct: float | None
    bucket_s: int
    timeline: pl.DataFrame


def measure_use(scope: Scope, resource: Resource) -> Use | None:
    """None if the log does not say when jobs ran."""
    jobs = scope.jobs
    if scope.period is None or jobs.filter(BEGAN.is_not_null()).is_empty():
        return None
    begin, end = scope.period
    size = size_in(resource, scope.cluster)
    capacity = scope.cluster.total(resource) if scope.cluster else None
    mine = jobs.filter("selected")
    used, used_by_all = Steps.of(mine, BEGAN, STOPPED, size), Steps.of(jobs, BEGAN, STOPPED, size)
    queued = _queue_spans(mine, end)
    waiting = Steps.of(queued, ARRIVAL, pl.col("left_queue"), pl.lit(1))
    wanted = Steps.of(queued, ARRIVAL, pl.col("left_queue"), size)
    down = _down(scope, resource, end)

    lengths, (busy, absent, asked) = common_steps(begin, end, used_by_all, down, wanted)
    free = np.maximum(0, (capacity or 0) - busy)
    # A draining node is listed as down while it still runs jobs.
    absent = np.minimum(absent, free)
    idle_wanted = np.minimum(free - absent, asked)
    bucket_s, edges = buckets(begin, end, most=_MAX_POINTS)

    def hours(levels: Floats) -> float:
        return float(levels @ lengths) / HOUR

    def by_bucket(levels: Floats) -> Floats:
        return Steps(begin + np.append(0, lengths.cumsum()), np.append(levels, 0)).means(edges)

    used_hours = used.mean(begin, end) * (end - begin) / HOUR
    # Jobs mostly wait for the main resource, so what idles of another says nothing about scheduling.
    knows_queue = resource == scope.resource and capacity is not None and has(jobs, "start") and has(jobs, "submit")
    total = capacity * (end - begin) / HOUR if capacity else None
    return Use(
        resource=resource,
        capacity=capacity,
        capacity_hours=total,
        over_capacity_hours=hours(np.maximum(0, busy - capacity)) if capacity else 0.0,
        used_hours=used_hours,
        used_pct=100 * used_hours / total if total else None,
        outside_period_hours=max(0.0, mine.select((size * pl.col("run_s")).sum()).item() / HOUR - used_hours),
        others_hours=0.0 if mine.height == jobs.height else max(0.0, hours(busy) - used_hours),
        down_hours=hours(absent) if capacity and len(down.times) else None,
        idle_hours=hours(free - absent) if capacity else None,
        idle_wanted_hours=hours(idle_wanted) if knows_queue else None,
        idle_wanted_pct=100 * hours(idle_wanted) / total if knows_queue and total else None,
        bucket_s=bucket_s,
        timeline=timeline(
            edges,
            used=used.means(edges),
            down=by_bucket(absent),
            waiting_jobs=waiting.means(edges),
            idle_wanted=by_bucket(idle_wanted),
        ),
    )


def timed_out(jobs: pl.DataFrame) -> pl.Expr:
    """Some logs have no state for a time-out. There, a job timed out if it ran for its whole limit."""
    if jobs["state"].eq("TIMEOUT").any() or has(jobs, "job_id_raw"):
        return pl.col("state").is_in(["TIMEOUT", "DEADLINE"]).fill_null(False)
    return ((pl.col("run_s") >= pl.col("time_limit_s")) & ~UNFINISHED).fill_null(False)


def by_outcome(scope: Scope) -> pl.DataFrame:
    """`jobs`, `hours` and `hours_pct` for each `outcome`. Hours are null if the log has no run times."""
    ended_as = pl.col("state").replace_strict(_OUTCOMES, default="other", return_dtype=pl.String).fill_null("other")
    outcome = pl.when(timed_out(scope.jobs)).then(pl.lit("timed_out")).when(UNFINISHED).then(pl.lit("unfinished"))
    return _shares(scope, outcome.otherwise(ended_as).alias("outcome"))


def by_owner(scope: Scope, column: str) -> pl.DataFrame | None:
    """The same for each user or account, as `name`, with its `mean_wait_s`."""
    return _shares(scope, pl.col(column).fill_null("(none)").alias("name")) if has(scope.jobs, column) else None


def _shares(scope: Scope, group: pl.Expr) -> pl.DataFrame:
    seconds = pl.col("run_s")
    if scope.period and not scope.jobs.filter(BEGAN.is_not_null()).is_empty():
        seconds = STOPPED.clip(*scope.period) - BEGAN.clip(*scope.period)
    jobs = scope.jobs.filter("selected").with_columns(hours=seconds * scope.size / HOUR)
    hours = pl.sum("hours") if has(jobs, "hours") else pl.lit(None, pl.Float64)
    shares = jobs.group_by(group).agg(jobs=pl.len(), hours=hours, mean_wait_s=WAIT.filter("counted").mean())
    shares = shares.with_columns(hours_pct=(100 * pl.col("hours") / pl.sum("hours")).fill_nan(None))
    return shares.sort("hours", "jobs", pl.first(), descending=[True, True, False])


def _queue_spans(jobs: pl.DataFrame, period_end: int) -> pl.DataFrame:
    """Jobs that competed for resources, with when they left the queue. Held jobs did not compete."""
    competed = RAN | pl.col("eligible").is_not_null() if has(jobs, "eligible") else pl.lit(True)
    never_started = pl.when(UNFINISHED).then(period_end).otherwise(pl.col("end").dt.epoch("s"))
    return jobs.filter(competed).with_columns(left_queue=pl.when(RAN).then(BEGAN).otherwise(never_started))


def _down(scope: Scope, resource: Resource, period_end: int) -> Steps:
    amounts = {node.name: node.amount(resource) for node in scope.cluster.nodes} if scope.cluster else {}
    amount = pl.col("node").replace_strict(amounts, default=None, return_dtype=pl.Int64)
    return Steps.of(
        scope.outages, pl.col("start").dt.epoch("s"), pl.col("end").dt.epoch("s").fill_null(period_end), amount
    )
