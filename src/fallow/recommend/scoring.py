"""Scoring the chosen changes on the later part of the log, which can veto a change but does not rank them."""

from collections.abc import Mapping

from fallow.recommend.lab import Lab
from fallow.recommend.scenarios import MIN_GAIN_PCT, Scenario, scenario_of
from fallow.recommend.search import Candidate
from fallow.recommend.trials import Trial

_FIRST_LOOK = 2


def wins(scenario: Scenario) -> bool:
    return scenario.beats_noise and not scenario.refused and (scenario.earlier_mean_wait_change_pct or 0) < 0


def score_all(lab: Lab, candidates: list[Candidate], repeats: int) -> list[Scenario]:
    return _ranked(lab, _scored(lab, dict.fromkeys(candidates, repeats), repeats))


def score_until_one_wins(lab: Lab, candidates: list[Candidate], repeats: int, most_replays: int) -> list[Scenario]:
    """Each gets a first look, and all its replays only if that is promising. Replays left over go to the others."""
    _scored(lab, {}, repeats)
    counts: dict[Candidate, int] = {}
    for candidate in candidates:
        if candidate.harm or lab.replays + repeats > most_replays:
            break
        for count in (_FIRST_LOOK, repeats):
            counts[candidate] = count
            (scenario,) = _scored(lab, {candidate: count}, repeats)
            if scenario.refused or (scenario.mean_wait_change_pct or 0) > -MIN_GAIN_PCT:
                break
        if wins(scenario) and not lab.sets_apart(scenario.policy):
            break
    rest = [candidate for candidate in candidates if candidate not in counts]
    return _ranked(lab, _scored(lab, counts | dict.fromkeys(rest[: max(0, most_replays - lab.replays)], 1), repeats))


def _scored(lab: Lab, counts: Mapping[Candidate, int], repeats: int) -> list[Scenario]:
    """Each candidate over its count of replays, against the baseline over `repeats`."""
    today = Trial().repeated(repeats)
    trials = {candidate: Trial(candidate.change).repeated(count) for candidate, count in counts.items()}
    lab.run([*today, *(trial for repeated in trials.values() for trial in repeated)], "Scoring on the later part")
    before = lab.mean(today)
    return [
        found.after(earlier)
        for earlier, repeated in trials.items()
        if before and (found := scenario_of(lab, earlier.change.name, repeated, before))
    ]


def _ranked(lab: Lab, scenarios: list[Scenario]) -> list[Scenario]:
    """In the earlier part's order, but for the winner first and the refused last."""
    winner = next((scenario for scenario in scenarios if wins(scenario) and not lab.sets_apart(scenario.policy)), None)
    return sorted(scenarios, key=lambda scenario: (scenario is not winner, scenario.refused is not None))
