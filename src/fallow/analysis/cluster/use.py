"""Where the cluster's hours went. Hours are resource-hours inside the period."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from fallow.model.cluster import Node, Resource
from fallow.model.jobs.scope import Scope, size_in
from fallow.model.jobs.table import ARRIVAL, BEGAN, RAN, STOPPED, UNFINISHED, has
from fallow.model.steps import Steps, Stretches, buckets, timeline
from fallow.model.units import HOUR

_MAX_POINTS = 400


@dataclass(frozen=True)
class Use:
    """The idle figures are None if the capacity is unknown, and `down_hours` if no down time is on record.

    `timeline` has, for each `bucket_s` from `time`, the means of `used`, `down`, `waiting_jobs` and `idle_wanted`.
    """

    resource: Resource
    capacity: int | None
    capacity_hours: float | None
    over_capacity_hours: float | None
    used_hours: float
    used_pct: float | None
    outside_period_hours: float
    unselected_hours: float
    down_hours: float | None
    idle_hours: float | None
    idle_wanted_hours: float | None
    idle_wanted_pct: float | None
    bucket_s: int
    timeline: pl.DataFrame


def measure_use(scope: Scope, resource: Resource) -> Use | None:
    """The use of `resource` over the scope's period, or None if the log does not say when jobs ran."""
    jobs = scope.jobs
    if scope.period is None or not jobs.select(BEGAN.is_not_null().any()).item():
        return None
    begin, end = scope.period
    size = size_in(resource, scope.cluster)
    capacity = scope.cluster.total(resource) if scope.cluster else None
    own_size, used_by_all = pl.when("selected").then(size), Steps.of(jobs, BEGAN, STOPPED, size)
    used = used_by_all if jobs["selected"].all() else Steps.of(jobs, BEGAN, STOPPED, own_size)
    waiting, wanted = (Steps.of(jobs, ARRIVAL, _left_queue(end), amount) for amount in (pl.lit(1), size))
    down = down_time(scope, lambda node: node.amount(resource), end)

    time = Stretches.of(scope.covers, used, used_by_all, down, wanted, waiting)
    busy = time.levels(used_by_all)
    free = np.maximum(0, (capacity or 0) - busy)
    # A draining node is listed as down while it still runs jobs.
    absent = np.minimum(time.levels(down), free)
    idle_wanted = np.minimum(free - absent, time.levels(wanted))
    bucket_s, edges = buckets(begin, end, most=_MAX_POINTS)
    used_hours = time.hours(time.levels(used))
    total = capacity * float(time.lengths.sum()) / HOUR if capacity else None
    knows_queue = has(jobs, "start") and has(jobs, "submit")
    # Jobs mostly wait for the main resource, so idle capacity of another resource says nothing about scheduling.
    knows_waste = knows_queue and total and resource == scope.resource
    knows_down = total and len(down.times)
    return Use(
        resource=resource,
        capacity=capacity,
        capacity_hours=total,
        over_capacity_hours=time.hours(np.maximum(0, busy - capacity)) if capacity else None,
        used_hours=used_hours,
        used_pct=100 * used_hours / total if total else None,
        outside_period_hours=max(0.0, jobs.select((own_size * pl.col("run_s")).sum()).item() / HOUR - used_hours),
        unselected_hours=max(0.0, time.hours(busy) - used_hours),
        down_hours=time.hours(absent) if knows_down else None,
        idle_hours=time.hours(free - absent) if capacity else None,
        idle_wanted_hours=time.hours(idle_wanted) if knows_waste else None,
        idle_wanted_pct=100 * time.hours(idle_wanted) / total if knows_waste and total else None,
        bucket_s=bucket_s,
        timeline=timeline(
            edges,
            used=time.means(time.levels(used), edges),
            down=time.means(absent, edges) if knows_down else None,
            waiting_jobs=time.means(time.levels(waiting), edges) if knows_queue else None,
            idle_wanted=time.means(idle_wanted, edges) if knows_waste else None,
        ),
    )


def _left_queue(period_end: int) -> pl.Expr:
    """When each selected job left the queue. Null for held jobs and jobs that never fit, which did not compete."""
    is_eligible = pl.col("eligible").is_not_null()
    competed = RAN | is_eligible | ~(is_eligible & pl.col("selected")).any()
    never_started = pl.when(UNFINISHED).then(period_end).otherwise(pl.col("end").dt.epoch("s"))
    left_queue = pl.coalesce(pl.col("start").dt.epoch("s"), BEGAN, never_started)
    return pl.when("selected", competed, ~pl.col("never_fits")).then(left_queue)


def down_time(scope: Scope, amount_of: Callable[[Node], int], period_end: int) -> Steps:
    amounts = {node.name: amount_of(node) for node in scope.cluster.nodes} if scope.cluster else {}
    amount = pl.col("node").replace_strict(amounts, default=None, return_dtype=pl.Int64)
    start, end = pl.col("start").dt.epoch("s"), pl.col("end").dt.epoch("s")
    return Steps.of(scope.outages, start, end.fill_null(period_end), amount)
