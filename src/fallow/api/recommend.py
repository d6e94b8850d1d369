"""Searching for the best change, and writing it down for Slurm."""

import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from fallow.analysis.cluster.capacity import check_capacity
from fallow.api.baseline import as_policy, baseline_for_search
from fallow.api.folders import table_for, write_folders
from fallow.api.inputs import read_history, scope_of
from fallow.api.measurements import jobs_with_needs
from fallow.ingest.inputs import Inputs, Sources
from fallow.ingest.site import stated_site
from fallow.model.errors import InputError
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SlurmOptions, WorkerOptions
from fallow.model.units import DAY, MINUTE
from fallow.recommend.comparison import Comparison, compare_changes
from fallow.recommend.evaluation.effort import THOROUGH
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.plan import make_plan
from fallow.recommend.recommendation import Recommendation, with_folders
from fallow.recommend.slurm_files.writing import write_for_slurm
from fallow.replay.policies import Policy
from fallow.replay.prediction import REFRESH_S
from fallow.replay.sharing.plan import SharingPlan
from fallow.report.scenarios.folder import DATA, recommendation_folders
from fallow.workers.opening import open_pool

DEFAULT_BUDGET_S = 10 * MINUTE
_PLAN_SHARE = 0.25


def recommend_changes(
    sources: Sources = None,
    *,
    baseline: Policy | str | None = None,
    budget_s: float = DEFAULT_BUDGET_S,
    refresh_s: int = REFRESH_S,
    allow_policy_change: bool = False,
    textbook: bool = False,
    cluster: ClusterOptions | None = None,
    slurm: SlurmOptions | None = None,
    where: Filter | None = None,
    reading: ReadOptions | None = None,
    workers: WorkerOptions | None = None,
    now: datetime | None = None,
) -> Recommendation:
    """Choose changes on the earlier half of the jobs, and score them on the later.

    Predictions are scored as if `fallow predict` ran every `refresh_s`. A change that overrides the site's own
    priorities can win, and the site's own decisions get files, only with `allow_policy_change`.
    `textbook` adds the textbook policies, for reference.
    """
    if not budget_s > 0:
        raise InputError("--budget must be more than 0.")
    if not MINUTE <= refresh_s <= 3 * DAY:
        raise InputError("--refresh must be from 1 minute to 3 days.")
    deadline = time.monotonic() + budget_s
    policy = as_policy(baseline)
    inputs = Inputs.of(sources, cluster=cluster, slurm=slurm, where=where, reading=reading, now=now)
    history = read_history(inputs)
    scope = scope_of(inputs, history)
    site = stated_site(inputs, history, scope.cluster)
    unreadable: list[Notice] = []
    check = check_capacity(scope)
    scope = replace(scope, jobs=jobs_with_needs(inputs, history, scope.jobs, unreadable.append, and_use=True))
    today, scope, prepared = baseline_for_search(inputs, history, scope, site, policy, refresh_s)
    asked = time.monotonic()
    with open_pool(workers) as pool:
        # Time in Slurm's queue is no part of the budget.
        deadline += time.monotonic() - asked
        runner = TrialRunner(today, scope, pool, allow_policy_change=allow_policy_change)
        effort = replace(THOROUGH, textbook=textbook)
        searched_by = deadline - _PLAN_SHARE * max(0, deadline - time.monotonic())
        comparison, searched = compare_changes(runner, effort, contradicted=check.contradicted, deadline=searched_by)
        runner.deadline, runner.ran_out = deadline, False
        steps = make_plan(runner, comparison, inputs.settings.costs, effort.plan_seeds)
        searched += [
            Notice("warning", "The time budget ran out before a plan was made. Raise --budget.")
        ] * runner.ran_out
    comparison, steps, folders = with_folders(runner, comparison, steps, is_anonymized=history.is_anonymized)
    winner = comparison.winner.change if comparison.winner else None
    plan = _recommended_plan(comparison)
    written = write_for_slurm(winner, plan, runner, inputs.where.partitions, is_anonymized=history.is_anonymized)
    table = table_for(inputs, history, [written, *(folder.files for folder in folders)])
    notices = (*check.warnings, *scope.notices, *unreadable, *prepared, *searched)
    return Recommendation(
        comparison,
        scope.resource,
        scope.traits,
        refresh_s,
        table=table,
        notices=notices,
        plan=steps,
        folders=tuple(folders),
        **written._asdict(),
    )


def _recommended_plan(comparison: Comparison) -> SharingPlan | None:
    sharing = comparison.sharing
    scenario = comparison.named(sharing.shards) if sharing and sharing.recommended else None
    return scenario.change.sharing if scenario and scenario.change else None


def write_recommendation(result: Recommendation, out: Path | str) -> None:
    """Write the note, Slurm's files if a change won, and a folder for each step and scenario."""
    write_folders(Path(out), recommendation_folders(result), DATA, "recommend")
