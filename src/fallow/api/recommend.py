"""Searching for the best change, and writing it down for Slurm."""

import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from fallow.analysis.cluster.capacity import check_capacity
from fallow.api.baseline import as_policy, baseline_for_search
from fallow.api.inputs import read_history, scope_of
from fallow.api.measurements import jobs_with_needs
from fallow.ingest.inputs import Inputs, Sources
from fallow.ingest.site import stated_site
from fallow.model.errors import FallowError, InputError, attempting
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SlurmOptions, WorkerOptions
from fallow.model.units import DAY, MINUTE
from fallow.recommend.comparison import Comparison, compare_changes
from fallow.recommend.evaluation.effort import THOROUGH
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.recommendation import Recommendation
from fallow.recommend.slurm_files.table import make_table
from fallow.recommend.slurm_files.writing import write_for_slurm
from fallow.replay.policies import Policy
from fallow.replay.prediction import REFRESH_S
from fallow.replay.sharing.plan import SharingPlan
from fallow.report.scenarios.folder import DATA, FILE_NAMES, READ_BY_SLURM, UNDO, folder_files
from fallow.system.access import PRIVATE, PUBLIC
from fallow.system.files import check_writable, keep_aside, write_text
from fallow.workers.opening import open_pool

DEFAULT_BUDGET_S = 10 * MINUTE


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
    priorities can win only with `allow_policy_change`. `textbook` adds the textbook policies, for reference.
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
    scope = replace(scope, jobs=jobs_with_needs(inputs, history, scope.jobs, unreadable.append))
    today, scope, prepared = baseline_for_search(inputs, history, scope, site, policy, refresh_s)
    asked = time.monotonic()
    with open_pool(workers) as pool:
        # Time in Slurm's queue is no part of the budget.
        deadline += time.monotonic() - asked
        runner = TrialRunner(today, scope, pool, allow_policy_change=allow_policy_change)
        effort = replace(THOROUGH, textbook=textbook)
        comparison, searched = compare_changes(runner, effort, contradicted=check.contradicted, deadline=deadline)
    winner = comparison.winner.change if comparison.winner else None
    plan = _recommended_plan(comparison)
    written = write_for_slurm(winner, plan, runner, inputs.where.partitions, is_anonymized=history.is_anonymized)
    table = None
    if written.sharing_module or (written.configuration and written.configuration.module):
        everyone = jobs_with_needs(inputs, history, history.jobs, lambda _: None) if written.shards else history.jobs
        table = make_table(everyone, now=int(inputs.now().timestamp()))
    notices = (*check.warnings, *scope.notices, *unreadable, *prepared, *searched)
    return Recommendation(
        comparison, scope.resource, scope.traits, refresh_s, table=table, notices=notices, **written._asdict()
    )


def _recommended_plan(comparison: Comparison) -> SharingPlan | None:
    sharing = comparison.sharing
    scenario = comparison.named(sharing.shards) if sharing and sharing.recommended else None
    return scenario.change.sharing if scenario and scenario.change else None


def check_folder(out: Path) -> None:
    """Fail now, and not after the search. Only a folder that an earlier run wrote may have its files replaced."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Name a folder to write.")
    check_writable(out / DATA if out.is_dir() else out)
    if not (out / DATA).exists() and (taken := [name for name in FILE_NAMES if (out / name).exists()]):
        raise InputError(f"{out} already holds a {taken[0]} that is not from `fallow recommend`. Name another folder.")


def write_recommendation(result: Recommendation, out: Path | str) -> None:
    """Write the note, and Slurm's files if a change won. An earlier run's files are removed, except its undo file."""
    out = Path(out)
    check_folder(out)
    texts = folder_files(result)
    with attempting(f"write to {out}", kind=FallowError):
        out.mkdir(exist_ok=True)
        _keep_undo(out, texts.get(UNDO))
        for name in FILE_NAMES:
            if name in texts:
                write_text(out / name, texts[name], PUBLIC if name in READ_BY_SLURM else PRIVATE)
            else:
                (out / name).unlink(missing_ok=True)


def _keep_undo(out: Path, new: str | None) -> None:
    """Renames an earlier undo file, because its change may be in force and it records the settings before that."""
    if (out / UNDO).exists() and (out / UNDO).read_text(errors="replace") != new:
        keep_aside(out / UNDO)
