"""Choosing the best change on the earlier part of a log and scoring it on the later, or saying why there is none."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal

import polars as pl

from fallow.model.notices import Notice
from fallow.model.units import MINUTE, listed
from fallow.recommend.evaluation.capacity import affordable, with_equivalents, with_headroom
from fallow.recommend.evaluation.caveats import caveats
from fallow.recommend.evaluation.effort import LONG_LOG_JOBS, Effort
from fallow.recommend.evaluation.outcome import Outcome
from fallow.recommend.evaluation.predictors import compare_predictors
from fallow.recommend.evaluation.results import ScenarioResult, renamed, scenario_of
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.evaluation.scoring import score_all, score_until_one_wins, wins
from fallow.recommend.evaluation.support import Doubt, doubt_after, doubt_before, fit_remedies, fits_poorly
from fallow.recommend.evaluation.trials import Trial
from fallow.recommend.search.candidates import Candidate, rank, search
from fallow.recommend.search.sharing import Sharing, study_sharing
from fallow.recommend.search.shortlist import shortlist
from fallow.replay.calibration.baseline import Model
from fallow.replay.calibration.fit import Fit, measure_fit
from fallow.replay.changes.base import Sizing, all_kinds
from fallow.replay.changes.overriding import unknown_levels
from fallow.replay.changes.priority import PriorityChange
from fallow.replay.policies import POLICIES, SLURM, Policy

Reason = Literal["gain", "no_clear_gain", "out_of_time"] | Doubt
# Conservative backfill costs time in proportion to its depth, which long logs cannot afford.
_LONG_LOG_DEPTH = 100
_TEXTBOOK = ("fcfs", "easy", "conservative", "easy++")
_SEARCH_SHARE = 0.5
REPORT_REPLAYS = 36


@dataclass(frozen=True)
class Comparison:
    """Results are for the jobs that arrived from `since` on. `best` names the first scenario if `reason` is "gain".

    `first_choice` names the earlier part's best, which the later part may have vetoed. `textbook` has other policies
    on the same jobs, without the site's limits or anything inferred. `policy_changes` seem to gain, but override the
    site's own priorities and so cannot win. `remedies` say what could mend a poor fit.
    """

    reason: Reason
    best: str | None
    first_choice: str | None
    since: datetime | None
    pooled: bool
    replays: int
    baseline: ScenarioResult
    scenarios: tuple[ScenarioResult, ...]
    policy_changes: tuple[ScenarioResult, ...]
    textbook: tuple[ScenarioResult, ...]
    predictors: pl.DataFrame | None
    sharing: Sharing | None
    model: Model
    fit: Fit | None
    remedies: tuple[str, ...]

    @property
    def winner(self) -> ScenarioResult | None:
        return self.scenarios[0] if self.best else None

    def named(self, name: str | None) -> ScenarioResult | None:
        return next((scenario for scenario in self.scenarios if scenario.name == name), None)

    def with_users_renamed(self, names: Mapping[str, str]) -> "Comparison":
        def anonymous(scenario: ScenarioResult) -> ScenarioResult:
            return scenario.with_users_renamed(names)

        inferred = self.model.inferred
        inferred = inferred and replace(inferred, user_caps=renamed(inferred.user_caps, names))
        return replace(
            self,
            scenarios=tuple(map(anonymous, self.scenarios)),
            policy_changes=tuple(map(anonymous, self.policy_changes)),
            model=replace(self.model, inferred=inferred),
        )


def compare_changes(
    runner: TrialRunner, effort: Effort, *, contradicted: bool, deadline: float = float("inf")
) -> tuple[Comparison, list[Notice]]:
    """`deadline` is a reading of time.monotonic. The baseline's first replay runs whatever the time."""
    baseline = runner.baseline
    first, last = baseline.today.jobs.filter("counted").select(a=pl.min("arrival_s"), b=pl.max("arrival_s")).row(0)
    reason: Reason | None = doubt_before(baseline, runner.scope)
    since = None if reason else baseline.split
    whole = runner.first_replay(first if since is None else since)
    fit = runner.fit = measure_fit(whole, runner.scope, baseline.absent_inputs, since)
    reason = reason or doubt_after(whole, baseline.split, fit, contradicted=contradicted)
    preempted = whole.preemptions()
    del whole
    notices: list[Notice] = []
    scored: list[ScenarioResult] = []
    predictors = first_choice = None
    repeats = 1
    if reason is None:
        runner.deadline = min(deadline, time.monotonic() + _SEARCH_SHARE * (deadline - time.monotonic()))
        candidates = _candidates(runner, effort, notices)
        runner.deadline = deadline
        first_choice = next((candidate.change.name for candidate in candidates if candidate.may_win), None)
        if effort.searches:
            scored = score_all(runner, candidates, effort.repeats)
        else:
            spare = REPORT_REPLAYS - len(effort.capacities)
            scored = score_until_one_wins(runner, candidates, effort.repeats, spare)
        repeats = effort.repeats if scored else 1
    scenarios = [scenario for scenario in scored if not runner.sets_apart(scenario.policy)]
    apart = [found for found in scored if runner.sets_apart(found.policy) and found.seems_to_gain and not found.refused]
    if reason is None:
        reason = "gain" if scenarios and wins(scenarios[0]) else "out_of_time" if runner.ran_out else "no_clear_gain"
    runner.deadline = deadline
    today = Trial().repeated(repeats)
    before, stand_in = runner.mean(today), scenario_of(runner, baseline.today.policy.name, today)
    assert before and stand_in
    textbook = _textbook(runner, effort) if reason != "contradicted" else []
    sharing, shared = None, list[ScenarioResult]()
    if scored:
        winner, others = scenarios[0].change if reason == "gain" else None, effort.side_repeats(runner)
        steering = effort.steering_repeats(runner)
        sharing, shared = study_sharing(runner, winner, notices, repeats=repeats, others=others, steering=steering)
        if sharing and not effort.searches:
            sharing, shared = with_headroom(runner, before, sharing, shared)
        scenarios += shared
    # A report shows other capacities even without advice, as long as the replay matches the log.
    is_poor = fit is not None and fits_poorly(fit)
    if scored or not (effort.searches or reason == "contradicted" or is_poor):
        scenarios = with_equivalents(runner, affordable(runner, effort, before, notices), before, scenarios)
        predictors = _predictors(runner, before, scenarios) if effort.searches else None
    if runner.ran_out:
        text = "The time budget ran out, so some changes were not tried or some figures are missing. Raise --budget."
        notices.append(Notice("warning", text))
    said = caveats(fit, preempted, baseline, runner.scope, last - first)
    return Comparison(
        reason=reason,
        best=scenarios[0].name if reason == "gain" else None,
        first_choice=first_choice,
        since=None if since is None else datetime.fromtimestamp(since, UTC),
        pooled=baseline.today.pooled,
        replays=runner.replays - (sharing.replays if sharing else 0),
        baseline=replace(stand_in, notices=said),
        scenarios=tuple(replace(scenario, notices=said) for scenario in scenarios),
        policy_changes=tuple(replace(scenario, notices=said) for scenario in apart),
        textbook=tuple(textbook),
        predictors=predictors,
        sharing=sharing,
        model=baseline.model,
        fit=fit,
        remedies=fit_remedies(baseline, fit) if fit and is_poor else (),
    ), notices


def _candidates(runner: TrialRunner, effort: Effort, notices: list[Notice]) -> list[Candidate]:
    runner.run("Replaying the earlier part", [Trial(earlier=True)])
    if (today := runner.outcome(Trial(earlier=True))) is None:
        return []
    sizing = Sizing(runner.earlier, max(today.stats.p99_wait_s, MINUTE), runner.scope)
    # The shortlist comes first, so that a small budget still gives an answer.
    repeats = effort.steering_repeats(runner)
    quick = rank(runner, shortlist(sizing), repeats, "Trying the usual changes")
    if unknown := unknown_levels(runner.earlier):
        text = f"Without the site's {listed(unknown)}, any new order counts as a change of policy."
        notices.append(Notice("note", f"{text} `fallow collect` saves them."))
    kinds = [kind for kind in all_kinds() if kind.kind == "scheduling"] if effort.searches else [PriorityChange]
    obstacles = {kind.subject: obstacle for kind in kinds if (obstacle := kind.obstacle(sizing))}
    notices += [Notice("note", f"Not tried: {subject}, because {obstacle}.") for subject, obstacle in obstacles.items()]
    return search(runner, sizing, repeats, quick) if effort.searches else quick


def _predictors(runner: TrialRunner, before: Outcome, scenarios: list[ScenarioResult]) -> pl.DataFrame | None:
    user = next((s.change for s in scenarios if s.change and s.change.head_start_s), None)
    return compare_predictors(runner, user, before, scenarios[0].replays) if user else None


def _references(runner: TrialRunner, effort: Effort) -> list[Policy]:
    """The policies to show for reference. A textbook baseline adds Slurm, to show how much gain needs no change."""
    baseline = runner.baseline.today.policy
    policies = [replace(POLICIES[name], placement=baseline.placement) for name in _TEXTBOOK if effort.textbook]
    if runner.today.jobs["job"].count() > LONG_LOG_JOBS:
        policies = [replace(p, backfill_depth=_LONG_LOG_DEPTH) if p.backfill == "conservative" else p for p in policies]
    return policies if baseline.is_slurm else [*policies, POLICIES[SLURM]]


def _textbook(runner: TrialRunner, effort: Effort) -> list[ScenarioResult]:
    policies = _references(runner, effort)
    runner.run("Replaying textbook policies", map(Trial, policies))
    return [scenario for policy in policies if (scenario := scenario_of(runner, policy.name, [Trial(policy)]))]
