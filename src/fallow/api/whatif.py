"""Today against the changes that someone names."""

from collections.abc import Sequence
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
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SlurmOptions, WorkerOptions
from fallow.recommend.evaluation.caveats import caveats
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.evaluation.support import fits_poorly
from fallow.recommend.proposal import Proposal
from fallow.recommend.slurm_files.folders import folder_for, folder_name
from fallow.recommend.whatif import WhatIf, changes_of, replay_proposals
from fallow.replay.calibration.fit import measure_fit
from fallow.replay.prediction import REFRESH_S
from fallow.report.scenarios.folder import WHAT_IF, whatif_folders
from fallow.workers.opening import open_pool


def try_changes(
    sources: Sources = None,
    *,
    proposals: Sequence[Proposal],
    cluster: ClusterOptions | None = None,
    slurm: SlurmOptions | None = None,
    where: Filter | None = None,
    reading: ReadOptions | None = None,
    workers: WorkerOptions | None = None,
    now: datetime | None = None,
) -> WhatIf:
    """Calibrate the Slurm model on today's setup, and replay each proposal's changes beside it."""
    if not proposals:
        raise InputError("no change was named. Give one, such as --add-gpus h100=8, or see `fallow whatif --help`.")
    inputs = Inputs.of(sources, cluster=cluster, slurm=slurm, where=where, reading=reading, now=now)
    history = read_history(inputs)
    scope = scope_of(inputs, history)
    site, notices = stated_site(inputs, history, scope.cluster), [*check_capacity(scope).warnings, *scope.notices]
    shares, uses = (
        any(own.share for own in proposals),
        any(own.cancel_idle_s or own.right_size_pct for own in proposals),
    )
    if shares or uses:
        scope = replace(scope, jobs=jobs_with_needs(inputs, history, scope.jobs, notices.append, and_use=uses))
    baseline, scope, prepared = baseline_for_search(
        inputs, history, scope, site, as_policy(None), REFRESH_S if shares else None
    )
    today = baseline.today.as_today()
    changes = [changes_of(own, today, scope.only_partitions, prepared) for own in proposals]
    named = [(own.name or change.name or "no change", change) for own, change in zip(proposals, changes, strict=True)]
    arrivals = today.jobs["arrival_s"].filter(today.jobs["counted"]).sort()
    with open_pool(workers) as pool:
        runner = TrialRunner(baseline, scope, pool)
        whole = runner.first_replay(arrivals[0])
        # What was fitted to the earlier half is graded on the later.
        fit = measure_fit(whole, scope, baseline.absent_inputs, baseline.split if baseline.model.inferred else None)
        said = caveats(fit, whole.preemptions(), baseline, scope, arrivals[-1] - arrivals[0])
        del whole
        stand_in, scenarios = replay_proposals(runner, named, trusted=not (fit and fits_poorly(fit)))
    folders = [
        folder_for(folder_name(nth, scenario.name), scenario, runner, is_anonymized=history.is_anonymized)
        for nth, scenario in enumerate(scenarios, 1)
    ]
    return WhatIf(
        resource=scope.resource,
        traits=scope.traits,
        baseline=replace(stand_in, notices=said),
        scenarios=tuple(folder.scenario for folder in folders),
        ignored=tuple(dict.fromkeys(edit for scenario in scenarios for edit in scenario.ignored)),
        pooled=today.pooled,
        replays=runner.replays,
        model=baseline.model,
        fit=fit,
        folders=tuple(folders),
        table=table_for(inputs, history, [folder.files for folder in folders]),
        notices=tuple(dict.fromkeys([*notices, *prepared])),
    )


def write_whatif(result: WhatIf, out: Path | str) -> None:
    """Write every figure, and a folder for each scenario with its note, its configuration and the undo."""
    write_folders(Path(out), whatif_folders(result), WHAT_IF, "whatif")
