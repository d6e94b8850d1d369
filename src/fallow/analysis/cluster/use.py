"""Where the cluster's hours went. Hours are resource-hours inside the period."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from fallow.analysis.cluster.availability import measure_levels
from fallow.model.cluster import Resource
from fallow.model.jobs.scope import Scope, size_in
from fallow.model.jobs.table import ARRIVAL, BEGAN, RAN, STOPPED, UNFINISHED, has
from fallow.model.steps import Steps, buckets, timeline
from fallow.model.units import HOUR

_MAX_POINTS = 400


@dataclass(frozen=True)
class Use:
    """docs/output.md describes the fields. Those that need the capacity are None if it is unknown.

    The hours used, unselected, down, under maintenance, reserved and idle add up to those of the capacity and over it.
    """

    resource: Resource
    capacity: float | None
    mean_capacity: float | None
    capacity_hours: float | None
    up_hours: float | None
    over_capacity_hours: float | None
    used_hours: float
    used_pct: float | None
    full_pct: float | None
    outside_period_hours: float
    unselected_hours: float
    down_hours: float | None
    maintenance_hours: float | None
    down_pct: float | None
    reserved_hours: float | None
    idle_hours: float | None
    idle_wanted_hours: float | None
    idle_wanted_pct: float | None
    bucket_s: int
    timeline: pl.DataFrame

    def pct_of_up(self, hours: float | None) -> float | None:
        return _pct(hours, self.up_hours)


def measure_use(scope: Scope, resource: Resource) -> Use | None:
    """The use of `resource` over the scope's period, or None if the log does not say when jobs ran."""
    jobs = scope.jobs
    if scope.period is None or not jobs.select(BEGAN.is_not_null().any()).item():
        return None
    begin, end = scope.period
    size = size_in(resource, scope.cluster)
    own_size = pl.when("selected").then(size)
    own = [] if jobs["selected"].all() else [Steps.of(jobs, BEGAN, STOPPED, own_size)]
    waiting, wanted = (Steps.of(jobs, ARRIVAL, _left_queue(end), amount) for amount in (pl.lit(1), size))
    levels = measure_levels(scope, resource, size, others=[*own, wanted, waiting])
    time = levels.time
    used, idle_wanted = time.levels(own[0]) if own else levels.held, np.minimum(levels.idle, time.levels(wanted))
    used_hours, held_hours, total = time.hours(used), time.hours(levels.held), time.hours(levels.capacity) or None
    up_hours = total and levels.up_hours
    down, maintenance, reserved = (
        (time.hours(level) or (0.0 if scope.knows_outages else None)) if total else None
        for level in (levels.down, levels.maintenance, levels.reserved)
    )
    knows_queue = has(jobs, "start") and has(jobs, "submit")
    # Jobs mostly wait for the main resource, so idle capacity of another resource says nothing about scheduling.
    wanted_hours = time.hours(idle_wanted) if knows_queue and total and resource == scope.resource else None
    bucket_s, edges = buckets(begin, end, most=_MAX_POINTS)
    return Use(
        resource=resource,
        capacity=scope.cluster.total(resource) if scope.cluster else None,
        mean_capacity=total and time.mean(levels.capacity),
        capacity_hours=total,
        up_hours=up_hours,
        over_capacity_hours=total and time.hours(np.maximum(0, levels.held - levels.capacity)),
        used_hours=used_hours,
        used_pct=_pct(used_hours, up_hours),
        full_pct=_pct(held_hours, up_hours),
        outside_period_hours=max(0.0, jobs.select((own_size * pl.col("run_s")).sum()).item() / HOUR - used_hours),
        unselected_hours=max(0.0, held_hours - used_hours),
        down_hours=down,
        maintenance_hours=maintenance,
        down_pct=_pct(None if down is None and maintenance is None else (down or 0) + (maintenance or 0), total),
        reserved_hours=reserved,
        idle_hours=total and time.hours(levels.idle),
        idle_wanted_hours=wanted_hours,
        idle_wanted_pct=_pct(wanted_hours, up_hours),
        bucket_s=bucket_s,
        timeline=timeline(
            edges,
            capacity=time.means(levels.capacity, edges) if total else None,
            used=time.means(used, edges),
            unselected=time.means(levels.held - used, edges) if own else None,
            down=None if down is None else time.means(levels.down, edges),
            maintenance=None if maintenance is None else time.means(levels.maintenance, edges),
            reserved=None if reserved is None else time.means(levels.reserved, edges),
            waiting_jobs=time.means(time.levels(waiting), edges) if knows_queue else None,
            idle_wanted=None if wanted_hours is None else time.means(idle_wanted, edges),
        ),
    )


def _pct(part: float | None, whole: float | None) -> float | None:
    return 100 * part / whole if part is not None and whole and whole > 1e-9 else None


def _left_queue(period_end: int) -> pl.Expr:
    """When each selected job left the queue. Null for held jobs and jobs that never fit, which did not compete."""
    is_eligible = pl.col("eligible").is_not_null()
    competed = RAN | is_eligible | ~(is_eligible & pl.col("selected")).any()
    never_started = pl.when(UNFINISHED).then(period_end).otherwise(pl.col("end").dt.epoch("s"))
    left_queue = pl.coalesce(pl.col("start").dt.epoch("s"), BEGAN, never_started)
    return pl.when("selected", competed, ~pl.col("never_fits")).then(left_queue)
