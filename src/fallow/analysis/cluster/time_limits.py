"""Time limits against real run times."""

from dataclasses import dataclass

import polars as pl

from fallow.analysis.cluster.hours_by_owner import timed_out
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import RAN, UNFINISHED


@dataclass(frozen=True)
class Limits:
    """Shares are of all `jobs` that ran to an end under a limit.

    A job that timed out has no known length, so it is never among the `misjudged`, which were off by more than a
    factor of 2. `by_tenth_of_limit_pct` gives the share of jobs that used each tenth of the limit, time-outs apart.
    """

    jobs: int
    misjudged_pct: float
    timed_out_pct: float
    median_used_pct: float | None
    by_tenth_of_limit_pct: tuple[float, ...]


def measure_limits(scope: Scope) -> Limits | None:
    ended = pl.col("counted") & RAN & ~UNFINISHED & (pl.col("time_limit_s") > 0)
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
