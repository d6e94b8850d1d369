"""Time limits against real run times."""

from dataclasses import dataclass

import polars as pl

from fallow.analysis.cluster.hours_by_owner import timed_out
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import INTERRUPTED, RAN, UNFINISHED


@dataclass(frozen=True)
class Limits:
    """How well limits matched run times. Shares are of all `jobs` that ran to their end under a limit.

    `misjudged` jobs were off by over a factor of 2. Jobs that timed out have no known length, so they count neither
    there nor in `by_tenth_of_limit_pct`, the share of jobs that used each tenth of their limit.
    """

    jobs: int
    misjudged_pct: float
    timed_out_pct: float
    median_used_pct: float | None
    by_tenth_of_limit_pct: tuple[float, ...]


def measure_limits(scope: Scope) -> Limits | None:
    ended = pl.col("counted") & RAN & ~UNFINISHED & ~INTERRUPTED & ~pl.col("was_rerun") & (pl.col("time_limit_s") > 0)
    jobs = scope.jobs.select("run_s", "time_limit_s", ended=ended, timed_out=timed_out(scope.jobs)).filter("ended")
    if jobs.is_empty():
        return None
    others = jobs.filter(~pl.col("timed_out"))
    used = others["run_s"] / others["time_limit_s"]
    tenth = (10 * others["run_s"] // others["time_limit_s"]).clip(upper_bound=9)
    return Limits(
        jobs=jobs.height,
        misjudged_pct=100 * len(used.filter(~used.is_between(0.5, 2))) / jobs.height,
        timed_out_pct=100 * (jobs.height - others.height) / jobs.height,
        median_used_pct=pl.select(100 * pl.lit(used).median()).item(),
        by_tenth_of_limit_pct=tuple(100 * len(tenth.filter(tenth == nth)) / jobs.height for nth in range(10)),
    )
