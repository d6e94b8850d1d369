"""Whether a change delivered: the record after it, against a replay of the same jobs under the old settings."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

import polars as pl

from fallow.model.errors import InputError
from fallow.model.jobs.waits import WaitStats
from fallow.model.units import MINUTE
from fallow.recommend.evaluation.outcome import change_pct
from fallow.recommend.evaluation.results import MIN_GAIN_PCT
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.evaluation.trials import Trial
from fallow.replay.calibration.fit import Fit, measure_fit
from fallow.replay.result import run_stats

Verdict = Literal["delivered", "worse", "unclear", "too_few_jobs", "no_waiting"]
MIN_JOBS_AFTER = 100
_REPEATS = 10
_STRETCHES = 4


@dataclass(frozen=True)
class Delivery:
    """`recorded` and `replayed` cover the jobs that arrived from `since` on. Changes are from replayed to recorded.

    `fit` grades the replay before `since`, and `corrected_change_pct` corrects for its error then. That error drifts,
    so the range spans the single replays, both uncorrected and corrected by the error in each of several earlier
    stretches.
    """

    verdict: Verdict
    basis: Literal["simulated", "assumed"]
    since: datetime
    recorded: WaitStats
    replayed: WaitStats
    replays: int
    mean_wait_change_pct: float | None
    corrected_change_pct: float | None
    mean_wait_change_range_pct: tuple[float, float] | None
    fit: Fit | None


def measure_delivery(runner: TrialRunner) -> Delivery:
    """Judge a change that the site made at the baseline's `split`."""
    since = runner.baseline.split
    arrivals = runner.baseline.today.jobs.filter("counted").drop_nulls("recorded_wait_s")["arrival_s"]
    if arrivals.is_empty():
        raise InputError("--compare needs recorded waits, and the log has no job with both a submit and a start time.")
    if since > arrivals[-1]:
        last = datetime.fromtimestamp(arrivals[-1], UTC)
        raise InputError(
            f"--compare: no job arrived after that time. The log's last came on {last:%Y-%m-%d %H:%M} UTC."
        )
    whole = runner.first_replay(since)
    is_after = pl.col("arrival_s") >= since
    recorded = run_stats(
        whole.recorded("user", "counted", "arrival_s").filter("counted", is_after).drop_nulls("wait_s")
    )
    fit = measure_fit(whole, runner.scope, runner.baseline.absent_inputs, until=since)
    trials = Trial().repeated(_REPEATS)
    runner.run("Replaying the old settings", trials)
    mean = runner.mean(trials)
    assert mean
    replayed = mean.stats
    bias = None
    has_jobs = fit and fit.recorded.jobs >= MIN_JOBS_AFTER
    if fit and has_jobs and min(fit.recorded.mean_wait_s, fit.replayed.mean_wait_s) >= MINUTE:
        bias = fit.replayed.mean_wait_s / fit.recorded.mean_wait_s
    scales = [1, bias, *_drift(whole.jobs.filter("counted", ~is_after))] if bias else [1]
    waits = [
        outcome.stats.mean_wait_s / scale for trial in trials if (outcome := runner.outcome(trial)) for scale in scales
    ]
    changes = [change for wait_s in waits if (change := change_pct(wait_s, recorded.mean_wait_s)) is not None]
    spread = (min(changes), max(changes)) if changes and replayed.mean_wait_s >= MINUTE else None
    verdict: Verdict = "unclear"
    if recorded.jobs < MIN_JOBS_AFTER:
        verdict = "too_few_jobs"
    elif spread is None:
        verdict = "no_waiting"
    elif not (bias and fit and fit.grade == "good"):
        verdict = "unclear"
    elif spread[1] <= -MIN_GAIN_PCT:
        verdict = "delivered"
    elif spread[0] >= MIN_GAIN_PCT:
        verdict = "worse"
    return Delivery(
        verdict=verdict,
        basis=runner.today.workload.basis,
        since=datetime.fromtimestamp(since, UTC),
        recorded=recorded,
        replayed=replayed,
        replays=len(trials),
        mean_wait_change_pct=change_pct(replayed.mean_wait_s, recorded.mean_wait_s),
        corrected_change_pct=change_pct(replayed.mean_wait_s / bias, recorded.mean_wait_s) if bias else None,
        mean_wait_change_range_pct=spread,
        fit=fit,
    )


def _drift(before: pl.DataFrame) -> list[float]:
    """Replayed over recorded mean wait, in stretches of equally many jobs. A mean under a minute counts as one."""
    jobs = before.drop_nulls("recorded_wait_s").sort("arrival_s")
    means = jobs.group_by(pl.int_range(pl.len()) * _STRETCHES // pl.len()).agg(pl.mean("wait_s", "recorded_wait_s"))
    waits = means.select(pl.col("wait_s", "recorded_wait_s").clip(lower_bound=MINUTE))
    return (waits["wait_s"] / waits["recorded_wait_s"]).to_list()
