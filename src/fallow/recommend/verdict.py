"""Choosing the best change, or saying why there is none."""

from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

import polars as pl

from fallow.model.scope import Scope
from fallow.model.units import MINUTE
from fallow.recommend.scenarios import Scenario, affordable, change_pct, try_scenarios
from fallow.replay.fit import Fit, measure_fit
from fallow.replay.policies import Policy
from fallow.replay.problem import Problem
from fallow.replay.runner import Replay, replay

MIN_JOBS = 200
MIN_GAIN_PCT = 5
MAX_TAIL_RISE_PCT = 20
MAX_USER_RISE_PCT = 5
PERTURBED_REPLAYS = 5
_MAX_CANDIDATES = 3
# A replay that waits this many times longer than the record is not a replay of this cluster.
_MAX_OVERSHOOT = 5

Reason = Literal[
    "gain", "contradicted", "too_few_jobs", "no_waiting", "unexplained_waits", "unknown_waits", "no_clear_gain"
]  # fmt: skip


@dataclass(frozen=True)
class Repeated:
    """The scenario called `name`, over the replay itself and the perturbed ones, since any one may be lucky.

    Changes are means over those, and negative for a shorter wait. `top_user_gain_pct` is the largest share of the
    waiting saved that goes to one user.
    """

    name: str
    replays: int
    mean_wait_change_pct: float
    mean_wait_change_range_pct: tuple[float, float]
    p99_wait_change_pct: float | None
    mean_user_wait_change_pct: float | None
    top_user_gain_pct: float | None


@dataclass(frozen=True)
class Comparison:
    """`repeated` has the most promising scenarios. `best` is one of them, and is set only if `reason` is "gain"."""

    reason: Reason
    best: Repeated | None
    repeated: tuple[Repeated, ...]
    pooled: bool
    baseline: Scenario
    scenarios: tuple[Scenario, ...]
    fit: Fit | None


def compare(problem: Problem, policy: Policy, scope: Scope, *, contradicted: bool) -> Comparison:
    policy = affordable(policy, problem)
    replayed = replay(problem, policy)
    fit = measure_fit(replayed, scope.period)
    baseline, *scenarios = try_scenarios(problem, policy, replayed, scope.resource)
    reason: Reason
    best = None
    repeated: list[Repeated] = []
    if contradicted or _much_is_unfit(problem, scope) or (fit and _overshoots(fit)):
        reason = "contradicted"
    elif baseline.stats.jobs < MIN_JOBS:
        reason = "too_few_jobs"
    elif baseline.stats.mean_wait_s < MINUTE:
        # Some logs without waits give the start as the submit time, and then no replay can show a queue.
        reason = "unknown_waits" if fit is None else "no_waiting" if fit.grade == "good" else "unexplained_waits"
    else:
        repeated = _repeat_the_promising(problem, policy, scenarios)
        sound = (result for result in repeated if is_steady(result) and is_harmless(result))
        best = min(sound, key=lambda result: result.mean_wait_change_pct, default=None)
        reason = "gain" if best else "no_clear_gain"
    return Comparison(reason, best, tuple(repeated), problem.pooled, baseline, tuple(scenarios), fit)


def is_steady(result: Repeated) -> bool:
    return result.mean_wait_change_range_pct[1] <= -MIN_GAIN_PCT


def is_harmless(scenario: Scenario | Repeated) -> bool:
    """A shorter mean must not come from starving large jobs, or from favouring one user's many jobs."""
    tail, users = scenario.p99_wait_change_pct, scenario.mean_user_wait_change_pct
    return (tail or 0) <= MAX_TAIL_RISE_PCT and (users or 0) <= MAX_USER_RISE_PCT


def _repeat_the_promising(problem: Problem, baseline: Policy, scenarios: list[Scenario]) -> list[Repeated]:
    candidates = [
        scenario
        for scenario in scenarios
        if scenario.kind == "scheduling"
        and (scenario.mean_wait_change_pct or 0) <= -MIN_GAIN_PCT
        and is_harmless(scenario)
    ]
    candidates = sorted(candidates, key=lambda scenario: scenario.stats.mean_wait_s)[:_MAX_CANDIDATES]
    trials: list[list[_Trial]] = [[] for _ in candidates]
    for seed in (None, *range(PERTURBED_REPLAYS)) if candidates else ():
        perturbed = problem if seed is None else problem.perturbed(seed)
        before = replay(perturbed, baseline)
        for candidate, seen in zip(candidates, trials, strict=True):
            seen.append(_trial(before, replay(perturbed, candidate.policy)))
    return [_summary(candidate.name, seen) for candidate, seen in zip(candidates, trials, strict=True)]


class _Trial(NamedTuple):
    change_pct: float
    tail_change_pct: float | None
    user_change_pct: float | None
    top_user_gain_pct: float | None


def _trial(before: Replay, after: Replay) -> _Trial:
    old, new = before.stats(), after.stats()
    saved = before.jobs.select("user", "counted", saved=pl.col("wait_s") - after.jobs["wait_s"]).filter("counted")
    by_user = saved.drop_nulls("user").group_by("user").agg(pl.sum("saved"))
    top, total = by_user.select(top=pl.max("saved"), total=pl.sum("saved")).row(0)
    return _Trial(
        change_pct(old.mean_wait_s, new.mean_wait_s) or 0.0,
        change_pct(old.p99_wait_s, new.p99_wait_s),
        change_pct(old.mean_user_wait_s, new.mean_user_wait_s),
        min(100, 100 * top / total) if by_user.height > 1 and total > 0 else None,
    )


def _summary(name: str, trials: list[_Trial]) -> Repeated:
    changes, *others = zip(*trials, strict=True)
    tail, per_user, top_user = (None if None in values else fmean(values) for values in others)
    return Repeated(name, len(trials), fmean(changes), (min(changes), max(changes)), tail, per_user, top_user)


def _much_is_unfit(problem: Problem, scope: Scope) -> bool:
    unfit, replayed = (
        jobs.select((scope.size * pl.col("run_s")).sum()).item() for jobs in (problem.unfit, problem.jobs)
    )
    return bool(unfit * 20 > unfit + replayed)


def _overshoots(fit: Fit) -> bool:
    return fit.replayed.mean_wait_s > _MAX_OVERSHOOT * max(fit.recorded.mean_wait_s, MINUTE)
