"""How well a replay reproduces the recorded waits."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from fallow.model.jobs import TIME
from fallow.model.units import MINUTE
from fallow.model.waits import WaitStats, wait_stats
from fallow.replay.runner import Replay

Grade = Literal["good", "fair", "poor"]


@dataclass(frozen=True)
class Fit:
    """Both sides cover the same jobs. `timeline` has each side's mean wait for the jobs that arrived in a bucket."""

    grade: Grade
    recorded: WaitStats
    replayed: WaitStats
    bucket_s: int
    timeline: pl.DataFrame


def measure_fit(baseline: Replay, bucket_s: int) -> Fit | None:
    """None if the log records no waits."""
    jobs = baseline.jobs.filter("counted", pl.col("recorded_wait_s").is_not_null())
    if jobs.is_empty():
        return None
    recorded, replayed = wait_stats(jobs.with_columns(wait_s="recorded_wait_s")), wait_stats(jobs)
    timeline = jobs.group_by(time=(pl.col("arrival_s") // bucket_s * bucket_s * 1000).cast(TIME)).agg(
        recorded_s=pl.mean("recorded_wait_s"), replayed_s=pl.mean("wait_s")
    )
    return Fit(_grade(recorded, replayed), recorded, replayed, bucket_s, timeline.sort("time"))


def _grade(recorded: WaitStats, replayed: WaitStats) -> Grade:
    """By the worse of the mean and the 95th percentile: within 25%, within a factor of 2, or neither."""
    pairs = ((recorded.mean_wait_s, replayed.mean_wait_s), (recorded.p95_wait_s, replayed.p95_wait_s))
    # A real scheduler takes some seconds to start a job, so a difference under a minute is no misfit.
    ratios = [replay / max(record, 1) for record, replay in pairs if abs(record - replay) > MINUTE]
    if all(0.75 <= ratio <= 1.25 for ratio in ratios):
        return "good"
    return "fair" if all(0.5 <= ratio <= 2 for ratio in ratios) else "poor"
