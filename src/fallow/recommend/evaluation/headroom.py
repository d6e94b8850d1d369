"""Headroom: how much faster the same jobs could arrive, after a change, before they wait longer than today."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from statistics import fmean

from fallow.model.units import MINUTE
from fallow.recommend.evaluation.outcome import Outcome
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.evaluation.trials import Trial
from fallow.replay.changes.change_set import ChangeSet

_LEAST_LOAD, _MOST_LOAD = 0.5, 2.0
# How many percent 1% more load adds to the waits: the first guess, and the least that is believed.
_SLOPE, _LEAST_SLOPE = 4.0, 1.0
# As logarithms of the load: the first step at least, any step at most, and how far an estimate may lie from a replay.
_FIRST_STEP, _LONGEST_STEP, _NEAR = 0.05, 0.3, 0.03
_MOST_REPLAYS = 5


@dataclass(frozen=True)
class Headroom:
    """With `load_pct` more load, mean and 95th-percentile waits are today's. `at_least` marks the end of the search.

    `more_work_pct` adds a preemptible backlog's work to that. `by_seed_pct` has its value in each single search.
    """

    load_pct: float
    used_pct: float | None
    at_least: bool
    more_work_pct: float
    by_seed_pct: tuple[float, ...]


@dataclass
class _Search:
    """The outcomes at the loads tried so far, and the waits that they must keep to."""

    mean_s: float
    p95_s: float
    tried: dict[float, Outcome] = field(default_factory=dict)

    def strain(self, load: float) -> float:
        """The logarithm of the worse wait over today's. A minute is added, so that waits of seconds are not weighed."""
        stats = self.tried[load].stats
        pairs = (stats.mean_wait_s, self.mean_s), (stats.p95_wait_s, self.p95_s)
        return max(math.log((new + MINUTE) / (old + MINUTE)) for new, old in pairs)

    def _nearest(self) -> list[float]:
        """The two loads to estimate from: those on either side of today's waits, or else the nearest to them."""
        loads = sorted(self.tried)
        high = next((nth for nth, load in enumerate(loads) if self.strain(load) > 0), len(loads))
        first = max(0, min(high - 1, len(loads) - 2))
        return loads[first : first + 2]

    def estimate(self) -> float:
        """The load at which the waits would be today's, if their logarithm is linear in the load's."""
        loads, slope = self._nearest(), _SLOPE
        strains, near = [self.strain(load) for load in loads], min(loads, key=lambda load: abs(self.strain(load)))
        if len(loads) == 2:
            slope = (strains[1] - strains[0]) / math.log(loads[1] / loads[0])
            # Chance can flatten the line between two loads on one side.
            slope = slope if strains[0] * strains[1] < 0 else max(slope, _LEAST_SLOPE)
        step = max(-_LONGEST_STEP, min(_LONGEST_STEP, -self.strain(near) / slope))
        return min(_MOST_LOAD, max(_LEAST_LOAD, near * math.exp(step)))

    def _nearest_to(self, load: float) -> tuple[float, bool]:
        """The load that was tried nearest to this one, and whether it is near enough to stand for it."""
        near = min(self.tried, key=lambda other: abs(math.log(load / other)))
        return near, abs(math.log(load / near)) <= _NEAR

    def next_load(self) -> float | None:
        load = self.estimate()
        near, is_near = self._nearest_to(load)
        if len(self.tried) == 1 and is_near:
            load = near * math.exp(_FIRST_STEP if load >= near else -_FIRST_STEP)
        elif is_near or len(self.tried) == _MOST_REPLAYS:
            return None
        return round(load, 2)

    def result(self) -> tuple[float, float | None, float, bool]:
        """The load, the use, the work done with a backlog's, and whether these are only a bound."""
        load, signs = self.estimate(), {self.strain(load) > 0 for load in self.tried}
        near, is_near = self._nearest_to(load)
        is_bound = len(signs) == 1 and (not is_near or load in (_LEAST_LOAD, _MOST_LOAD))
        load, outcome = near if is_bound else load, self.tried[near]
        backlog = outcome.tally.get("gained_hours", 0) / (outcome.work_hours or 1)
        used = outcome.used_pct and outcome.used_pct * load / near
        return load, used and min(100, used), load * (1 + backlog), is_bound


def measure_headroom(
    runner: TrialRunner,
    today: Outcome,
    changes: Collection[ChangeSet],
    seeds: int,
    *,
    earlier: bool = False,
    from_record: bool = True,
    first_load: float = 1,
) -> Mapping[ChangeSet, Headroom]:
    """Searches each change's load once for each seed. Changes for which time ran out are left out.

    If the replay waits longer than the log records, that excess does not count as headroom, unless not `from_record`.
    """
    if today.stats.mean_wait_s < MINUTE:
        return {}
    recorded_s = runner.fit.recorded.mean_wait_s if runner.fit and from_record else math.inf
    limits = min(today.stats.mean_wait_s, recorded_s), max(today.stats.p95_wait_s, today.stats.mean_wait_s)
    searches = {(change, seed): _Search(*limits) for change in changes for seed in range(seeds)}
    loads: dict[tuple[ChangeSet, int], float] = dict.fromkeys(searches, round(first_load, 2))
    while loads:
        trials = {(change, seed): Trial(change, earlier, seed, load) for (change, seed), load in loads.items()}
        runner.run("Trying other loads", trials.values())
        loads = {}
        for key, trial in trials.items():
            outcome, same = runner.outcome(trial), runner.outcome(Trial(earlier=earlier, seed=trial.seed))
            if outcome is None:
                del searches[key]
                continue
            search = searches[key]
            search.tried[trial.load] = outcome
            # Waits that equal today's, job for job, leave exactly no room.
            if trial.load == 1 and same and outcome.stats == same.stats:
                search.mean_s, search.p95_s = same.stats.mean_wait_s, same.stats.p95_wait_s
            elif load := search.next_load():
                loads[key] = load
    done = (change for change in changes if all((change, seed) in searches for seed in range(seeds)))
    return {change: _mean(change, [searches[change, seed] for seed in range(seeds)]) for change in done}


def _mean(change: ChangeSet, searches: list[_Search]) -> Headroom:
    loads, used, work, are_bounds = zip(*(search.result() for search in searches), strict=True)
    # Work counts from today's, even in a scenario with more load.
    by_seed = tuple(100 * (amount * (1 + (change.load_pct or 0) / 100) - 1) for amount in work)
    return Headroom(
        100 * (fmean(loads) - 1), None if None in used else fmean(used), all(are_bounds), fmean(by_seed), by_seed
    )
