"""Estimating from the log what the site has not stated: its priorities, users' caps and daily capacity."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fallow.model.jobs.scope import Scope
from fallow.model.progress import report_progress
from fallow.model.steps import Steps, timeline
from fallow.model.units import DAY, MINUTE
from fallow.replay.calibration.evidence import EVIDENCE, daily_shortages, shutdowns, user_ceilings
from fallow.replay.calibration.recorded_priority import with_recorded_priority
from fallow.replay.run import replay
from fallow.replay.scenario import OUTAGES, UNCOVERED_FROM, Scenario
from fallow.workers.pool import LOCAL, Check

_FEWEST_JOBS, _SHORTEST_S = 100, 2 * DAY
_ENOUGH_JOBS, _ENOUGH_S = 100_000, 7 * DAY
# The fair-share weights to try, as multiples of the priority that a week's age gives.
_FAIR_SHARE_MULTIPLES, _WEEKS_AGE = (1, 4), 10_080
# An estimate is kept if the error with it is below this multiple of the error without it. Fair share is a guess, so it
# must explain much. Priorities and missing capacity show in the log itself, so they only have to do little harm.
_FAIR_SHARE_BAR, _PRIORITY_BAR, _CAPS_BAR, _CAPACITY_BAR = 0.75, 1.2, 1.0, 1.2
# A model with a smaller error than this is not calibrated.
_NOISE = 0.1
_SLACK_S = 10 * MINUTE
# Gaps between jobs look like missing capacity too, so the log must show this many times as much as the replay does.
_CLEARLY_MORE = 2
# Two replays of half the log take the memory of one whole.
_MOST_THREADS = 2


@dataclass(frozen=True)
class Inferred:
    """What calibration inferred. `user_caps` has `name` and `cap`; `daily_capacity` has `time` and `capacity`."""

    fair_share: bool
    user_caps: pl.DataFrame
    daily_capacity: pl.DataFrame | None
    mean_capacity_pct: float | None
    recorded_priority: bool = False


class _Search:
    """The best `scenario` so far, and its replay of the earlier jobs. The first replay runs beside others."""

    def __init__(self, scenario: Scenario, split: int) -> None:
        self.scenario, self.split, self.replays = scenario, split, 0
        self._replayed: pl.DataFrame | None = None
        self._is_noise = False

    @property
    def replayed(self) -> pl.DataFrame:
        self.consider([], 0)
        assert self._replayed is not None
        return self._replayed

    def has_error_to_explain(self) -> bool:
        self.consider([], 0)
        return not self._is_noise

    def consider(self, candidates: list[Scenario], bar: float) -> None:
        if self._is_noise:
            return
        scenarios = [self.scenario] * (self._replayed is None) + candidates
        done = dict(LOCAL.map(_earlier_jobs, self.split, scenarios, most_threads=_MOST_THREADS))
        replays = [done[nth] for nth in range(len(scenarios))]
        self.replays += len(replays)
        if self._replayed is None:
            self._replayed = replays.pop(0)
            self._is_noise = _error(self._replayed) < _NOISE
        if candidates and not self._is_noise:
            best, jobs = min(zip(candidates, replays, strict=True), key=lambda pair: _error(pair[1]))
            if _error(jobs) < bar * _error(self._replayed):
                self.scenario, self._replayed = best, jobs


def calibrate(given: Scenario, scope: Scope, split: int, *, daily: bool) -> tuple[Scenario, Inferred | None, int]:
    """Return the calibrated scenario, what was inferred, and the number of replays used.

    Only jobs before `split` judge an estimate. With `daily`, each day's capacity is estimated from that day's log.
    """
    earlier = given.jobs.select("user", "counted", "arrival_s", "recorded_wait_s")
    earlier = earlier.filter("counted", pl.col("arrival_s") < split).drop_nulls("recorded_wait_s")
    if scope.traits or scope.period is None or split - scope.period[0] < _SHORTEST_S or earlier.height < _FEWEST_JOBS:
        return given, None, 0
    report_progress("Calibrating the model")
    if earlier.height > _ENOUGH_JOBS:
        split = min(split, max(earlier["arrival_s"].sort()[_ENOUGH_JOBS], scope.period[0] + _ENOUGH_S))
    search, site, period = _Search(given, split), given.site, scope.period
    infers_capacity = daily and not scope.knows_outages
    if infers_capacity and not (given.pooled or given.reservations) and (windows := shutdowns(given, period)):
        search.consider([replace(given, reservations=windows)], _CAPACITY_BAR)
    if not (site.is_complete or any(key.startswith("priority") for key in site.lines)):
        if learned := with_recorded_priority(search.scenario, split):
            search.consider([learned], _PRIORITY_BAR)
        elif earlier["user"].n_unique() > 1:
            guesses = [_with_fair_share(search.scenario, multiple) for multiple in _FAIR_SHARE_MULTIPLES]
            search.consider(guesses, _FAIR_SHARE_BAR)
    lacks_caps = not (site.qos or site.associations)
    if (lacks_caps or infers_capacity) and not search.has_error_to_explain():
        return given, None, search.replays
    if lacks_caps and (caps := user_ceilings(search.scenario, (period[0], split))):
        search.consider([replace(search.scenario, user_caps=caps)], _CAPS_BAR)
    if infers_capacity:
        # Gaps count too: one in which jobs waited was a shutdown.
        outages = daily_shortages(given, period)
        as_recorded = search.replayed.with_columns(arrival_s="eligible_s", recorded_wait_s="wait_s")
        apparent = daily_shortages(given.with_jobs(as_recorded), period)
        missing, seemingly = (found.filter(pl.col("end") <= split)["amount"].sum() for found in (outages, apparent))
        if missing > _CLEARLY_MORE * seemingly:
            search.consider([replace(search.scenario, outages=outages)], _CAPACITY_BAR)
    found = search.scenario
    return found, None if found is given else _describe(given, found, scope), search.replays


def _with_fair_share(scenario: Scenario, multiple: int) -> Scenario:
    settings = replace(
        scenario.scheduling, multifactor=True, weight_age=_WEEKS_AGE, weight_fair_share=multiple * _WEEKS_AGE
    )
    return replace(scenario, scheduling=settings)


def _earlier_jobs(split: int, scenario: Scenario, check: Check) -> pl.DataFrame:
    return replay(scenario.until(split), lambda _: check()).jobs.select(*EVIDENCE, "counted", "eligible_s", "wait_s")


def _error(jobs: pl.DataFrame) -> float:
    """The mean absolute log ratio of replayed to recorded waits. Unlike in the mean wait, errors cannot cancel."""
    ratio = (pl.col("wait_s") + _SLACK_S) / (pl.col("recorded_wait_s") + _SLACK_S)
    return float(jobs.select(ratio.log().abs().filter("counted").mean()).item())


def _describe(given: Scenario, scenario: Scenario, scope: Scope) -> Inferred:
    caps = pl.DataFrame(sorted(scenario.user_caps.items()), {"name": pl.String, "cap": pl.Int64}, orient="row")
    daily, mean_pct = None, None
    is_reduced = scenario.outages is not given.outages or scenario.reservations != given.reservations
    if is_reduced and scope.period and scope.capacity:
        numbers = {node.name: number for number, node in enumerate(scenario.hardware.nodes)}
        inferred = (window for window in scenario.reservations if window not in given.reservations)
        shut = [(numbers[name], window.start, window.end, 1) for window in inferred for name in window.nodes]
        outages = pl.concat([scenario.outages, pl.DataFrame(shut, OUTAGES, orient="row")]).sort("start")
        if scenario.pooled:
            main = scenario.jobs.group_by("island").agg(pl.sum("size")).sort("size")["island"][-1]
            amounts = {main: scope.capacity / float(scenario.demands.capacity[main, 0])}
        else:
            amounts = {
                number: float(node.amount(scope.resource)) for number, node in enumerate(scenario.hardware.nodes)
            }
        missing = pl.col("amount") * pl.col("node").replace_strict(amounts, default=0)
        edges = np.arange(scope.period[0] // DAY * DAY, scope.period[1] + DAY, DAY, dtype=np.float64)
        capacity = scope.capacity - Steps.of(outages, UNCOVERED_FROM, pl.col("end"), missing).means(edges)
        daily, mean_pct = timeline(edges, capacity=capacity.round(3)), 100 * float(capacity.mean()) / scope.capacity
    learned = scenario.recorded_points > 0
    return Inferred(scenario.scheduling != given.scheduling and not learned, caps, daily, mean_pct, learned)
