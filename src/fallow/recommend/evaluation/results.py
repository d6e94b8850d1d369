"""A change's results on the later part of the log, beside the baseline's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import stdev
from typing import Literal

import polars as pl

from fallow.model.jobs.waits import WaitStats
from fallow.model.notices import Notice
from fallow.recommend.evaluation.equivalents import Equivalent
from fallow.recommend.evaluation.headroom import Headroom
from fallow.recommend.evaluation.job_changes import JobChanges
from fallow.recommend.evaluation.outcome import MAX_TAIL_RISE_PCT, Harm, Outcome, change_pct, harm
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.evaluation.trials import Trial
from fallow.recommend.search.candidates import Candidate
from fallow.recommend.search.policy import PolicyChange, policy_change
from fallow.replay.calibration.fit import Fit
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.sharing.effects import Effects

MIN_GAIN_PCT = 5
MIN_REPLAYS = 6
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class ScenarioResult:
    """Figures are means over `replays` replays, and changes are against the baseline's, negative for less.

    `mean_wait_change_range_pct` spans the single replays, and `mean_wait_change_error_pct` is the standard error of
    their mean. `refused` names the harm that rules the change out. Where the baseline waits longer than the record,
    `change_from_record_pct` goes from the recorded mean wait to this one.
    `by_user` and `by_size` have `jobs`, `baseline_mean_wait_s` and `mean_wait_s`; users who lose most come first.
    `unfit_jobs` counts those that the scenario cannot hold. `variants` are the scenario under its cautious and its
    hopeful `assumptions`.
    """

    name: str
    kind: Literal["scheduling", "policy", "sharing", "capacity", "workload"]
    basis: Literal["simulated", "assumed"]
    change: ChangeSet | None
    capacity: float | None
    stats: WaitStats
    used_pct: float | None
    replays: int
    engine_s: float
    unfit_jobs: int = 0
    mean_wait_change_pct: float | None = None
    mean_wait_change_range_pct: tuple[float, float] | None = None
    mean_wait_change_error_pct: float | None = None
    change_from_record_pct: float | None = None
    earlier_mean_wait_change_pct: float | None = None
    slowdown_change_pct: float | None = None
    p99_wait_change_pct: float | None = None
    mean_user_wait_change_pct: float | None = None
    refused: Harm | None = None
    refused_half: Literal["earlier", "later"] | None = None
    top_user_gain_pct: float | None = None
    by_user: pl.DataFrame | None = None
    by_size: pl.DataFrame | None = None
    equivalent: Equivalent | None = None
    headroom: Headroom | None = None
    sharing: Effects | None = None
    policy: PolicyChange | None = None
    notices: tuple[Notice, ...] = ()
    preempted_runs: float | None = None
    preempted_hours: float | None = None
    freed_gpu_hours: float | None = None
    lost_gpu_hours: float | None = None
    job_changes: JobChanges | None = None
    assumptions: tuple[str, ...] = ()
    variants: tuple["ScenarioResult", ...] = ()
    unfit_job_ids: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    folder: str | None = None

    @property
    def beats_noise(self) -> bool:
        if self.mean_wait_change_pct is None or self.mean_wait_change_error_pct is None or self.replays < MIN_REPLAYS:
            return False
        return self.seems_to_gain

    @property
    def seems_to_gain(self) -> bool:
        return -(self.mean_wait_change_pct or 0) >= self.least_gain_pct

    @property
    def least_gain_pct(self) -> float:
        return max(MIN_GAIN_PCT, _STANDARD_ERRORS * (self.mean_wait_change_error_pct or 0))

    @property
    def claimed_change_pct(self) -> float:
        """The smaller of the gains against the baseline and against the log, so that replay error is never a gain."""
        change_pct = self.mean_wait_change_pct or 0
        return change_pct if self.change_from_record_pct is None else max(change_pct, self.change_from_record_pct)

    def with_users_renamed(self, names: Mapping[str, str]) -> "ScenarioResult":
        policy = self.policy
        policy = policy and replace(policy, overtaken=policy.overtaken.with_columns(name=pl.lit(None, pl.String)))
        return replace(self, policy=policy, by_user=None if self.by_user is None else renamed(self.by_user, names))

    def brief(self) -> "ScenarioResult":
        return replace(self, by_user=None, by_size=None)

    def after(self, earlier: Candidate) -> "ScenarioResult":
        """This result, with the change's gain, harm and policy change in the earlier part added."""
        found = replace(self, earlier_mean_wait_change_pct=earlier.mean_wait_change_pct)
        if earlier.policy and not self.policy:
            found = replace(found, kind="policy", policy=earlier.policy)
        return replace(found, refused=earlier.harm, refused_half="earlier") if earlier.harm else found


def renamed(rows: pl.DataFrame, names: Mapping[str, str]) -> pl.DataFrame:
    return rows.with_columns(pl.col("name").replace_strict(names, return_dtype=pl.String)) if rows.height else rows


def scenario_of(
    runner: TrialRunner, name: str, trials: list[Trial], before: Outcome | None = None
) -> ScenarioResult | None:
    """The trials' mean result, compared with `before` if given. None if time ran out, or if no job fits."""
    if (after := runner.mean(trials)) is None:
        return None
    trial, today = trials[0], runner.today
    change = trial.subject if isinstance(trial.subject, ChangeSet) else None
    kind = change.kind if change else "scheduling" if trial.capacity == 1 else "capacity"
    # A change binds everyone's jobs, also those that the results leave out.
    unfit = 0 if not before else before.all_jobs - after.all_jobs if change else before.stats.jobs - after.stats.jobs
    compared = {}
    # Without its largest jobs a cluster waits less, which says nothing about its size.
    if before and not unfit:
        compared = _compared(before, after) | _chance(runner, trials, before)
        if refused := harm_of(change, before, after) if trial.capacity == 1 else None:
            compared |= {"refused": refused, "refused_half": "later"}
    plan, tunes = change and change.sharing, bool(compared) and kind == "scheduling"
    policy = policy_change(change, runner.earlier, before, after) if change and before and tunes and not plan else None
    preempts, jobs = today.workload.preempted is not None or after.preempted_runs, _job_changes(before, after)
    is_assumed = (plan and plan.is_assumed) or (change and change.assumptions)
    found = ScenarioResult(
        name=name,
        kind=kind if kind != "scheduling" else "sharing" if plan else "policy" if policy else kind,
        basis="assumed" if is_assumed else today.workload.basis,
        change=change,
        capacity=after.capacity,
        stats=after.stats,
        used_pct=after.used_pct,
        replays=len(trials),
        engine_s=after.engine_s,
        unfit_jobs=unfit,
        sharing=after.effects,
        policy=policy,
        preempted_runs=after.preempted_runs if preempts else None,
        preempted_hours=after.preempted_hours if preempts else None,
        freed_gpu_hours=jobs.freed_hours if today.resource == "gpus" else None,
        lost_gpu_hours=jobs.lost_hours if today.resource == "gpus" else None,
        job_changes=jobs,
        assumptions=change.assumptions if change else (),
        **compared,  # type: ignore[arg-type]
    )
    return _against_record(found, before, runner.fit) if change and before and tunes and runner.fit else found


def harm_of(change: ChangeSet | None, before: Outcome, after: Outcome) -> Harm | None:
    """A change that is not made to cut waits may raise users' a little. Load and size do no harm."""
    if change is None or change.kind == "scheduling":
        return harm(before, after)
    if change.load_pct or change.add_gpus:
        return None
    # Preemptions are what the accounts' tier is for.
    before = replace(before, preempted_runs=after.preempted_runs) if change.preemptible_accounts else before
    return harm(before, after, users_pct=MAX_TAIL_RISE_PCT)


def _job_changes(before: Outcome | None, after: Outcome) -> JobChanges:
    found = JobChanges(**after.tally)
    return replace(
        found,
        freed_hours=found.freed_hours + (after.effects.freed_gpu_hours if after.effects else 0),
        lost_hours=found.lost_hours + (max(0, after.preempted_hours - before.preempted_hours) if before else 0),
    )


def _against_record(scenario: ScenarioResult, before: Outcome, fit: Fit) -> ScenarioResult:
    """Refuse a change that only brings too long a replayed wait back to the log's: it fixes only the model."""
    change = change_pct(fit.recorded.mean_wait_s, scenario.stats.mean_wait_s)
    if before.stats.mean_wait_s > fit.recorded.mean_wait_s:
        scenario = replace(scenario, change_from_record_pct=change)
    if scenario.seems_to_gain and not scenario.refused and (change is None or -change < scenario.least_gain_pct):
        return replace(scenario, refused="record", refused_half="later")
    return scenario


def _compared(before: Outcome, after: Outcome) -> dict[str, object]:
    old, new = before.stats, after.stats
    by_user, by_size = (
        table.insert_column(table.width - 1, earlier["mean_wait_s"].alias("baseline_mean_wait_s"))
        for table, earlier in ((after.by_user.clone(), before.by_user), (after.by_size.clone(), before.by_size))
    )
    saved = (pl.col("baseline_mean_wait_s") - pl.col("mean_wait_s")) * pl.col("jobs")
    top, total = by_user.select(top=saved.max(), total=saved.sum()).row(0)
    return {
        "mean_wait_change_pct": change_pct(old.mean_wait_s, new.mean_wait_s),
        "slowdown_change_pct": change_pct(old.mean_bounded_slowdown, new.mean_bounded_slowdown),
        "p99_wait_change_pct": change_pct(old.p99_wait_s, new.p99_wait_s),
        "mean_user_wait_change_pct": change_pct(old.mean_user_wait_s, new.mean_user_wait_s),
        "top_user_gain_pct": min(100, 100 * top / total) if by_user.height > 1 and total > 0 else None,
        "by_user": by_user.sort(saved, "name") if by_user.height else None,
        "by_size": by_size.drop("class"),
    }


def _chance(runner: TrialRunner, trials: list[Trial], before: Outcome) -> dict[str, object]:
    pairs = ((runner.outcome(Trial(seed=trial.seed)), runner.outcome(trial)) for trial in trials)
    waits = [
        (old.stats.mean_wait_s, new.stats.mean_wait_s) for old, new in pairs if old and new and old.stats.mean_wait_s
    ]
    # With fewer replays than the baseline has, the range would not match the mean that is shown with it.
    if len(waits) < 2 or runner.outcome(Trial(seed=len(trials))):
        return {}
    changes = [100 * (new / old - 1) for old, new in waits]
    error_s = stdev(new - old for old, new in waits) / len(waits) ** 0.5
    return {
        "mean_wait_change_range_pct": (min(changes), max(changes)),
        "mean_wait_change_error_pct": 100 * error_s / before.stats.mean_wait_s,
    }
