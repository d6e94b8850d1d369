"""Whether a log can support any advice."""

from typing import Literal

import polars as pl

from fallow.model.jobs.scope import Scope
from fallow.model.units import MINUTE, listed
from fallow.recommend.evaluation.caveats import INPUTS
from fallow.replay.calibration.baseline import Baseline
from fallow.replay.calibration.fit import Fit
from fallow.replay.result import Replay

Doubt = Literal[
    "contradicted", "poor_fit", "too_few_jobs", "too_short", "no_waiting", "unexplained_waits", "unknown_waits"
]
MIN_JOBS = 200
MIN_WAITING_JOBS = 20
# Over a shorter span, the log is one burst, and its halves say nothing about each other.
MIN_SPAN_IN_RUNS = 20
# A replay that waits this many times longer than the record is not a replay of this cluster.
_MAX_OVERSHOOT = 5


def doubt_before(baseline: Baseline, scope: Scope) -> Doubt | None:
    """Why the log cannot support advice, as far as that shows without a replay, or None."""
    workload, jobs = baseline.today.workload, baseline.today.jobs.filter("counted")
    unfit, replayed = (
        part.select((scope.size * pl.col("run_s")).filter(pl.col("job").is_not_null()).sum()).item()
        for part in (workload.unfit, workload.jobs)
    )
    if unfit * 20 > unfit + replayed:
        return "contradicted"
    if jobs.height < MIN_JOBS:
        return "too_few_jobs"
    arrival = pl.col("arrival_s")
    span_s, run_s, earlier = jobs.select(
        span=arrival.max() - arrival.min(), run=pl.mean("run_s"), earlier=(arrival < baseline.split).sum()
    ).row(0)
    return "too_short" if span_s < MIN_SPAN_IN_RUNS * run_s or earlier * 4 < MIN_JOBS else None


def doubt_after(whole: Replay, split: int, fit: Fit | None, *, contradicted: bool) -> Doubt | None:
    """Why the baseline's replay cannot support advice, or None. Both halves need a queue: to choose and to score."""
    if fit and fit.replayed.mean_wait_s > _MAX_OVERSHOOT * max(fit.recorded.mean_wait_s, MINUTE):
        return "contradicted"
    # A log that uses more than the cluster has is accepted if the replayed waits still match it.
    if contradicted and not (fit and 0.5 <= fit.replayed.mean_wait_s / max(fit.recorded.mean_wait_s, 1) <= 2):
        return "contradicted"
    halves = whole.jobs.filter("counted").group_by(pl.col("arrival_s") < split)
    queues = halves.agg(queues=(pl.mean("wait_s") >= MINUTE) & ((pl.col("wait_s") >= MINUTE).sum() >= MIN_WAITING_JOBS))
    if queues["queues"].all():
        return "poor_fit" if fit and fits_poorly(fit) else None
    if fit and fit.grade == "poor" and fit.replayed.mean_wait_s > fit.recorded.mean_wait_s:
        return "poor_fit"
    # Some logs without waits give the start as the submit time, and then no replay can show a queue.
    return "unknown_waits" if fit is None else "no_waiting" if fit.grade == "good" else "unexplained_waits"


def fits_poorly(fit: Fit) -> bool:
    """The earlier half chooses the change. If it fits poorly, only a good later half can vouch for that choice."""
    return fit.grade == "poor" or (fit.earlier_grade == "poor" and fit.grade != "good")


def fit_remedies(baseline: Baseline, fit: Fit) -> tuple[str, ...]:
    """What could mend a poor fit, the likeliest first."""
    likeliest = fit.divergence and fit.divergence.missing
    absent = sorted(baseline.model.absent_inputs, key=lambda name: name != likeliest)
    remedies = [
        not baseline.today.policy.is_slurm and "Leave out --baseline, to replay the site's own Slurm.",
        absent
        and f"The replay lacks {listed([INPUTS[name] for name in absent])}. On the cluster, run "
        "`fallow collect --out history.zip`, and study that file.",
        baseline.today.policy.is_slurm and not baseline.is_calibrated and "Leave out --no-calibrate.",
        not baseline.today.earlier_settings
        and "If the settings or the hardware changed in this period, start --since after the last change.",
    ]
    return tuple(remedy for remedy in remedies if isinstance(remedy, str))
