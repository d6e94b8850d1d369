"""The figures that describe a set of waits, recorded or replayed."""

from dataclasses import dataclass

import polars as pl

# Bounded slowdown counts shorter jobs as this long. Otherwise a one-second job's wait would swamp the mean.
SLOWDOWN_FLOOR_S = 10


@dataclass(frozen=True)
class WaitStats:
    """Wait statistics. `mean_user_wait_s` averages each user's mean, so a user with many jobs counts once."""

    jobs: int
    mean_wait_s: float
    median_wait_s: float
    p95_wait_s: float
    p99_wait_s: float
    max_wait_s: float
    mean_bounded_slowdown: float | None
    mean_user_wait_s: float | None


def wait_stats(jobs: pl.DataFrame) -> WaitStats:
    """`jobs` needs the columns `wait_s`, `run_s` and `user`, and at least one row."""
    wait = pl.col("wait_s").cast(pl.Float64)
    slowdown = ((wait + pl.col("run_s")) / pl.col("run_s").clip(lower_bound=SLOWDOWN_FLOOR_S)).clip(lower_bound=1)
    figures = jobs.select(
        jobs=pl.len(),
        mean_wait_s=wait.mean(),
        median_wait_s=wait.median(),
        p95_wait_s=wait.quantile(0.95, "linear"),
        p99_wait_s=wait.quantile(0.99, "linear"),
        max_wait_s=wait.max(),
        mean_bounded_slowdown=slowdown.mean(),
    )
    # Sorted, so that the sum is the same on every run.
    by_user = jobs.drop_nulls("user").group_by("user").agg(wait.mean()).select(wait.sort().mean())
    return WaitStats(**figures.row(0, named=True), mean_user_wait_s=by_user.item())
