"""How well a replay reproduces the recorded waits."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from fallow.model.steps import Steps, buckets, timeline
from fallow.model.units import MINUTE
from fallow.model.waits import WaitStats, wait_stats
from fallow.replay.runner import Replay

Grade = Literal["good", "fair", "poor"]
_GRADES: tuple[Grade, ...] = ("good", "fair", "poor")
_POINTS = 120


@dataclass(frozen=True)
class Fit:
    """Both sides cover the same jobs. `timeline` has the mean number waiting on each side, from each `time`."""

    grade: Grade
    worst_figure: Literal["mean_wait_s", "p95_wait_s"]
    recorded: WaitStats
    replayed: WaitStats
    timeline: pl.DataFrame


def measure_fit(baseline: Replay, period: tuple[int, int] | None) -> Fit | None:
    """None if the log records no waits."""
    jobs = baseline.jobs.filter("counted", pl.col("recorded_wait_s").is_not_null())
    if jobs.is_empty() or period is None:
        return None
    recorded, replayed = wait_stats(jobs.with_columns(wait_s="recorded_wait_s")), wait_stats(jobs)
    _, edges = buckets(*period, most=_POINTS)
    arrival = pl.col("arrival_s")
    waiting = {
        side: Steps.of(jobs, arrival, arrival + pl.col(wait), pl.lit(1)).means(edges)
        for side, wait in (("recorded_waiting_jobs", "recorded_wait_s"), ("replayed_waiting_jobs", "wait_s"))
    }
    return Fit(*_grade(recorded, replayed), recorded, replayed, timeline(edges, **waiting))


def _grade(recorded: WaitStats, replayed: WaitStats) -> tuple[Grade, Literal["mean_wait_s", "p95_wait_s"]]:
    """By the worse of the mean and the 95th percentile."""
    by_mean = _misfit(recorded.mean_wait_s, replayed.mean_wait_s)
    by_tail = _misfit(recorded.p95_wait_s, replayed.p95_wait_s)
    return _GRADES[max(by_mean, by_tail)], "mean_wait_s" if by_mean >= by_tail else "p95_wait_s"


def _misfit(recorded: float, replayed: float) -> int:
    """0 within 25%, 1 within a factor of 2, else 2."""
    ratio = replayed / max(recorded, 1)
    # A real scheduler looks at its queue about once a minute, so a difference of two is no misfit.
    if abs(recorded - replayed) <= 2 * MINUTE or 0.75 <= ratio <= 1.25:
        return 0
    return 1 if 0.5 <= ratio <= 2 else 2
