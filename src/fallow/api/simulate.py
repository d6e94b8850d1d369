"""One replay."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

import polars as pl

from fallow.analysis.cluster.capacity import check_capacity
from fallow.api.baseline import as_policy, site_over_time, usage_at_opening
from fallow.api.inputs import read_history, scope_of
from fallow.api.measurements import jobs_with_needs
from fallow.ingest.inputs import Inputs, Sources
from fallow.ingest.site import stated_site
from fallow.model.cluster import Resource
from fallow.model.errors import InputError
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.waits import WaitStats
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SlurmOptions
from fallow.model.steps import Steps, Stretches
from fallow.recommend.evaluation.caveats import inference_notices
from fallow.replay.calibration.baseline import Model, establish
from fallow.replay.calibration.fit import Fit, measure_fit
from fallow.replay.changes.share_gpus import with_profile
from fallow.replay.policies import Policy
from fallow.replay.prediction import REFRESH_S
from fallow.replay.result import Preemptions
from fallow.replay.run import replay_with_progress
from fallow.replay.scenario import build_scenario
from fallow.replay.sharing.effects import HELD_SIZE, Effects
from fallow.replay.sharing.plan import SharingPlan
from fallow.replay.workload import UNUSED_BY_REPLAYS, NotReplayableError
from fallow.sharing.interference import site_pairs
from fallow.slurm.site import Site


@dataclass(frozen=True)
class Simulation:
    """`basis` is "assumed" if the cluster's size or many time limits had to be made up.

    `schedule` has `job_id`, `submit`, `start` and `end`, in Unix seconds. Only the Slurm model has a `model`.
    """

    policy: Policy
    basis: Literal["simulated", "assumed"]
    pooled: bool
    resource: Resource
    capacity: float | None
    stats: WaitStats
    used_pct: float | None
    recorded_mean_wait_s: float | None
    unfit_jobs: int
    engine_s: float
    model: Model | None
    fit: Fit | None
    schedule: pl.DataFrame
    notices: tuple[Notice, ...]
    sharing: Effects | None = None
    preemptions: Preemptions | None = None


def simulate_policy(
    sources: Sources = None,
    *,
    policy: Policy | str = "easy",
    share: SharingPlan | None = None,
    cluster: ClusterOptions | None = None,
    slurm: SlurmOptions | None = None,
    where: Filter | None = None,
    reading: ReadOptions | None = None,
    now: datetime | None = None,
) -> Simulation:
    """Replay the log under `policy`. Only the Slurm model can `share` GPUs."""
    policy = as_policy(policy)
    inputs = Inputs.of(sources, cluster=cluster, slurm=slurm, where=where, reading=reading, now=now)
    if not policy.is_slurm and (inputs.slurm.files or inputs.slurm.version):
        raise InputError(f"Slurm's configuration has no effect on {policy.name}. Add --policy slurm.")
    if share and not policy.is_slurm:
        raise InputError(f"{policy.name} cannot share GPUs. Add --policy slurm.")
    scope, site, usage, notices = _read(inputs, policy, with_needs=bool(share))
    pairs, refresh_s = (site_pairs(inputs.settings), REFRESH_S) if share else ((), None)
    scenario = build_scenario(scope, site, policy, refresh_s=refresh_s, pairs=pairs, usage=usage)
    notices += scenario.workload.notices
    baseline = establish(scenario, scope, calibrated=False) if policy.is_slurm else None
    # Free the scope's jobs: the workload has all that is still needed, and there may be millions.
    scope, model, since = replace(scope, jobs=scope.jobs.clear()), None, None
    if baseline:
        calibrated = baseline.calibrated(scope, daily=True) if inputs.slurm.calibrate else baseline
        notices += calibrated.about_unused(is_kept=calibrated.describes_other_hardware)
        baseline = baseline if calibrated.describes_other_hardware else calibrated
        share = share and with_profile(share, baseline.today, notices)
        # What was fitted to the earlier half is graded on the later.
        model, since = baseline.model, baseline.split if baseline.model.inferred else None
        scenario = replace(baseline.today.as_today(), sharing=share) if share else baseline.today
        notices += [*baseline.notices, *inference_notices(model, scope.resource)]
    try:
        result = replay_with_progress(scenario)
    except NotReplayableError as error:
        raise InputError(f"--share: {error.reason}.") from error
    start, end = pl.col("start_s"), pl.col("start_s") + pl.col("run_s")
    size = HELD_SIZE if share else scope.size
    used = Steps.of(result.jobs.filter("selected"), start, end, size)
    time = Stretches.of(scope.covers, used) if scope.covers else None
    jobs = result.jobs.filter(pl.when(~pl.col("is_repeat")).then("counted").forward_fill())
    return Simulation(
        policy=policy,
        basis="assumed" if share and share.is_assumed else scenario.workload.basis,
        pooled=scenario.pooled,
        resource=scope.resource,
        capacity=scope.capacity,
        stats=result.stats(),
        used_pct=100 * time.mean(time.levels(used)) / up if time and (up := scenario.mean_capacity) else None,
        recorded_mean_wait_s=result.recorded("counted").filter("counted").select(pl.mean("wait_s")).item(),
        unfit_jobs=scenario.workload.unfit.height,
        engine_s=result.engine_s,
        model=model,
        fit=None if share else measure_fit(result, scope, model.absent_inputs if model else None, since),
        schedule=jobs.select(
            job_id=pl.coalesce("job_id", (pl.col("job") + 1).cast(pl.String)),
            submit="submit_s",
            start=start,
            end=pl.col("end_s") if policy.is_slurm else end,
        ),
        notices=(*notices, *result.notices),
        sharing=result.effects,
        preemptions=result.preemptions(),
    )


def _read(inputs: Inputs, policy: Policy, *, with_needs: bool) -> tuple[Scope, Site, pl.DataFrame | None, list[Notice]]:
    """Reads only what a replay needs, so that the rest of a long history is freed."""
    history = read_history(inputs)
    scope = scope_of(inputs, history)
    notices = [*scope.notices, *check_capacity(scope).warnings]
    jobs = jobs_with_needs(inputs, history, scope.jobs, notices.append) if with_needs else scope.jobs
    site, usage = Site(), None
    if policy.is_slurm:
        site = site_over_time(inputs, history, scope, stated_site(inputs, history, scope.cluster))
        usage = usage_at_opening(history, scope, site)
    return replace(scope, jobs=jobs.drop(UNUSED_BY_REPLAYS)), site, usage, notices
