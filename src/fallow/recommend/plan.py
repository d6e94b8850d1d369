"""The plan: at most three changes in order, ranked by how much more work fits at today's waits.

The earlier half of the log ranks the changes, each alone. The later half then replays them together, and can veto.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import stdev
from typing import Literal

import polars as pl

from fallow.config import Costs
from fallow.model.units import HOUR, MINUTE, YEAR
from fallow.recommend.comparison import Comparison
from fallow.recommend.evaluation.effort import LONG_LOG_JOBS
from fallow.recommend.evaluation.headroom import measure_headroom
from fallow.recommend.evaluation.job_changes import JobChanges
from fallow.recommend.evaluation.outcome import Harm, Outcome
from fallow.recommend.evaluation.results import ScenarioResult, harm_of, scenario_of
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.evaluation.trials import Trial
from fallow.replay.changes.base import Sizing, all_kinds
from fallow.replay.changes.change_set import ChangeSet

MOST_STEPS, LEAST_GAIN_PCT = 3, 2
_MOST_TRIED = 5
_HOURS_A_YEAR = YEAR / HOUR
Verdict = Literal["step", "little_gain", "not_confirmed", "harmful", "does_not_fit", "not_needed"]


@dataclass(frozen=True)
class Option:
    """A change that the plan weighed. `more_work_pct` is for it alone, on the earlier half."""

    name: str
    change: ChangeSet
    is_decision: bool
    addresses: tuple[str, ...]
    more_work_pct: float | None
    verdict: Verdict
    harm: Harm | None = None


@dataclass(frozen=True)
class Step:
    """`together` is this step with those before it, on the later half. The other figures are what the step adds."""

    name: str
    change: ChangeSet
    is_decision: bool
    basis: Literal["simulated", "assumed"]
    addresses: tuple[str, ...]
    added_work_pct: float
    job_changes: JobChanges
    together: ScenarioResult
    folder: str | None = None


@dataclass(frozen=True)
class Gain:
    """All steps together. The range spans chance and assumptions. The work keeps `amount` of the resource busy."""

    more_work_pct: float
    more_work_range_pct: tuple[float, float]
    cautious_pct: float | None
    hopeful_pct: float | None
    amount: float
    hours_a_year: float
    money_a_year: float | None
    currency: str
    price_per_gpu_hour: float


@dataclass(frozen=True)
class Plan:
    """`measured_pct` is the share of GPU-hours whose use was measured, and None without GPUs."""

    steps: tuple[Step, ...]
    gain: Gain | None
    options: tuple[Option, ...]
    measured_pct: float | None
    sees_pauses: bool
    replays: int

    def with_users_renamed(self, names: Mapping[str, str]) -> "Plan":
        steps = (replace(step, together=step.together.with_users_renamed(names)) for step in self.steps)
        return replace(self, steps=tuple(steps))


def make_plan(runner: TrialRunner, comparison: Comparison, costs: Costs, seeds: int) -> Plan | None:
    """None if the replays support no advice, or are not of the site's own Slurm."""
    if comparison.reason not in ("gain", "no_clear_gain") or not runner.baseline.today.policy.is_slurm:
        return None
    # A long log has less noise, and each of its replays takes longer.
    began, is_long = runner.replays, runner.today.jobs.height > LONG_LOG_JOBS
    seeds, ranking = (2, 1) if is_long else (seeds, seeds)
    today = Trial().repeated(max(seeds, comparison.baseline.replays))
    runner.run("Making a plan", today, Trial(earlier=True).repeated(ranking))
    before, earlier = runner.mean(today), runner.mean(Trial(earlier=True).repeated(ranking))
    if not (before and earlier):
        return None
    winner = comparison.winner.change if comparison.winner else None
    options, steps, tried = _ranked(runner, comparison, earlier, ranking), list[Step](), 0
    for nth, option in enumerate(options):
        if option.verdict == "not_needed" and len(steps) < MOST_STEPS and tried < _MOST_TRIED:
            tried += 1
            options[nth], step = _confirmed(runner, option, steps, before, seeds, winner)
            steps += [step] if step else []
    gain = _gain(runner, steps[-1].together, before, winner, costs) if steps else None
    if runner.ran_out:
        return None
    use = runner.today.workload.use
    return Plan(
        steps=tuple(steps),
        gain=gain,
        options=tuple(options),
        measured_pct=use.measured_pct if use and runner.today.resource == "gpus" else None,
        sees_pauses=bool(use and use.sees_pauses),
        replays=runner.replays - began,
    )


def _candidates(runner: TrialRunner, comparison: Comparison, today: Outcome) -> dict[ChangeSet, bool]:
    """Each change, and whether it is the site's own decision."""
    sizing = Sizing(runner.earlier, max(today.stats.p99_wait_s, MINUTE), runner.scope)
    winner, sharing = comparison.winner, comparison.sharing
    found = {winner.change: bool(winner.policy or winner.change.user_cap)} if winner and winner.change else {}
    # Sharing on assumed use is only a reason to measure.
    shards = comparison.named(sharing.shards) if sharing and sharing.use == "measured" else None
    if shards and shards.change and not shards.refused:
        found[shards.change] = False
    for kind in all_kinds():
        change = None if any(own.find(kind) for own in found) else kind.for_plan(sizing)
        if change and not (kind.obstacle(sizing) or change.cannot_replay(runner.today)):
            found[ChangeSet(change)] = change.kind != "workload"
    return found


def _ranked(runner: TrialRunner, comparison: Comparison, today: Outcome, seeds: int) -> list[Option]:
    """The options, best first. Those that may become steps are "not_needed" so far."""
    candidates = _candidates(runner, comparison, today)
    trials = {change: Trial(change, earlier=True).repeated(seeds) for change in candidates}
    runner.run("Ranking changes for a plan", *trials.values())
    outcomes = {change: runner.mean(repeated) for change, repeated in trials.items()}
    fitting = {change: found for change, found in outcomes.items() if found and found.all_jobs == today.all_jobs}
    harms = {change: harm_of(change, today, found) for change, found in fitting.items()}
    harmless = [change for change, harm in harms.items() if not harm]
    room = measure_headroom(runner, today, harmless, seeds, earlier=True, from_record=False)

    def option(change: ChangeSet) -> Option:
        pct = room[change].more_work_pct if change in room else None
        verdict: Verdict = "not_needed" if (pct or 0) >= LEAST_GAIN_PCT else "little_gain"
        verdict = "does_not_fit" if change not in fitting else "harmful" if harms[change] else verdict
        rules = tuple(rule for part in change.parts for rule in part.addresses)
        return Option(change.name, change, candidates[change], rules, pct, verdict, harms.get(change))

    return sorted(map(option, candidates), key=lambda found: (found.more_work_pct is None, -(found.more_work_pct or 0)))


def _confirmed(
    runner: TrialRunner, option: Option, steps: list[Step], before: Outcome, seeds: int, winner: ChangeSet | None
) -> tuple[Option, Step | None]:
    """Replays the option on top of the steps so far. It must add more than chance does, and do no harm."""
    change = ChangeSet(*(part for step in steps for part in step.change.parts), *option.change.parts)
    trials = Trial(change).repeated(seeds)
    runner.run(f"Checking step {len(steps) + 1}", trials)
    together = scenario_of(runner, change.name, trials, before)
    if together is None or together.unfit_jobs:
        return replace(option, verdict="does_not_fit"), None
    if together.refused not in (None, "record"):
        return replace(option, verdict="harmful", harm=together.refused), None
    room = measure_headroom(runner, before, [change], seeds, from_record=_reorders(change, winner)).get(change)
    last = steps[-1].together if steps else None
    had = last.headroom.by_seed_pct if last and last.headroom else (0.0,) * seeds
    added = [new - old for new, old in zip(room.by_seed_pct, had, strict=True)] if room else [0.0] * seeds
    mean = sum(added) / seeds
    if mean < max(LEAST_GAIN_PCT, 2 * stdev(added) / seeds**0.5):
        return replace(option, verdict="not_confirmed"), None
    assert together.job_changes
    jobs = together.job_changes.beyond((last and last.job_changes) or JobChanges())
    basis = "assumed" if option.change.assumptions else runner.today.workload.basis
    together = replace(together, headroom=room, refused=None, refused_half=None)
    step = Step(option.name, option.change, option.is_decision, basis, option.addresses, mean, jobs, together)
    return replace(option, verdict="step"), step


def _reorders(change: ChangeSet, winner: ChangeSet | None) -> bool:
    """A search can pick a new order that only mends the model's error, so with one the gain counts from the record."""
    return winner is not None and winner.parts[0] in change.parts


def _gain(runner: TrialRunner, found: ScenarioResult, before: Outcome, winner: ChangeSet | None, costs: Costs) -> Gain:
    room, change = found.headroom, found.change
    assert room and change and found.job_changes
    pct, load, variants = room.more_work_pct, 1 + room.load_pct / 100, change.variants()
    others = measure_headroom(runner, before, variants, 1, from_record=_reorders(change, winner), first_load=load)
    # Each variant is set against the same seed, so that chance counts once.
    shifts = [
        others[own].more_work_pct - room.by_seed_pct[0] if own != change else 0 for own in variants if own in others
    ]
    cautious, hopeful = (pct + shift for shift in shifts) if len(shifts) == 2 else (None, None)
    spread = min(room.by_seed_pct) + min([0, *shifts]), max(room.by_seed_pct) + max([0, *shifts])
    arrivals = runner.today.jobs.filter("counted", pl.col("arrival_s") >= runner.baseline.split)["arrival_s"].sort()
    today, jobs = runner.outcome(Trial()), found.job_changes
    assert today
    # The hours that the steps free were not work, so more work does not bring them back.
    amount = pct / 100 * (today.work_hours - jobs.freed_hours) * HOUR / max(1, arrivals[-1] - arrivals[0])
    money = amount * _HOURS_A_YEAR * costs.per_gpu_hour if runner.today.resource == "gpus" else None
    return Gain(
        pct, spread, cautious, hopeful, amount, amount * _HOURS_A_YEAR, money, costs.currency, costs.per_gpu_hour
    )
