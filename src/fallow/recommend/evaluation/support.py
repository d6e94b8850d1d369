"""Whether a log can support any advice."""

from typing import Literal

import polars as pl

from fallow.model.jobs.scope import Scope
from fallow.model.units import MINUTE, listed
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
_NOTABLE_PCT = 1


def doubt_before(baseline: Baseline, scope: Scope) -> Doubt | None:
    """Why the log cannot support advice, as far as that shows without a replay, or None."""
    workload, jobs = baseline.today.workload, baseline.today.jobs.filter("counted")
    unfit, replayed = (
        part.select((scope.size * pl.col("run_s")).sum()).item() for part in (workload.unfit, workload.jobs)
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
        return "poor_fit" if fit and fit.grade == "poor" else None
    if fit and fit.grade == "poor" and fit.replayed.mean_wait_s > fit.recorded.mean_wait_s:
        return "poor_fit"
    # Some logs without waits give the start as the submit time, and then no replay can show a queue.
    return "unknown_waits" if fit is None else "no_waiting" if fit.grade == "good" else "unexplained_waits"


def fit_remedies(baseline: Baseline, scope: Scope) -> tuple[str, ...]:
    """What could mend a poor fit, the likeliest first."""
    site, model, cluster = baseline.today.site, baseline.model, baseline.today.cluster
    ranks_or_caps = site.enforces_limits or site.scheduling.weight_fair_share or site.scheduling.weight_qos
    absent = {
        "nodes": cluster.origin in ("inferred", "header"),
        "scheduler settings": not site.is_complete,
        "limits": ranks_or_caps and not (site.qos and site.associations),
        "down time": not scope.knows_outages,
    }
    lacking = listed([name for name, is_absent in absent.items() if is_absent])
    unmodelled = {"reservations": model.reserved_pct, "preemption": model.preempted_pct}
    taking = listed([name for name, pct in unmodelled.items() if (pct or 0) >= _NOTABLE_PCT])
    remedies = [
        not baseline.today.policy.is_slurm and "Leave out --baseline, to replay the site's own Slurm.",
        lacking
        and f"The replay lacks the site's {lacking}. On the cluster, run `fallow collect --out history.zip`, and study "
        "that file.",
        baseline.today.policy.is_slurm and not baseline.is_calibrated and "Leave out --no-calibrate.",
        taking and f"The model lacks {taking}. Choose a period or a --partition that had none.",
        "If the settings or the hardware changed in this period, start --since after the last change.",
    ]
    return tuple(remedy for remedy in remedies if remedy)
