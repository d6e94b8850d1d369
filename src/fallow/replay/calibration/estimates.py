"""Estimating from the log what the site has not stated: fair share, users' caps and daily capacity."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fallow.model.jobs.scope import Scope
from fallow.model.progress import report_progress
from fallow.model.steps import Steps, timeline
from fallow.model.units import DAY, MINUTE
from fallow.replay.calibration.evidence import EVIDENCE, daily_shortages, user_ceilings
from fallow.replay.run import replay
from fallow.replay.scenario import Scenario

_FEWEST_JOBS, _SHORTEST_S = 100, 2 * DAY
# The fair-share weights to try, as multiples of the priority that a week's age gives.
_FAIR_SHARE_MULTIPLES, _WEEKS_AGE = (1, 4), 10_080
# An estimate is kept if the error with it is below this multiple of the error without it. Fair share is a guess, so it
# must explain much. Missing capacity shows in the log itself, so it only has to do little harm.
_FAIR_SHARE_BAR, _CAPS_BAR, _CAPACITY_BAR = 0.75, 1.0, 1.2
# A model with a smaller error than this is not calibrated.
_NOISE = 0.1
_SLACK_S = 10 * MINUTE
# Gaps between jobs look like missing capacity too, so the log must show this many times as much as the replay does.
_CLEARLY_MORE = 2


@dataclass(frozen=True)
class Inferred:
    """What calibration inferred. `user_caps` has `name` and `cap`; `daily_capacity` has `time` and `capacity`."""

    fair_share: bool
    user_caps: pl.DataFrame
    daily_capacity: pl.DataFrame | None
    mean_capacity_pct: float | None


def calibrate(scenario: Scenario, scope: Scope, split: int, *, daily: bool) -> tuple[Scenario, Inferred | None, int]:
    """Return the calibrated scenario, what was inferred, and the number of replays used.

    Only jobs before `split` judge an estimate. With `daily`, each day's capacity is estimated from that day's log.
    """
    earlier = scenario.jobs.select("user", "counted", "arrival_s", "recorded_wait_s")
    earlier = earlier.filter("counted", pl.col("arrival_s") < split).drop_nulls("recorded_wait_s")
    if scope.traits or scope.period is None or split - scope.period[0] < _SHORTEST_S or earlier.height < _FEWEST_JOBS:
        return scenario, None, 0
    report_progress("Calibrating the model")
    given, site = scenario, scenario.site
    replayed, replays = _earlier_jobs(scenario, split), 1
    if _error(replayed) < _NOISE:
        return scenario, None, replays

    def consider(candidates: list[Scenario], bar: float) -> None:
        nonlocal scenario, replayed, replays
        replays += len(candidates)
        best, jobs = min(
            ((other, _earlier_jobs(other, split)) for other in candidates), key=lambda pair: _error(pair[1])
        )
        if _error(jobs) < bar * _error(replayed):
            scenario, replayed = best, jobs

    knows_priorities = site.is_complete or any(key.startswith("priority") for key in site.lines)
    if not knows_priorities and earlier["user"].n_unique() > 1:
        consider([_with_fair_share(scenario, multiple) for multiple in _FAIR_SHARE_MULTIPLES], _FAIR_SHARE_BAR)
    if not (site.qos or site.associations) and (caps := user_ceilings(scenario, (scope.period[0], split))):
        consider([replace(scenario, user_caps=caps)], _CAPS_BAR)
    if daily and not scope.knows_outages:
        # Gaps count too: one in which jobs waited was a shutdown.
        outages = daily_shortages(scenario, scope.period)
        apparent = daily_shortages(scenario.with_jobs(replayed.with_columns(recorded_wait_s="wait_s")), scope.period)
        missing, seemingly = (found.filter(pl.col("end") <= split)["amount"].sum() for found in (outages, apparent))
        if missing > _CLEARLY_MORE * seemingly:
            consider([replace(scenario, outages=outages)], _CAPACITY_BAR)
    return scenario, None if scenario is given else _describe(given, scenario, scope), replays


def _with_fair_share(scenario: Scenario, multiple: int) -> Scenario:
    settings = replace(
        scenario.scheduling, multifactor=True, weight_age=_WEEKS_AGE, weight_fair_share=multiple * _WEEKS_AGE
    )
    return replace(scenario, scheduling=settings)


def _earlier_jobs(scenario: Scenario, split: int) -> pl.DataFrame:
    return replay(scenario.until(split)).jobs.select(*EVIDENCE, "counted", "wait_s")


def _error(jobs: pl.DataFrame) -> float:
    """The mean absolute log ratio of replayed to recorded waits. Unlike in the mean wait, errors cannot cancel."""
    ratio = (pl.col("wait_s") + _SLACK_S) / (pl.col("recorded_wait_s") + _SLACK_S)
    return float(jobs.select(ratio.log().abs().filter("counted").mean()).item())


def _describe(given: Scenario, scenario: Scenario, scope: Scope) -> Inferred:
    caps = pl.DataFrame(sorted(scenario.user_caps.items()), {"name": pl.String, "cap": pl.Int64}, orient="row")
    daily, mean_pct = None, None
    if scenario.outages is not given.outages and scope.period and scope.capacity:
        if scenario.pooled:
            main = scenario.jobs.group_by("island").agg(pl.sum("size")).sort("size")["island"][-1]
            amounts = {main: scope.capacity / float(scenario.demands.capacity[main, 0])}
        else:
            amounts = {number: float(node.amount(scope.resource)) for number, node in enumerate(scenario.cluster.nodes)}
        missing = pl.col("amount") * pl.col("node").replace_strict(amounts, default=0)
        edges = np.arange(scope.period[0] // DAY * DAY, scope.period[1] + DAY, DAY, dtype=np.float64)
        capacity = scope.capacity - Steps.of(scenario.outages, pl.col("start"), pl.col("end"), missing).means(edges)
        daily, mean_pct = timeline(edges, capacity=capacity.round(3)), 100 * float(capacity.mean()) / scope.capacity
    return Inferred(scenario.scheduling != given.scheduling, caps, daily, mean_pct)
