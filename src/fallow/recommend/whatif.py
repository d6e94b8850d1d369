"""Replaying the changes that someone names, on the whole log, beside today."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from fallow.formats.cluster.edited import read_edited
from fallow.formats.text.files import read_text
from fallow.model.cluster import Resource
from fallow.model.errors import InputError
from fallow.model.jobs.history import Trait
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.units import counted
from fallow.recommend.evaluation.effort import LONG_LOG_JOBS
from fallow.recommend.evaluation.headroom import measure_headroom
from fallow.recommend.evaluation.outcome import Outcome
from fallow.recommend.evaluation.results import ScenarioResult, scenario_of
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.evaluation.trials import Trial
from fallow.recommend.proposal import Proposal
from fallow.recommend.slurm_files.folders import Folder
from fallow.recommend.slurm_files.table import Table
from fallow.replay.calibration.baseline import Model
from fallow.replay.calibration.fit import Fit
from fallow.replay.changes.add_gpus import AddGpus, MoreGpus
from fallow.replay.changes.base import Change
from fallow.replay.changes.cancel_idle import CancelIdle
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.changes.load import Load
from fallow.replay.changes.max_time import MaxTime
from fallow.replay.changes.new_config import NewConfig
from fallow.replay.changes.preemptible_tier import PreemptibleTier
from fallow.replay.changes.right_size import RightSize
from fallow.replay.changes.share_gpus import ShareGpus, with_profile
from fallow.replay.changes.short_partition import ShortPartition
from fallow.replay.changes.user_cap import UserCap
from fallow.replay.reconfiguring import new_partitions
from fallow.replay.scenario import Scenario

_SHORT_LOG_JOBS = 20_000
_MOST_UNFIT_NAMED = 1000


@dataclass(frozen=True)
class WhatIf:
    """`ignored` names all scenarios' edits that the model cannot replay. `folders` has one for each scenario."""

    resource: Resource
    traits: frozenset[Trait]
    baseline: ScenarioResult
    scenarios: tuple[ScenarioResult, ...]
    ignored: tuple[str, ...]
    pooled: bool
    replays: int
    model: Model
    fit: Fit | None
    folders: tuple[Folder, ...]
    table: Table | None
    notices: tuple[Notice, ...]


def changes_of(proposal: Proposal, today: Scenario, only: tuple[str, ...], notices: list[Notice]) -> ChangeSet:
    """The proposal's changes, if this log allows them to be replayed. `today` is of `only` those partitions, if any."""
    own = proposal
    parts: list[Change | None] = [
        None if own.load_pct is None else Load(own.load_pct),
        CancelIdle(own.cancel_idle_s) if own.cancel_idle_s else None,
        RightSize(own.right_size_pct, own.right_size_only) if own.right_size_pct else None,
        _new_config(own, today, only) if own.new_config else None,
        AddGpus(tuple(MoreGpus(name.lower(), gpus) for name, gpus in own.add_gpus.items())) if own.add_gpus else None,
        MaxTime(own.max_time_s, own.restart_cost_s) if own.max_time_s else None,
        ShortPartition(own.short_partition_s, own.short_nodes_pct) if own.short_partition_s else None,
        PreemptibleTier(own.preemptible or None, own.backlog_pct) if own.preemptible or own.backlog_pct else None,
        UserCap(own.user_cap) if own.user_cap else None,
        ShareGpus(with_profile(own.share, today, notices)) if own.share else None,
    ]
    changes = ChangeSet(*filter(None, parts))
    for part in changes.parts:
        if why := part.cannot_replay(today):
            raise InputError(f"{f'{own.name}: ' if own.name else ''}{part.subject} cannot be replayed, because {why}.")
    return changes


def replay_proposals(
    runner: TrialRunner, named: Sequence[tuple[str, ChangeSet]], *, trusted: bool
) -> tuple[ScenarioResult, list[ScenarioResult]]:
    """Today's result, and each scenario's. Unless the replay is `trusted`, none gets a figure for headroom."""
    size = runner.today.jobs.height
    # A long log has less noise, and each of its replays takes longer.
    repeats, seeds = (10, 3) if size <= _SHORT_LOG_JOBS else (5, 1) if size <= LONG_LOG_JOBS else (3, 1)
    today = Trial().repeated(repeats)
    trials = {change: Trial(change).repeated(repeats) for _, change in named}
    # A variant on fewer replays would show chance as an effect of its assumption.
    sides = repeats if size <= LONG_LOG_JOBS else 1
    variants = {own: Trial(own).repeated(sides) for change in trials for own in change.variants()}
    runner.run("Replaying the scenarios", today, *trials.values(), *variants.values())
    before, baseline = runner.mean(today), scenario_of(runner, "today", today)
    assert before and baseline
    results = []
    for name, change in named:
        if (found := scenario_of(runner, name, trials[change], before)) is None:
            raise InputError(f"{name}: none of the jobs could run, or no GPU could be shared in that way.")
        ends = (scenario_of(runner, name, variants[own], runner.mean(today[:sides])) for own in change.variants())
        found = replace(found, variants=tuple(end.brief() for end in ends if end))
        results.append(_with_remarks(runner, found, change, before))
    comparable = {found.change for found in results if found.change and not found.unfit_jobs and trusted}
    room = measure_headroom(runner, before, comparable, seeds)
    return baseline, [replace(found, headroom=room.get(found.change or ChangeSet())) for found in results]


def _new_config(proposal: Proposal, today: Scenario, only: tuple[str, ...]) -> NewConfig:
    files = {Path(file): read_text(file) for file in proposal.new_config}
    edited = read_edited(files, today.site, today.cluster, only)
    old, new = today.site, edited.site
    sources = {} if today.pooled else new_partitions(today.cluster, new, edited.cluster)
    unused = [f"the new partition {name}, which no job is assumed to use" for name, fed in sources.items() if not fed]
    if today.pooled and (new.partitions != old.partitions or new.preempts_by != old.preempts_by):
        unused.append("partitions' nodes and preemption, because the log does not give each job's share of a node")
    limits = [
        (own.max_time_s, old.partitions[name].max_time_s)
        for name, own in new.partitions.items()
        if name in old.partitions
    ]
    shortens = any(now and now < (was or now + 1) for now, was in limits)
    shortens |= any("maxwall=" in edit.do.lower() for edit in edited.edits)
    return NewConfig(
        tuple(map(str, files)),
        replace(edited, ignored=(*edited.ignored, *unused)),
        proposal.restart_cost_s if shortens else None,
        100 if any(sources.values()) else None,
    )


def _with_remarks(runner: TrialRunner, found: ScenarioResult, change: ChangeSet, before: Outcome) -> ScenarioResult:
    config = change.find(NewConfig)
    found = replace(found, ignored=config.edited.ignored if config else ())
    if found.unfit_jobs:
        kept = change.apply(runner.today, runner.today).jobs.select("job")
        unfit = runner.today.jobs.filter("is_first", pl.col("job").is_not_null()).join(
            kept, on="job", how="anti", maintain_order="left"
        )
        names = unfit.head(_MOST_UNFIT_NAMED).select(pl.coalesce("job_id", pl.format("{}", pl.col("job") + 1)))
        found = replace(found, unfit_job_ids=tuple(names.to_series()))
    return replace(found, notices=tuple(_remarks(runner, found, change, before)))


def _remarks(runner: TrialRunner, found: ScenarioResult, change: ChangeSet, before: Outcome) -> Iterator[Notice]:
    if found.unfit_jobs:
        text = f"It cannot hold {counted(found.unfit_jobs, 'job')}. Its waits leave them out, so they are not compared."
        yield Notice("warning", text, tuple(f"job {job_id}" for job_id in found.unfit_job_ids[:MAX_EXAMPLES]))
    if found.ignored:
        yield Notice("warning", f"The replay ignores {counted(len(found.ignored), 'edit')}.", found.ignored)
    after, config = runner.mean(Trial(change).repeated(found.replays)), change.find(NewConfig)
    if after and (after.stats, after.used_pct, after.work_hours) == (before.stats, before.used_pct, before.work_hours):
        is_unedited = config and len(change.parts) == 1 and not config.edited.edits
        why = "the file has the same settings as today's" if is_unedited else "every job waits as it does today"
        unknown = "Its effect is unknown: without those edits, the replay is the same as today's."
        yield Notice("warning", unknown if found.ignored else f"It changes nothing: {why}.")
    if not config and (added := change.find(AddGpus)) and (partitions := added.partitions(runner.today))[1:]:
        yield Notice("note", "New nodes are in the same partitions as the nodes that they copy.", partitions)
    if change.partition_users_pct and found.job_changes and not (found.job_changes.moved_jobs or found.unfit_jobs):
        yield Notice("warning", "No job runs in the new partition.")
    use = runner.today.workload.use
    if change.find(CancelIdle) and use:
        text = f"Only jobs whose GPUs were measured can be ended, and those held {use.measured_pct:.0f}% of the hours."
        yield from [Notice("note", text)] * (use.measured_pct < 99.5)
        if not use.sees_pauses:
            text = "Most jobs have only a summary of their GPUs' use, which shows those that never worked."
            yield Notice(
                "warning", f"{text} Jobs that paused or finished early would be ended too, and are not counted."
            )
