"""Running each replay once, on a pool and within a time budget."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

import polars as pl

from fallow.model.cluster import Cluster
from fallow.model.jobs.scope import Scope
from fallow.model.progress import report_progress
from fallow.recommend.evaluation.outcome import Outcome, mean_outcome, outcome_of
from fallow.recommend.evaluation.trials import Testbed, Trial, run_trial
from fallow.recommend.search.policy import PolicyChange
from fallow.replay.calibration.baseline import Baseline
from fallow.replay.calibration.fit import Fit
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.result import Replay
from fallow.replay.run import replay_with_progress
from fallow.replay.scenario import Scenario
from fallow.replay.sharing.needs import Needs
from fallow.workers.pool import LOCAL, NO_DEADLINE, WorkerPool

# Each replay holds a copy of the jobs (two if GPUs are shared), so a long log gets fewer threads.
_JOBS_IN_MEMORY = 2_500_000


def most_threads(scenario: Scenario) -> int:
    return _JOBS_IN_MEMORY // scenario.jobs.height


class TrialRunner:
    """Each trial runs once. Trials that have not ended by `deadline`, a reading of time.monotonic, have no outcome.

    `fit` is the baseline's, once it has been measured.
    """

    def __init__(
        self, baseline: Baseline, scope: Scope, pool: WorkerPool = LOCAL, *, allow_policy_change: bool = False
    ) -> None:
        self.allow_policy_change = allow_policy_change
        self.fit: Fit | None = None
        self.baseline = baseline
        self.scope = scope
        self.deadline = NO_DEADLINE
        self.ran_out = False
        self.replays = baseline.replays
        self._pool = pool
        self._testbed = Testbed(baseline.today.as_today(), baseline.split, {})
        self._outcomes: dict[Trial, Outcome | None] = {}

    @property
    def today(self) -> Scenario:
        return self._testbed.today

    @property
    def earlier(self) -> Scenario:
        return self._testbed.earlier

    @property
    def needs(self) -> Needs:
        assert self.today.workload.needs
        return self.today.workload.needs

    def sets_apart(self, policy: PolicyChange | None) -> bool:
        return policy is not None and not self.allow_policy_change

    def first_replay(self, split: int) -> Replay:
        """Replay the whole log under the settings of each time. If they never changed, this is also the first trial."""
        whole, self.replays = replay_with_progress(self.baseline.today), self.replays + 1
        self.baseline = replace(self.baseline, split=split)
        later = whole.jobs.with_columns(pl.col("counted") & (pl.col("arrival_s") >= split))
        if not self.baseline.today.earlier_settings:
            self._outcomes[Trial()] = outcome_of(replace(whole, jobs=later), self.today)
        self._testbed = Testbed(self.today, split, self.today.waiting_by_node(later))
        return whole

    def resized(self, factor: float) -> Cluster:
        return self._testbed.resized(factor)

    def run(self, task: str, *groups: Iterable[Trial]) -> None:
        fresh = [trial for trial in dict.fromkeys(chain(*groups)) if trial not in self._outcomes]
        if not fresh:
            return
        report_progress(task, 0)
        shares = any(isinstance(trial.subject, ChangeSet) and trial.subject.sharing for trial in fresh)
        threads, before = most_threads(self.today) // (2 if shares else 1), self.replays
        for nth, outcome in self._pool.map(
            run_trial, self._testbed, fresh, deadline=self.deadline, most_threads=threads
        ):
            self._outcomes[fresh[nth]] = outcome
            self.replays += 1
            report_progress(task, (self.replays - before) / len(fresh))
        self.ran_out |= self.replays - before < len(fresh)

    def outcome(self, trial: Trial) -> Outcome | None:
        return self._outcomes.get(trial)

    def mean(self, trials: Sequence[Trial]) -> Outcome | None:
        """The trials' mean outcome, or None unless all have run."""
        outcomes = [outcome for trial in trials if (outcome := self.outcome(trial))]
        return mean_outcome(outcomes) if len(outcomes) == len(trials) else None
