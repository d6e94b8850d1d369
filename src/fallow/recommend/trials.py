"""One replay and what it comes to. Nothing here depends on the machine that runs it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from fallow.model.cluster import Cluster, Resource
from fallow.model.scope import size_in
from fallow.recommend.changes import Change, setup_for
from fallow.recommend.outcome import Outcome, outcome_of
from fallow.replay.policies import Policy
from fallow.replay.problem import NotReplayableError, Problem
from fallow.replay.runner import replay
from fallow.replay.sharing.effects import effects_of
from fallow.replay.sharing.needs import Needs
from fallow.replay.sharing.run import Cardware, replay_shared
from fallow.replay.slurm.model import replay_slurm
from fallow.replay.slurm.world import World
from fallow.sharing.interference import Interference
from fallow.workers.pool import Check

Inputs = TypeVar("Inputs", World, Problem)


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


@dataclass(frozen=True)
class Testbed:
    """All that a trial needs. `waiting` is the baseline's, by node."""

    policy: Policy
    problem: Problem
    world: World
    split: int
    resource: Resource
    needs: Needs
    time_slicing: Interference
    mps: Interference
    waiting: Mapping[str, float]

    @cached_property
    def earlier(self) -> World:
        return self.world.until(self.split)

    @property
    def cardware(self) -> Cardware:
        return Cardware(self.needs.card_mib, self.time_slicing, self.mps)

    def resized(self, factor: float) -> Cluster:
        """New nodes go where the baseline's jobs wait, as a buyer would put them."""
        return self.problem.cluster.scaled(factor, self.resource, self.waiting if factor > 1 else None)

    def varied(self, inputs: Inputs, trial: Trial) -> Inputs:
        inputs = inputs.until(self.split) if trial.earlier else inputs.counting_from(self.split)
        if trial.capacity != 1:
            inputs = inputs.on(self.resized(trial.capacity))
        if not inputs.jobs["counted"].any():
            raise NotReplayableError("no job fits")
        if trial.load != 1 and isinstance(inputs, World):
            inputs = inputs.loaded(trial.load)
        return inputs.perturbed(trial.seed) if trial.seed else inputs


def run_trial(bed: Testbed, trial: Trial, check: Check) -> Outcome | None:
    """None if no job of the part fits the cluster."""
    subject, effects = trial.subject or bed.policy, None
    try:
        if isinstance(subject, Policy) and not subject.is_slurm:
            problem = bed.varied(bed.problem, trial)
            result, cluster = replay(problem, subject), problem.cluster
        elif isinstance(subject, Change) and (plan := subject.sharing):
            world, needs = bed.varied(bed.world, trial), bed.needs.table(plan.light_pct, trial.seed)
            shared = replay_shared(world, setup_for(subject, bed.earlier), plan, needs, bed.cardware, lambda _: check())
            result, cluster, effects = shared, world.cluster, effects_of(shared, plan)
        else:
            world = bed.varied(bed.world, trial)
            setup = setup_for(subject, bed.earlier) if isinstance(subject, Change) else None
            result, cluster = replay_slurm(world, setup, lambda _: check()), world.cluster
    except NotReplayableError:
        return None
    jobs = result.jobs.with_columns(size=size_in(bed.resource, bed.problem.cluster).fill_null(0))
    return outcome_of(jobs, cluster.total(bed.resource), result.engine_s, effects)
