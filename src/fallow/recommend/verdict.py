"""Choosing the best change, or saying why there is none."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from fallow.model.scope import Scope
from fallow.model.units import MINUTE
from fallow.recommend.scenarios import Scenario, affordable, change_pct, try_scenarios
from fallow.replay.fit import Fit, measure_fit
from fallow.replay.policies import Policy
from fallow.replay.problem import Problem
from fallow.replay.runner import replay

MIN_JOBS = 200
MIN_GAIN_PCT = 5
MAX_TAIL_RISE_PCT = 20
MAX_USER_RISE_PCT = 5
PERTURBED_REPLAYS = 5
_MAX_CANDIDATES = 3
# A replay that waits this many times longer than the record is not a replay of this cluster.
_MAX_OVERSHOOT = 5

Reason = Literal["gain", "contradicted", "too_few_jobs", "no_waiting", "unexplained_waits", "no_clear_gain"]


@dataclass(frozen=True)
class Gain:
    """How much shorter the mean wait is, over `replays` pairs of replays."""

    replays: int
    mean_pct: float
    least_pct: float
    most_pct: float


@dataclass(frozen=True)
class Comparison:
    """`scenarios[0]` is the baseline. `best` is set only if `reason` is "gain".

    `gain` is then its change in mean wait over the replay itself and the perturbed ones, since any one may be lucky.
    """

    reason: Reason
    best: Scenario | None
    gain: Gain | None
    pooled: bool
    scenarios: tuple[Scenario, ...]
    fit: Fit | None


def compare(problem: Problem, policy: Policy, scope: Scope, *, contradicted: bool) -> Comparison:
    policy = affordable(policy, problem)
    baseline = replay(problem, policy)
    fit = measure_fit(baseline, scope.period)
    scenarios = try_scenarios(problem, policy, baseline, scope.resource)
    stats = scenarios[0].stats
    reason: Reason = "no_clear_gain"
    if contradicted or _much_is_unfit(problem, scope) or (fit and _overshoots(fit)):
        reason = "contradicted"
    elif stats.jobs < MIN_JOBS:
        reason = "too_few_jobs"
    elif stats.mean_wait_s < MINUTE:
        reason = "unexplained_waits" if fit and fit.grade == "poor" else "no_waiting"
    elif found := _best(problem, scenarios):
        return Comparison("gain", *found, problem.pooled, tuple(scenarios), fit)
    return Comparison(reason, None, None, problem.pooled, tuple(scenarios), fit)


def is_harmless(scenario: Scenario) -> bool:
    """A shorter mean must not come from starving large jobs, or from favouring one user's many jobs."""
    tail, users = scenario.p99_wait_change_pct, scenario.user_wait_change_pct
    return (tail or 0) <= MAX_TAIL_RISE_PCT and (users or 0) <= MAX_USER_RISE_PCT


def _best(problem: Problem, scenarios: list[Scenario]) -> tuple[Scenario, Gain] | None:
    candidates = [
        scenario
        for scenario in scenarios
        if scenario.kind == "scheduling"
        and (scenario.mean_wait_change_pct or 0) <= -MIN_GAIN_PCT
        and is_harmless(scenario)
    ]
    candidates = sorted(candidates, key=lambda scenario: scenario.stats.mean_wait_s)[:_MAX_CANDIDATES]
    changes = [[candidate.mean_wait_change_pct or 0.0] for candidate in candidates]
    for seed in range(PERTURBED_REPLAYS if candidates else 0):
        perturbed = problem.perturbed(seed)
        before = replay(perturbed, scenarios[0].policy).stats().mean_wait_s
        for candidate, seen in zip(candidates, changes, strict=True):
            seen.append(change_pct(before, replay(perturbed, candidate.policy).stats().mean_wait_s) or 0.0)
    steady = [
        (candidate, seen) for candidate, seen in zip(candidates, changes, strict=True) if max(seen) <= -MIN_GAIN_PCT
    ]
    if not steady:
        return None
    best, seen = min(steady, key=lambda pair: sum(pair[1]))
    return best, Gain(len(seen), -sum(seen) / len(seen), -max(seen), -min(seen))


def _much_is_unfit(problem: Problem, scope: Scope) -> bool:
    unfit, replayed = (
        jobs.select((scope.size * pl.col("run_s")).sum()).item() for jobs in (problem.unfit, problem.jobs)
    )
    return bool(unfit * 20 > unfit + replayed)


def _overshoots(fit: Fit) -> bool:
    return fit.replayed.mean_wait_s > _MAX_OVERSHOOT * max(fit.recorded.mean_wait_s, MINUTE)
