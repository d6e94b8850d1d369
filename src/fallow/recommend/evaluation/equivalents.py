"""What a shorter wait is worth: the hardware that would give the same, and the further load that it makes room for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from fallow.recommend.evaluation.outcome import Outcome
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.evaluation.trials import Trial
from fallow.replay.changes.change_set import ChangeSet

LOADS = (1.02, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 2.0)


@dataclass(frozen=True)
class Equivalent:
    """`extra` more of the main resource gives the same mean wait under today's settings. `at_least` marks a bound."""

    extra: float
    extra_pct: float
    at_least: bool


@dataclass(frozen=True)
class Headroom:
    """With `load_pct` more load, mean and 95th-percentile waits are no worse than today's. `at_least` marks a bound."""

    load_pct: float
    used_pct: float | None
    at_least: bool


def equivalent_capacity(mean_wait_s: float, waits_by_capacity: Mapping[float, float]) -> Equivalent | None:
    """Interpolate the capacity that gives `mean_wait_s`, on a log scale. `waits_by_capacity` starts at today's."""
    points = sorted(waits_by_capacity.items())
    (today, today_s), (most, _) = points[0], points[-1]
    if len(points) < 2 or mean_wait_s >= today_s:
        return None
    for (fewer, longer_s), (more, shorter_s) in pairwise(points):
        if shorter_s <= mean_wait_s:
            way = math.log((longer_s + 1) / (mean_wait_s + 1)) / math.log((longer_s + 1) / (shorter_s + 1))
            extra = fewer + way * (more - fewer) - today
            return Equivalent(extra, 100 * extra / today, False)
    return Equivalent(most - today, 100 * (most / today - 1), True)


def measure_headroom(
    runner: TrialRunner, today: Outcome, outcomes: Mapping[ChangeSet, Outcome], repeats: int
) -> dict[ChangeSet, Headroom]:
    """Raise each change's load in steps until a wait passes today's. Changes for which time ran out are left out."""
    # If the replay waits longer than the log records, that excess must not count as headroom.
    mean_s = min(today.stats.mean_wait_s, runner.fit.recorded.mean_wait_s if runner.fit else math.inf)

    def strain(outcome: Outcome) -> float:
        pairs = (outcome.stats.mean_wait_s, mean_s), (outcome.stats.p95_wait_s, today.stats.p95_wait_s)
        return max(math.log((new + 1) / (old + 1)) for new, old in pairs)

    found = {
        change: Headroom(0, outcome.used_pct, False) for change, outcome in outcomes.items() if strain(outcome) >= 0
    }
    fitting = {change: (1.0, outcome) for change, outcome in outcomes.items() if change not in found}
    for load in LOADS:
        trials = {change: Trial(change, load=load).repeated(repeats) for change in fitting}
        runner.run(f"Adding {load - 1:.0%} more load", *trials.values())
        for change, repeated in trials.items():
            last_load, last = fitting.pop(change)
            if (outcome := runner.mean(repeated)) is None:
                continue
            if strain(outcome) <= 0:
                fitting[change] = load, outcome
                continue
            way = strain(last) / (strain(last) - strain(outcome))
            used = last.used_pct and outcome.used_pct and last.used_pct + way * (outcome.used_pct - last.used_pct)
            found[change] = Headroom(100 * (last_load + way * (load - last_load) - 1), used, False)
    return found | {change: Headroom(100 * (load - 1), last.used_pct, True) for change, (load, last) in fitting.items()}
