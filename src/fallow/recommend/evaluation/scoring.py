"""Scoring the chosen changes on the later part of the log, which can veto a change but does not rank them."""

from collections.abc import Mapping

from fallow.recommend.evaluation.results import MIN_GAIN_PCT, ScenarioResult, scenario_of
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.evaluation.trials import Trial
from fallow.recommend.search.candidates import Candidate

_FIRST_LOOK = 2


def wins(scenario: ScenarioResult) -> bool:
    return scenario.beats_noise and not scenario.refused and (scenario.earlier_mean_wait_change_pct or 0) < 0


def score_all(runner: TrialRunner, candidates: list[Candidate], repeats: int) -> list[ScenarioResult]:
    return _ranked(runner, _scored(runner, dict.fromkeys(candidates, repeats), repeats))


def score_until_one_wins(
    runner: TrialRunner, candidates: list[Candidate], repeats: int, most_replays: int
) -> list[ScenarioResult]:
    """Score candidates in turn: two replays each, and `repeats` if promising. Spare replays go to the rest."""
    _scored(runner, {}, repeats)
    counts: dict[Candidate, int] = {}
    for candidate in candidates:
        if candidate.harm or runner.replays + repeats > most_replays:
            break
        for count in (_FIRST_LOOK, repeats):
            counts[candidate] = count
            (scenario,) = _scored(runner, {candidate: count}, repeats)
            if scenario.refused or (scenario.mean_wait_change_pct or 0) > -MIN_GAIN_PCT:
                break
        if wins(scenario) and not runner.sets_apart(scenario.policy):
            break
    rest = [candidate for candidate in candidates if candidate not in counts]
    return _ranked(
        runner, _scored(runner, counts | dict.fromkeys(rest[: max(0, most_replays - runner.replays)], 1), repeats)
    )


def _scored(runner: TrialRunner, counts: Mapping[Candidate, int], repeats: int) -> list[ScenarioResult]:
    """Score each candidate over its count of replays, against the baseline over `repeats`."""
    today = Trial().repeated(repeats)
    trials = {candidate: Trial(candidate.change).repeated(count) for candidate, count in counts.items()}
    runner.run("Scoring on the later part", today, *trials.values())
    before = runner.mean(today)
    return [
        found.after(earlier)
        for earlier, repeated in trials.items()
        if before and (found := scenario_of(runner, earlier.change.name, repeated, before))
    ]


def _ranked(runner: TrialRunner, scenarios: list[ScenarioResult]) -> list[ScenarioResult]:
    """The results in the earlier part's order, except that the winner comes first and refused changes last."""
    winner = next(
        (scenario for scenario in scenarios if wins(scenario) and not runner.sets_apart(scenario.policy)), None
    )
    return sorted(scenarios, key=lambda scenario: (scenario is not winner, scenario.refused is not None))
