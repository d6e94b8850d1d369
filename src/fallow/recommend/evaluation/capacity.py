"""Replaying other capacities and loads, to express each change's gain in hardware and in load."""

from dataclasses import replace

from fallow.model.notices import Notice
from fallow.recommend.evaluation.effort import LONG_LOG_JOBS, Effort
from fallow.recommend.evaluation.equivalents import equivalent_capacity
from fallow.recommend.evaluation.headroom import measure_headroom
from fallow.recommend.evaluation.outcome import Outcome
from fallow.recommend.evaluation.results import ScenarioResult, scenario_of
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.evaluation.trials import Trial
from fallow.recommend.search.sharing import Sharing
from fallow.replay.changes.change_set import ChangeSet

_FULLEST_PCT = 90


def affordable(runner: TrialRunner, effort: Effort, before: Outcome, notices: list[Notice]) -> Effort:
    """Drop smaller capacities that a long log would overfill: a queue that never drains takes quadratic time."""
    overfull = [factor for factor in effort.capacities if factor < 1 and (before.used_pct or 0) > _FULLEST_PCT * factor]
    if not overfull or runner.today.jobs.height <= LONG_LOG_JOBS:
        return effort
    notices.append(Notice("note", f"Not replayed: less capacity, which would be over {_FULLEST_PCT}% full."))
    return replace(effort, capacities=tuple(factor for factor in effort.capacities if factor not in overfull))


def with_equivalents(
    runner: TrialRunner, effort: Effort, before: Outcome, scenarios: list[ScenarioResult]
) -> list[ScenarioResult]:
    """Adds the scenarios with other capacities, and what each change is worth in capacity and in load."""
    cluster, resource = runner.today.cluster, runner.scope.resource
    today, repeats = cluster.total(resource) or 0, effort.steering_repeats(runner)
    factors: dict[float, float] = {}
    for factor in (*effort.capacities, *effort.more_capacities):
        factors.setdefault(runner.resized(factor).total(resource) or today, factor)
    factors.pop(today, None)
    shown = effort.repeats if effort.searches else 1
    trials = {
        size: Trial(capacity=factor).repeated(shown if factor in effort.capacities else repeats)
        for size, factor in factors.items()
    }
    runner.run("Trying other capacities", *trials.values())
    sized = {
        size: scenario
        for size, repeated in trials.items()
        if (scenario := scenario_of(runner, f"capacity {size / today - 1:+.0%}", repeated, before))
    }
    waits = {today: before.stats.mean_wait_s} | {size: sized[size].stats.mean_wait_s for size in sized if size > today}
    changes = [scenario.change for scenario in scenarios if scenario.change and effort.searches]
    room = measure_headroom(runner, before, changes, min(2, repeats))

    def expressed(found: ScenarioResult) -> ScenarioResult:
        same = equivalent_capacity(waits[today] * (1 + found.claimed_change_pct / 100), waits)
        return replace(found, equivalent=same)

    valued = [expressed(scenario) if scenario.beats_noise else scenario for scenario in scenarios]
    valued = [replace(found, headroom=room.get(found.change or ChangeSet(), found.headroom)) for found in valued]
    return valued + [scenario for size, scenario in sized.items() if factors[size] in effort.capacities]


def with_headroom(
    runner: TrialRunner, before: Outcome, sharing: Sharing, shared: list[ScenarioResult]
) -> tuple[Sharing, list[ScenarioResult]]:
    """Add headroom to the result for shards, whose point is room for more work. A report measures no other."""
    began, shards = runner.replays, next(scenario for scenario in shared if scenario.name == sharing.shards)
    if shards.change and shards.beats_noise:
        room = measure_headroom(runner, before, [shards.change], 1).get(shards.change)
        shared = [replace(scenario, headroom=room) if scenario is shards else scenario for scenario in shared]
    return replace(sharing, replays=sharing.replays + runner.replays - began), shared
