"""Running each replay once, on a pool and within a time budget."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import polars as pl

from fallow.model.cluster import Cluster
from fallow.model.progress import report_progress
from fallow.model.scope import Scope
from fallow.recommend.changes import Change
from fallow.recommend.outcome import Outcome, mean_outcome, outcome_of
from fallow.recommend.policy import PolicyChange
from fallow.recommend.trials import Testbed, Trial, run_trial
from fallow.replay.fit import Fit
from fallow.replay.prediction import predict
from fallow.replay.runner import Replay, replay
from fallow.replay.sharing.needs import Needs
from fallow.replay.sharing.run import Cardware
from fallow.replay.slurm.baseline import Baseline
from fallow.replay.slurm.model import replay_slurm
from fallow.replay.slurm.world import World
from fallow.sharing.interference import site_interference
from fallow.workers.pool import LOCAL, NO_DEADLINE, Pool

# Each replay holds its own copy of the jobs, so a long log gets fewer threads. One that shares holds two.
_JOBS_IN_MEMORY = 2_500_000


class Lab:
    """Each trial runs once. Trials that have not ended by `deadline`, a reading of time.monotonic, have no outcome.

    `fit` is the baseline's, once it has been measured.
    """

    def __init__(
        self, baseline: Baseline, scope: Scope, refresh_s: int, pool: Pool = LOCAL, *, allow_policy_change: bool = False
    ) -> None:
        self.allow_policy_change = allow_policy_change
        self.fit: Fit | None = None
        self.baseline = baseline
        self.scope = scope
        self.refresh_s = refresh_s
        self.deadline = NO_DEADLINE
        self.ran_out = False
        self.replays = baseline.replays
        self._pool = pool
        self._waiting: dict[str, float] = {}
        self._outcomes: dict[Trial, Outcome | None] = {}

    @cached_property
    def world(self) -> World:
        jobs, world = self.baseline.problem.jobs, self.baseline.world
        predicted = predict(jobs, self.refresh_s).with_columns(job=jobs["job"])
        in_order = world.jobs.select("job").join(predicted, on="job", how="left", maintain_order="left")
        return replace(world, jobs=world.jobs.hstack(in_order.drop("job")))

    @property
    def earlier(self) -> World:
        return self._testbed.earlier

    @cached_property
    def needs(self) -> Needs:
        return Needs(self.baseline.problem.jobs, self.refresh_s)

    @property
    def cardware(self) -> Cardware:
        return self._testbed.cardware

    @cached_property
    def _testbed(self) -> Testbed:
        """The site's own pairs are read here, since a worker has other settings."""
        today, models = self.baseline, (site_interference("time-slicing"), site_interference("mps"))
        given = today.policy, today.problem, self.world, today.split, self.scope.resource
        return Testbed(*given, self.needs, *models, self._waiting)

    def sets_apart(self, policy: PolicyChange | None) -> bool:
        return policy is not None and not self.allow_policy_change

    def first_replay(self, split: int) -> Replay:
        """The baseline over the whole log. It also serves as the first trial of the part from `split` on."""
        policy, self.replays = self.baseline.policy, self.replays + 1
        if policy.is_slurm:
            whole = replay_slurm(self.baseline.world, progress=lambda done: report_progress("Replaying Slurm", done))
        else:
            whole = replay(self.baseline.problem, policy)
        self.baseline = replace(self.baseline, split=split)
        later = whole.jobs.with_columns(
            pl.col("counted") & (pl.col("arrival_s") >= split), size=self.scope.size.fill_null(0)
        )
        self._outcomes[Trial()] = outcome_of(later, self.scope.capacity, whole.engine_s)
        self._waiting = self.baseline.world.waiting_by_node(later)
        vars(self).pop("_testbed", None)
        return whole

    def resized(self, factor: float) -> Cluster:
        return self._testbed.resized(factor)

    def run(self, trials: Iterable[Trial], task: str) -> None:
        fresh = [trial for trial in dict.fromkeys(trials) if trial not in self._outcomes]
        if not fresh:
            return
        report_progress(task, 0)
        shares = any(isinstance(trial.subject, Change) and trial.subject.sharing for trial in fresh)
        threads, before = _JOBS_IN_MEMORY // (self.world.jobs.height * (2 if shares else 1)), self.replays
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
        """None unless all have run."""
        outcomes = [outcome for trial in trials if (outcome := self.outcome(trial))]
        return mean_outcome(outcomes) if len(outcomes) == len(trials) else None
