"""Running replays on all allowed cores, within a time budget."""

import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import polars as pl

from fallow.model.cluster import Cluster
from fallow.model.progress import report_progress
from fallow.model.scope import Scope
from fallow.recommend.changes import Change, setup_for
from fallow.recommend.outcome import Outcome, mean_outcome, outcome_of
from fallow.replay.policies import Policy
from fallow.replay.prediction import predict
from fallow.replay.problem import NotReplayableError, Problem
from fallow.replay.runner import Replay, replay
from fallow.replay.sharing.effects import effects_of
from fallow.replay.sharing.needs import Needs
from fallow.replay.sharing.run import Cardware, replay_shared
from fallow.replay.slurm.baseline import Baseline
from fallow.replay.slurm.model import replay_slurm
from fallow.replay.slurm.world import World

Inputs = TypeVar("Inputs", World, Problem)
# Each replay holds its own copy of the jobs, so a long log gets fewer threads.
_JOBS_IN_MEMORY = 10_000_000


@dataclass(frozen=True)
class Trial:
    """One replay of a change, a textbook policy or, with no `subject`, the baseline.

    It covers the `earlier` part alone, or else the whole log with results for the later part. Seed 0 moves no arrival.
    """

    subject: Change | Policy | None = None
    earlier: bool = False
    seed: int = 0
    load: float = 1.0
    capacity: float = 1.0

    def repeated(self, count: int) -> list["Trial"]:
        return [replace(self, seed=seed) for seed in range(count)]


class _OutOfTimeError(Exception):
    pass


class Lab:
    """Each trial runs once. Trials that have not ended by `deadline`, a reading of time.monotonic, have no outcome."""

    def __init__(self, baseline: Baseline, scope: Scope, refresh_s: int) -> None:
        self.baseline = baseline
        self.scope = scope
        self.refresh_s = refresh_s
        self.deadline = float("inf")
        self.ran_out = False
        self.replays = baseline.replays
        self._need: dict[str, float] = {}
        self._outcomes: dict[Trial, Outcome | None] = {}

    @cached_property
    def world(self) -> World:
        jobs, world = self.baseline.problem.jobs, self.baseline.world
        predicted = predict(jobs, self.refresh_s).with_columns(job=jobs["job"])
        return replace(world, jobs=world.jobs.join(predicted, on="job", how="left", maintain_order="left"))

    @cached_property
    def earlier(self) -> World:
        return self.world.until(self.baseline.split)

    @cached_property
    def needs(self) -> Needs:
        return Needs(self.baseline.problem.jobs, self.refresh_s)

    @cached_property
    def cardware(self) -> Cardware:
        return Cardware.of_site(self.needs.card_mib)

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
        self._need = self.baseline.world.waiting_by_node(later)
        return whole

    def resized(self, factor: float) -> Cluster:
        """New nodes go where the baseline's jobs wait, as a buyer would put them."""
        return self.baseline.problem.cluster.scaled(factor, self.scope.resource, self._need if factor > 1 else None)

    def run(self, trials: Iterable[Trial], task: str) -> None:
        fresh = [trial for trial in dict.fromkeys(trials) if trial not in self._outcomes]
        if not fresh:
            return
        report_progress(task, 0)
        workers = min(len(os.sched_getaffinity(0)), max(1, _JOBS_IN_MEMORY // self.world.jobs.height))
        self.earlier  # noqa: B018 (made here, or each thread would make its own)
        with ThreadPoolExecutor(workers) as pool:
            try:
                running = {pool.submit(self._outcome, trial): trial for trial in fresh}
                for done, future in enumerate(as_completed(running), 1):
                    try:
                        self._outcomes[running[future]] = future.result()
                        self.replays += 1
                    except _OutOfTimeError:
                        self.ran_out = True
                    report_progress(task, done / len(fresh))
            except BaseException:
                # On Ctrl-C or an error, the other threads must stop too.
                self.deadline = 0
                raise

    def outcome(self, trial: Trial) -> Outcome | None:
        return self._outcomes.get(trial)

    def mean(self, trials: Sequence[Trial]) -> Outcome | None:
        """None unless all have run."""
        outcomes = [outcome for trial in trials if (outcome := self.outcome(trial))]
        return mean_outcome(outcomes) if len(outcomes) == len(trials) else None

    def _outcome(self, trial: Trial) -> Outcome | None:
        """None if no job of the part fits the cluster."""
        self._check_time(0)
        subject = trial.subject or self.baseline.policy
        effects = None
        try:
            if isinstance(subject, Policy) and not subject.is_slurm:
                problem = self._varied(self.baseline.problem, trial)
                result, cluster = replay(problem, subject), problem.cluster
            elif isinstance(subject, Change) and (plan := subject.sharing):
                world, needs = self._varied(self.world, trial), self.needs.table(plan.light_pct, trial.seed)
                shared = replay_shared(
                    world, setup_for(subject, self.earlier), plan, needs, self.cardware, self._check_time
                )
                result, cluster, effects = shared, world.cluster, effects_of(shared, plan)
            else:
                world = self._varied(self.world, trial)
                setup = setup_for(subject, self.earlier) if isinstance(subject, Change) else None
                result, cluster = replay_slurm(world, setup, self._check_time), world.cluster
        except NotReplayableError:
            return None
        jobs = result.jobs.with_columns(size=self.scope.size.fill_null(0))
        return outcome_of(jobs, cluster.total(self.scope.resource), result.engine_s, effects)

    def _varied(self, inputs: Inputs, trial: Trial) -> Inputs:
        split = self.baseline.split
        inputs = inputs.until(split) if trial.earlier else inputs.counting_from(split)
        if trial.capacity != 1:
            inputs = inputs.on(self.resized(trial.capacity))
        if not inputs.jobs["counted"].any():
            raise NotReplayableError("no job fits")
        if trial.load != 1 and isinstance(inputs, World):
            inputs = inputs.loaded(trial.load)
        return inputs.perturbed(trial.seed) if trial.seed else inputs

    def _check_time(self, _: float) -> None:
        if time.monotonic() > self.deadline:
            raise _OutOfTimeError
