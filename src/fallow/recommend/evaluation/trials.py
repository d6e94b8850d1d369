"""One replay and its outcome. Nothing here depends on the machine that runs it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fallow.model.cluster import Cluster
from fallow.recommend.evaluation.outcome import Outcome, outcome_of
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.policies import Policy
from fallow.replay.run import replay
from fallow.replay.scenario import Scenario
from fallow.replay.workload import NotReplayableError
from fallow.workers.pool import Check


@dataclass(frozen=True)
class Trial:
    """One replay of a change, a textbook policy or, with no `subject`, the baseline.

    It covers the `earlier` part alone, or else the whole log with results for the later part. Seed 0 moves no arrival.
    """

    subject: ChangeSet | Policy | None = None
    earlier: bool = False
    seed: int = 0
    load: float = 1.0
    capacity: float = 1.0

    def repeated(self, count: int) -> list["Trial"]:
        return [replace(self, seed=seed) for seed in range(count)]


@dataclass(frozen=True)
class Testbed:
    """All that a trial needs. The earlier part ends at `split`. `waiting` is today's waiting time, by node."""

    today: Scenario
    split: int
    waiting: Mapping[str, float]

    @property
    def earlier(self) -> Scenario:
        return self.today.until(self.split)

    def resized(self, factor: float) -> Cluster:
        """The cluster scaled by `factor`. New nodes go where today's jobs wait, as a buyer would put them."""
        return self.today.cluster.scaled(factor, self.today.resource, self.waiting if factor > 1 else None)

    def scenario_for(self, trial: Trial) -> Scenario:
        scenario = self.earlier if trial.earlier else self.today.counting_from(self.split)
        scenario = replace(scenario, seed=trial.seed)
        if trial.capacity != 1:
            scenario = scenario.on(self.resized(trial.capacity))
        if trial.load != 1:
            scenario = scenario.loaded(trial.load)
        if isinstance(trial.subject, ChangeSet):
            scenario = trial.subject.apply(scenario, self.earlier)
        elif trial.subject:
            scenario = replace(scenario, policy=trial.subject)
        return scenario


def run_trial(bed: Testbed, trial: Trial, check: Check) -> Outcome | None:
    """The trial's outcome, or None if none of its jobs fits the cluster."""
    scenario = bed.scenario_for(trial)
    try:
        result = replay(scenario, lambda _: check())
    except NotReplayableError:
        return None
    return outcome_of(result, scenario)
