"""How a percentage is spread over jobs, and over their GPU-hours."""

from dataclasses import dataclass

import polars as pl

from fallow.model.jobs.table import RAN

BINS = 20
STUDY = "Sheinberg, Gupta and Li (2026)"
c = pl.col


@dataclass(frozen=True)
class Distribution:
    """A histogram in bins of 5 points from 0 up, by jobs and by GPU-hours, with the shares below `below_pct`.

    `study_jobs_pct` is the share of jobs that a published study found below that mark. For `limit_used_pct`, jobs that
    timed out are in the last bin.
    """

    of: str
    jobs: int
    gpu_hours: float
    by_jobs_pct: tuple[float, ...]
    by_hours_pct: tuple[float, ...]
    below_pct: float
    jobs_below_pct: float
    hours_below_pct: float
    study_jobs_pct: float | None


# A job's mean says little if most of the job is missing.
_MOSTLY_MEASURED = c("measured_pct") >= 50
_ENDED = RAN & ~c("is_running") & ~c("was_interrupted") & (c("time_limit_s") > 0)
_LIMIT_USED = pl.when("timed_out").then(100).otherwise(100 * c("run_s") / c("time_limit_s"))
# Each figure, its mark, and the study's share of jobs. Its share for limits "badly misjudged their duration".
_FIGURES = {
    "gpu_memory_peak_pct": (pl.when(_MOSTLY_MEASURED).then("gpu_memory_peak_pct"), 20, 70),
    "sm_active_pct": (pl.when(_MOSTLY_MEASURED).then("sm_active_pct"), 5, 50),
    "limit_used_pct": (pl.when(_ENDED).then(_LIMIT_USED), 50, 80),
    "gpu_busy_pct": (pl.when(_MOSTLY_MEASURED).then("gpu_busy_pct"), 20, None),
    "gpu_busy_peak_pct": (pl.when(measured_by="slurm").then("gpu_busy_peak_pct"), 20, None),
}


def distributions(runs: pl.DataFrame) -> tuple[Distribution, ...]:
    """`runs` has each run's facts, and its `hours` in the period. A figure that no job has is left out."""
    found: list[Distribution] = []
    for name, (figure, mark, study) in _FIGURES.items():
        known = runs.select("hours", value=figure.cast(pl.Float64)).drop_nulls()
        # Busy time says less than SM activity, and is shown only if it covers more jobs.
        jobs_with_sms = sum(spread.jobs for spread in found if spread.of == "sm_active_pct")
        if known.height > (jobs_with_sms if name == "gpu_busy_pct" else 0):
            jobs, hours = known.height, float(known["hours"].sum())
            place = (c("value") * BINS / 100).floor().clip(0, BINS - 1)
            bins = known.group_by(bin=place).agg(pl.len(), pl.sum("hours"))
            counts = {round(nth): (count, weight) for nth, count, weight in bins.rows()}
            by_jobs = tuple(100 * counts.get(nth, (0, 0))[0] / jobs for nth in range(BINS))
            by_hours = tuple(100 * counts.get(nth, (0, 0))[1] / hours for nth in range(BINS))
            jobs_below, hours_below = (sum(shares[: mark * BINS // 100]) for shares in (by_jobs, by_hours))
            found.append(Distribution(name, jobs, hours, by_jobs, by_hours, mark, jobs_below, hours_below, study))
    return tuple(found)
