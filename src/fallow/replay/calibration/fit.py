"""How well a replay reproduces the log's recorded waits and use."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

import numpy as np
import polars as pl

from fallow.model.jobs.scope import Scope
from fallow.model.jobs.waits import WaitStats, wait_stats
from fallow.model.steps import Steps, buckets, timeline
from fallow.model.units import DAY, MINUTE
from fallow.replay.result import Replay

Grade = Literal["good", "fair", "poor"]
Figure = Literal["mean_wait_s", "p95_wait_s", "median_wait_s", "daily_use_error_pct"]
_GRADES: tuple[Grade, ...] = ("good", "fair", "poor")
_POINTS = 120
_GOOD_USE_ERROR_PCT, _FAIR_USE_ERROR_PCT = 5, 15


@dataclass(frozen=True)
class Fit:
    """Recorded and replayed figures for the same jobs: those that arrived from `since` on, or all.

    `daily_use_error_pct` is the mean difference in a day's use, in points of capacity. `earlier_mean_wait_ratio` is
    replayed over recorded before `since`. `timeline` has the mean number of waiting jobs in both, from each `time`.
    """

    grade: Grade
    worst_figure: Figure
    since: datetime | None
    recorded: WaitStats
    replayed: WaitStats
    daily_use_error_pct: float | None
    earlier_mean_wait_ratio: float | None
    timeline: pl.DataFrame


def measure_fit(baseline: Replay, scope: Scope, since: int | None = None, until: int | None = None) -> Fit | None:
    """Grade the replay between `since` and `until`. None if the log records no waits there."""
    known = baseline.jobs.select("user", "counted", "arrival_s", "run_s", "wait_s", "recorded_wait_s", size=scope.size)
    known = known.drop_nulls("recorded_wait_s")
    jobs = known.filter("counted")
    is_later = pl.col("arrival_s") >= since if since is not None else pl.lit(True)
    later = jobs.filter(is_later, pl.col("arrival_s") < until if until is not None else pl.lit(True))
    if later.is_empty() or scope.period is None:
        return None
    recorded, replayed = wait_stats(later.with_columns(wait_s="recorded_wait_s")), wait_stats(later)
    use_error = _daily_use_error(known, scope, max(scope.period[0], since or 0), until or scope.period[1])
    # The median is often next to nothing, so it is judged on the scale of the mean.
    slack_s = {"mean_wait_s": 0, "p95_wait_s": 0, "median_wait_s": recorded.mean_wait_s / 4}
    misfits: dict[Figure, int] = {
        figure: _misfit(getattr(recorded, figure), getattr(replayed, figure), slack_s[figure])
        for figure in ("mean_wait_s", "p95_wait_s", "median_wait_s")
    }
    misfits["daily_use_error_pct"] = sum((use_error or 0) > bar for bar in (_GOOD_USE_ERROR_PCT, _FAIR_USE_ERROR_PCT))
    worst = max(misfits, key=misfits.__getitem__)
    before, before_recorded = jobs.filter(~is_later).select(pl.sum("wait_s", "recorded_wait_s")).row(0)
    _, edges = buckets(*scope.period, most=_POINTS)
    arrival = pl.col("arrival_s")
    waiting = {
        side: Steps.of(jobs, arrival, arrival + pl.col(wait), pl.lit(1)).means(edges)
        for side, wait in (("recorded_waiting_jobs", "recorded_wait_s"), ("replayed_waiting_jobs", "wait_s"))
    }
    return Fit(
        grade=_GRADES[misfits[worst]],
        worst_figure=worst,
        since=None if since is None else datetime.fromtimestamp(since, UTC),
        recorded=recorded,
        replayed=replayed,
        daily_use_error_pct=use_error,
        earlier_mean_wait_ratio=before / before_recorded if before_recorded else None,
        timeline=timeline(edges, **waiting),
    )


def _daily_use_error(jobs: pl.DataFrame, scope: Scope, begin: int, end: int) -> float | None:
    edges = np.arange(begin, end + 1, DAY, dtype=np.float64)
    if len(edges) < 3 or not scope.capacity:
        return None
    starts = (pl.col("arrival_s") + pl.col(wait) for wait in ("recorded_wait_s", "wait_s"))
    recorded, replayed = (Steps.of(jobs, at, at + pl.col("run_s"), pl.col("size")).means(edges) for at in starts)
    return 100 * float(np.abs(recorded - replayed).mean()) / scope.capacity


def _misfit(recorded: float, replayed: float, slack_s: float) -> int:
    """0 within 25%, 1 within a factor of 2, else 2."""
    ratio = replayed / max(recorded, 1)
    # A real scheduler looks at its queue about once a minute, so a difference of two minutes is ignored.
    if abs(recorded - replayed) <= max(2 * MINUTE, slack_s) or 0.75 <= ratio <= 1.25:
        return 0
    return 1 if 0.5 <= ratio <= 2 else 2
